"""Steps and resets a VecEnv, and returns validated arrays that the caller owns."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from operator import attrgetter

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_pg import sb3_internals
from sb3_pg.data import observations
from sb3_pg.data.observations import Observations
from sb3_pg.vec_env import resets
from sb3_pg.vec_env.compiled_normalize import can_compile
from sb3_pg.vec_env.container_steps import (
    StepFunction,
    StepPath,
    StepResult,
    create_container_path,
    validate_step_result,
)
from sb3_pg.vec_env.conversion import get_wrapper_chain
from sb3_pg.vec_env.external_steps import ExternalStepDetector, create_external_step_detector
from sb3_pg.vec_env.finite import NonFiniteError, check_finite
from sb3_pg.vec_env.gym_vec_env import GymVecEnv
from sb3_pg.vec_env.monitors import EpisodeReturnReader
from sb3_pg.vec_env.output_space import get_output_space, promote_frame_stacks
from sb3_pg.vec_env.wrapper_steps import create_wrapper_step

_get_step_methods = attrgetter(*sb3_internals.STEP_METHODS)
_get_normalize_state = attrgetter("norm_obs", *sb3_internals.VEC_NORMALIZE_METHODS)
_get_inner_env = attrgetter("venv")


class EnvStepper:
    """The env loop's only access to the envs.

    If every layer of the VecEnv is unmodified library code, the stepper passes each step through the layers itself.
    That fast path can also step a subset of the envs. Otherwise it calls ``env.step``.
    """

    #: Whether an env whose episode ends is reset by its next step, unless all the envs ended together.
    delays_resets: bool
    #: Whether the envs may be reset in mid-episode.
    can_reset_early: bool
    # ``refresh`` can change the following attributes.
    #: Whether ``step`` accepts ``env_indices``.
    can_pause: bool
    #: The space of the returned observations. Its dtypes may differ from those that the VecEnv declares.
    observation_space: spaces.Space
    #: The fast path's innermost step, or ``PlainPath``.
    path: StepPath
    return_reader: EpisodeReturnReader

    def __init__(self, env: VecEnv) -> None:
        self.env = env
        self.detects_external_steps = False
        self._inspect_layers()
        self.refresh()

    def _inspect_layers(self) -> None:
        self._layers = get_wrapper_chain(self.env)
        self._wrappers = self._layers[:-1]
        self.container = self._layers[-1]
        self._normalizers = [layer for layer in self._wrappers if isinstance(layer, VecNormalize)]
        self._vec_monitors = [layer for layer in self._wrappers if isinstance(layer, VecMonitor)]
        self.can_reset_early = resets.can_reset_early(self.container)
        self.delays_resets = isinstance(self.container, GymVecEnv) and self.container.delays_resets
        if self.delays_resets and any(isinstance(layer, VecFrameStack) for layer in self._wrappers):
            raise ValueError(
                "VecFrameStack would mix two episodes here, because this vector env resets one step late. Stack "
                "frames in each env with gymnasium.wrappers.FrameStackObservation, or use make_vec_env."
            )
        self._promote_vec_monitors()
        self._signature: list[object] = []
        self._detector: ExternalStepDetector | None = None
        self.set_external_step_detection(self.detects_external_steps)

    def refresh(self) -> None:
        """Select the step path again if user code has changed the VecEnv."""
        if self._wrappers and list(map(_get_inner_env, self._wrappers)) != self._layers[1:]:
            self._inspect_layers()
        signature: list[object] = list(map(_get_step_methods, self._layers))
        for normalizer in self._normalizers:
            signature.append(_get_normalize_state(normalizer))
            signature.append(can_compile(normalizer))
        if signature != self._signature:
            self._signature = signature
            self._select_path()

    def _select_path(self) -> None:
        container = self.container
        promote_frame_stacks(self._layers)
        self.observation_space = get_output_space(self._layers)
        container_path = create_container_path(container)
        fast_step = None if container_path is None else self._compose_fast_step(container_path)
        if container_path is None or fast_step is None:
            self.path = PlainPath(self._layers, self.observation_space)
            self._step: StepFunction = self.path.step
            self.can_pause = False
        else:
            self.path = container_path
            self._step = fast_step
            self.can_pause = not isinstance(container, GymVecEnv) or container.can_pause
        if self._vec_monitors and isinstance(container, GymVecEnv) and self.delays_resets:
            self._step = partial(_step_and_discard_reset_steps, container, self._vec_monitors, self._step)
        self.return_reader = EpisodeReturnReader(self._layers, fast_step is not None, self.can_reset_early)

    def _compose_fast_step(self, container_path: StepPath) -> StepFunction | None:
        step: StepFunction = container_path.step
        for wrapper in reversed(self._wrappers):
            wrapper_step = create_wrapper_step(wrapper, step)
            if wrapper_step is None:
                return None
            step = wrapper_step
        is_validated = not self._wrappers or (isinstance(self.env, VecNormalize) and can_compile(self.env))
        return step if is_validated else partial(_step_and_validate, step, self.observation_space)

    def step(self, actions: np.ndarray, env_indices: np.ndarray | None = None) -> StepResult:
        """Step every env, or only the sorted ``env_indices``. Actions and results have a row for each that steps."""
        if env_indices is not None and not self.can_pause:
            raise ValueError("This VecEnv cannot pause an env.")
        try:
            return self._step(actions, env_indices)
        except NonFiniteError as error:
            env_index = error.env_index if env_indices is None else int(env_indices[error.env_index])
            raise NonFiniteError(env_index, error.description) from None
        finally:
            if self.detects_external_steps and self._detector is not None:
                self._detector.record_state()

    def reset(self, seeds: Sequence[int] | None = None) -> Observations:
        """Reset every env, each with its own seed if ``seeds`` is given."""
        if seeds is not None:
            self.validate_individual_seeding()
            if len(seeds) != self.container.num_envs:
                raise ValueError(f"Got {len(seeds)} seeds for {self.container.num_envs} envs.")
            sb3_internals.set_reset_seeds(self.container, seeds)
        restore_statistics = snapshot_statistics(self._normalizers)
        obs = observations.cast_to_space(self.env.reset(), self.observation_space)
        self._promote_vec_monitors()
        if self._detector is not None:
            self._detector.record_state()
        _check_layers_finite(self._layers, obs, None, restore_statistics)
        return obs

    def validate_individual_seeding(self) -> None:
        """Raise unless ``reset`` accepts ``seeds``."""
        if not resets.accepts_individual_seeds(self.container):
            reason = "it takes no seed for each of its envs. Use make_vec_env"
        elif not self.can_reset_early:
            reason = "it may not be reset in mid-episode (EpisodicLifeEnv, or a Monitor with allow_early_resets=False)"
        else:
            return
        raise ValueError(f"The env cannot be seeded per episode, because {reason}.")

    def set_external_step_detection(self, is_enabled: bool) -> None:
        """Start detecting external steps from now on, or stop. Steps are faster without it."""
        self.detects_external_steps = is_enabled
        if not is_enabled:
            return
        if self._detector is None:
            self._detector = create_external_step_detector(self.container)
        else:
            self._detector.record_state()

    def was_stepped_externally(self) -> bool:
        """Whether other code has stepped or reset the envs since our last step or reset."""
        return self._detector is not None and self._detector.has_state_changed()

    def _promote_vec_monitors(self) -> None:
        for monitor in self._vec_monitors:
            sb3_internals.promote_vec_monitor_returns(monitor)


class PlainPath:
    """Calls ``step`` on the outermost of ``layers``, so it supports any VecEnv."""

    def __init__(self, layers: Sequence[VecEnv], observation_space: spaces.Space) -> None:
        self._layers = layers
        self._observation_space = observation_space
        self._normalizers = [layer for layer in layers if isinstance(layer, VecNormalize)]
        self._last_rewards = np.zeros(layers[0].num_envs)

    def step(self, actions: np.ndarray, env_indices: np.ndarray | None) -> StepResult:
        restore_statistics = snapshot_statistics(self._normalizers)
        obs, self._last_rewards, dones, infos = self._layers[0].step(actions)
        obs = observations.cast_to_space(obs, self._observation_space)
        rewards = np.array(self._last_rewards, np.float32).reshape(-1)
        _check_layers_finite(self._layers, obs, rewards, restore_statistics)
        return obs, rewards, np.array(dones, bool).reshape(-1), infos

    def get_raw_rewards(self, env_indices: np.ndarray) -> np.ndarray:
        rewards = self._last_rewards
        for normalizer in self._normalizers:
            if len(normalizer.old_reward) == len(env_indices):
                rewards = normalizer.old_reward
        return np.asarray(rewards, np.float64).reshape(-1)


def _check_layers_finite(
    layers: Sequence[VecEnv], obs: Observations, rewards: np.ndarray | None, restore_statistics: Callable[[], None]
) -> None:
    """Check from the inside out: normalisation spreads one env's NaN to all, and clipping hides an infinity.

    ``rewards`` is ``None`` after a reset.
    """
    results: list[tuple] = [(obs, rewards)]
    for layer in layers:
        if isinstance(layer, VecNormalize) and "old_obs" in vars(layer):
            results.append((layer.old_obs, layer.old_reward))
    try:
        for layer_obs, layer_rewards in reversed(results):
            check_finite(layer_obs, np.asarray(() if rewards is None else layer_rewards, np.float32).reshape(-1))
    except NonFiniteError:
        restore_statistics()
        container = layers[-1]
        if isinstance(container, DummyVecEnv) and container.num_envs == layers[0].num_envs:
            # A custom wrapper may have spread the value too, so the container's error takes precedence.
            check_finite(container.buf_obs, container.buf_rews[:0] if rewards is None else container.buf_rews)
        raise


def snapshot_statistics(normalizers: Sequence[VecNormalize]) -> Callable[[], None]:
    """Returns a function that restores the running statistics of ``normalizers`` to their present values."""
    snapshots = []
    for normalizer in normalizers:
        obs_rms = vars(normalizer).get("obs_rms", {})
        all_obs_statistics = obs_rms.values() if isinstance(obs_rms, dict) else [obs_rms]
        for statistics in (normalizer.ret_rms, *all_obs_statistics):
            # SB3's class replaces its arrays, but a subclass may write into them.
            state = vars(statistics).copy() if type(statistics) is RunningMeanStd else deepcopy(vars(statistics))
            snapshots.append((statistics, state))

    def restore_statistics() -> None:
        for statistics, state in snapshots:
            vars(statistics).update(state)

    return restore_statistics


def _step_and_validate(
    step: StepFunction, observation_space: spaces.Space, actions: np.ndarray, env_indices: np.ndarray | None
) -> StepResult:
    return validate_step_result(step(actions, env_indices), observation_space)


def _step_and_discard_reset_steps(
    container: GymVecEnv,
    monitors: list[VecMonitor],
    step: StepFunction,
    actions: np.ndarray,
    env_indices: np.ndarray | None,
) -> StepResult:
    """``VecMonitor`` would count an env's autoreset step as the first step of its next episode."""
    resetting_envs = container.resetting_envs
    result = step(actions, env_indices)
    for monitor in monitors:
        monitor.episode_returns[resetting_envs] = 0
        monitor.episode_lengths[resetting_envs] = 0
    return result
