"""Schedules for the learning rates, ``ent_coef`` and ``target_kl``."""

from collections.abc import Callable
from dataclasses import dataclass

from sb3_pg import validation


@dataclass(frozen=True)
class LinearDecay:
    """Falls from ``start`` to 0 over a call to ``learn``. In YAML: ``lin_<start>``."""

    start: float

    def __call__(self, progress_remaining: float) -> float:
        return self.start * progress_remaining


@dataclass(frozen=True)
class UpdateDecay:
    """``start / (1 + n / updates) ** power`` after the model's nth update, however ``learn`` is called."""

    start: float
    updates: float
    power: float = 0.5

    def __post_init__(self) -> None:
        validation.validate_number("UpdateDecay's updates", self.updates, positive=True)
        validation.validate_number("UpdateDecay's power", self.power)

    def __call__(self, progress_remaining: float, n_updates: int = 0) -> float:
        return self.start / (1 + n_updates / self.updates) ** self.power


#: A number, or a function of SB3's progress remaining, which falls from 1 to 0.
Schedule = float | Callable[[float], float]


def evaluate_schedule(schedule: Schedule, progress_remaining: float, update_count: int) -> float:
    if isinstance(schedule, UpdateDecay):
        return schedule(progress_remaining, update_count)
    return float(schedule(progress_remaining) if callable(schedule) else schedule)
