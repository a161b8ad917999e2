"""Which steps belong to a batch, and when it is complete.

``step_index`` counts the env loop's vector steps. ``episode_start_steps[env_index]`` is the ``step_index`` of the
first step of that env's current episode, or ``PAUSED``.
"""

import math
import sys
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from sb3_pg.data.observations import get_row_byte_count

MAX_BATCH_BYTES = 8 * 2**30
MAX_EPISODE_STEPS = 100_000
#: The episode start step of a paused env.
PAUSED = 2**62
#: For the memory limit, an episode is assumed to last at most this many times the longest so far, or this many steps
#: before any has ended.
LENGTH_SAFETY_FACTOR = 4
UNKNOWN_EPISODE_LENGTH = 1000
#: The number of vector steps between two checks of the memory limit.
MEMORY_CHECK_INTERVAL = 256
#: The bytes for one step's reward, return, advantage and the like.
_SCALAR_BYTES_PER_STEP = 80


@dataclass(frozen=True, slots=True)
class MemoryLimit:
    max_bytes: float
    #: The bytes needed to store one step of one env.
    step_bytes: int

    @classmethod
    def of(
        cls, max_bytes: float, observation_space: spaces.Space, action_space: spaces.Space, is_maskable: bool
    ) -> "MemoryLimit":
        mask_bytes = spaces.flatdim(action_space) if is_maskable else 0
        array_bytes = get_row_byte_count(observation_space) + get_row_byte_count(action_space) + mask_bytes
        return cls(max_bytes, array_bytes + _SCALAR_BYTES_PER_STEP)

    @property
    def max_step_count(self) -> float:
        return self.max_bytes / self.step_bytes

    def check(self, n_steps: float, setting: str) -> None:
        """Raise if ``n_steps`` exceed the limit. The message advises to lower ``setting``."""
        if n_steps * self.step_bytes > self.max_bytes:
            raise ValueError(
                f"A batch of about {n_steps:,.0f} steps would need {n_steps * self.step_bytes / 2**30:,.1f} GiB "
                f"of memory, over the limit of {self.max_bytes / 2**30:,.3g} GiB. "
                f"Lower {setting}, or raise max_batch_bytes."
            )

    def check_projection(self, n_steps: int, n_finished: int, n_total: int) -> None:
        """Raise early if ``n_total`` episodes will exceed the limit, given that ``n_finished`` took ``n_steps``."""
        # The projection is lowered, since the first episodes may not be typical.
        self.check(n_total * n_steps / max(n_finished, 8) / 2, "n_episodes")


@dataclass(frozen=True, slots=True)
class StepBudget:
    """Ends the admission of episodes to a batch of the automatic size, before ``learn`` or the memory limit would."""

    #: The steps that ``learn`` has left.
    remaining_step_count: float
    #: That of earlier batches, or 0 if there were none.
    max_episode_length: int
    #: This many episodes are admitted regardless.
    min_episode_count: int = 1

    def estimate_max_length(self, batch_max_length: int) -> int:
        return LENGTH_SAFETY_FACTOR * max(self.max_episode_length, batch_max_length) or UNKNOWN_EPISODE_LENGTH


@dataclass(slots=True)
class StepLimit:
    """A2C's batch: the next ``n_steps`` transitions of every env, or fewer if ``max_episodes`` end before."""

    n_steps: int
    max_episodes: float = math.inf
    #: The batch ends at this step.
    next_check_step: int = 0
    whole_episodes = False

    def start(self, step_index: int, episode_start_steps: np.ndarray, can_pause: bool) -> None:
        self.next_check_step = step_index + self.n_steps

    def end_episode(self, env_index: int, step_index: int, episode_start_steps: np.ndarray) -> bool:
        self.max_episodes -= 1
        if self.max_episodes <= 0:
            self.next_check_step = step_index
        return True


