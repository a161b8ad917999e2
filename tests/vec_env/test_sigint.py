"""Env subprocesses survive a SIGINT during ``learn``, and handle it as before afterwards."""

import multiprocessing
import os
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_pg.vec_env import GymVecEnv, conversion
from sb3_pg.vec_env.conversion import ignore_sigint_in_subprocesses, uses_subprocesses

ACTIONS = np.zeros(2, int)


class SignalEnv(gym.Wrapper):
    """Reports its SIGINT handler, and steps only while ``may_step`` is set."""

    def __init__(self, may_step=None):
        super().__init__(gym.make("CartPole-v1"))
        self.may_step = may_step

    def install_handler(self):
        signal.signal(signal.SIGINT, exit_on_signal)

    def get_handler_name(self):
        handler = signal.getsignal(signal.SIGINT)
        return getattr(handler, "name", None) or handler.__name__

    def step(self, action):
        self.may_step.wait()
        return self.env.step(action)


def exit_on_signal(*_):
    os._exit(1)


@pytest.fixture
def may_step():
    event = multiprocessing.get_context("fork").Event()
    event.set()
    return event


@pytest.fixture(params=["subproc", "async"])
def container(request, may_step):
    factories = [lambda: SignalEnv(may_step)] * 2
    if request.param == "subproc":
        container = SubprocVecEnv(factories, "fork")
    else:
        container = AsyncVectorEnv(factories, context="fork")
    yield container
    for process in container.processes:
        process.kill()
        process.join()
    container.closed = True


@pytest.fixture
def env(container):
    env = VecNormalize(container if isinstance(container, SubprocVecEnv) else GymVecEnv(VectorWrapper(container)))
    env.env_method("install_handler")
    env.reset()
    return env


def test_subprocesses_ignore_sigint_only_inside_context(env, container):
    assert uses_subprocesses(env)
    with ignore_sigint_in_subprocesses(env):
        with ignore_sigint_in_subprocesses(env):
            pass
        assert env.env_method("get_handler_name") == ["SIG_IGN"] * 2
        for process in container.processes:
            os.kill(process.pid, signal.SIGINT)
        assert not env.step(ACTIONS)[2].any()
    assert env.env_method("get_handler_name") == ["exit_on_signal"] * 2


def test_outstanding_reply_is_discarded_on_exit(env, container):
    with pytest.raises(KeyboardInterrupt), ignore_sigint_in_subprocesses(env):
        container.step_async(ACTIONS)
        raise KeyboardInterrupt
    assert env.env_method("get_handler_name") == ["exit_on_signal"] * 2
    assert env.reset().shape == (2, 4)


def test_exit_does_not_wait_for_blocked_subprocess(env, container, may_step, monkeypatch):
    monkeypatch.setattr(conversion, "REPLY_TIMEOUT_SECONDS", 0)
    with ignore_sigint_in_subprocesses(env):
        may_step.clear()
        container.step_async(ACTIONS)
    may_step.set()
    with ignore_sigint_in_subprocesses(env):
        assert env.reset().shape == (2, 4)
    assert env.env_method("get_handler_name") == ["exit_on_signal"] * 2


def test_exit_tolerates_dead_subprocess(env, container):
    with ignore_sigint_in_subprocesses(env):
        container.processes[1].kill()
    os.kill(container.processes[0].pid, signal.SIGINT)
    container.processes[0].join(30)
    assert container.processes[0].exitcode == 1


def test_envs_in_this_process_are_unaffected():
    handler = signal.getsignal(signal.SIGINT)
    for env in (DummyVecEnv([SignalEnv]), GymVecEnv(SyncVectorEnv([SignalEnv]))):
        assert not uses_subprocesses(env)
        with ignore_sigint_in_subprocesses(env):
            assert signal.getsignal(signal.SIGINT) is handler
