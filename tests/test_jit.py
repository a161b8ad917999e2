"""A problem with Numba's cache costs a compilation, and a disabled JIT selects torch."""

import errno
import os
import runpy
from pathlib import Path

import pytest
from numba.core import caching

from sb3_pg import jit
from tests.helpers import run_python

KERNEL_SOURCE = "from sb3_pg.jit import jit\n\n@jit\ndef increment(value):\n    return value + 1\n"


@pytest.fixture
def import_kernel(monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(Path("cache").absolute()))
    Path("kernel.py").write_text(KERNEL_SOURCE)
    return lambda: runpy.run_path(str(Path("kernel.py").absolute()), run_name=__name__)["increment"]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_truncated_cache_file_is_replaced(import_kernel, suffix):
    import_kernel()(1)
    (path,) = Path("cache").rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:30])

    assert import_kernel()(1) == 2
    kernel = import_kernel()
    assert kernel(1) == 2
    assert kernel.stats.cache_hits


def test_full_disk_does_not_raise(import_kernel, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", raise_disk_full)
    assert import_kernel()(1) == 2
    assert not list(Path("cache").rglob("*.nb?"))


def test_disabled_jit_trains_with_torch():
    program = """
import sb3_pg
print(sb3_pg.REINFORCEBaseline("MlpPolicy", "CartPole-v1").learn(50).get_backend_name())
"""
    assert run_python(program, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}) == "torch\n"


def test_kernel_compiles_without_writable_cache_directory(import_kernel, monkeypatch):
    def raise_permission_error(_):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    kernel = import_kernel()
    assert kernel(1) == 2
    assert kernel.stats.cache_path is None


def test_next_process_loads_kernel_from_cache(tmp_path):
    # The program loads jit.py alone, because importing the package would also import torch.
    program = f"""
import runpy
from kernel import increment
kernel = runpy.run_path({jit.__file__!r})["jit"](increment)
kernel(1)
print(len(kernel.stats.cache_hits))
"""
    Path("kernel.py").write_text("def increment(value):\n    return value + 1\n")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    hit_counts = [int(run_python(program, env=environment)) for _ in range(2)]
    assert hit_counts == [0, 1]
