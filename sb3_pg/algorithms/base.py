"""The algorithm that all three classes are. ``collect_rollouts`` and ``train`` show one update from top to bottom.

collect a batch → estimate targets and baselines → compute sample weights → update → commit → log
"""

import math
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import Executor
from copy import copy
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_pg import validation
from sb3_pg.algorithms import persistence, policy_setup
from sb3_pg.algorithms.adaptive_setting import AdaptiveSetting
from sb3_pg.algorithms.arguments import validate_arguments
from sb3_pg.algorithms.episodic import validate_whole_groups
from sb3_pg.algorithms.logs import UpdateLog
from sb3_pg.algorithms.session import TrainingSession
from sb3_pg.backends import Backend, BackendCache, ExtraLoss
from sb3_pg.backends.optimizer import move_step_counts_to_cpu, set_learning_rate
from sb3_pg.data.batch import Batch
from sb3_pg.data.buffer import EpisodeBuffer, create_buffer_class
from sb3_pg.data.observations import Observations
from sb3_pg.estimators import Estimator, formulas
from sb3_pg.estimators.targets import CheckedEstimator, EstimatorFunction
from sb3_pg.export import onnx_file, sb3_zip
from sb3_pg.history import History
from sb3_pg.optimization.components import Components
from sb3_pg.optimization.episode_recorder import EpisodeRecorder
from sb3_pg.optimization.sample_weights import compute_sample_weights
from sb3_pg.optimization.schedules import Schedule, evaluate_schedule
from sb3_pg.optimization.updater import UpdateConfig
from sb3_pg.policies import building, initialization, introspection
from sb3_pg.policies.actions import validate_prediction_masks
from sb3_pg.policies.introspection import Policy
from sb3_pg.policies.mask_warnings import MaskWarnings
from sb3_pg.rollout.callbacks import EpisodeProgressBar, Locals
from sb3_pg.rollout.loop import Position
from sb3_pg.rollout.stop_conditions import MemoryLimit, StopCondition
from sb3_pg.serialization import archive, parameters
from sb3_pg.serialization.archive import PathOrFile
from sb3_pg.vec_env.conversion import EnvLike, as_vec_env

Self = TypeVar("Self", bound="PolicyGradientAlgorithm")
PolicyLike = str | type[BasePolicy] | BasePolicy
DEFAULT_TIMESTEPS = 100_000


