"""Validation of constructor arguments and spaces."""

import copy
import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import sb3_pg
from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from tests.envs import OBSERVATION_SPACES, ScriptedEnv
from tests.helpers import SMALL_NETWORK_KWARGS, get_weights

INVALID_ARGUMENTS = [
    *((REINFORCE, "learning_rate", value) for value in (-1e-3, np.nan, np.inf, "1e-3", lambda _: -1)),
    *((A2C, "gamma", value) for value in (-0.1, 1.01, np.nan)),
    *((REINFORCE, "n_episodes", value) for value in (0, 2.5, True)),
    (REINFORCE, "returns", "togo"),
    (REINFORCE, "batch_size", 0),
    (REINFORCE, "max_episode_steps", 0),
    (REINFORCE, "n_workers", -1),
    (REINFORCE, "executor", "tcp://127.0.0.1:8786"),
    (REINFORCE, "target_kl", 0),
    (REINFORCEBaseline, "vf_learning_rate", -1),
    (REINFORCEBaseline, "vf_steps", -1),
    (REINFORCEBaseline, "baseline", "critic"),
    (REINFORCEBaseline, "bootstrap_truncated", "no"),
    (A2C, "n_steps", 0),
    (A2C, "backend", "numba"),
    (A2C, "max_grad_norm", -1),
    (A2C, "ent_coef", -1),
    (A2C, "normalize_advantage", "yes"),
    (A2C, "rollout_buffer_class", dict),
    (A2C, "n_workers", 2),
]
UNSUPPORTED_SPACES = [
    {"action_space": spaces.Discrete(3, start=-1)},
    {"action_space": spaces.Box(-2, 2, (2,), np.int32)},
    {"action_space": spaces.MultiDiscrete([[2, 3], [4, 2]])},
    {"action_space": spaces.MultiDiscrete([2, 3], start=[5, -1])},
    {"action_space": spaces.MultiBinary([2, 2])},
    {"observation_space": gym.make("Blackjack-v1").observation_space},
    {"observation_space": spaces.Discrete(3, start=-1)},
    {"observation_space": spaces.MultiDiscrete([[2, 3], [4, 2]])},
    {"observation_space": spaces.Dict(outer=spaces.Dict(inner=spaces.Discrete(2)))},
]


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    """The path of one saved model for each algorithm."""
    paths = {}
    for algorithm in (REINFORCE, REINFORCEBaseline, A2C):
        paths[algorithm] = tmp_path_factory.mktemp("model") / "model.zip"
        algorithm("MlpPolicy", "CartPole-v1").save(paths[algorithm])
    return paths


@pytest.mark.parametrize(("algorithm", "name", "value"), INVALID_ARGUMENTS)
def test_invalid_value_raises_in_constructor_and_load(algorithm, name, value, model_paths):
    with pytest.raises(ValueError, match=name):
        algorithm("MlpPolicy", "CartPole-v1", **{name: value})
    with pytest.raises(ValueError, match=name):
        algorithm.load(model_paths[algorithm], **{name: value})


def test_misspelled_argument_raises_with_suggestion(algorithm, model_paths):
    with pytest.raises(TypeError, match="'gama'"):
        algorithm("MlpPolicy", "CartPole-v1", gama=0.9)
    with pytest.raises(TypeError, match=r"'gama' \(did you mean 'gamma'"):
        algorithm.load(model_paths[algorithm], gama=0.9)


@pytest.mark.parametrize(
    ("algorithm", "name", "hint"),
    [
        (REINFORCEBaseline, "n_epochs", "each batch is used once"),
        (REINFORCEBaseline, "vf_coef", "its own loss and learning rate"),
        (REINFORCE, "gae_lambda", "only REINFORCEBaseline"),
        (A2C, "clip_range", "each batch is used once"),
    ],
)
def test_ppo_argument_raises_with_reason_instead_of_suggestion(algorithm, name, hint, model_paths):
    with pytest.raises(TypeError, match=name) as error:
        algorithm("MlpPolicy", "CartPole-v1", **{name: 1})
    assert not re.search("n_steps|ent_coef", str(error.value))
    with pytest.raises(TypeError, match=f"{name}.*{hint}"):
        algorithm.load(model_paths[algorithm], **{name: 1})


@pytest.mark.parametrize("env_kwargs", UNSUPPORTED_SPACES, ids=str)
def test_unsupported_space_error_suggests_working_wrapper(algorithm, env_kwargs):
    env = ScriptedEnv(**env_kwargs)
    with pytest.raises(ValueError, match="Wrap the env") as error:
        algorithm("MlpPolicy", env)
    namespace = {"env": env, "gymnasium": gym, "sb3_pg": sb3_pg}
    exec(re.search("env = .*", str(error.value))[0], namespace)
    algorithm("MlpPolicy", namespace["env"], n_steps=10, policy_kwargs=SMALL_NETWORK_KWARGS).learn(20)
    assert all(env.action_space.contains(action) for episode in env.recorded_episodes for action in episode["actions"])


def test_float64_observations_and_actions_are_supported(algorithm, backend):
    env = ScriptedEnv(action_space=spaces.Box(-1, 1, (2, 2), np.float64), observation_space=OBSERVATION_SPACES["Box64"])
    model = algorithm("MlpPolicy", env, n_steps=6, backend=backend)
    before = get_weights(model)
    assert (get_weights(model.learn(20)) != before).any()
    assert all(env.action_space.contains(action) for action in env.recorded_episodes[0]["actions"])


def test_policy_kwargs_are_not_mutated(algorithm):
    policy_kwargs = {
        "net_arch": [8],
        "normalize_images": False,
        "features_extractor_kwargs": {},
        "optimizer_kwargs": {},
    }
    before = copy.deepcopy(policy_kwargs)
    for create_model in (algorithm, algorithm.textbook):
        env = ScriptedEnv(observation_space=spaces.Dict(x=OBSERVATION_SPACES["Box"]))
        create_model("MultiInputPolicy", env, n_steps=3, policy_kwargs=policy_kwargs).learn(5)
    assert policy_kwargs == before
