"""From candidates to the runs that they need."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import cloudpickle
import gymnasium as gym

from sb3_pg import validation
from sb3_pg.benchmark.candidates import Candidate
from sb3_pg.benchmark.configs import resolve_config
from sb3_pg.benchmark.options import BenchmarkOptions
from sb3_pg.benchmark.runs import Run, create_runs
from sb3_pg.benchmark.training import validate_run
from sb3_pg.validation import UsageError
from sb3_pg.zoo.config import parse_settings


@dataclass
class PlanEntry:
    """One candidate on one env."""

    candidate: Candidate
    env_id: str
    config_name: str = ""
    runs: list[Run] = field(default_factory=list)
    #: Why an implicit candidate has no runs on this env.
    error: str | None = None


def create_plan(candidates: Sequence[Candidate], options: BenchmarkOptions) -> list[PlanEntry]:
    plan = []
    for env_id in options.env_ids:
        total_timesteps = options.get_timesteps(env_id)
        for candidate in candidates:
            entry = _create_entry(candidate, env_id, total_timesteps, options)
            if options.equal_steps and entry.runs:
                total_timesteps = entry.runs[0].settings["n_timesteps"]
            plan.append(entry)
    return _remove_redundant_candidates(plan)


def validate_plan(plan: Sequence[PlanEntry], finished_keys: Collection[str], uses_workers: bool) -> None:
    """Build each named candidate's model once, so that an invalid setting is reported before any run starts."""
    for entry in plan:
        if not entry.candidate.is_implicit and any(run.key not in finished_keys for run in entry.runs):
            with _name_candidate_in_errors(entry.candidate, entry.env_id):
                if uses_workers:
                    cloudpickle.dumps(entry.runs[0])
                validate_run(entry.runs[0])


def _create_entry(
    candidate: Candidate, env_id: str, total_timesteps: int | None, options: BenchmarkOptions
) -> PlanEntry:
    if unknown := validation.describe_unknown_names([env_id], gym.registry):
        if candidate.is_implicit:
            return PlanEntry(candidate, env_id, error=f"no env is registered as {unknown}")
        raise UsageError(f"No env is registered as {unknown}.")
    with _name_candidate_in_errors(candidate, env_id):
        try:
            config_name, settings = resolve_config(candidate, env_id, total_timesteps)
        except Exception as error:
            if not candidate.is_implicit or isinstance(error, UsageError):
                raise
            return PlanEntry(candidate, env_id, error=f"{type(error).__name__}: {error}")
        parse_settings(settings, candidate.algo, "its settings")
        seeds = [int(seed) for seed in options.seeds]
        runs = create_runs(
            candidate.algo, env_id, seeds, settings, options.n_eval_episodes, options.device, options.gym_packages
        )
    return PlanEntry(candidate, env_id, config_name, runs)


@contextmanager
def _name_candidate_in_errors(candidate: Candidate, env_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The constructors of SB3 and of envs raise many types, AssertionError among them.
        message = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise UsageError(f"{candidate.description}, on {env_id}: {message}") from error


def _remove_redundant_candidates(plan: list[PlanEntry]) -> list[PlanEntry]:
    """Drop an implicit second config that equals the first on every env, as it does where the Zoo has no entry."""
    seen_keys: set[str] = set()
    required_labels = set()
    for entry in plan:
        keys = {run.key for run in entry.runs}
        if not entry.candidate.is_implicit or entry.candidate.base_config == "tuned" or keys - seen_keys:
            required_labels.add(entry.candidate.label)
        seen_keys |= keys
    return [entry for entry in plan if entry.candidate.label in required_labels]
