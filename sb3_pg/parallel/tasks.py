"""The code that runs on a worker: some episodes of one batch, on a runner that is cached for the next task."""

import os
import pickle
import signal
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.util import Finalize

import cloudpickle

from sb3_pg.parallel.episode_runner import EpisodeResult, EpisodeRunner, RunnerSetup, isolate_global_state
from sb3_pg.rollout.groups import EpisodeKey
from sb3_pg.rollout.stop_conditions import EpisodeLimit

#: A cluster outlives its clients, so a worker caches the runners of only this many setups.
MAX_CACHED_SETUPS = 8
#: How often a local worker checks that its parent process still exists.
PARENT_POLL_INTERVAL_SECONDS = 0.5
#: By setup id, least recently used first.
_idle_runners: OrderedDict[str, list[EpisodeRunner]] = OrderedDict()
_idle_runners_lock = threading.Lock()


@dataclass(frozen=True)
class StateCheckRequest:
    """The arguments of ``EpisodeRunner.check_cross_episode_state``, which is called after the episode ``key``."""

    key: EpisodeKey
    episodes_per_env: float
    is_thorough: bool


@dataclass(frozen=True)
class Task:
    setup_id: str
    #: Omitted once the workers are likely to have cached it.
    setup: RunnerSetup | None
    #: From ``pickle_state``, which runs once for the whole batch.
    pickled_state: bytes
    batch_seed: int
    limit: EpisodeLimit
    keys: Sequence[EpisodeKey] = ()
    state_check: StateCheckRequest | None = None


@dataclass
class TaskResult:
    episodes: list[EpisodeResult]
    duration_seconds: float


@dataclass
class TaskFailure:
    """An exception of the env or the policy. It is returned and not raised, to distinguish it from a lost worker."""

    pickled_error: bytes
    traceback: str

    def raise_error(self) -> None:
        cause = RuntimeError(f"A worker's episode failed:\n\n{self.traceback}")
        try:
            error = pickle.loads(self.pickled_error)
        except Exception:
            raise cause from None
        raise error from cause


def run_episodes(runner: EpisodeRunner, task: Task, previous_step_count: int = 0) -> list[EpisodeResult]:
    """Call it inside ``isolate_global_state``. The batch is known to have ``previous_step_count`` steps already."""
    runner.load_state(task.pickled_state)
    check = task.state_check
    step_count = previous_step_count
    episodes = []
    for key in task.keys:
        episode = runner.run_episode(task.batch_seed, key, task.limit)
        episodes.append(episode)
        step_count += len(episode.batch)
        task.limit.memory.check(step_count, "n_episodes or n_steps")
        if check is not None and check.key == key:
            runner.check_cross_episode_state(key, task.limit, check.episodes_per_env, check.is_thorough)
    return episodes


def run_task(task: Task | None) -> TaskResult | TaskFailure | None:
    """The executor's entry point. Returns ``None`` if the task has to be sent again with its setup."""
    if task is None:
        return None
    runner = _acquire_runner(task.setup_id)
    try:
        with isolate_global_state():
            if runner is None:
                if task.setup is None:
                    return None
                runner = EpisodeRunner(task.setup, has_peers=True)
            start_time = time.perf_counter()
            episodes = run_episodes(runner, task)
    except Exception as error:
        pickled_error = b""
        with suppress(Exception):
            pickled_error = cloudpickle.dumps(error)
        return TaskFailure(pickled_error, traceback.format_exc())
    _release_runner(task.setup_id, runner)
    return TaskResult(episodes, time.perf_counter() - start_time)


def _acquire_runner(setup_id: str) -> EpisodeRunner | None:
    with _idle_runners_lock:
        runners = _idle_runners.get(setup_id)
        return runners.pop() if runners else None


def _release_runner(setup_id: str, runner: EpisodeRunner) -> None:
    with _idle_runners_lock:
        _idle_runners.setdefault(setup_id, []).append(runner)
        _idle_runners.move_to_end(setup_id)
        expired_ids = list(_idle_runners)[:-MAX_CACHED_SETUPS]
    for expired_id in expired_ids:
        close_cached_runners(expired_id)


def close_cached_runners(setup_id: str) -> None:
    with _idle_runners_lock:
        runners = _idle_runners.pop(setup_id, [])
    for runner in runners:
        runner.close()


def _close_all_cached_runners() -> None:
    for setup_id in list(_idle_runners):
        close_cached_runners(setup_id)


def initialize_local_worker(parent_pid: int) -> None:
    """Leave SIGINT to the parent, close the envs on exit, and exit if the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Finalize(None, _close_all_cached_runners, exitpriority=1)

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_INTERVAL_SECONDS)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
