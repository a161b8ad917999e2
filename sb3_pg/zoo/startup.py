"""The one patch that has to run before the Zoo is imported, and so cannot be in ``patches``."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

_PLOT_MODULE_NAME = "optuna.visualization"


class _LazyPlotModule(ModuleType):
    def __getattr__(self, name: str) -> Callable:
        if not name.startswith("plot_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: getattr(importlib.import_module(_PLOT_MODULE_NAME), name)(*args, **kwargs)


def import_zoo_without_plots() -> None:
    """The Zoo imports Optuna's plots, and with them pyplot, which takes almost half of its import time."""
    importlib.import_module("optuna")  # Its older versions import the plots themselves.
    if _PLOT_MODULE_NAME in sys.modules:
        return
    sys.modules[_PLOT_MODULE_NAME] = _LazyPlotModule(_PLOT_MODULE_NAME)
    try:
        importlib.import_module("rl_zoo3.exp_manager")
    finally:
        del sys.modules[_PLOT_MODULE_NAME]
