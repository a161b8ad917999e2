"""What counts as training time."""

import time

import gymnasium as gym
import numba
import pytest
from numba.core.event import install_listener
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import REINFORCE
from sb3_pg.benchmark.timing import NUMBA_COMPILE_EVENT, TimedEvalCallback, TrainingClock


@pytest.fixture
def cpu_times(monkeypatch):
    """The CPU clock reads the sum of this list."""
    durations = []
    monkeypatch.setattr(time, "process_time", lambda: sum(durations))
    return durations


def test_training_time_excludes_evaluations(cpu_times):
    def create_env(step_seconds):
        env = gym.make("Pendulum-v1", max_episode_steps=20)
        return gym.wrappers.TransformReward(env, lambda reward: cpu_times.append(step_seconds) or reward)

    evaluation = TimedEvalCallback(make_vec_env(lambda: create_env(1000)), eval_freq=6, n_eval_episodes=1, verbose=0)
    REINFORCE("MlpPolicy", create_env(1), n_episodes=1, backend="torch").learn(15, evaluation)
    assert [(point["steps"], point["cpu_seconds"]) for point in evaluation.curve] == [(6, 6), (12, 12)]
    assert evaluation.clock.get_times()["cpu_seconds"] == 20


def test_numba_pauses_the_clock_while_it_compiles(cpu_times):
    def increment(value):
        return value + 1

    @numba.extending.overload(increment)
    def compile_increment(value):
        cpu_times.append(1000)
        return lambda value: value + 1

    clock = TrainingClock()
    with install_listener(NUMBA_COMPILE_EVENT, clock):
        clock.resume()
        cpu_times.append(1)
        numba.njit(lambda value: increment(value))(1)
        cpu_times.append(2)
        clock.pause()
    assert 1000 in cpu_times
    assert clock.get_times()["cpu_seconds"] == 3
