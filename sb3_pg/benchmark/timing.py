"""Training time, without evaluations and compilation."""

import math
import time

import numpy as np
from numba.core.event import Event, Listener

from sb3_pg.zoo.callbacks import ZooEvalCallback

#: Numba holds this lock while it compiles a kernel or loads one from its cache.
NUMBA_COMPILE_EVENT = "numba:compiler_lock"


class TrainingClock(Listener):
    """Wall time and the CPU time of this process. It starts paused, and pauses nest.

    As a Numba listener it pauses during compilation, which only the first run of each worker would pay for.
    """

    def __init__(self) -> None:
        self._pause_depth = 1
        self._elapsed = np.zeros(2)
        self._resumed_at = np.zeros(2)

    def pause(self) -> None:
        if self._pause_depth == 0:
            self._elapsed += _read_clocks() - self._resumed_at
        self._pause_depth += 1

    def resume(self) -> None:
        self._pause_depth -= 1
        self._resumed_at = _read_clocks()

    def get_times(self) -> dict[str, float]:
        """The times up to the last pause."""
        return dict(zip(("seconds", "cpu_seconds"), self._elapsed.tolist(), strict=True))

    def on_start(self, event: Event) -> None:
        self.pause()

    def on_end(self, event: Event) -> None:
        self.resume()


def _read_clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


class TimedEvalCallback(ZooEvalCallback):
    """Runs its clock during training, pauses it for each evaluation, and records the scores in ``curve``."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[arg-type]
        self.clock = TrainingClock()
        self.curve: list[dict[str, float]] = []
        self.is_finished = False

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self.clock.resume()

    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq:
            return True
        self.clock.pause()
        self.last_mean_reward = math.nan  # Stays NaN past total_timesteps, where there is no evaluation.
        continue_training = super()._on_step()
        if not math.isnan(self.last_mean_reward):
            self.curve.append({"steps": self.num_timesteps, "score": self.last_mean_reward, **self.clock.get_times()})
        self.clock.resume()
        return continue_training

    def _on_training_end(self) -> None:
        self.clock.pause()
        self.is_finished = True
