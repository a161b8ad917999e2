"""Whole benchmarks, from Python and from the command line."""

import csv
import json
import os
import signal
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.envs.registration import EnvSpec
from stable_baselines3 import A2C
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_pg.benchmark import run_benchmark, workers
from sb3_pg.cli import main

FAST_OPTIONS = {"n_eval_episodes": 1, "figure_formats": [], "output_directory": "out"}


@pytest.fixture(autouse=True)
def _register_env(monkeypatch):
    """An env that no other process can import: one step, in which the reward is the action by default."""

    class ActionRewardEnv(gym.Env):
        observation_space = gym.spaces.Box(0, 1)
        action_space = gym.spaces.Discrete(2)

        def __init__(self, get_reward=float):
            self.get_reward = get_reward

        def reset(self, *, seed=None, options=None):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            return np.zeros(1, np.float32), self.get_reward(action), True, False, {}

    monkeypatch.setitem(gym.registry, "Action-v0", EnvSpec("Action-v0", ActionRewardEnv, disable_env_checker=True))


def create_candidate(sign):
    """It learns the action 1 if ``sign`` is 1, and the action 0 if it is -1."""

    def estimate(batch):
        return sign * batch.rewards, np.zeros(len(batch))

    return {"algo": "reinforce", "estimator": estimate, "n_episodes": 8, "learning_rate": 0.1, "backend": "torch"}


def run_command(arguments):
    main(f"benchmark --seeds 1 --eval-episodes 1 -f out --figure-formats {arguments}".split())


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def test_worker_trains_local_code_and_its_crash_fails_only_one_run():
    def create_ars_candidate(get_reward):
        """ARS has no torch optimizer, whose imports would take the worker seconds."""
        return {"algo": "ars", "n_delta": 1, "env_kwargs": {"get_reward": get_reward}}

    candidates = {
        "three": create_ars_candidate(lambda action: 3.0),
        "../five": create_ars_candidate(lambda action: 5.0),
        "crash": create_ars_candidate(lambda action: os._exit(1)),
    }
    with pytest.warns(RuntimeWarning, match="crash on Action-v0, seed 7"):
        report = run_benchmark(candidates, ["Action-v0"], seeds=[7], total_timesteps=2, n_jobs=1, **FAST_OPTIONS)
    assert report.runs[["label", "env_id", "seed", "score", "steps"]].to_numpy().tolist() == [
        ["three", "Action-v0", 7, 3, 2],
        ["../five", "Action-v0", 7, 5, 2],
    ]
    assert len(report.failures) == 1
    assert Path("out", report.runs["directory"][1], "Action-v0.zip").is_file()


def test_only_runs_with_unchanged_code_are_reused(capsys):
    def get_scores(candidates):
        report = run_benchmark(candidates, "Action-v0", seeds=[1], total_timesteps=16.0, n_jobs=0, **FAST_OPTIONS)
        return report.runs["score"].tolist()

    assert get_scores({"mine": create_candidate(1)}) == [1]
    assert get_scores({"renamed": create_candidate(1), "mine": create_candidate(-1)}) == [1, 0]
    assert "1 of 2 runs are already finished" in capsys.readouterr().out


def test_peer_takes_python_objects_and_gets_scaling_wrappers():
    class LocalPolicy(ActorCriticPolicy):
        pass

    entry = {"algo": "a2c", "base_config": "defaults", "policy": LocalPolicy, "learning_rate": lambda progress: 0.125}
    entry["env_kwargs"] = {"max_episode_steps": 2}
    report = run_benchmark({"a": entry}, ["Pendulum-v1"], seeds=[1], total_timesteps=5, n_jobs=0, **FAST_OPTIONS)
    model = A2C.load(Path("out", report.runs["directory"][0], "Pendulum-v1.zip"))
    assert type(model.policy).__name__ == "LocalPolicy"
    assert model.policy.optimizer.param_groups[0]["lr"] == 0.125
    assert model.action_space == gym.spaces.Box(-1, 1)


def test_interrupted_run_is_not_recorded():
    def interrupt(batch):
        raise KeyboardInterrupt

    candidates = {"a": create_candidate(1) | {"estimator": interrupt}}
    with pytest.raises(KeyboardInterrupt):
        run_benchmark(candidates, ["Action-v0"], total_timesteps=8, n_jobs=0, **FAST_OPTIONS)
    assert list(Path("out").rglob("benchmark.json")) == []


def test_each_config_of_a_peer_has_its_own_row_and_only_its_own_hyperparameters():
    run_command("-j 0 -n 8 --algos reinforce a2c --envs CartPole-v1 -params n_episodes:1 vf_coef:0.25")
    assert [(row["label"], row["config"]) for row in read_csv("out/results.csv")][1:] == [
        ("a2c (vf_coef=0.25)", "entry CartPole-v1"),
        ("a2c (defaults, vf_coef=0.25)", "defaults, scaled"),
    ]
    result = json.loads(Path("out/reinforce/CartPole-v1_1/benchmark.json").read_text())
    assert result["settings"]["n_episodes"] == 1
    assert Path("out/alternative/a2c/CartPole-v1_1/CartPole-v1/vecnormalize.pkl").exists()
    main(["enjoy", "--algo=reinforce", "--env=CartPole-v1", "-f=out", "--no-render", "-n=5"])


def test_command_continues_after_failures():
    with pytest.raises(SystemExit, match=r"(?s)2 of 3 runs failed.*ZeroDivisionError.*did you mean 'Branching-v0'"):
        run_command("-j 0 -n 10 --algos a2c --envs tests.envs:Broken-v0 Brnaching-v0 Action-v0")
    assert [row["env_id"] for row in read_csv("out/runs.csv")] == ["Action-v0"]


def test_candidates_file_supports_equal_steps_and_score_range():
    Path("candidates.yml").write_text(
        "short: {algo: a2c, n_timesteps: 5}\nlong: {algo: a2c, n_timesteps: 10, gamma: 0}"
    )
    run_command(
        "-j 0 --candidates candidates.yml --envs Action-v0 --equal-steps --score-range Action-v0 -4 4 -o tables"
    )
    assert [(row["label"], row["steps"]) for row in read_csv("tables/runs.csv")] == [("short", "5"), ("long", "5")]
    assert "| Action-v0 | -4 | 4 | given |" in Path("tables/results.md").read_text(encoding="utf-8")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to handle")
def test_sigterm_kills_the_workers(monkeypatch):
    earlier_children = set(psutil.Process().children())
    worker_processes = []

    def raise_sigterm(futures, return_when):
        new_children = set(psutil.Process().children()) - earlier_children
        worker_processes.extend(child for child in new_children if "resource_tracker" not in str(child.cmdline()))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(workers, "wait", raise_sigterm)
    with pytest.raises(SystemExit, match="143"):
        run_command("--algos reinforce --envs CartPole-v1 --seeds 1 2 3 -j 2")
    assert [process.is_running() for process in worker_processes] == [False, False]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
