"""Measures functions side by side, and prints Markdown tables."""

import statistics
import time
from collections.abc import Callable
from typing import Any

Measurement = Callable[[], float]


def measure_interleaved(measurements: list[Measurement], round_count: int) -> list[float]:
    """The median result of each. They alternate, so that a change of the machine's load affects all of them."""
    rounds = [[measure() for measure in measurements] for _ in range(round_count)]
    return [statistics.median(results) for results in zip(*rounds, strict=True)]


def measure_ratios(measurements: list[Measurement], round_count: int) -> list[str]:
    """The first one's median result, and then the median of each other one's ratio to it within a round."""
    rounds = [[measure() for measure in measurements] for _ in range(round_count)]
    cells = [f"{statistics.median(results[0] for results in rounds):,.0f}"]
    for index in range(1, len(measurements)):
        ratio = statistics.median(results[index] / results[0] for results in rounds)
        cells.append(f"{ratio:.{1 if ratio >= 3 else 2}f}×")
    return cells


def measure_cpu_seconds(function: Callable[[], object], call_count: int = 1) -> float:
    """The mean CPU time of one call."""
    start = time.process_time()
    for _ in range(call_count):
        function()
    return (time.process_time() - start) / call_count


def measure_step_rate(
    model: Any, step_count: int, clock: Measurement = time.process_time, **learn_kwargs: Any
) -> float:
    """Steps for each second of ``clock`` in ``learn``, counting only those that were learned from."""
    start = clock()
    model.learn(step_count, **learn_kwargs)
    seconds = clock() - start
    model.get_env().close()
    return model.num_timesteps * (1 - model.logger.name_to_value["rollout/discarded_fraction"]) / seconds


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|---" + "|--:" * (len(cells) - 1) + "|")


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
