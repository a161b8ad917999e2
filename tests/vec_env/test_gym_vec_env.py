"""Gymnasium vector envs, EnvPool and SuperSuit."""

import csv
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as vector_wrappers
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from sb3_pg.vec_env import GymVecEnv
from sb3_pg.vec_env.stepper import EnvStepper
from tests.envs import MaskedEnv
from tests.helpers import SMALL_NETWORK_KWARGS, HookCallback, get_weights
from tests.vec_envs import (
    CounterEnv,
    CustomVecWrapper,
    IndexedEnv,
    assert_whole_episodes,
    create_counter_factories,
    create_indexed_factories,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore:The environment is already wrapped")

#: The length and the return of each episode of ``create_counter_vector_env``.
COUNTER_EPISODES = {(1, 1), (2, 3), (4, 10), (7, 28)}
VECTOR_ENV_CLASSES = {"sync": SyncVectorEnv, "async": partial(AsyncVectorEnv, context="fork")}


def create_counter_vector_env(autoreset_mode, vector_env_class=SyncVectorEnv):
    return vector_env_class(create_counter_factories(3, (1, 4, 2, 7)), copy=False, autoreset_mode=autoreset_mode)


def create_cartpole_vector_env(mode, n_envs):
    if mode == "envpool":
        return pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=n_envs, max_episode_steps=20)
    return gym.make_vec("CartPole-v1", n_envs, mode, max_episode_steps=20)


def get_logged_episodes(model):
    episodes = {(record["l"], record["r"]) for record in model.ep_info_buffer}
    assert set(zip(model.history.lengths, model.history.returns, strict=True)) == episodes
    return episodes


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("autoreset_mode", AutoresetMode)
def test_autoreset_steps_are_not_transitions(algorithm, autoreset_mode, is_wrapped):
    def check_batch(_):
        batch = model.rollout_buffer.batch
        assert_array_equal(batch.rewards, batch.observations[:, 2] + 1)
        assert_array_equal(batch.last_observations[:, 2], batch.first_steps + batch.lengths)
        assert_array_equal(batch.truncated, batch.last_observations[:, 2] == batch.last_observations[:, 3])
        if algorithm is not A2C:
            assert_whole_episodes(batch)

    env = create_counter_vector_env(autoreset_mode)
    batch_size = {"n_steps": 3} if algorithm is A2C else {"n_episodes": 5}
    model = algorithm(
        "MlpPolicy", VectorWrapper(env) if is_wrapped else env, policy_kwargs=SMALL_NETWORK_KWARGS, **batch_size
    )
    model.learn(100, HookCallback(on_rollout_end=check_batch))
    assert get_logged_episodes(model) == COUNTER_EPISODES


def test_weights_match_sb3_vec_env(algorithm):
    expected = get_weights(algorithm("MlpPolicy", make_vec_env("CartPole-v1", 3), seed=0).learn(300))
    for autoreset_mode in AutoresetMode:
        env = gym.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": autoreset_mode})
        assert_array_equal(get_weights(algorithm("MlpPolicy", env, seed=0).learn(300)), expected)


@pytest.mark.parametrize("mode", ["vector_entry_point", "envpool"])
@pytest.mark.parametrize("n_envs", [1, 6])
def test_cartpole_transitions_follow_its_dynamics(algorithm, mode, n_envs):
    def check_batch(_):
        batch = model.rollout_buffer.batch
        next_obs = np.roll(batch.observations, -1, axis=0)
        next_obs[batch.lengths.cumsum() - 1] = batch.last_observations
        assert np.allclose(next_obs[:, 0], batch.observations[:, 0] + 0.02 * batch.observations[:, 1], 0, 1e-5)
        assert np.array_equal(next_obs[:, 1] > batch.observations[:, 1], batch.actions[:, 0])
        assert (batch.rewards == 1).all()
        has_fallen = abs(batch.last_observations[:, 2]) > np.radians(12)
        # EnvPool itself reports a fall on the very last step as a truncation.
        assert np.array_equal(batch.terminated, has_fallen & ~batch.truncated if mode == "envpool" else has_fallen)
        end_flags.update(zip(batch.terminated, batch.truncated, strict=True))

    end_flags = set()
    model = algorithm("MlpPolicy", create_cartpole_vector_env(mode, n_envs), seed=0, policy_kwargs=SMALL_NETWORK_KWARGS)
    model.learn(400, HookCallback(on_rollout_end=check_batch))
    assert {(True, False), (False, True)} <= end_flags
    assert all(length == episode_return for length, episode_return in get_logged_episodes(model))


