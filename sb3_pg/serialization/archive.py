"""Atomic writes of model files, and validation of the files that ``load`` reads."""

import io
import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from stable_baselines3.common.save_util import open_path

FORMAT_VERSION = 3
PathOrFile = str | os.PathLike | io.BufferedIOBase
# Attributes that only one of SB3's algorithms saves; their files do not record a name.
_IDENTIFYING_ATTRIBUTES = {
    "clip_range": "SB3's PPO",
    "cg_max_steps": "sb3-contrib's TRPO",
    "gae_lambda": "SB3's A2C",
    "exploration_fraction": "SB3's DQN",
    "target_entropy": "SB3's SAC",
    "target_policy_noise": "SB3's TD3 or DDPG",
}


@contextmanager
def atomic_write(path: str | os.PathLike) -> Iterator[io.BufferedWriter]:
    """A binary file that replaces ``path`` only once it is complete and on disk."""
    target = Path(path).resolve()  # Write through a symbolic link instead of replacing it.
    if target.is_dir():
        raise IsADirectoryError(f"Cannot save to {path}: it is a directory.")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def open_for_writing(path: PathOrFile) -> AbstractContextManager[io.BufferedIOBase]:
    """The file that ``save`` writes to. As in SB3, a path without a suffix gets ``.zip``."""
    if isinstance(path, (str, os.PathLike)):
        return atomic_write(path if Path(path).suffix else f"{Path(path)}.zip")
    return nullcontext(path)


def read_archive(path: PathOrFile) -> tuple[io.BytesIO, dict]:
    """The file's bytes and its still-encoded attributes, checked for corruption. Runs no pickled code."""
    if isinstance(path, (str, os.PathLike)):
        path = Path(path)
        with open_path(f"{path}.zip" if path.is_dir() else path, "r", suffix="zip") as file:
            content = io.BytesIO(file.read())
    else:
        if path.seekable():
            path.seek(0)
        content = io.BytesIO(path.read())
    try:
        with zipfile.ZipFile(content) as archive:
            if corrupt_entry := archive.testzip():
                raise zipfile.BadZipFile(f"its entry {corrupt_entry!r} fails its checksum")
            # A truncated file can still end in one of the zip files that torch put inside it.
            if not {"data", "policy.pth"} <= set(archive.namelist()):
                raise zipfile.BadZipFile("it lacks the entry 'data' or 'policy.pth'")
            return content, json.loads(archive.read("data"))
    except (zipfile.BadZipFile, zlib.error, EOFError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is truncated, damaged or not a saved model: {error}.") from error


def get_saved_algorithm(data: dict) -> str:
    if "format_version" in data:
        return data["algorithm"]
    return next((name for key, name in _IDENTIFYING_ATTRIBUTES.items() if key in data), "another SB3 algorithm")


def check_origin(path: PathOrFile, data: dict, algorithm: str) -> None:
    if (saved := get_saved_algorithm(data)) != algorithm:
        raise ValueError(
            f"{path} was saved by {saved}, so sb3_pg.{algorithm} cannot load it. Load it with that class. "
            f"{algorithm}(other.policy, env) then trains its policy further."
        )
    if data["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {data['format_version']}, and this sb3-pg reads up to "
            f"{FORMAT_VERSION}. Upgrade sb3-pg."
        )


def check_policy_kwargs(policy_kwargs: dict, saved: dict) -> None:
    """SB3 lets ``load`` repeat the saved ``policy_kwargs``. Here, those also hold our defaults and the scaling."""
    wrapped = saved.get("features_extractor_kwargs") or {}
    inner = {f"features_{key}": wrapped[key] for key in ("extractor_class", "extractor_kwargs") if key in wrapped}
    for key, value in policy_kwargs.items():
        if value not in (saved.get(key), inner.get(key, saved.get(key))):
            raise ValueError(
                f"policy_kwargs cannot change in load: {key} was saved as {saved.get(key)!r}, not {value!r}."
            )
