import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from sb3_pg.estimators import formulas

EPISODE_REWARDS = st.lists(st.lists(st.floats(-10, 10, width=32), min_size=1, max_size=8), min_size=1, max_size=5)


def flatten_episodes(episodes):
    """The concatenated rewards, and the length of each episode."""
    return np.concatenate(episodes).astype(np.float32), np.array([len(episode) for episode in episodes])


def compute_returns(episodes, gamma):
    rewards, lengths = flatten_episodes(episodes)
    return formulas.returns_to_go(rewards, lengths, gamma, np.zeros(len(lengths), np.float32))


def test_returns_and_discounts_restart_with_each_episode():
    returns = compute_returns([[1, 2, 3], [7]], 0.5)
    assert_array_equal(returns, [2.75, 3.5, 3, 7])
    assert_array_equal(returns * formulas.discounts(np.array([0, 1, 2, 0]), 0.5), [2.75, 1.75, 0.75, 7])
    assert_array_equal(formulas.total_returns(returns, np.array([3, 1])), [2.75, 2.75, 2.75, 7])


def test_leave_one_out_excludes_episodes_not_steps():
    returns = np.float32([1, 2, 6])
    assert_array_equal(returns - formulas.leave_one_out(returns, np.array([0, 0, 0])), [-3, -1.5, 4.5])
    # Episodes that have ended are not counted; with none left, the baseline is 0.
    returns = np.float32([1, 2, 3, 10, 20, 100])
    assert_array_equal(formulas.leave_one_out(returns, np.array([0, 1, 2, 0, 1, 0])), [55, 20, 0, 50.5, 2, 5.5])


@given(EPISODE_REWARDS, st.floats(0, 1))
def test_returns_are_discounted_sums(episodes, gamma):
    expected = [
        sum(gamma**k * reward for k, reward in enumerate(episode[t:]))
        for episode in episodes
        for t in range(len(episode))
    ]
    assert_allclose(compute_returns(episodes, gamma), expected, atol=1e-4)


@given(EPISODE_REWARDS, st.floats(0, 1))
def test_true_returns_are_fixed_point_of_td_target(episodes, gamma):
    rewards, lengths = flatten_episodes(episodes)
    returns = compute_returns(episodes, gamma)
    targets = formulas.td_targets(rewards, lengths, gamma, np.zeros(len(lengths), np.float32), returns)
    assert_allclose(targets, returns, atol=1e-4)


def test_lambda_return_bootstraps_once_within_its_episode():
    rewards = np.float32([1, 2, 3])
    values = np.float32([2, 1, 4])
    tail_values = np.float32([8, 0])
    assert_array_equal(formulas.lambda_returns(rewards, np.array([2, 1]), 0.5, tail_values, values, 0.5), [2.75, 6, 3])
