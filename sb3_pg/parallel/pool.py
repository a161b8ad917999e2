"""Distributes a task's episodes over an executor, and resubmits those that are lost."""

import math
import os
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Executor, Future, wait
from dataclasses import replace

import loky

from sb3_pg.parallel import tasks
from sb3_pg.parallel.episode_runner import EpisodeResult, RunnerSetup
from sb3_pg.parallel.tasks import Task, TaskFailure
from sb3_pg.rollout.groups import EpisodeKey

#: Short episodes are combined until a task takes this long, so that messages are a small part of its time.
TARGET_TASK_SECONDS = 0.02
#: The number of tasks in a round is at most this until the duration of an episode is known.
MAX_INITIAL_TASK_COUNT = 256
#: Training stops when one task has been lost this many times.
MAX_ATTEMPTS = 5
#: After this long with no result, the pool checks that the executor still accepts tasks.
POLL_TIMEOUT_SECONDS = 5.0
#: The environment variables of a worker process, which shares the cores with the other workers.
SINGLE_THREAD_VARIABLES = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class WorkerPool:
    """Runs tasks on the user's ``executor``, or else on ``n_workers`` local processes that it owns."""

    def __init__(self, n_workers: int | None, executor: Executor | None) -> None:
        self._n_workers = n_workers
        self._owns_executor = executor is None
        self._executor = self._create_local_executor() if executor is None else executor
        #: Each task, and the number of its attempts that were lost.
        self._pending: dict[Future, tuple[Task, int]] = {}
        self._seconds_per_episode: float | None = None

    def run_episodes(self, task: Task, setup: RunnerSetup, previous_step_count: int) -> list[EpisodeResult]:
        """The episodes of ``task`` in order. Lost ones are run again, since dropping them would favour fast ones.

        :param setup: For workers that have not cached it.
        :param previous_step_count: The number of steps that the batch has already.
        """
        results: dict[EpisodeKey, EpisodeResult] = {}
        step_count = previous_step_count
        total_seconds = 0.0
        try:
            for subtask in self._split_task(task):
                self._submit_task(subtask, lost_count=0)
            while self._pending:
                for future in self._wait_for_futures():
                    subtask, lost_count = self._pending.pop(future)
                    try:
                        outcome = future.result()
                    except (Exception, CancelledError) as error:
                        lost_count += 1
                        if lost_count == MAX_ATTEMPTS:
                            raise _create_lost_task_error(error) from error
                        outcome = None
                    if outcome is None:
                        self._submit_task(replace(subtask, setup=setup), lost_count)
                    elif isinstance(outcome, TaskFailure):
                        outcome.raise_error()
                    else:
                        results.update(zip(subtask.keys, outcome.episodes, strict=True))
                        total_seconds += outcome.duration_seconds
                        step_count += sum(len(episode.batch) for episode in outcome.episodes)
                        task.limit.memory.check(step_count, "n_episodes or n_steps")
        except BaseException:
            self._cancel_pending_tasks()
            raise
        self._seconds_per_episode = total_seconds / len(task.keys) or None
        return [results[key] for key in task.keys]

    def close(self) -> None:
        if self._owns_executor:
            self._executor.shutdown()

    def _split_task(self, task: Task) -> list[Task]:
        episode_count = len(task.keys)
        if self._seconds_per_episode is None:
            episodes_per_task = episode_count / MAX_INITIAL_TASK_COUNT
        else:
            episodes_per_task = TARGET_TASK_SECONDS / self._seconds_per_episode
        min_task_count = min(self._n_workers or 1, episode_count)
        task_count = max(math.ceil(episode_count / max(episodes_per_task, 1)), min_task_count)
        offsets = [index * episode_count // task_count for index in range(task_count + 1)]
        return [replace(task, keys=task.keys[offsets[index] : offsets[index + 1]]) for index in range(task_count)]

    def _wait_for_futures(self) -> set[Future]:
        done = wait(self._pending, POLL_TIMEOUT_SECONDS, FIRST_COMPLETED).done
        if not done and not self._owns_executor:
            # Once Dask has lost its scheduler, it leaves its futures pending but rejects new tasks.
            self._submit_to_executor(None)
        return done

    def _submit_task(self, task: Task, lost_count: int) -> None:
        self._pending[self._submit_to_executor(task)] = (task, lost_count)

    def _submit_to_executor(self, task: Task | None) -> Future:
        try:
            return self._executor.submit(tasks.run_task, task)
        except Exception as error:
            if not (self._owns_executor and isinstance(error, BrokenExecutor)):
                self._pending.clear()  # This executor cannot cancel them.
                raise RuntimeError(f"The executor accepts no more tasks. Is its scheduler down? {error!r}") from error
        self._executor.shutdown()
        self._executor = self._create_local_executor()
        return self._executor.submit(tasks.run_task, task)

    def _create_local_executor(self) -> Executor:
        return loky.ProcessPoolExecutor(
            self._n_workers,
            initializer=tasks.initialize_local_worker,
            initargs=(os.getpid(),),
            env=SINGLE_THREAD_VARIABLES,
        )

    def _cancel_pending_tasks(self) -> None:
        if self._owns_executor and self._pending:
            # loky fails these futures itself, and prints an InvalidStateError for any that was cancelled before.
            self._executor.shutdown(kill_workers=True)  # type: ignore[call-arg]
            self._executor = self._create_local_executor()
        for future in self._pending:
            future.cancel()
        self._pending.clear()


def _create_lost_task_error(last_error: BaseException) -> RuntimeError:
    return RuntimeError(
        f"The same episodes were lost {MAX_ATTEMPTS} times. Does the env crash its process, is sb3-pg missing "
        f"on the workers, or is the scheduler down? The last error: {last_error!r}"
    )
