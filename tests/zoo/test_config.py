"""Configs as users write them."""

from argparse import Namespace
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from sb3_pg import SOAP, LinearDecay, REINFORCEBaseline, UpdateDecay
from tests.zoo.helpers import (
    VALID_CONFIG,
    get_config_path,
    get_weights,
    load_model,
    read_saved_config,
    run_command,
    zoo,
)

# isort: split
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import ALGOS

from sb3_pg.zoo import config

SHIPPED_ENTRIES = [
    (algo, name) for algo in zoo.ALGORITHMS for name in config.read_entries(config.get_shipped_config_path(algo))
]


def parse_config(path, algo="reinforce_baseline"):
    entry = config.read_entry(path, "CartPole-v1")[1]
    return config.parse_settings(config.coerce_scalars(entry), algo, path)


@pytest.mark.parametrize(("algo", "entry_name"), SHIPPED_ENTRIES)
def test_shipped_entry_builds_a_model(algo, entry_name):
    env_id = {"default": "MountainCar-v0", "atari": "PongNoFrameskip-v4"}.get(entry_name, entry_name)
    zoo.register()
    # Only creating the envs is slow: the entry's own n_envs is validated first.
    entry = config.read_entry(config.get_shipped_config_path(algo), env_id)[1]
    config.parse_settings(config.coerce_scalars(entry), algo, entry_name)
    manager = ExperimentManager(Namespace(), algo, env_id, "logs", eval_freq=0, hyperparams={"n_envs": 1})
    model, saved = manager.setup_experiment()
    assert type(model) is zoo.ALGORITHMS[algo]
    assert saved["policy"] == ("CnnPolicy" if entry_name == "atari" else "MlpPolicy")
    assert model.action_space.contains(model.predict(model.get_env().reset())[0][0])
    model.get_env().close()


def test_equivalent_spellings_train_the_same_weights():
    variants = [
        VALID_CONFIG.encode(),
        VALID_CONFIG.replace("0.001", "1e-3").replace("0.0003", "3e-4").replace("20", "2e1").encode(),
        VALID_CONFIG.replace("0.001", "'1E-3'").replace("20", "!!float 2e1").encode(),
        ("\ufeff" + VALID_CONFIG.replace("\n", "\r\n")).encode(),
        VALID_CONFIG.encode("utf-16"),
        ("base: &base\n  n_timesteps: 500\n" + VALID_CONFIG + "  <<: *base\n").encode(),
    ]
    weights = []
    for run_id, content in enumerate(variants, 1):
        Path("custom.yml").write_bytes(content)
        run_command("train --seed 1 --conf-file custom.yml")
        model = load_model(run_id=run_id)
        assert model.vf_learning_rate == LinearDecay(3e-4)
        weights.append(get_weights(model))
    assert weights == weights[:1] * len(variants)


INVALID_CONFIGS = [
    (VALID_CONFIG + "  n_epsiodes: 3\n", "'n_epsiodes' .did you mean 'n_episodes'"),
    (VALID_CONFIG + "  learning_rate: 0.1\n", "'learning_rate' is set twice"),
    (VALID_CONFIG.replace("0.001", "0,001"), "learning_rate must be a number"),
    (VALID_CONFIG.replace("  policy: MlpPolicy\n", ""), "must set policy"),
    (VALID_CONFIG.replace("CartPole", "Cartpole"), "did you mean 'Cartpole-v1'"),
    (VALID_CONFIG.replace("  ", "\t"), "Cannot read"),
    (VALID_CONFIG.replace("  ", ""), "Are they indented"),
    ("", "empty"),
    (VALID_CONFIG.replace("MlpPolicy", "MlpPolicy."), "policy must be one of"),
    (VALID_CONFIG.replace("MlpPolicy", ""), "policy must be one of"),
    (VALID_CONFIG + "  n_envs: 0\n", "n_envs must be"),
    (VALID_CONFIG + "  frame_stack: two\n", "frame_stack must be"),
    (VALID_CONFIG.replace("n_timesteps: 20", "n_timesteps: .nan"), "n_timesteps must be"),
    (VALID_CONFIG + "  normalize: {norm_reward: never}\n", "norm_reward must be"),
    (VALID_CONFIG + "  normalize: {norm_rewards: no}\n", "did you mean 'norm_reward'"),
    (VALID_CONFIG + "  normalize: flase\n", "Cannot read normalize"),
    (VALID_CONFIG + "  policy_kwargs: {optimizer_class: SOUP}\n", "Cannot read optimizer_class"),
    (VALID_CONFIG + "  vec_env_wrapper: stable_baselines3.common.vec_env.VecNormalize\n", "Set normalize instead"),
    (VALID_CONFIG + "  monitor_kwargs: {info_keyword: [a]}\n", "did you mean 'info_keywords'"),
    (VALID_CONFIG + "  monitor_kwargs: {info_keywords: sold}\n", "info_keywords must be a list"),
    (VALID_CONFIG + "  env_wrapper:\n  - my.Wrapper:\n    size: 3\n", "must map one name to its arguments"),
]


@pytest.mark.parametrize("resume_flag", ["", "-i model.zip"])
def test_config_errors_name_their_cause(resume_flag):
    REINFORCEBaseline("MlpPolicy", "CartPole-v1").save("model")
    for content, message in INVALID_CONFIGS:
        Path("custom.yml").write_text(content)
        with pytest.raises(SystemExit, match=message):
            run_command(f"train --conf-file custom.yml {resume_flag}")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("name", ["custom.yml", "custom.py"])
