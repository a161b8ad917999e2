"""The ``Collector`` that runs episodes on workers."""

import uuid
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg import sb3_internals
from sb3_pg.backends import Backend
from sb3_pg.data.batch import Batch
from sb3_pg.data.observations import Observations
from sb3_pg.data.step_store import StepStore
from sb3_pg.parallel import normalization, tasks
from sb3_pg.parallel.env_copying import EnvSource, pickle_wrappers
from sb3_pg.parallel.env_validation import ReconstructedPartsCheck, get_unsupported_reason
from sb3_pg.parallel.episode_runner import (
    EpisodeResult,
    EpisodeRunner,
    RunnerSetup,
    isolate_global_state,
    pickle_policy,
    pickle_state,
)
from sb3_pg.parallel.pool import WorkerPool
from sb3_pg.parallel.snapshot import EnvSnapshot
from sb3_pg.parallel.tasks import StateCheckRequest, Task
from sb3_pg.rollout import groups
from sb3_pg.rollout.loop import Position
from sb3_pg.rollout.observer import RolloutObserver
from sb3_pg.rollout.replay import RETURN_KEY
from sb3_pg.rollout.stop_conditions import EpisodeLimit, StopCondition
from sb3_pg.vec_env.conversion import get_wrapper_chain
from sb3_pg.vec_env.monitors import get_monitors, write_monitor_files

_COPY_ADVICE = "For workers, pass an env id or a function that makes the env."
#: By container: the number of episodes that copies of its envs have run, over all calls of ``learn``.
_copied_episode_counts: WeakKeyDictionary[VecEnv, int] = WeakKeyDictionary()


