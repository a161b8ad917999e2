"""The interface through which an algorithm gets its batches, and its implementation on the model's own VecEnv."""

from typing import Protocol

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.backends import Backend
from sb3_pg.data.batch import Batch
from sb3_pg.data.observations import Observations
from sb3_pg.data.step_store import StepStore
from sb3_pg.rollout.loop import EnvLoop, Position
from sb3_pg.rollout.observer import RolloutObserver
from sb3_pg.rollout.seeded_rounds import SeededRoundRunner
from sb3_pg.rollout.stop_conditions import EpisodeLimit, StopCondition


class Collector(Protocol):
    """Lasts for one call of ``learn``. Its owner may replace ``rng`` and ``sde_sample_freq`` between two batches."""

    rng: np.random.Generator
    sde_sample_freq: int
    #: The envs' observations and episode start flags after the last batch. ``None`` means that they need a reset.
    observations: Observations | None
    episode_starts: np.ndarray | None

    def set_env(
        self, env: VecEnv, store: StepStore, observations: Observations | None, position: Position | None
    ) -> None:
        """Collect from ``env`` into ``store``. ``observations=None`` resets the envs first."""

    def collect_rollout(
        self, backend: Backend, stop_condition: StopCondition, observer: RolloutObserver
    ) -> Batch | None:
        """The next batch, or ``None`` if ``observer`` stopped it."""

    def get_position(self) -> Position | None:
        """How far each env is into its episode."""

    def close(self) -> None: ...


class VecEnvCollector:
    """Steps the envs in this process."""

    def __init__(self, rng: np.random.Generator, sde_sample_freq: int) -> None:
        self.rng = rng
        self.sde_sample_freq = sde_sample_freq
        self.observations: Observations | None = None
        self.episode_starts: np.ndarray | None = None
        self._initial_position: Position | None = None
        self._loop: EnvLoop | None = None

    def set_env(
        self, env: VecEnv, store: StepStore, observations: Observations | None, position: Position | None
    ) -> None:
        self._env = env
        self._store = store
        self.observations = observations
        self._initial_position = position
        self._loop = None

    def collect_rollout(
        self, backend: Backend, stop_condition: StopCondition, observer: RolloutObserver
    ) -> Batch | None:
        loop = self._loop
        if loop is None:
            loop = EnvLoop(self._env, backend, self.rng, self.sde_sample_freq)
            self._loop = loop
            if self.observations is None:
                loop.reset()
            else:
                loop.resume(self.observations, self._initial_position)
        elif observer.may_use_env:
            loop.stepper.refresh()
        loop.backend = backend
        loop.rng = self.rng
        loop.sde_sample_freq = self.sde_sample_freq
        backend.tracks_critic_state = observer.observes_steps or not stop_condition.whole_episodes
        if isinstance(stop_condition, EpisodeLimit) and stop_condition.shares_starts:
            batch = SeededRoundRunner(loop, stop_condition, self._store, observer).collect_batch()
        else:
            batch = loop.collect(stop_condition, self._store, observer)
        self.observations = loop.obs
        self.episode_starts = loop.episode_starts
        return batch

    def get_position(self) -> Position | None:
        return self._initial_position if self._loop is None else self._loop.get_position()

    def close(self) -> None:
        """The envs belong to the model, so there is nothing to release."""