def test_same_step_mode_reports_info_of_last_step():
    class LabeledEnv(CounterEnv):
        def reset(self, **kwargs):
            return super().reset()[0], {"source": "reset"}

        def step(self, action):
            return *super().step(action)[:4], {"source": "step", "is_success": True}

    sources = set()
    model = A2C("MlpPolicy", SyncVectorEnv([LabeledEnv] * 2, autoreset_mode=AutoresetMode.SAME_STEP))
    model.learn(12, HookCallback(lambda callback: sources.update(info["source"] for info in callback.locals["infos"])))
    assert sources == {"step"}
    assert list(model.ep_success_buffer) == [True] * 4


def test_action_masks_pass_through_vec_normalize():
    env = VecNormalize(GymVecEnv(SyncVectorEnv([MaskedEnv] * 2)))
    model = REINFORCE("MaskableMlpPolicy", env, n_episodes=2).learn(100)
    assert model.rollout_buffer.action_masks.shape == (10, 4)


def test_evaluate_policy_excludes_autoreset_steps():
    model = REINFORCEBaseline("MlpPolicy", create_cartpole_vector_env("vector_entry_point", 4)).learn(100)
    returns, lengths = evaluate_policy(model, model.get_env(), 12, return_episode_rewards=True)
    assert_array_equal(returns, lengths)


def test_frame_stack_over_delayed_resets_is_rejected():
    env = VecFrameStack(GymVecEnv(create_cartpole_vector_env("vector_entry_point", 2)), 2)
    with pytest.raises(ValueError, match="FrameStackObservation"):
        A2C("MlpPolicy", env).learn(1)


def test_asynchronous_envpool_is_rejected():
    env = pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=4, batch_size=2)
    with pytest.raises(ValueError, match="asynchronous"):
        A2C("MlpPolicy", env)


STATISTICS_WRAPPERS = {
    "record": vector_wrappers.RecordEpisodeStatistics,
    "info list": vector_wrappers.DictInfoToList,
    "vec monitor": lambda env: VecMonitor(GymVecEnv(VectorWrapper(env))),
    "custom": lambda env: CustomVecWrapper(VecMonitor(GymVecEnv(VectorWrapper(env)))),
}


@pytest.mark.parametrize("autoreset_mode", AutoresetMode)
@pytest.mark.parametrize("wrap", STATISTICS_WRAPPERS.values(), ids=STATISTICS_WRAPPERS)
def test_episode_statistics_under_wrappers(wrap, autoreset_mode):
    model = A2C("MlpPolicy", wrap(create_counter_vector_env(autoreset_mode))).learn(60)
    assert get_logged_episodes(model) == COUNTER_EPISODES


@pytest.mark.parametrize("autoreset_mode", AutoresetMode)
@pytest.mark.parametrize("vector_env_class", VECTOR_ENV_CLASSES.values(), ids=VECTOR_ENV_CLASSES)
def test_records_under_reward_wrapper_hold_raw_returns(vector_env_class, autoreset_mode):
    env = vector_wrappers.RecordEpisodeStatistics(create_counter_vector_env(autoreset_mode, vector_env_class))
    with closing(env):
        model = A2C("MlpPolicy", vector_wrappers.ClipReward(env, 0, 1)).learn(60)
    assert get_logged_episodes(model) == COUNTER_EPISODES


