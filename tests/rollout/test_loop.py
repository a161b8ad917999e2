"""The env loop collects whole episodes from any VecEnv."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from tests.envs import BranchingEnv, ScriptedEnv
from tests.helpers import SMALL_NETWORK_KWARGS, TABULAR_KWARGS, HookCallback, get_weights
from tests.vec_envs import (
    CounterEnv,
    CustomVecWrapper,
    assert_whole_episodes,
    create_counter_factories,
    create_subproc_env,
)


@settings(max_examples=40)
@given(
    n_envs=st.integers(1, 5),
    n_episodes=st.integers(1, 7),
    n_steps=st.none() | st.integers(1, 12),
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    allow_early_resets=st.booleans(),
    can_pause=st.booleans(),
)
def test_batches_hold_whole_episodes_of_current_weights(
    n_envs, n_episodes, n_steps, lengths, allow_early_resets, can_pause
):
    def add_monitors(single_env):
        # make_vec_env puts its own Monitor around the user's.
        return Monitor(Monitor(single_env, allow_early_resets=allow_early_resets))

    def check_batch(_):
        batch = model.rollout_buffer.batch
        batch_sizes.append(len(batch))
        assert_whole_episodes(batch)
        assert len(batch.lengths) == n_episodes or (n_steps and len(batch.lengths) > n_episodes)
        assert len(batch) >= (n_steps or 0) * n_envs
        assert started_episodes.isdisjoint(map(tuple, batch.observations[:, :2].tolist()))
        for single_env in single_envs:
            started_count = single_env.episode + (single_env.t > 0)
            started_episodes.update((single_env.env_index, episode) for episode in range(started_count))

    batch_sizes = []
    started_episodes = set()
    single_envs = [CounterEnv(env_index, lengths) for env_index in range(n_envs)]
    env = DummyVecEnv([partial(add_monitors, single_env) for single_env in single_envs])
    env = env if can_pause else CustomVecWrapper(env)
    model = REINFORCE.textbook("MlpPolicy", env, n_episodes=n_episodes, n_steps=n_steps, stats_window_size=10_000)
    model.learn(40 * n_envs, HookCallback(on_rollout_end=check_batch))

    used_step_count = sum(batch_sizes)
    discarded_fraction = model.logger.name_to_value["rollout/discarded_fraction"]
    assert model.num_timesteps == sum(single_env.steps for single_env in single_envs)
    assert discarded_fraction == pytest.approx(1 - used_step_count / model.num_timesteps)
    assert sum(record["l"] for record in model.ep_info_buffer) == used_step_count
    assert used_step_count == model.num_timesteps or not can_pause


@pytest.mark.parametrize(("n_envs", "n_episodes", "n_steps"), [(8, 3, None), (3, 8, None), (4, 1, 5)])
def test_batches_are_not_biased_toward_short_episodes(n_envs, n_episodes, n_steps):
    lengths = []
    env = make_vec_env(BranchingEnv, n_envs)
    model = REINFORCE.textbook(
        "MlpPolicy", env, 0.0, n_episodes=n_episodes, n_steps=n_steps, seed=0, policy_kwargs=TABULAR_KWARGS
    )
    model.learn(5000, HookCallback(on_rollout_end=lambda _: lengths.extend(model.rollout_buffer.batch.lengths)))
    assert np.mean(np.array(lengths) == 10) == pytest.approx(0.5, abs=2 / len(lengths) ** 0.5)


def test_envs_are_used_in_turn_with_fewer_episodes_than_envs():
    env_indices = []
    model = REINFORCE("MlpPolicy", DummyVecEnv(create_counter_factories(3)), n_episodes=1)
    model.learn(9, HookCallback(on_rollout_end=lambda _: env_indices.append(model.rollout_buffer.observations[0, 0])))
    assert env_indices == [0, 1, 2]


def test_evaluation_between_calls_leaves_no_partial_episode():
    model = REINFORCE("MlpPolicy", make_vec_env(CounterEnv, 2, env_kwargs={"lengths": (2, 5)}), n_episodes=2).learn(1)
    evaluate_policy(model, model.get_env(), 3)
    assert_whole_episodes(model.learn(1, reset_num_timesteps=False).rollout_buffer.batch)


@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
@pytest.mark.parametrize("create_env", [CounterEnv, partial(gym.make, "CartPole-v1")], ids=["unwrapped", "gym.make"])
def test_eval_callback_on_the_env_given_to_the_model_is_rejected(create_env):
    env = create_env()
    with pytest.raises(ValueError, match="an env of its own"):
        REINFORCE("MlpPolicy", env).learn(50, EvalCallback(env, eval_freq=2, n_eval_episodes=1, verbose=0))


def test_dummy_and_subprocess_envs_give_the_same_weights():
    create_env = partial(make_vec_env, "Pendulum-v1", 2, env_kwargs={"max_episode_steps": 15})
    dummy_env = create_env()
    with closing(create_env(vec_env_cls=create_subproc_env)) as subproc_env:
        for algorithm in (partial(REINFORCE, n_episodes=3), partial(REINFORCEBaseline, n_episodes=3), A2C):
            for wrap in (lambda env: env, VecNormalize):
                create_model = partial(algorithm, "MlpPolicy", seed=3, policy_kwargs=SMALL_NETWORK_KWARGS)
                expected = get_weights(create_model(wrap(dummy_env)).learn(70))
                assert_array_equal(get_weights(create_model(wrap(subproc_env)).learn(70)), expected)


class NonstandardEnv(gym.Wrapper):
    """Reuses its observation and its info, overwrites the action, and returns unusual types."""

    def __init__(self, env, reward_type, flag_type):
        super().__init__(env)
        self.reward_type = reward_type
        self.flag_type = flag_type
        self.obs = np.zeros(3)
        self.info = {}

    def reset(self, **kwargs):
        self.obs[:] = self.env.reset(**kwargs)[0]
        return self.obs, self.info

    def step(self, action):
        self.obs[:], reward, terminated, truncated, _ = self.env.step(action)
        action[:] = 7
        return self.obs, self.reward_type(reward), self.flag_type(terminated), self.flag_type(truncated), self.info


@pytest.mark.parametrize("stacks_frames", [False, True])
def test_nonstandard_step_results_give_the_same_weights(algorithm, stacks_frames):
    def train(wrap):
        single_env = wrap(ScriptedEnv([([1, 2, 3], "truncated"), ([4], "terminated")], spaces.Box(-1, 1, (2,))))
        env = VecFrameStack(DummyVecEnv([lambda: single_env]), 2) if stacks_frames else single_env
        return get_weights(algorithm("MlpPolicy", env, n_steps=4, seed=0, policy_kwargs=SMALL_NETWORK_KWARGS).learn(16))

    expected = train(lambda env: env)
    for reward_type, flag_type in [(int, int), (np.float16, np.bool_), (np.array, np.array), (np.uint8, float)]:
        assert_array_equal(train(partial(NonstandardEnv, reward_type=reward_type, flag_type=flag_type)), expected)


def test_a2c_trains_on_endless_episode():
    assert A2C("MlpPolicy", CounterEnv(lengths=(10**9,))).learn(300).num_timesteps == 300


def test_endless_episode_stops_at_max_episode_steps(episodic_algorithm):
    env = CounterEnv(lengths=(10**9,))
    with pytest.raises(ValueError, match=r"max_episode_steps=300.*TimeLimit"):
        episodic_algorithm("MlpPolicy", env, max_episode_steps=300).learn(1)
    assert env.steps == 300
    model = episodic_algorithm("MlpPolicy", CounterEnv(lengths=(300,)), max_episode_steps=300, n_episodes=1)
    assert model.learn(1).num_timesteps == 300


def test_return_of_long_episode_is_exact():
    env = CounterEnv(lengths=(50_000,))
    model = REINFORCEBaseline("MlpPolicy", env, n_episodes=1, gamma=1, bootstrap_truncated=False)
    assert model.learn(1).rollout_buffer.returns[0] == np.float32(50_000 * 50_001 / 2)


def test_frames_are_stored_as_uint8():
    env = ScriptedEnv([([1.0] * 100, "terminated")], observation_space=spaces.Box(0, 255, (84, 84, 4), np.uint8))
    model = REINFORCE.textbook("CnnPolicy", env, policy_kwargs={"features_extractor_kwargs": {"features_dim": 8}})
    initial_weights = get_weights(model)
    assert model.learn(1).rollout_buffer.observations.nbytes == 100 * 84 * 84 * 4
    assert (get_weights(model) != initial_weights).any()


def test_batch_over_memory_limit_is_rejected_early(episodic_algorithm):
    with pytest.raises(ValueError, match=r"GiB.*Lower n_steps"):
        episodic_algorithm("MlpPolicy", "CartPole-v1", n_steps=10**9)
    with pytest.raises(ValueError, match=r"GiB.*Lower n_episodes"):
        episodic_algorithm("MlpPolicy", "CartPole-v1", n_episodes=10**9)
    env = CounterEnv(lengths=(20,))
    with pytest.raises(ValueError, match=r"Lower n_episodes.*max_batch_bytes"):
        episodic_algorithm("MlpPolicy", env, n_episodes=10**7).learn(1)
    assert env.steps < 1000
    with pytest.raises(ValueError, match=r"TimeLimit.*max_batch_bytes"):
        episodic_algorithm("MlpPolicy", CounterEnv(lengths=(10**9,)), max_batch_bytes=10**5).learn(1)
