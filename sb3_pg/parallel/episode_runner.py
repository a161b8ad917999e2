"""Runs single episodes that depend only on their seeds, and not on the process that runs them."""

import io
import pickle
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_pg.backends import create_backend
from sb3_pg.data.batch import Batch
from sb3_pg.data.step_store import StepStore
from sb3_pg.parallel import normalization
from sb3_pg.parallel.env_copying import EnvSource, pickle_wrappers
from sb3_pg.parallel.env_validation import CrossEpisodeStateCheck, EpisodeRecording
from sb3_pg.parallel.seeded_env import EpisodeStart, SeededEnv
from sb3_pg.parallel.snapshot import EnvSnapshot
from sb3_pg.policies.introspection import Policy, unwrap_compiled
from sb3_pg.rollout.groups import EpisodeKey
from sb3_pg.rollout.loop import EnvLoop
from sb3_pg.rollout.observer import RolloutObserver, VectorStep
from sb3_pg.rollout.stop_conditions import EpisodeLimit
from sb3_pg.vec_env.monitors import suppress_monitors


@dataclass(frozen=True)
class RunnerSetup:
    """The policy and the env, in a form that can be sent to another process."""

    pickled_policy: bytes
    backend_name: str
    sde_sample_freq: int
    snapshots: list[EnvSnapshot]
    pickled_wrappers: bytes
    #: The keys of an episode's last info that the VecEnv's monitors add to its record.
    info_keywords: tuple[str, ...] = ()


@dataclass
class EpisodeResult:
    batch: Batch
    #: The ``episode`` and ``is_success`` entries of the last info.
    info: dict
    #: The return at full precision.
    episode_return: float
    #: The last info's values for ``RunnerSetup.info_keywords``.
    keyword_values: dict
    #: One for each ``VecNormalize``, from the outside in.
    statistics_updates: list[normalization.StatisticsUpdate]


class _EpisodeObserver(RolloutObserver):
    def __init__(self, normalizers: list[VecNormalize], recording: EpisodeRecording | None) -> None:
        self.statistics_recorders = [normalization.StatisticsRecorder(normalizer) for normalizer in normalizers]
        self.observes_steps = bool(normalizers) or recording is not None
        self.last_info: dict = {}
        self.episode_return = 0.0
        self._recording = recording

    def notify_step(self, step: VectorStep) -> bool:
        for recorder in self.statistics_recorders:
            recorder.record_step()
        if self._recording is not None:
            self._recording.add_step(step.env_actions, step.new_obs, step.rewards, step.dones)
        return True

    def notify_episodes(self, episodes: Sequence[tuple[dict, float, int]]) -> None:
        self.last_info, self.episode_return, _ = episodes[-1]


