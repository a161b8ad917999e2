"""What a baseline other than the critic has learned."""

from gymnasium import spaces

from sb3_pg.estimators.baselines import Baseline, create_baseline
from sb3_pg.optimization.state import StateDict


class BaselineState:
    """Holds the object behind the ``baseline`` argument, and replaces it when that argument changes."""

    def __init__(self, observation_space: spaces.Space) -> None:
        self._observation_space = observation_space
        self._argument: object = None
        self._baseline = Baseline()

    def get_baseline(self, argument: object) -> Baseline:
        if argument != self._argument:
            self._baseline = create_baseline(argument, self._observation_space)
            self._argument = argument
        return self._baseline

    def state_dict(self) -> StateDict:
        # An object that the user passed is saved as the argument itself.
        return dict(vars(self._baseline)) if isinstance(self._argument, (str, type)) else {}

    def load_state_dict(self, state: StateDict) -> None:
        if isinstance(self._argument, (str, type)):
            vars(self._baseline).clear()
            vars(self._baseline).update(state)
