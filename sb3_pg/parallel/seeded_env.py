"""One env inside copies of the VecEnv's wrappers, which starts every episode from a seed."""

import pickle
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_pg import sb3_internals
from sb3_pg.parallel import env_state
from sb3_pg.vec_env.conversion import get_wrapper_chain
from sb3_pg.vec_env.output_space import promote_frame_stacks
from sb3_pg.vec_env.single_envs import get_env_chain


@dataclass
class EpisodeStart:
    """Everything that determines how an episode starts."""

    env_seed: int
    global_seed: int
    #: For the env's other random generators. ``None`` leaves them alone, which is correct if the env has no copies.
    generator_seed: tuple[int, ...] | None
    #: The attributes ``obs_rms`` and ``ret_rms`` of each ``VecNormalize``, from the outside in.
    statistics: list[dict[str, object]]


class _SkipUnseededResets(gym.Wrapper):
    """Every episode starts with a seeded reset, so the VecEnv's autoreset would be wasted work."""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        if seed is not None:
            self._reset_result = self.env.reset(seed=seed)
        return self._reset_result


class SeededEnv:
    """A VecEnv of ``single_env`` with the wrappers that ``pickle_wrappers`` has serialised."""

    def __init__(self, single_env: gym.Env, pickled_wrappers: bytes) -> None:
        self.single_env = single_env
        monitored_env = single_env if is_wrapped(single_env, Monitor) else Monitor(single_env)
        self.vec_env: VecEnv = DummyVecEnv([lambda: _SkipUnseededResets(monitored_env)])
        for apply_wrapper in pickle.loads(pickled_wrappers):
            self.vec_env = apply_wrapper(self.vec_env)
        layers = get_wrapper_chain(self.vec_env)
        promote_frame_stacks(layers)
        self.normalizers = [layer for layer in layers if isinstance(layer, VecNormalize)]
        self.custom_wrappers = [layer for layer in layers if sb3_internals.is_custom_wrapper(layer)]
        #: The layers that may have cross-episode state.
        self.stateful_layers = [*get_env_chain(single_env), *self.custom_wrappers]
        self._generators = env_state.find_generators(self.stateful_layers)

    def reset(self, start: EpisodeStart) -> Any:
        env_state.seed_global_generators(start.global_seed)
        if start.generator_seed is not None:
            env_state.seed_generators(self._generators, start.generator_seed)
        for normalizer, statistics in zip(self.normalizers, start.statistics, strict=True):
            vars(normalizer).update(statistics)
        self.vec_env.seed(start.env_seed)
        return self.vec_env.reset()

    def close(self) -> None:
        self.vec_env.close()
