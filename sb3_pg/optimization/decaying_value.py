"""``learning_rate=None``: a value that falls with the number of updates."""

from dataclasses import dataclass

from sb3_pg.optimization.state import AttributeState


@dataclass
class DecayingValue(AttributeState):
    """The formula of ``UpdateDecay``. Its constants are state, so a saved model keeps them when the defaults change."""

    start: float
    updates: float = 1.0
    power: float = 0.0

    def get_value(self, update_count: int) -> float:
        return self.start / (1 + update_count / self.updates) ** self.power
