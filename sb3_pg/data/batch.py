"""The data that collection passes to the estimators and the backends."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat

import numpy as np

from sb3_pg.data.observations import Observations, Rows, concatenate, take

#: Returns one shared array, without the cost of a Python call.
_get_empty_array = repeat(np.empty(0, np.float32)).__next__


@dataclass(slots=True)
class Samples:
    """Rows that a policy can be evaluated on, stored as trajectory segments of consecutive steps."""

    #: For each step: the policy's input, before its own scaling. It is a dict of arrays for a ``Dict`` space.
    observations: Observations
    #: For each step: a row with the action that was sampled, before any clipping.
    actions: np.ndarray
    #: For each step: the action mask. It is ``None`` unless the policy is maskable.
    masks: np.ndarray | None
    #: For each segment: its number of steps.
    lengths: np.ndarray
    #: LSTM state before each segment, with shape (4, layers, segments, size). ``None`` means zeros.
    lstm_states: np.ndarray | None = None
    #: Leading rows that only rebuild the LSTM's state, and get no output.
    warm_up: int = 0

    def __len__(self) -> int:
        return len(self.actions) - self.warm_up

    def select(self, rows: Rows, lengths: np.ndarray | None = None) -> "Samples":
        """The given rows, as segments of ``lengths`` steps or else as one segment."""
        actions = self.actions[rows]
        masks = None if self.masks is None else self.masks[rows]
        lengths = np.array((len(actions),)) if lengths is None else lengths
        return Samples(take(self.observations, rows), actions, masks, lengths)


@dataclass(slots=True, kw_only=True)
class Batch(Samples):
    """The data of one update, as flat arrays with one row for each step.

    The steps are ordered by trajectory segment, and ``lengths`` has each segment's length. A segment is a whole
    episode, or for A2C one env's part of an episode.
    """

    #: For each step: its reward.
    rewards: np.ndarray
    #: For each segment: how many steps its episode had taken before it.
    first_steps: np.ndarray
    #: For each segment: whether it reached a terminal state. This takes precedence over truncation.
    terminated: np.ndarray
    #: For each segment: whether a time limit ended it.
    truncated: np.ndarray
    #: For each segment: the observation after its last step, from before any reset.
    last_observations: Observations
    #: The discount factor.
    gamma: float = 1.0
    #: For each step: the critic's v(sₜ). It is empty if the algorithm has no critic.
    values: np.ndarray = field(default_factory=_get_empty_array)
    #: For each segment: the critic's v of its last observation. It is empty unless some run needs a tail value.
    last_values: np.ndarray = field(default_factory=_get_empty_array)
    #: For each segment: the value that its return counts after its last step. It is empty without a critic.
    tail_values: np.ndarray = field(default_factory=_get_empty_array)
    #: The number of consecutive episodes that started with the same ``reset(seed=...)``.
    group_size: int = 1
    #: With ``baseline="greedy"``: one episode of the deterministic policy for each group.
    greedy: "Batch | None" = None

    @property
    def time_steps(self) -> np.ndarray:
        """For each step: t, which restarts from 0 with each episode."""
        offsets = self.lengths.cumsum() - self.lengths
        return np.arange(len(self)) + np.repeat(self.first_steps - offsets, self.lengths)

    @property
    def groups(self) -> np.ndarray:
        """For each step: the index of its episode's group."""
        return np.repeat(np.arange(len(self.lengths)) // self.group_size, self.lengths)

    def split(self, array: np.ndarray) -> list[np.ndarray]:
        """Split an array with one row for each step into one array for each segment."""
        return np.split(array, self.lengths.cumsum()[:-1])

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        """Concatenate batches of whole episodes."""
        if len(batches) == 1:
            return batches[0]
        names = "observations actions lengths rewards first_steps terminated truncated last_observations"
        fields = {name: concatenate([getattr(batch, name) for batch in batches]) for name in names.split()}
        masks = None if batches[0].masks is None else concatenate([batch.masks for batch in batches])
        greedy = [batch.greedy for batch in batches if batch.greedy is not None]
        fields |= {"gamma": batches[0].gamma, "group_size": batches[0].group_size}
        return cls(masks=masks, greedy=cls.join(greedy) if greedy else None, **fields)
