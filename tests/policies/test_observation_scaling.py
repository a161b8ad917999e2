"""``scale_observations``: learning does not depend on units, and scaling never changes what a policy computes."""

import warnings
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from sb3_pg.optimization.observation_scaler import WARM_UP_ROWS
from tests.envs import IMAGE_SPACE, VECTOR_SPACE, ScriptedEnv
from tests.helpers import ADAM_KWARGS, HookCallback, get_weights, sample_observations
from tests.policies.helpers import (
    BADLY_SCALED_SPACE,
    WIDE_ACTION_SPACE,
    extract_features,
    predict_actions,
)
from tests.policy_cases import CNN_KWARGS, EPISODES, LSTM_KWARGS, DeterministicPolicy, LinearExtractor

UNIT_ACTION_SPACE = spaces.Box(-1, 1, (2,))
UNBOUNDED_ACTION_SPACE = spaces.Box(-np.inf, np.inf, (2,))
LONG_EPISODES = [([1.0] * 50, "terminated")]
GAINS = np.array([1000, 0.001, 1])
SHIFTS = np.array([-300, 0.002, 50])


class CustomPolicy(ActorCriticPolicy):
    def __init__(self, observation_space, action_space, lr_schedule, use_sde=False):
        super().__init__(observation_space, action_space, lr_schedule, [8], features_extractor_class=LinearExtractor)


class PretrainedPolicy(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.1, generator=generator)


NETWORKS = {
    "mlp": ("MlpPolicy", {"policy_kwargs": ADAM_KWARGS}),
    "torch": ("MlpPolicy", {"policy_kwargs": ADAM_KWARGS, "backend": "torch"}),
    "linear": ("MlpPolicy", {"policy_kwargs": ADAM_KWARGS | {"net_arch": []}}),
    "lstm": ("MlpLstmPolicy", {"policy_kwargs": ADAM_KWARGS | LSTM_KWARGS}),
    "custom extractor": ("MlpPolicy", {"policy_kwargs": ADAM_KWARGS | {"features_extractor_class": LinearExtractor}}),
    "custom policy": (CustomPolicy, {}),
}
CUSTOM_NETWORKS = ["custom extractor", "custom policy"]


def transform_observations(env, function, size=3):
    space = spaces.Box(-np.inf, np.inf, (size,), np.float64)
    return gym.wrappers.TransformObservation(env, lambda obs: np.float64(function(obs.astype(np.float64))), space)


def create_env(function=lambda obs: obs, size=3):
    return transform_observations(ScriptedEnv(LONG_EPISODES, UNBOUNDED_ACTION_SPACE), function, size)


def create_frozen_model(algorithm, policy, env, **arguments):
    """A model whose updates have size 0, so that only scaling can change its policy."""
    if algorithm is not REINFORCE:
        arguments["vf_learning_rate"] = 0.0
    return algorithm(policy, env, 0.0, n_steps=50, seed=0, **arguments)


def compute_outputs(model, obs):
    """The mean action and, if the critic is used, the value."""
    actions = predict_actions(model, obs)
    if not model.has_critic or hasattr(model.policy, "lstm_actor"):
        return actions
    with torch.no_grad():
        return np.hstack([actions, model.policy.predict_values(torch.tensor(obs)).numpy()])


@pytest.mark.parametrize("name", ["mlp", "torch", "lstm"])
def test_learning_is_invariant_to_observation_units(algorithm, name):
    def train(gain, shift):
        policy, arguments = NETWORKS[name]
        env = transform_observations(ScriptedEnv(EPISODES), lambda obs: obs * gain + shift)
        return get_weights(algorithm(policy, env, 1e-3, n_steps=9, seed=0, **arguments).learn(45))

    assert_allclose(train(GAINS, SHIFTS), train(1, 0), atol=2e-4)


def test_learning_is_invariant_to_observation_units_after_warm_up():
    def train(gain, shift):
        env = create_env(lambda obs: obs * gain + shift)
        model = REINFORCEBaseline("MlpPolicy", env, 1e-3, n_steps=50, seed=0, policy_kwargs=ADAM_KWARGS)
        model.learn(2 * WARM_UP_ROWS)
        return compute_outputs(model, sample_observations(UNIT_ACTION_SPACE)[:, [0, 1, 0]] * gain + shift)

    assert_allclose(train(GAINS, SHIFTS), train(1, 0), atol=2e-3)


