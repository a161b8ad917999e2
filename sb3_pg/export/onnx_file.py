"""Traces a ``PolicyGraph`` to ONNX, and checks the result in ONNX Runtime before it is written."""

import io
import os
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sb3_pg.export import probes
from sb3_pg.export.onnx_graph import PolicyGraph, get_batch_axis
from sb3_pg.export.source import ExportError, ExportSource
from sb3_pg.extras import import_extra
from sb3_pg.serialization import archive
from sb3_pg.serialization.archive import PathOrFile

OPSET_VERSION = 17
#: It differs from ``PROBE_COUNT``, so the check detects a batch size that tracing has made a constant.
TRACED_BATCH_SIZE = 2
#: Rounding may select the other of two discrete actions with nearly equal probabilities.
MAX_MISMATCH_FRACTION = 0.04


def export_onnx(source: ExportSource, path: PathOrFile, channels_last: bool) -> None:
    import_extra("onnx", "onnx")
    import_extra("onnxruntime", "onnx")
    graph = PolicyGraph(source, channels_last).eval()
    inputs = graph.sample_inputs(np.random.default_rng(0))
    try:
        with torch.random.fork_rng(devices=[]):
            expected = dict(zip(graph.output_names, graph.predict_reference(inputs), strict=True))
            content = _declare_signature(_trace_graph(graph, inputs), inputs, expected)
        outputs = _run_graph(content, inputs)
    except Exception as error:
        raise ExportError(f"The policy cannot be converted to ONNX: {error}") from error
    for (name, expected_output), output in zip(expected.items(), outputs, strict=True):
        if probes.find_mismatches(output, expected_output).mean() > MAX_MISMATCH_FRACTION:
            raise ExportError(
                f"The ONNX graph's {name} differ from those of predict. The graph records the torch operations of one "
                "call, so the policy must not use NumPy, random numbers or Python branches on tensor values."
            )
    if isinstance(path, (str, os.PathLike)):
        context: Any = archive.atomic_write(path if Path(path).suffix else f"{Path(path)}.onnx")
    else:
        context = nullcontext(path)
    with context as file:
        file.write(content)


def _trace_graph(graph: PolicyGraph, inputs: dict[str, np.ndarray]) -> bytes:
    rows = range(TRACED_BATCH_SIZE)
    tensors = tuple(torch.from_numpy(inputs[name].take(rows, get_batch_axis(name))) for name in graph.input_names)
    file = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # The tracer warns of possible mismatches. The caller checks for real ones.
        torch.onnx.export(
            graph,
            tensors,
            file,  # type: ignore[arg-type]
            input_names=graph.input_names,
            output_names=graph.output_names,
            dynamic_axes={name: {get_batch_axis(name): "batch"} for name in graph.input_names + graph.output_names},
            opset_version=OPSET_VERSION,
            dynamo=False,  # The exporter that is based on torch.export needs a later torch than our oldest.
        )
    return file.getvalue()


def _declare_signature(content: bytes, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray]) -> bytes:
    """The tracer drops an input that the policy ignores, and leaves some dimensions of the outputs unknown."""
    onnx = import_extra("onnx", "onnx")
    model = onnx.load_from_string(content)
    for declarations, arrays in ((model.graph.input, inputs), (model.graph.output, outputs)):
        del declarations[:]
        for name, array in arrays.items():
            shape = ["batch" if axis == get_batch_axis(name) else size for axis, size in enumerate(array.shape)]
            element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            declarations.append(onnx.helper.make_tensor_value_info(name, element_type, shape))
    return model.SerializeToString()


def _run_graph(content: bytes, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    onnxruntime = import_extra("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Errors are raised, and need not be printed too.
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"]).run(None, inputs)
