"""Inspects the attributes of envs and wrappers, to find their counters and random generators."""

import random
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import PassiveEnvChecker
from stable_baselines3.common.monitor import Monitor

from sb3_pg.parallel.snapshot import get_members

RandomGenerator = np.random.Generator | np.random.RandomState | random.Random
MAX_DEPTH = 4
#: A longer container is assumed to be a log or a data set, and its items are not inspected.
MAX_CONTAINER_LENGTH = 32


class Attribute(NamedTuple):
    #: Such as ``CartPoleEnv.state``.
    dotted_name: str
    #: ``owner[key]`` is ``value``.
    owner: dict
    key: object
    value: Any


def iterate_attributes(layers: Sequence[object]) -> Iterator[Attribute]:
    """The containers, random generators and leaf values that these envs and wrappers hold."""
    visited_ids = set(map(id, layers))

    def visit(parent: object, parent_name: str, depth: int) -> Iterator[Attribute]:
        members = get_members(parent)
        for key, value in list(members.items()):
            name = f"{parent_name}.{key}"
            is_container = isinstance(value, list | tuple | dict)
            if is_container or isinstance(value, RandomGenerator) or not get_members(value):
                yield Attribute(name, members, key, value)
            if isinstance(value, list | tuple | dict) and len(value) > MAX_CONTAINER_LENGTH:
                continue
            if depth < MAX_DEPTH and id(value) not in visited_ids and key not in ("venv", "class_attributes"):
                visited_ids.add(id(value))
                yield from visit(value, name, depth + 1)

    class_names = [type(layer).__name__ for layer in layers]
    for index, (layer, class_name) in enumerate(zip(layers, class_names, strict=True)):
        if type(layer) not in (Monitor, PassiveEnvChecker):
            unique_name = class_name if class_names.index(class_name) == index else f"{class_name}[{index}]"
            yield from visit(layer, unique_name, 1)


def find_integer_attributes(layers: Sequence[object]) -> list[Attribute]:
    return [attribute for attribute in iterate_attributes(layers) if isinstance(attribute.value, int | np.integer)]


def find_generators(layers: Sequence[object]) -> list[RandomGenerator]:
    return [attribute.value for attribute in iterate_attributes(layers) if isinstance(attribute.value, RandomGenerator)]


def compute_fingerprints(layers: Sequence[object]) -> dict[str, object]:
    """For each attribute, a cheap value that changes with it. An integer's fingerprint is the integer."""
    fingerprints: dict[str, object] = {}
    for name, _, _, value in iterate_attributes(layers):
        if isinstance(value, int | np.integer):
            fingerprints[name] = value if isinstance(value, bool) else int(value)
        elif isinstance(value, float | str | np.generic | None):
            fingerprints[name] = repr(value)
        elif isinstance(value, np.ndarray):
            fingerprints[name] = (zlib.crc32(value.tobytes()),)
        elif isinstance(value, list | tuple | set | dict | deque):
            # A full deque keeps its length.
            last_item = repr(value[-1]) if isinstance(value, deque) and value else None
            fingerprints[name] = (len(value), last_item)
    return fingerprints


def seed_global_generators(seed: int) -> None:
    """For envs that ignore ``np_random``."""
    random.seed(seed)
    np.random.seed(seed)


def seed_generators(generators: Sequence[RandomGenerator], seed: tuple[int, ...]) -> None:
    """For generators that ``reset`` does not seed, whose copies would all draw the same numbers."""
    for index, generator in enumerate(generators):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)((*seed, index)).state
        else:
            generator.seed(zlib.crc32(repr((seed, index)).encode()))