@pytest.mark.parametrize("name", ["mlp", "torch", "linear", "lstm"])
def test_new_statistics_do_not_change_policy_outputs(algorithm, name):
    policy, arguments = NETWORKS[name]
    model = create_frozen_model(algorithm, policy, create_env(), **arguments).learn(WARM_UP_ROWS)
    obs = 3 * sample_observations(VECTOR_SPACE)
    expected = compute_outputs(model, obs)
    old_features = extract_features(model, obs)

    model.set_env(create_env(lambda obs: 4 * obs + 3))
    model.learn(100)

    assert abs(extract_features(model, obs) - old_features).max() > 1
    assert_allclose(compute_outputs(model, obs), expected, atol=1e-5 * abs(expected).max() + 1e-7)


@settings(max_examples=8)
@given(value=st.floats(-1e6, 1e6), constant=st.floats(-100, 100), change=st.floats(-1, 1))
def test_outlier_and_changed_constant_do_not_change_policy_outputs(value, constant, change):
    env = create_env(lambda obs: [obs[0], obs[1], constant])
    model = create_frozen_model(REINFORCE, "MlpPolicy", env).learn(WARM_UP_ROWS)
    obs = sample_observations(VECTOR_SPACE)
    obs[:, 2] = constant + change
    expected = predict_actions(model, obs)

    model.set_env(create_env(lambda obs: [value if obs[0] > 0.9 else obs[0], obs[1], constant + change]))
    model.learn(100)

    assert_allclose(predict_actions(model, obs), expected, atol=1e-3 * abs(expected).max())


def test_one_outlier_does_not_affect_later_learning():
    def train(outlier):
        readings = iter([0.0] * 260 + [outlier] + [0.0] * 1000)
        env = create_env(lambda obs: np.add(obs, [next(readings), 0, 0]))
        model = REINFORCEBaseline("MlpPolicy", env, 1e-3, n_steps=50, seed=0, policy_kwargs=ADAM_KWARGS).learn(400)
        second_moments = [state["exp_avg_sq"].max() for state in model.policy.optimizer.state.values()]
        return extract_features(model, sample_observations(VECTOR_SPACE)), max(second_moments)

    features, second_moment = train(1e7)
    expected_features, expected_second_moment = train(0.0)
    assert_allclose(features, expected_features, atol=0.05)
    assert second_moment < 2 * expected_second_moment


def test_rare_values_stay_distinct():
    env = create_env(lambda obs: [obs[0], 4 * (obs[1] > 0.98) + 8 * (obs[1] < -0.98)], size=2)
    model = REINFORCE("MlpPolicy", env, n_steps=50, seed=0).learn(500)
    zero, four, eight = extract_features(model, np.float32([[0, 0], [0, 4], [0, 8]]))[:, 1]
    assert 0.3 < four - zero < 3
    assert eight - zero == pytest.approx(2 * (four - zero), rel=1e-4)


@pytest.mark.parametrize("step_count", [0, 50], ids=["before training", "during warm-up"])
def test_weights_set_by_other_code_keep_their_function(algorithm, step_count):
    env = create_env(lambda obs: 5 * obs + 20)
    model = create_frozen_model(algorithm, "MlpPolicy", env).learn(step_count)
    with torch.no_grad():
        model.policy.action_net.weight.normal_()
    obs = 5 * sample_observations(VECTOR_SPACE) + 20
    expected = predict_actions(model, obs)

    model.learn(2 * WARM_UP_ROWS)

    assert abs(extract_features(model, obs).mean()) < 1
    assert_allclose(predict_actions(model, obs), expected, atol=1e-4 * abs(expected).max())


