"""The description of one run, in a form that another process can train."""

import pkgutil
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_pg import __version__
from sb3_pg.benchmark.fingerprint import compute_fingerprint
from sb3_pg.zoo.config import ALGORITHMS, Settings

_IMPORT_PATH = r"[A-Za-z_]\w*([.:]\w+)+"


@dataclass(frozen=True)
class Run:
    #: A hash of everything that decides the result. A finished run with the same key is not trained again.
    key: str
    algo: str
    env_spec: EnvSpec
    seed: int
    settings: Settings
    n_eval_episodes: int
    device: str
    gym_packages: list[str]


def create_runs(
    algo: str,
    env_id: str,
    seeds: list[int],
    settings: Settings,
    n_eval_episodes: int,
    device: str,
    gym_packages: list[str],
) -> list[Run]:
    """One run for each seed."""
    env_spec = gym.spec(env_id)
    env_spec = replace(env_spec, entry_point=_resolve_main_names(env_spec.entry_point))
    settings = _resolve_main_names(settings)
    library_version = __version__ if algo in ALGORITHMS else version("stable_baselines3")
    # An edit to a function or class that is named by its import path also changes the key.
    named_code = [_try_import(value) for value in (env_spec.entry_point, *_sort_values(settings))]
    config_key = compute_fingerprint((algo, env_spec, settings, named_code, n_eval_episodes, device, library_version))
    return [
        Run(f"{config_key}-{seed}", algo, env_spec, seed, settings, n_eval_episodes, device, gym_packages)
        for seed in seeds
    ]


def _sort_values(settings: Settings) -> list[object]:
    return [settings[key] for key in sorted(settings)]


def _try_import(value: object) -> object:
    if isinstance(value, str) and re.fullmatch(_IMPORT_PATH, value):
        with suppress(ImportError, AttributeError, ValueError):
            return pkgutil.resolve_name(value)
    return None


def _resolve_main_names(value: Any) -> Any:
    """Replace each import path into ``__main__`` with its object, because a worker has another ``__main__``."""
    if type(value) is dict:
        return {_resolve_main_names(key): _resolve_main_names(item) for key, item in value.items()}
    if type(value) is list:
        return [_resolve_main_names(item) for item in value]
    if isinstance(value, str) and value.startswith(("__main__.", "__main__:")):
        return pkgutil.resolve_name(value)
    return value
