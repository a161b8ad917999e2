"""A candidate's Zoo config for one env."""

from contextlib import closing

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import ALGOS, get_wrapper_class
from stable_baselines3.common.preprocessing import is_image_space

from sb3_pg.benchmark.candidates import Candidate
from sb3_pg.zoo.atari import get_frame_skip_override
from sb3_pg.zoo.config import (
    ALGORITHMS,
    Settings,
    coerce_scalars,
    fit_to_spaces,
    get_shipped_config_path,
    read_entries,
    read_entry,
)


def resolve_config(candidate: Candidate, env_id: str, total_timesteps: int | None) -> tuple[str, Settings]:
    """The name of the base config, and its settings with the candidate's overrides."""
    overrides = candidate.hyperparameters | candidate.env_overrides.get(env_id, {})
    if total_timesteps is not None:
        overrides["n_timesteps"] = total_timesteps
    is_peer = candidate.algo not in ALGORITHMS
    entry_name, entry = _select_entry(candidate, env_id)
    settings = coerce_scalars(entry | overrides)
    if entry_name == "atari" and not candidate.config_file:
        settings |= get_frame_skip_override(settings, env_id)
    if candidate.config_file:
        needs_fitting = False
        needs_scaling = candidate.base_config == "scaled"
    else:
        needs_fitting = entry_name == "default" and "env_wrapper" not in overrides
        needs_scaling = is_peer and entry_name not in (env_id, "atari")
    name = "defaults" if entry_name == "default" and not candidate.config_file else f"entry {entry_name}"
    with closing(gym.make(env_id, **settings.get("env_kwargs", {}))) as env:
        if needs_fitting:
            settings = coerce_scalars(fit_to_spaces(entry, env, use_masks=not is_peer) | overrides)
        scaled_settings = _add_scaling(settings, env) if needs_scaling else settings
    return name if scaled_settings is settings else f"{name}, scaled", scaled_settings


def _select_entry(candidate: Candidate, env_id: str) -> tuple[str, Settings]:
    path = candidate.config_file or get_shipped_config_path(candidate.algo)
    if candidate.config_file or ExperimentManager.is_atari(env_id):
        return read_entry(path, env_id)
    entries = read_entries(path)
    defaults = entries.get("default", {"policy": "MlpPolicy", "n_timesteps": 1_000_000})
    if candidate.algo not in ALGORITHMS and "MlpLstmPolicy" in ALGOS[candidate.algo].policy_aliases:
        defaults["policy"] = "MlpLstmPolicy"
    # The Zoo's entries lag behind Gymnasium: it has Hopper-v4 but no Hopper-v5.
    other_versions = [name for name in entries if _remove_version(name) == _remove_version(env_id)]
    if env_id in entries:
        name = env_id
    elif other_versions and candidate.algo not in ALGORITHMS:
        name = max(other_versions)
    else:
        return "default", defaults
    if candidate.base_config == "defaults":
        return "default", defaults | {"n_timesteps": entries[name]["n_timesteps"]}
    return name, entries[name]


def _remove_version(env_id: str) -> str:
    return env_id.rpartition("-v")[0] or env_id


def _add_scaling(settings: Settings, env: gym.Env) -> Settings:
    """Add the wrappers that scale for any algorithm what ours scale inside their policies.

    Returns ``settings`` itself where there is nothing to add.
    """
    if wrap_env := get_wrapper_class(settings):
        env = wrap_env(env)
    additions: Settings = {}
    if "normalize" not in settings and (normalization := _get_normalization(env.observation_space)):
        additions["normalize"] = normalization
    if _needs_rescaling(env.action_space):
        wrappers = settings.get("env_wrapper", [])
        rescale = {"gymnasium.wrappers.RescaleAction": {"min_action": -1.0, "max_action": 1.0}}
        additions["env_wrapper"] = [*(wrappers if isinstance(wrappers, list) else [wrappers]), rescale]
    return settings | additions if additions else settings


def _get_normalization(space: spaces.Space) -> Settings | None:
    if _is_vector(space):
        return {"norm_obs": True, "norm_reward": True}
    if isinstance(space, spaces.Dict) and (keys := [key for key, subspace in space.items() if _is_vector(subspace)]):
        return {"norm_obs": True, "norm_reward": True, "norm_obs_keys": keys}
    return None


def _needs_rescaling(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box) or not space.is_bounded() or np.any(space.low == space.high):
        return False
    return not (np.allclose(space.low, -1) and np.allclose(space.high, 1))


def _is_vector(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and not is_image_space(space)