def test_weights_set_in_first_batch_receive_raw_observations():
    def set_weights(callback):
        if callback.num_timesteps == 1:
            for parameter, source in zip(model.policy.parameters(), reference.parameters(), strict=True):
                parameter.detach().copy_(source)

    env = create_env()
    reference = PretrainedPolicy(env.observation_space, env.action_space, lambda _: 0.0)
    model = create_frozen_model(REINFORCE, "MlpPolicy", env, policy_kwargs=ADAM_KWARGS)
    model.learn(2 * WARM_UP_ROWS, HookCallback(set_weights))
    obs = sample_observations(VECTOR_SPACE)
    assert_allclose(predict_actions(model, obs), predict_actions(reference, obs), atol=1e-5)


def test_weights_set_by_callback_keep_their_function():
    def set_weights(callback):
        if callback.num_timesteps == 75:
            model.policy.action_net.weight.detach().normal_()
            expected.append(predict_actions(model, obs))

    expected = []
    obs = sample_observations(VECTOR_SPACE)
    model = create_frozen_model(REINFORCE, "MlpPolicy", create_env())
    model.learn(2 * WARM_UP_ROWS, HookCallback(set_weights))
    assert_allclose(predict_actions(model, obs), expected[0], atol=1e-4)


@pytest.mark.parametrize("scale_observations", [None, True])
def test_pretrained_policy_class_keeps_its_function(scale_observations):
    env = transform_observations(ScriptedEnv(LONG_EPISODES, WIDE_ACTION_SPACE), lambda obs: obs + 2)
    model = create_frozen_model(REINFORCEBaseline, PretrainedPolicy, env, scale_observations=scale_observations)
    reference = PretrainedPolicy(env.observation_space, env.action_space, lambda _: 0.0)
    obs = torch.tensor(sample_observations(VECTOR_SPACE))

    model.learn(2 * WARM_UP_ROWS)

    actual, expected = (each.get_distribution(obs).distribution.mean.detach() for each in (model.policy, reference))
    assert_allclose(actual, expected, atol=1e-5)


def test_frozen_first_layer_is_not_modified():
    model = REINFORCEBaseline("MlpPolicy", create_env(), n_steps=50, seed=0).learn(WARM_UP_ROWS)
    layer = model.policy.mlp_extractor.policy_net[0].requires_grad_(False)
    obs = sample_observations(VECTOR_SPACE)
    expected = deepcopy(layer.state_dict()), extract_features(model, obs)

    model.set_env(create_env(lambda obs: 4 * obs + 3))
    model.learn(100)

    torch.testing.assert_close(layer.state_dict(), expected[0], rtol=0, atol=0)
    assert_array_equal(extract_features(model, obs), expected[1])


def get_extractor_inputs(algorithm, name, gain, shift, **arguments):
    """The model, its last batch's observations, and what its extractor's layer receives for them."""
    policy, network_arguments = NETWORKS[name]
    env = transform_observations(ScriptedEnv(EPISODES), lambda obs: obs * gain + shift)
    model = algorithm(policy, env, n_steps=9, seed=0, **network_arguments, **arguments).learn(9)
    inputs = []
    model.policy.features_extractor.layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    model.predict(model.rollout_buffer.observations)
    return model, model.rollout_buffer.observations, inputs[0]


@pytest.mark.parametrize("name", CUSTOM_NETWORKS)
def test_custom_code_receives_raw_observations_by_default(algorithm, name):
    model, obs, inputs = get_extractor_inputs(algorithm, name, GAINS, SHIFTS)
    assert_array_equal(inputs, obs.astype(np.float32))
    assert not list(model.policy.buffers())
    assert not model.policy.features_extractor._forward_pre_hooks


@pytest.mark.parametrize("name", CUSTOM_NETWORKS)
def test_custom_code_receives_scaled_observations_on_request(algorithm, name):
    _, _, inputs = get_extractor_inputs(algorithm, name, GAINS, SHIFTS, scale_observations=True)
    _, _, expected = get_extractor_inputs(algorithm, name, 1, 0, scale_observations=True)
    assert_allclose(inputs, expected, atol=1e-4)


