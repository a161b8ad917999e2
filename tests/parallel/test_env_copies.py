"""Workers run the user's env in its current state, or reject it with an error that names the cause."""

import csv
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, TimeLimit, TransformReward
from numpy.testing import assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecMonitor, VecNormalize

from sb3_pg import REINFORCE
from sb3_pg.diagnostics import gradient_variance
from sb3_pg.parallel import env_validation
from sb3_pg.parallel.snapshot import EnvSnapshot
from sb3_pg.vec_env import GymVecEnv
from tests.helpers import HookCallback, get_weights
from tests.vec_envs import create_subproc_env

pytestmark = pytest.mark.filterwarnings("ignore:.*render_mode='rgb_array'", "ignore:The environment is already wrapped")


class LevelEnv(gym.Env):
    """Four steps that each pay ``level``, and 10 more once ``bonus_threshold`` episodes have ended."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, bonus_threshold=10**9):
        self.level = 1.0
        self.bonus_threshold = bonus_threshold
        self.episode_count = 0
        self.action_log = []

    def set_level(self, level):
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.bonus = 10 * (self.episode_count >= self.bonus_threshold)
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        self.episode_count += self.t == 4
        self.action_log.append(action)
        return np.float32([self.t]), self.level + self.bonus, self.t == 4, False, {"step_count": self.t, "bonus": 7}


class UnpicklableEnv(LevelEnv):
    """Stores its level in a dict that also holds a lock."""

    def __init__(self, bonus_threshold=10**9):
        self.settings = {"lock": threading.Lock()}
        super().__init__(bonus_threshold)

    @property
    def level(self):
        return self.settings["level"]

    @level.setter
    def level(self, value):
        self.settings["level"] = value


gym.register("Level-v0", LevelEnv)


@pytest.fixture
def executor():
    """With an executor, copies of the env run the episodes."""
    with ThreadPoolExecutor(1) as executor:
        yield executor


@pytest.fixture(params=["live envs", "copies"])
def worker_arguments(request, executor):
    return {"executor": executor} if request.param == "copies" else {"n_workers": 0}


def get_returns(model):
    return [record["r"] for record in model.ep_info_buffer]


def increment_level(callback):
    env = callback.training_env
    env.env_method("set_level", env.get_attr("level")[0] + 1)


@pytest.mark.parametrize("env", ["Level-v0", LevelEnv, UnpicklableEnv])
def test_change_to_env_reaches_next_batch(env, worker_arguments):
    model = REINFORCE("MlpPolicy", env, n_episodes=2, **worker_arguments).learn(
        24, HookCallback(on_rollout_end=increment_level)
    )
    assert get_returns(model) == [4, 4, 8, 8, 12, 12]


@pytest.mark.parametrize("create_container", [create_subproc_env, partial(AsyncVectorEnv, context="fork")])
def test_envs_in_subprocesses_are_copied_with_their_wrappers_in_order(create_container, monkeypatch):
    def create_env():
        env = TransformReward(TimeLimit(LevelEnv(), 3), lambda reward: reward + 1)
        return TransformReward(env, lambda reward: 2 * reward)

    for module in (gym.wrappers, gym.wrappers.common):  # As importing the Zoo does.
        monkeypatch.setattr(module, "TimeLimit", type("PatchedTimeLimit", (TimeLimit,), {}))
    with closing(create_container([create_env] * 2)) as env:
        model = REINFORCE("MlpPolicy", env, n_episodes=2, n_workers=0).learn(
            12, HookCallback(on_rollout_end=increment_level)
        )
    assert get_returns(model) == [12, 12, 18, 18]


def test_episodes_are_written_to_monitor_file_of_subprocess():
    with closing(make_vec_env(LevelEnv, monitor_dir="logs", vec_env_cls=create_subproc_env)) as env:
        REINFORCE("MlpPolicy", env, n_episodes=3, n_workers=0).learn(1)
    assert load_results("logs").r.tolist() == [4] * 3


def test_each_episode_is_written_to_monitor_file_once(worker_arguments):
    REINFORCE("MlpPolicy", make_vec_env(LevelEnv, 2, monitor_dir="logs"), n_episodes=3, **worker_arguments).learn(24)
    assert load_results("logs").r.tolist() == [4] * 6


def read_monitor_column(path, column):
    return [row[column] for row in csv.DictReader(Path(path).read_text().splitlines()[1:])]


def test_each_monitor_writes_its_own_info_keywords(worker_arguments):
    container = make_vec_env(LevelEnv, monitor_dir="single", monitor_kwargs={"info_keywords": ("bonus",)})
    env = VecMonitor(container, "vector", info_keywords=("step_count",))
    model = REINFORCE("MlpPolicy", env, n_episodes=2, **worker_arguments).learn(1)
    assert read_monitor_column("vector.monitor.csv", "step_count") == ["4", "4"]
    assert read_monitor_column("single/0.monitor.csv", "bonus") == ["7", "7"]
    assert [record["step_count"] for record in model.ep_info_buffer] == [4, 4]


def test_gym_vec_env_writes_its_info_keywords(worker_arguments):
    env = GymVecEnv(SyncVectorEnv([LevelEnv]), "vector", info_keywords=("step_count",))
    REINFORCE("MlpPolicy", env, n_episodes=2, **worker_arguments).learn(1)
    assert read_monitor_column("vector.monitor.csv", "step_count") == ["4", "4"]


def test_unpicklable_env_is_rejected_unless_factory_is_given():
    with pytest.raises(ValueError, match=r"cannot be pickled.*_thread\.lock.*function that makes the env"):
        REINFORCE("MlpPolicy", UnpicklableEnv(), n_workers=0).learn(1)
    assert get_returns(REINFORCE("MlpPolicy", UnpicklableEnv, n_episodes=1, n_workers=0).learn(1)) == [4]


def test_unpicklable_env_in_subprocess_is_rejected_and_survives():
    with closing(create_subproc_env([UnpicklableEnv])) as env:
        with pytest.raises(ValueError, match=r"SubprocVecEnv cannot be pickled.*lock"):
            REINFORCE("MlpPolicy", env, n_workers=0).learn(1)
        assert env.get_attr("level") == [1]


def test_container_with_custom_step_is_rejected():
    class DoublingVecEnv(DummyVecEnv):
        def step_wait(self):
            obs, rewards, dones, infos = super().step_wait()
            return obs, 2 * rewards, dones, infos

    with pytest.raises(ValueError, match="DoublingVecEnv cannot be split"):
        REINFORCE("MlpPolicy", DoublingVecEnv([LevelEnv]), n_workers=0).learn(1)


def test_copy_keeps_edited_mujoco_model():
    pytest.importorskip("mujoco")
    env = gym.make("Hopper-v5")
    env.unwrapped.model.opt.gravity[2] = -1.62
    copy = EnvSnapshot.from_env(env, None).restore()
    env.reset(seed=0)
    copy.reset(seed=0)
    assert_array_equal(copy.step(np.ones(3, np.float32))[0], env.step(np.ones(3, np.float32))[0])
    assert copy.unwrapped.model.opt.gravity[2] == -1.62


def test_copy_of_box2d_env_keeps_its_attributes(executor):
    def train(gravity, **worker_arguments):
        env = gym.make("LunarLander-v3", max_episode_steps=20)
        env.unwrapped.gravity = gravity
        return get_returns(REINFORCE("MlpPolicy", env, n_episodes=2, seed=0, **worker_arguments).learn(80))

    pytest.importorskip("Box2D")
    expected = train(-2, n_workers=0)
    assert train(-2, executor=executor) == expected
    assert train(-10, executor=executor) != expected


def test_edited_box2d_world_is_rejected(executor):
    pytest.importorskip("Box2D")
    env = gym.make("BipedalWalker-v3", max_episode_steps=20)
    model = REINFORCE("MlpPolicy", env, n_episodes=2, seed=0, executor=executor).learn(80)
    env.unwrapped.world.gravity = (0, -2)
    with pytest.raises(ValueError, match=r"BipedalWalker\.world"):
        model.learn(1)


def test_edited_emulator_is_rejected_unless_reset_makes_the_edit(executor, monkeypatch):
    class RepeatActionsOnReset(gym.Wrapper):
        def reset(self, **kwargs):
            self.unwrapped.ale.setFloat("repeat_action_probability", 1.0)
            return self.env.reset(**kwargs)

    monkeypatch.setattr(env_validation, "REPEAT_COUNT", 1)
    gym.register_envs(pytest.importorskip("ale_py"))
    env = gym.make("ALE/Breakout-v5", obs_type="ram", max_episode_steps=5)
    env.unwrapped.ale.setFloat("repeat_action_probability", 1.0)
    with pytest.raises(ValueError, match=r"AtariEnv\.ale.*reset method"):
        REINFORCE("MlpPolicy", env, n_episodes=1, executor=executor).learn(1)
    assert (
        REINFORCE("MlpPolicy", RepeatActionsOnReset(env), n_episodes=1, executor=executor).learn(1).num_timesteps == 5
    )


def test_live_env_keeps_cross_episode_state():
    env = LevelEnv(bonus_threshold=3)
    model = REINFORCE("MlpPolicy", NormalizeObservation(env), n_episodes=2, n_workers=0)
    assert get_returns(model.learn(1)) == [4, 4]
    assert get_returns(model.learn(1)) == [4, 44]
    assert env.episode_count == 4
    assert model.get_env().get_attr("obs_rms")[0].mean[0] == pytest.approx(40 / 22, abs=0.01)


@pytest.mark.parametrize("env_class", [LevelEnv, UnpicklableEnv])
@pytest.mark.parametrize("is_normalized", [False, True])
def test_counter_is_rejected_once_it_affects_episodes_across_learn_calls(env_class, is_normalized, executor):
    model = REINFORCE("MlpPolicy", partial(env_class, bonus_threshold=10), n_episodes=3, executor=executor)
    if is_normalized:
        model.set_env(VecNormalize(model.get_env()))
    for _ in range(3):
        model.learn(1)
    expected_weights = get_weights(model)
    expected_rng_state = model._rng.bit_generator.state
    with pytest.raises(ValueError, match=rf"carries state.*{env_class.__name__}\.episode_count"):
        model.learn(1)
    assert_array_equal(get_weights(model), expected_weights)
    assert model._rng.bit_generator.state == expected_rng_state


def test_running_statistics_in_wrapper_are_rejected_until_frozen(executor):
    env = NormalizeObservation(LevelEnv())
    model = REINFORCE("MlpPolicy", env, executor=executor)
    with pytest.raises(ValueError, match="NormalizeObservation"):
        model.learn(1)
    env.update_running_mean = False
    assert set(get_returns(model.learn(1))) == {4}


class RewardDecayWrapper(VecEnvWrapper):
    """Halves the rewards after each episode."""

    scale = 1.0

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        obs, rewards, dones, infos = self.venv.step_wait()
        rewards = rewards * self.scale
        self.scale /= 1 + dones[0]
        return obs, rewards, dones, infos


def test_state_of_vec_env_wrapper_is_kept_with_live_envs_and_rejected_with_copies(executor):
    env = RewardDecayWrapper(make_vec_env(LevelEnv))
    REINFORCE("MlpPolicy", env, n_episodes=2, n_workers=0).learn(16)
    assert env.scale == 1 / 16
    with pytest.raises(ValueError, match=r"RewardDecayWrapper\.scale"):
        REINFORCE("MlpPolicy", env, n_episodes=2, executor=executor).learn(1)


class SeedIgnoringEnv(LevelEnv):
    def __init__(self, stores_generator):
        super().__init__()
        self.generator = np.random.default_rng(0) if stores_generator else None

    def reset(self, **kwargs):
        self.level = (self.generator or np.random.default_rng()).random()
        return super().reset(**kwargs)


@pytest.mark.parametrize("stores_generator", [True, False])
def test_copies_of_env_that_ignores_its_seed_repeat_no_episode(stores_generator, executor):
    model = REINFORCE("MlpPolicy", SeedIgnoringEnv(stores_generator), n_episodes=3, executor=executor)
    assert len({*get_returns(model.learn(24)), *get_returns(model.learn(24))}) == 12


def test_overridden_statistics_update_receives_the_rows(worker_arguments):
    class RunningMaximum(RunningMeanStd):
        def update(self, arr):
            self.mean = np.maximum(self.mean, arr.max(axis=0))

    env = VecNormalize(make_vec_env(LevelEnv))
    env.obs_rms = RunningMaximum(shape=(1,))
    REINFORCE("MlpPolicy", env, **worker_arguments).learn(1)
    assert env.obs_rms.mean.tolist() == [3]


def test_gradient_variance_uses_current_env_without_modifying_it():
    model = REINFORCE("MlpPolicy", UnpicklableEnv, seed=0)
    env = model.get_env().envs[0].unwrapped
    first_report = str(gradient_variance(model, 4))
    env.level = 5.0
    assert str(gradient_variance(model, 4)) != first_report
    assert env.episode_count == 0
    assert env.action_log == []
