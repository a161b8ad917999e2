"""``gamma=None`` and ``bootstrap_truncated=None``: the objective is the undiscounted return."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from sb3_pg.optimization.discount import Discount
from sb3_pg.optimization.discount_bias import DiscountBiasTest, Verdict, compute_z_score
from sb3_pg.optimization.tail_value import TailValue
from tests.envs import DelayedChoiceEnv, ScriptedEnv
from tests.helpers import TABULAR_KWARGS, fill_layer
from tests.optimization.batches import create_batch


def test_z_score_of_equal_unit_vectors_counts_their_pairs():
    rows = np.tile([0.6, 0.8], (5, 1))
    assert compute_z_score(rows, rows) == pytest.approx(math.sqrt(10))
    assert compute_z_score(rows, -rows) == pytest.approx(-math.sqrt(10))


def test_z_score_of_noise_is_standard_normal():
    rng = np.random.default_rng(0)
    scores = [compute_z_score(rows, rows) for rows in rng.standard_normal((400, 40, 30))]
    assert np.mean(scores) == pytest.approx(0, abs=0.15)
    assert np.std(scores) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("bias", "expected"),
    [
        ([-2.0, 0.0], Verdict.MOVES_OPTIMUM),  # The undiscounted gradient is opposite.
        ([-0.5, 0.0], Verdict.UNDECIDED),  # It is only shorter.
        ([3.0, 1.0], Verdict.UNDECIDED),  # The discounted gradient still raises the return.
    ],
)
def test_only_gradient_reversing_bias_moves_optimum(bias, expected):
    test = DiscountBiasTest()
    verdicts = [test.add_gradients(np.array(bias), np.array([1.0, 0.0])) for _ in range(6)]
    assert verdicts == [Verdict.UNDECIDED] * 5 + [expected]


def test_bias_with_alternating_signs_is_noise():
    test = DiscountBiasTest()
    verdicts = [test.add_gradients(np.array([sign, 0.0]), np.array([0.0, 1.0])) for sign in (1, -1) * 30]
    assert verdicts[-1] is Verdict.UNBIASED
    assert test.window.shape == (3, 40, 2)


@pytest.mark.parametrize(
    ("verdicts", "exploration_rate", "expected"),
    [
        ([Verdict.UNDECIDED], 0.0, 100),
        ([Verdict.UNBIASED], 0.0, 98),
        ([Verdict.UNBIASED] * 100, 0.0, 20),
        ([Verdict.UNBIASED] * 100, 0.5, 60),
        ([Verdict.MOVES_OPTIMUM] * 2, 0.0, 400),
        ([Verdict.MOVES_OPTIMUM] * 20, 0.0, 10_000),
    ],
)
def test_verdicts_change_the_horizon_within_its_limits(verdicts, exploration_rate, expected):
    discount = Discount(short_horizon=20, long_horizon=100)
    for verdict in verdicts:
        discount.update(create_batch([[1, 1]]), verdict, exploration_rate)
    assert 1 / (1 - discount.get_value(0)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("terminated", "step_count", "expected"),
    [([False, False], 5, 45), ([True, False], 5, 116.25), ([False, False], 50, 90), ([True, True], 50, 200)],
)
def test_lower_limit_follows_terminations_and_grows_with_steps(terminated, step_count, expected):
    discount = Discount(short_horizon=30, long_horizon=125, growth_rate=1 / 20, max_lower_limit=200)
    discount.update(create_batch([[1] * step_count] * 2, terminated), Verdict.UNDECIDED, 0.0)
    assert discount.compute_lower_limit(0.0) == pytest.approx(expected)


@pytest.mark.parametrize("algorithm", [REINFORCEBaseline, A2C])
def test_default_discount_does_not_favor_short_episodes(algorithm):
    """At the first horizon, 3 steps here, the immediate 0.6 is worth more than 1 after 5 steps."""

    def train(is_tested):
        model = algorithm("MlpPolicy", DelayedChoiceEnv(), seed=0, policy_kwargs={"net_arch": [16]})
        model._components.gamma = Discount(short_horizon=3, long_horizon=3, is_tested=is_tested)
        if algorithm is A2C:
            model.learning_rate = 3e-4
            model.vf_learning_rate = 5e-3
        return model.learn(12_000)

    tested = train(is_tested=True)
    assert tested.gamma**5 > 0.6
    assert tested.predict(0, deterministic=True)[0] == 1
    assert train(is_tested=False).predict(0, deterministic=True)[0] == 0


@pytest.mark.parametrize("max_row_count", [8192, 150])
def test_discount_is_tested_without_a_critic(max_row_count, monkeypatch):
    monkeypatch.setattr("sb3_pg.optimization.discount_bias.MAX_ROW_COUNT", max_row_count)
    model = REINFORCE("MlpPolicy", DelayedChoiceEnv(), learning_rate=0.0, seed=0)
    model._components.gamma = Discount(short_horizon=3, long_horizon=3)
    assert 0.6 < model.learn(12_000).gamma ** 5 < 0.95


def test_first_doubled_horizon_stays_as_a_lower_limit():
    model = REINFORCE("MlpPolicy", DelayedChoiceEnv(), learning_rate=0.0, seed=0)
    discount = Discount(short_horizon=2, long_horizon=2)
    model._components.gamma = discount
    model.learn(4000)
    for _ in range(200):
        discount.update(create_batch([[1, 1]]), Verdict.UNBIASED, 0.0)
    assert model.gamma == 0.75


class SurvivalEnv(gym.Env):
    """A first action above 0 ends the episode for 3. Otherwise it lasts 6 steps that pay 1 each."""

    observation_space = spaces.Discrete(7)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        exits_early = self.time == 1 and bool(action > 0)
        return self.time, 3.0 if exits_early else 1.0, exits_early or self.time == 6, False, {}


@pytest.mark.parametrize(("action_space", "is_lengthened"), [(spaces.Discrete(2), True), (spaces.Box(-1, 1), False)])
def test_only_continuous_actions_ignore_a_survival_bonus(action_space, is_lengthened):
    model = REINFORCE("MlpPolicy", SurvivalEnv(action_space), learning_rate=0.0, seed=0)
    model._components.gamma = Discount(short_horizon=2, long_horizon=2)
    assert (model.learn(4000).gamma > 0.5) == is_lengthened


def test_gamma_reads_as_a_float_and_is_saved_or_fixed(algorithm):
    model = algorithm("MlpPolicy", DelayedChoiceEnv(), seed=0)
    model._components.gamma.horizon = 1000
    model.save("model")
    assert type(model.gamma) is float
    assert algorithm.load("model").gamma == model.gamma == 0.999
    assert algorithm.load("model", DelayedChoiceEnv(), gamma=0.5).learn(4).gamma == 0.5
    model.gamma = 0.25
    assert model.learn(4).rollout_buffer.gamma == 0.25


def test_tail_value_is_one_constant_at_the_time_limit():
    tail_value = TailValue()
    batch = create_batch([[0] * 4, [0] * 4, [0] * 2], terminated=[False, False, True], gamma=0.5)
    batch.last_values = np.float32([6, 10, 999])
    assert_array_equal(tail_value.compute_tail_values(batch), [0, 0, 0])
    tail_value.update(batch)
    assert_array_equal(tail_value.compute_tail_values(batch), [8, 8, 2])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 7]),
        ({"gamma": 0.9}, [7, 7]),
        ({"bootstrap_truncated": True}, [7, 7]),
        ({"bootstrap_truncated": False}, [0, 0]),
    ],
)
def test_explicit_gamma_or_bootstrap_truncated_sets_tail_value(settings, expected):
    env = ScriptedEnv([([1, 1], "truncated")], observation_space=spaces.Discrete(1))
    model = REINFORCEBaseline(
        "MlpPolicy", env, vf_learning_rate=0.0, n_episodes=1, policy_kwargs=TABULAR_KWARGS, **settings
    )
    fill_layer(model.policy.value_net, bias=7.0)
    assert [model.learn(1).rollout_buffer.batch.tail_values.item() for _ in range(2)] == expected


class CashOutEnv(gym.Env):
    """Each of 3 steps pays 1, and action 1 ends the episode for 1.5 instead. It is best to use it at the last step."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return min(self.time, 2), 1.5 if action else 1.0, bool(action), self.time == 3, {}


