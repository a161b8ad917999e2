"""What the two Monte Carlo algorithms share: their batches consist of whole episodes."""

import math
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Protocol

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.optimization.batch_size import BatchSize
from sb3_pg.optimization.exploration import Exploration
from sb3_pg.optimization.schedules import Schedule
from sb3_pg.optimization.updater import UpdateConfig
from sb3_pg.policies.actions import get_gaussian_size
from sb3_pg.rollout.stop_conditions import EpisodeLimit, MemoryLimit, StepBudget
from sb3_pg.vec_env.conversion import uses_subprocesses

MIN_EPISODES_ON_WORKERS = 4
#: The step grows with the batch to this power. Noise alone would allow 0.5, but such steps overshoot.
STEP_SIZE_POWER = 0.25


class EpisodicSettings(Protocol):
    """The constructor arguments that describe a batch of episodes."""

    n_episodes: int | None
    group_size: int
    max_episode_steps: int
    n_workers: int | None
    executor: Executor | None


def validate_episodic_settings(settings: EpisodicSettings, memory_limit: MemoryLimit) -> None:
    validate_whole_groups("n_episodes", settings.n_episodes, settings.group_size)
    if settings.executor is not None and not isinstance(settings.executor, Executor):
        raise ValueError(
            f"executor must be a concurrent.futures.Executor, got {settings.executor!r}. "
            "With Dask, pass client.get_executor(pure=False)."
        )
    if settings.executor is not None and settings.n_workers is not None:
        raise ValueError("Pass n_workers for a local pool or your own executor, not both.")
    memory_limit.check(settings.n_episodes or 0, "n_episodes")


def validate_whole_groups(name: str, episode_count: int | None, group_size: int) -> None:
    if (episode_count or 0) % group_size:
        raise ValueError(f"{name} must be a multiple of group_size={group_size}, got {episode_count}.")


def round_up_to_groups(episode_count: int, group_size: int) -> int:
    return group_size * math.ceil(episode_count / group_size)


def create_exploration(action_space: spaces.Space, success_reduction: float) -> Exploration:
    """A Gaussian's entropy has no upper limit, so it gets no larger bonus, and its entries share the small one."""
    start = 0.03 / get_gaussian_size(action_space)
    exploration = Exploration(start=start, updates=300, power=1, success_reduction=success_reduction)
    if isinstance(action_space, spaces.Box):
        return exploration
    return replace(exploration, extra_coefficient=0.05, penalty_factor=3.0)


def create_episode_limit(
    settings: EpisodicSettings,
    batch_size: BatchSize,
    memory_limit: MemoryLimit,
    *,
    env: VecEnv,
    n_rollout_steps: int | None,
    finished_episode_count: int,
    max_episode_count: float,
    remaining_step_count: float,
    min_default_episode_count: int = 1,
    runs_greedy: bool = False,
) -> EpisodeLimit:
    """The stop condition that ``n_episodes`` and ``n_rollout_steps`` give, or without both ``batch_size``."""
    limit = EpisodeLimit(
        n_episodes=settings.n_episodes or max(env.num_envs, min_default_episode_count),
        min_steps=(n_rollout_steps or 0) * env.num_envs,
        max_episode_steps=settings.max_episode_steps,
        memory=memory_limit,
        first_env=finished_episode_count % env.num_envs,
        max_episodes=max_episode_count,
        mean_length=batch_size.mean_episode_length,
        group_size=settings.group_size,
        runs_greedy=runs_greedy,
    )
    if settings.n_episodes is not None or n_rollout_steps is not None:
        return limit
    if settings.n_workers is not None or settings.executor is not None:
        episode_count = max(batch_size.get_episode_count(1, False), MIN_EPISODES_ON_WORKERS)
    else:
        episode_count = batch_size.get_episode_count(env.num_envs, uses_subprocesses(env))
    limit.n_episodes = max(episode_count, min_default_episode_count)
    limit.min_steps = batch_size.get_min_step_count()
    if not batch_size.ends_with_learn:
        remaining_step_count = math.inf
    limit.budget = StepBudget(remaining_step_count, batch_size.max_episode_length, min_default_episode_count)
    return limit


def scale_step_to_batch(
    config: UpdateConfig, model: Any, batch_size: BatchSize, default_target_kl: Schedule
) -> UpdateConfig:
    """A larger step for the batch in ``model``'s buffer, whose gradient is less noisy if many envs made it larger.

    A ``learning_rate`` or a ``target_kl`` of the user's stays as it is.
    """
    if model.n_envs == 1 or model.n_episodes or model.n_steps or model.batch_size:
        return config
    size_ratio = batch_size.get_size_ratio(model.rollout_buffer.batch)
    step_factor = size_ratio**STEP_SIZE_POWER
    learning_rate = config.learning_rate
    if vars(model)["learning_rate"] is None:
        learning_rate *= step_factor
    target_kl = config.target_kl
    if target_kl is not None and model.target_kl == default_target_kl:
        target_kl *= step_factor**2  # The divergence of a small step grows with its square.
    return replace(config, learning_rate=learning_rate, target_kl=target_kl, vf_steps=size_ratio * config.vf_steps)
