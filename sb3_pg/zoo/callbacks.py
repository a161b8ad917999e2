"""The Zoo's evaluations, checkpoints and progress bar."""

import shutil
import sys
from pathlib import Path

from rl_zoo3.callbacks import TrialEvalCallback
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.utils import safe_mean
from tqdm import tqdm

from sb3_pg.zoo.config import ALGORITHMS
from sb3_pg.zoo.runs import BEST_STATISTICS_FILENAME

_RECENT_EPISODE_COUNT = 20
_BAR_INTERVAL_STEPS = 200
_PROGRESS_LINE_COUNT = 10


def _get_scheduled_timestep(callback: BaseCallback, first_timestep: int) -> int:
    """The scheduled timestep of this call. While some envs are paused, the model can be a few steps further."""
    if not isinstance(callback.model, tuple(ALGORITHMS.values())):
        return callback.num_timesteps
    return first_timestep + callback.n_calls * callback.model.n_envs


class ZooCheckpointCallback(CheckpointCallback):
    """Names each checkpoint after a multiple of ``--save-freq``, which ``--load-checkpoint`` takes."""

    def _on_training_start(self) -> None:
        self._first_timestep = self.num_timesteps

    def _on_step(self) -> bool:
        if self.n_calls % self.save_freq:
            return True
        self.num_timesteps = _get_scheduled_timestep(self, self._first_timestep)
        return super()._on_step()


class ZooEvalCallback(EvalCallback):
    """Evaluates up to ``total_timesteps``, and saves the best model's ``VecNormalize`` statistics beside it."""

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._first_timestep = self.num_timesteps
        self._total_timesteps = self.locals["total_timesteps"]

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        self.num_timesteps = _get_scheduled_timestep(self, self._first_timestep)
        # The last batch overshoots, and all_plots drops any run with fewer evaluations than another.
        if self.num_timesteps > self._total_timesteps and isinstance(self.model, tuple(ALGORITHMS.values())):
            return True
        previous_best_reward = self.best_mean_reward
        should_continue = super()._on_step()
        if self.best_mean_reward > previous_best_reward:
            self._save_best_statistics()
        return should_continue

    def _save_best_statistics(self) -> None:
        vec_normalize = self.model.get_vec_normalize_env()
        if vec_normalize is not None and self.best_model_save_path:
            vec_normalize.save(str(Path(self.best_model_save_path, BEST_STATISTICS_FILENAME)))


class ZooTrialEvalCallback(ZooEvalCallback, TrialEvalCallback):
    """The same for a trial of ``--optimize``."""


class ProgressCallback(BaseCallback):
    """A bar with the recent return. Where stdout is not a terminal, it prints ten lines instead."""

    _bar: tqdm | None = None

    def _on_training_start(self) -> None:
        self._first_timestep = self.num_timesteps
        self._total_timesteps = self.locals["total_timesteps"]
        self._interval = max(1, (self._total_timesteps - self._first_timestep) / _PROGRESS_LINE_COUNT)
        if sys.stdout.isatty():
            # Some terminals report a size of 0, at which tqdm would draw nothing.
            columns, rows = shutil.get_terminal_size()
            self._bar = tqdm(
                initial=self._first_timestep,
                total=self._total_timesteps,
                unit="step",
                file=sys.stdout,
                ncols=columns or 80,
                nrows=rows or 24,
            )
            self._interval = _BAR_INTERVAL_STEPS
        self.next_report_timestep = self._first_timestep + self._interval

    def _on_step(self) -> bool:
        if self.num_timesteps >= self.next_report_timestep:
            interval_count = (self.num_timesteps - self._first_timestep) // self._interval
            self.next_report_timestep = self._first_timestep + (interval_count + 1) * self._interval
            self._report_progress()
        return True

    def _report_progress(self) -> None:
        summary = format_recent_return(self.model)
        if self._bar is not None:
            self._bar.set_postfix_str(summary, refresh=False)
            self._bar.update(min(self.num_timesteps, self._total_timesteps) - self._bar.n)
        elif self.num_timesteps < self._total_timesteps:
            print(f"{self.num_timesteps:,} of {self._total_timesteps:,} steps, {summary}", flush=True)

    def _on_training_end(self) -> None:
        if self._bar is not None:
            self._bar.n = min(self.model.num_timesteps, self._total_timesteps)
            self._bar.close()


def format_recent_return(model: BaseAlgorithm) -> str:
    returns = [episode["r"] for episode in model.ep_info_buffer or ()][-_RECENT_EPISODE_COUNT:]
    return f"recent return {safe_mean(returns):,.2f}" if returns else "no finished episode"
