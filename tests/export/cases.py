"""Models for both formats, and inputs to compare them on."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import sb3_pg
from sb3_pg import A2C
from sb3_pg.policies import introspection
from tests.envs import ACTION_SPACES, IMAGE_SPACE, OBSERVATION_SPACES, ScriptedEnv
from tests.helpers import sample_observations
from tests.policy_cases import CNN_KWARGS, DICT_SPACE, LSTM_KWARGS, LayerNormExtractor

ROW_COUNT = 20
OFFSET_SPACE = spaces.Box(np.float32([10, -300, 0]), np.float32([12, 500, 0.01]))
ASYMMETRIC_BOX = spaces.Box(np.float32([0, -1]), np.float32([1, 9]))
MATRIX_BOX = spaces.Box(-50, 50, (2, 2), np.float64)
SEPARATE_EXTRACTORS = {"share_features_extractor": False}
SAVED_MODELS = sorted((Path(__file__).parents[1] / "saved_models").glob("format_[12]/*.zip"))
#: The policy, the observation space, the action space, ``policy_kwargs`` and other arguments.
CASES = {
    "discrete": ("MlpPolicy", OFFSET_SPACE, "Discrete", {}, {}),
    "box": ("MlpPolicy", OBSERVATION_SPACES["Box64"], ASYMMETRIC_BOX, SEPARATE_EXTRACTORS, {}),
    "linear": ("MlpPolicy", OFFSET_SPACE, "MultiBinary", {"net_arch": []}, {}),
    "one-hot": ("MlpPolicy", OBSERVATION_SPACES["Discrete"], "MultiDiscrete", {}, {}),
    "multi-hot": ("MlpPolicy", OBSERVATION_SPACES["MultiDiscrete"], "Discrete", {}, {}),
    "gsde": ("MlpPolicy", OFFSET_SPACE, ASYMMETRIC_BOX, {"squash_output": True, "full_std": False}, {"use_sde": True}),
    "image": ("CnnPolicy", IMAGE_SPACE, "Discrete", CNN_KWARGS, {}),
    "dict": ("MultiInputPolicy", DICT_SPACE, MATRIX_BOX, {"features_extractor_kwargs": {"cnn_output_dim": 8}}, {}),
    "extractor": ("MlpPolicy", OFFSET_SPACE, "Box", {"features_extractor_class": LayerNormExtractor}, {}),
    "masks": ("MaskableMlpPolicy", OFFSET_SPACE, "Discrete", {}, {}),
    "binary masks": ("MaskableMlpPolicy", OBSERVATION_SPACES["MultiBinary"], "MultiBinary", {}, {}),
    "lstm": ("MlpLstmPolicy", OFFSET_SPACE, ASYMMETRIC_BOX, LSTM_KWARGS | {"n_lstm_layers": 2}, {}),
    "actor lstm": ("MlpLstmPolicy", OFFSET_SPACE, "Discrete", LSTM_KWARGS | {"enable_critic_lstm": False}, {}),
    "masks and lstm": ("MaskableMultiInputLstmPolicy", DICT_SPACE, "MultiDiscrete", LSTM_KWARGS, {}),
}


class UnmaskedWrapper(gym.Wrapper):
    def action_masks(self):
        is_binary = isinstance(self.action_space, spaces.MultiBinary)
        return np.ones(spaces.flatdim(self.action_space) * (1 + is_binary), bool)


def create_model(policy, observation_space, action_space, policy_kwargs, kwargs):
    """It has observation statistics, and outputs that depend strongly on the observation."""
    action_space = ACTION_SPACES[action_space] if isinstance(action_space, str) else action_space
    env = ScriptedEnv(action_space=action_space, observation_space=observation_space)
    env = UnmaskedWrapper(env) if "Maskable" in str(policy) else env
    policy_kwargs = {"net_arch": [8]} | policy_kwargs
    model = A2C(policy, env, n_steps=6, policy_kwargs=policy_kwargs, backend="torch", seed=0, **kwargs).learn(6)
    with torch.no_grad():
        model.policy.action_net.weight.normal_(0, 3)
        model.policy.value_net.weight.normal_(0, 3)
    return model


def load_saved_model(path):
    return getattr(sb3_pg, path.stem.split("-")[0]).load(path)


def sample_predict_kwargs(model):
    rng = np.random.default_rng(1)
    kwargs = {"observation": sample_observations(model.observation_space, ROW_COUNT), "deterministic": True}
    if introspection.is_maskable(model.policy):
        sizes = introspection.get_mask_sizes(model.policy)
        kwargs["action_masks"] = np.hstack(
            [np.arange(size) != rng.integers(size, size=(ROW_COUNT, 1)) for size in sizes]
        )
    if introspection.is_recurrent(model.policy):
        layer_count, _, size = model.policy.lstm_hidden_state_shape
        kwargs["state"] = tuple(rng.normal(size=(2, layer_count, ROW_COUNT, size)).astype(np.float32))
        kwargs["episode_start"] = np.arange(ROW_COUNT) % 2 == 0
    return kwargs
