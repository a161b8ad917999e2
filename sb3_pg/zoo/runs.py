"""Finding a Zoo run's model and files, and rebuilding the env that it was trained in."""

import re
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
from huggingface_sb3 import EnvironmentName
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import create_test_env, get_model_path
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from sb3_pg.validation import UsageError
from sb3_pg.zoo.config import Settings, read_entries
from sb3_pg.zoo.vector_envs import VECTOR_ENVS, VectorEnvFactory

BEST_STATISTICS_FILENAME = "best_model_vecnormalize.pkl"
CONFIG_FILENAME = "config.yml"
FLAGS_FILENAME = "args.yml"


def locate_model(exp_id: int, folder: str, algo: str, env_name: str, *args: Any, **kwargs: Any) -> tuple[str, str, str]:
    """The Zoo's ``get_model_path``, except that a command that failed before training is not the latest run."""
    name = EnvironmentName(getattr(env_name, "gym_id", env_name))
    algo_directory = Path(folder, algo)
    paths = [*algo_directory.glob(f"*/{name}/{CONFIG_FILENAME}"), *algo_directory.glob("*/*.zip")]
    run_ids = [path.relative_to(algo_directory).parts[0].removeprefix(f"{name}_") for path in paths]
    latest_run_id = max((int(run_id) for run_id in run_ids if run_id.isdigit()), default=0)
    try:
        return get_model_path(exp_id or latest_run_id, folder, algo, name, *args, **kwargs)
    except (AssertionError, ValueError) as error:
        raise UsageError(f"There is no such model of {algo} on {name.gym_id} in {folder}: {error}") from error


def find_model(log_directory: str, algo: str, env_id: str, exp_id: int) -> Path:
    return Path(locate_model(exp_id, log_directory, algo, env_id)[1])


def get_config_directory(model_path: Path, env_id: str) -> Path:
    """Where a run on this env keeps ``config.yml``, ``args.yml`` and its last statistics."""
    return model_path.parent / EnvironmentName(env_id)


def find_config_directory(model_path: Path, env_id: str) -> Path:
    """The same, for a model that may come from a run on another env."""
    directory = get_config_directory(model_path, env_id)
    if directory.is_dir():
        return directory
    return next((path.parent for path in model_path.parent.glob(f"*/{FLAGS_FILENAME}")), directory)


def read_run_file(path: Path) -> Settings:
    """A run's ``config.yml`` or ``args.yml``. It is empty for a model that is not from a run."""
    return read_entries(path) if path.is_file() else {}


def find_statistics(model_path: Path, env_id: str) -> Path | None:
    """The ``VecNormalize`` that was saved together with this model, or None if it was trained without one."""
    directory = find_config_directory(model_path, env_id)
    is_normalized = read_run_file(directory / CONFIG_FILENAME).get("normalize")
    # Only load_from_hub writes this file. A Hub repository retains the statistics of an earlier upload.
    if (directory / "env_kwargs.yml").is_file() and not is_normalized:
        return None
    last_path = directory / "vecnormalize.pkl"
    if checkpoint := re.fullmatch(r"(.*)_(\d+_steps)", model_path.stem):
        path = model_path.with_name(f"{checkpoint[1]}_vecnormalize_{checkpoint[2]}.pkl")
    elif model_path.stem == "best_model":
        path = model_path.with_name(BEST_STATISTICS_FILENAME)
    else:
        path = last_path
    if path.is_file():
        return path
    if last_path.is_file() and not checkpoint:
        warnings.warn(f"This older run kept no statistics for {model_path}, so it gets {last_path}.", stacklevel=1)
        return last_path
    message = f"{model_path} was trained under VecNormalize, but its statistics, {path}, are missing."
    if last_path.is_file():
        raise UsageError(f"{message} To use the run's last ones instead, copy {last_path} there.")
    if is_normalized:
        raise UsageError(message)
    return None


def create_run_env(model_path: Path, env_id: str, options: Settings | None = None, frozen: bool = False) -> VecEnv:
    """The env with the run's wrappers and this model's own statistics.

    :param options: Arguments for the Zoo's ``create_test_env``.
    :param frozen: Keep the statistics fixed, and the rewards as the env gives them.
    """
    directory = get_config_directory(model_path, env_id)
    saved_settings = read_run_file(directory / CONFIG_FILENAME)
    flags = read_run_file(directory / FLAGS_FILENAME)
    statistics_path = find_statistics(model_path, env_id)
    options = {"n_envs": 1, "seed": 0, "should_render": False} | (options or {})
    settings = options.pop("hyperparams", saved_settings)
    env_kwargs: Settings = {}
    for source in (saved_settings, flags, options):
        env_kwargs |= source.get("env_kwargs") or {}
    options["env_kwargs"] = env_kwargs
    if _uses_native_atari(flags.get("vec_env"), env_id, settings):
        if "render_mode" in env_kwargs:
            raise UsageError(f"A model from --vec-env {flags['vec_env']} runs Atari in that env, which has no video.")
        factory = VectorEnvFactory.from_settings(flags["vec_env"], env_id, settings)
        settings = factory.drop_applied_settings(settings)
        options["vec_env_cls"] = lambda *_, **__: factory.create_env(options["n_envs"], options["seed"], env_kwargs)
    env = create_test_env(env_id, hyperparams=dict(settings), **options)
    if statistics_path:
        env = load_vec_normalize(statistics_path, env, frozen)
    if settings.get("frame_stack"):
        env = VecFrameStack(env, settings["frame_stack"])
    return env


def _uses_native_atari(library: str | None, env_id: str, settings: Settings) -> bool:
    """Their frames differ slightly from ``AtariWrapper``'s, so a model runs where it was trained."""
    if library not in VECTOR_ENVS or not ExperimentManager.is_atari(env_id):
        return False
    return library == "envpool" or bool(settings.get("env_wrapper") or gym.spec(env_id).vector_entry_point)


def load_vec_normalize(statistics_path: Path, env: VecEnv, frozen: bool) -> VecNormalize:
    vec_normalize = VecNormalize.load(str(statistics_path), env)
    if frozen:
        vec_normalize.training = False
        vec_normalize.norm_reward = False
    return vec_normalize
