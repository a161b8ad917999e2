"""REINFORCE with a baseline."""

import math
from concurrent.futures import Executor
from typing import Any, ClassVar

import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.algorithms import episodic
from sb3_pg.algorithms.arguments import document_arguments
from sb3_pg.algorithms.base import PolicyGradientAlgorithm, PolicyLike
from sb3_pg.algorithms.textbook import TEXTBOOK_DEFAULTS, create_textbook_model, document_textbook
from sb3_pg.backends import ExtraLoss
from sb3_pg.estimators import CriticReturn, Estimator, ReturnToGo
from sb3_pg.estimators.targets import EstimatorFunction
from sb3_pg.optimization.action_bounds import create_action_bound_penalty
from sb3_pg.optimization.advantage_scale import AdvantageScale
from sb3_pg.optimization.baseline_state import BaselineState
from sb3_pg.optimization.batch_size import BatchSize
from sb3_pg.optimization.components import Components
from sb3_pg.optimization.critic_buffer import CriticBuffer
from sb3_pg.optimization.decaying_value import DecayingValue
from sb3_pg.optimization.discount import Discount
from sb3_pg.optimization.max_norm import MaxNorm
from sb3_pg.optimization.novelty import Novelty
from sb3_pg.optimization.schedules import Schedule, UpdateDecay
from sb3_pg.optimization.tail_value import TailValue
from sb3_pg.optimization.updater import UpdateConfig
from sb3_pg.policies.actions import get_gaussian_size
from sb3_pg.policies.soap import SOAP
from sb3_pg.rollout.stop_conditions import MAX_BATCH_BYTES, MAX_EPISODE_STEPS, EpisodeLimit
from sb3_pg.vec_env.conversion import EnvLike

DEFAULT_TARGET_KL = UpdateDecay(0.02, 400, 1)
#: The fewest episodes in a default batch of ``textbook`` or of ``baseline="leave_one_out"``.
MIN_EPISODE_COUNT = 4
_TEXTBOOK_DEFAULTS = TEXTBOOK_DEFAULTS | {
    "vf_learning_rate": 1e-3,
    "bootstrap_truncated": False,
    "vf_steps": 0,
    "vf_batch_size": None,
    "normalize_value": False,
}


