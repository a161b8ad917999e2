"""Keeps a Gaussian's mean from drifting far beyond the action bounds.

There every sampled action is clipped to the same value, so the return has no gradient. The penalty is a cost on the
sampled action, so it needs only a term in the weights of ∇log π, and works with every backend.
"""

import numpy as np
from gymnasium import spaces

from sb3_pg.jit import jit_without_allocation
from sb3_pg.optimization.state import StateDict
from sb3_pg.policies.output_scaling import compute_action_range


class ActionBoundPenalty:
    """An action's cost is the sum of its squared distances beyond the bounds, in units of half their range."""

    def __init__(self, action_space: spaces.Box) -> None:
        #: The weight of the cost, in units of normalized advantages.
        self.coefficient = 0.1
        scale, _ = compute_action_range(action_space)
        self._limits = np.stack([action_space.low.ravel(), action_space.high.ravel(), scale]).astype(np.float64)

    def compute_costs(self, actions: np.ndarray) -> np.ndarray | None:
        """``None`` if all actions are within the bounds."""
        costs = np.empty(len(actions), np.float32)
        return costs if _write_costs(actions, self._limits, costs) else None

    def state_dict(self) -> StateDict:
        return {"coefficient": self.coefficient}

    def load_state_dict(self, state: StateDict) -> None:
        self.coefficient = state["coefficient"]


def create_action_bound_penalty(action_space: spaces.Space) -> ActionBoundPenalty | None:
    return ActionBoundPenalty(action_space) if isinstance(action_space, spaces.Box) else None


@jit_without_allocation
def _write_costs(actions: np.ndarray, limits: np.ndarray, costs: np.ndarray) -> bool:
    """Returns whether any cost is above 0. The rows of ``limits`` are the two bounds and half of their range."""
    has_cost = False
    for row in range(len(actions)):
        costs[row] = 0
        for column in range(limits.shape[1]):
            excess = max(limits[0, column] - actions[row, column], actions[row, column] - limits[1, column])
            if excess > 0:
                costs[row] += (excess / limits[2, column]) ** 2
                has_cost = True
    return has_cost
