"""A compiled ``VecNormalize.step``. SB3's makes fifty NumPy calls, which take longer than a simple env's step."""

import math
from operator import attrgetter

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pg.jit import jit
from sb3_pg.library_code import is_unmodified
from sb3_pg.sb3_internals import set_original_step
from sb3_pg.vec_env.container_steps import StepFunction, StepResult
from sb3_pg.vec_env.finite import check_finite

_get_settings = attrgetter("clip_obs", "clip_reward", "epsilon", "gamma")


def can_compile(env: VecNormalize) -> bool:
    """Whether ``env`` normalises a vector of floats, with unmodified statistics and scalar settings."""
    space = env.observation_space
    return (
        isinstance(space, spaces.Box)
        and len(space.shape) == 1
        and np.dtype(space.dtype).char in "fd"
        and all(isinstance(setting, (float, int)) for setting in _get_settings(env))
        and _is_unmodified_statistics(env.ret_rms, ())
        and (not env.norm_obs or _is_unmodified_statistics(env.obs_rms, space.shape))
    )


def _is_unmodified_statistics(statistics: object, shape: tuple[int, ...]) -> bool:
    return (
        type(statistics) is RunningMeanStd
        and is_unmodified(statistics, "update", "update_from_moments")
        and getattr(statistics.mean, "shape", None) == shape
        and getattr(statistics.var, "shape", None) == shape
    )


def step_compiled_normalize(
    env: VecNormalize, inner_step: StepFunction, actions: np.ndarray, env_indices: np.ndarray | None
) -> StepResult:
    """The result is validated as by ``validate_step_result``."""
    raw_obs, rewards, dones, infos = inner_step(actions, env_indices)
    set_original_step(env, env_indices, raw_obs, rewards)

    if env.norm_obs:
        obs_rms: RunningMeanStd = env.obs_rms  # type: ignore[assignment]
        if obs_rms.mean.shape != raw_obs.shape[1:] or obs_rms.var.shape != raw_obs.shape[1:]:
            raise ValueError(f"VecNormalize's statistics do not fit observations of shape {raw_obs.shape[1:]}.")
        if env.training:
            # Copies, because snapshot_statistics keeps references to the previous arrays.
            obs_rms.mean = obs_rms.mean.astype(np.float64)
            obs_rms.var = obs_rms.var.astype(np.float64)
            obs_rms.count = _update_moments(raw_obs, obs_rms.mean, obs_rms.var, float(obs_rms.count))
        obs = np.empty(raw_obs.shape, np.float32)
        _standardize(raw_obs, obs_rms.mean, obs_rms.var, float(env.epsilon), float(env.clip_obs), obs)
    else:
        obs = raw_obs.copy()

    ret_rms = env.ret_rms
    if env.training:
        if env_indices is None:
            returns = env.returns * env.gamma + rewards
            env.returns = returns
        else:
            returns = env.returns[env_indices] * env.gamma + rewards
            env.returns[env_indices] = returns
        mean = np.array([ret_rms.mean], np.float64)
        var = np.array([ret_rms.var], np.float64)
        ret_rms.count = _update_moments(returns.reshape(-1, 1), mean, var, float(ret_rms.count))
        ret_rms.mean = mean[0]
        ret_rms.var = var[0]
    if env.norm_reward:
        scaled_rewards = rewards / math.sqrt(ret_rms.var + env.epsilon)
        rewards = np.minimum(np.maximum(scaled_rewards, -env.clip_reward), env.clip_reward)

    for row in dones.nonzero()[0].tolist():
        env.returns[row if env_indices is None else env_indices[row]] = 0
        if "terminal_observation" in infos[row]:
            terminal_obs = np.asarray(infos[row]["terminal_observation"], raw_obs.dtype)
            check_finite(terminal_obs, env_index=row)  # Clipping would hide an infinity.
            infos[row]["terminal_observation"] = env.normalize_obs(terminal_obs)

    obs = obs.astype(env.observation_space.dtype, copy=False)
    rewards = rewards.astype(np.float32)
    check_finite(obs, rewards)
    return obs, rewards, dones, infos


@jit
def _update_moments(rows: np.ndarray, mean: np.ndarray, var: np.ndarray, count: float) -> float:
    """Welford's update of a running mean and variance, in place. Returns the new count."""
    for row in range(len(rows)):
        count += 1
        for i in range(len(mean)):
            delta = rows[row, i] - mean[i]
            mean[i] += delta / count
            var[i] += (delta * (rows[row, i] - mean[i]) - var[i]) / count
    return count


@jit
def _standardize(
    rows: np.ndarray, mean: np.ndarray, var: np.ndarray, epsilon: float, limit: float, out: np.ndarray
) -> None:
    for row in range(len(rows)):
        for i in range(len(mean)):
            z = (rows[row, i] - mean[i]) / math.sqrt(var[i] + epsilon)
            out[row, i] = limit if z > limit else -limit if z < -limit else z
