"""Compare named candidates over envs and seeds. Only ``run_benchmark`` imports RL Zoo, when it is called."""

from sb3_pg.extras import import_extra

import_extra("pandas", "zoo")

from sb3_pg.benchmark.api import run_benchmark  # noqa: E402
from sb3_pg.benchmark.report import BenchmarkReport  # noqa: E402
from sb3_pg.benchmark.statistics import (  # noqa: E402
    compute_aggregates,
    compute_improvement_interval,
    compute_improvement_probability,
    compute_performance_profiles,
)

__all__ = [
    "BenchmarkReport",
    "compute_aggregates",
    "compute_improvement_interval",
    "compute_improvement_probability",
    "compute_performance_profiles",
    "run_benchmark",
]
