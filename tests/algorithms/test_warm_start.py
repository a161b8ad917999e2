"""Training from existing weights: they give the same actions afterwards, or the transfer raises an error."""

from copy import deepcopy

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_pg import A2C, REINFORCE, SOAP, REINFORCEBaseline
from tests.envs import VECTOR_SPACE, ScriptedEnv
from tests.helpers import ADAM_KWARGS, SMALL_NETWORK_KWARGS, get_weights, sample_observations
from tests.policies.helpers import BADLY_SCALED_SPACE, WIDE_ACTION_SPACE, predict_actions
from tests.policy_cases import LSTM_KWARGS, LinearExtractor

OBS = sample_observations(VECTOR_SPACE)


def create_ppo(**arguments):
    return sb3.PPO("MlpPolicy", "Pendulum-v1", n_steps=16, batch_size=16, n_epochs=1, seed=0, **arguments)


@pytest.mark.parametrize("scale_observations", [None, True])
def test_constructor_trains_policy_object_from_its_weights(algorithm, scale_observations):
    ppo = create_ppo().learn(16)
    expected = predict_actions(ppo, OBS)

    model = algorithm(ppo.policy, "Pendulum-v1", 1e-9, scale_observations=scale_observations).learn(400)

    assert model.policy is ppo.policy
    assert_allclose(predict_actions(model, OBS), expected, atol=1e-5)
    model.learning_rate = 0.01
    trained_actions = predict_actions(model.learn(1), OBS)
    assert abs(trained_actions - expected).max() > 1e-4
    model.save("model")
    assert_array_equal(predict_actions(algorithm.load("model"), OBS), trained_actions)


def test_constructor_takes_recurrent_policy_object():
    ppo = sb3_contrib.RecurrentPPO("MlpLstmPolicy", "Pendulum-v1", policy_kwargs=LSTM_KWARGS)
    expected = predict_actions(ppo, OBS)
    model = A2C(ppo.policy, "Pendulum-v1", 1e-9).learn(5)
    assert_allclose(predict_actions(model, OBS), expected, atol=1e-6)


def test_policy_kwargs_replace_only_optimizer_of_policy_object():
    policy = create_ppo().policy
    model = REINFORCE(policy, "Pendulum-v1", policy_kwargs={"optimizer_class": SOAP})
    assert isinstance(model.learn(1).policy.optimizer, SOAP)
    with pytest.raises(ValueError, match="cannot set net_arch"):
        REINFORCE(policy, "Pendulum-v1", policy_kwargs={"net_arch": [8]})


def test_incompatible_policy_object_raises():
    with pytest.raises(ValueError, match="are not the env's"):
        A2C(create_ppo().policy, "CartPole-v1")
    with pytest.raises(ValueError, match="DQNPolicy"):
        A2C(sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=1).policy, "CartPole-v1")


def assign_policy(model):
    model.policy = ActorCriticPolicy(model.observation_space, model.action_space, lambda _: 0.1, [7], nn.ELU)


def assign_extractor(model):
    extractor = nn.Sequential(LinearExtractor(model.observation_space), nn.Linear(5, 3))
    policy = model.policy
    policy.features_extractor = extractor
    policy.pi_features_extractor = extractor
    policy.vf_features_extractor = extractor


def assign_activation(model):
    model.policy.mlp_extractor.policy_net[1] = nn.Softplus()


@pytest.mark.parametrize("modify", [assign_policy, assign_extractor, assign_activation])
def test_assigned_module_survives_save_and_load(algorithm, modify):
    model = algorithm("MlpPolicy", "Pendulum-v1", seed=0, policy_kwargs=SMALL_NETWORK_KWARGS)
    modify(model)
    model.learn(1).save("model")
    algorithm.load("model").save("copy")

    loaded = algorithm.load("copy", "Pendulum-v1")

    assert_array_equal(predict_actions(loaded, OBS), predict_actions(model, OBS))
    assert (get_weights(loaded.learn(1)) != get_weights(model)).any()


def copy_state_dict(source, target):
    target.policy.load_state_dict(source.policy.state_dict())


def copy_parameters(source, target):
    source.save("source")
    target.set_parameters("source")


