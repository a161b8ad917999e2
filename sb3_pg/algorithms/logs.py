"""What an update adds to SB3's logger. The keys are explained in ``docs/logs.md``."""

from dataclasses import dataclass

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import explained_variance

from sb3_pg.optimization.updater import UpdateConfig, UpdateMetrics


@dataclass(slots=True)
class UpdateLog:
    """The results of an update, kept until they are logged: logging costs as much as one of A2C's updates."""

    metrics: UpdateMetrics
    config: UpdateConfig
    gamma: float
    targets: np.ndarray
    baselines: np.ndarray | None

    def record_losses(self, logger: Logger, update_count: int) -> None:
        logger.record("train/learning_rate", self.config.learning_rate)
        logger.record("train/n_updates", update_count, exclude="tensorboard")
        logger.record("train/policy_loss", self.metrics.loss_values.policy_loss)
        logger.record("train/entropy_loss", -self.metrics.loss_values.mean_entropy)
        if self.metrics.approx_kl is not None:
            logger.record("train/approx_kl", self.metrics.approx_kl)
        if self.config.vf_learning_rate is not None and self.baselines is not None:
            errors = self.targets - self.baselines
            logger.record("train/vf_learning_rate", self.config.vf_learning_rate)
            logger.record("train/value_loss", float(errors @ errors) / len(errors))

    def record_all(self, logger: Logger, update_count: int) -> None:
        self.record_losses(logger, update_count)
        logger.record("train/gamma", self.gamma)
        if self.baselines is not None and len(self.targets) > 1:
            logger.record("train/explained_variance", explained_variance(self.baselines, self.targets))
