"""The command line, through the real RL Zoo."""

import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import gymnasium as gym
import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import A2C, REINFORCE, SOAP, REINFORCEBaseline
from sb3_pg.cli import main
from tests.zoo.helpers import (
    VALID_CONFIG,
    load_model,
    parametrize_algo,
    read_evaluation_timesteps,
    run_command,
    run_suggested_command,
    zoo,
)

# isort: split
import optuna
import rl_zoo3.train
from rl_zoo3.exp_manager import ExperimentManager

from sb3_pg.zoo import scripts
from sb3_pg.zoo.callbacks import ZooCheckpointCallback, ZooEvalCallback, ZooTrialEvalCallback
from sb3_pg.zoo.manager import Manager


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Blackjack-v1", "MountainCarContinuous-v0"])
def test_default_entry_fits_any_env(env_id, capsys):
    run_command(f"train --env {env_id} -n 5 --env-kwargs max_episode_steps:5 -params n_episodes:1")
    run_command(f"enjoy --env {env_id} --no-render -n 5")
    assert "Mean reward" in capsys.readouterr().out


@parametrize_algo
def test_evaluation_and_enjoy_apply_action_masks(algo, capsys):
    """The env raises an error for a masked action."""
    flags = f"--algo {algo} --env tests.envs:Masked-v0"
    run_command(f"train {flags} -n 10 --eval-freq 10 --verbose 1 -params n_steps:10")
    run_command(f"train {flags} -n 10 -optimize --n-trials 1 --no-optim-plots -params n_steps:10")
    run_command(f"enjoy {flags} --exp-id 1 --no-render --stochastic -n 50")
    output = capsys.readouterr().out
    assert "10 Episodes" in output
    assert "Eval num_timesteps" in output
    assert "masked action" not in output


@pytest.mark.filterwarnings("ignore:.*non-interactive", "ignore:.*rliable")
def test_plots_and_variance_write_their_files(capsys):
    for _ in range(2):  # plot_from_file needs more than one run.
        run_command("train --env Short-v0 -n 20 --eval-freq 10 --save-freq 8 -params n_steps:10 normalize:True")
    run_command("plot_train -a reinforce_baseline -e tests.zoo.helpers:Short-v0 -f logs -w 2")
    run_command("all_plots -a reinforce_baseline -e tests.zoo.helpers:Short-v0 -f logs -o exported --no-display")
    run_command("plot_from_file -i exported.pkl -o figure.png --format png")
    assert Path("figure.png").exists()
    run_command("variance --env Short-v0 --checkpoints --n-episodes 4")
    directory = Path("logs/reinforce_baseline/Short-v0_2")
    assert (directory / "variance.png").exists()
    assert (directory / "variance.md").read_text().count("| leave_one_out") >= 3
    REINFORCEBaseline("MlpPolicy", "Short-v0").save("plain/model")
    Path("plain/model_10k_steps.zip").touch()  # Its name is not a checkpoint's.
    run_command("variance plain/model.zip --env tests.zoo.helpers:Short-v0 --n-episodes 4")
    assert Path("plain/variance.md").read_text().strip() in capsys.readouterr().out


@pytest.fixture
def unload_package(monkeypatch):
    """Writes a module that registers ``Mine/Packaged-v0``. The result undoes its import, as a new process would."""
    Path("env_package.py").write_text(
        "import gymnasium\ngymnasium.register('Mine/Packaged-v0', 'tests.zoo.helpers:ShortEnv')\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())

    def unload():
        sys.modules.pop("env_package", None)
        gym.registry.pop("Mine/Packaged-v0", None)

    yield unload
    unload()


def test_env_id_names_its_package(unload_package, capsys):
    flags = "--algo a2c_td --env env_package:Mine/Packaged-v0"
    run_command(f"train {flags} -n 2")
    unload_package()
    run_suggested_command(capsys.readouterr().out, "-n 2")
    unload_package()
    run_command(f"enjoy {flags} --no-render -n 2")
    assert capsys.readouterr().out.count("Mean reward") == 2
    unload_package()
    run_command(f"variance {flags} --n-episodes 4")
    assert Path("logs/a2c_td/Mine-Packaged-v0_1/variance.md").exists()


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("missing_package:Env-v0", "Cannot import the env package 'missing_package'"),
        (":Env-v0", "is not a module name"),
        ("CartPol-v1", "CartPol-v1 is not a registered env id.*CartPole"),
    ],
)
def test_invalid_env_id_is_a_usage_error(env_id, message):
    for command in ("train", "enjoy"):
        with pytest.raises(SystemExit, match=message):
            run_command(f"{command} --env {env_id}")


