"""The one-step actor-critic."""

import math
from typing import Any, ClassVar

import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg import validation
from sb3_pg.algorithms.arguments import document_arguments
from sb3_pg.algorithms.base import PolicyGradientAlgorithm, PolicyLike
from sb3_pg.algorithms.textbook import TEXTBOOK_DEFAULTS, create_textbook_model, document_textbook
from sb3_pg.backends import ExtraLoss
from sb3_pg.data.observations import get_row_byte_count
from sb3_pg.estimators import Estimator, OneStepTD
from sb3_pg.estimators.targets import EstimatorFunction
from sb3_pg.optimization.action_bounds import create_action_bound_penalty
from sb3_pg.optimization.advantage_scale import AdvantageScale
from sb3_pg.optimization.components import Components
from sb3_pg.optimization.decaying_value import DecayingValue
from sb3_pg.optimization.discount import Discount
from sb3_pg.optimization.episode_recorder import EpisodeRecorder
from sb3_pg.optimization.exploration import Exploration
from sb3_pg.optimization.novelty import Novelty
from sb3_pg.optimization.schedules import Schedule
from sb3_pg.optimization.updater import UpdateConfig
from sb3_pg.rollout.stop_conditions import MAX_BATCH_BYTES, StepLimit
from sb3_pg.vec_env.conversion import EnvLike

#: The critic's default rate for one transition. It grows with the square root of their number, up to this factor.
BASE_VF_LEARNING_RATE = 5e-4
MAX_VF_LEARNING_RATE_FACTOR = 4
#: One TD error says little about the next, so the critic's scale is this many times their running RMS.
VALUE_SCALE_FACTOR = 4
_TEXTBOOK_DEFAULTS = TEXTBOOK_DEFAULTS | {"vf_learning_rate": 1e-3, "normalize_value": False}


@document_arguments
class A2C(PolicyGradientAlgorithm):
    """Learns from each transition. The target is rₜ + γ·v(sₜ₊₁), and the baseline is v(sₜ).

    θ ← θ + β · (rₜ + γ·v(sₜ₊₁) − v(sₜ)) · ∇log π(aₜ|sₜ), averaged over the transitions of a batch.

    :param n_steps: How many transitions of each env share an update. The target is one step regardless.
    :param n_workers: Must be None: A2C scales through vector envs.
    :param executor: Must be None too.
    """

    algorithm = "A2C"
    has_critic = True
    default_policy_kwargs: ClassVar = {"optimizer_kwargs": {"betas": (0.5, 0.999), "eps": 1e-5}}
    default_log_interval = 1000

    def __init__(
        self,
        policy: PolicyLike,
        env: EnvLike,
        learning_rate: Schedule | None = None,
        *,
        vf_learning_rate: Schedule | None = None,
        normalize_value: bool = True,
        n_steps: int = 1,
        n_workers: None = None,
        executor: None = None,
        gamma: float | None = None,
        discount_gradient: bool = False,
        ent_coef: Schedule | None = None,
        normalize_advantage: bool | str = "scale",
        max_grad_norm: float | None = None,
        target_kl: Schedule | None = None,
        scale_observations: bool | None = None,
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
        super().__init__(
            policy=policy,
            env=env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            n_workers=n_workers,
            executor=executor,
            gamma=gamma,
            discount_gradient=discount_gradient,
            ent_coef=ent_coef,
            normalize_advantage=normalize_advantage,
            max_grad_norm=max_grad_norm,
            target_kl=target_kl,
            scale_observations=scale_observations,
            scale_actions=scale_actions,
            estimator=estimator,
            extra_loss=extra_loss,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            backend=backend,
            max_batch_bytes=max_batch_bytes,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            seed=seed,
            device=device,
        )
        self.vf_learning_rate = vf_learning_rate
        self.normalize_value = normalize_value
        if _init_setup_model:
            self._setup_model()

    @classmethod
    @document_textbook(__init__, _TEXTBOOK_DEFAULTS)
    def textbook(cls, policy: PolicyLike, env: EnvLike, learning_rate: Schedule = 1e-3, **kwargs: Any) -> "A2C":
        """A model that follows the bare rule with plain SGD: no clipping, scaling, entropy bonus or KL constraint.

        :param n_steps: How many transitions of each env share an update. The target is one step regardless.
        :param n_workers: Must be None: A2C scales through vector envs.
        :param executor: Must be None too.
        """
        return create_textbook_model(cls, policy, env, learning_rate, _TEXTBOOK_DEFAULTS | kwargs)

    def _create_stop_condition(self, env: VecEnv, n_rollout_steps: int | None, max_episode_count: float) -> StepLimit:
        return StepLimit(n_rollout_steps or self.n_steps, max_episode_count)

    def _create_estimator(self) -> Estimator:
        return OneStepTD()

    def _create_update_config(self) -> UpdateConfig:
        return UpdateConfig(
            learning_rate=self._evaluate_setting("learning_rate"),
            ent_coef=self._evaluate_setting("ent_coef"),
            max_grad_norm=self.max_grad_norm,
            target_kl=self._evaluate_target_kl(),
            extra_loss=None if self.extra_loss is None else self._resolve_extra_loss(),
            averages_over_episodes=False,
            vf_learning_rate=self._evaluate_setting("vf_learning_rate"),
            normalize_value=self.normalize_value,
            value_error_size=VALUE_SCALE_FACTOR * self._components.advantage_scale.running_rms,
        )

    def _create_components(self) -> Components:
        return Components(
            learning_rate=DecayingValue(start=1e-4, updates=100_000, power=0.5),
            gamma=Discount(short_horizon=40, long_horizon=100),
            ent_coef=Exploration(start=0.03, extra_coefficient=0.1),
            # While the policy makes no mistake, TD errors fall towards 0. Divided by those, the next real one
            # would be so large that Adam's second moment stalled learning for thousands of updates.
            advantage_scale=AdvantageScale(min_baseline_fraction=0.003),
            novelty=Novelty(self.observation_space),
            action_bound_penalty=create_action_bound_penalty(self.action_space),
            episode_recorder=EpisodeRecorder(get_row_byte_count(self.observation_space)),
        )

    def _validate_settings(self) -> None:
        validation.validate_count("n_steps", self.n_steps)
        if self.vf_learning_rate is None:
            factor = min(math.sqrt(self.n_steps * self.n_envs), MAX_VF_LEARNING_RATE_FACTOR)
            self.vf_learning_rate = BASE_VF_LEARNING_RATE * factor
        if self.n_workers is not None or self.executor is not None:
            raise ValueError(
                "A2C updates after every step, so it cannot use n_workers or an executor. It scales through "
                "vector envs: make_vec_env(..., n_envs=k), SubprocVecEnv, a Gymnasium vector env or EnvPool."
            )
        super()._validate_settings()
