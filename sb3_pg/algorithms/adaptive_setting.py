"""A model attribute that adapts while it is set to ``None``."""

from typing import Any


class AdaptiveSetting:
    """Reads as the value that was assigned, or after ``None`` as the present value of the component of that name.

    The assigned value is kept in the model's ``__dict__``, where SB3's ``save`` and ``load`` expect it.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        attributes = vars(model)
        setting = attributes[self._name]
        if setting is None and "_components" in attributes:
            return getattr(attributes["_components"], self._name).get_value(attributes["_n_updates"])
        return setting

    def __set__(self, model: Any, setting: object) -> None:
        vars(model)[self._name] = setting
