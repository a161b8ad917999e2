"""The life cycle of the local worker processes."""

import multiprocessing
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from pathlib import Path

import loky
import psutil
import pytest
from numpy.testing import assert_array_equal

from sb3_pg import REINFORCE
from sb3_pg.parallel import pool
from tests.helpers import get_weights
from tests.parallel.envs import KillWorkerOnce, RaiseOnStep

TIMEOUT_SECONDS = 300


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def get_live_workers(monkeypatch):
    """Makes the pool fork its workers, which saves their imports. Yields a function that lists those still alive."""

    class RecordingContext(multiprocessing.context.ForkContext):
        def Process(self, target, args):
            processes.append(multiprocessing.context.ForkProcess(target=target, args=args))
            return processes[-1]

    def get_live_workers():
        assert processes
        return [process for process in processes if process.is_alive()]

    processes = []
    monkeypatch.setattr(loky, "ProcessPoolExecutor", partial(loky.ProcessPoolExecutor, context=RecordingContext()))
    return get_live_workers


def test_killed_worker_does_not_change_weights(tmp_path, get_live_workers):
    def train(n_workers):
        return get_weights(REINFORCE("MlpPolicy", KillWorkerOnce(marker_path), seed=0, n_workers=n_workers).learn(500))

    marker_path = tmp_path / "killed"
    expected = train(0)
    assert_array_equal(train(2), expected)
    assert marker_path.exists()
    assert not get_live_workers()


def test_env_exception_is_the_only_error(monkeypatch, get_live_workers):
    thread_errors = []
    monkeypatch.setattr(threading, "excepthook", thread_errors.append)
    with pytest.raises(KeyError, match="simulator failure"):
        REINFORCE("MlpPolicy", RaiseOnStep(), n_episodes=40, n_workers=1).learn(1)
    assert not thread_errors
    assert not get_live_workers()


def test_executor_without_scheduler_stops_training(monkeypatch):
    class DisconnectedExecutor(Executor):
        """As with Dask, the future that it returned stays pending, and it rejects further tasks."""

        is_closed = False

        def submit(self, *_):
            if self.is_closed:
                raise OSError("Client is closed")
            self.is_closed = True
            return Future()

    monkeypatch.setattr(pool, "POLL_TIMEOUT_SECONDS", 0)
    with pytest.raises(RuntimeError, match=r"scheduler.*Client is closed"):
        REINFORCE("MlpPolicy", "CartPole-v1", n_episodes=1, executor=DisconnectedExecutor()).learn(1)


# It has no __main__ guard, and an env class that exists only in the script, as in a notebook.
SCRIPT = """
import gc, os, pathlib
gc.disable()  # Collecting during imports is slow.
import gymnasium as gym
import sb3_pg
from loky.backend.context import set_start_method

class ReportWorker(gym.Wrapper):
    def reset(self, **kwargs):
        if os.getpid() != script_pid:
            pathlib.Path(f"{os.getpid()}.worker").touch()
        return self.env.reset(**kwargs)

script_pid = os.getpid()
model = sb3_pg.REINFORCE("MlpPolicy", ReportWorker(gym.make("CartPole-v1")), n_workers=1)
try:
    model.learn(10**9)
except KeyboardInterrupt:
    set_start_method("fork", force=True)  # The second worker needs no imports of its own.
    model.learn(10**9)
"""


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_for_new_worker(script, known_pids):
    def get_new_pids():
        assert script.poll() is None
        return {int(path.stem) for path in Path().glob("*.worker")} - known_pids

    wait_until(get_new_pids)
    (pid,) = get_new_pids()
    return psutil.Process(pid)


def test_workers_exit_after_sigint_and_after_parent_is_killed():
    Path("script.py").write_text(SCRIPT)
    script = subprocess.Popen(
        [sys.executable, "script.py"],
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        first_worker = wait_for_new_worker(script, set())
        script.send_signal(signal.SIGINT)
        second_worker = wait_for_new_worker(script, {first_worker.pid})
        assert not is_alive(first_worker)
    finally:
        script.kill()
        script.wait()
    wait_until(lambda: not is_alive(second_worker))
