"""``ent_coef=None``, and Gaussian means beyond the action bounds."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from sb3_pg.optimization.action_bounds import ActionBoundPenalty
from sb3_pg.optimization.exploration import Exploration, find_successes
from sb3_pg.optimization.novelty import Novelty, add_rows, compute_changes
from tests.envs import IMAGE_SPACE, ScriptedEnv
from tests.helpers import SMALL_NETWORK_KWARGS, TABULAR_KWARGS, HookCallback, fill_layer, get_actor_weights
from tests.optimization.batches import create_batch


@pytest.mark.parametrize(
    ("rewards", "terminated", "expected"),
    [
        ([-1, -1, -1], False, False),
        ([-1, -100, -1], False, False),  # A penalty is not a success.
        ([-1, -1, -1], True, True),  # The goal ends the costs.
        ([0, 0, 0], True, False),  # A termination without reward.
        ([0, 0, 1], True, True),
        ([1, 1, 1], False, True),
        ([-3, -2, -1], False, True),
    ],
)
def test_find_successes_classifies_episodes(rewards, terminated, expected):
    assert find_successes(create_batch([rewards], terminated)).tolist() == [expected]


def test_exploration_rate_decays_without_success_and_is_restored_by_success():
    exploration = Exploration(start=0.5, extra_coefficient=2.0)
    assert exploration.get_value(0) == 2.5
    exploration.update(create_batch([[0] * 50_000]), 1.0)
    assert exploration.get_value(0) == pytest.approx(0.5 + 2 / math.e)
    exploration.update(create_batch([[0, 0, 1]]), 1.0)
    assert exploration.rate > 0.9


def test_penalty_bonus_is_constant_in_reward_units():
    exploration = Exploration(start=0.0, penalty_factor=3.0)
    exploration.update(create_batch([[-1, -1, -9, -1]]), advantage_rms=60.0)
    assert exploration.get_value(0) == pytest.approx(0.1, rel=1e-3)
    exploration.update(create_batch([[-1, -1, -1, -1]]), advantage_rms=12.0)
    assert exploration.get_value(0) == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize(("failures_terminate", "expected"), [(False, 0.25 * 0.1), (True, 0.0)])
def test_penalty_bonus_remains_for_episodes_that_time_out(failures_terminate, expected):
    exploration = Exploration(start=0.0, penalty_factor=3.0, mean_penalty=2.0)
    exploration.update(create_batch([[0, 1]] * 300 + [[0, 0]] * 100, [True] * 300 + [failures_terminate] * 100), 60.0)
    assert exploration.rate == 0
    assert exploration.get_value(0) == pytest.approx(expected)
    assert exploration.get_value(600) == pytest.approx(expected / 2)


@pytest.mark.parametrize(("failure_count", "expected"), [(0, 10), (990, 2.08)])
def test_rare_successes_have_lower_weight(failure_count, expected):
    exploration = Exploration(start=0.0, success_rate=1.0)
    exploration.update(create_batch([[1]] * 10 + [[0]] * failure_count), 1.0)
    assert exploration.rate == pytest.approx(math.exp(-expected / 20))


def test_exploration_rate_reaches_zero_once_episodes_succeed():
    exploration = Exploration(start=0.5, extra_coefficient=2.0)
    for _ in range(20):
        exploration.update(create_batch([[1]] * 10), 1.0)
    assert exploration.get_value(0) == 0.5


@pytest.mark.parametrize(("reward", "is_wide"), [(0.0, True), (1.0, False)])
def test_ent_coef_stays_high_until_episodes_succeed(algorithm, reward, is_wide):
    env = ScriptedEnv([([0.0, reward], "terminated")])
    algorithm("MlpPolicy", env, seed=0, policy_kwargs=SMALL_NETWORK_KWARGS).learn(600).save("model")
    ent_coef = algorithm.load("model").ent_coef
    assert type(ent_coef) is float
    assert (ent_coef > 0.05) == is_wide
    assert algorithm.load("model", env, ent_coef=0.5).learn(1).ent_coef == 0.5


def test_entropy_bonus_is_restored_when_episodes_stop_succeeding():
    exploration = Exploration(start=0.5, success_reduction=0.9, extra_coefficient=2.0)
    exploration.update(create_batch([[1]] * 200), 1.0)
    assert exploration.get_value(0) == pytest.approx(0.05)
    exploration.update(create_batch([[0]] * 200), 1.0)
    assert exploration.get_value(0) == pytest.approx(0.5)


def test_exploration_rate_of_zero_is_permanent():
    exploration = Exploration(start=0.0)
    exploration.update(create_batch([[0] * 200_000]), 1.0)
    exploration.update(create_batch([[1]]), 1.0)
    assert exploration.rate == 0


def test_moments_equal_those_of_all_rows():
    rows = np.random.default_rng(0).normal(5, 2, (30, 3)).astype(np.float32)
    moments = add_rows(add_rows(np.zeros((2, 3)), 0, rows[:7]), 7, rows[7:])
    assert_allclose(moments, [rows.mean(axis=0), rows.var(axis=0)], rtol=1e-5)


def test_novelty_changes_are_in_standard_deviations():
    moments = np.array([[10.0], [4.0]])
    features = np.float32([[10], [14], [8], [12]])
    last_features = np.float32([[1000], [16]])
    changes = compute_changes(features, last_features, np.array([3, 1]), np.array([False, True]), moments, 100)
    assert_allclose(changes, [2, -1, 4, 0])


def test_novelty_does_not_depend_on_units():
    def compute_bonuses(scale, offset):
        rows = offset + scale * np.random.default_rng(0).standard_normal((7, 1))
        batch = create_batch([[0] * 6], observations=rows[:6], last_observations=rows[6:])
        novelty = Novelty(spaces.Box(-np.inf, np.inf, (1,)))
        novelty.update(novelty.measure(batch))
        return novelty.measure(batch).bonuses

    assert compute_bonuses(1, 0).any()
    assert_allclose(compute_bonuses(1000, 5000), compute_bonuses(1, 0), atol=1e-4)


def test_large_observations_get_no_novelty_bonus():
    assert Novelty(IMAGE_SPACE).is_supported
    assert not Novelty(spaces.Box(0, 255, (4, 84, 84), np.uint8)).is_supported


class CorridorEnv(gym.Env):
    """The goal is 24 steps to the right, with 30 steps to get there. A random policy needs 100,000 episodes."""

    observation_space = spaces.Box(0, 24, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.position = max(self.position + 2 * int(action) - 1, 0)
        self.time += 1
        is_goal = self.position == 24
        return np.float32([self.position]), float(is_goal), is_goal, self.time == 30, {}


@pytest.mark.parametrize(("ent_coef", "finds_goal"), [(None, True), (0.1, False)])
def test_novelty_bonus_finds_a_distant_goal(algorithm, ent_coef, finds_goal):
    model = algorithm("MlpPolicy", CorridorEnv(), ent_coef=ent_coef, seed=0)
    stop_after_goal = HookCallback(lambda hook: hook.n_calls % 100 > 0 or not model.history.returns.any())
    model.learn(12_000 if algorithm is REINFORCE else 6000, stop_after_goal if finds_goal else None)
    assert model.history.returns.any() == finds_goal


def test_novelty_bonus_is_excluded_from_returns_and_advantages():
    model = REINFORCEBaseline("MlpPolicy", CorridorEnv(), seed=0)
    initial_weights = get_actor_weights(model)
    model.learn(600)
    assert (get_actor_weights(model) != initial_weights).any()
    assert_array_equal(model.rollout_buffer.returns, 0)
    assert_array_equal(model.rollout_buffer.advantages, 0)


def create_bounded_env():
    return ScriptedEnv([([0.0] * 10, "terminated")], spaces.Box(0, 10, (1,)), spaces.Discrete(1))


def test_action_costs_are_squared_distances_in_half_ranges():
    space = spaces.Box(np.float32([0, -np.inf, 0]), np.float32([10, np.inf, np.inf]))
    penalty = ActionBoundPenalty(space)
    assert penalty.compute_costs(np.float32([[0, -1e6, 0], [10, 1e6, 1e6]])) is None
    costs = penalty.compute_costs(np.float32([[-2.5, 0, 0], [5, 0, 0], [20, 0, -3]]))
    assert_array_equal(costs, [0.25, 0, 4 + 9])


@pytest.mark.parametrize("mean", [-25.0, 35.0])
def test_out_of_bounds_mean_moves_back_to_action_range(algorithm, mean):
    model = algorithm(
        "MlpPolicy", create_bounded_env(), 0.1, ent_coef=0.0, target_kl=None, policy_kwargs=TABULAR_KWARGS, seed=0
    )
    model.policy.log_std.requires_grad_(False)
    fill_layer(model.policy.action_net, bias=mean)
    layer = model.learn(8000 if algorithm is not A2C else 300).policy.action_net
    assert -5 < (layer.weight + layer.bias).item() < 15
