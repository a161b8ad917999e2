"""Reading, validating and writing Zoo configs."""

import importlib
import importlib.util
import pkgutil
import re
import runpy
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
import yaml
from gymnasium import spaces
from rl_zoo3 import exp_manager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pg import A2C, REINFORCE, SOAP, LinearDecay, REINFORCEBaseline, UpdateDecay, validation
from sb3_pg.validation import UsageError
from sb3_pg.vec_env.spaces import (
    can_flatten,
    get_flattenable_keys,
    is_supported_action_space,
    is_supported_observation_space,
)
from sb3_pg.zoo.yaml_format import NUMBER_PATTERN, LiteralText, dump_yaml, get_import_path, load_yaml

Settings = dict[str, Any]

ALGORITHMS: dict[str, type[BaseAlgorithm]] = {
    "reinforce": REINFORCE,
    "reinforce_baseline": REINFORCEBaseline,
    "a2c_td": A2C,
}
#: The entry name of a run's ``config.yml``, which holds the settings of one env and no env id.
RUN_ENTRY_NAME = "saved run"
#: Keys whose values are passed to the user's own classes.
_FREE_FORM_KEYS = {"env_kwargs", "env_wrapper", "vec_env_wrapper", "callback"}
#: Keys that the Zoo uses itself, instead of passing them to the algorithm.
ZOO_KEYS = {"n_envs", "n_timesteps", "normalize", "frame_stack", "monitor_kwargs", *_FREE_FORM_KEYS}
#: Constructor arguments that the Zoo sets from its flags.
FLAG_KEYS = {"env", "seed", "verbose", "device", "tensorboard_log"}
_INTEGER_KEYS = {
    "batch_size",
    "frame_stack",
    "group_size",
    "max_episode_steps",
    "n_envs",
    "n_episodes",
    "n_steps",
    "n_timesteps",
    "n_workers",
    "sde_sample_freq",
    "stats_window_size",
    "vf_batch_size",
    "vf_memory",
    "vf_steps",
}
_IMPORT_PATH_PATTERN = r"\w+(\.\w+)+"
_BOOLEANS: dict[str, bool | None] = {"true": True, "false": False}
_KEYWORDS = _BOOLEANS | {"yes": True, "on": True, "no": False, "off": False, "none": None, "null": None}


def get_shipped_config_path(algo: str) -> Path:
    """The config of sb3-pg for one of its algorithms, and the Zoo's for one of its own."""
    if algo in ALGORITHMS:
        package_directory = Path(__file__).parent.parent
        directory_name = "zoo_configs"
    else:
        package_directory = Path(exp_manager.__file__).parent
        directory_name = "hyperparams"
    if not (package_directory / directory_name).is_dir():  # A checkout has it beside the package.
        package_directory = package_directory.parent
    return package_directory / directory_name / f"{algo}.yml"


# Reading


