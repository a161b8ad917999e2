"""The one way in which this package calls Numba."""

import gc
import inspect
import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite.binding import add_symbol
from numba import types
from numba.core import caching, ccallback, event
from numba.core.compiler_lock import global_compiler_lock

Function = TypeVar("Function", bound=Callable)

#: False under ``NUMBA_DISABLE_JIT``, where kernels run as Python and those that take addresses cannot.
IS_ENABLED = not numba.config.DISABLE_JIT  # type: ignore[attr-defined]
# Sums may be reordered so that they vectorize. NaN and infinity keep their meaning.
_OPTIONS: dict = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_JIT_OPTIONS: dict = _OPTIONS | {"no_cfunc_wrapper": True}
# Without its runtime, Numba counts no references. A kernel then compiles and starts faster, but cannot allocate.
_NO_RUNTIME: dict = {"_nrt": False}
_INTERNAL_OPTIONS: dict = _JIT_OPTIONS | _NO_RUNTIME | {"no_cpython_wrapper": True}
_C_TYPES = {int: types.int64, float: types.float64, np.float32: types.float32, None: types.void}
# Numba's cache only detects edits to a kernel's own file, and the compiled backend's kernels call each other.
_PACKAGE = Path(__file__).parent
_SOURCES = [
    _PACKAGE / "backends/distributions.py",
    _PACKAGE / "policies/observation_scaling.py",
    *sorted(_PACKAGE.glob("backends/numba/*.py")),
]
_CHECKSUM = zlib.crc32(b"".join(map(Path.read_bytes, _SOURCES)))
COMPILING_MESSAGE = "sb3-pg is compiling its kernels, which takes some seconds. Later runs load them from a cache."


class _TolerantCache(caching.FunctionCache):
    """Numba's cache raises on a damaged file or a full disk. Either should only cost a compilation."""

    def load_overload(self, sig: object, target_context: object) -> object:
        try:
            return super().load_overload(sig, target_context)
        except Exception:
            with suppress(OSError):
                self.flush()  # An empty index, so that the new code can be saved.
            return None

    def save_overload(self, sig: object, data: object) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


class _CompilationListener(event.Listener):
    """Reports the first compilation of one of our kernels, and suspends garbage collection during each.

    Numba allocates many objects, and each full collection that they trigger traverses all of torch's too.
    """

    def __init__(self) -> None:
        self._has_reported = False
        #: For each compilation in progress: whether garbage collection was enabled before it.
        self._gc_states: list[bool] = []

    def on_start(self, compilation: Any) -> None:
        self.start_compilation(compilation.data["dispatcher"].py_func)

    def start_compilation(self, function: Callable) -> None:
        self._gc_states.append(gc.isenabled())
        if not function.__globals__.get("__name__", "").startswith("sb3_pg."):
            return
        gc.disable()
        if not self._has_reported:
            self._has_reported = True
            logging.getLogger("sb3_pg").warning(COMPILING_MESSAGE)

    def on_end(self, compilation: Any) -> None:
        if self._gc_states and self._gc_states.pop():
            gc.enable()


_compilation_listener = _CompilationListener()
# Numba sends this event while it holds its global lock, and not for a kernel that it loads from the cache.
event.register("numba:compile", _compilation_listener)


class _ReportedCFunc(ccallback.CFunc):
    """Numba sends no event when it compiles a C function."""

    def _compile_uncached(self) -> Any:
        _compilation_listener.start_compilation(self._pyfunc)  # type: ignore[attr-defined]
        try:
            return super()._compile_uncached()  # type: ignore[misc]
        finally:
            _compilation_listener.on_end(None)


def _enable_cache(compiled: Any, function: Callable) -> Any:
    if not IS_ENABLED:
        return compiled
    if ".numba." in function.__module__:
        function.__qualname__ += f"_{_CHECKSUM:x}"  # The cache's files are named after it.
    with suppress(RuntimeError):  # Neither the package's directory nor the home directory is writable.
        compiled._cache = _TolerantCache(function)  # noqa: SLF001 (Numba takes no cache class)
    return compiled


def jit(function: Function) -> Function:
    """Compile on first use, and cache the result on disk."""
    return _enable_cache(numba.njit(function, **_JIT_OPTIONS), function)


def jit_without_allocation(function: Function) -> Function:
    """``jit`` for a kernel that creates no array."""
    return _enable_cache(numba.njit(function, **_JIT_OPTIONS, **_NO_RUNTIME), function)


def jit_without_gil(function: Function) -> Function:
    """``jit_without_allocation`` for a kernel that lets other threads run meanwhile."""
    return _enable_cache(numba.njit(function, nogil=True, **_JIT_OPTIONS, **_NO_RUNTIME), function)


def jit_internal(function: Function) -> Function:
    """For a small function that only kernels call. It needs no entry from Python, and is cached as a part of them."""
    compiled: Any = numba.njit(function, **_INTERNAL_OPTIONS)
    return compiled


def jit_inline(function: Function) -> Function:
    """For a function that one kernel calls once, so that it needs no compilation of its own."""
    return numba.njit(inline="always", **_OPTIONS)(function)


class CFunction:
    """A decorator for a kernel on numbers and addresses, whose annotations give its C signature.

    Numba optimizes a jitted function's code anew in each caller, but a C function is compiled once. ``link`` must
    precede the first use of any kernel that calls it by name.
    """

    def __init__(self, function: Callable) -> None:
        self._function = function
        self._compiled: Any = None
        self._symbol = f"{function.__module__}.{function.__name__}"
        annotations = inspect.get_annotations(function)
        return_type = _C_TYPES[annotations.pop("return")]
        self.signature = return_type(*(_C_TYPES[annotation] for annotation in annotations.values()))
        self._numba_type_ = types.ExternalFunction(self._symbol, self.signature)

    def link(self) -> int:
        """Compile it, or load it from the cache. Returns its address."""
        if self._compiled is None:
            with global_compiler_lock:
                self._compiled = self._compiled or self._compile()
        return self._compiled.address

    def _compile(self) -> Any:
        signature = self.signature.args, self.signature.return_type
        compiled = _ReportedCFunc(self._function, signature, locals={}, options=_OPTIONS | _NO_RUNTIME)
        _enable_cache(compiled, self._function).compile()
        add_symbol(self._symbol, compiled.address)
        return compiled

    def __call__(self, *arguments: object) -> Any:
        """From Python, without the GIL. An array stands for its address, and an empty one for 0."""
        self.link()
        return self._compiled.ctypes(*map(_to_c_argument, arguments))


def _to_c_argument(value: object) -> object:
    if not isinstance(value, np.ndarray):
        return value
    if not value.flags.c_contiguous:
        raise ValueError(f"A kernel needs a contiguous array, but got shape {value.shape} and strides {value.strides}.")
    return value.ctypes.data if value.size else 0
