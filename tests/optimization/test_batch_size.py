"""The automatic batch size, with any number of envs."""

import gymnasium as gym
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pg import REINFORCE, REINFORCEBaseline
from sb3_pg.optimization.batch_size import BatchSize
from tests.envs import ScriptedEnv
from tests.helpers import SMALL_NETWORK_KWARGS, HookCallback
from tests.optimization.batches import create_batch
from tests.vec_envs import CustomVecWrapper


def create_vec_env(env_count, can_pause=True, lengths=(3, 7, 5), **env_kwargs):
    episodes = [([1.0] * length, "terminated") for length in lengths]
    env = make_vec_env(lambda: ScriptedEnv(episodes, **env_kwargs), env_count)
    return env if can_pause else CustomVecWrapper(env)


@pytest.mark.parametrize(
    ("lengths", "env_count", "uses_subprocesses", "expected"),
    [
        ([20, 30], 1, False, 9),
        ([20, 30], 64, False, 64),
        ([25, 25], 16, True, 16),
        ([20, 30], 16, True, 32),
        ([1, 1, 73], 16, True, 128),
    ],
)
def test_episode_count_is_at_least_env_count(lengths, env_count, uses_subprocesses, expected):
    batch_size = BatchSize()
    assert batch_size.get_episode_count(env_count, uses_subprocesses) == env_count
    batch_size.update(create_batch([[0] * length for length in lengths]))
    assert batch_size.get_episode_count(env_count, uses_subprocesses) == expected


@pytest.mark.parametrize(("episode_count", "length", "expected"), [(4, 20, 1), (50, 20, 5), (3, 500, 3), (99, 500, 32)])
def test_size_ratio_counts_updates_of_a_single_env(episode_count, length, expected):
    assert BatchSize().get_size_ratio(create_batch([[0] * length] * episode_count)) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.04, 0.08, 400]),
        ({"learning_rate": 0.02, "target_kl": 0.02}, [0.02, 0.02, 400]),
        ({"n_episodes": 32}, [0.02, 0.02, 25]),
        ({"n_steps": 100}, [0.02, 0.02, 25]),
    ],
)
def test_batch_of_16_times_the_aim_doubles_the_default_step(settings, expected):
    env = create_vec_env(32, lengths=[100])
    model = REINFORCEBaseline("MlpPolicy", env, policy_kwargs=SMALL_NETWORK_KWARGS, **settings)
    configs = []
    model.learn(1, HookCallback(on_rollout_end=lambda _: configs.append(model._create_update_config())))
    assert [configs[0].learning_rate, configs[0].target_kl, configs[0].vf_steps] == pytest.approx(expected)


@pytest.mark.parametrize("can_pause", [True, False])
@pytest.mark.parametrize("total_timesteps", [1, 50, 333])
def test_learn_exceeds_total_timesteps_by_at_most_one_episode_per_env(episodic_algorithm, can_pause, total_timesteps):
    model = episodic_algorithm("MlpPolicy", create_vec_env(1), seed=0, policy_kwargs=SMALL_NETWORK_KWARGS)
    assert total_timesteps <= model.learn(total_timesteps).num_timesteps < total_timesteps + 7
    model.save("model")
    model = episodic_algorithm.load("model", create_vec_env(4, can_pause))
    model.set_env(create_vec_env(4, can_pause, lengths=(30, 40)))
    assert total_timesteps <= model.learn(total_timesteps).num_timesteps < total_timesteps + 4 * 40


@pytest.mark.parametrize(("env_count", "can_pause"), [(1, True), (64, True), (4, False)])
def test_automatic_batch_stays_within_max_batch_bytes(env_count, can_pause):
    env = create_vec_env(env_count, can_pause, observation_space=spaces.Box(-1, 1, (250,)))
    batch_bytes = []
    callback = HookCallback(
        on_rollout_end=lambda hook: batch_bytes.append(hook.model.rollout_buffer.observations.nbytes)
    )
    REINFORCE("MlpPolicy", env, max_batch_bytes=150_000, seed=0).learn(600, callback)
    assert 30_000 < max(batch_bytes) <= 150_000


def test_many_envs_that_cannot_be_paused_learn_cartpole():
    env = gym.make_vec("CartPole-v1", 64, vectorization_mode="vector_entry_point")
    model = REINFORCEBaseline("MlpPolicy", env, seed=0).learn(128_000)
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 3, seed=0), 3)[0] >= 400
