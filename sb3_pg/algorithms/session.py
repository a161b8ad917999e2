"""The state of one call of ``learn``. It is a part of the model, so it uses that model's private attributes."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_pg.algorithms.interrupts import InterruptGuard
from sb3_pg.algorithms.logs import UpdateLog
from sb3_pg.backends import Backend
from sb3_pg.backends.network import SAMPLING_LOCK
from sb3_pg.data.batch import Batch
from sb3_pg.data.buffer import EpisodeBuffer
from sb3_pg.data.observations import Observations
from sb3_pg.estimators import Estimator
from sb3_pg.optimization.observation_scaler import ObservationScaler, find_scaled_extractors
from sb3_pg.optimization.transaction import PolicySnapshot, UpdateTransaction
from sb3_pg.optimization.updater import PolicyUpdater
from sb3_pg.parallel.collector import ParallelCollector
from sb3_pg.policies import introspection
from sb3_pg.policies.actions import create_action_converter
from sb3_pg.rollout import user_code
from sb3_pg.rollout.callbacks import CallbackAdapter
from sb3_pg.rollout.collector import Collector, VecEnvCollector
from sb3_pg.rollout.masked_evaluation import mask_evaluations
from sb3_pg.rollout.observer import Episode, RolloutObserver, VectorStep
from sb3_pg.rollout.replay import BatchReplay
from sb3_pg.rollout.stop_conditions import StopCondition
from sb3_pg.vec_env import conversion
from sb3_pg.vec_env.stepper import snapshot_statistics

#: The settings that run in every batch, and may be user code.
CALLABLE_SETTINGS = (
    "learning_rate",
    "vf_learning_rate",
    "ent_coef",
    "target_kl",
    "baseline",
    "estimator",
    "extra_loss",
    "rollout_buffer_class",
)


class TrainingSession(RolloutObserver):
    """Observes the collector for ``model``, and makes each batch one transaction. ``learn`` runs inside ``with``.

    :param model: A ``PolicyGradientAlgorithm``, which imports this module.
    """

    #: The estimator of the batch in the rollout buffer.
    estimator: Estimator
    #: Runs ``on_rollout_end``.
    end_rollout: Callable[[], None]
    _callbacks: CallbackAdapter

    def __init__(self, model: Any) -> None:
        self._model = model
        self._backend_cache = model._backend_cache
        self._backend_cache.clear_cache()
        self.is_open = False
        #: The model's episode count at which training stops.
        self.episode_limit = math.inf
        #: ``None`` if training leaves the policy's observation scaling alone.
        self.observation_scaler: ObservationScaler | None = None
        self._uses_workers = model.n_workers is not None or model.executor is not None
        self._thread_id = threading.get_ident()
        self._interrupts = InterruptGuard()
        self._transaction = UpdateTransaction()
        self._cleanup = ExitStack()
        self._collector: Collector | None = None
        self._updater: PolicyUpdater | None = None
        self._replay: BatchReplay | None = None
        self._last_update: UpdateLog | None = None
        #: The env, the callback and the buffer of the last rollout.
        self._rollout_arguments: tuple = (None, None, None)
        self._collector_env: VecEnv | None = None
        self._has_subprocesses = False
        self._has_user_settings = False
        self._has_saved_episode_windows = False
        self._used_step_count = 0
        self._sampled_step_count = 0

    # The start and the end of ``learn``

    def __enter__(self) -> "TrainingSession":
        # A request to a subprocess must get its reply, so with those Ctrl-C takes effect only between two steps.
        self._has_subprocesses = conversion.uses_subprocesses(self._model.env)
        self._cleanup.callback(self._interrupts.uninstall)
        # Ctrl-C inside the entry or exit of ``torch.no_grad`` would leave gradients disabled.
        self._cleanup.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        self._interrupts.is_deferring = True  # Until ``prepare_envs``, since ``__exit__`` would not run yet.
        self._interrupts.install()
        self._model._session = self
        self.is_open = True
        return self

    def __exit__(self, exception_type: type | None, *exception_info: object) -> None:
        self._interrupts.is_deferring = True
        try:
            with self._cleanup:
                if exception_type is not None:
                    self.rollback()
                self._close_collector()
        finally:
            self._model._session = None
            self._backend_cache.mark_dirty()
        if exception_type is None:
            self._interrupts.deliver_pending()

    @contextmanager
    def prepare_envs(self) -> Iterator[None]:
        """Surrounds SB3's ``_setup_learn``, which resets the envs unless ``_last_obs`` is still valid."""
        model = self._model
        self._interrupts.is_deferring = self._has_subprocesses
        self._interrupts.deliver_pending()
        if self._has_subprocesses:
            self._cleanup.enter_context(conversion.ignore_sigint_in_subprocesses(model.env))
        if introspection.is_maskable(model.policy) and not is_masking_supported(model.env):
            raise ValueError(
                "A maskable policy needs an env with an action_masks() method. "
                "sb3_contrib.common.wrappers.ActionMasker adds one."
            )
        expected_counts = model._monitored_step_counts
        if model._position is None or expected_counts not in (None, conversion.get_monitored_step_counts(model.env)):
            model._last_obs = None  # It was saved in the middle of a run, or other code has stepped the envs since.
        previous_obs = model._last_obs
        restore_statistics = self._snapshot_normalization(model.env)
        yield
        if self._uses_workers:
            restore_statistics()  # Statistics of SB3's one reset would be frozen for a whole batch.
        if model._last_obs is not previous_obs:
            model._position = None

    def prepare_callback(self, callback: BaseCallback) -> None:
        if introspection.is_maskable(self._model.policy):
            mask_evaluations(callback)

    def start_training(self) -> None:
        """After ``on_training_start``, which may have modified the policy or installed a signal handler."""
        self._interrupts.install()
        self._backend_cache.clear_cache()

    def _start_scaling(self) -> None:
        """After the first ``on_rollout_start``, which may still pretrain the policy on raw observations."""
        self.get_updater()
        if self.observation_scaler is not None and self.is_open:
            self.observation_scaler.check_weights()
            self.observation_scaler.hide_observations(True)
            self._cleanup.callback(self._suspend_scaling)

    def _suspend_scaling(self) -> None:
        self.get_updater()
        if self.observation_scaler is not None:
            self.observation_scaler.hide_observations(False)
            self.observation_scaler.record_weights()

    def end_training(self) -> None:
        """The steps of a batch that a callback stopped still count. Ctrl-C now waits for the cleanup."""
        self._interrupts.is_deferring = True
        self._transaction.commit()
        self.update_progress()

    def update_progress(self) -> float:
        """Called before each batch, since the last may overshoot: no rate is negative, and no batch wasted."""
        model = self._model
        step_fraction = model.num_timesteps / model._total_timesteps if model._total_timesteps else 1
        episode_fraction = model._episode_num / self.episode_limit if self.episode_limit else 1
        fraction = step_fraction if step_fraction > episode_fraction else episode_fraction
        model._current_progress_remaining = 1 - fraction if fraction < 1 else 0.0
        return model._current_progress_remaining

    def _close_collector(self) -> None:
        model = self._model
        if self._collector is None:
            return
        self._collector.close()
        if model._last_obs is not None and self._collector_env is not None and model.env is self._collector_env:
            model._position = self._collector.get_position()
            model._monitored_step_counts = conversion.get_monitored_step_counts(model.env)

    # One batch

    def start_rollout(
        self, env: VecEnv, callback: BaseCallback, buffer: EpisodeBuffer, n_rollout_steps: int | None
    ) -> None:
        """Begin the batch's transaction, and run ``on_rollout_start``."""
        model = self._model
        transaction = self._transaction
        transaction.commit()
        transaction.add_undo(partial(self._restore_counters, model.num_timesteps, model._episode_num, model._n_updates))
        self._has_saved_episode_windows = False
        if (env, callback, buffer) != self._rollout_arguments:
            self._attach(env, callback, buffer)
        if self._has_normalization:
            transaction.add_undo(self._snapshot_normalization(env))
        buffer.reset()
        if self._callbacks.is_active:
            self._callbacks.start_rollout(env, n_rollout_steps)

    def _attach(self, env: VecEnv, callback: BaseCallback, buffer: EpisodeBuffer) -> None:
        self._rollout_arguments = env, callback, buffer
        self._buffer = buffer
        self._collector_env = None
        self._callbacks = CallbackAdapter(callback, buffer, env.num_envs, self._backend_cache, self.get_backend)
        self.end_rollout = self._callbacks.end_rollout
        self.observes_steps = self._callbacks.is_active
        self.runs_user_code = self._callbacks.runs_user_code
        self.may_use_env = self._callbacks.may_use_env
        settings = [vars(self._model).get(name) for name in CALLABLE_SETTINGS]
        self._has_user_settings = user_code.is_in_env(env) or user_code.is_in_settings(settings)
        normalizers = _find_normalizers(env)
        self._has_normalization = bool(normalizers)
        if env is self._model.env and normalizers:
            self._model._was_trained_under_vec_normalize = any(each.norm_obs for each in normalizers)

    def collect_batch(self, env: VecEnv, stop_condition: StopCondition) -> Batch | None:
        model = self._model
        if self._collector is None:
            self._start_scaling()
        collector = self._collector or self._create_collector()
        is_model_env = env is model.env
        if env is not self._collector_env or (is_model_env and model._last_obs is not collector.observations):
            if is_model_env:
                collector.set_env(env, self._buffer, model._last_obs, model._position)
                model._position = None
            else:
                collector.set_env(env, self._buffer, None, None)
            self._collector_env = env
        collector.rng = model._rng
        collector.sde_sample_freq = model.sde_sample_freq
        first_timestep = model.num_timesteps
        backend = self._backend_cache.get_backend(model.policy, model.backend)
        batch = collector.collect_rollout(backend, stop_condition, self)
        model._last_obs = collector.observations if env is model.env else None
        model._last_episode_starts = collector.episode_starts
        if self._has_user_settings:
            self._backend_cache.mark_dirty()
        if batch is not None:
            self._used_step_count += len(batch.rewards) + (0 if batch.greedy is None else len(batch.greedy))
            self._sampled_step_count += model.num_timesteps - first_timestep
        return batch

    def _create_collector(self) -> Collector:
        model = self._model
        if self._uses_workers:
            self._collector = ParallelCollector(model._rng, model.sde_sample_freq, model.n_workers, model.executor)
        else:
            self._collector = VecEnvCollector(model._rng, model.sde_sample_freq)
        return self._collector

    def get_updater(self) -> PolicyUpdater:
        model = self._model
        backend = self._backend_cache.get_backend(model.policy, model.backend, for_update=True)
        if self._updater is None or self._updater.backend is not backend:
            self._updater = PolicyUpdater(backend, model.scale_actions)
            self.observation_scaler = self._create_observation_scaler()
        return self._updater

    def _create_observation_scaler(self) -> ObservationScaler | None:
        model = self._model
        statistics = model._components.observation_statistics
        normalize = model._vec_normalize_env
        is_left_to_vec_normalize = normalize is not None and normalize.norm_obs and not statistics.row_count
        if model.scale_observations is False or is_left_to_vec_normalize:
            return None
        if not find_scaled_extractors(model.policy, model.has_critic):
            return None
        scaler = ObservationScaler(model.policy, statistics, model.has_critic)
        scaler.check_weights()
        return scaler

    def start_update(self, is_atomic: bool) -> PolicySnapshot | None:
        """Defer Ctrl-C until the commit. An update that can fail halfway gets a snapshot to roll back to."""
        self._interrupts.is_deferring = True
        if self.may_use_env and self.observation_scaler is not None:
            self.observation_scaler.check_weights()
        if is_atomic:  # As A2C's is. A snapshot would take twice as long as the update.
            return None
        assert self._updater is not None
        snapshot = self._updater.create_snapshot()
        components = self._model._components
        self._transaction.add_undo(snapshot.restore)
        self._transaction.add_undo(partial(components.load_state_dict, components.state_dict()))
        return snapshot

    def commit(self, log: UpdateLog) -> None:
        self._transaction.commit()
        self._last_update = log
        if self._updater is not None and self._updater.backend.runs_user_code():
            self._backend_cache.mark_dirty()
        self._interrupts.is_deferring = self._has_subprocesses
        if self._interrupts.pending_since is not None:
            self._interrupts.deliver_pending()

    def rollback(self) -> None:
        """Return to the state before this batch. The envs may be halfway through a step, so they get a reset."""
        self._interrupts.is_deferring = True
        self._transaction.rollback()
        self._model._last_obs = None
        self._collector_env = None
        self._backend_cache.clear_cache()

    def _restore_counters(self, step_count: int, episode_count: int, update_count: int) -> None:
        self._model.num_timesteps = step_count
        self._model._episode_num = episode_count
        self._model._n_updates = update_count

    def _snapshot_normalization(self, env: VecEnv) -> Callable[[], None]:
        return snapshot_statistics(_find_normalizers(env))

    # RolloutObserver

    def get_backend(self) -> Backend:
        return self._backend_cache.get_backend(self._model.policy, self._model.backend)

    def get_sampling_backend(self) -> Backend:
        return self._backend_cache.get_sampling_backend(self._model.policy, self._model.backend)

    def count_steps(self, count: int) -> None:
        self._model.num_timesteps += count
        self._callbacks.pending_step_count += count
        if self._interrupts.pending_since is not None:
            self._interrupts.deliver_pending()

    def is_step_due(self) -> bool:
        return self._callbacks.pending_step_count >= self._callbacks.due_step_count

    def notify_step(self, step: VectorStep) -> bool:
        self._model._last_obs = step.obs
        self._model._last_episode_starts = step.starts
        return self._callbacks.notify_step(step)

    def notify_episodes(self, episodes: Sequence[Episode]) -> None:
        model = self._model
        if not self._has_saved_episode_windows:  # Not earlier, since most of A2C's batches end no episode.
            windows = {name: vars(model)[name].copy() for name in ("ep_info_buffer", "ep_success_buffer")}
            self._transaction.add_undo(partial(vars(model).update, windows))
            self._transaction.add_undo(partial(model.history.truncate, len(model.history)))
            self._has_saved_episode_windows = True
        infos, returns, lengths = zip(*episodes, strict=True)
        model._episode_num += len(infos)
        model._update_info_buffer(infos, [True] * len(infos))
        model.history.add(returns, lengths, model.num_timesteps)

    def notify_batch(self, batch: Batch, infos: list[dict]) -> bool:
        if self._replay is None:
            policy = self._model.policy
            to_env_actions = create_action_converter(policy, policy.action_space)
            self._replay = BatchReplay(self, self._callbacks.env_count, policy.action_space, to_env_actions)
        return self._replay.replay_batch(batch, infos)

    def get_buffer_extras(self) -> tuple[object, object]:
        return self._callbacks.get_buffer_extras()

    # Logs and predictions during training

    def record_losses(self) -> None:
        if self._last_update is not None:
            self._last_update.record_losses(self._model.logger, self._model._n_updates)

    def record_logs(self) -> None:
        model = self._model
        if self._last_update is not None:
            self._last_update.record_all(model.logger, model._n_updates)
        if self._sampled_step_count:
            model.logger.record("rollout/discarded_fraction", 1 - self._used_step_count / self._sampled_step_count)
        if hasattr(model.policy, "log_std"):
            model.logger.record("train/std", model.policy.log_std.detach().exp().mean().item())

    def predict(
        self, obs: Observations, state: object, episode_start: object, deterministic: bool, *masks: np.ndarray
    ) -> tuple:
        """``policy.predict``. Through torch, a callback's evaluations would take longer than the training itself."""
        model = self._model
        is_batch = type(obs) is np.ndarray and obs.ndim > 0 and obs.shape[1:] == model.observation_space.shape
        # The backend's scratch buffers belong to the training thread.
        if is_batch and deterministic and not masks and threading.get_ident() == self._thread_id:
            self._backend_cache.mark_dirty()
            backend = self.get_backend()
            if backend.name == "compiled":
                actions, _ = backend.sample_actions(obs, None, None, None)
                space = model.action_space
                return actions.clip(space.low, space.high) if isinstance(space, spaces.Box) else actions, state
        with SAMPLING_LOCK:
            return model.policy.predict(obs, state, episode_start, deterministic, *masks)


def _find_normalizers(env: VecEnv) -> list[VecNormalize]:
    return [wrapper for wrapper in conversion.get_wrapper_chain(env) if isinstance(wrapper, VecNormalize)]
