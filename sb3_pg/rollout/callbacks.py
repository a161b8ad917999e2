"""The adapter through which SB3's callbacks see training."""

from collections import UserDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.backends import Backend, BackendCache
from sb3_pg.backends.network import SAMPLING_LOCK
from sb3_pg.data.batch import Samples
from sb3_pg.data.buffer import EpisodeBuffer
from sb3_pg.library_code import is_library_object
from sb3_pg.rollout import idle_callbacks, user_code
from sb3_pg.rollout.observer import VectorStep

#: These count each call as ``n_envs`` steps.
_CALL_COUNTING_CLASSES = callbacks.EvalCallback, callbacks.CheckpointCallback, callbacks.ProgressBarCallback


class Locals(UserDict):
    """A callback's ``locals``. Training needs no per-step tensors, so they are computed when they are read."""

    def __getitem__(self, key: str) -> object:
        value = self.data[key]
        return value.compute_tensors()[key] if type(value) is CallbackAdapter else value

    def update(self, other: Any = (), /, **kwargs: object) -> None:
        self.data.update(other, **kwargs)


class CallbackAdapter:
    """Runs one callback, and marks ``backend_cache`` as dirty whenever that has run user code."""

    def __init__(
        self,
        callback: BaseCallback,
        buffer: EpisodeBuffer,
        env_count: int,
        backend_cache: BackendCache,
        get_backend: Callable[[], Backend],
    ) -> None:
        self.env_count = env_count
        #: The env steps since the last call of the callbacks that count calls.
        self.pending_step_count = 0
        #: A step need not be reported while ``pending_step_count`` is below this.
        self.due_step_count = 0
        self._callback = callback
        self._buffer = buffer
        self._backend_cache = backend_cache
        self._get_backend = get_backend

        has_callback = type(callback) is not callbacks.ConvertCallback or callback.callback is not None
        self._has_custom_add = type(buffer).add is not EpisodeBuffer.add
        has_custom_returns = (
            type(buffer).compute_returns_and_advantage is not EpisodeBuffer.compute_returns_and_advantage
        )
        #: Whether anything needs to see the steps.
        self.is_active = has_callback or self._has_custom_add
        self.runs_user_code = user_code.is_in_callback(callback, "step")
        self._runs_user_code_on_start = user_code.is_in_callback(callback, "rollout_start")
        self._runs_user_code_on_end = has_custom_returns or user_code.is_in_callback(callback, "rollout_end")
        self.may_use_env = any(
            isinstance(each, callbacks.EvalCallback) or not is_library_object(each)
            for each in user_code.iterate_callbacks(callback)
        )
        runs_any_user_code = self.runs_user_code or self._runs_user_code_on_start or self._runs_user_code_on_end
        self._skips_idle_calls = has_callback and not (runs_any_user_code or self._has_custom_add)
        members = _flatten_callback_lists(callback)
        self._call_counters = [each for each in members if _counts_calls(each)]
        self._other_callbacks = [each for each in members if not _counts_calls(each)]
        self._tensors: dict[str, torch.Tensor] | None = None

    def start_rollout(self, env: VecEnv, n_rollout_steps: int | None) -> None:
        self._env = env
        self._n_rollout_steps = n_rollout_steps
        self._callback.on_rollout_start()
        if self._runs_user_code_on_start:
            self._backend_cache.mark_dirty()

    def end_rollout(self) -> None:
        if self.is_active:
            if self._skips_idle_calls:
                self._skip_calls(self.pending_step_count // self.env_count)
            self._callback.on_rollout_end()
        if self._runs_user_code_on_end:
            self._backend_cache.mark_dirty()
            self._buffer.validate_edits()

    def notify_step(self, step: VectorStep) -> bool:
        """Returns False if a callback stops training."""
        self._step = step
        self._tensors = None
        step_locals = {
            "env": self._env,
            "rollout_buffer": self._buffer,
            "n_rollout_steps": self._n_rollout_steps,
            "n_steps": self._buffer.pos,
            "action_masks": step.masks,
            "actions": step.actions,
            "clipped_actions": step.env_actions,
            "new_obs": step.new_obs,
            "rewards": step.rewards,
            "dones": step.dones,
            "infos": step.infos,
            "active_envs": step.active_envs,
            "obs_tensor": self,
            "values": self,
            "log_probs": self,
        }
        callback = self._callback
        if type(callback.locals) is not Locals:  # ``learn`` has not started this callback.
            callback.locals = Locals(callback.locals)  # type: ignore[assignment]
            callback.update_locals(step_locals)
        elif self.runs_user_code:
            callback.update_locals(step_locals)
        else:  # SB3's own callbacks all share one ``locals``.
            callback.locals.data.update(step_locals)
        if self._skips_idle_calls:
            self._skip_calls(self.pending_step_count // self.env_count - 1)
        call_count, self.pending_step_count = divmod(self.pending_step_count, self.env_count)
        if call_count == 1 or not self._call_counters:
            should_continue = bool(callback.on_step())
        else:  # Some envs are paused, so this step does not stand for n_envs steps.
            results = [each.on_step() for each in self._other_callbacks + self._call_counters * call_count]
            should_continue = all(results)
        if self.runs_user_code:
            self._backend_cache.mark_dirty()
        elif self._skips_idle_calls:
            self._schedule_next_call()
        return should_continue

    def _schedule_next_call(self) -> None:
        call_count = idle_callbacks.count_calls_until_due(self._callback, self.env_count)
        # Only the callbacks that count calls may miss a step in which some envs are paused.
        self.due_step_count = call_count * self.env_count if call_count > 1 else 0

    def _skip_calls(self, call_count: int) -> None:
        """Skip up to ``call_count`` calls, but never the one that is due."""
        call_count = min(call_count, self.due_step_count // self.env_count - 1)
        if call_count > 0:
            idle_callbacks.skip_calls(self._callback, call_count, self.env_count)
            self.pending_step_count -= call_count * self.env_count
            self.due_step_count -= call_count * self.env_count

    def get_buffer_extras(self) -> tuple[object, object]:
        """The ``value`` and ``log_prob`` for a custom buffer's ``add``."""
        if not self._has_custom_add:
            return None, None
        tensors = self.compute_tensors()
        return tensors["values"][self._step.active_envs], tensors["log_probs"][self._step.active_envs]

    def compute_tensors(self) -> dict[str, torch.Tensor]:
        if self._tensors is None:
            self._backend_cache.mark_dirty()  # Only user code asks for these.
            network = self._get_backend().network
            step = self._step
            count = len(step.actions)
            actions = step.actions.reshape(count, -1).astype(np.float32)
            with SAMPLING_LOCK, torch.no_grad():
                outputs = network.evaluate(
                    Samples(step.obs, actions, step.masks, np.ones(count, int), step.lstm_states)
                )
            self._tensors = {
                "obs_tensor": network.to_tensor(step.obs),
                "values": outputs.values[:, None],
                "log_probs": outputs.log_probs,
            }
        return self._tensors


class EpisodeProgressBar(callbacks.ProgressBarCallback):
    """SB3's progress bar, counting episodes."""

    def __init__(self, total_episodes: int, get_episode_count: Callable[[], int]) -> None:
        super().__init__()
        self._total_episodes = total_episodes
        self._get_episode_count = get_episode_count

    def _on_training_start(self) -> None:
        self.pbar = callbacks.tqdm(total=self._total_episodes, unit="episode")
        self._initial_count = self._get_episode_count()

    def _on_step(self) -> bool:
        self.pbar.update(self._get_episode_count() - self._initial_count - self.pbar.n)
        return True

    def _on_training_end(self) -> None:
        self._on_step()
        super()._on_training_end()


def _counts_calls(callback: BaseCallback) -> bool:
    return isinstance(callback, _CALL_COUNTING_CLASSES) and not user_code.overrides_event(callback, "step")


def _flatten_callback_lists(callback: BaseCallback) -> list[BaseCallback]:
    if type(callback) is callbacks.CallbackList:
        return [member for each in callback.callbacks for member in _flatten_callback_lists(each)]
    return [callback]