@dataclass
class EpisodeLimit:
    """Admits an episode to the batch when it starts, and runs until every admitted episode has ended.

    Admission does not depend on the episode itself, so it is not biased toward short episodes.
    """

    n_episodes: int
    #: Episodes are admitted until the batch has this many steps.
    min_steps: int
    max_episode_steps: int
    memory: MemoryLimit
    #: Admission starts at this env, so that all envs are used in turn if there are fewer episodes than envs.
    first_env: int = 0
    #: An upper bound on the number of episodes, which overrides the other fields.
    max_episodes: float = math.inf
    #: ``None`` if the user has sized the batch.
    budget: StepBudget | None = None
    #: The mean episode length of earlier batches, if there were any.
    mean_length: float | None = None
    group_size: int = 1
    #: Whether each group has an additional episode of the deterministic policy.
    runs_greedy: bool = False
    whole_episodes = True

    @property
    def shares_starts(self) -> bool:
        """Whether several episodes start from one seed."""
        return self.group_size > 1 or self.runs_greedy

    def get_next_group_count(self, episode_count: int, step_count: int) -> int:
        """For collection in rounds: the next round's number of groups, given the size of the batch so far."""
        mean_length = step_count / episode_count if episode_count else self.mean_length or math.inf
        missing_for_min_steps = math.ceil((self.min_steps - step_count) / mean_length)
        missing_count = max(self.n_episodes - episode_count, missing_for_min_steps, 0)
        if self.budget is not None:
            # A whole round starts at once, so its size must follow from the lengths of earlier episodes.
            count_for_steps = (self.budget.remaining_step_count - step_count) / min(mean_length, sys.maxsize)
            count_for_memory = (self.memory.max_step_count - step_count) // self.budget.estimate_max_length(0)
            min_count = max(self.budget.min_episode_count - episode_count, 0)
            missing_count = math.ceil(max(min(missing_count, count_for_steps, count_for_memory), min_count))
        return math.ceil(min(missing_count, self.max_episodes - episode_count) / self.group_size)

    def start(self, step_index: int, episode_start_steps: np.ndarray, can_pause: bool) -> None:
        n_envs = len(episode_start_steps)
        #: ``is_running`` is true before this step, so the env loop need not call it.
        self.next_check_step = step_index
        #: For each env: whether its current episode belongs to the batch.
        self.is_admitted = np.zeros(n_envs, bool)
        self._first_step = step_index
        self._next_limit_check_step = step_index
        self._can_pause = can_pause
        self._env_count = n_envs
        self._admitted_count = 0
        #: The start step of each admitted episode that has not ended, by env index.
        self._running_start_steps: dict[int, int] = {}
        self._running_start_step_sum = 0
        self._finished_step_count = 0
        self._max_length = 0
        for env_index in (*range(self.first_env, n_envs), *range(self.first_env)):
            if episode_start_steps[env_index] >= step_index:
                self._decide_admission(env_index, step_index, episode_start_steps)

    def is_running(self, step_index: int, episode_start_steps: np.ndarray) -> bool:
        if not (self._running_start_steps or self._needs_more_episodes(step_index)):
            return False
        if step_index >= self._next_limit_check_step:
            self._check_limits(step_index, episode_start_steps)
        self.next_check_step = self._next_limit_check_step if self._running_start_steps else step_index
        return True

    def end_episode(self, env_index: int, step_index: int, episode_start_steps: np.ndarray) -> bool:
        """Return whether the episode that has ended belongs to the batch, and decide on the env's next one.

        ``episode_start_steps`` already holds the start of the next one.
        """
        self.next_check_step = step_index
        start_step = self._running_start_steps.pop(env_index, None)
        if start_step is not None:
            length = step_index - start_step
            self._running_start_step_sum -= start_step
            self._finished_step_count += length
            if length > self._max_length:
                self._max_length = length
        self._decide_admission(env_index, step_index, episode_start_steps)
        return start_step is not None

    def _decide_admission(self, env_index: int, step_index: int, episode_start_steps: np.ndarray) -> None:
        is_admitted = self._needs_more_episodes(step_index)
        self.is_admitted[env_index] = is_admitted
        if is_admitted:
            start_step = int(episode_start_steps[env_index])
            self._running_start_steps[env_index] = start_step
            self._running_start_step_sum += start_step
            self._admitted_count += 1

    def _count_admitted_steps(self, step_index: int) -> int:
        running_step_count = len(self._running_start_steps) * step_index - self._running_start_step_sum
        return self._finished_step_count + running_step_count

    def _count_stored_steps(self, step_index: int) -> int:
        """Envs that cannot be paused also take, and store, steps that are discarded later."""
        if self._can_pause:
            return self._count_admitted_steps(step_index)
        return (step_index - self._first_step) * self._env_count

    def _needs_more_episodes(self, step_index: int) -> bool:
        if self._admitted_count >= self.max_episodes:
            return False
        if self._admitted_count >= self.n_episodes and self._count_admitted_steps(step_index) >= self.min_steps:
            return False
        return self.budget is None or self._fits_budget(self.budget, step_index)

    def _fits_budget(self, budget: StepBudget, step_index: int) -> bool:
        if self._admitted_count < budget.min_episode_count:
            return True
        stored_step_count = self._count_stored_steps(step_index)
        if stored_step_count >= budget.remaining_step_count:
            return False
        max_length = budget.estimate_max_length(self._max_length)
        if self._can_pause:
            worst_step_count = self._finished_step_count + (len(self._running_start_steps) + 1) * max_length
        elif stored_step_count:
            worst_step_count = stored_step_count + self._env_count * max_length
        else:
            return True  # These envs step whether or not their first episodes are admitted.
        return worst_step_count <= self.memory.max_step_count

    def _check_limits(self, step_index: int, episode_start_steps: np.ndarray) -> None:
        oldest_env_index = int(episode_start_steps.argmin())
        deadline = int(episode_start_steps[oldest_env_index]) + self.max_episode_steps
        if step_index >= deadline:
            raise ValueError(
                f"An episode of env {oldest_env_index} has not ended after max_episode_steps={self.max_episode_steps} "
                "steps, and Monte Carlo returns need whole episodes. Wrap the env in "
                "gymnasium.wrappers.TimeLimit, raise max_episode_steps, or use A2C."
            )
        stored_step_count = self._count_stored_steps(step_index)
        stepping_count = len(self._running_start_steps) if self._can_pause else self._env_count
        self.memory.check(
            stored_step_count + stepping_count,
            "n_episodes, n_steps or the number of envs, shorten episodes with TimeLimit",
        )
        finished_count = self._admitted_count - len(self._running_start_steps)
        if finished_count and self.budget is None:
            self.memory.check_projection(self._finished_step_count, finished_count, self.n_episodes)
        steps_until_full = (self.memory.max_step_count - stored_step_count) / self._env_count
        self._next_limit_check_step = min(deadline, step_index + int(min(MEMORY_CHECK_INTERVAL, steps_until_full)))


StopCondition = StepLimit | EpisodeLimit
