"""The interface through which training state is saved, loaded and rolled back."""

from typing import Any, Protocol

StateDict = dict[str, Any]


class Stateful(Protocol):
    def state_dict(self) -> StateDict:
        """Numbers, arrays and the user's own objects, which later updates do not modify."""

    def load_state_dict(self, state: StateDict) -> None: ...


class AttributeState:
    """``Stateful`` for a class whose attributes are its whole state, and are replaced rather than modified."""

    def state_dict(self) -> StateDict:
        return dict(vars(self))

    def load_state_dict(self, state: StateDict) -> None:
        vars(self).update(state)