MODEL_FACTORIES = {
    "PPO": create_ppo,
    "REINFORCE": lambda: REINFORCE("MlpPolicy", "Pendulum-v1", n_episodes=1).learn(1),
    "REINFORCEBaseline": lambda: REINFORCEBaseline("MlpPolicy", "Pendulum-v1", n_episodes=1, vf_steps=1).learn(1),
    "unscaled": lambda: REINFORCEBaseline("MlpPolicy", "Pendulum-v1", scale_observations=False),
    "A2C": lambda: A2C("MlpPolicy", "Pendulum-v1", n_steps=10).learn(20),
    "textbook": lambda: A2C.textbook("MlpPolicy", "Pendulum-v1"),
}


@pytest.mark.parametrize("transfer", [copy_state_dict, copy_parameters])
@pytest.mark.parametrize("source_name", MODEL_FACTORIES)
def test_transferred_weights_give_same_actions_or_raise(source_name, transfer):
    source = MODEL_FACTORIES[source_name]()
    accepted_names = []
    for name, create_target in MODEL_FACTORIES.items():
        target = create_target()
        try:
            transfer(source, target)
        except (RuntimeError, ValueError):
            continue
        accepted_names.append(name)
        assert_array_equal(predict_actions(target, OBS), predict_actions(source, OBS), name)
    assert source_name in accepted_names


def test_weights_of_another_activation_function_raise():
    source = A2C("MlpPolicy", "Pendulum-v1", policy_kwargs={"activation_fn": nn.ELU})
    target = A2C("MlpPolicy", "Pendulum-v1", policy_kwargs={"activation_fn": nn.Tanh})
    with pytest.raises(RuntimeError, match=r"ELU.*Tanh"):
        copy_state_dict(source, target)


def test_sb3_file_with_another_activation_function_raises():
    create_ppo(policy_kwargs={"activation_fn": nn.ReLU}).save("ppo")
    model = A2C("MlpPolicy", "Pendulum-v1", scale_observations=False, policy_kwargs=ADAM_KWARGS)
    with pytest.raises(RuntimeError, match=r"ReLU.*Tanh"):
        model.set_parameters("ppo")


def test_policy_kwargs_describe_policy_object():
    policy = create_ppo(policy_kwargs={"activation_fn": nn.ELU, "net_arch": [7]}).learn(16).policy
    model = deepcopy(REINFORCE(policy, "Pendulum-v1", scale_observations=True)).learn(200)
    ppo = create_ppo(policy_kwargs=model.policy_kwargs)
    copy_state_dict(model, ppo)
    assert_array_equal(predict_actions(ppo, OBS), predict_actions(model, OBS))


def test_non_strict_load_does_not_ignore_scaling():
    scaled = MODEL_FACTORIES["A2C"]()
    unscaled = MODEL_FACTORIES["textbook"]()
    with pytest.raises(RuntimeError, match="expect raw observations"):
        scaled.policy.load_state_dict(unscaled.policy.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="expect scaled observations"):
        unscaled.policy.load_state_dict(scaled.policy.state_dict(), strict=False)


def test_policy_moves_to_ppo_and_back(algorithm):
    env = ScriptedEnv(action_space=WIDE_ACTION_SPACE, observation_space=BADLY_SCALED_SPACE)
    obs = sample_observations(BADLY_SCALED_SPACE)
    model = algorithm("MlpPolicy", env, 0.01, n_steps=9, seed=0).learn(36)
    ppo = sb3.PPO("MlpPolicy", env, n_steps=64, n_epochs=1, policy_kwargs=model.policy_kwargs)

    copy_state_dict(model, ppo)
    assert_array_equal(predict_actions(ppo, obs), predict_actions(model, obs))

    ppo.learn(64).save("ppo")
    returned = algorithm("MlpPolicy", env, 1e-12, n_steps=90)
    copy_state_dict(sb3.PPO.load("ppo"), returned)
    assert_allclose(predict_actions(returned.learn(270), obs), predict_actions(ppo, obs), rtol=1e-4)


def test_behavior_cloning_survives_learn():
    obs = np.random.default_rng(0).uniform(-0.05, 0.05, (200, 4)).astype(np.float32)
    labels = torch.tensor(obs[:, 2] + obs[:, 3] > 0).long()
    model = REINFORCEBaseline("MlpPolicy", "CartPole-v1", 1e-12, seed=0)
    optimizer = torch.optim.Adam(model.policy.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        loss = -model.policy.evaluate_actions(torch.tensor(obs), labels)[1].mean()
        loss.backward()
        optimizer.step()
    expected = predict_actions(model, obs)
    assert (expected == labels.numpy()).mean() > 0.9
    assert_array_equal(predict_actions(model.learn(1000), obs), expected)
