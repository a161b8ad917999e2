"""Five small tasks on which a discount, a bootstrap or a reward clip moves the optimum.

Importing this module registers them.
"""

from collections import Counter

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

StepResult = tuple[object, float, bool, bool, dict]


class Savings(gym.Env):
    """Action 0 earns 1 at once, and action 1 earns 2 after ``DELAY`` steps. The best return is 140."""

    DELAY = 60
    LENGTH = 100
    observation_space = Box(0, LENGTH, (2,))
    action_space = Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.time = 0
        #: The steps within the time limit at which a deposit matures.
        self.due_times: set[int] = set()
        return self.get_observation(), {}

    def get_observation(self) -> np.ndarray:
        return np.array([self.time, len(self.due_times)], np.float32)

    def step(self, action: int) -> StepResult:
        reward = 2.0 if self.time in self.due_times else 0.0
        self.due_times.discard(self.time)
        if action == 0:
            reward += 1
        elif self.time + self.DELAY < self.LENGTH:
            self.due_times.add(self.time + self.DELAY)
        self.time += 1
        return self.get_observation(), reward, False, False, {}


class Growth(gym.Env):
    """The action withdraws a fraction of a fund that earns 2% interest. Waiting for 181 steps gives the best, 35.3."""

    INTEREST_RATE = 0.02
    observation_space = Box(0, 200, (2,))
    action_space = Box(0, 0.1, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.time = 0
        self.balance = 1.0
        return self.get_observation(), {}

    def get_observation(self) -> np.ndarray:
        return np.array([self.time, self.balance], np.float32)

    def step(self, action: np.ndarray) -> StepResult:
        withdrawal = self.balance * action.item()
        self.balance -= withdrawal
        self.balance *= 1 + self.INTEREST_RATE
        self.time += 1
        return self.get_observation(), withdrawal, False, False, {}


class Maintenance(gym.Env):
    """A plant whose machines wear out. A shortcut earns 100 more, and brings a fine of 250 after 60 to 100 steps.

    Action 0 is normal production, action 1 is the shortcut, and action 2 + i repairs machine i.
    """

    MACHINE_COUNT = 3
    SHORTCUT = 1
    FIRST_REPAIR = 2
    observation_space = Dict(wear=Box(0, 2, (MACHINE_COUNT,)), crew_delay=Discrete(4), counters=Box(0, 200, (2,)))
    action_space = Discrete(FIRST_REPAIR + MACHINE_COUNT)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.time = 0
        self.busy_steps = 0
        self.wear = self.np_random.uniform(0, 0.5, self.MACHINE_COUNT)
        self.fine_counts: Counter[int] = Counter()
        return self.get_observation(), {}

    def get_observation(self) -> dict:
        return {
            "counters": np.array([self.time, self.fine_counts.total()], np.float32),
            "crew_delay": self.busy_steps,
            "wear": self.wear.astype(np.float32),
        }

    def action_masks(self) -> np.ndarray:
        masks = np.ones(self.action_space.n, bool)
        masks[self.FIRST_REPAIR :] = False if self.busy_steps else self.wear > 0.2
        return masks

    def step(self, action: int) -> StepResult:
        profit = 200.0 - 250 * self.fine_counts.pop(self.time, 0)
        if self.busy_steps:
            self.busy_steps -= 1
        if action == self.SHORTCUT:
            profit += 100
            self.fine_counts[self.time + int(self.np_random.integers(60, 101))] += 1
        if action >= self.FIRST_REPAIR:
            profit -= 150
            self.busy_steps = 3
            self.wear[action - self.FIRST_REPAIR] = 0
        wear_draws, failure_draws = self.np_random.random((2, self.MACHINE_COUNT))
        self.wear += 0.06 * wear_draws
        has_failed = 2 * failure_draws + 0.6 < self.wear
        self.wear[has_failed] = 0
        self.time += 1
        return self.get_observation(), profit - 1000 * np.count_nonzero(has_failed), False, False, {}


class LongAnswer(gym.Env):
    """Action 0 at the start ends the episode with 0.8. Otherwise it lasts ``LENGTH`` steps and ends with 1."""

    LENGTH = 40
    observation_space = Discrete(LENGTH + 1)
    action_space = Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.time = 0
        return self.time, {}

    def step(self, action: int) -> StepResult:
        stops_early = self.time == 0 and int(action) == 0
        self.time += 1
        is_complete = self.time == self.LENGTH
        return self.time, 0.8 if stops_early else float(is_complete), stops_early or is_complete, False, {}


class RareLoss(gym.Env):
    """A bandit. The safe arm, 0, earns 1. The risky arm earns 2 in 99% of pulls and −500 in the others."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action: int) -> StepResult:
        reward = 1.0
        if action == 1:
            reward = 2.0 if self.np_random.random() >= 0.01 else -500.0
        return np.zeros(1, np.float32), reward, True, False, {}


gym.register("Savings-v0", Savings, max_episode_steps=Savings.LENGTH)
gym.register("Growth-v0", Growth, max_episode_steps=200)
gym.register("Maintenance-v0", Maintenance, max_episode_steps=200)
gym.register("LongAnswer-v0", LongAnswer)
gym.register("RareLoss-v0", RareLoss)
