"""Every estimator's gradient, on the same episodes."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_pg import sb3_internals, validation
from sb3_pg.data.batch import Batch
from sb3_pg.diagnostics.gradients import compute_actor_gradients, create_trainable_backend, fit_new_critic
from sb3_pg.diagnostics.moments import GradientCosines, GradientMoments
from sb3_pg.diagnostics.report import VarianceReport
from sb3_pg.estimators import Baseline, CriticReturn, Estimator, OneStepTD, ReturnToGo, TotalReturn, formulas
from sb3_pg.estimators.baselines import NAMES, create_baseline
from sb3_pg.estimators.targets import CheckedEstimator, EstimatorFunction
from sb3_pg.extras import import_extra
from sb3_pg.parallel import EpisodeRunner, isolate_global_state
from sb3_pg.rollout.groups import Round, collect_groups, join_episodes
from sb3_pg.rollout.stop_conditions import MAX_BATCH_BYTES, MAX_EPISODE_STEPS, EpisodeLimit, MemoryLimit
from sb3_pg.vec_env.conversion import EnvLike, as_vec_env, get_wrapper_chain

ESTIMATORS = ["total", "to_go", "mean", "leave_one_out", "linear", "value", "td"]
MIN_FITTING_EPISODES = 16


def gradient_variance(
    model: OnPolicyAlgorithm,
    n_episodes: int = 256,
    *,
    env: EnvLike | None = None,
    estimators: Mapping[str, EstimatorFunction | Baseline] | None = None,
    group_size: int | None = None,
    seed: int = 0,
    progress_bar: bool = False,
) -> VarianceReport:
    """Run episodes with the model's policy, and compare the gradient estimators on them.

    It works on copies of the policy and the env, so the model, its env and every random stream stay as
    they were. Baselines that the model lacks are fitted on further episodes, which are not scored.

    :param model: One of ours, or SB3's A2C or PPO.
    :param n_episodes: How many episodes are scored. It is rounded up to whole groups.
    :param env: Instead of the model's own. If that is normalised and this is not, its wrappers are used.
    :param estimators: Further estimators or baselines, by name. The model's own is added as ``"own"``.
    :param group_size: Run groups that share a start, and add ``"greedy"``. By default this follows the model.
    :param seed: Decides the episodes.
    :param progress_bar: Whether to show one.
    """
    validation.validate_count("n_episodes", n_episodes, 2)
    validation.validate_count("seed", seed, 0)
    validation.validate_count("group_size", group_size, optional=True)
    if not hasattr(model.policy, "evaluate_actions"):
        raise ValueError(f"gradient_variance needs an actor-critic policy, and {type(model).__name__} has none.")
    has_groups = group_size is not None or getattr(model, "group_size", 1) > 1
    runs_greedy = has_groups or getattr(model, "baseline", None) == "greedy"
    group_size = group_size or int(getattr(model, "group_size", 1))
    all_estimators = _create_estimators(model, estimators or {}, runs_greedy)
    fitting_indices = range(math.ceil(max(MIN_FITTING_EPISODES, n_episodes // 2) / group_size))
    scored_count = max(2, math.ceil(n_episodes / group_size))
    scored_indices = range(fitting_indices.stop, fitting_indices.stop + scored_count)
    with (
        isolate_global_state(),
        torch.random.fork_rng(devices=[]),
        closing(_create_runner(model, env)) as runner,
        _show_progress(len(fitting_indices) + 2 * scored_count, progress_bar) as advance_progress,
    ):
        run_groups = partial(_run_groups, model, runner, seed, group_size, runs_greedy, advance_progress)
        fitting_batch = Batch.join(list(run_groups(fitting_indices)))
        groups = list(run_groups(scored_indices))
        scored_batch = Batch.join(groups)
        advantages = _compute_advantages(model, runner, all_estimators, fitting_batch, scored_batch, seed)
        advantages = np.vstack([advantages, _compute_undiscounted_advantages(model, fitting_batch, scored_batch)])
        cosines = GradientCosines()
        backend = create_trainable_backend(runner.copy_policy(), runner.backend.requested_name)
        moments = GradientMoments(list(all_estimators), "to_go")
        start = 0
        for group in groups:
            weights = advantages[:, start : start + len(group)] / np.float32(group_size)
            gradients = compute_actor_gradients(backend, group, weights)
            moments.add(gradients[:-1])
            cosines.add(gradients)
            start += len(group)
            advance_progress()
    report = VarianceReport(moments.compute_statistics(episodes_per_sample=group_size))
    for name, cosine in zip(all_estimators, cosines.compute_cosines(), strict=True):
        report[name] = replace(report[name], undiscounted_cosine=cosine)
    return report


def _create_estimators(model: Any, custom_estimators: Mapping[str, object], runs_greedy: bool) -> dict[str, Estimator]:
    """The objects that training uses, newly created or copied, since they are about to be fitted."""
    all_estimators: dict[str, Estimator] = {"total": TotalReturn(), "to_go": ReturnToGo()}
    for name in ("mean", "leave_one_out", *["greedy"] * runs_greedy, "linear"):
        all_estimators[name] = ReturnToGo(create_baseline(name, model.observation_space))
    all_estimators |= {"value": CriticReturn(), "td": OneStepTD()}
    if hasattr(model, "current_estimator"):
        is_built_in = model.estimator is None and getattr(model, "baseline", "value") in NAMES
        if not is_built_in or model.gae_lambda != 1:
            all_estimators["own"] = deepcopy(model.current_estimator())
    for name, argument in deepcopy(dict(custom_estimators)).items():
        if name in all_estimators:
            raise ValueError(f"estimators cannot use the name {name!r}, which is taken.")
        custom = validation.resolve_object("estimators", argument)
        if isinstance(custom, Baseline):
            all_estimators[name] = ReturnToGo(create_baseline(custom, model.observation_space))
        else:
            all_estimators[name] = CheckedEstimator(custom)
    return all_estimators


def _compute_advantages(
    model: OnPolicyAlgorithm,
    runner: EpisodeRunner,
    all_estimators: dict[str, Estimator],
    fitting_batch: Batch,
    scored_batch: Batch,
    seed: int,
) -> np.ndarray:
    """Target − baseline at every step of ``scored_batch``: one row for each estimator."""
    is_trained = getattr(model, "has_critic", True) and sb3_internals.get_update_count(model) > 0
    critic = runner.backend
    if not is_trained:
        critic = create_trainable_backend(runner.copy_policy(), critic.requested_name)
        fit_new_critic(critic, fitting_batch, seed)
    for batch in (fitting_batch, scored_batch):
        batch.values, batch.last_values = critic.predict_batch_values(batch)
        batch.tail_values = formulas.bootstrap_values(batch.last_values, batch.terminated)

    def compute_tail_values(batch: Batch) -> np.ndarray:
        """A trained critic predicts the targets of its training, so it is scored against those."""
        if not is_trained:
            return np.zeros_like(batch.tail_values)
        return model.compute_tail_values(batch) if hasattr(model, "compute_tail_values") else batch.tail_values

    discounts: np.ndarray | int = 1
    if getattr(model, "discount_gradient", False):
        discounts = formulas.discounts(scored_batch.time_steps, scored_batch.gamma)
    rows = []
    for name, estimator in all_estimators.items():
        fitting, scored = (
            batch if name == "td" else replace(batch, tail_values=compute_tail_values(batch))
            for batch in (fitting_batch, scored_batch)
        )
        estimator.fit(fitting, estimator(fitting)[0])
        targets, baselines = estimator(scored)
        rows.append((targets - baselines) * (1 if estimator.holds_discount else discounts))
    return np.stack(rows)


def _compute_undiscounted_advantages(model: OnPolicyAlgorithm, fitting_batch: Batch, scored_batch: Batch) -> np.ndarray:
    """The critic predicts discounted returns, so these have the linear baseline."""
    estimator = ReturnToGo(create_baseline("linear", model.observation_space))
    fitting = replace(fitting_batch, gamma=1.0)
    estimator.fit(fitting, estimator(fitting)[0])
    targets, baselines = estimator(replace(scored_batch, gamma=1.0))
    return targets - baselines


def _create_runner(model: OnPolicyAlgorithm, env: EnvLike | None) -> EpisodeRunner:
    vec_env = model.env if env is None else as_vec_env(env)
    if vec_env is None:
        raise ValueError("This model has no env to run episodes in. Pass env=, or load it with one.")
    *wrappers, container = get_wrapper_chain(vec_env)
    if env is not None and model.env is not None and unwrap_vec_normalize(model.env) and not wrappers:
        wrappers = get_wrapper_chain(model.env)[:-1]
    outermost = wrappers[0] if wrappers else container
    if (
        outermost.observation_space.shape != model.observation_space.shape
        or outermost.action_space != model.action_space
    ):
        raise ValueError(
            f"The env's spaces ({outermost.observation_space}, {outermost.action_space}) are not the "
            f"model's ({model.observation_space}, {model.action_space})."
        )
    backend_name = getattr(model, "backend", "auto")
    return EpisodeRunner.from_policy(model.policy, backend_name, model.sde_sample_freq, container, wrappers)


def _run_groups(
    model: OnPolicyAlgorithm,
    runner: EpisodeRunner,
    seed: int,
    group_size: int,
    runs_greedy: bool,
    advance_progress: Callable,
    group_indices: range,
) -> Iterator[Batch]:
    """One batch for each group."""
    max_bytes = getattr(model, "max_batch_bytes", MAX_BATCH_BYTES)
    memory = MemoryLimit.of(max_bytes, model.observation_space, model.action_space, runner.backend.is_maskable)
    one_group = EpisodeLimit(
        n_episodes=group_size,
        min_steps=0,
        max_episode_steps=getattr(model, "max_episode_steps", MAX_EPISODE_STEPS),
        memory=memory,
        group_size=group_size,
        runs_greedy=runs_greedy,
    )

    def run_round(current_round: Round) -> Batch:
        episodes = [runner.run_episode(seed, key, one_group).batch for key in current_round.keys]
        return join_episodes(current_round.keys, episodes)

    step_count = 0
    for finished_count, group_index in enumerate(group_indices, 1):
        group = collect_groups(one_group, run_round, first_group_index=group_index)
        assert group is not None
        group.gamma = float(model.gamma)
        step_count += len(group)
        memory.check(step_count, "n_episodes")
        memory.check_projection(step_count, finished_count, len(group_indices))
        advance_progress()
        yield group


@contextmanager
def _show_progress(total: int, is_shown: bool) -> Iterator[Callable]:
    if not is_shown:
        yield lambda: None
        return
    with import_extra("tqdm", "progress").tqdm(total=total, desc="Collecting and differentiating", leave=False) as bar:
        yield bar.update
