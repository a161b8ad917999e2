"""Argument validation, with errors that name the invalid argument."""

import difflib
import inspect
import math
import pkgutil
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real

import numpy as np
from torch import Tensor

#: The most similar argument names mean something else, so these get a reason instead of a suggestion.
_PPO_ARGUMENTS = {
    **dict.fromkeys(("n_epochs", "clip_range", "clip_range_vf"), "each batch is used once; leave it out"),
    **dict.fromkeys(("use_rms_prop", "rms_prop_eps"), "choose the optimizer in policy_kwargs; leave it out"),
    "vf_coef": "a critic has its own loss and learning rate here; leave it out",
    "gae_lambda": "only REINFORCEBaseline takes it; leave it out",
    "batch_size": "A2C learns from all of its transitions at once; leave it out",
}


class UsageError(ValueError):
    """The user's arguments or files are invalid, so the command line prints the message without a traceback."""


def validate_number(name: str, value: object, high: float = math.inf, *, positive: bool = False) -> None:
    """From 0 to ``high``. A ``positive`` number is a limit: it cannot be 0, and may be infinite."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if positive:
        is_valid = number > 0
        expected = "above 0"
    else:
        is_valid = 0 <= number <= high and math.isfinite(number)
        expected = f"from 0 to {high}" if high < math.inf else "that is finite and not negative"
    if not is_valid:
        raise ValueError(f"{name} must be a number {expected}, got {value!r}.")


def validate_schedule(name: str, value: object, *, positive: bool = False) -> None:
    validate_number(name, float(value(1.0)) if callable(value) else value, positive=positive)


def validate_count(name: str, value: object, low: int = 1, *, optional: bool = False) -> None:
    if optional and value is None:
        return
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < low:
        raise ValueError(f"{name} must be a whole number of at least {low}, got {value!r}.")


def validate_choice(name: str, value: object, options: Collection[object] = (True, False)) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")


def get_argument_names(algorithm: type) -> set[str]:
    """The constructor's named arguments, with those that a subclass passes on through ``**kwargs``."""
    names: set[str] = set()
    for cls in algorithm.__mro__:
        parameters = inspect.signature(cls).parameters.values()
        names |= {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            break
    return names


def describe_unknown_names(names: Iterable[object], known: Collection[str]) -> str:
    """Each name that is not known, with a hint where there is one. Empty if all are known."""
    descriptions = []
    for name in (str(name) for name in names if name not in known):
        matches = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
        hint = _PPO_ARGUMENTS.get(name) or (matches and f"did you mean {matches[0]!r}?")
        descriptions.append(f"{name!r} ({hint})" if hint else repr(name))
    return ", ".join(descriptions)


def resolve_object(name: str, value: object) -> object:
    """The object that an argument refers to: itself, what an import path names, or an instance of a class."""
    if isinstance(value, str):
        try:
            value = pkgutil.resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"{name}={value!r} cannot be imported: {error}") from error
    return value() if isinstance(value, type) else value


def resolve_function(name: str, value: object) -> Callable:
    if not callable(result := resolve_object(name, value)):
        raise ValueError(f"{name} must be a function, or the import path of one; got {value!r}.")
    return result


def validate_step_values(name: str, values: object, count: int) -> np.ndarray:
    """Numbers from the user's code, as a flat float32 array."""
    array = np.array(values.detach().cpu() if isinstance(values, Tensor) else values, np.float32)
    if array.shape not in ((count,), (count, 1)):
        raise ValueError(f"{name} shape {array.shape} for {count} steps. It must hold one number for each step.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} NaN or infinity.")
    return array.reshape(-1)
