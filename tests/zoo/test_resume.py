"""``--trained-agent``."""

from pathlib import Path

import pytest
import torch

from sb3_pg import A2C, LinearDecay
from tests.zoo.helpers import (
    get_config_path,
    load_model,
    parametrize_algo,
    read_evaluation_timesteps,
    read_saved_config,
    run_command,
)

A2C_FLAGS = "--algo a2c_td --env Short-v0"
A2C_MODEL_PATH = "logs/a2c_td/Short-v0_1/Short-v0.zip"


@parametrize_algo
def test_resume_continues_the_step_count_and_the_history(algo, capsys):
    flags = f"--algo {algo} --env Short-v0"
    schedule = "--save-freq 10 --eval-freq 10 --eval-episodes 1"
    run_command(f"train {flags} -n 20 {schedule} -P -params n_steps:10")
    run_command(f"train {flags} -n 20 {schedule} -i logs/{algo}/Short-v0_1/Short-v0.zip")
    assert "30 of 40 steps" in capsys.readouterr().out
    model = load_model(algo, "Short-v0", 2)
    assert model.num_timesteps == model.history.lengths.sum() == 40
    assert model._n_updates == 4
    directory = Path(f"logs/{algo}/Short-v0_2")
    assert read_evaluation_timesteps(directory) == [30, 40]
    assert {path.stem for path in directory.glob("rl_model*")} == {"rl_model_30_steps", "rl_model_40_steps"}
    for model_flag in ("", "--load-best", "--load-last-checkpoint"):
        run_command(f"enjoy {flags} --no-render -n 2 {model_flag}")
    assert capsys.readouterr().out.count("Mean reward") == 3


def test_resume_inherits_the_runs_config():
    overrides = "n_envs:2 gamma:0.5 frame_stack:2 'policy_kwargs:dict(net_arch=[4])'"
    run_command(f"train {A2C_FLAGS} -n 4 --vec-env gymnasium --env-kwargs reward:3 -params {overrides}")
    run_command(f"train {A2C_FLAGS} -i {A2C_MODEL_PATH} -params ent_coef:0.25")
    expected = read_saved_config("a2c_td", "Short-v0") | {"ent_coef": 0.25}
    assert read_saved_config("a2c_td", "Short-v0", 2).items() >= expected.items()
    assert "vec_env: gymnasium" in get_config_path("a2c_td", "Short-v0", 2).with_name("args.yml").read_text()
    model = load_model("a2c_td", "Short-v0", 2)
    assert model.history.returns.tolist() == [6] * 4
    assert model.gamma == 0.5
    assert model.ent_coef == 0.25


def test_resume_under_another_config_records_the_models_settings(capsys):
    run_command(f"train {A2C_FLAGS} -n 2 -params gamma:0.5 ent_coef:0.25 'policy_kwargs:dict(net_arch=[4])'")
    Path("custom.yml").write_text(
        "default: {policy: MlpPolicy, n_timesteps: 4, ent_coef: 0.125, policy_kwargs: {net_arch: [9]}}"
    )
    run_command(f"train {A2C_FLAGS} -conf custom.yml -i {A2C_MODEL_PATH}")
    assert "policy_kwargs is taken from" in capsys.readouterr().out
    saved = read_saved_config("a2c_td", "Short-v0", 2)
    del saved["vf_learning_rate"]  # A2C derives it from the batch size when it is constructed.
    assert saved == {
        "policy": "MlpPolicy",
        "policy_kwargs": {"net_arch": [4]},
        "n_timesteps": 4,
        "gamma": 0.5,
        "ent_coef": 0.125,
    }


def test_resume_of_a_model_from_python_records_a_config_that_rebuilds_it():
    policy_kwargs = {"net_arch": [4], "activation_fn": torch.nn.ELU}
    original = A2C("MlpPolicy", "Short-v0", LinearDecay(0.01), n_steps=2, policy_kwargs=policy_kwargs)
    original.save("model")
    run_command(f"train {A2C_FLAGS} -n 2 -i model.zip")
    saved = read_saved_config("a2c_td", "Short-v0")
    assert saved["n_steps"] == 2
    assert not {"gamma", "ent_coef", "max_grad_norm"} & saved.keys()  # Defaults stay defaults, and adaptive.
    assert saved["learning_rate"] == "lin_0.01"
    run_command(f"train {A2C_FLAGS} -conf {get_config_path('a2c_td', 'Short-v0')}")
    assert repr(load_model("a2c_td", "Short-v0", 2).policy) == repr(original.policy)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--algo reinforce --env Short-v0", "Cannot resume .*A2C"), (f"{A2C_FLAGS} --optimize", "from scratch")],
)
def test_invalid_resume_is_a_usage_error(flags, message):
    A2C("MlpPolicy", "Short-v0").save("model")
    with pytest.raises(SystemExit, match=message):
        run_command(f"train {flags} -n 2 -i model.zip")


def test_missing_model_file_is_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        run_command("train -i missing.zip")
    assert "missing.zip is not an existing .zip file" in capsys.readouterr().err
