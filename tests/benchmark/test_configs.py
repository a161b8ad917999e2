"""The config that each candidate gets on an env."""

from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium import spaces

from sb3_pg.benchmark.candidates import create_implicit_candidates, load_candidates
from sb3_pg.benchmark.configs import resolve_config
from tests.envs import IMAGE_SPACE, VECTOR_SPACE, ScriptedEnv

NORMALIZATION = {"norm_obs": True, "norm_reward": True}
RESCALE_ACTION = {"gymnasium.wrappers.RescaleAction": {"min_action": -1.0, "max_action": 1.0}}


def resolve_entry(env_id, total_timesteps=None, **entry):
    (candidate,) = load_candidates({"label": entry})
    return resolve_config(candidate, env_id, total_timesteps)


@pytest.mark.parametrize(
    ("observation_space", "action_space", "expected"),
    [
        (VECTOR_SPACE, spaces.Box(100, 500), {"normalize": NORMALIZATION, "env_wrapper": [RESCALE_ACTION]}),
        (spaces.Discrete(3), spaces.Box(-1, 1), {}),
        (
            IMAGE_SPACE,
            spaces.Discrete(2, start=1),
            {"policy": "CnnPolicy", "env_wrapper": ["sb3_pg.wrappers.StandardActions"]},
        ),
        (
            spaces.Dict(a=VECTOR_SPACE, b=IMAGE_SPACE),
            spaces.Discrete(2),
            {"policy": "MultiInputPolicy", "normalize": NORMALIZATION | {"norm_obs_keys": ["a"]}},
        ),
        (
            spaces.Tuple([VECTOR_SPACE, VECTOR_SPACE]),
            spaces.Box(0, 1),
            {"normalize": NORMALIZATION, "env_wrapper": ["gymnasium.wrappers.FlattenObservation", RESCALE_ACTION]},
        ),
    ],
)
def test_peer_without_an_entry_gets_scaling_wrappers(monkeypatch, observation_space, action_space, expected):
    spec = gym.envs.registration.EnvSpec("AnySpaces-v0", ScriptedEnv, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    env_kwargs = {"observation_space": observation_space, "action_space": action_space}
    _, settings = resolve_entry(spec.id, 5, algo="trpo", env_kwargs=env_kwargs)
    assert settings == {"policy": "MlpPolicy", "n_timesteps": 5, "env_kwargs": env_kwargs, **expected}


def test_peer_uses_its_entry_for_another_version_of_the_env():
    name, settings = resolve_entry("Hopper-v5", algo="ppo")
    assert (name, settings["gamma"]) == ("entry Hopper-v4", 0.999)


def test_atari_frames_are_skipped_once():
    pytest.importorskip("ale_py")
    name, settings = resolve_entry("ALE/Pong-v5", algo="ppo")
    assert (name, settings["env_kwargs"]) == ("entry atari", {"frameskip": 1})


def test_defaults_keep_only_the_steps_of_the_tuned_entry():
    expected = {"policy": "MlpPolicy", "n_timesteps": 500_000, "normalize": NORMALIZATION}
    assert resolve_entry("CartPole-v1", algo="a2c", base_config="defaults") == ("defaults, scaled", expected)


def test_settings_are_overridden_in_order_of_precedence():
    env_overrides = {"CartPole-v1": {"gamma": 0.25}, "Acrobot-v1": {"n_envs": 3}}
    entry = {"algo": "trpo", "gamma": 0.5, "n_steps": "1e2", "n_timesteps": 9, "env_overrides": env_overrides}
    _, settings = resolve_entry("CartPole-v1", 7, **entry)
    assert [settings[key] for key in ("n_envs", "n_steps", "gamma", "n_timesteps")] == [2, 100, 0.25, 7]


def test_peer_runs_a_config_file_with_and_without_scaling():
    Path("config.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 5}")
    configs = {
        candidate.label: resolve_config(candidate, "CartPole-v1", None)[1].get("normalize")
        for candidate in create_implicit_candidates(["ppo"], {}, Path("config.yml"))
    }
    assert configs == {"ppo": None, "ppo (scaled)": NORMALIZATION}
