"""The current state of an env, as bytes from which any process can restore a copy.

Pickle handles most of it. A part that cannot be pickled, such as a Box2D world or a lock, comes from a template: an env
newly constructed from ``EzPickle``'s arguments or by the user's factory, whose other attributes are then overwritten.
"""

import io
import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.utils import EzPickle
from stable_baselines3.common.monitor import Monitor

from sb3_pg import sb3_internals
from sb3_pg.vec_env.single_envs import get_env_chain

#: The keys that lead from the list of templates to a part of an env.
TemplatePath = tuple[Hashable, ...]
EnvFactory = Callable[[], gym.Env]
#: The modules of locks and files, which hold no settings of the env.
_STATELESS_MODULES = ("_thread", "_io")


@dataclass(frozen=True)
class EnvSnapshot:
    #: Two pickles: the template factories, then the env with the overrides for the templates.
    data: bytes
    #: The names of the parts that a copy constructs anew, so that it lacks any change to them.
    reconstructed_parts: tuple[str, ...]

    @classmethod
    def from_env(cls, env: gym.Env, factory: EnvFactory | None) -> "EnvSnapshot":
        """``factory`` is used only if ``env`` cannot be copied without it."""
        try:
            return _SnapshotBuilder().build(env, None)
        except Exception:
            if factory is None:
                raise
        return _SnapshotBuilder().build(env, factory)

    def get_factory(self) -> EnvFactory | None:
        """The user's factory, if this snapshot needs it."""
        template_factories = pickle.loads(self.data)
        if template_factories and template_factories[0].func is _create_env_chain:
            return template_factories[0].args[0]
        return None

    def restore(self) -> gym.Env:
        file = io.BytesIO(self.data)
        templates = [create_template() for create_template in pickle.load(file)]
        overrides, env = _Unpickler(file, templates).load()
        for target, expected_type, values in overrides:
            if type(target) is not expected_type:
                continue  # The template has not created this part yet. Box2D creates its bodies in ``reset``.
            for key, value in values.items():
                if isinstance(target, dict) or (isinstance(target, list) and key < len(target)):
                    target[key] = value
                elif hasattr(target, "__dict__"):
                    vars(target)[key] = value
        return env


def get_members(value: object) -> dict[Any, object]:
    """The items of a container, or the attributes of an object. Code objects and SWIG handles have none."""
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if isinstance(value, (type, FunctionType, MethodType, ModuleType)):
        return {}
    attributes = getattr(value, "__dict__", {})
    return {} if "this" in attributes else attributes


class _SnapshotBuilder:
    """Partitions an env's parts into those that are pickled and those that a template supplies."""

    def __init__(self) -> None:
        self._template_factories: list[Callable[[], object]] = []
        #: By the ``id`` of each part that a template supplies.
        self._template_paths: dict[int, TemplatePath] = {}
        #: Each such part, its type, and its members that can be pickled.
        self._overrides: list[tuple[object, type, dict]] = []
        self._reconstructed_parts: set[str] = set()
        self._visited_ids: set[int] = set()

    def build(self, env: gym.Env, factory: EnvFactory | None) -> EnvSnapshot:
        if factory is not None:
            self._template_factories.append(partial(_create_env_chain, factory))
            for depth, layer in enumerate(get_env_chain(env)):
                if self._try_pickle(layer) is None:
                    self._partition(layer, (0, depth), type(layer).__name__)
        data = self._try_pickle((self._overrides, env))
        if data is None:
            self._partition(env, None, type(env).__name__)
            data = self._pickle((self._overrides, env))
        return EnvSnapshot(cloudpickle.dumps(self._template_factories) + data, tuple(sorted(self._reconstructed_parts)))

    def _partition(self, value: object, path: TemplatePath | None, name: str) -> None:
        """``value`` cannot be pickled whole. ``path`` leads to it in a template, if there is one."""
        self._visited_ids.add(id(value))
        if path is None and isinstance(value, EzPickle):
            path = (len(self._template_factories),)
            name = type(value).__name__
            self._template_factories.append(partial(_construct_ezpickle, type(value), EzPickle.__getstate__(value)))
        if path is not None:
            self._template_paths[id(value)] = path
        members = get_members(value)
        picklable_members = {}
        for key, member in members.items():
            if id(member) in self._visited_ids or self._try_pickle(member) is not None:
                picklable_members[key] = member
            else:
                member_path = None if path is None else (*path, key)
                self._partition(member, member_path, name if isinstance(key, int) else f"{name}.{key}")
        if path is not None and picklable_members:
            self._overrides.append((value, type(value), picklable_members))
        elif not members and type(value).__module__ not in _STATELESS_MODULES:
            self._reconstructed_parts.add(name)

    def _try_pickle(self, value: object) -> bytes | None:
        try:
            return self._pickle(value)
        except Exception:
            return None

    def _pickle(self, value: object) -> bytes:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.report_reconstructed_part = self._reconstructed_parts.add
        if self._template_paths:
            pickler.persistent_id = lambda part: self._template_paths.get(id(part))
        pickler.dump(value)
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    report_reconstructed_part: Callable[[str], None]

    def reducer_override(self, value: object) -> object:
        cls = type(value)
        if value is sb3_internals.get_original_time_limit_class():
            return sb3_internals.get_original_time_limit_class, ()
        if isinstance(value, Monitor):
            state = sb3_internals.get_monitor_copy_state(value)
        elif getattr(cls, "__getstate__", None) is EzPickle.__getstate__:
            state = vars(value)  # EzPickle would keep only the constructor's arguments.
        else:
            if isinstance(value, gym.Env) and (hasattr(cls, "__setstate__") or cls.__reduce__ != object.__reduce__):
                self.report_reconstructed_part(f"what {cls.__name__} leaves out of its pickle")
            return super().reducer_override(value)
        return object.__new__, (cls,), state, None, None, _set_attributes


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, templates: list[object]) -> None:
        super().__init__(file)
        self._templates = templates

    def persistent_load(self, path: TemplatePath) -> object:
        part: object = self._templates
        for key in path:
            part = get_members(part).get(key)
        return part


def _set_attributes(value: object, state: dict[str, object]) -> None:
    vars(value).update(state)


def _construct_ezpickle(cls: type, state: dict) -> object:
    return cls(*state["_ezpickle_args"], **state["_ezpickle_kwargs"])


def _create_env_chain(factory: EnvFactory) -> list[gym.Env]:
    return get_env_chain(factory())
