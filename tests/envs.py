"""Small envs with known returns and gradients."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

VECTOR_SPACE = spaces.Box(-np.inf, np.inf, (3,), np.float32)
IMAGE_SPACE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
ACTION_SPACES = {
    "Discrete": spaces.Discrete(3),
    "Box": spaces.Box(-50, 50, (2,), np.float32),
    "MultiDiscrete": spaces.MultiDiscrete([2, 3]),
    "MultiBinary": spaces.MultiBinary(3),
}
OBSERVATION_SPACES = {
    "Box": spaces.Box(-1, 1, (3,), np.float32),
    "Box64": spaces.Box(-1, 1, (2, 2), np.float64),
    "Discrete": spaces.Discrete(5),
    "MultiDiscrete": spaces.MultiDiscrete([2, 3]),
    "MultiBinary": spaces.MultiBinary(4),
}


def sample_space(space, rng):
    """Like ``space.sample()``, but from ``rng``. Seeding and sampling a space would take longer than an update."""
    if isinstance(space, spaces.Box) and space.dtype == np.uint8:
        return rng.integers(space.low.max(), space.high.min(), space.shape, np.uint8, endpoint=True)
    if isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded():
        return rng.uniform(space.low, space.high).astype(space.dtype)
    if isinstance(space, spaces.Discrete):
        return space.start + rng.integers(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return (space.start + rng.integers(space.nvec)).astype(space.dtype)
    if isinstance(space, spaces.MultiBinary):
        return rng.integers(2, size=space.shape, dtype=space.dtype)
    if isinstance(space, spaces.Dict):
        return {key: sample_space(subspace, rng) for key, subspace in space.items()}
    space.seed(int(rng.integers(2**31)))
    return space.sample()


class ScriptedEnv(gym.Env):
    """Cycles through ``episodes`` with random observations, and appends each to ``recorded_episodes``.

    An episode is ``(rewards, ending)``, where ``ending`` is "terminated", "truncated" or "both".
    """

    def __init__(self, episodes=(([1.0, 2.0, 3.0], "terminated"),), action_space=None, observation_space=None):
        self.episodes = episodes
        self.recorded_episodes = []
        self.action_space = action_space or spaces.Discrete(2)
        self.observation_space = observation_space or OBSERVATION_SPACES["Box"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.recorded_episodes = [episode for episode in self.recorded_episodes if episode["actions"]]
        rewards, ending = self.episodes[len(self.recorded_episodes) % len(self.episodes)]
        self.recorded_episodes.append({"observations": [], "actions": [], "rewards": list(rewards), "ending": ending})
        return self._sample_observation(), {}

    def step(self, action):
        episode = self.recorded_episodes[-1]
        episode["actions"].append(np.array(action))
        step_count = len(episode["actions"])
        is_last_step = step_count == len(episode["rewards"])
        terminated = is_last_step and episode["ending"] != "truncated"
        truncated = is_last_step and episode["ending"] != "terminated"
        return self._sample_observation(), episode["rewards"][step_count - 1], terminated, truncated, {}

    def _sample_observation(self):
        observation = sample_space(self.observation_space, self.np_random)
        self.recorded_episodes[-1]["observations"].append(observation)
        return observation


class BanditEnv(gym.Env):
    """One step, with the reward ``rewards[action]``."""

    observation_space = spaces.Discrete(1)

    def __init__(self, rewards=(10, 11)):
        self.rewards = rewards
        self.action_space = spaces.Discrete(len(rewards))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.rewards[action], True, False, {}


class BranchingEnv(gym.Env):
    """The first action selects 1 step with return 0, or 10 steps with return 1. Later actions have no effect."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        terminated = self.t == 10 or (self.t == 1 and action == 0)
        return 1, float(self.t == 10), terminated, False, {}


class TabularEnv(gym.Env):
    """An MDP with three states, two actions and random termination. Action 1 makes episodes longer."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)
    #: Probabilities by [state, action, next state]. An episode terminates with the remaining probability.
    TRANSITIONS = np.array([[[0, 0.2, 0], [0, 0.5, 0.4]], [[0.1, 0, 0.1], [0, 0.2, 0.7]], [[0, 0.1, 0], [0.3, 0, 0.3]]])
    REWARDS = np.array([[1.0, 0.0], [0.5, 1.0], [4.0, -1.0]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        reward = self.REWARDS[self.state, action]
        sample = self.np_random.random()
        for next_state, probability in enumerate(self.TRANSITIONS[self.state, action].tolist()):
            sample -= probability
            if sample < 0:
                self.state = next_state
                return next_state, reward, False, False, {}
        return 0, reward, True, False, {}


class MaskedEnv(gym.Env):
    """Masks the action with the highest reward and one random action, and raises if either is taken."""

    observation_space = OBSERVATION_SPACES["Box"]
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._sample_state(), {}

    def action_masks(self):
        return self.mask

    def step(self, action):
        assert self.mask[action], f"action {action} is masked"
        self.t += 1
        return self._sample_state(), float(action), self.t == 5, False, {}

    def _sample_state(self):
        self.mask = np.ones(4, bool)
        self.mask[[3, self.np_random.integers(3)]] = False
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)


class RecallEnv(gym.Env):
    """Only the first observation holds the target action, which is rewarded with 1 on the third step.

    The highest mean return without memory is 0.5.
    """

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target_action = int(self.np_random.integers(2))
        self.t = 0
        return np.array([2 * self.target_action - 1, 0], np.float32), {}

    def step(self, action):
        self.t += 1
        reward = float(self.t == 3 and action == self.target_action)
        return np.array([0, self.t == 2], np.float32), reward, self.t == 3, False, {}


class FaultInjectionWrapper(gym.Wrapper):
    """Returns ``inject_fault(*step_result)`` from step number ``fault_step``, counted from 1."""

    def __init__(self, env, fault_step, inject_fault):
        super().__init__(env)
        self.fault_step = fault_step
        self.inject_fault = inject_fault
        self.step_count = 0

    def step(self, action):
        self.step_count += 1
        result = self.env.step(action)
        return self.inject_fault(*result) if self.step_count == self.fault_step else result


class DelayedChoiceEnv(gym.Env):
    """The first action ends the episode for 0.6, or commits to 6 steps that end with 1."""

    observation_space = spaces.Discrete(7)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        if self.time == 1 and action == 0:
            return 0, 0.6, True, False, {}
        return self.time, float(self.time == 6), self.time == 6, False, {}


gym.register("Masked-v0", MaskedEnv)
gym.register("Branching-v0", BranchingEnv)
gym.register("Broken-v0", lambda: FaultInjectionWrapper(BranchingEnv(), 5, lambda *_: 1 / 0))
