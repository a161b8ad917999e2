"""ALE's vector env with the one part of ``AtariWrapper`` that it has no option for."""

from typing import Any

import numpy as np
from ale_py import Action
from ale_py.vector_env import AtariVectorEnv


class FireOnLifeLossVectorEnv(AtariVectorEnv):
    """Presses FIRE after a lost life too, as ``FireResetEnv`` does. ALE presses it only when a game starts."""

    def __init__(self, game: str, num_envs: int, **kwargs: Any) -> None:
        super().__init__(game, num_envs, **kwargs)
        action_set = list(self.ale.get_action_set())
        uses_fire = kwargs.get("use_fire_reset", True) and not kwargs.get("continuous") and Action.FIRE in action_set
        self._fire_index = action_set.index(Action.FIRE) if uses_fire else None
        self._terminated = np.zeros(num_envs, bool)

    def reset(self, **kwargs: Any) -> Any:
        self._terminated[:] = False
        return super().reset(**kwargs)

    def step(self, actions: np.ndarray) -> Any:
        if self._fire_index is not None:
            # The step after a termination is the reset step, which is in no batch.
            actions = np.where(self._terminated, self._fire_index, actions)
        result = super().step(actions)
        self._terminated = result[2].copy()
        return result
