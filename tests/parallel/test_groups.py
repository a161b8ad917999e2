"""Groups of episodes and their greedy episodes on workers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pg import REINFORCE
from sb3_pg.backends import create_backend
from sb3_pg.parallel.collector import ParallelCollector
from sb3_pg.rollout.observer import RolloutObserver
from sb3_pg.rollout.replay import BatchReplay
from sb3_pg.rollout.stop_conditions import EpisodeLimit, MemoryLimit
from tests.helpers import fill_layer


class RandomOffsetEnv(gym.Env):
    """Eight steps that each pay the action plus an offset, which ``reset`` draws from two generators."""

    observation_space = spaces.Box(0, 2000, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = np.float32([self.np_random.integers(1000) + np.random.randint(1000)])
        self.t = 0
        return self.offset, {}

    def step(self, action):
        self.t += 1
        return self.offset, self.offset[0] + action, self.t == 8, False, {}


class RecordingObserver(RolloutObserver):
    observes_steps = True

    def __init__(self):
        self.step_count = 0
        self.step_counts_at_notification = []
        self.rewards = []
        self.episodes = []

    def count_steps(self, count):
        self.step_count += count

    def notify_step(self, step):
        self.step_counts_at_notification.append(self.step_count)
        self.rewards.extend(step.rewards)
        return True

    def notify_episodes(self, episodes):
        self.episodes.extend(episodes)

    def notify_batch(self, batch, infos):
        self.last_infos = infos
        return True


def collect_batch(env, n_episodes=6, min_steps=0, executor=None, **group_settings):
    """The batch and each episode's last info, from a policy that slightly prefers action 1."""
    policy = REINFORCE("MlpPolicy", env).policy
    fill_layer(policy.action_net, bias=[0, 0.1])
    limit = EpisodeLimit(n_episodes, min_steps, 100, MemoryLimit(1e9, 1), **group_settings)
    observer = RecordingObserver()
    with closing(ParallelCollector(np.random.default_rng(0), 1, None if executor else 0, executor)) as collector:
        collector.set_env(env, None, None, None)
        batch = collector.collect_rollout(create_backend(policy, "auto"), limit, observer)
    return batch, observer.last_infos


def test_group_shares_its_start_but_not_its_actions():
    batch, infos = collect_batch(make_vec_env(RandomOffsetEnv, 2), group_size=3, runs_greedy=True)
    offsets = batch.observations[::8, 0]
    assert offsets.tolist() == [offsets[0]] * 3 + [offsets[3]] * 3
    assert offsets[0] != offsets[3]
    assert len(np.unique(batch.actions.reshape(6, 8), axis=0)) == len(infos) == 6
    assert batch.greedy.lengths.tolist() == [8, 8]
    assert_array_equal(batch.greedy.rewards, offsets[::3].repeat(8) + 1)


def test_later_rounds_add_whole_new_groups():
    batch, infos = collect_batch(make_vec_env(RandomOffsetEnv), 3, min_steps=25, group_size=3)
    assert len(infos) == 6
    assert len(np.unique(batch.observations)) == 2


def test_greedy_episodes_have_no_side_effects():
    reference_env = VecNormalize(make_vec_env(RandomOffsetEnv))
    env = VecNormalize(make_vec_env(RandomOffsetEnv, monitor_dir="logs"))
    expected, _ = collect_batch(reference_env, group_size=2)
    batch, _ = collect_batch(env, group_size=2, runs_greedy=True)
    assert_array_equal(batch.actions, expected.actions)
    assert env.obs_rms.count == reference_env.obs_rms.count
    assert_allclose(env.ret_rms.mean, reference_env.ret_rms.mean)
    assert len(load_results("logs")) == len(env.env_method("get_episode_rewards")[0]) == 6


def test_executor_gives_the_same_groups():
    expected, _ = collect_batch(make_vec_env(RandomOffsetEnv), group_size=2, runs_greedy=True)
    with ThreadPoolExecutor(1) as executor:
        batch, _ = collect_batch(make_vec_env(RandomOffsetEnv), executor=executor, group_size=2, runs_greedy=True)
    assert_array_equal(batch.rewards, expected.rewards)
    assert_array_equal(batch.greedy.rewards, expected.greedy.rewards)


@pytest.mark.parametrize(("runs_greedy", "step_count"), [(False, 16), (True, 24)])
def test_replay_notifies_once_for_every_n_envs_steps(runs_greedy, step_count):
    batch, infos = collect_batch(make_vec_env(RandomOffsetEnv), 2, group_size=2, runs_greedy=runs_greedy)
    observer = RecordingObserver()
    replay = BatchReplay(observer, 5, RandomOffsetEnv.action_space, np.copy)
    for _ in range(5):
        assert replay.replay_batch(batch, infos)
    assert observer.step_counts_at_notification == list(range(5, 5 * step_count + 1, 5))
    assert observer.rewards == [*batch.rewards, *[0] * (step_count - 16)] * 5
    assert [set(info) for info, _, _ in observer.episodes] == [{"episode"}] * 10
