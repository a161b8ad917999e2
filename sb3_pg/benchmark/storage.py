"""Where a benchmark keeps its runs."""

import glob
import hashlib
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from huggingface_sb3 import EnvironmentName
from rl_zoo3.utils import get_latest_run_id

Result = dict[str, Any]

RESULT_FILE = "benchmark.json"
LOG_FILE = "output.log"
#: Each config has a Zoo log directory of its own, so that the Zoo's plots do not mix them.
ALTERNATIVE_DIRECTORY = "alternative"
_CANDIDATES_DIRECTORY = "candidates"
_STAGING_DIRECTORY = ".unfinished"


def get_candidate_directory(label: str) -> Path:
    """A name that is valid on every file system. The hash separates labels that differ only in the other characters."""
    readable_part = re.sub(r"[^A-Za-z0-9]+", "_", label).strip("_")[:40]
    digest = hashlib.sha256(label.encode(errors="backslashreplace")).hexdigest()[:6]
    return Path(_CANDIDATES_DIRECTORY, f"{readable_part}_{digest}")


def read_results(output_directory: Path) -> dict[str, Result]:
    """The results of the finished runs, by key."""
    results = {}
    for log_directory in ("", f"{ALTERNATIVE_DIRECTORY}/", f"{_CANDIDATES_DIRECTORY}/*/"):
        for path in sorted(output_directory.glob(f"{log_directory}*/*/{RESULT_FILE}")):
            try:
                result = json.loads(path.read_bytes())
                results[result["key"]] = result | {"directory": path.parent.relative_to(output_directory).as_posix()}
            except (ValueError, KeyError, TypeError):
                print(f"Ignoring {path}, which is corrupt.")
    return results


def create_staging_directory(output_directory: Path, key: str) -> Path:
    """A run trains here. In its final directory, the Zoo's run numbers would race and its plots would include it."""
    parent = output_directory / _STAGING_DIRECTORY
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{key}-", dir=parent)).absolute()


def commit_run(staging_directory: Path, log_directory: Path, algo: str, env_id: str) -> None:
    """Move a finished run into a Zoo log directory, under the next run number."""
    env_name = EnvironmentName(env_id)
    run_directory = staging_directory / algo / f"{env_name}_1"
    (staging_directory / LOG_FILE).rename(run_directory / LOG_FILE)
    parent = log_directory / algo
    parent.mkdir(parents=True, exist_ok=True)
    run_directory.rename(parent / f"{env_name}_{get_latest_run_id(glob.escape(str(parent)), env_name) + 1}")
    shutil.rmtree(staging_directory)
