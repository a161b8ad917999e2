"""A hash of settings that includes the user's code, and is the same in every process.

A pickle would not do: it holds file names, line numbers and a random id for each class defined in ``__main__``.
"""

import hashlib
import json
import sys
import sysconfig
import types
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from sb3_pg.library_code import is_library_module

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def compute_fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(_Encoder().encode(value)).encode()).hexdigest()[:16]


class _Encoder:
    """Converts any object to JSON data. Installed code is identified by its name, other code by its bytecode."""

    def __init__(self) -> None:
        #: By id, the order in which objects were first seen. Holding the object keeps its id unique.
        self._visited: dict[int, tuple[int, object]] = {}

    def encode(self, value: Any) -> object:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if type(value) is tuple:
            return [self.encode(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(json.dumps(self.encode(item)) for item in value)
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, gym.Space):  # Without its random generator, which changes with use.
            return repr(value)
        if isinstance(value, torch.Tensor):  # Its pickle holds a memory address.
            return self.encode(value.detach().cpu().double().numpy())
        if isinstance(value, type) and _is_installed(value):
            return [value.__module__, value.__qualname__]
        if id(value) in self._visited:
            return ["reference", self._visited[id(value)][0]]
        self._visited[id(value)] = (len(self._visited), value)
        return self._encode_object(value)

    def _encode_object(self, value: Any) -> object:
        if type(value) in (list, dict):
            items = sorted(value.items(), key=lambda item: str(item[0])) if isinstance(value, dict) else value
            encoded = [self.encode(item) for item in items]
            del self._visited[id(value)]  # Equal settings get one hash, whether or not they share a container.
            return encoded
        if isinstance(value, types.CodeType):
            return self.encode((value.co_code, value.co_consts, value.co_names))
        if isinstance(value, types.FunctionType):
            return self._encode_function(value)
        if isinstance(value, type):
            return self.encode((value.__qualname__, value.__bases__, _get_class_members(vars(value))))
        if isinstance(value, staticmethod | classmethod):
            return self.encode(value.__func__)
        if isinstance(value, property | cached_property):
            return self.encode(value.fget if isinstance(value, property) else value.func)
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # Such as a lock or a file in a module that the workers import for themselves.
            return self.encode(type(value))
        if isinstance(reduced, tuple):  # The items of a list or dict subclass follow as iterators.
            reduced = (*reduced[:3], *(tuple(items or ()) for items in reduced[3:5]))
        return self.encode((type(value), reduced))

    def _encode_function(self, function: types.FunctionType) -> object:
        empty_cell = types.CellType()
        closure = tuple(cell.cell_contents for cell in function.__closure__ or () if empty_cell != cell)
        if _is_installed(function):  # A factory or a decorator keeps its arguments in the closure.
            return self.encode((function.__module__, function.__qualname__, closure))
        used_globals = {name: function.__globals__.get(name) for name in _get_names(function.__code__)}
        return self.encode((function.__code__, function.__defaults__, function.__kwdefaults__, closure, used_globals))


def _is_installed(value: Any) -> bool:
    module_name = value.__globals__.get("__name__") if isinstance(value, types.FunctionType) else value.__module__
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return False
    if is_library_module(module_name) or not getattr(module, "__file__", None):
        return True
    path = Path(str(module.__file__))
    return path.is_relative_to(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _get_names(code: types.CodeType) -> set[str]:
    nested = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*map(_get_names, nested))


def _get_class_members(members: Mapping[str, object]) -> dict[str, object]:
    """Without the attributes that Python adds, some of which depend on the line number or on earlier pickling."""
    return {
        name: member
        for name, member in members.items()
        if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_"))
    }
