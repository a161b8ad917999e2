"""Runs rounds of episode groups on the model's VecEnv."""

from dataclasses import replace

import numpy as np
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_pg.data import observations
from sb3_pg.data.batch import Batch
from sb3_pg.data.observations import Observations
from sb3_pg.data.step_store import StepStore
from sb3_pg.rollout import groups
from sb3_pg.rollout.loop import EnvLoop
from sb3_pg.rollout.observer import RolloutObserver
from sb3_pg.rollout.stop_conditions import EpisodeLimit
from sb3_pg.vec_env.monitors import suppress_monitors


class _StepCounter(RolloutObserver):
    """Greedy episodes count in ``num_timesteps``, but are not training episodes."""

    def __init__(self, observer: RolloutObserver) -> None:
        self._observer = observer

    def count_steps(self, count: int) -> None:
        self._observer.count_steps(count)


class SeededRoundRunner:
    """Resets all envs with their episodes' seeds and runs one episode in each, until the round is complete."""

    def __init__(self, loop: EnvLoop, limit: EpisodeLimit, store: StepStore, observer: RolloutObserver) -> None:
        self._loop = loop
        self._limit = limit
        self._store = store
        self._observer = observer
        self._normalizer = unwrap_vec_normalize(loop.env)

    def collect_batch(self) -> Batch | None:
        # VecNormalize's statistics change between episodes.
        return groups.collect_groups(self._limit, self._run_round, validates_starts=self._normalizer is None)

    def _run_round(self, current_round: groups.Round) -> Batch | None:
        group_size = self._limit.group_size
        group_seeds = self._loop.rng.integers(2**31, size=len(current_round.group_indices))
        greedy = None
        if self._limit.runs_greedy:  # These run first, so that they cannot depend on the batch's actions.
            with suppress_monitors(self._loop.env):
                greedy = self._run_episodes(group_seeds, StepStore(), _StepCounter(self._observer), deterministic=True)
        sampled = self._run_episodes(group_seeds.repeat(group_size), self._store, self._observer, deterministic=False)
        if sampled is None:
            return None

        batch, first_obs = sampled
        if greedy is None:
            group_first_obs = observations.take(first_obs, slice(None, None, group_size))
        else:
            greedy_batch, group_first_obs = greedy
            batch = replace(batch, greedy=greedy_batch)
        group_rows = np.arange(len(group_seeds)).repeat(group_size)
        groups.validate_equal_starts(first_obs, observations.take(group_first_obs, group_rows))
        return batch

    def _run_episodes(
        self, seeds: np.ndarray, store: StepStore, observer: RolloutObserver, deterministic: bool
    ) -> tuple[Batch, Observations] | None:
        """One episode for each seed, and their unnormalised first observations."""
        loop = self._loop
        n_envs = loop.env.num_envs
        parts = []
        first_obs_parts = []
        step_count = 0
        for offset in range(0, len(seeds), n_envs):
            part_seeds = seeds[offset : offset + n_envs]
            loop.reset(np.resize(part_seeds, n_envs).tolist())
            raw_obs = loop.obs if self._normalizer is None else self._normalizer.get_original_obs()
            first_obs_parts.append(observations.take(raw_obs, np.arange(len(part_seeds))))
            store.pos = 0
            part_limit = EpisodeLimit(len(part_seeds), 0, self._limit.max_episode_steps, self._limit.memory)
            part = loop.collect(part_limit, store, observer, deterministic)
            if part is None:
                return None
            parts.append(part)
            step_count += len(part)
            self._limit.memory.check(step_count, "n_episodes")
        return Batch.join(parts), observations.concatenate(first_obs_parts)
