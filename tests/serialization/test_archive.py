"""``save`` and ``load``: the round trip, atomic writes, and invalid files."""

import base64
import io
import json
import os
import re
import zipfile
from pathlib import Path

import pytest
import stable_baselines3 as sb3
import torch
from numpy.testing import assert_array_equal

import sb3_pg
from sb3_pg import A2C, REINFORCE, LinearDecay, REINFORCEBaseline
from sb3_pg.estimators.baselines import NAMES
from tests.helpers import HookCallback, get_weights
from tests.saved_models import HalfwayMean

PICKLED_CLASSES = "SOAP", "Baseline", "Estimator", "LinearDecay", "MarkedReLU", "ScaledExtractor", "UpdateDecay"


def test_load_restores_weights_optimizer_state_and_hyperparameters(algorithm, backend):
    model = algorithm("MlpPolicy", "Pendulum-v1", gamma=0.9, n_steps=25, backend=backend).learn(50)
    file = io.BytesIO()
    model.save(file)
    loaded = algorithm.load(file)

    expected_state = model.policy.optimizer.state_dict()["state"]
    torch.testing.assert_close(loaded.policy.optimizer.state_dict()["state"], expected_state)
    assert len(loaded.policy.optimizer.state) == (7 if algorithm is REINFORCE else 13)
    obs = model.observation_space.sample()
    assert_array_equal(loaded.predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0])
    assert loaded.gamma == 0.9
    assert loaded.num_timesteps == model.num_timesteps
    assert loaded.format_version == 3

    with pytest.raises(ValueError, match="set_env"):
        loaded.learn(1)
    loaded.set_env("Pendulum-v1")
    assert (get_weights(loaded.learn(1)) != get_weights(model)).any()


def test_load_accepts_lr_schedule(algorithm):
    algorithm("MlpPolicy", "CartPole-v1").save("model")
    model = algorithm.load("model", "CartPole-v1", lr_schedule=lambda _: 0.0123).learn(1, log_interval=None)
    assert model.logger.name_to_value["train/learning_rate"] == 0.0123


@pytest.mark.parametrize("error", [OSError("disk full"), KeyboardInterrupt()])
def test_failed_save_preserves_existing_file(algorithm, error, monkeypatch):
    def write_partially(value, file):
        file.write(b"partial")
        raise error

    model = algorithm("MlpPolicy", "CartPole-v1")
    model.save("directory/model")
    before = get_weights(model)
    model.learn(1)
    monkeypatch.setattr(torch, "save", write_partially)
    with pytest.raises(type(error)):
        model.save("directory/model")
    assert_array_equal(get_weights(algorithm.load("directory/model")), before)
    assert os.listdir("directory") == ["model.zip"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_process_exit_during_save_preserves_existing_file():
    model = A2C("MlpPolicy", "CartPole-v1")
    model.save("model")
    child_pid = os.fork()
    if child_pid == 0:
        torch.save = lambda *_: os._exit(9)
        model.save("model")
    assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == 9
    assert_array_equal(get_weights(A2C.load("model")), get_weights(model))


def test_save_preserves_symlinks_and_permissions_and_ignores_directory_of_same_name():
    model = A2C("MlpPolicy", "CartPole-v1")
    Path("target").mkdir()
    model.save("target")
    Path("target.zip").chmod(0o600)
    Path("link.zip").symlink_to("target.zip")
    model.learn(3).save("link.zip")
    assert Path("link.zip").is_symlink()
    assert Path("target.zip").stat().st_mode & 0o777 == 0o600
    assert A2C.load("target").num_timesteps == 3


@pytest.mark.parametrize(
    ("saving_algorithm", "name"),
    [(REINFORCEBaseline, "REINFORCEBaseline"), (sb3.PPO, "SB3's PPO"), (sb3.A2C, "SB3's A2C"), (sb3.DQN, "DQN")],
)
def test_file_of_other_algorithm_raises_with_both_names(saving_algorithm, name):
    saving_algorithm("MlpPolicy", "CartPole-v1").save("model")
    with pytest.raises(ValueError, match=f"{name}, so sb3_pg.A2C cannot"):
        A2C.load("model")


def test_corrupt_file_raises():
    A2C("MlpPolicy", "CartPole-v1").save("model")
    content = Path("model.zip").read_bytes()
    truncated_contents = [content[:5000], content[: len(content) // 2], content[:-10], b""]
    for corrupt_content in (*truncated_contents, b"text", content[:1000] + b"flip" + content[1004:]):
        Path("corrupt.zip").write_bytes(corrupt_content)
        with pytest.raises(ValueError, match=r"corrupt\.zip is truncated, damaged or not a saved model"):
            A2C.load("corrupt.zip")


def test_newer_format_version_raises():
    with zipfile.ZipFile("model.zip", "w") as archive:
        archive.writestr("data", json.dumps({"algorithm": "A2C", "format_version": 4}))
        archive.writestr("policy.pth", "")
    with pytest.raises(ValueError, match=r"format version 4.*Upgrade"):
        A2C.load("model.zip")


def test_torch_checkpoint_raises():
    torch.save({}, "checkpoint.zip")
    with pytest.raises(ValueError, match="not a saved model"):
        A2C.load("checkpoint.zip")


@pytest.mark.parametrize(
    ("algorithm", "kwargs"),
    [
        (REINFORCE, {"learning_rate": LinearDecay(0.1), "n_workers": 0}),
        (A2C, {}),
        *((REINFORCEBaseline, {"baseline": baseline}) for baseline in (*NAMES, HalfwayMean(), sb3_pg.Baseline)),
        (REINFORCEBaseline, {"estimator": "tests.extensions.BatchCountEstimator", "vf_memory": 500}),
    ],
)
def test_saved_file_references_only_public_classes(algorithm, kwargs):
    def save_and_check_modules(_):
        model.save("model")
        with zipfile.ZipFile("model.zip") as archive:
            entries = [entry for entry in json.loads(archive.read("data")).values() if isinstance(entry, dict)]
            pickles = [base64.b64decode(entry.get(":serialized:", "")) for entry in entries]
            pickles += [archive.read(name) for name in archive.namelist() if name.endswith(".pth")]
        assert any(b"sb3_pg" in content for content in pickles)
        modules = {name.decode() for content in pickles for name in re.findall(rb"sb3_pg\.[a-z_.]+", content)}
        assert modules <= {getattr(sb3_pg, name).__module__ for name in PICKLED_CLASSES}

    model = algorithm("MlpPolicy", "CartPole-v1", n_steps=20, **kwargs).learn(1)
    model.learn(1, HookCallback(on_rollout_end=save_and_check_modules), reset_num_timesteps=False)
    save_and_check_modules(None)
