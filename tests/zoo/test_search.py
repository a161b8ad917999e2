"""``--optimize``."""

from pathlib import Path

import pytest
import yaml

from tests.zoo.helpers import load_model, parametrize_algo, run_command, run_suggested_command, zoo

# isort: split
import optuna

from sb3_pg.zoo import search, search_spaces

SEARCH_FLAGS = "--optimize --n-evaluations 1 --eval-episodes 1 --no-optim-plots"
STUDY_FLAGS = "--storage study.log --study-name s"
RECORDER = "tests.zoo.helpers.RecordSettings"


def read_best_config():
    (path,) = Path("logs").glob("*/best_*.yml")
    (settings,) = yaml.safe_load(path.read_text()).values()
    return settings


@parametrize_algo
def test_best_trial_is_printed_and_written_as_valid_config(algo, capsys):
    storage = "sqlite:///study.db" if algo == "a2c_td" else "study.log"
    flags = f"--algo {algo} --env Short-v0 -n 2 --storage {storage} --study-name s"
    command = f"train {flags} {SEARCH_FLAGS} --max-total-trials 2 -params max_grad_norm:0.25"
    # The first trial scores less, so that the best one has sampled parameters.
    run_command(f"train {flags} {SEARCH_FLAGS} --n-trials 1 --env-kwargs reward:0")
    next(Path("logs").glob("*/best_*.yml")).unlink()
    capsys.readouterr()
    run_command(command)
    output = capsys.readouterr().out
    assert not list(Path("logs").glob("*/Short*"))
    params = search.load_study(storage, "s").best_params
    assert params.keys() == set(search_spaces.SEARCHED_NAMES[algo])
    assert yaml.safe_load(output.split("Params: \n")[1].split("User Attr")[0]).keys() == params.keys()
    run_suggested_command(output)
    run_command(f"train {flags} --trial-id 1")
    for run_id in (1, 2):
        model = load_model(algo, "Short-v0", run_id)
        assert model.lr_schedule(0.5) == float(params["learning_rate"].removeprefix("lin_")) / 2
        assert model.gamma == params["gamma"]
        assert model.ent_coef == params["ent_coef"]
    assert load_model(algo, "Short-v0").max_grad_norm == 0.25
    run_command(command)  # No trial is left to run.
    assert len({path.read_text() for path in Path("logs").glob("*/best_*.yml")}) == 1


def test_search_keeps_settings_of_hyperparams_and_of_the_users_config(recorded_models, capsys):
    Path("custom.yml").write_text(f"default: {{policy: MlpPolicy, n_timesteps: 2, ent_coef: 0, callback: {RECORDER}}}")
    flags = f"--algo a2c_td --env Short-v0 {STUDY_FLAGS}"
    run_command(f"train {flags} {SEARCH_FLAGS} --n-trials 4 --n-startup-trials 2 -conf custom.yml -params gamma:1.0")
    assert "Keeping your gamma, ent_coef." in capsys.readouterr().out
    assert {(record["gamma"], record["ent_coef"]) for record in recorded_models} == {(1, 0)}
    assert len({record["vf_learning_rate"] for record in recorded_models}) == 4
    assert read_best_config().items() >= {"gamma": 1, "ent_coef": 0}.items()
    run_command(f"train {flags} -n 2 --trial-id 2")
    assert load_model("a2c_td", "Short-v0").gamma == 1


def test_first_trial_is_the_shipped_entry_and_later_trials_vary_it(recorded_models, monkeypatch):
    Path("shipped.yml").write_text("Short-v0: {policy: MlpPolicy, n_timesteps: 2, gamma: 0.5, n_episodes: 4}")
    get_path = zoo.config.get_shipped_config_path
    monkeypatch.setattr(
        zoo.config, "get_shipped_config_path", lambda algo: get_path(algo) if algo == "ppo" else Path("shipped.yml")
    )
    overrides = f"""group_size:7 "callback:'{RECORDER}'" """
    run_command(f"train --algo reinforce --env Short-v0 {SEARCH_FLAGS} --n-trials 3 -params {overrides}")
    assert [record["gamma"] == 0.5 for record in recorded_models] == [True, False, False]
    assert [record["n_episodes"] % 7 for record in recorded_models] == [0, 0, 0]
    # Every trial scores the same, so the first is the best.
    assert read_best_config().items() >= {"gamma": 0.5, "n_episodes": 7}.items()


def test_fixed_n_steps_excludes_batch_size_from_search():
    assert "n_episodes" not in search_spaces.get_free_names("reinforce", {"n_steps"})


def test_search_keeps_hyperparams_of_the_zoos_own_algorithms(recorded_models):
    overrides = f"""n_envs:1 n_steps:2 gamma:0.5 "callback:'{RECORDER}'" """
    run_command(f"train --algo a2c --env CartPole-v1 -n 2 {SEARCH_FLAGS} --n-trials 1 -params {overrides}")
    assert recorded_models[0]["gamma"] == read_best_config()["gamma"] == 0.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimize -params learning_rate:1 gamma:1 ent_coef:0 n_steps:1 target_kl:1", "nothing to search"),
        ("--optimize -params gamma:7", "gamma must be"),
        ("--optimize -params group_size:0", "group_size must be"),
        ("--trial-id 0", "needs --storage"),
    ],
)
def test_invalid_search_is_a_usage_error(flags, message):
    with pytest.raises(SystemExit, match=message):
        run_command(f"train --algo reinforce --env Short-v0 -n 2 {flags}")


def test_tpe_samples_jointly_after_a_first_trial_with_no_parameters(monkeypatch):
    studies = []
    create_study = optuna.create_study
    monkeypatch.setattr(optuna, "create_study", lambda **kwargs: studies.append(create_study(**kwargs)) or studies[0])
    run_command(f"train --algo a2c_td --env Short-v0 -n 2 {SEARCH_FLAGS} --n-trials 2")
    space = studies[0].sampler.infer_relative_search_space(studies[0], studies[0].trials[-1])
    assert space.keys() == set(search_spaces.SEARCHED_NAMES["a2c_td"])


def test_trial_of_older_study_is_converted():
    params = {"one_minus_gamma": 0.25, "learning_rate": 0.5, "vf_learning_rate": 0.1}
    assert search_spaces.convert_params(params) == {"gamma": 0.75, "learning_rate": "lin_0.5", "vf_learning_rate": 0.1}


def test_concurrent_trials_have_separate_vector_envs():
    flags = f"{SEARCH_FLAGS} --n-trials 4 --n-jobs 2 --pruner none {STUDY_FLAGS}"
    run_command(f"train --algo a2c_td -n 40 --vec-env gymnasium {flags} -params n_envs:2")
    (report_path,) = Path("logs").glob("*/report*.csv")
    assert report_path.read_text().count("COMPLETE") == 4