class ParallelCollector:
    """Runs episodes on ``n_workers`` local processes, on ``executor``, or with ``n_workers=0`` in this process.

    Every episode starts from a seed, so no observation or position carries over from batch to batch.
    """

    observations: Observations | None = None
    episode_starts: np.ndarray | None = None

    def __init__(
        self, rng: np.random.Generator, sde_sample_freq: int, n_workers: int | None, executor: Executor | None
    ) -> None:
        self.rng = rng
        self.sde_sample_freq = sde_sample_freq
        self._pool = WorkerPool(n_workers, executor) if n_workers or executor is not None else None
        #: Replaces the pool if ``n_workers`` is 0.
        self._local_runner: EpisodeRunner | None = None
        self._reconstructed_parts_check = ReconstructedPartsCheck()
        self._batch_count = 0
        self._setup_id = ""
        # The setup is reused while these two compare equal.
        self._setup_inputs: tuple = ()
        self._snapshots: list[EnvSnapshot] = []

    def set_env(
        self, env: VecEnv, store: StepStore, observations: Observations | None, position: Position | None
    ) -> None:
        self._env = env

    def collect_rollout(
        self, backend: Backend, stop_condition: StopCondition, observer: RolloutObserver
    ) -> Batch | None:
        assert isinstance(stop_condition, EpisodeLimit)
        source = EnvSource(get_wrapper_chain(self._env)[-1], _COPY_ADVICE)
        rng_state = self.rng.bit_generator.state
        try:
            batch, episodes = self._run_batch(source, backend, stop_condition)
        except BaseException:
            self.rng.bit_generator.state = rng_state
            self._setup_inputs = ()
            raise
        self._batch_count += 1
        self._update_env_state(source, episodes)
        self._write_monitor_files(source, episodes)
        return batch if observer.notify_batch(batch, list(map(_create_last_info, episodes))) else None

    def get_position(self) -> Position | None:
        return None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._close_runners()

    def _uses_live_envs(self, source: EnvSource) -> bool:
        """Whether the user's envs run the episodes themselves, instead of copies."""
        return self._pool is None and bool(source.envs.local_envs)

    def _run_batch(self, source: EnvSource, backend: Backend, limit: EpisodeLimit) -> tuple[Batch, list[EpisodeResult]]:
        """The batch, and the results of its episodes apart from the greedy ones."""
        is_setup_new = self._update_setup(source, backend)
        batch_task = Task(
            setup_id=self._setup_id,
            setup=self._setup if is_setup_new else None,
            pickled_state=pickle_state(backend.policy, get_wrapper_chain(self._env)[:-1]),
            batch_seed=int(self.rng.integers(2**63)),
            limit=limit,
        )
        sampled_episodes: list[EpisodeResult] = []

        def run_round(current_round: groups.Round) -> Batch:
            keys = current_round.keys
            task = replace(batch_task, keys=keys, state_check=self._create_state_check(current_round, limit))
            episodes = self._run_task(task, current_round.previous_step_count)
            sampled_episodes.extend(episode for key, episode in zip(keys, episodes, strict=True) if not key.is_greedy)
            return groups.join_episodes(keys, [episode.batch for episode in episodes])

        batch = groups.collect_groups(limit, run_round)
        assert batch is not None
        return batch, sampled_episodes

    def _run_task(self, task: Task, previous_step_count: int) -> list[EpisodeResult]:
        if self._pool is not None:
            return self._pool.run_episodes(task, self._setup, previous_step_count)
        assert self._local_runner is not None
        with isolate_global_state():
            return tasks.run_episodes(self._local_runner, task, previous_step_count)

    def _create_state_check(self, current_round: groups.Round, limit: EpisodeLimit) -> StateCheckRequest:
        """One copy is checked in each round, and thoroughly in the first round of batches 1, 2, 4, 8 and so on."""
        container = get_wrapper_chain(self._env)[-1]
        episode_count = _copied_episode_counts.get(container, 0) + current_round.group_indices.stop * limit.group_size
        is_power_of_two = (self._batch_count + 1).bit_count() == 1
        return StateCheckRequest(
            key=current_round.keys[self._batch_count % len(current_round.keys)],
            episodes_per_env=episode_count / container.num_envs,
            is_thorough=is_power_of_two and current_round.group_indices.start == 0,
        )

    def _update_setup(self, source: EnvSource, backend: Backend) -> bool:
        """Create a new setup if the env or the policy has changed, and return whether it has."""
        uses_live_envs = self._uses_live_envs(source)
        pickled_wrappers = pickle_wrappers(get_wrapper_chain(self._env)[:-1], _COPY_ADVICE)
        setup_inputs = (backend, self._env, pickled_wrappers, self.sde_sample_freq, source.envs.local_envs)
        if uses_live_envs and setup_inputs == self._setup_inputs:
            return False
        # Also for live envs, so that n_workers=0 fails where workers would.
        snapshots = source.take_snapshots()
        has_changed = setup_inputs != self._setup_inputs or snapshots != self._snapshots
        if has_changed:
            self._replace_setup(source, backend, snapshots, pickled_wrappers)
        self._snapshots = snapshots if uses_live_envs else self._check_reconstructed_parts(source, snapshots)
        self._setup_inputs = setup_inputs
        return has_changed

    def _replace_setup(
        self, source: EnvSource, backend: Backend, snapshots: list[EnvSnapshot], pickled_wrappers: bytes
    ) -> None:
        is_copied = not self._uses_live_envs(source)
        for reason in source.envs.apply_to_all(partial(get_unsupported_reason, is_copied=is_copied)):
            if reason is not None:
                raise ValueError(reason)
        self._close_runners()
        self._setup_id = uuid.uuid4().hex
        self._setup = RunnerSetup(
            pickled_policy=pickle_policy(backend.policy),
            backend_name=backend.requested_name,
            sde_sample_freq=self.sde_sample_freq,
            snapshots=snapshots,
            pickled_wrappers=pickled_wrappers,
            info_keywords=tuple(key for monitor in get_monitors(self._env) for key in monitor.info_keywords),
        )
        if self._pool is None:
            self._local_runner = EpisodeRunner(self._setup, source.envs.local_envs, has_peers=is_copied)

    def _check_reconstructed_parts(self, source: EnvSource, snapshots: list[EnvSnapshot]) -> list[EnvSnapshot]:
        """Check all envs in the first batch, and one in each later batch. Returns the snapshots after the check."""
        snapshots = list(snapshots)
        env_indices = [self._batch_count % len(snapshots)] if self._batch_count else range(len(snapshots))
        for env_index in env_indices:
            if snapshots[env_index].reconstructed_parts:
                with isolate_global_state():
                    self._reconstructed_parts_check.run(source, env_index)
                # The check steps the env, which must not count as a change by the user.
                snapshots[env_index] = source.take_snapshot(env_index)
        return snapshots

    def _update_env_state(self, source: EnvSource, episodes: Sequence[EpisodeResult]) -> None:
        """Give the model's VecEnv wrappers the state that they would have after running ``episodes``."""
        *wrappers, container = get_wrapper_chain(self._env)
        if self._uses_live_envs(source):
            assert self._local_runner is not None
            custom_wrappers = [wrapper for wrapper in wrappers if sb3_internals.is_custom_wrapper(wrapper)]
            for seeded_env in self._local_runner.envs.values():
                for wrapper, clone in zip(custom_wrappers, seeded_env.custom_wrappers, strict=True):
                    vars(wrapper).update(sb3_internals.get_wrapper_attributes(clone))
        else:
            _copied_episode_counts[container] = _copied_episode_counts.get(container, 0) + len(episodes)
        for episode in episodes:
            normalization.update_statistics(wrappers, episode.statistics_updates)

    def _write_monitor_files(self, source: EnvSource, episodes: Sequence[EpisodeResult]) -> None:
        vec_env_records = [
            {"r": episode.episode_return, "l": len(episode.batch), **episode.keyword_values} for episode in episodes
        ]
        write_monitor_files(self._env, vec_env_records)
        single_env_records = [episode.info["episode"] for episode in episodes if "episode" in episode.info]
        source.envs.apply(0, partial(write_monitor_files, records=single_env_records))

    def _close_runners(self) -> None:
        tasks.close_cached_runners(self._setup_id)  # An executor's threads cache theirs in this process.
        if self._local_runner is not None:
            self._local_runner.close()
            self._local_runner = None


def _create_last_info(episode: EpisodeResult) -> dict:
    """The info that ``BatchReplay`` takes for ``episode``."""
    info: dict = episode.info | {RETURN_KEY: episode.episode_return}
    if "episode" in info:
        info["episode"] = info["episode"] | episode.keyword_values
    return info
