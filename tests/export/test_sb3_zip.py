import io
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_pg import A2C, REINFORCE, SOAP, LinearDecay, MarkedReLU, REINFORCEBaseline
from tests.export import plain_process
from tests.export.cases import (
    CASES,
    OFFSET_SPACE,
    SAVED_MODELS,
    create_model,
    load_saved_model,
    sample_predict_kwargs,
)
from tests.export.plain_process import compute_outputs
from tests.helpers import HookCallback, get_training_state, run_python
from tests.policy_cases import LinearExtractor


class CustomPolicy(ActorCriticPolicy):
    """This module imports sb3_pg, so a reference to the class would not load without it."""

    def __init__(self, *args, width, **kwargs):
        super().__init__(*args, **kwargs | {"net_arch": [width]})


class DependentExtractor(LinearExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.activation = MarkedReLU


def create_other_models():
    kwargs = {"backend": "torch", "seed": 0}
    soap = REINFORCEBaseline(
        "MlpPolicy", "Pendulum-v1", LinearDecay(1e-3), n_episodes=1, policy_kwargs={"optimizer_class": SOAP}, **kwargs
    )
    file = io.BytesIO()
    A2C(create_model(*CASES["box"]).policy, create_model(*CASES["box"]).env, **kwargs).save(file)
    normalized_env = VecNormalize(make_vec_env("CartPole-v1"))
    return {
        "soap and schedule": soap.learn(1),
        "pickled whole": A2C.load(file),
        "from ppo": REINFORCE(PPO("MlpPolicy", "CartPole-v1").policy, "CartPole-v1", **kwargs),
        "custom class": create_model(CustomPolicy, OFFSET_SPACE, "Box", {"width": 5}, {"scale_observations": True}),
        "normalized": A2C("MlpPolicy", normalized_env, n_steps=10, **kwargs).learn(10),
    }


def test_zip_loads_predicts_and_trains_without_sb3_pg(tmp_path):
    models = {name: create_model(*case) for name, case in CASES.items() if name != "masks and lstm"}
    models |= create_other_models()
    models["format 1"] = load_saved_model(next(path for path in SAVED_MODELS if "SOAP" in path.name))
    jobs = {}
    expected = {}
    for name, model in models.items():
        model.export_sb3(name)
        kwargs = sample_predict_kwargs(model)
        jobs[name] = "MaskablePPO" if "masks" in name else "RecurrentPPO" if "lstm" in name else "PPO", kwargs
        if name == "normalized":
            kwargs = kwargs | {"observation": model.env.normalize_obs(kwargs["observation"])}
        expected[name] = compute_outputs(model, kwargs)
    Path("jobs.pkl").write_bytes(pickle.dumps(jobs))
    run_python(Path(plain_process.__file__).read_text(), tmp_path)
    results = pickle.loads(Path("results.pkl").read_bytes())
    for name, expected_outputs in expected.items():
        outputs, weight_change = results[name]
        assert 0 < weight_change < 0.01, name
        for actual, expected_output in zip(outputs, expected_outputs, strict=True):
            assert_allclose(actual, expected_output, rtol=1e-4, atol=2e-4, err_msg=name)


@pytest.mark.filterwarnings("ignore:This model was trained under VecNormalize")
@pytest.mark.parametrize("path", SAVED_MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_older_formats_export_unless_scaling_clips(path):
    model = load_saved_model(path)
    if path.parent.name == "format_2" and "VecNormalize" not in path.name:
        with pytest.raises(ValueError, match=r"scaling clips scaled values at ±\d+.*ONNX"):
            model.export_sb3("model")
        assert os.listdir() == []
    else:
        model.export_sb3("model")
        kwargs = sample_predict_kwargs(model)
        assert_array_equal(PPO.load("model").predict(**kwargs)[0], model.predict(**kwargs)[0])


def replace_activation(policy):
    policy.mlp_extractor.policy_net[1] = nn.GELU()


def add_hook(policy):
    policy.action_net.register_forward_hook(lambda module, inputs, outputs: -outputs)


def override_distribution_mode(policy):
    policy.action_dist.mode = lambda: torch.zeros(32, 2)


@pytest.mark.parametrize(
    ("case", "modify_policy", "reason"),
    [
        (CASES["masks and lstm"], None, "both action masks and an LSTM"),
        (CASES["discrete"], replace_activation, "policy.mlp_extractor.policy_net.1 was changed"),
        (CASES["discrete"], add_hook, "policy.action_net was changed"),
        (CASES["extractor"], override_distribution_mode, "gives other outputs"),
        ((*CASES["extractor"][:4], {"scale_observations": True}), None, "clips|custom code"),
        (("MlpPolicy", spaces.Box(1e6, 1e6 + 1, (3,)), "Box", {}, {}), None, "float32 weights cannot absorb"),
        (("MlpPolicy", OFFSET_SPACE, "Box", {"features_extractor_class": DependentExtractor}, {}), None, "uses sb3_pg"),
    ],
)
def test_error_gives_reason_and_keeps_existing_file(case, modify_policy, reason):
    model = create_model(*case)
    if modify_policy:
        modify_policy(model.policy)
    Path("model.zip").write_text("previous")
    with pytest.raises(ValueError, match=f"no plain SB3 equivalent: .*({reason}).*ONNX"):
        model.export_sb3("model")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("model.zip", "previous")]


@pytest.mark.parametrize(("method", "filename"), [("export_sb3", "model.zip"), ("export_onnx", "model.onnx")])
def test_failed_write_keeps_existing_file(method, filename, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("disk full")

    model = A2C("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")), backend="torch")
    Path(filename).write_text("previous")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="disk full"):
        getattr(model, method)("model")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(filename, "previous")]


def test_exports_during_training_change_nothing(backend):
    def export_model(callback):
        callback.model.export_sb3(io.BytesIO())
        callback.model.export_onnx(io.BytesIO())

    results = []
    for hook in (None, export_model):
        model = A2C("MlpPolicy", "Pendulum-v1", n_steps=5, backend=backend, seed=0)
        model.learn(10, HookCallback(on_rollout_end=hook))
        random_values = torch.rand(1).item(), np.random.rand(), model.action_space.sample().item()
        results.append((get_training_state(model), random_values))
    assert results[0] == results[1]
