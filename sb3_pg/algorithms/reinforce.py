"""REINFORCE with no baseline."""

from concurrent.futures import Executor
from typing import ClassVar

import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_pg import validation
from sb3_pg.algorithms.arguments import build_textbook, documented, with_an_episode_for_each_env
from sb3_pg.algorithms.episodic import EpisodicPolicyGradient
from sb3_pg.backends import ExtraLoss
from sb3_pg.estimators import Estimator, ReturnToGo, TotalReturn
from sb3_pg.estimators.targets import EstimatorFunction
from sb3_pg.optimization.schedules import Rate, UpdateDecay
from sb3_pg.rollout.stop_conditions import MAX_BATCH_BYTES
from sb3_pg.vec_env.conversion import EnvLike


@documented
class REINFORCE(EpisodicPolicyGradient):
    """Learns from whole episodes. The target is the return, and there is no baseline.

    θ ← θ + β · Σₜ uₜ · ∇log π(aₜ|sₜ), averaged over the episodes of a batch.
    """

    algorithm = "REINFORCE"
    has_baseline = False
    default_policy_kwargs: ClassVar = {"activation_fn": nn.ReLU, "log_std_init": -0.7}
    returns: str

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: EnvLike,
        learning_rate: Rate = UpdateDecay(1e-3, 200),
        *,
        returns: str = "to_go",
        n_episodes: int | None = None,
        n_steps: int | None = None,
        batch_size: int | None = None,
        group_size: int = 1,
        max_episode_steps: int = 100_000,
        n_workers: int | None = None,
        executor: Executor | None = None,
        gamma: float | None = None,
        discount_gradient: bool = False,
        ent_coef: Rate | None = None,
        normalize_advantage: bool | str = "scale",
        max_grad_norm: float | None = 10.0,
        target_kl: Rate | None = UpdateDecay(0.01, 200, 1),
        scale_observations: bool = True,
        scale_actions: bool = True,
        estimator: EstimatorFunction | str | None = None,
        extra_loss: ExtraLoss | str | None = None,
        use_sde: bool = False,
        sde_sample_freq: int = 1,
        backend: str = "auto",
        max_batch_bytes: float = MAX_BATCH_BYTES,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict | None = None,
        policy_kwargs: dict | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(locals())

    @classmethod
    @documented
    def textbook(
        cls,
        policy: str | type[BasePolicy],
        env: EnvLike,
        learning_rate: Rate = 1e-3,
        *,
        returns: str = "to_go",
        n_episodes: int | None = None,
        n_steps: int | None = None,
        batch_size: int | None = None,
        group_size: int = 1,
        max_episode_steps: int = 100_000,
        n_workers: int | None = None,
        executor: Executor | None = None,
        gamma: float = 0.99,
        discount_gradient: bool = False,
        ent_coef: float = 0.0,
        normalize_advantage: bool | str = False,
        max_grad_norm: float | None = None,
        target_kl: Rate | None = None,
        scale_observations: bool = False,
        scale_actions: bool = False,
        estimator: EstimatorFunction | str | None = None,
        extra_loss: ExtraLoss | str | None = None,
        use_sde: bool = False,
        sde_sample_freq: int = 1,
        backend: str = "auto",
        max_batch_bytes: float = MAX_BATCH_BYTES,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict | None = None,
        policy_kwargs: dict | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
    ) -> "REINFORCE":
        """A model that follows the bare rule with plain SGD: no clipping, scaling, entropy bonus or KL cap."""
        return with_an_episode_for_each_env(build_textbook(locals()), at_least=1)

    def _estimator(self) -> Estimator:
        return TotalReturn() if self.returns == "total" else ReturnToGo()

    def _check_arguments(self) -> None:
        validation.validate_choice("returns", self.returns, ("to_go", "total"))
        super()._check_arguments()
