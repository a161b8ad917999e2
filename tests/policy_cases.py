"""Policies and their ``policy_kwargs``, for tests that are parametrized over policy types."""

import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from tests.envs import IMAGE_SPACE, OBSERVATION_SPACES

EPISODES = [([1, 2, 3], "terminated"), ([-1, 4], "truncated"), ([2, 0, 1, 5], "both")]
DICT_SPACE = spaces.Dict(image=IMAGE_SPACE, vector=OBSERVATION_SPACES["Box"], choice=spaces.Discrete(3))
CNN_KWARGS = {"features_extractor_kwargs": {"features_dim": 8}}
LSTM_KWARGS = {"lstm_hidden_size": 8}
#: Each algorithm and each backend, for a test of code in which the two do not interact.
parametrize_algorithm_and_backend = pytest.mark.parametrize(
    ("algorithm", "backend"), [(REINFORCE, "torch"), (REINFORCEBaseline, "auto"), (A2C, "auto")]
)


class LinearExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 5)
        self.layer = nn.Linear(spaces.flatdim(space), 5)

    def forward(self, obs):
        return self.layer(obs.flatten(1)).tanh()


class LayerNormExtractor(LinearExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.layer = nn.Sequential(self.layer, nn.LayerNorm(5), nn.Dropout(0.2))


class DeterministicPolicy(nn.Module):
    """The wrapper that SB3's documentation exports to ONNX."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation):
        return self.policy(observation, deterministic=True)


#: The policy, the observation space (None for a Box) and ``policy_kwargs``.
POLICY_CASES = {
    "cnn": ("CnnPolicy", IMAGE_SPACE, CNN_KWARGS),
    "separate cnns": ("CnnPolicy", IMAGE_SPACE, CNN_KWARGS | {"share_features_extractor": False}),
    "dict": ("MultiInputPolicy", DICT_SPACE, {}),
    "extractor": ("MlpPolicy", None, {"features_extractor_class": LayerNormExtractor}),
    "optimizer": ("MlpPolicy", None, {"optimizer_class": torch.optim.Adagrad}),
    "lstm": ("MlpLstmPolicy", None, LSTM_KWARGS),
    "cnn lstm": ("CnnLstmPolicy", IMAGE_SPACE, CNN_KWARGS | LSTM_KWARGS),
    "dict lstm": ("MultiInputLstmPolicy", DICT_SPACE, LSTM_KWARGS),
}