def read_entries(source: str | Path) -> dict[str, Settings]:
    """Every entry in a YAML file, a Python file or a module."""
    try:
        entries = _load_source(str(source))
    except (OSError, ImportError, SyntaxError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read the config {source}: {error}") from error
    if not isinstance(entries, dict):
        raise UsageError(f"{source} must map env ids to their settings, but it is empty or holds something else.")
    return {str(name): entry for name, entry in entries.items()}


def _load_source(source: str) -> object:
    suffix = Path(source).suffix.lower()
    if suffix in (".yml", ".yaml"):
        return _load_yaml_file(source)
    if suffix == ".py":
        return _run_python_file(source).get("hyperparams")
    return vars(importlib.import_module(source)).get("hyperparams")


def _load_yaml_file(path: str) -> object:
    with open(path, "rb") as file:
        try:
            return load_yaml(file)
        except yaml.reader.ReaderError as error:
            is_control_character = error.encoding == "unicode" and error.character != 0  # NUL is UTF-16 or UTF-32.
            if is_control_character:
                raise
            raise _create_encoding_error(path, f"{error.reason} at position {error.position}") from error


def _run_python_file(path: str) -> dict[str, Any]:
    try:
        importlib.util.decode_source(Path(path).read_bytes())
    except (SyntaxError, UnicodeDecodeError) as error:
        raise _create_encoding_error(path, str(error)) from error
    return runpy.run_path(path)


def _create_encoding_error(path: str, reason: str) -> UsageError:
    return UsageError(f"The config {path} is not UTF-8 text ({reason}). Save it with the UTF-8 encoding.")


def read_entry(source: str | Path, env_id: str) -> tuple[str, Settings]:
    """The name and the settings of the entry for this env, chosen as the Zoo chooses it."""
    entries = read_entries(source)
    fallback_name = "atari" if exp_manager.ExperimentManager.is_atari(env_id) else "default"
    name = env_id if env_id in entries else fallback_name
    if name not in entries:
        if "policy" in entries:
            return RUN_ENTRY_NAME, entries
        description = validation.describe_unknown_names([env_id], entries)
        raise UsageError(f"{source} has no entry for {description} and no {fallback_name!r}.")
    if not isinstance(entries[name], dict):
        raise UsageError(f"The entry {name!r} in {source} has no settings. Are they indented under it?")
    return name, dict(entries[name])


def fit_to_spaces(entry: Settings, env: gym.Env, use_masks: bool = True) -> Settings:
    """A ``default`` entry is written for vectors. Give it the policy and the wrappers that this env needs."""
    space = env.observation_space
    policy = entry["policy"]
    wrappers: list[str | Settings] = []
    if not is_supported_observation_space(space):
        if not can_flatten(space):  # Omit such subspaces as MiniGrid's mission.
            wrappers.append({"gymnasium.wrappers.FilterObservation": {"filter_keys": get_flattenable_keys(space)}})
        wrappers.append("gymnasium.wrappers.FlattenObservation")
    elif isinstance(space, spaces.Dict):
        policy = policy.replace("Mlp", "MultiInput")
    elif is_image_space(space):
        policy = policy.replace("Mlp", "Cnn")
    if use_masks and env.has_wrapper_attr("action_masks"):
        policy = "Maskable" + policy
    if not is_supported_action_space(env.action_space):
        wrappers.append("sb3_pg.wrappers.StandardActions")
    settings = entry | {"policy": policy}
    if wrappers:
        settings["env_wrapper"] = wrappers
    return settings


# Parsing


def coerce_scalars(settings: Settings) -> Settings:
    """Convert strings that spell a number or a boolean, at any depth. No code is evaluated."""
    coerced = {}
    for key, raw_value in settings.items():
        # An env may well have a mode that is called "off" or "none".
        value = _coerce_value(raw_value, _BOOLEANS if key in _FREE_FORM_KEYS else _KEYWORDS)
        if key in _INTEGER_KEYS and isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is not None or key not in ZOO_KEYS:
            coerced[key] = value
    return coerced


def _coerce_value(value: Any, keywords: dict[str, bool | None]) -> Any:
    if isinstance(value, dict):
        return {key: _coerce_value(item, keywords) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_coerce_value(item, keywords) for item in value)
    if not isinstance(value, str) or isinstance(value, LiteralText):
        return value
    text = value.strip().lower()
    if re.fullmatch(NUMBER_PATTERN, text):  # YAML 1.1 reads even a bare 1e-3 as a string.
        return float(text) if {".", "e"} & set(text) else int(text)
    return keywords.get(text, value)


def parse_settings(settings: Settings, algo: str, source: str) -> Settings:
    """Validate coerced settings, and convert strings that name a class or a schedule."""
    is_sb3_pg = algo in ALGORITHMS
    if reserved_keys := FLAG_KEYS & settings.keys():
        raise UsageError(f"{source} sets {', '.join(sorted(reserved_keys))}, which the Zoo takes as a flag instead.")
    if is_sb3_pg:
        known_keys = (validation.get_argument_names(ALGORITHMS[algo]) | ZOO_KEYS) - FLAG_KEYS
        if description := validation.describe_unknown_names(settings, known_keys):
            raise UsageError(f"{algo} has no setting {description}. Check {source} and --hyperparams.")
    if missing_keys := {"policy", "n_timesteps"} - settings.keys():
        raise UsageError(f"{source} must set {' and '.join(sorted(missing_keys))}.")
    try:
        parsed = {key: _parse_value(key, value, is_sb3_pg) for key, value in settings.items()}
        _validate_zoo_keys(parsed)
        policy = parsed["policy"]
        if is_sb3_pg and not isinstance(policy, type) and not re.fullmatch(_IMPORT_PATH_PATTERN, str(policy)):
            validation.validate_choice("policy", policy, list(ALGORITHMS[algo].policy_aliases))
    except ValueError as error:
        raise UsageError(f"{error} Check {source} and --hyperparams.") from error
    return parsed


def _is_class_key(key: str) -> bool:
    return key == "activation_fn" or key.endswith("_class")


def _parse_value(key: str, value: Any, parse_schedules: bool) -> Any:
    if key in _FREE_FORM_KEYS:
        return value
    if isinstance(value, str):
        text = value.strip()
        if key in ("policy_kwargs", "normalize", "monitor_kwargs") or _is_class_key(key):
            value = _coerce_value(_evaluate_expression(key, value), _BOOLEANS)
        elif parse_schedules and re.fullmatch("lin_" + NUMBER_PATTERN, text):
            return LinearDecay(float(text.removeprefix("lin_")))
        elif parse_schedules and text.startswith("UpdateDecay("):
            return _evaluate_expression(key, text)
    if isinstance(value, dict):
        return {name: _parse_value(str(name), item, parse_schedules) for name, item in value.items()}
    return value


def _evaluate_expression(key: str, code: str) -> object:
    """An import path, or Python code with the names that the Zoo offers, and those of sb3-pg."""
    namespace = vars(exp_manager) | {"SOAP": SOAP, "UpdateDecay": UpdateDecay, "torch": torch}
    try:
        if re.fullmatch(_IMPORT_PATH_PATTERN, code) and code.partition(".")[0] not in namespace:
            return pkgutil.resolve_name(code)
        return eval(code, namespace)
    except Exception as error:
        raise ValueError(f"Cannot read {key}: {code!r} ({error}).") from error


def _validate_zoo_keys(settings: Settings) -> None:
    validation.validate_number("n_timesteps", settings["n_timesteps"])
    for key in ("n_envs", "frame_stack"):
        validation.validate_count(key, settings.get(key, 1))
    for key in ("policy_kwargs", "env_kwargs", "monitor_kwargs"):
        if not isinstance(settings.get(key) or {}, dict):
            raise ValueError(f"{key} must be a mapping, got {settings[key]!r}.")
    if "vec_env.VecNormalize" in str(settings.get("vec_env_wrapper")):
        raise ValueError("The Zoo loses the statistics of a VecNormalize in vec_env_wrapper. Set normalize instead.")
    _validate_monitor_kwargs(settings.get("monitor_kwargs") or {})
    _validate_normalize(settings.get("normalize", False))


def _validate_monitor_kwargs(monitor_kwargs: Settings) -> None:
    if description := validation.describe_unknown_names(monitor_kwargs, validation.get_argument_names(Monitor)):
        raise ValueError(f"monitor_kwargs has no setting {description}.")
    if not isinstance(info_keywords := monitor_kwargs.get("info_keywords", ()), (list, tuple)):
        raise ValueError(f"info_keywords must be a list of keys, got {info_keywords!r}.")


def _validate_normalize(normalize: object) -> None:
    if not isinstance(normalize, dict):
        validation.validate_choice("normalize", normalize)
        return
    if description := validation.describe_unknown_names(normalize, validation.get_argument_names(VecNormalize)):
        raise ValueError(f"normalize has no setting {description}.")
    for key in ("norm_obs", "norm_reward", "training"):
        validation.validate_choice(key, normalize.get(key, True))


# Writing


def format_value(key: str, value: Any) -> Any:
    """The inverse of parsing: schedules and importable classes become strings."""
    if key in _FREE_FORM_KEYS:
        return value
    if type(value) is LinearDecay:
        return f"lin_{float(value.start)!r}"
    if type(value) is UpdateDecay:
        return f"UpdateDecay({value.start}, {value.updates}, {value.power})"
    if isinstance(value, type) and (key == "policy" or _is_class_key(key)):
        return get_import_path(value) or value
    if isinstance(value, dict):
        return {name: format_value(str(name), item) for name, item in value.items()}
    return value


def format_config(env_id: str, settings: Settings) -> str:
    """A config with one entry."""
    return dump_yaml({env_id: _format_settings(settings)})


def format_run_config(settings: Settings) -> str:
    """A run's ``config.yml``."""
    return dump_yaml(_format_settings(settings))


def _format_settings(settings: Settings) -> Settings:
    return drop_unserializable({key: format_value(key, value) for key, value in settings.items()})


def drop_unserializable(settings: Settings) -> Settings:
    """A callback that holds an open file, for example, must not prevent training."""
    serializable = {}
    for key, value in settings.items():
        try:
            if not isinstance(value, (str, int, float, type(None))):
                dump_yaml(value)
        except Exception as error:  # An object's __reduce__ may raise any type.
            warnings.warn(f"{key} cannot be pickled, so the saved config omits it: {error}", stacklevel=1)
        else:
            serializable[key] = value
    return serializable
