"""Episodes of any length in an SB3 rollout buffer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_pg import validation
from sb3_pg.data.batch import Batch
from sb3_pg.data.step_store import StepStore
from sb3_pg.library_code import is_library_class


class EpisodeBuffer(StepStore, RolloutBuffer):
    """Grows by one vector step at a time, then keeps the rows that belong to the batch.

    Once ``full``, each array has one row a step, segment after segment, like an SB3 buffer that has been
    flattened. Rewards are raw: no bootstrap is added to them. ``values`` holds the baseline and
    ``returns`` the target.
    """

    batch: Batch
    action_masks: np.ndarray | None
    __init__ = RolloutBuffer.__init__

    def reset(self) -> None:
        StepStore.reset(self)
        self.full = False
        # A callback must not be able to edit the last batch in the belief that it is this one.
        missing: Any = None
        self.batch = self.observations = self.actions = self.action_masks = missing
        self.rewards = self.returns = self.values = self.advantages = missing

    def store(self, batch: Batch, estimator: Callable[[Batch], tuple[np.ndarray, np.ndarray]]) -> None:
        self.batch = batch
        self.estimator = estimator
        self.gamma = batch.gamma
        self.observations = batch.observations  # type: ignore[assignment]
        self.actions = batch.actions
        self.rewards = batch.rewards
        self.action_masks = batch.masks
        self.values = batch.values
        self._baselines = batch.values
        self.pos = self.buffer_size = len(batch.rewards)
        self.n_envs = 1
        self.full = self.generator_ready = True

    def compute_returns_and_advantage(self, last_values: object = None, dones: object = None) -> None:
        """Run the estimator on the buffer as it is now. The batch says how segments ended, so no argument is used."""
        batch = self._apply_edits()
        baselines = None
        if self._baselines is batch.values and len(batch.values):  # They are the critic's, which targets also read.
            batch.values = batch.values if self.values is batch.values else self._validate_array("values")
        elif self._baselines is not batch.values and not np.array_equal(self.values, self._baselines):
            baselines = self._validate_array("values")
        self.returns, estimated = self.estimator(batch)
        self.values = estimated if baselines is None else baselines
        # A copy of anything but the critic's values, to tell later whether the user has edited them.
        self._baselines = estimated if estimated is batch.values else estimated.copy()
        self.advantages = self.returns - self.values

    def _apply_edits(self) -> Batch:
        """The batch, with any array that the user has assigned to the buffer."""
        batch = self.batch
        batch.gamma = self.gamma
        batch.masks = self.action_masks
        if self.rewards is not batch.rewards:
            batch.rewards = self.rewards = self._validate_array("rewards")
        if self.actions is not batch.actions:
            batch.actions = self.actions = np.array(self.actions, np.float32).reshape(batch.actions.shape)
        if self.observations is not batch.observations:
            # Not the space's dtypes, since VecNormalize returns floats for an integer Box.
            self.observations = _cast_like(self.observations, batch.observations)
            batch.observations = self.observations
        return batch

    def validate_edits(self) -> None:
        """Called after user code has had the buffer."""
        self._apply_edits()
        self.returns = self._validate_array("returns")
        self.advantages = self._validate_array("advantages")

    def _validate_array(self, name: str) -> np.ndarray:
        return validation.validate_step_values(f"rollout_buffer.{name} has", getattr(self, name), self.buffer_size)

    @property
    def episode_starts(self) -> np.ndarray:  # type: ignore[override]
        return self.batch.time_steps == 0

    @property
    def terminated(self) -> np.ndarray:
        return self._mark_last_steps(self.batch.terminated)

    @property
    def truncated(self) -> np.ndarray:
        return self._mark_last_steps(self.batch.truncated)

    @property
    def log_probs(self) -> np.ndarray:  # type: ignore[override]
        """NaN: these algorithms have no importance ratio, so old log-probabilities are not computed."""
        return np.full(self.buffer_size, np.nan, dtype=np.float32)

    def _mark_last_steps(self, flags: np.ndarray) -> np.ndarray:
        rows = np.zeros(len(self.batch), dtype=bool)
        rows[self.batch.lengths.cumsum() - 1] = flags
        return rows


def create_buffer_class(requested: type[RolloutBuffer] | None, space: spaces.Space) -> type[EpisodeBuffer]:
    """``requested`` with ``EpisodeBuffer`` placed between the user's code and SB3's."""
    if requested is None:
        requested = DictRolloutBuffer if isinstance(space, spaces.Dict) else RolloutBuffer
    if not (isinstance(requested, type) and issubclass(requested, RolloutBuffer)):
        raise ValueError(f"rollout_buffer_class must be a subclass of RolloutBuffer, got {requested!r}.")
    if issubclass(requested, EpisodeBuffer):
        return requested  # type: ignore[return-value]
    library_class = next(base for base in requested.__mro__ if is_library_class(base))
    episode_class: type = EpisodeBuffer
    if library_class is not RolloutBuffer:
        episode_class = type("EpisodeBuffer", (EpisodeBuffer, library_class), {})
    return episode_class if requested is library_class else type(requested.__name__, (requested, episode_class), {})


def _cast_like(values: Any, template: Any) -> Any:
    """A copy of the observations ``values`` with the dtypes and row shapes of ``template``."""
    if isinstance(template, dict):
        return {key: _cast_like(values[key], array) for key, array in template.items()}
    return np.array(values, template.dtype, order="C").reshape(-1, *template.shape[1:])