class OptionsRecorder(gym.Wrapper):
    def __init__(self, env_index):
        super().__init__(IndexedEnv(env_index))
        self.received_options = []

    def reset(self, *, seed=None, options=None):
        self.received_options.append(options)
        return self.env.reset(seed=seed, options=options)


@pytest.mark.parametrize("vector_env_class", VECTOR_ENV_CLASSES.values(), ids=VECTOR_ENV_CLASSES)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_autoreset_passes_none_as_options(vector_env_class, is_wrapped):
    autoreset_mode = AutoresetMode.DISABLED if is_wrapped else AutoresetMode.NEXT_STEP
    factories = [partial(OptionsRecorder, env_index) for env_index in range(2)]
    with closing(vector_env_class(factories, autoreset_mode=autoreset_mode)) as vector_env:
        env = GymVecEnv(VectorWrapper(vector_env) if is_wrapped else vector_env)
        env.reset()
        for _ in range(4):
            env.step(np.zeros(2, int))
        assert env.get_attr("received_options") == [[None] * 3, [None] * 2]


@pytest.mark.parametrize("vector_env_class", VECTOR_ENV_CLASSES.values(), ids=VECTOR_ENV_CLASSES)
def test_reset_options_may_differ_between_envs(vector_env_class):
    with closing(GymVecEnv(vector_env_class([partial(OptionsRecorder, 0)] * 3))) as env:
        env.set_options([{"t": 5}, {}, {"t": 7}])
        assert env.reset()[:, 1].tolist() == [5, 0, 7]
        assert [options[-1] for options in env.get_attr("received_options")] == [{"t": 5}, None, {"t": 7}]
        assert env.reset()[:, 1].tolist() == [0, 0, 0]


def test_vector_wrapper_requires_equal_reset_options():
    env = GymVecEnv(VectorWrapper(SyncVectorEnv(create_indexed_factories())))
    env.set_options({"t": 3})
    assert env.reset()[:, 1].tolist() == [3, 3, 3]
    env.set_options([{"t": 5}, {}, {}])
    with pytest.raises(ValueError, match="same reset options"):
        env.reset()


@pytest.mark.parametrize("autoreset_mode", AutoresetMode)
def test_info_keywords_are_written_to_monitor_file(autoreset_mode):
    class LengthInfoEnv(IndexedEnv):
        def step(self, action):
            return *super().step(action)[:4], {"step_count": self.t}

    vector_env = SyncVectorEnv([partial(LengthInfoEnv, index) for index in range(2)], autoreset_mode=autoreset_mode)
    model = A2C("MlpPolicy", GymVecEnv(vector_env, "log", info_keywords=["step_count"])).learn(8)
    rows = list(csv.DictReader(Path("log.monitor.csv").read_text().splitlines()[1:]))
    assert [int(row["step_count"]) for row in rows] == [2, 3, 2]
    assert [record["step_count"] for record in model.ep_info_buffer] == [2, 3, 2]


@pytest.mark.parametrize("wrapper", [Monitor, partial(Monitor, allow_early_resets=False), EpisodicLifeEnv])
def test_wrappers_inside_async_vector_env_are_detected(wrapper):
    with closing(GymVecEnv(AsyncVectorEnv([lambda: wrapper(IndexedEnv())], context="fork"))) as env:
        assert EnvStepper(env).can_reset_early == (wrapper is Monitor)
        assert env.env_is_wrapped(EpisodicLifeEnv) == [wrapper is EpisodicLifeEnv]


def test_async_vector_env_without_shared_memory_requires_same_step_mode():
    factories = [partial(CounterEnv, 0, (2,)), partial(CounterEnv, 0, (3,))]
    create_env = partial(AsyncVectorEnv, factories, shared_memory=False, context="fork")
    with closing(create_env()) as env, pytest.raises(ValueError, match="SAME_STEP"):
        GymVecEnv(env)
    with closing(create_env(autoreset_mode=AutoresetMode.SAME_STEP)) as env:
        assert get_logged_episodes(A2C("MlpPolicy", env).learn(60)) == {(2, 3), (3, 6)}


