import io
import os
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_pg import A2C
from tests.envs import ScriptedEnv
from tests.export.cases import (
    ASYMMETRIC_BOX,
    CASES,
    OFFSET_SPACE,
    ROW_COUNT,
    SAVED_MODELS,
    create_model,
    load_saved_model,
    sample_predict_kwargs,
)
from tests.helpers import sample_observations


def create_session(model, **kwargs):
    file = io.BytesIO()
    model.export_onnx(file, **kwargs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file.getvalue(), options)


def convert_to_inputs(kwargs):
    obs = kwargs["observation"]
    inputs = dict(obs) if isinstance(obs, dict) else {"observation": obs}
    inputs |= {name: kwargs[name] for name in ("action_masks", "episode_start") if name in kwargs}
    return inputs | dict(zip(("lstm_hidden", "lstm_cell"), kwargs.get("state", ()), strict=False))


@pytest.mark.parametrize("name", CASES)
def test_graph_matches_predict_for_any_batch_size(name):
    model = create_model(*CASES[name])
    session = create_session(model)
    kwargs = sample_predict_kwargs(model)
    actions, state = model.predict(**kwargs)
    if name in ("box", "lstm"):
        is_clipped = (actions == ASYMMETRIC_BOX.low) | (actions == ASYMMETRIC_BOX.high)
        assert 0 < is_clipped.mean() < 1
    for row_count in (1, ROW_COUNT):
        rows = range(row_count)
        inputs = {key: each.take(rows, int("lstm" in key)) for key, each in convert_to_inputs(kwargs).items()}
        outputs = session.run(None, inputs)
        expected_outputs = [actions[rows], *(each[:, rows] for each in state or ())]
        for output, expected in zip(outputs, expected_outputs, strict=True):
            assert_allclose(output, expected, atol=1e-4, strict=True)


@pytest.mark.parametrize("path", [path for path in SAVED_MODELS if path.stem.endswith(("Box", "REINFORCE"))])
def test_older_formats_keep_their_clipping(path):
    model = load_saved_model(path)
    obs = sample_observations(model.observation_space)
    obs[::2, 0] *= 100
    (actions,) = create_session(model).run(None, {"observation": obs})
    assert_allclose(actions, model.predict(obs, deterministic=True)[0], atol=1e-5)


def test_channels_last_takes_images_as_env_returns_them():
    model = create_model(*CASES["dict"])
    obs = sample_observations(CASES["dict"][1])
    (actions,) = create_session(model, channels_last=True).run(None, obs)
    assert_allclose(actions, model.predict(obs, deterministic=True)[0], atol=1e-4)


class PartialExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)

    def forward(self, obs):
        return obs["actions"] - obs["0"]


def test_dict_keys_may_be_unused_or_reserved():
    space = spaces.Dict({"actions": OFFSET_SPACE, "0": OFFSET_SPACE, "unused": OFFSET_SPACE})
    model = create_model("MultiInputPolicy", space, "Discrete", {"features_extractor_class": PartialExtractor}, {})
    obs = sample_observations(space)
    inputs = {"observation_actions": obs["actions"], "observation_0": obs["0"], "unused": obs["unused"]}
    assert_array_equal(create_session(model).run(None, inputs)[0], model.predict(obs, deterministic=True)[0])


@pytest.mark.parametrize("frame_count", [1, 3])
@pytest.mark.parametrize("is_dict", [False, True])
def test_graph_includes_vec_normalize(frame_count, is_dict):
    space = spaces.Dict(normalized=OFFSET_SPACE, raw=OFFSET_SPACE) if is_dict else OFFSET_SPACE

    def create_env():
        return DummyVecEnv([lambda: ScriptedEnv(action_space=spaces.Box(-99, 99), observation_space=space)])

    vec_normalize = VecNormalize(create_env(), clip_obs=1, norm_obs_keys=["normalized"] if is_dict else None)
    env = VecFrameStack(vec_normalize, frame_count)
    model = A2C("MultiInputPolicy" if is_dict else "MlpPolicy", env, n_steps=6, backend="torch", seed=0).learn(6)
    session = create_session(model)
    vec_normalize.training = False
    raw_env = VecFrameStack(create_env(), frame_count)
    env.seed(1)
    raw_env.seed(1)
    obs = env.reset()
    raw_obs = raw_env.reset()
    for _ in range(4):
        (actions,) = session.run(None, convert_to_inputs({"observation": raw_obs}))
        assert_allclose(actions, model.predict(obs, deterministic=True)[0], atol=1e-4)
        obs = env.step(actions)[0]
        raw_obs = raw_env.step(actions)[0]


def test_missing_vec_normalize_causes_warning():
    A2C("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")), backend="torch").save("model")
    with pytest.warns(UserWarning, match="expects normalized observations"):
        A2C.load("model").export_onnx("model")


class NumpyExtractor(FlattenExtractor):
    def forward(self, obs):
        return torch.from_numpy(np.sin(obs.numpy()))


class BranchingExtractor(FlattenExtractor):
    def forward(self, obs):
        return obs if len(obs) > 4 else -obs


@pytest.mark.parametrize("extractor_class", [NumpyExtractor, BranchingExtractor])
def test_untraceable_policy_is_rejected(extractor_class):
    model = create_model("MlpPolicy", OFFSET_SPACE, "Box", {"features_extractor_class": extractor_class}, {})
    with pytest.raises(ValueError, match="actions differ from those of predict"):
        model.export_onnx("model")
    assert os.listdir() == []


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"sb3-pg\[onnx\]"):
        A2C("MlpPolicy", "CartPole-v1", backend="torch").export_onnx("model")
