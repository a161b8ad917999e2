"""The initial weights of the first hidden layers, and the initial noise."""

import pytest
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_pg import A2C, REINFORCEBaseline
from sb3_pg.policies.initialization import count_nonzero_inputs
from tests.envs import ScriptedEnv


class CustomPolicy(ActorCriticPolicy):
    pass


def compute_mean_squares(model):
    layers = model.policy.mlp_extractor
    return [each[0].weight.square().mean().item() for each in (layers.policy_net, layers.value_net)]


def test_nonzero_inputs_are_counted_for_each_entry():
    space = spaces.Dict(a=spaces.Box(0, 1, (2, 3)), b=spaces.Discrete(50), c=spaces.MultiDiscrete([4, 9]))
    assert count_nonzero_inputs(space) == 6 + 1 + 2


@pytest.mark.parametrize(
    ("space", "expected"),
    [(spaces.Discrete(100), 0.49), (spaces.Box(0, 1, (2,)), 0.49 / 2), (spaces.Box(0, 1, (32,)), 2 / 64)],
)
def test_first_layers_are_scaled_up_for_few_inputs(space, expected):
    model = A2C("MlpPolicy", ScriptedEnv(observation_space=space))
    assert compute_mean_squares(model) == pytest.approx([expected] * 2, rel=1e-4)


@pytest.mark.parametrize(
    ("create_model", "policy"), [(A2C.textbook, "MlpPolicy"), (A2C, CustomPolicy)], ids=["textbook", "custom"]
)
def test_other_policies_keep_their_initial_weights(create_model, policy):
    model = create_model(policy, ScriptedEnv(observation_space=spaces.Box(0, 1, (2,))))
    assert compute_mean_squares(model) == pytest.approx([2 / 64] * 2, rel=1e-4)


@pytest.mark.parametrize(("shape", "expected"), [((1,), 0.6376), ((16,), 0.3188)])
def test_initial_noise_falls_with_action_size(algorithm, shape, expected):
    model = algorithm("MlpPolicy", ScriptedEnv(action_space=spaces.Box(-1, 1, shape)))
    assert model.policy.log_std.exp().tolist() == pytest.approx([expected] * shape[0], rel=1e-3)


@pytest.mark.parametrize(
    ("space", "expected"), [(spaces.Box(-1, 1, (1,)), [0.02, 0.03]), (spaces.Box(-1, 1, (4,)), [0.01, 0.0075])]
)
def test_learning_rate_and_entropy_bonus_fall_with_action_size(space, expected):
    REINFORCEBaseline("MlpPolicy", ScriptedEnv(action_space=space)).save("model")
    model = REINFORCEBaseline.load("model")
    assert [model.learning_rate, model.ent_coef] == pytest.approx(expected)
