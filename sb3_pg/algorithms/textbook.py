"""What the three ``textbook`` constructors share."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from sb3_pg.algorithms.arguments import Documented, document_arguments
from sb3_pg.policies.building import copy_containers

#: The defaults that differ from the ordinary constructors', in all three algorithms.
TEXTBOOK_DEFAULTS = {
    "gamma": 0.99,
    "ent_coef": 0.0,
    "normalize_advantage": False,
    "max_grad_norm": None,
    "target_kl": None,
    "scale_observations": False,
    "scale_actions": False,
}


def document_textbook(constructor: Callable, defaults: Mapping[str, object]) -> Callable[[Documented], Documented]:
    """Show the constructor's keyword arguments in the place of ``**kwargs``, for ``help`` and the API reference."""

    def decorate(function: Documented) -> Documented:
        signature = inspect.signature(function)
        parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        for name, parameter in inspect.signature(constructor).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY and not name.startswith("_"):
                parameters.append(parameter.replace(default=defaults.get(name, parameter.default)))
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return document_arguments(function)

    return decorate


def create_textbook_model(cls: type, policy: object, env: object, learning_rate: object, kwargs: dict) -> Any:
    """The policy gets SGD and SB3's own defaults, instead of the algorithm's ``default_policy_kwargs``."""
    model = cls(policy, env, learning_rate, **kwargs, _init_setup_model=False)
    model.policy_kwargs = {"optimizer_class": torch.optim.SGD} | copy_containers(kwargs.get("policy_kwargs") or {})
    model._setup_model()  # As SB3's load does.
    return model