class TensorWrapper(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        obs, info = self.env.reset(seed=seed, options=options and {"reset_mask": options["reset_mask"].numpy()})
        return torch.tensor(obs), info

    def step(self, actions):
        obs, *arrays, info = self.env.step(actions.numpy())
        return torch.tensor(obs, requires_grad=True), *map(torch.tensor, arrays), info | {"cost": torch.ones(3)}


@pytest.mark.parametrize("autoreset_mode", AutoresetMode)
def test_tensor_env_trains_like_array_env(algorithm, autoreset_mode):
    def train(wrapper_class):
        env = wrapper_class(create_counter_vector_env(autoreset_mode))
        return get_weights(algorithm("MlpPolicy", env, seed=0).learn(90))

    assert_array_equal(train(TensorWrapper), train(VectorWrapper))


FRAME = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)


class MultiAgentVectorEnv(VectorEnv):
    """Two agents in one game of three steps, with the interface of SuperSuit's vector envs."""

    num_envs = 2
    observation_space = spaces.Box(0, 3, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.zeros((2, 1)), [{}, {}]

    def step(self, actions):
        self.t = (self.t + 1) % 3
        infos = [{} if self.t else {"terminal_observation": np.float32([3])} for _ in range(2)]
        return np.full((2, 1), self.t), np.ones(2), np.zeros(2, np.uint8), np.full(2, not self.t, np.uint8), infos

    def render(self):
        return FRAME

    def env_is_wrapped(self, wrapper_class):
        return [False, False]


class MultiAgentAdapter(VecEnvWrapper):
    def __init__(self, venv):
        self.venv = venv
        self.num_envs = venv.num_envs
        self.render_mode = venv.render_mode
        self.observation_space = venv.observation_space
        self.action_space = venv.action_space

    def reset(self):
        return self.venv.reset()[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        obs, rewards, terminated, truncated, infos = self.venv.step(self.actions)
        return obs, rewards, terminated | truncated, infos

    def env_is_wrapped(self, wrapper_class, indices=None):
        return self.venv.env_is_wrapped(wrapper_class)

    def get_attr(self, attr_name, indices=None):
        return [getattr(self.venv, attr_name)] * self.num_envs

    def getattr_recursive(self, name):
        raise AttributeError(name)

    def getattr_depth_check(self, name, already_found):
        return None


class SB3VecEnvWrapper(MultiAgentAdapter):
    """Has the name of SuperSuit's adapter."""


with_optional_monitor = pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor], ids=["none", "monitor"])


@with_optional_monitor
def test_custom_multi_agent_adapter_trains(algorithm, wrap):
    assert algorithm("MlpPolicy", wrap(MultiAgentAdapter(MultiAgentVectorEnv()))).learn(30).num_timesteps >= 30


@with_optional_monitor
def test_supersuit_env_reports_truncations(algorithm, wrap):
    def record_last_observations(_):
        batch = model.rollout_buffer.batch
        last_observations.update(batch.last_observations[batch.truncated, 0])

    last_observations = set()
    model = algorithm("MlpPolicy", wrap(SB3VecEnvWrapper(MultiAgentVectorEnv())), seed=0)
    model.learn(30, HookCallback(on_rollout_end=record_last_observations))
    assert last_observations == {3}
    assert get_logged_episodes(model) == {(3, 3)}


@with_optional_monitor
@pytest.mark.parametrize("render_mode", ["rgb_array", None])
def test_supersuit_env_renders_one_frame(wrap, render_mode):
    env = A2C("MlpPolicy", wrap(SB3VecEnvWrapper(MultiAgentVectorEnv(render_mode)))).get_env()
    assert_allclose(env.render(), FRAME)
    assert_allclose(env.get_images(), [FRAME])
