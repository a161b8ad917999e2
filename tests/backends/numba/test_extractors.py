"""Kernels around a features extractor, and the LSTM fast paths, match the torch backend."""

from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from tests.envs import sample_space
from tests.helpers import HookCallback, get_weights

IMAGE_SPACE = spaces.Box(0, 255, (2, 45, 52), np.uint8)
VECTOR_SPACE = spaces.Box(3, 50, (3,))
DICT_SPACE = spaces.Dict(
    a=spaces.Discrete(3), b=VECTOR_SPACE, c=spaces.MultiBinary(2), d=spaces.Box(-9, 0, (2, 2), np.float64)
)
CNN_KWARGS = {"features_extractor_kwargs": {"features_dim": 5}}
LSTM_KWARGS = {"lstm_hidden_size": 4}


class RandomObservationEnv(gym.Env):
    """Random observations, and rewards that depend on the action."""

    action_space = spaces.Box(0, 4, (2,))

    def __init__(self, observation_space):
        self.observation_space = observation_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return sample_space(self.observation_space, self.np_random), {}

    def step(self, action):
        self.t += 1
        return sample_space(self.observation_space, self.np_random), 30 * float(action[0] - 1), False, self.t == 9, {}


def create_extractor_kwargs(*layer_factories):
    """``policy_kwargs`` for an extractor of one linear layer, followed by one layer from each factory."""

    class CustomExtractor(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.layers = nn.Sequential(nn.Linear(3, 4), *(create_layer() for create_layer in layer_factories))
            self.unused = nn.Linear(1, 1)

        def forward(self, obs):
            return self.layers(obs)

    return {"features_extractor_class": CustomExtractor}


def freeze_convolution(extractor):
    extractor.cnn[2].requires_grad_(False)


def replace_convolution(extractor):
    extractor.cnn[2] = nn.Conv2d(32, 64, (7, 3), (1, 2), bias=False)


def pad_convolution(extractor):
    extractor.cnn[4].padding = (1, 1)
    extractor.cnn[4].stride = (2, 2)


def script_layers(extractor):
    extractor.layers = torch.jit.script(extractor.layers)


def register_hook(extractor):
    extractor.register_forward_hook(lambda module, inputs, features: 2 * features)


def freeze_extractor(extractor):
    extractor.requires_grad_(False)


#: The policy, the observation space, ``policy_kwargs``, a mutation of the extractor, and the expected backend.
CASES = {
    "cnn": ("CnnPolicy", IMAGE_SPACE, CNN_KWARGS, None, "compiled"),
    "cnn and mlp": ("CnnPolicy", IMAGE_SPACE, CNN_KWARGS | {"net_arch": [6]}, None, "compiled"),
    "frozen convolution": ("CnnPolicy", IMAGE_SPACE, CNN_KWARGS, freeze_convolution, "compiled"),
    "replaced convolution": ("CnnPolicy", IMAGE_SPACE, CNN_KWARGS, replace_convolution, "compiled"),
    "padding": ("CnnPolicy", IMAGE_SPACE, CNN_KWARGS, pad_convolution, "mixed"),
    "hooked cnn": ("CnnPolicy", IMAGE_SPACE, CNN_KWARGS, register_hook, "mixed"),
    "two cnns": ("CnnPolicy", IMAGE_SPACE, CNN_KWARGS | {"share_features_extractor": False}, None, "torch"),
    "dict": ("MultiInputPolicy", DICT_SPACE, {}, None, "compiled"),
    "dict with images": ("MultiInputPolicy", spaces.Dict(a=IMAGE_SPACE, b=VECTOR_SPACE), {}, None, "mixed"),
    "custom": ("MlpPolicy", VECTOR_SPACE, create_extractor_kwargs(nn.Tanh), None, "mixed"),
    "hooked": ("MlpPolicy", VECTOR_SPACE, create_extractor_kwargs(), register_hook, "mixed"),
    "scripted": ("MlpPolicy", VECTOR_SPACE, create_extractor_kwargs(nn.Dropout), script_layers, "mixed"),
    "frozen": ("MlpPolicy", VECTOR_SPACE, create_extractor_kwargs(), freeze_extractor, "mixed"),
    "batch norm and dropout": (
        "MlpPolicy",
        VECTOR_SPACE,
        create_extractor_kwargs(lambda: nn.BatchNorm1d(4), nn.Dropout),
        None,
        "mixed",
    ),
    "lstm": ("MlpLstmPolicy", VECTOR_SPACE, LSTM_KWARGS, None, "torch"),
    "lstm without bias": ("MlpLstmPolicy", VECTOR_SPACE, LSTM_KWARGS | {"lstm_kwargs": {"bias": False}}, None, "torch"),
    "two lstm layers": ("MlpLstmPolicy", VECTOR_SPACE, LSTM_KWARGS | {"n_lstm_layers": 2}, None, "torch"),
}
#: One case for each type of extractor. REINFORCE differs from REINFORCEBaseline only in having no critic.
ACTOR_ONLY_CASES = ["cnn and mlp", "frozen convolution", "two cnns", "dict", "custom", "frozen", "lstm"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("algorithm", "name"), [*product([REINFORCEBaseline, A2C], CASES), *product([REINFORCE], ACTOR_ONLY_CASES)]
)
def test_training_matches_torch(algorithm, name):
    policy, space, policy_kwargs, mutate_extractor, expected_backend = CASES[name]

    def compute_update(backend):
        kwargs = {"vf_batch_size": 8} if algorithm is REINFORCEBaseline else {}
        model = algorithm(
            policy,
            make_vec_env(lambda: RandomObservationEnv(space), 2),
            0.05,
            n_steps=2,
            max_grad_norm=0.5,
            target_kl=1e-4 if name == "custom" else None,
            policy_kwargs=policy_kwargs | {"optimizer_class": torch.optim.SGD, "ortho_init": False},
            seed=0,
            backend=backend,
            **kwargs,
        )
        if mutate_extractor:
            mutate_extractor(model.policy.features_extractor)
        before = get_weights(model)
        return get_weights(model.learn(24)) - before, model.get_backend_name()

    update, backend_name = compute_update("auto")
    expected_update, _ = compute_update("torch")
    assert backend_name == expected_backend
    assert abs(update).max() > 1e-3
    assert_allclose(update, expected_update, atol=1e-5)


def test_extractor_is_in_training_mode_only_during_update():
    modes = set()

    class ModeRecorder(nn.Module):
        def forward(self, x):
            modes.add((self.training, torch.is_grad_enabled()))
            return x

    def discard_first_steps(callback):
        if callback.model.num_timesteps == 2:
            modes.clear()

    model = A2C("MlpPolicy", RandomObservationEnv(VECTOR_SPACE), policy_kwargs=create_extractor_kwargs(ModeRecorder))
    model.learn(3, HookCallback(on_rollout_end=discard_first_steps))
    assert modes == {(False, False), (True, True)}


def test_failed_a2c_update_restores_batch_norm_statistics():
    def overflow_advantages(callback):
        callback.model.rollout_buffer.advantages[:] = 1e38

    policy_kwargs = create_extractor_kwargs(lambda: nn.BatchNorm1d(4))
    model = A2C.textbook("MlpPolicy", RandomObservationEnv(VECTOR_SPACE), n_steps=4, policy_kwargs=policy_kwargs)
    batch_norm = model.learn(4).policy.features_extractor.layers[1]
    before = batch_norm.running_mean.clone()
    with pytest.raises(ValueError, match="gradient is not finite"):
        model.learn(4, HookCallback(on_rollout_end=overflow_advantages))
    assert_array_equal(batch_norm.running_mean, before)
