"""Passes a step of all or some envs through SB3's own VecEnv wrappers."""

from functools import partial

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_pg import sb3_internals
from sb3_pg.data import observations
from sb3_pg.library_code import is_unmodified
from sb3_pg.sb3_internals import PER_ENV_ATTRIBUTES, STEP_METHODS, VEC_NORMALIZE_METHODS
from sb3_pg.vec_env.compiled_normalize import can_compile, step_compiled_normalize
from sb3_pg.vec_env.container_steps import StepFunction, StepResult
from sb3_pg.vec_env.finite import check_finite

#: The methods that a wrapper's step calls, besides ``STEP_METHODS``.
_HELPER_METHODS: dict[type, tuple[str, ...]] = {
    VecNormalize: VEC_NORMALIZE_METHODS,
    VecTransposeImage: ("transpose_observations",),
}


def create_wrapper_step(wrapper: VecEnv, inner_step: StepFunction) -> StepFunction | None:
    """The step of ``wrapper`` on top of ``inner_step``, or ``None`` if it runs user code."""
    cls = type(wrapper)
    if cls not in PER_ENV_ATTRIBUTES or not is_unmodified(wrapper, *STEP_METHODS, *_HELPER_METHODS.get(cls, ())):
        return None
    if isinstance(wrapper, VecFrameStack) and not is_unmodified(wrapper.stacked_obs, "update"):
        return None
    if isinstance(wrapper, VecNormalize) and can_compile(wrapper):
        return partial(step_compiled_normalize, wrapper, inner_step)
    return partial(_step_wrapper, wrapper, inner_step)


def _step_wrapper(
    wrapper: VecEnv, inner_step: StepFunction, actions: np.ndarray, env_indices: np.ndarray | None
) -> StepResult:
    # VecNormalize's clipping would hide an infinite terminal observation.
    inner_env = _InnerEnvProxy(inner_step, env_indices, checks_terminal_observations=isinstance(wrapper, VecNormalize))
    return sb3_internals.step_wrapper_proxy(wrapper, inner_env, actions, env_indices)


class _InnerEnvProxy:
    """Replaces a wrapper's ``venv`` for one step."""

    def __init__(self, step: StepFunction, env_indices: np.ndarray | None, checks_terminal_observations: bool) -> None:
        self._step = step
        self._env_indices = env_indices
        self._checks_terminal_observations = checks_terminal_observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> StepResult:
        result = self._step(self._actions, self._env_indices)
        if self._checks_terminal_observations:
            _, _, dones, infos = result
            for row in dones.nonzero()[0].tolist():
                terminal_obs = observations.apply(np.atleast_1d, infos[row].get("terminal_observation", 0))
                check_finite(terminal_obs, env_index=row)
        return result
