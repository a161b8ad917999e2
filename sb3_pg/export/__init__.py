"""Files that run without this package: a zip for SB3's own algorithms, and an ONNX graph."""
