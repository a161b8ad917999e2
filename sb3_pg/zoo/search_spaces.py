"""Optuna search spaces for ``--optimize``.

A trial's parameters are settings as a config writes them, so whatever Optuna prints can be pasted into one.
Whatever is not searched, ``policy_kwargs`` included, stays as the config has it.
"""

import math
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import optuna

from sb3_pg import LinearDecay
from sb3_pg.zoo.config import Settings

_EPISODIC_NAMES = ("learning_rate", "gamma", "ent_coef", "n_episodes", "target_kl")
SEARCHED_NAMES = {
    "reinforce": _EPISODIC_NAMES,
    "reinforce_baseline": (*_EPISODIC_NAMES, "vf_learning_rate", "vf_steps"),
    "a2c_td": ("learning_rate", "gamma", "ent_coef", "vf_learning_rate", "n_steps"),
}
_SCHEDULE_NAMES = ("learning_rate", "target_kl")


def get_free_names(algo: str, fixed_names: Collection[str]) -> list[str]:
    """The settings that a search varies."""
    excluded_names = set(fixed_names)
    if "n_steps" in excluded_names:  # Both set the size of a batch.
        excluded_names.add("n_episodes")
    return [name for name in SEARCHED_NAMES[algo] if name not in excluded_names]


def sample_settings(algo: str, trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict) -> Settings:
    """A sampler as the Zoo calls it. ``additional_args`` may hold ``fixed_names`` and ``group_size``."""
    is_a2c = algo == "a2c_td"
    critic_range = (1e-4, 5e-3) if is_a2c else (3e-4, 1e-2)
    suggesters: dict[str, Callable[[str], object]] = {
        "learning_rate": partial(_suggest_linear_decay, trial, max_start=2e-3 if is_a2c else 1e-2),
        "gamma": partial(trial.suggest_categorical, choices=[0.95, 0.97, 0.98, 0.99, 0.995, 0.999, 0.9999]),
        "ent_coef": partial(trial.suggest_float, low=1e-6, high=0.03, log=True),
        "n_episodes": partial(_suggest_episode_count, trial, n_envs, additional_args.get("group_size", 1)),
        "target_kl": partial(_suggest_linear_decay, trial, max_start=0.05),
        "vf_learning_rate": partial(trial.suggest_float, low=critic_range[0], high=critic_range[1], log=True),
        "vf_steps": partial(trial.suggest_int, low=8, high=128, log=True),
        "n_steps": partial(trial.suggest_int, low=1, high=8, log=True),
    }
    settings: Settings = {}
    for name in get_free_names(algo, additional_args.get("fixed_names", ())):
        value = suggesters[name](name)
        settings[name] = LinearDecay(float(str(value).removeprefix("lin_"))) if name in _SCHEDULE_NAMES else value
    return settings


def _suggest_linear_decay(trial: optuna.Trial, name: str, max_start: float) -> str:
    choices = [f"lin_{start:.2g}" for start in np.geomspace(max_start / 50, max_start, 8)]
    return trial.suggest_categorical(name, choices)


def _suggest_episode_count(trial: optuna.Trial, n_envs: int, group_size: int, name: str) -> int:
    low = round_up_to_groups(max(2, n_envs), group_size)
    high = round_up_to_groups(max(16, 4 * n_envs, 4 * group_size), group_size)
    # Optuna has no logarithmic scale with a step.
    return trial.suggest_int(name, low, high, step=group_size, log=group_size == 1)


def round_up_to_groups(episode_count: int, group_size: int) -> int:
    return group_size * math.ceil(episode_count / group_size)


def convert_params(params: Settings) -> Settings:
    """A trial's settings. Only the studies of sb3-pg 0.2 and before stored them in another form."""
    settings = dict(params)
    if "one_minus_gamma" in settings:
        settings["gamma"] = 1 - settings.pop("one_minus_gamma")
        settings |= {key: f"lin_{params[key]!r}" for key in _SCHEDULE_NAMES if key in params}
    return settings


SAMPLERS = {algo: partial(sample_settings, algo) for algo in SEARCHED_NAMES}
