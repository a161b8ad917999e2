"""A wrapper for action spaces that SB3's policies do not support."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class StandardActions(gym.ActionWrapper):
    """Exposes a flat discrete action space that starts at 0, and converts its actions for the env.

    For ``Discrete`` and ``MultiDiscrete`` with a ``start``, for ``MultiDiscrete`` and ``MultiBinary`` of
    any shape, and for an integer ``Box``.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.action_space
        self._offset = getattr(space, "start", 0)
        if isinstance(space, spaces.Discrete):
            self.action_space = spaces.Discrete(int(space.n))
        elif isinstance(space, spaces.MultiDiscrete):
            self.action_space = spaces.MultiDiscrete(space.nvec.ravel())
        elif isinstance(space, spaces.MultiBinary):
            self.action_space = spaces.MultiBinary(int(np.prod(space.shape)))
        elif isinstance(space, spaces.Box) and space.dtype.kind in "iub":
            self._offset = space.low.astype(np.int64)
            self.action_space = spaces.MultiDiscrete((space.high - self._offset + 1).ravel())
        else:
            raise ValueError(f"StandardActions is for discrete actions, not {space}.")

    def action(self, action: np.ndarray) -> np.ndarray:
        space = self.env.action_space
        return (np.reshape(action, space.shape or ()) + self._offset).astype(space.dtype)
