"""Reading and validating candidates."""

import threading
from pathlib import Path

import pytest

from sb3_pg.benchmark import run_benchmark
from sb3_pg.benchmark.candidates import load_candidates
from sb3_pg.cli import main


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("", "must map names to values, got None"),
        ("{gamma: 0.9}", "algo is missing"),
        ("{algo: reinforce_baselin}", "did you mean 'reinforce_baseline'"),
        ("{algo: ppo, base_config: best}", "base_config must be one of"),
        ("{algo: ppo, env_overrides: {Cartpole-v1: {}}}", "did you mean 'CartPole-v1'"),
        ("{algo: reinforce, learning_rat: 0.1}", "did you mean 'learning_rate'"),
        ("{algo: reinforce, gamma: 2}", "gamma must be"),
        ("{algo: reinforce, seed: 1}", "seed"),
        ("{algo: reinforce, estimator: missing.function}", "cannot be imported"),
        ("{algo: trpo, n_episodes: 4}", "unexpected keyword argument 'n_episodes'"),
        ("{algo: sac}", "only supports"),
    ],
)
def test_invalid_entry_raises_before_any_run_starts(entry, message):
    Path("candidates.yml").write_text(f"valid: {{algo: reinforce}}\nmy variant: {entry}")
    with pytest.raises(SystemExit, match=f"Candidate 'my variant' in candidates.yml.*{message}"):
        main(["benchmark", "--candidates=candidates.yml", "--envs=CartPole-v1", "-n=1", "--jobs=0", "-f=out"])
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must map each label"),
        ("- algo: ppo", "must map each label"),
        ("a: {algo: ppo}\na: {algo: a2c}", r"(?s)'a' is set twice.*line 2"),
        ("a: {algo: ppo", r"(?s)Cannot read the candidates in candidates.yml.*line 1"),
    ],
)
def test_invalid_file_is_rejected(text, message):
    Path("candidates.yml").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_candidates("candidates.yml")


def test_labels_are_read_as_text():
    Path("candidates.yml").write_text("0.10: &a {algo: ppo}\n0.1: *a\noff: {<<: *a}\nλ: *a", encoding="utf-8-sig")
    assert [candidate.label for candidate in load_candidates("candidates.yml")] == ["0.10", "0.1", "off", "λ"]


def test_each_label_has_its_own_directory_inside_the_output_directory():
    labels = ["a/b", "A:b", "../..", "CON", "x" * 300]
    directories = [candidate.directory for candidate in load_candidates({label: {"algo": "ppo"} for label in labels})]
    assert len({directory.name.lower() for directory in directories}) == 5
    assert {directory.parent for directory in directories} == {Path("candidates")}
    assert all(directory.name.isidentifier() and len(directory.name) < 50 for directory in directories)


def test_unpicklable_candidate_is_rejected():
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"Candidate 'locked'.*cannot pickle"):
        run_benchmark({"locked": {"algo": "reinforce", "estimator": lambda batch: lock}}, ["CartPole-v1"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": 3}, "seeds must be a list"),
        ({"seeds": [-1]}, "Each seed"),
        ({"total_timesteps": 0}, "total_timesteps"),
        ({"total_timesteps": {"Acrobot-v1": 5}}, "total_timesteps names 'Acrobot-v1'"),
        ({"score_ranges": {"CartPole-v1": (5, 1)}}, "score range of CartPole-v1"),
        ({"figure_formats": ["jpg"]}, "figure format"),
        ({"env_ids": ["CartPol-v1"]}, "did you mean 'CartPole-v1'"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    defaults = {"env_ids": ["CartPole-v1"], "total_timesteps": 1, "n_jobs": 0, "output_directory": "out"}
    with pytest.raises(ValueError, match=message):
        run_benchmark({"a": {"algo": "reinforce"}}, **(defaults | arguments))
    assert not Path("out").exists()