def test_config_in_another_encoding_is_reported_as_not_utf8(name, encoding):
    Path(name).write_bytes(f"# réglages\n{VALID_CONFIG}".encode(encoding))
    with pytest.raises(SystemExit, match=f"{name} is not UTF-8"):
        run_command(f"train --conf-file {name}")


@pytest.mark.parametrize(("name", "content"), [("custom.yml", "a: \x07"), ("custom.py", "hyperparams = {")])
def test_invalid_syntax_is_not_reported_as_an_encoding_error(name, content):
    Path(name).write_text(content)
    with pytest.raises(SystemExit, match=f"Cannot read the config {name}"):
        run_command(f"train --conf-file {name}")


def test_config_names_a_baseline():
    weights = []
    for run_id, baseline in enumerate(["linear", "tests.zoo.helpers.predict_first_feature"], 1):
        Path("custom.yml").write_text(f"{VALID_CONFIG}  baseline: {baseline}\n")
        run_command("train --seed 1 --conf-file custom.yml")
        model = load_model(run_id=run_id)
        assert model.baseline == baseline
        weights.append(get_weights(model))
    assert weights[0] != weights[1]


def test_quoted_values_are_coerced_at_any_depth():
    quoted = {
        "n_envs": "1e1",
        "normalize": {"norm_obs": "TRUE", "norm_reward": "no", "clip_obs": " 5.0"},
        "policy_kwargs": {"net_arch": {"pi": ["8"]}, "optimizer_kwargs": {"eps": "1e-5"}},
        "env_wrapper": [{"my.Wrapper": {"loud": "false", "mode": "off"}}],
        "frame_stack": "None",
    }
    expected = {
        "n_envs": 10,
        "normalize": {"norm_obs": True, "norm_reward": False, "clip_obs": 5.0},
        "policy_kwargs": {"net_arch": {"pi": [8]}, "optimizer_kwargs": {"eps": 1e-5}},
        "env_wrapper": [{"my.Wrapper": {"loud": False, "mode": "off"}}],
    }
    assert repr(config.coerce_scalars(quoted)) == repr(expected)


@pytest.mark.parametrize(
    ("name", "optimizer_class"), [("SOAP", SOAP), ("sb3_pg.SOAP", SOAP), ("torch.optim.SGD", torch.optim.SGD)]
)
def test_class_names_and_a_quoted_false_reach_enjoy(name, optimizer_class):
    policy_kwargs = f"{{optimizer_class: {name}, activation_fn: nn.ReLU, ortho_init: 'false'}}"
    Path("custom.yml").write_text(f"{VALID_CONFIG}  normalize: 'false'\n  policy_kwargs: {policy_kwargs}\n")
    run_command("train -conf custom.yml")
    run_command("enjoy --no-render -n 5")
    policy = load_model().policy
    assert type(policy.optimizer) is optimizer_class
    assert policy.activation_fn is torch.nn.ReLU
    assert policy.ortho_init is False
    assert not list(Path("logs").rglob("*.pkl"))


def test_formatted_config_parses_to_the_same_settings():
    settings = {
        "policy": "MlpPolicy",
        "n_timesteps": 5,
        "ent_coef": np.float64(1e-5),
        "learning_rate": LinearDecay(1e-5),
        "target_kl": UpdateDecay(0.03, 100, 1),
        "policy_kwargs": {"activation_fn": torch.nn.ELU, "optimizer_class": SOAP},
        "env_kwargs": {"size": (2, 3), "level": "7", "dtype": np.float32},
    }
    Path("custom.yml").write_text(config.format_config("CartPole-v1", settings))
    assert parse_config("custom.yml") == settings


def test_zoo_configs_are_read_as_the_zoo_reads_them():
    for algo in ALGOS.keys() - zoo.ALGORITHMS.keys():
        path = config.get_shipped_config_path(algo)
        expected = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        assert config.read_entries(path) == expected


def test_update_decay_is_written_as_in_python():
    Path("custom.yml").write_text(f"{VALID_CONFIG}  target_kl: UpdateDecay(0.03, 100, 1)\n")
    run_command("train --conf-file custom.yml -params 'ent_coef:UpdateDecay(0.02, 10)'")
    model = load_model()
    assert model.target_kl(1.0, n_updates=200) == pytest.approx(0.01)
    assert vars(model)["ent_coef"] == UpdateDecay(0.02, 10)


def test_saved_config_reproduces_the_run():
    flags = "--algo a2c_td --env Short-v0 --seed 1"
    overrides = "gamma:0.8 frame_stack:2 'policy_kwargs:dict(net_arch=[4], activation_fn=nn.ELU)'"
    overrides += " 'learning_rate:lambda progress: progress / 100'"
    run_command(f"""train {flags} -n 6 --env-kwargs reward:3 "level:'7'" -params {overrides}""")
    run_command(f"train {flags} --conf-file {get_config_path('a2c_td', 'Short-v0')}")
    repeated = load_model("a2c_td", "Short-v0", 2)
    assert repeated.history.returns.tolist() == [6, 6, 6]
    assert get_weights(repeated) == get_weights(load_model("a2c_td", "Short-v0"))
    assert read_saved_config("a2c_td", "Short-v0", 2)["learning_rate"](1.0) == 0.01
    run_command(f"enjoy {flags} --exp-id 1 --no-render -n 2")  # The lambda is in args.yml too.


def test_config_in_the_zoos_saved_format_is_read():
    settings = {"n_timesteps": 5, "policy": "MlpPolicy", "policy_kwargs": {"activation_fn": torch.nn.ELU}}
    Path("config.yml").write_text(yaml.dump(OrderedDict(settings)))
    assert parse_config("config.yml") == settings
