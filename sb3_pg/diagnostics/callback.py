"""Gradient variance in the training logs."""

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_pg import validation
from sb3_pg.diagnostics.report import VarianceReport
from sb3_pg.diagnostics.variance import gradient_variance
from sb3_pg.vec_env.conversion import EnvLike


class GradientVarianceCallback(BaseCallback):
    """Logs ``gradient_variance`` before the first batch, then about every ``every_n_steps`` env steps.

    Training is the same with and without it. ``reports`` keeps the results by time step.
    """

    model: OnPolicyAlgorithm

    def __init__(
        self, every_n_steps: int = 10_000, n_episodes: int = 64, env: EnvLike | None = None, verbose: int = 0
    ) -> None:
        super().__init__(verbose)
        validation.validate_count("every_n_steps", every_n_steps)
        validation.validate_count("n_episodes", n_episodes, 2)
        self.every_n_steps = every_n_steps
        self.n_episodes = n_episodes
        self.env = env
        self.reports: dict[int, VarianceReport] = {}

    def _on_training_start(self) -> None:
        self._next_timestep = self.model.num_timesteps

    def _on_rollout_start(self) -> None:
        steps = self.model.num_timesteps
        if steps < self._next_timestep:
            return
        self._next_timestep = (steps // self.every_n_steps + 1) * self.every_n_steps
        report = gradient_variance(self.model, self.n_episodes, env=self.env, seed=steps)
        self.reports[steps] = report
        for name, entry in report.items():
            self.logger.record(f"variance/{name}", entry.variance)
            self.logger.record(f"variance_low/{name}", entry.interval[0], exclude="stdout")
            self.logger.record(f"variance_high/{name}", entry.interval[1], exclude="stdout")
            self.logger.record(f"signal_to_noise/{name}", entry.signal_to_noise, exclude="stdout")
            self.logger.record(f"distance/{name}", entry.distance, exclude="stdout")
            self.logger.record(f"distance_error/{name}", entry.distance_error, exclude="stdout")
            self.logger.record(f"undiscounted_cosine/{name}", entry.undiscounted_cosine, exclude="stdout")
        self.logger.record("time/total_timesteps", steps, exclude="tensorboard")
        self.logger.dump(steps)
        if self.verbose:
            print(report)

    def _on_step(self) -> bool:
        return True
