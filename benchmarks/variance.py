"""Each estimator's variance and learning curve: ``python -m benchmarks.variance``."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.results_plotter import load_results, ts2xy

from benchmarks.costs import run_in_zoo
from benchmarks.timing import print_header, print_row
from sb3_pg.diagnostics import GradientVarianceCallback, VarianceReport
from sb3_pg.diagnostics.plotting import create_panels, format_ticks
from sb3_pg.diagnostics.report import plot_over_training
from sb3_pg.diagnostics.variance import ESTIMATORS

OUTPUT_DIRECTORY = Path("logs/variance")
BIN_COUNT = 10
STEP_COUNTS = {"CartPole-v1": 50_000, "Acrobot-v1": 100_000, "Hopper-v5": 150_000}
SEEDS = {"CartPole-v1": range(101, 106), "Acrobot-v1": range(101, 104), "Hopper-v5": [101]}
#: How each estimator is trained. The Monte Carlo ones keep their algorithm's config otherwise.
ESTIMATOR_FLAGS = {
    "total": "--algo reinforce -params returns:'total'",
    "to_go": "--algo reinforce",
    **{name: f"--algo reinforce_baseline -params baseline:'{name}'" for name in ESTIMATORS[2:6]},
    "td": "--algo a2c_td",
}


def measure_learning_curve(env_id: str, estimator: str, seed: int, callbacks: list) -> list[float]:
    """The mean return of the training episodes in each of ``BIN_COUNT`` equal parts of the run."""

    def learn(manager: Any, model: Any) -> list[float]:
        model.learn(STEP_COUNTS[env_id], callbacks)
        timesteps, returns = ts2xy(load_results(manager.save_path), "timesteps")
        bin_indices = np.minimum(BIN_COUNT * timesteps // STEP_COUNTS[env_id], BIN_COUNT - 1).astype(int)
        return [returns[bin_indices == index].mean() for index in range(BIN_COUNT)]

    return run_in_zoo(f"--env {env_id} --seed {seed} --verbose 0 --eval-freq -1 {ESTIMATOR_FLAGS[estimator]}", learn)


def draw_learning_curves(panel: Any, env_id: str) -> dict[int, VarianceReport]:
    """Returns the gradient variances over the first run with the estimator ``"value"``."""
    step_count = STEP_COUNTS[env_id]
    variance_callback = GradientVarianceCallback(step_count // 4, n_episodes=96)
    bin_centers = (np.arange(BIN_COUNT) + 0.5) * step_count / BIN_COUNT
    for index, name in enumerate(ESTIMATORS):
        curves = []
        for seed in SEEDS[env_id]:
            is_measured = name == "value" and seed == SEEDS[env_id][0]
            curves.append(measure_learning_curve(env_id, name, seed, [variance_callback] if is_measured else []))
        panel.plot(bin_centers, np.mean(curves, 0), color=f"C{index}", label=name)
    format_ticks(panel.xaxis)
    return variance_callback.reports


def print_variances(reports: dict[str, dict[int, VarianceReport]]) -> None:
    print_header("Env", "Steps", "Variance of `total`", *(f"`{name}`" for name in ESTIMATORS[1:]))
    for env_id, env_reports in reports.items():
        for timestep, report in env_reports.items():
            reference, *variances = (report[name].variance for name in ESTIMATORS)
            # If every episode earns the same, a baseline can leave no variance at all.
            ratios = [f"{reference / variance:,.1f}×" if variance else "∞" for variance in variances]
            print_row(env_id, f"{timestep:,}", f"{reference:.2g}", *ratios)


if __name__ == "__main__":
    torch.set_num_threads(1)
    env_ids = list(STEP_COUNTS)
    curves_path = OUTPUT_DIRECTORY / "estimator_curves.png"
    with create_panels(env_ids, [curves_path], "Env steps", "Training episodes' reward") as panels:
        reports = {env_id: draw_learning_curves(panel, env_id) for panel, env_id in zip(panels, env_ids, strict=True)}
    plot_over_training(reports, OUTPUT_DIRECTORY / "variance.png")
    print_variances(reports)
