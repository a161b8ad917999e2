"""Every saved model is loaded with the VecNormalize statistics that were saved with it."""

import shutil
import sys
from pathlib import Path

import pytest
from stable_baselines3.common.vec_env import VecNormalize

from tests.zoo.helpers import run_command, zoo

# isort: split
import rl_zoo3.enjoy
import rl_zoo3.train

RUN_DIRECTORY = Path("logs/a2c_td/Short-v0_1")
FLAGS = "--algo a2c_td --env Short-v0"


@pytest.fixture
def loaded_step_counts(monkeypatch):
    """Trains through ``register()`` alone. Lists how many steps each VecNormalize that is loaded later has seen."""
    Path("custom.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 50, n_steps: 1, normalize: true}")
    arguments = f"train {FLAGS} -conf custom.yml --save-freq 20 --eval-freq 10 --eval-episodes 1"
    monkeypatch.setattr(sys, "argv", arguments.split())
    zoo.register()
    rl_zoo3.train.train()
    step_counts = []
    load = VecNormalize.load

    def load_and_record(path, env):
        vec_normalize = load(path, env)
        step_counts.append(round(vec_normalize.obs_rms.count) - 1)  # The first reset counts too.
        return vec_normalize

    monkeypatch.setattr(VecNormalize, "load", staticmethod(load_and_record))
    return step_counts


def test_enjoy_video_and_variance_load_the_models_statistics(loaded_step_counts, monkeypatch):
    for model_flag in ("", "--load-best", "--load-checkpoint 20", "--load-last-checkpoint"):
        run_command(f"enjoy {FLAGS} --no-render -n 2 {model_flag}")
    run_command(f"record_video {FLAGS} --no-render -n 2 --load-checkpoint 20")
    assert list(RUN_DIRECTORY.glob("videos/*.mp4"))
    monkeypatch.setattr(sys, "argv", f"enjoy {FLAGS} -f logs --no-render -n 2 --load-best".split())
    rl_zoo3.enjoy.enjoy()
    run_command(f"variance {RUN_DIRECTORY}/best_model.zip --env Short-v0 --n-episodes 4")
    assert loaded_step_counts == [50, 10, 20, 40, 20, 10, 10]


@pytest.mark.parametrize("env_id", ["Short-v0", "Renamed-v0"])
def test_resume_keeps_statistics_under_a_config_that_does_not_normalize(loaded_step_counts, env_id):
    Path("plain.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 5}")
    flags = f"--algo a2c_td --env {env_id} -f resumed"
    for model_name, step_count in [("Short-v0", 50), ("best_model", 10), ("rl_model_20_steps", 20)]:
        loaded_step_counts.clear()
        run_command(
            f"train {flags} -conf plain.yml -i {RUN_DIRECTORY}/{model_name}.zip --eval-freq 5 --eval-episodes 1"
        )
        run_command(f"enjoy {flags} --no-render -n 2")
        # For evaluation, for training, and for enjoy after one more reset.
        assert loaded_step_counts == [step_count, step_count, step_count + 6]


def test_missing_statistics_are_named_and_each_fix_works(loaded_step_counts):
    statistics_path = RUN_DIRECTORY / "rl_model_vecnormalize_20_steps.pkl"
    statistics_path.unlink()
    enjoy_checkpoint = f"enjoy {FLAGS} --no-render -n 2 --load-checkpoint 20"
    for command in (enjoy_checkpoint, f"train {FLAGS} -i {RUN_DIRECTORY}/rl_model_20_steps.zip"):
        with pytest.raises(SystemExit, match=f"{statistics_path.name}, are missing.*copy .*vecnormalize.pkl"):
            run_command(command)
    shutil.copy(RUN_DIRECTORY / "Short-v0/vecnormalize.pkl", statistics_path)
    run_command(enjoy_checkpoint)
    (RUN_DIRECTORY / "best_model_vecnormalize.pkl").unlink()
    with pytest.warns(UserWarning, match="older run"):
        run_command(f"enjoy {FLAGS} --no-render -n 2 --load-best")
    assert loaded_step_counts == [50, 50]
    with pytest.raises(SystemExit, match="normalize cannot be off"):
        run_command(f"train {FLAGS} -i {RUN_DIRECTORY}/Short-v0.zip -params normalize:False")
    shutil.copy(RUN_DIRECTORY / "Short-v0.zip", "copy.zip")
    with pytest.raises(SystemExit, match="add --hyperparams normalize:False"):
        run_command(f"train {FLAGS} -conf custom.yml -i copy.zip")
    with pytest.warns(UserWarning, match="VecNormalize"):
        run_command(f"train {FLAGS} -conf custom.yml -i copy.zip --hyperparams normalize:False")
