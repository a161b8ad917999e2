"""Training runs in worker processes, or in this one."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import NamedTuple

from loky import ProcessPoolExecutor

from sb3_pg.benchmark.runs import Run
from sb3_pg.benchmark.storage import create_staging_directory
from sb3_pg.benchmark.training import train_run
from sb3_pg.parallel import isolate_global_state
from sb3_pg.parallel.pool import SINGLE_THREAD_VARIABLES

#: A worker whose parent was killed exits after this long without a run.
IDLE_TIMEOUT_SECONDS = 10


class Outcome(NamedTuple):
    run: Run
    staging_directory: Path
    error: str | None


def train_in_process(runs: Iterable[Run], output_directory: Path) -> Generator[Outcome, None, None]:
    with isolate_global_state():
        for run in runs:
            staging_directory = create_staging_directory(output_directory, run.key)
            yield Outcome(run, staging_directory, train_run(run, staging_directory))


def train_on_workers(runs: Iterable[Run], output_directory: Path, worker_count: int) -> Generator[Outcome, None, None]:
    """Yield each run's outcome as it ends. Closing the generator kills the workers that are still training.

    A worker trains many runs, because importing torch and Numba takes seconds. Each worker has an executor of its own,
    so that a crash fails only its run.
    """
    queue = deque(runs)
    idle_executors: list[ProcessPoolExecutor] = []
    active: dict[Future, tuple[ProcessPoolExecutor, Run, Path]] = {}
    try:
        while queue or active:
            while queue and len(active) < worker_count:
                run = queue.popleft()
                staging_directory = create_staging_directory(output_directory, run.key)
                executor = idle_executors.pop() if idle_executors else _create_executor()
                active[executor.submit(train_run, run, staging_directory)] = (executor, run, staging_directory)
            for future in wait(active, return_when=FIRST_COMPLETED).done:
                executor, run, staging_directory = active.pop(future)
                if crash := future.exception():
                    executor.shutdown(kill_workers=True)
                    yield Outcome(run, staging_directory, f"{type(crash).__name__}: {' '.join(str(crash).split())}")
                else:
                    idle_executors.append(executor)
                    yield Outcome(run, staging_directory, future.result())
    finally:
        for executor, _, _ in active.values():
            executor.shutdown(kill_workers=True)
        for executor in idle_executors:
            executor.shutdown()


def _create_executor() -> ProcessPoolExecutor:
    # Loky sends functions from a script or notebook by value, and does not run the script again in the worker.
    return ProcessPoolExecutor(max_workers=1, timeout=IDLE_TIMEOUT_SECONDS, env=SINGLE_THREAD_VARIABLES)