def test_scaling_of_custom_extractor_is_fixed_after_warm_up():
    policy, arguments = NETWORKS["custom extractor"]
    model = create_frozen_model(REINFORCE, policy, create_env(), scale_observations=True, **arguments)
    obs = sample_observations(VECTOR_SPACE)
    expected = predict_actions(model.learn(WARM_UP_ROWS), obs)
    model.set_env(create_env(lambda obs: 4 * obs + 3))
    assert_array_equal(predict_actions(model.learn(100), obs), expected)


def test_custom_extractor_may_use_integers_as_indices():
    class EmbeddingExtractor(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 2)
            self.table = nn.Embedding(30, 2)

        def forward(self, obs):
            values.update(obs.ravel().tolist())
            return self.table(obs[:, 0].long())

    values = set()
    env = ScriptedEnv(observation_space=spaces.Box(20, 22, (1,), np.int64))
    policy_kwargs = {"features_extractor_class": EmbeddingExtractor}
    model = REINFORCE("MlpPolicy", env, n_episodes=4, policy_kwargs=policy_kwargs, scale_observations=True, seed=0)
    assert isinstance(model.learn(36).policy.features_extractor, EmbeddingExtractor)
    assert values == {20, 21, 22}


def test_scaling_follows_earlier_batches_and_is_fixed_within_a_batch(episodic_algorithm):
    def check_features(_):
        if batches:
            rows = np.sort(np.concatenate(batches).astype(np.float64), axis=0)[1:-1]
            expected = (obs - rows.mean(0)) / rows.std(0)
            assert_allclose(extract_features(model, obs), expected, atol=1e-3)

    batches = []
    obs = sample_observations(BADLY_SCALED_SPACE, 2)
    # With this seed, no early value is limited to WINSOR_LIMIT, which the formula above omits.
    model = episodic_algorithm("MlpPolicy", ScriptedEnv(observation_space=BADLY_SCALED_SPACE), n_episodes=4, seed=1)
    model.learn(48, HookCallback(check_features, lambda _: batches.append(model.rollout_buffer.observations)))
    assert len(batches) == 4


@pytest.mark.parametrize(
    ("policy", "space", "policy_kwargs"),
    [
        ("CnnPolicy", IMAGE_SPACE, CNN_KWARGS),
        ("MlpPolicy", spaces.Discrete(4), {}),
        ("MlpPolicy", spaces.MultiBinary(3), {}),
    ],
)
def test_images_and_discrete_observations_are_not_scaled(policy, space, policy_kwargs):
    def train(scale_observations):
        # With SB3's orthogonal initialization, scale_observations=False also leaves the first layers' weights alone.
        arguments = {
            "policy_kwargs": policy_kwargs | {"ortho_init": False},
            "scale_observations": scale_observations,
            "seed": 0,
        }
        model = REINFORCE(policy, ScriptedEnv(observation_space=space), n_episodes=2, **arguments).learn(12)
        assert not hasattr(model.policy.features_extractor, "obs_affine")
        return get_weights(model)

    assert_array_equal(train(True), train(False))


def test_only_box_entries_of_dict_are_scaled():
    space = spaces.Dict(a=spaces.Discrete(2), b=BADLY_SCALED_SPACE, c=spaces.Box(50, 60, (1, 1)))
    env = ScriptedEnv(LONG_EPISODES, UNBOUNDED_ACTION_SPACE, space)
    model = create_frozen_model(REINFORCEBaseline, "MultiInputPolicy", env).learn(WARM_UP_ROWS)
    obs = model.rollout_buffer.observations
    expected = predict_actions(model, obs)

    features = extract_features(model.learn(100), obs)

    assert set(features[:, :2].ravel()) == {0, 1}
    assert_allclose(features[:, 2:].mean(0), 0, atol=0.4)
    assert_allclose(features[:, 2:].std(0), 1, atol=0.25)
    assert_allclose(predict_actions(model, obs), expected, atol=1e-6)


def test_textbook_scales_nothing(algorithm):
    env = ScriptedEnv(action_space=WIDE_ACTION_SPACE, observation_space=BADLY_SCALED_SPACE)
    model = algorithm.textbook("MlpPolicy", env, 0.0).learn(1)
    obs = sample_observations(BADLY_SCALED_SPACE)
    assert_array_equal(extract_features(model, obs), obs)
    assert not model.policy.action_net.bias.any()


