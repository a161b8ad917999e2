import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from stable_baselines3 import PPO

from sb3_pg import A2C
from tests.helpers import sample_observations
from tests.zoo.helpers import run_command

RUN_DIRECTORY = Path("logs/a2c_td/Pendulum-v1_1")
FLAGS = "--algo a2c_td --env Pendulum-v1"


def train_run(hyperparams="normalize:True"):
    run_command(
        f"train {FLAGS} -n 20 --eval-freq -1 --save-freq 10 --verbose 0 -params n_envs:1 n_steps:5 {hyperparams}"
    )


def test_export_uses_statistics_of_selected_model(capsys):
    train_run()
    for flags, model_name, statistics_name, output_stem in [
        ("", "Pendulum-v1", "Pendulum-v1/vecnormalize.pkl", RUN_DIRECTORY / "export/Pendulum-v1"),
        ("--load-checkpoint 10 -o out", "rl_model_10_steps", "rl_model_vecnormalize_10_steps.pkl", "out/Pendulum-v1"),
    ]:
        run_command(f"export {FLAGS} {flags}")
        assert f"Wrote {output_stem}.zip, for PPO.load" in capsys.readouterr().out
        model = A2C.load(RUN_DIRECTORY / model_name)
        obs = sample_observations(model.observation_space)
        normalized_obs = pickle.loads((RUN_DIRECTORY / statistics_name).read_bytes()).normalize_obs(obs)
        expected = model.predict(normalized_obs, deterministic=True)[0]
        assert not np.allclose(model.predict(obs, deterministic=True)[0], expected, atol=1e-4)

        (actions,) = onnxruntime.InferenceSession(f"{output_stem}.onnx").run(None, {"observation": obs})
        assert_allclose(actions, expected, atol=1e-5)
        vec_normalize = pickle.loads(Path(f"{output_stem}_vecnormalize.pkl").read_bytes())
        actions, _ = PPO.load(f"{output_stem}.zip").predict(vec_normalize.normalize_obs(obs), deterministic=True)
        assert_allclose(actions, expected, atol=1e-5)


def test_errors_name_their_cause():
    with pytest.raises(SystemExit, match="no such model"):
        run_command(f"export {FLAGS}")
    train_run()
    with pytest.raises(SystemExit, match="would replace"):
        run_command(f"export {FLAGS} -o {RUN_DIRECTORY}")

    model = A2C.load(RUN_DIRECTORY / "Pendulum-v1.zip")
    model.policy.action_net.register_forward_hook(lambda module, inputs, outputs: -outputs)
    model.policy.value_net = type(model.policy.value_net)(model.policy.value_net.in_features, 1)
    model.save(RUN_DIRECTORY / "Pendulum-v1.zip")
    with pytest.raises(SystemExit, match=r"Pendulum-v1.zip was not written.*action_net was changed"):
        run_command(f"export {FLAGS} -o out")
    assert [path.name for path in Path("out").iterdir()] == ["Pendulum-v1.onnx"]

    (RUN_DIRECTORY / "Pendulum-v1/vecnormalize.pkl").write_bytes(b"")
    with pytest.raises(SystemExit, match=r"vecnormalize\.pkl is truncated or damaged"):
        run_command(f"export {FLAGS}")
