"""One outlier reward does not affect later updates, and a rare reward that recurs is not scaled down."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_pg import A2C, REINFORCEBaseline
from sb3_pg.optimization.reward_outliers import RewardOutliers
from tests.envs import FaultInjectionWrapper


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ([[1, 2], [-500], [2], [-500]], [1, 0.04, 1, 1]),
        ([[1, -1000, 2]], [0.02]),
        ([[1, -500, -500]], [1]),
        ([[0, 0], [0, 7]], [1, 1]),  # The first reward of a sparse task has nothing to be compared with.
        ([[1, 1], [-500], [-1e6]], [1, 0.02, 0.005]),
    ],
)
def test_only_isolated_outlier_reward_is_scaled_down(batches, expected):
    outliers = RewardOutliers()
    scales = []
    for rewards in batches:
        scale, outliers.largest_rewards = outliers.measure(np.float32(rewards))
        scales.append(scale)
    assert scales == pytest.approx(expected)


@pytest.mark.parametrize("baseline", ["value", "mean", "linear"])
@pytest.mark.parametrize("step", [5, 700])
def test_one_outlier_does_not_corrupt_baseline(baseline, step):
    env = FaultInjectionWrapper(gym.make("CartPole-v1"), step, lambda obs, _, *rest: (obs, -1e6, *rest))
    model = REINFORCEBaseline("MlpPolicy", env, baseline=baseline, seed=0).learn(1200)
    assert model.history.returns.min() < -9e5
    assert abs(model.rollout_buffer.values).max() < 1000


@pytest.mark.parametrize("algorithm", [REINFORCEBaseline, A2C])
def test_one_outlier_is_excluded_from_advantage_scale_and_discount_test(algorithm):
    env = FaultInjectionWrapper(gym.make("CartPole-v1"), 500, lambda obs, _, *rest: (obs, -1e6, *rest))
    components = algorithm("MlpPolicy", env, seed=0).learn(1000)._components
    assert components.advantage_scale.running_rms < 1000
    assert components.gamma.bias_test.bounds[0] > -1


class RareLossEnv(gym.Env):
    """Action 0 pays 1. Action 1 pays 2, but −1,000 at every 100th use."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)
    use_count = 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.use_count += int(action)
        risky_reward = 2.0 if self.use_count % 100 else -1000.0
        return 0, risky_reward if action else 1.0, True, False, {}


def test_rare_large_loss_is_not_scaled_down(algorithm):
    model = algorithm("MlpPolicy", RareLossEnv(), seed=0).learn(8000)
    assert model.predict(0, deterministic=True)[0] == 0