class PolicyGradientAlgorithm(OnPolicyAlgorithm):
    """θ ← θ + β · Σₜ (targetₜ − baselineₜ) · ∇log π(aₜ|sₜ).

    A subclass lists its arguments, and overrides the four ``_create`` methods. Each argument is an attribute of the
    same name. ``load`` assigns them after the constructor has run, so they are validated in ``_setup_model``.
    """

    #: The name in saved files, which users' subclasses inherit.
    algorithm: str
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = building.POLICY_ALIASES
    #: For SB3's and sb3-contrib's own policies, where the user's ``policy_kwargs`` have no entry.
    default_policy_kwargs: ClassVar[dict[str, object]] = {}
    default_log_interval: ClassVar[int] = 1
    has_baseline: ClassVar[bool] = True

    learning_rate: Any = AdaptiveSetting()
    gamma: Any = AdaptiveSetting()
    ent_coef: Any = AdaptiveSetting()
    # The values for an algorithm that does not take these arguments.
    bootstrap_truncated: bool | None = True
    normalize_value = False
    group_size = 1

    policy: Policy
    rollout_buffer: EpisodeBuffer
    #: The ``returns``, ``lengths`` and ``timesteps`` of the training episodes.
    history: History

    def __init__(
        self,
        policy: PolicyLike,
        env: EnvLike,
        learning_rate: Schedule | None,
        *,
        n_steps: int | None,
        n_workers: int | None,
        executor: Executor | None,
        gamma: float | None,
        discount_gradient: bool,
        ent_coef: Schedule | None,
        normalize_advantage: bool | str,
        max_grad_norm: float | None,
        target_kl: Schedule | None,
        scale_observations: bool | None,
        scale_actions: bool,
        estimator: EstimatorFunction | str | None,
        extra_loss: ExtraLoss | str | None,
        use_sde: bool,
        sde_sample_freq: int,
        backend: str,
        max_batch_bytes: float,
        rollout_buffer_class: type[RolloutBuffer] | None,
        rollout_buffer_kwargs: dict | None,
        policy_kwargs: dict | None,
        stats_window_size: int,
        tensorboard_log: str | None,
        verbose: int,
        seed: int | None,
        device: torch.device | str,
    ) -> None:
        is_policy_object = isinstance(policy, torch.nn.Module)
        super().__init__(
            policy=type(introspection.unwrap_compiled(policy)) if is_policy_object else policy,  # type: ignore[arg-type]
            env=None,  # type: ignore[arg-type]  # It is set below, because SB3 would reject unbounded actions.
            learning_rate=learning_rate,  # type: ignore[arg-type]
            n_steps=n_steps,  # type: ignore[arg-type]
            gamma=gamma,  # type: ignore[arg-type]
            gae_lambda=1.0,
            ent_coef=ent_coef,  # type: ignore[arg-type]
            vf_coef=1.0,
            max_grad_norm=max_grad_norm,  # type: ignore[arg-type]
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=copy(rollout_buffer_kwargs),
            tensorboard_log=tensorboard_log,
            policy_kwargs=building.copy_containers(policy_kwargs),
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        self.n_workers = n_workers
        self.executor = executor
        self.discount_gradient = discount_gradient
        self.normalize_advantage = normalize_advantage
        self.target_kl = target_kl
        self.scale_observations = scale_observations
        self.scale_actions = scale_actions
        self.estimator = estimator
        self.extra_loss = extra_loss
        self.backend = backend
        self.max_batch_bytes = max_batch_bytes
        self.stats_window_size = stats_window_size
        self.verbose = verbose  # Not passed to SB3, which would print a device that may yet change.

        self._chooses_device = device == "auto"
        self._session: TrainingSession | None = None
        #: Held while an update writes to the policy, so that ``predict`` in another thread sees whole updates only.
        self._policy_lock = threading.RLock()
        #: Where the envs are in their episodes between two calls of ``learn``, and what their Monitors had counted.
        self._position: Position | None = None
        self._monitored_step_counts: list[int] | None = None
        self._was_trained_under_vec_normalize = False
        self._mask_warnings = MaskWarnings()
        if env is not None:
            self.env = as_vec_env(env, verbose)
            self.observation_space = self.env.observation_space
            self.action_space = self.env.action_space
            self.n_envs = self.env.num_envs
            self._vec_normalize_env = unwrap_vec_normalize(self.env)
            if policy in ("MlpPolicy", "CnnPolicy") and isinstance(self.observation_space, spaces.Dict):
                raise ValueError(f'Dict observations need "MultiInputPolicy", not "{policy}".')
        if is_policy_object:
            self._policy_object = policy
        elif env is not None:  # Otherwise ``load`` assigns the saved ``policy_kwargs``.
            defaults = {"log_std_init": initialization.choose_log_std(self.action_space)} | self.default_policy_kwargs
            self.policy_kwargs = building.merge_default_kwargs(self.policy_class, self.policy_kwargs, defaults)

    # What a subclass chooses

    def _create_stop_condition(
        self, env: VecEnv, n_rollout_steps: int | None, max_episode_count: float
    ) -> StopCondition:
        """Which steps make up the next batch."""
        raise NotImplementedError

    def _create_estimator(self) -> Estimator:
        """The target and the baseline."""
        raise NotImplementedError

    def _create_update_config(self) -> UpdateConfig:
        """The settings of the next update."""
        raise NotImplementedError

    def _create_components(self) -> Components:
        """The initial state of everything that training adapts."""
        raise NotImplementedError

    @property
    def has_critic(self) -> bool:
        """Whether the policy's value head is read and trained."""
        return False

    def current_estimator(self) -> Estimator:
        """The estimator that training uses: the ``estimator`` argument, or else the algorithm's own."""
        if self.estimator is None:
            return self._create_estimator()
        self.estimator = validation.resolve_function("estimator", self.estimator)
        return CheckedEstimator(self.estimator)

    # One update

    def collect_rollouts(  # type: ignore[override]
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: EpisodeBuffer, n_rollout_steps: int | None
    ) -> bool:
        """The first half of an update, which fills ``rollout_buffer``. It returns False if a callback stopped it."""
        if self._session is None:  # The caller is not ``learn``.
            self._session = TrainingSession(self)
        session = self._session

        # 1. Collect a batch. The stop condition follows ``on_rollout_start``, which may change settings.
        session.start_rollout(env, callback, rollout_buffer, n_rollout_steps)
        stop_condition = self._create_stop_condition(env, n_rollout_steps, session.episode_limit - self._episode_num)
        batch = session.collect_batch(env, stop_condition)
        if batch is None:
            return False

        # 2. Estimate. The critic is read before it is fitted to the batch, so that it cannot bias the gradient.
        batch.gamma = self._evaluate_setting("gamma")
        if session.observation_scaler is not None:
            session.observation_scaler.clip_outliers(batch)
        if self.has_critic:
            backend = self._backend_cache.get_backend(self.policy, self.backend)
            if self.bootstrap_truncated in (None, True) and 0 in batch.terminated.tobytes():
                batch.values, batch.last_values = backend.predict_batch_values(batch)
            else:
                batch.values = backend.predict_values(batch)
            batch.tail_values = self.compute_tail_values(batch)
        session.estimator = self.current_estimator()
        rollout_buffer.store(batch, session.estimator)
        rollout_buffer.compute_returns_and_advantage(last_values=None, dones=batch.terminated)
        session.end_rollout()
        return True

    def compute_tail_values(self, batch: Batch) -> np.ndarray:
        """What each return counts after its last step. With a ``gamma`` of the user's, the default is to bootstrap."""
        tail_value = self._components.tail_value
        if self.bootstrap_truncated is None and tail_value is not None and self._is_adaptive("gamma"):
            return tail_value.compute_tail_values(batch)
        if self.bootstrap_truncated not in (None, True) or not len(batch.last_values):
            return np.zeros(len(batch.lengths), np.float32)
        return formulas.bootstrap_values(batch.last_values, batch.terminated)

    def train(self) -> None:
        """The second half of an update, which learns from ``rollout_buffer``."""
        session = self._session
        buffer = self.rollout_buffer
        if session is None or not buffer.full:
            raise ValueError("train needs a batch in rollout_buffer. Call collect_rollouts first, or call learn.")
        batch = buffer.batch
        targets = buffer.returns
        baselines = buffer.values if self.has_baseline else None
        config = self._create_update_config()
        components = self._components
        updater = session.get_updater()

        # 3. Compute the weight of each step's ∇log π.
        sample_count = len(batch.lengths) if config.averages_over_episodes else len(targets)
        sample_weights = compute_sample_weights(
            buffer.advantages,
            baselines,
            batch.rewards,
            sample_count,
            self.normalize_advantage,
            components.advantage_scale,
            components.reward_outliers,
        )
        if sample_weights.outlier_scale < 1:  # An outlier must not corrupt the baseline either.
            targets = buffer.values + sample_weights.outlier_scale * (targets - buffer.values)
        if self.discount_gradient and not session.estimator.holds_discount:
            sample_weights.discounts = formulas.discounts(batch.time_steps, batch.gamma)
        if self.normalize_advantage:
            uses_novelty = self._is_adaptive("ent_coef")
            uses_bounds = self.scale_actions and not self.policy.squash_output
            components.add_exploration_terms(sample_weights, batch, uses_novelty, uses_bounds)

        # 4. Update the networks, and then everything else that learns from the batch.
        loss_inputs = updater.create_loss_inputs(batch, targets, buffer.advantages, sample_weights, config)
        with self._policy_lock:
            try:
                snapshot = session.start_update(is_atomic=self.estimator is None and updater.is_atomic(config))
                if components.episode_recorder is None:  # The policy is still the one that ran these episodes.
                    self._observe_episodes(batch, updater.backend)
                set_learning_rate(self.policy.optimizer, config.learning_rate)
                metrics = updater.update_policy(batch, loss_inputs, config, self._rng)
                if config.vf_steps and components.critic_buffer is not None:
                    samples, all_targets = components.critic_buffer.extend(batch, targets, config.vf_memory)
                    critic_config = config.limit_critic_steps(len(batch))
                    updater.fit_critic(samples, all_targets, loss_inputs.value_scale, critic_config, self._rng)
                if snapshot is not None:
                    snapshot.check_finite()
                    session.estimator.fit(batch, targets)
                components.update(batch, sample_weights, self._n_updates)
                if components.episode_recorder is not None:
                    self._record_transitions(batch, components.episode_recorder, updater.backend)
                if session.observation_scaler is not None:
                    uses_max_norm = self._is_adaptive("learning_rate") and config.vf_learning_rate != 0
                    max_norm = components.max_norm if uses_max_norm else None
                    session.observation_scaler.update(batch.observations, session.may_use_env, max_norm)
                self._n_updates += 1
            except BaseException:
                session.rollback()
                raise

        # 5. Commit, and keep what the log needs.
        session.commit(UpdateLog(metrics, config, batch.gamma, targets, baselines))

    def _record_transitions(self, batch: Batch, recorder: EpisodeRecorder, backend: Backend) -> None:
        if self._is_adaptive("gamma") or (self._components.ent_coef.rate and self._is_adaptive("ent_coef")):
            episodes = recorder.add_batch(batch)
            if episodes is not None:
                self._observe_episodes(episodes, backend)

    def _observe_episodes(self, episodes: Batch, backend: Backend) -> None:
        if self.normalize_advantage == "scale" and self._components.reward_outliers.is_in(episodes.rewards):
            return  # The outlier would dominate the statistics for many batches.
        self._components.observe_episodes(episodes, backend, self._is_adaptive("gamma"), self._is_adaptive("ent_coef"))

    def _is_adaptive(self, name: str) -> bool:
        """Whether an ``AdaptiveSetting`` is set to ``None``."""
        return self.__dict__[name] is None

    def _get_remaining_step_count(self) -> float:
        """What is left of this call of ``learn``. Outside such a call there is no limit."""
        remaining_count = self._total_timesteps - self.num_timesteps
        return remaining_count if remaining_count > 0 else math.inf

    def _evaluate_setting(self, name: str) -> float:
        """The present value of a setting that may be a schedule."""
        value = self.__dict__[name]
        if value is None:
            return getattr(self._components, name).get_value(self._n_updates)
        if type(value) is not float:
            value = evaluate_schedule(value, self._current_progress_remaining, self._n_updates)
        if not 0 <= value < math.inf:
            validation.validate_number(name, value)
        return value

    def _evaluate_target_kl(self) -> float | None:
        if self.target_kl is None:
            return None
        return evaluate_schedule(self.target_kl, self._current_progress_remaining, self._n_updates)

    def _resolve_extra_loss(self) -> ExtraLoss | None:
        if self.extra_loss is None:
            return None
        self.extra_loss = validation.resolve_function("extra_loss", self.extra_loss)
        return self.extra_loss

    # The training loop

    def learn(
        self: Self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = -1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        total_episodes: int | None = None,
    ) -> Self:
        """Train until the first limit is reached. The last batch is always completed.

        :param total_timesteps: The least number of env steps. It is 100,000 if neither limit is given.
        :param callback: As in SB3.
        :param log_interval: Updates between log rows. -1 is 1 for the episodic classes and 1,000 for A2C.
        :param tb_log_name: The run's name in TensorBoard; by default the class's.
        :param reset_num_timesteps: Whether to count steps and episodes, and keep ``history``, from 0 again.
        :param progress_bar: Whether to show one.
        :param total_episodes: The number of episodes to collect and learn from.
        """
        validation.validate_count("total_episodes", total_episodes, 0, optional=True)
        validation.validate_count("log_interval", log_interval, -1, optional=True)
        validate_whole_groups("total_episodes", total_episodes, self.group_size)
        if total_timesteps is None:
            total_timesteps = DEFAULT_TIMESTEPS if total_episodes is None else sys.maxsize // 2
        validation.validate_number("total_timesteps", total_timesteps)
        if self.env is None:
            raise ValueError("This model has no env to learn from. Pass env to load, or call set_env.")
        self._mask_warnings.warn_if_masks_are_ignored(self.policy, self.env)
        tb_log_name = tb_log_name or type(self).__name__
        updates_per_log = self.default_log_interval if log_interval == -1 else log_interval
        if progress_bar and total_episodes is not None:
            callback = [self._init_callback(callback), EpisodeProgressBar(total_episodes, lambda: self._episode_num)]
            progress_bar = False

        iteration = 0
        with TrainingSession(self) as session:
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            if total_episodes is not None:
                session.episode_limit = self._episode_num + total_episodes
            callback.on_training_start(Locals(locals()), globals())  # type: ignore[arg-type]
            session.start_training()
            while session.update_progress() > 0:
                if not self.collect_rollouts(self.env, callback, self.rollout_buffer, self.n_steps):
                    break
                self.train()
                iteration += 1
                if updates_per_log and iteration % updates_per_log == 0 and self._has_log_readers(session):
                    self.dump_logs(iteration)
                if session.runs_user_code:  # It may read the logger.
                    session.record_losses()
            session.end_training()
            if log_interval == -1 and 0 < iteration < self.default_log_interval:
                self.dump_logs(iteration)
            session.record_logs()
        callback.on_training_end()
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self._session is None or not self._session.is_open:  # The caller is not ``learn``.
            self._session = TrainingSession(self)
        if reset_num_timesteps:
            self.history = History()
        with self._session.prepare_envs():
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        self._session.prepare_callback(result[1])
        return result

    def dump_logs(self, iteration: int = 0) -> None:
        """Write a row of the log."""
        if self._session is not None:
            self._session.record_logs()
        super().dump_logs(iteration)

    def _has_log_readers(self, session: TrainingSession) -> bool:
        """A row of the log costs as much as a short episode, so it is skipped if nothing would read it."""
        is_overridden = getattr(self.dump_logs, "__func__", None) is not PolicyGradientAlgorithm.dump_logs
        return bool(self._custom_logger or self.logger.output_formats or session.may_use_env or is_overridden)

    # Setup

    def _setup_model(self) -> None:
        if not hasattr(self, "observation_space"):
            raise ValueError("env is required, except when loading a saved model.")
        self._components = self._create_components()
        self._validate_settings()
        self._stats_window_size = self.stats_window_size
        self.history = History()
        self.set_random_seed(self.seed)
        policy_setup.set_up_policy(self)
        if self.seed is None:
            self._rng = np.random.default_rng(int(torch.randint(2**62, ())))
        buffer_class = create_buffer_class(self.rollout_buffer_class, self.observation_space)
        buffer_kwargs = {"device": self.device, "gamma": self.gamma, "n_envs": self.n_envs} | self.rollout_buffer_kwargs
        self.rollout_buffer = buffer_class(
            self.n_steps or 1, self.observation_space, self.action_space, **buffer_kwargs
        )
        if self.verbose >= 1:
            print(f"Using {self.device} device")
        self._backend_cache = BackendCache(self.verbose)
        self._backend_cache.get_backend(self.policy, self.backend)

    def _validate_settings(self) -> None:
        """A subclass adds the checks that involve several of its arguments."""
        validate_arguments(vars(self))
        if self.use_sde and not isinstance(self.action_space, spaces.Box):
            raise ValueError(f"use_sde is for continuous actions, not {self.action_space}.")
        self._resolve_extra_loss()
        self.current_estimator()
        is_maskable = introspection.is_maskable_class(self.policy_class)
        self._memory_limit = MemoryLimit.of(
            self.max_batch_bytes, self.observation_space, self.action_space, is_maskable
        )
        self._memory_limit.check((self.n_steps or 0) * self.n_envs, "n_steps or the number of envs")

    @property
    def lr_schedule(self) -> Any:
        """SB3's view of ``learning_rate``, as a function of the progress remaining. Assigning it sets that."""
        return partial(evaluate_schedule, self.learning_rate, update_count=self._n_updates)

    @lr_schedule.setter
    def lr_schedule(self, schedule: Schedule) -> None:
        self.learning_rate = schedule

    def _setup_lr_schedule(self) -> None:
        """Nothing to do, since ``lr_schedule`` always follows ``learning_rate``."""

    def set_random_seed(self, seed: int | None = None) -> None:
        """As in SB3. It also seeds the stream that actions are drawn from."""
        if seed is not None:
            super().set_random_seed(int(seed))
            # Not default_rng(seed): Gymnasium gives the first env exactly that stream.
            self._rng = np.random.default_rng(np.random.SeedSequence(int(seed), spawn_key=(1,)))

    @staticmethod
    def _wrap_env(env: EnvLike, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return as_vec_env(env, verbose, monitor_wrapper)

    def set_env(self, env: EnvLike, force_reset: bool = True) -> None:
        """As in SB3, for anything that the constructor takes as ``env``."""
        super().set_env(env, force_reset)  # type: ignore[arg-type]
        persistence.warn_if_normalization_is_missing(self)

    # Inference

    def get_backend_name(self) -> str:
        """``"compiled"``, ``"mixed"`` or ``"torch"``: the backend that trains the policy as it is now."""
        if self._session is None:
            self._backend_cache.clear_cache()
        self._backend_cache.mark_dirty()
        return self._backend_cache.get_backend(self.policy, self.backend).name

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3: from raw observations to actions in the env's units. Maskable policies take masks.

        It may be called from another thread while the model learns.
        """
        if action_masks is None:
            self._mask_warnings.warn_if_masks_are_missing(self.policy)
        masks = () if action_masks is None else (validate_prediction_masks(action_masks, self.policy),)
        with self._policy_lock:
            if self._session is None:
                return self.policy.predict(observation, state, episode_start, deterministic, *masks)
            return self._session.predict(observation, state, episode_start, deterministic, *masks)

    # Saving and loading

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """As in SB3, but a save that fails leaves the file that was there."""
        with self._policy_lock, persistence.add_saved_attributes(self), archive.open_for_writing(path) as file:
            super().save(file, exclude, include)

    @classmethod
    def load(
        cls: type[Self],
        path: PathOrFile,
        env: EnvLike | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, object] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: object,
    ) -> Self:
        """As in SB3: keyword arguments replace saved settings. Load only files that you trust."""
        if "lr_schedule" in kwargs:
            kwargs.setdefault("learning_rate", kwargs.pop("lr_schedule"))
        content, changed_settings = persistence.read_model_file(cls, path, custom_objects or {}, kwargs)
        policy_kwargs = kwargs.pop("policy_kwargs", None)
        model = super().load(content, env, device, custom_objects, print_system_info, force_reset, **kwargs)  # type: ignore[arg-type]
        persistence.restore_training_state(model, changed_settings)
        if isinstance(policy_kwargs, dict):
            archive.check_policy_kwargs(policy_kwargs, model.policy_kwargs)
        return model

    def export_sb3(self, path: PathOrFile) -> None:
        """Write a zip that ``PPO.load``, ``MaskablePPO.load`` or ``RecurrentPPO.load`` opens without this package.

        :param path: A binary file, or a path, which gets ``.zip`` if it has no suffix. If the env has a
            ``VecNormalize``, its statistics are written beside a path, as ``<stem>_vecnormalize.pkl``.
        :raises ValueError: If SB3 has no equivalent of the policy. The message gives the reason.
        """
        sb3_zip.export_sb3(persistence.create_export_source(self), path)

    def export_onnx(self, path: PathOrFile, *, channels_last: bool = False) -> None:
        """Write ``predict(deterministic=True)``, after the env's ``VecNormalize`` if it has one, as an ONNX graph.

        :param path: A binary file, or a path, which gets ``.onnx`` if it has no suffix.
        :param channels_last: Whether images are (batch, height, width, channels), not (batch, channels, height, width).
        :raises ValueError: If the graph would not give the actions of ``predict``.
        """
        onnx_file.export_onnx(persistence.create_export_source(self), path, channels_last)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """As in SB3, but the state of another type of optimizer raises an error before anything is changed."""
        state_dicts = parameters.read_parameters(load_path_or_dict, device)
        parameters.check_optimizer_state(self.policy.optimizer, state_dicts.get("policy.optimizer"))
        super().set_parameters(state_dicts, exact_match, device)
        move_step_counts_to_cpu(self.policy.optimizer)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *persistence.EXCLUDED_ATTRIBUTES]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_session": None, "_policy_lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _policy_lock=threading.RLock())