def test_record_training_starts_sb3_pg_and_keeps_paths_out_of_the_shell(monkeypatch):
    run_command("train --algo a2c_td --env Short-v0 -n 2")
    commands = []
    shell_commands = []
    monkeypatch.setattr(subprocess, "run", lambda command: commands.append(command) or Namespace(returncode=0))
    monkeypatch.setattr("os.system", shell_commands.append)
    command = "record_training --algo a2c_td --env tests.zoo.helpers:Short-v0"
    with pytest.raises(SystemExit, match="cannot pass the path"):
        run_command(f"{command} -o '$(videos)'")
    assert not shell_commands
    run_command(command)
    assert commands[0][:4] == [sys.executable, "-m", "sb3_pg", "record_video"]
    assert commands[0][-2:] == ["--gym-packages", "tests.zoo.helpers"]


def test_evaluations_stop_at_n_timesteps():
    run_command("train --env Short-v0 -n 25 --eval-freq 10 --eval-episodes 1 -params n_episodes:30")
    assert load_model(env="Short-v0").num_timesteps == 60
    assert read_evaluation_timesteps("logs/reinforce_baseline/Short-v0_1") == [10, 20]


@pytest.mark.parametrize(("flags", "expected"), [("", 3), ("--n-eval-envs 2", 2), ("--env Short-v0", 1)])
def test_only_gymnasium_envs_get_several_eval_envs_by_default(flags, expected):
    env_counts = []

    class CountingManager(Manager):
        def learn(self, model):
            env_counts.append(self.callbacks[-1].eval_env.num_envs)

    scripts.train(f"--eval-episodes 3 {flags}".split(), CountingManager)
    assert env_counts == [expected]


def test_zoo_script_gets_soap_and_the_same_evaluations(monkeypatch):
    Path("custom.yml").write_text(f"{VALID_CONFIG}  n_episodes: 5\n  policy_kwargs: dict(optimizer_class=SOAP)\n")
    arguments = "train --algo reinforce_baseline -conf custom.yml --eval-freq 10 --eval-episodes 1"
    monkeypatch.setattr(sys, "argv", arguments.split())
    zoo.register()
    rl_zoo3.train.train()
    model = load_model()
    assert type(model.policy.optimizer) is SOAP
    assert model.num_timesteps > 30
    assert read_evaluation_timesteps("logs/reinforce_baseline/CartPole-v1_1") == [10, 20]


def test_failed_command_does_not_hide_the_last_run(capsys):
    run_command("train --algo a2c_td -n 2")
    with pytest.raises(SystemExit, match="gamma must be"):
        run_command("train --algo a2c_td -n 2 -params gamma:7")
    run_command("enjoy --algo a2c_td --no-render -n 5")
    assert "Loading logs/a2c_td/CartPole-v1_1/" in capsys.readouterr().out


@pytest.mark.parametrize("is_terminal", [False, True])
def test_train_output_is_short_and_its_suggested_command_runs(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    directory = "-my $(logs); 'here'"
    main(["train", "-n", "400", "--eval-freq", "100", "--eval-episodes", "1", f"--log-folder={directory}"])
    output = capsys.readouterr().out
    assert output.count("\n") < 20
    assert output.count("recent return") > 1
    assert ("400/400" in output) == is_terminal
    assert (" of 400 steps" in output) != is_terminal
    run_suggested_command(output, "-n 5")
    assert f"Loading {directory}/reinforce_baseline/CartPole-v1_1" in capsys.readouterr().out


def test_verbose_prints_tables_and_a_uuid_run_resumes(capsys):
    run_command("train -n 5 --verbose 1 --uuid -params n_episodes:1")
    output = capsys.readouterr().out
    assert "ep_rew_mean" in output
    run_suggested_command(output, "-n 5")


def test_callbacks_use_scheduled_timesteps_while_envs_are_paused():
    model = REINFORCE("MlpPolicy", make_vec_env("CartPole-v1", 4), n_episodes=4, seed=0)
    eval_env = make_vec_env("Short-v0")
    eval_env.observation_space = model.observation_space
    trial = optuna.create_study().ask()
    callbacks = [
        ZooCheckpointCallback(5, "checkpoints"),
        ZooEvalCallback(eval_env, n_eval_episodes=1, eval_freq=5, log_path="evaluations"),
        ZooTrialEvalCallback(eval_env, trial, n_eval_episodes=1, eval_freq=5),
    ]
    model.learn(210, callbacks)
    expected_names = {f"rl_model_{timestep}_steps" for timestep in range(20, model.num_timesteps + 1, 20)}
    assert {path.stem for path in Path("checkpoints").iterdir()} == expected_names
    assert read_evaluation_timesteps("evaluations") == list(range(20, 210, 20))
    assert list(trial.study.trials[0].intermediate_values) == list(range(1, 11))


def test_manager_subclass_keeps_its_methods():
    class ThreeEnvManager(ExperimentManager):
        def create_envs(self, n_envs, **options):
            return super().create_envs(3, **options)

    zoo.register()
    model, _ = ThreeEnvManager(Namespace(), "a2c_td", "CartPole-v1", "logs", eval_freq=0).setup_experiment()
    assert type(model) is A2C
    assert model.n_envs == 3
    assert zoo.register.__module__ == "sb3_pg.zoo"
