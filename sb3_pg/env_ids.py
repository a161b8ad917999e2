"""Env ids as the command line takes them."""

import importlib
from collections.abc import Iterable

import gymnasium as gym

from sb3_pg.validation import UsageError


def split_env_id(text: str) -> tuple[list[str], str]:
    """Split Gymnasium's ``package:Env-v0`` into the packages to import, if any, and the registered id."""
    package, separator, env_id = text.rpartition(":")
    return [package] if separator else [], env_id


def import_packages(packages: Iterable[str]) -> None:
    """Import the modules that register envs."""
    for package in packages:
        if not all(part.isidentifier() for part in package.replace("-", "_").split(".")):
            raise UsageError(f"{package!r} is not a module name. Write an env id as Env-v0 or package:Env-v0.")
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise UsageError(f"Cannot import the env package {package!r}: {error}") from error


def validate_env_id(env_id: str) -> None:
    try:
        gym.spec(env_id)
    except gym.error.Error as error:
        raise UsageError(
            f"{env_id} is not a registered env id: {error} If a package registers it, pass --env package:{env_id}"
        ) from error
