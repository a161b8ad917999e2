"""ALE's and EnvPool's Atari envs, which may clip rewards and end an episode at each lost life."""

import warnings
from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from sb3_pg.vec_env.infos import VectorInfo, get_info_column

#: Random actions lose a life well within this many steps.
MAX_PROBE_STEPS = 2000
#: Probing steps the env, so it happens once for each.
_probed_settings: WeakKeyDictionary[VectorEnv, dict[str, bool]] = WeakKeyDictionary()


def is_ale(env: VectorEnv) -> bool:
    return any(cls.__name__ == "AtariVectorEnv" for cls in type(env.unwrapped).__mro__)


class AtariGameTracker:
    """Tracks whole games and unclipped scores, as a ``Monitor`` under SB3's ``AtariWrapper`` does."""

    def __init__(self, env: VectorEnv) -> None:
        #: The env to step, which may replace the given one.
        self.env = env
        self.is_ale = is_ale(env)
        #: Whether the caller has to clip the rewards of ``env``.
        self.clips_rewards = False
        #: Whether a lost life ends an episode.
        self.ends_on_life_loss = False
        self._frame_numbers = np.zeros(env.num_envs, np.int64)
        self._has_restarted = np.zeros(env.num_envs, bool)
        if self.is_ale:
            self._configure_ale(env)
        else:
            self.ends_on_life_loss = bool(vars(env.unwrapped)["spec"].config.episodic_life)

    def _configure_ale(self, env: VectorEnv) -> None:
        base = env.unwrapped
        settings = base.spec.kwargs if base.spec else _get_probed_settings(base)
        self.ends_on_life_loss = bool(settings.get("episodic_life") or settings.get("life_loss_info"))
        clips_rewards = settings.get("reward_clipping", True)
        if base.spec and env is base and (clips_rewards or self.ends_on_life_loss):
            # reward_clipping loses the score, and episodic_life restarts the game at each lost life.
            # life_loss_info ends the episode and continues the game.
            overrides: dict[str, Any] = {
                "reward_clipping": False,
                "episodic_life": False,
                "life_loss_info": self.ends_on_life_loss,
            }
            if self.ends_on_life_loss:
                overrides["autoreset_mode"] = AutoresetMode.NEXT_STEP
            self.env = gym.make_vec(base.spec, env.num_envs, **overrides)
            self.clips_rewards = clips_rewards
        elif settings.get("episodic_life"):
            raise ValueError("ALE's episodic_life restarts the game at each life. Pass life_loss_info=True instead.")
        elif base.spec and clips_rewards:
            warnings.warn("ALE reports only clipped scores here. Pass reward_clipping=False.", stacklevel=4)

    def record_step(self, rewards: np.ndarray, vector_info: VectorInfo) -> np.ndarray:
        """Call it for every step of ``env``. Returns the unclipped rewards."""
        if not self.is_ale:
            return get_info_column(vector_info, "reward")
        if self.ends_on_life_loss:
            frame_numbers = get_info_column(vector_info, "episode_frame_number").copy()
            self._has_restarted = frame_numbers < self._frame_numbers
            self._frame_numbers = frame_numbers
        return rewards

    def is_game_over(self, env_index: int, info: dict) -> bool:
        """Whether the game ended with the episode that has just terminated with ``info``."""
        if not self.ends_on_life_loss:
            return True
        if not self.is_ale:
            return bool(info["terminated"])
        # In SAME_STEP mode, the info at the end of a game is that of the next game.
        return bool(info["lives"] == 0 or self._has_restarted[env_index])


def _get_probed_settings(base: VectorEnv) -> dict[str, bool]:
    if base not in _probed_settings:
        _probed_settings[base] = _probe_life_settings(base)
    return _probed_settings[base]


def _probe_life_settings(base: VectorEnv) -> dict[str, bool]:
    """Take random actions until a life is lost. An ``AtariVectorEnv`` with no spec does not record its settings."""
    action_space = deepcopy(base.action_space)
    action_space.seed(0)
    info = base.reset()[1]
    initial_lives = np.array(info["lives"])
    if initial_lives.max() <= 1:  # An episode is a whole game under any setting.
        return {}
    for _ in range(MAX_PROBE_STEPS):
        previous_frame_numbers = np.array(info["episode_frame_number"])
        _, _, terminated, _, info = base.step(action_space.sample())
        if terminated.any():
            env_index = terminated.argmax()
            if info["lives"][env_index] == 0:  # All lives were lost at once.
                return {}
            # In NEXT_STEP mode, a restart shows only in the following step.
            info = base.step(action_space.sample())[4]
            has_restarted = info["episode_frame_number"][env_index] < previous_frame_numbers[env_index]
            return {"episodic_life" if has_restarted else "life_loss_info": True}
        if (info["lives"] < initial_lives).any():
            return {}
    return {}