@document_arguments
class REINFORCEBaseline(PolicyGradientAlgorithm):
    """Learns from whole episodes. The target is the return to go, and the baseline is v(sₜ) or any other B(sₜ).

    θ ← θ + β · Σₜ (uₜ − B(sₜ)) · ∇log π(aₜ|sₜ), averaged over the episodes of a batch.
    """

    algorithm = "REINFORCEBaseline"
    default_policy_kwargs: ClassVar = {
        "optimizer_class": SOAP,
        "optimizer_kwargs": {"weight_decay": 0.0, "refresh_interval": 25, "max_side": 128},
    }

    def __init__(
        self,
        policy: PolicyLike,
        env: EnvLike,
        learning_rate: Schedule | None = None,
        *,
        vf_learning_rate: Schedule = 5e-3,
        baseline: object = "value",
        gae_lambda: float = 1.0,
        bootstrap_truncated: bool | None = None,
        vf_steps: int = 25,
        vf_batch_size: int | None = 128,
        vf_memory: int = 0,
        normalize_value: bool = True,
        n_episodes: int | None = None,
        n_steps: int | None = None,
        batch_size: int | None = None,
        group_size: int = 1,
        max_episode_steps: int = MAX_EPISODE_STEPS,
        n_workers: int | None = None,
        executor: Executor | None = None,
        gamma: float | None = None,
        discount_gradient: bool = False,
        ent_coef: Schedule | None = None,
        normalize_advantage: bool | str = "scale",
        max_grad_norm: float | None = 10.0,
        target_kl: Schedule | None = DEFAULT_TARGET_KL,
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
        self.baseline = baseline
        self.gae_lambda = gae_lambda
        self.bootstrap_truncated = bootstrap_truncated
        self.vf_steps = vf_steps
        self.vf_batch_size = vf_batch_size
        self.vf_memory = vf_memory
        self.normalize_value = normalize_value
        self.n_episodes = n_episodes
        self.batch_size = batch_size
        self.group_size = group_size
        self.max_episode_steps = max_episode_steps
        if _init_setup_model:
            self._setup_model()

    @classmethod
    @document_textbook(__init__, _TEXTBOOK_DEFAULTS)
    def textbook(
        cls, policy: PolicyLike, env: EnvLike, learning_rate: Schedule = 1e-3, **kwargs: Any
    ) -> "REINFORCEBaseline":
        """A model that follows the bare rule with plain SGD: no clipping, scaling, entropy bonus or KL constraint,
        no extra critic steps and no bootstrap after a time limit.

        :param n_episodes: Whole episodes for each update, over all envs. None is one for each env, and at least 4.
        """
        model = create_textbook_model(cls, policy, env, learning_rate, _TEXTBOOK_DEFAULTS | kwargs)
        default_count = episodic.round_up_to_groups(max(MIN_EPISODE_COUNT, model.n_envs), model.group_size)
        model.n_episodes = model.n_episodes or default_count
        return model

    @property
    def has_critic(self) -> bool:
        """Whether the policy's value head is read and trained."""
        return isinstance(self.baseline, str) and self.baseline == "value"

    def _create_stop_condition(
        self, env: VecEnv, n_rollout_steps: int | None, max_episode_count: float
    ) -> EpisodeLimit:
        assert self._components.batch_size is not None
        return episodic.create_episode_limit(
            self,
            self._components.batch_size,
            self._memory_limit,
            n_rollout_steps=n_rollout_steps,
            env=env,
            remaining_step_count=self._get_remaining_step_count(),
            finished_episode_count=self._episode_num,
            max_episode_count=max_episode_count,
            min_default_episode_count=MIN_EPISODE_COUNT if self.baseline == "leave_one_out" else 1,
            runs_greedy=self.baseline == "greedy",
        )

    def _create_estimator(self) -> Estimator:
        if self.has_critic:
            return CriticReturn(self.gae_lambda)
        assert self._components.baseline is not None
        return ReturnToGo(self._components.baseline.get_baseline(self.baseline))

    def _create_update_config(self) -> UpdateConfig:
        assert self._components.batch_size is not None
        config = UpdateConfig(
            learning_rate=self._evaluate_setting("learning_rate"),
            ent_coef=self._evaluate_setting("ent_coef"),
            max_grad_norm=self.max_grad_norm,
            target_kl=self._evaluate_target_kl(),
            extra_loss=self._resolve_extra_loss(),
            batch_size=self.batch_size,
            vf_learning_rate=self._evaluate_setting("vf_learning_rate") if self.has_critic else None,
            normalize_value=self.normalize_value,
            vf_steps=self.vf_steps if self.has_critic else 0,
            vf_batch_size=self.vf_batch_size,
            vf_memory=self.vf_memory,
        )
        return episodic.scale_step_to_batch(config, self, self._components.batch_size, DEFAULT_TARGET_KL)

    def _create_components(self) -> Components:
        # Each entry of a continuous action adds to a step's KL divergence, which grows with the square of the rate.
        learning_rate = 0.02 / math.sqrt(get_gaussian_size(self.action_space))
        return Components(
            learning_rate=DecayingValue(start=learning_rate, updates=200, power=0.35),
            gamma=Discount(short_horizon=30, long_horizon=120, growth_rate=1 / 300_000, max_lower_limit=140),
            ent_coef=episodic.create_exploration(self.action_space, success_reduction=0.85),
            advantage_scale=AdvantageScale(),
            novelty=Novelty(self.observation_space),
            action_bound_penalty=create_action_bound_penalty(self.action_space),
            max_norm=MaxNorm(),
            batch_size=BatchSize(),
            baseline=BaselineState(self.observation_space),
            critic_buffer=CriticBuffer(),
            tail_value=TailValue(),
        )

    def _validate_settings(self) -> None:
        super()._validate_settings()
        episodic.validate_episodic_settings(self, self._memory_limit)
        self._memory_limit.check(self.vf_memory, "vf_memory")
        if self.gae_lambda != 1 and not self.has_critic:
            raise ValueError('gae_lambda below 1 needs the critic, so it cannot be used without baseline="value".')
        if self.estimator is not None and not (self.has_critic and self.gae_lambda == 1):
            raise ValueError("estimator gives the targets and the baselines, so leave baseline and gae_lambda out.")
        if self.baseline == "leave_one_out" and self.n_episodes == 1:
            raise ValueError('baseline="leave_one_out" needs other episodes: set n_episodes to at least 2.')
