"""The only env loop. Training, workers and diagnostics all collect steps with ``EnvLoop.collect``."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sb3_contrib.common.maskable.utils import EXPECTED_METHOD_NAME
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.backends import Backend
from sb3_pg.backends.base import LstmStates, use_seeded_rng
from sb3_pg.data import observations
from sb3_pg.data.batch import Batch
from sb3_pg.data.observations import Observations
from sb3_pg.data.step_store import StepStore
from sb3_pg.jit import jit_without_allocation
from sb3_pg.policies import introspection
from sb3_pg.policies.actions import create_action_converter, validate_action_masks
from sb3_pg.rollout.observer import RolloutObserver, VectorStep
from sb3_pg.rollout.pausing import PausedEnvs
from sb3_pg.rollout.segments import SegmentIndex
from sb3_pg.rollout.stop_conditions import PAUSED, EpisodeLimit, StopCondition
from sb3_pg.vec_env import GymVecEnv
from sb3_pg.vec_env.finite import NonFiniteError, check_finite
from sb3_pg.vec_env.stepper import EnvStepper

EXTERNAL_STEP_MESSAGE = (
    "A callback stepped or reset the training env in the middle of an episode, as an evaluation on it does, so "
    "nothing was learned from this batch. Give the evaluation an env of its own: EvalCallback(make_vec_env(...))."
)


class Position(NamedTuple):
    """How far each env is into its episode."""

    steps: np.ndarray
    total_rewards: np.ndarray
    lstm_states: LstmStates


class EnvLoop:
    """Runs a policy in a VecEnv, and tracks each env's position in its episode.

    Call ``reset`` or ``resume`` first. ``backend``, ``rng`` and ``sde_sample_freq`` may be replaced between batches.
    """

    # While some envs are paused, these three have rows for the active envs only.
    obs: Observations
    episode_starts: np.ndarray
    _lstm_states: LstmStates

    def __init__(self, env: VecEnv, backend: Backend, rng: np.random.Generator, sde_sample_freq: int) -> None:
        self.env = env
        self.backend = backend
        self.rng = rng
        self.sde_sample_freq = sde_sample_freq
        self.stepper = EnvStepper(env)
        self._n_envs = env.num_envs
        self._to_env_actions = create_action_converter(backend.policy, env.action_space)
        #: Counts vector steps.
        self._step_index = 0
        self._all_envs = np.arange(env.num_envs)
        self._active_envs = self._all_envs
        self._paused_envs = PausedEnvs(env.num_envs)
        #: The backend for whose policy ``_mask_sizes`` was read.
        self._mask_backend: Backend | None = None

    def get_position(self) -> Position:
        return Position(self._step_index - self._episode_start_steps, self._total_rewards, self._lstm_states)

    def resume(self, obs: Observations, position: Position | None = None) -> None:
        """Continue from ``obs``. By default, every env is at the start of an episode."""
        if position is None:
            position = Position(np.zeros(self._n_envs, np.int64), np.zeros(self._n_envs), None)
        self.obs = observations.cast_to_space(obs, self.stepper.observation_space)
        self.episode_starts = position.steps == 0
        self._lstm_states = position.lstm_states
        #: The step index of the first step of each env's current episode, or ``PAUSED``.
        self._episode_start_steps = self._step_index - position.steps
        #: The sum of each episode's rewards so far. It stays 0 if a monitor records the return of every episode.
        self._total_rewards = position.total_rewards
        self._was_stepped_externally = False
        try:
            check_finite(self.obs)
        except NonFiniteError as error:
            raise _create_non_finite_error(error.env_index, error.description, 0) from None

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        """Start a new episode in every env, each with its own seed if ``seeds`` is given."""
        try:
            self.resume(self.stepper.reset(seeds))
        except NonFiniteError as error:
            raise _create_non_finite_error(error.env_index, error.description, 0) from None

    def collect(
        self, stop_condition: StopCondition, store: StepStore, observer: RolloutObserver, deterministic: bool = False
    ) -> Batch | None:
        """Add steps to ``store`` until ``stop_condition`` is met. Returns ``None`` if ``observer`` stopped it."""
        stepper = self.stepper
        if observer.may_use_env != stepper.detects_external_steps:
            stepper.set_external_step_detection(observer.may_use_env)
        if observer.may_use_env and (self._was_stepped_externally or stepper.was_stepped_externally()):
            self.reset()
        if stop_condition.whole_episodes and stepper.can_reset_early and self._has_unfinished_episodes():
            self.reset()  # Those episodes started under earlier weights.

        first_step = self._step_index
        can_pause = stop_condition.whole_episodes and self._n_envs > 1 and stepper.can_pause
        stop_condition.start(first_step, self._episode_start_steps, can_pause)
        segments = SegmentIndex(first_step, None if self._lstm_states is None else self._mask_lstm_states())
        try:
            is_complete = self._run_steps(stop_condition, store, segments, observer, can_pause, deterministic)
        except NonFiniteError as error:
            episode_step = self._step_index + 1 - self._episode_start_steps[error.env_index]
            raise _create_non_finite_error(error.env_index, error.description, episode_step) from None
        if self._active_envs is not self._all_envs:
            self._unpause_envs()

        if not is_complete:
            return None
        if stop_condition.whole_episodes:
            return segments.build_batch(store, self._step_index, self._episode_start_steps, None)
        if self._step_index == first_step + 1:
            return segments.build_single_step_batch(store, self._episode_start_steps, self.obs, stepper.delays_resets)
        return segments.build_batch(store, self._step_index, self._episode_start_steps, self.obs)

    def _has_unfinished_episodes(self) -> bool:
        return bool((self._episode_start_steps < self._step_index).any())

    def _run_steps(
        self,
        stop_condition: StopCondition,
        store: StepStore,
        segments: SegmentIndex,
        observer: RolloutObserver,
        can_pause: bool,
        deterministic: bool,
    ) -> bool:
        """Returns false if ``observer`` stopped the batch. Rare work is behind flags, since a call costs too much."""
        stepper = self.stepper
        rng = None if deterministic else self.rng
        count_steps = observer.count_steps
        to_env_actions = self._to_env_actions
        env_subset = self._pause_unadmitted_envs(stop_condition, segments) if can_pause else None
        noise_envs = None  # The active envs for which gSDE's noise was sampled.
        should_continue = True

        while should_continue and not self._was_stepped_externally:
            if self._step_index >= stop_condition.next_check_step:
                if not isinstance(stop_condition, EpisodeLimit):
                    break
                if not stop_condition.is_running(self._step_index, self._episode_start_steps):
                    break
            backend = self.backend
            obs = self.obs
            masks = self._get_action_masks() if backend.is_maskable else None
            if backend.uses_sde and (noise_envs is not self._active_envs or self._is_noise_due(segments.first_step)):
                noise_envs = self._active_envs
                with use_seeded_rng(self.rng, backend.network.device):
                    backend.policy.reset_noise(len(noise_envs))
            lstm_states = self._mask_lstm_states() if backend.is_recurrent else None
            actions, new_lstm_states = backend.sample_actions(obs, masks, lstm_states, rng)
            env_actions = to_env_actions(actions)

            new_obs, rewards, dones, infos = stepper.step(env_actions, env_subset)
            count_steps(len(rewards))
            if not stepper.return_reader.covers_all_episodes:
                raw_rewards = stepper.path.get_raw_rewards(self._active_envs)
                _add_rewards(
                    self._total_rewards, self._active_envs, raw_rewards, self._episode_start_steps, self._step_index
                )

            value = None
            log_prob = None
            if observer.observes_steps and observer.is_step_due():
                step = VectorStep(
                    obs,
                    self.episode_starts,
                    masks,
                    self._lstm_states,
                    actions,
                    env_actions,
                    new_obs,
                    rewards,
                    dones,
                    infos,
                    self._active_envs,
                )
                should_continue = self._notify_step(step, stop_condition, observer)
                value, log_prob = observer.get_buffer_extras()
            if masks is None:
                store.add(obs, actions, rewards, self.episode_starts, value, log_prob)
            else:
                store.add(obs, actions, rewards, self.episode_starts, value, log_prob, action_masks=masks)

            self._step_index += 1
            has_episode_ended = 1 in dones.tobytes()  # Faster than NumPy's ``any``.
            if has_episode_ended:
                self._end_episodes(dones.nonzero()[0].tolist(), infos, stop_condition, segments, observer)
            self.obs = new_obs
            self.episode_starts = dones
            self._lstm_states = new_lstm_states
            if has_episode_ended and can_pause:
                env_subset = self._pause_unadmitted_envs(stop_condition, segments)
        return should_continue

    def _notify_step(self, step: VectorStep, stop_condition: StopCondition, observer: RolloutObserver) -> bool:
        if self._active_envs is self._all_envs:
            should_continue = observer.notify_step(step)
        else:
            expanded_step = self._paused_envs.expand_step(step, self.stepper.container.reset_infos)
            should_continue = observer.notify_step(expanded_step)
            # Callbacks may edit these two in place.
            step.rewards[:] = expanded_step.rewards[self._active_envs]
            observations.put(step.new_obs, slice(None), observations.take(expanded_step.new_obs, self._active_envs))
        if observer.runs_user_code:
            # After the batch's last step, the update validates the backend.
            if stop_condition.whole_episodes or self._step_index + 1 < stop_condition.next_check_step:
                self.backend = observer.get_sampling_backend()
            self.stepper.refresh()
        self._was_stepped_externally = observer.may_use_env and self.stepper.was_stepped_externally()
        if self._was_stepped_externally and stop_condition.whole_episodes and should_continue:
            raise ValueError(EXTERNAL_STEP_MESSAGE)
        return should_continue

    def _end_episodes(
        self,
        rows: list[int],
        infos: Sequence[dict],
        stop_condition: StopCondition,
        segments: SegmentIndex,
        observer: RolloutObserver,
    ) -> None:
        """Record the episodes that ended in these rows of the last step, and start the next ones."""
        stepper = self.stepper
        end_step = self._step_index
        next_step_is_reset = stepper.delays_resets and len(rows) < self._n_envs
        ended_episodes = []
        for row in rows:  # On so few rows, NumPy's index arrays take longer than a loop.
            env_index = self._active_envs.item(row)
            start_step = self._episode_start_steps.item(env_index)
            ended_episodes.append((row, env_index, start_step, self._total_rewards.item(env_index)))
            self._episode_start_steps[env_index] = end_step + 1 if next_step_is_reset else end_step
            self._total_rewards[env_index] = 0

        segment_fields = []
        terminal_observations = []
        episodes = []
        for row, env_index, start_step, total_reward in ended_episodes:
            info = infos[row]
            if observer.observes_steps and stop_condition.whole_episodes:
                self._paused_envs.store_info(env_index, info)
            if not stop_condition.end_episode(env_index, end_step, self._episode_start_steps):
                continue
            is_terminated = not info.get("TimeLimit.truncated", False)
            terminal_obs = info.get("terminal_observation")
            if terminal_obs is None:
                if not is_terminated:
                    raise ValueError(f"Env {env_index} was truncated, but its info has no 'terminal_observation'.")
                terminal_obs = observations.take(self.obs, row)  # A terminal state's value is never read.
            length = end_step - start_step
            recorded_return = stepper.return_reader.read_return(env_index, info, length)
            segment_fields.append((env_index, start_step, end_step, is_terminated))
            terminal_observations.append(terminal_obs)
            episodes.append((info, total_reward if recorded_return is None else recorded_return, length))
        if not episodes:
            return

        last_observations = observations.stack(terminal_observations, stepper.observation_space)
        try:
            check_finite(last_observations)
        except NonFiniteError as error:
            env_index, start_step, _, _ = segment_fields[error.env_index]
            raise _create_non_finite_error(env_index, error.description, end_step - start_step) from None
        segments.add_episodes(segment_fields, last_observations)
        observer.notify_episodes(episodes)

    def _pause_unadmitted_envs(self, stop_condition: StopCondition, segments: SegmentIndex) -> np.ndarray | None:
        """Pause the envs whose new episode is not in the batch. Returns the active envs, or ``None`` for all."""
        assert isinstance(stop_condition, EpisodeLimit)
        stays_active = stop_condition.is_admitted[self._active_envs] | ~self.episode_starts
        if stays_active.any() and not stays_active.all():
            self._paused_envs.store_observations(self._active_envs, self.obs)
            self._episode_start_steps[self._active_envs[~stays_active]] = PAUSED
            self._active_envs = self._active_envs[stays_active]
            self.obs = observations.take(self.obs, stays_active)
            self.episode_starts = self.episode_starts[stays_active]
            if self._lstm_states is not None:
                self._lstm_states = self._lstm_states[:, :, stays_active]
            segments.set_active_envs(self._step_index, self._active_envs)
        return None if self._active_envs is self._all_envs else self._active_envs

    def _unpause_envs(self) -> None:
        self._paused_envs.store_observations(self._active_envs, self.obs)
        self._episode_start_steps[self._episode_start_steps == PAUSED] = self._step_index
        self._active_envs = self._all_envs
        self.obs = self._paused_envs.obs
        self.episode_starts = self._episode_start_steps == self._step_index
        self._lstm_states = None

    def _mask_lstm_states(self) -> LstmStates:
        """Zero the LSTM states of the envs that start an episode, and return the states."""
        if self._lstm_states is not None:
            is_mid_episode = self._episode_start_steps[self._active_envs] < self._step_index
            self._lstm_states = self._lstm_states * is_mid_episode[:, None]
        return self._lstm_states

    def _get_action_masks(self) -> np.ndarray:
        active_envs = self._active_envs
        if self._mask_backend is not self.backend:
            self._mask_backend = self.backend
            self._mask_sizes = introspection.get_mask_sizes(self.backend.policy)
        sizes = self._mask_sizes
        if isinstance(self.stepper.container, GymVecEnv):  # Its ``env_method`` does not accept ``indices``.
            masks = validate_action_masks(self.env.env_method(EXPECTED_METHOD_NAME), sizes)[active_envs]
        else:
            masks = validate_action_masks(
                self.env.env_method(EXPECTED_METHOD_NAME, indices=active_envs.tolist()), sizes
            )
        env_index = _find_env_without_action(masks, sizes, active_envs, self._episode_start_steps, self._step_index)
        if env_index >= 0:
            raise ValueError(f"Env {env_index}'s action_masks() allows no action, though its episode has not ended.")
        return masks

    def _is_noise_due(self, first_step: int) -> bool:
        return self.sde_sample_freq > 0 and (self._step_index - first_step) % self.sde_sample_freq == 0


def _create_non_finite_error(env_index: int, description: str, episode_step: int) -> ValueError:
    location = f"at step {episode_step} of its episode" if episode_step else "on reset, at step 0"
    return ValueError(
        f"Env {env_index} returned {description} {location}. "
        "Rewards and observations must be finite: no NaN or infinity. Nothing was learned from this batch."
    )


@jit_without_allocation
def _add_rewards(
    totals: np.ndarray, env_indices: np.ndarray, rewards: np.ndarray, episode_start_steps: np.ndarray, step_index: int
) -> None:
    for row, env_index in enumerate(env_indices):
        if episode_start_steps[env_index] <= step_index:  # Otherwise this step is the env's reset.
            totals[env_index] += rewards[row]


@jit_without_allocation
def _find_env_without_action(
    masks: np.ndarray, sizes: np.ndarray, env_indices: np.ndarray, episode_start_steps: np.ndarray, step_index: int
) -> int:
    """The first env in mid-episode whose mask allows no value for some component of the action, or −1."""
    if len(masks) != len(env_indices):
        raise ValueError("action_masks() must give one mask for each env.")
    for row in range(len(masks)):
        start = 0
        for size in sizes:
            allows_action = False
            for column in range(start, start + size):
                allows_action |= masks[row, column]
            if not allows_action and episode_start_steps[env_indices[row]] <= step_index:
                return env_indices[row]
            start += size
    return -1