class EpisodeRunner:
    """Runs a copy of a policy in copies of the envs, or in ``live_envs`` if those are given.

    :param has_peers: Whether other runners have copies of the same envs.
    """

    def __init__(self, setup: RunnerSetup, live_envs: Sequence[gym.Env] = (), has_peers: bool = False) -> None:
        self._setup = setup
        self._live_envs = live_envs
        self._has_peers = has_peers
        self.backend = create_backend(self.copy_policy(), setup.backend_name)
        if self.backend.is_recurrent:
            self.backend.tracks_critic_state = False
        self._statistics: list[dict[str, object]] = []
        # The following are by env index, and are filled on first use.
        self.envs: dict[int, SeededEnv] = {}
        self._loops: dict[int, EnvLoop] = {}
        self._state_checks: dict[int, CrossEpisodeStateCheck] = {}
        self._episode_counts: Counter[int] = Counter()

    @classmethod
    def from_policy(
        cls, policy: BasePolicy, backend_name: str, sde_sample_freq: int, container: VecEnv, wrappers: Sequence[VecEnv]
    ) -> "EpisodeRunner":
        """A runner that modifies neither the policy nor the env. ``wrappers`` go from the outside in."""
        advice = "Pass env= an env id or a function that makes the env."
        snapshots = EnvSource(container, advice).take_snapshots()
        pickled_wrappers = pickle_wrappers(wrappers, advice)
        runner = cls(RunnerSetup(pickle_policy(policy), backend_name, sde_sample_freq, snapshots, pickled_wrappers))
        runner.load_state(pickle_state(policy, wrappers))
        return runner

    def copy_policy(self) -> Policy:
        """Another copy of the policy as it was sent, on the CPU and with no optimiser."""
        return torch.load(io.BytesIO(self._setup.pickled_policy), map_location="cpu", weights_only=False)

    def load_state(self, pickled_state: bytes) -> None:
        """Load the weights and the normalisation statistics from the result of ``pickle_state``."""
        weights, self._statistics = pickle.loads(pickled_state)
        for name, tensor in _get_named_tensors(self.backend.policy).items():
            tensor.copy_(torch.from_numpy(weights[name]))

    def run_episode(self, batch_seed: int, key: EpisodeKey, limit: EpisodeLimit) -> EpisodeResult:
        """Call it inside ``isolate_global_state``. The episodes of a group differ only in their actions."""
        env_index = self._get_env_index(key, limit)
        env = self._get_env(env_index)
        group_seed = (batch_seed, key.group_index)
        rng = np.random.default_rng(group_seed)
        env_seed, global_seed = rng.integers(2**31, size=2).tolist()
        if key.member_index:
            rng = np.random.default_rng(np.random.SeedSequence(group_seed, spawn_key=(key.member_index,)))
        generator_seed = (*group_seed, key.member_index) if self._has_peers else None
        start = EpisodeStart(env_seed, global_seed, generator_seed, self._statistics)

        with suppress_monitors(env.single_env, keep_statistics=bool(self._live_envs) and not key.is_greedy):
            obs = env.reset(start)
            recording = None
            if self._has_peers and env_index not in self._state_checks:
                recording = EpisodeRecording(env, start, obs)
            if env_index not in self._loops:  # Not earlier, because ``reset`` gives VecNormalize its statistics.
                self._loops[env_index] = EnvLoop(env.vec_env, self.backend, rng, self._setup.sde_sample_freq)
            loop = self._loops[env_index]
            loop.rng = rng
            loop.resume(obs)
            observer = _EpisodeObserver(env.normalizers, recording)
            one_episode = EpisodeLimit(1, 0, limit.max_episode_steps, limit.memory)
            batch = loop.collect(one_episode, StepStore(), observer, deterministic=key.is_greedy)
        assert batch is not None
        self._episode_counts[env_index] += 1

        last_info = observer.last_info
        result = EpisodeResult(
            batch=batch,
            info={name: last_info[name] for name in ("episode", "is_success") if name in last_info},
            episode_return=observer.episode_return,
            keyword_values={name: last_info[name] for name in self._setup.info_keywords},
            statistics_updates=[recorder.compute_update() for recorder in observer.statistics_recorders],
        )
        if recording is not None:
            self._state_checks[env_index] = CrossEpisodeStateCheck(env, recording, partial(self._copy_env, env_index))
            self._state_checks[env_index].run(episode_fraction=1, is_thorough=False)
        return result

    def check_cross_episode_state(
        self, key: EpisodeKey, limit: EpisodeLimit, episodes_per_env: float, is_thorough: bool
    ) -> None:
        """Raise if the env that ran ``key`` would behave differently after ``episodes_per_env`` episodes."""
        env_index = self._get_env_index(key, limit)
        if env_index in self._state_checks:
            episode_fraction = min(self._episode_counts[env_index] / episodes_per_env, 1)
            self._state_checks[env_index].run(episode_fraction, is_thorough)

    def close(self) -> None:
        if not self._live_envs:
            for env in self.envs.values():
                env.close()

    def _get_env_index(self, key: EpisodeKey, limit: EpisodeLimit) -> int:
        return (limit.first_env + key.group_index) % len(self._setup.snapshots)

    def _get_env(self, env_index: int) -> SeededEnv:
        if env_index not in self.envs:
            if self._live_envs:
                self.envs[env_index] = SeededEnv(self._live_envs[env_index], self._setup.pickled_wrappers)
            else:
                self.envs[env_index] = self._copy_env(env_index, None)
        return self.envs[env_index]

    def _copy_env(self, env_index: int, current_env: gym.Env | None) -> SeededEnv:
        """A copy of ``current_env``, or else of the env as it was sent."""
        snapshot = self._setup.snapshots[env_index]
        if current_env is not None:
            snapshot = EnvSnapshot.from_env(current_env, snapshot.get_factory())
        return SeededEnv(snapshot.restore(), self._setup.pickled_wrappers)


def pickle_policy(policy: BasePolicy) -> bytes:
    policy = copy(unwrap_compiled(policy))
    policy.optimizer = SimpleNamespace(param_groups=[])  # Its state is large.
    file = io.BytesIO()
    torch.save(policy, file, pickle_module=cloudpickle)
    return file.getvalue()


def pickle_state(policy: BasePolicy, wrappers: Sequence[VecEnv]) -> bytes:
    """What changes with every batch: the weights and the normalisation statistics."""
    weights = {name: tensor.cpu().numpy() for name, tensor in _get_named_tensors(policy).items()}
    return cloudpickle.dumps((weights, normalization.get_statistics(wrappers)))


def _get_named_tensors(policy: BasePolicy) -> dict[str, torch.Tensor]:
    policy = unwrap_compiled(policy)
    return {name: tensor.detach() for name, tensor in (*policy.named_parameters(), *policy.named_buffers())}


@contextmanager
def isolate_global_state() -> Iterator[None]:
    """Use one torch thread, so that sums round identically everywhere, and restore the global random generators."""
    thread_count = torch.get_num_threads()
    python_rng_state = random.getstate()
    numpy_rng_state = np.random.get_state()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
        random.setstate(python_rng_state)
        np.random.set_state(numpy_rng_state)
