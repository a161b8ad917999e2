"""Saved files: the zip, the migrations between its formats, and the exports."""