@pytest.fixture
def scaled_model(algorithm):
    env = ScriptedEnv(action_space=WIDE_ACTION_SPACE, observation_space=BADLY_SCALED_SPACE)
    return algorithm("MlpPolicy", env, 0.01, n_steps=9, seed=0).learn(36)


def test_model_file_and_policy_file_hold_the_scaling(scaled_model):
    obs = sample_observations(BADLY_SCALED_SPACE)
    expected = predict_actions(scaled_model, obs)
    assert expected[:, 0].std() > 0.1
    scaled_model.save("model")
    scaled_model.policy.save("policy.pt")
    for agent in (scaled_model.policy, type(scaled_model).load("model"), ActorCriticPolicy.load("policy.pt")):
        assert_array_equal(predict_actions(agent, obs), expected)


@pytest.mark.parametrize("name", ["lstm", *CUSTOM_NETWORKS])
def test_other_networks_keep_scaling_in_model_file(name):
    policy, arguments = NETWORKS[name]
    env = ScriptedEnv(action_space=WIDE_ACTION_SPACE, observation_space=BADLY_SCALED_SPACE)
    model = A2C(policy, env, n_steps=5, scale_observations=True, **arguments).learn(15)
    model.save("model")
    obs = sample_observations(BADLY_SCALED_SPACE)
    assert_array_equal(predict_actions(A2C.load("model"), obs), predict_actions(model, obs))


def test_cnn_policy_file_has_no_empty_tensor():
    model = A2C("CnnPolicy", ScriptedEnv(observation_space=IMAGE_SPACE), policy_kwargs=CNN_KWARGS)
    model.policy.save("policy.pt")
    assert all(value.numel() for value in ActorCriticCnnPolicy.load("policy.pt").state_dict().values())


def test_policy_holds_no_float64_tensor(scaled_model):
    """MPS devices reject that dtype."""
    assert {value.dtype for value in scaled_model.policy.state_dict().values()} == {torch.float32}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("space", [BADLY_SCALED_SPACE, spaces.Dict(a=spaces.Discrete(2), b=BADLY_SCALED_SPACE)])
def test_torchscript_applies_scaling(space):
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    model = REINFORCE(policy, ScriptedEnv(observation_space=space), n_episodes=4, seed=0).learn(1)
    obs = model.rollout_buffer.observations
    inputs = preprocess_obs(model.policy.obs_to_tensor(obs)[0], space)
    assert_allclose(torch.jit.script(model.policy.features_extractor)(inputs), extract_features(model, obs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_traced_policy_takes_raw_observations(scaled_model):

    obs = sample_observations(BADLY_SCALED_SPACE)
    options = {"input_names": ["input"], "dynamic_axes": {"input": [0]}, "dynamo": False}
    torch.onnx.export(DeterministicPolicy(scaled_model.policy), torch.zeros(1, 3), "policy.onnx", **options)
    actions = pytest.importorskip("onnxruntime").InferenceSession("policy.onnx").run(None, {"input": obs})[0]
    clipped = actions.clip(WIDE_ACTION_SPACE.low, WIDE_ACTION_SPACE.high)
    assert_allclose(clipped, predict_actions(scaled_model, obs), rtol=1e-4)


def test_vec_normalize_replaces_scaling_and_its_absence_warns(algorithm):
    def create_vec_env():
        return make_vec_env(lambda: ScriptedEnv(observation_space=BADLY_SCALED_SPACE))

    model = algorithm("MlpPolicy", VecNormalize(create_vec_env()), n_steps=6).learn(12)
    obs = sample_observations(VECTOR_SPACE)
    assert_array_equal(extract_features(model, obs), obs)
    model.save("model")
    model.get_env().save("vecnormalize.pkl")
    with pytest.warns(UserWarning, match="VecNormalize.load"):
        algorithm.load("model", create_vec_env())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        algorithm.load("model", VecNormalize.load("vecnormalize.pkl", create_vec_env())).learn(1)
        algorithm.load("model").save("copy")
    with pytest.warns(UserWarning, match="VecNormalize"):
        algorithm.load("copy").set_env(create_vec_env())
