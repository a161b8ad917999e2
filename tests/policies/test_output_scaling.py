"""``scale_actions``: learning does not depend on the units of a ``Box`` action space."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from sb3_pg import REINFORCE
from tests.envs import ScriptedEnv
from tests.helpers import ADAM_KWARGS, get_weights
from tests.policies.helpers import WIDE_ACTION_SPACE
from tests.policy_cases import EPISODES


def get_relative_actions(algorithm, space, settings):
    """The actions of the last training episode, as fractions of the space's range."""
    env = ScriptedEnv(EPISODES, space)
    algorithm("MlpPolicy", env, 3e-3, n_steps=9, seed=0, policy_kwargs=ADAM_KWARGS, **settings).learn(45)
    return (np.array(env.recorded_episodes[-2]["actions"]) - space.low) / (space.high - space.low)


@pytest.mark.parametrize("settings", [{}, {"backend": "torch"}, {"use_sde": True}], ids=str)
def test_learning_is_invariant_to_action_units(algorithm, settings):
    expected = get_relative_actions(algorithm, spaces.Box(-1, 1, (2,)), settings)
    assert_allclose(get_relative_actions(algorithm, WIDE_ACTION_SPACE, settings), expected, atol=2e-3)


def test_large_finite_bounds_are_scaled():
    expected = get_relative_actions(REINFORCE, spaces.Box(-1, 1, (2,)), {})
    assert_allclose(get_relative_actions(REINFORCE, spaces.Box(0, 5e11, (2,)), {}), expected, atol=2e-3)


def test_unbounded_actions_keep_their_units(algorithm):
    largest = np.finfo(np.float32).max
    space = spaces.Box(np.float32([-np.inf, 7, 100, -largest]), np.float32([np.inf, np.inf, 500, largest]))
    model = algorithm(
        "MlpPolicy", ScriptedEnv(action_space=space), n_steps=6, policy_kwargs={"log_std_init": 0}, seed=0
    )
    assert_allclose(model.policy.action_net.bias.detach(), [0, 7, 300, 0])
    assert_allclose(model.policy.log_std.detach().exp(), [1, 1, 200, 1], rtol=1e-5)
    assert np.isfinite(get_weights(model.learn(12))).all()