@pytest.mark.parametrize(("bootstrap_truncated", "expected"), [(None, [0, 0, 1]), (True, [0, 0, 0])])
def test_time_limit_does_not_move_the_optimum(bootstrap_truncated, expected):
    model = REINFORCEBaseline("MlpPolicy", CashOutEnv(), bootstrap_truncated=bootstrap_truncated, seed=0).learn(4000)
    assert model.predict(np.arange(3), deterministic=True)[0].tolist() == expected


@pytest.mark.parametrize(("n_envs", "n_steps"), [(1, 1), (3, 1), (1, 4)])
def test_a2c_records_whole_episodes_of_one_env(n_envs, n_steps, monkeypatch):
    episodes = [([1, 2, 3, 4], "terminated"), ([5] * 8, "truncated")]
    model = A2C("MlpPolicy", make_vec_env(lambda: ScriptedEnv(episodes), n_envs), n_steps=n_steps, seed=0)
    recorded = []
    monkeypatch.setattr(model, "_observe_episodes", lambda batch, _: recorded.append(batch))
    model.learn(220 * n_envs)
    (batch,) = recorded
    assert batch.lengths.tolist() == [4, 8] * 17
    assert batch.terminated.tolist() == [True, False] * 17
    assert batch.rewards.tolist() == [1, 2, 3, 4, *[5] * 8] * 17
    assert_allclose(batch.observations[:4], model.env.get_attr("recorded_episodes")[0][0]["observations"][:4])


def test_a2c_splits_episode_that_exceeds_recorder_capacity():
    model = A2C("MlpPolicy", ScriptedEnv([([1] * 100, "truncated")]), seed=0)
    recorder = model._components.episode_recorder
    recorder._max_step_count = 30
    model.learn(70)
    assert (recorder.step_count, recorder.first_step, model._components.gamma.batch_count) == (10, 60, 2)
