"""SB3's and sb3-contrib's policies: their names, and creating or adopting one."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from sb3_contrib import ppo_mask, ppo_recurrent
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3 import ppo
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_pg import sb3_internals
from sb3_pg.library_code import is_library_class
from sb3_pg.policies import maskable_lstm
from sb3_pg.policies.introspection import Policy, is_maskable_class, unwrap_compiled
from sb3_pg.policies.observation_scaling import ScaledExtractor, add_scaling

POLICY_ALIASES: dict[str, type[BasePolicy]] = {
    "MlpPolicy": ppo.MlpPolicy,
    "CnnPolicy": ppo.CnnPolicy,
    "MultiInputPolicy": ppo.MultiInputPolicy,
    "MaskableMlpPolicy": ppo_mask.MlpPolicy,
    "MaskableCnnPolicy": ppo_mask.CnnPolicy,
    "MaskableMultiInputPolicy": ppo_mask.MultiInputPolicy,
    "MlpLstmPolicy": ppo_recurrent.MlpLstmPolicy,
    "CnnLstmPolicy": ppo_recurrent.CnnLstmPolicy,
    "MultiInputLstmPolicy": ppo_recurrent.MultiInputLstmPolicy,
    "MaskableMlpLstmPolicy": maskable_lstm.MaskableMlpLstmPolicy,
    "MaskableCnnLstmPolicy": maskable_lstm.MaskableCnnLstmPolicy,
    "MaskableMultiInputLstmPolicy": maskable_lstm.MaskableMultiInputLstmPolicy,
}
#: A network without convolutions and with fewer weights than this runs faster on the CPU, which needs no transfers.
MAX_CPU_WEIGHT_COUNT = 1_500_000
#: If the user sets either, neither default applies.
_OPTIMIZER_KEYS = {"optimizer_class", "optimizer_kwargs"}


def copy_containers(value: Any) -> Any:
    """Copy nested dicts and lists, which SB3 modifies in place, but not the objects in them."""
    if isinstance(value, dict):
        return {key: copy_containers(item) for key, item in value.items()}
    return [copy_containers(item) for item in value] if isinstance(value, list) else value


def merge_default_kwargs(policy_class: type, policy_kwargs: dict, defaults: dict) -> dict:
    """The user's ``policy_kwargs`` over our defaults. A custom policy class keeps its own defaults."""
    if not isinstance(policy_class, type) or not is_library_class(policy_class):
        return policy_kwargs
    if _OPTIMIZER_KEYS & policy_kwargs.keys():
        defaults = {key: value for key, value in defaults.items() if key not in _OPTIMIZER_KEYS}
    return copy_containers(defaults) | policy_kwargs


def create_policy(
    policy_class: Any,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    lr_schedule: Schedule,
    use_sde: bool,
    policy_kwargs: dict,
) -> Policy:
    kwargs = copy_containers(policy_kwargs)
    if not is_maskable_class(policy_class):
        kwargs = {"use_sde": use_sde} | kwargs
    elif use_sde:
        raise ValueError("use_sde is for continuous actions, and maskable policies for discrete ones.")
    else:  # Other policies ignore it for discrete actions, so configs often have it.
        kwargs.pop("log_std_init", None)
    if issubclass(policy_class, RecurrentActorCriticPolicy):
        return sb3_internals.create_recurrent_policy(
            policy_class, observation_space, action_space, lr_schedule, **kwargs
        )
    return policy_class(observation_space, action_space, lr_schedule, **kwargs)


def adopt_policy(
    policy: Policy, observation_space: spaces.Space, action_space: spaces.Space, policy_kwargs: dict
) -> None:
    """Check that an existing policy can be trained on these spaces. ``policy_kwargs`` may replace its optimizer."""
    if not hasattr(policy, "evaluate_actions"):
        raise ValueError(
            f"policy must be an actor-critic policy, such as PPO's or A2C's, but it is a {type(policy).__name__}."
        )
    if (policy.observation_space, policy.action_space) != (observation_space, action_space):
        raise ValueError(
            f"The policy's spaces ({policy.observation_space}, {policy.action_space}) are not the env's "
            f"({observation_space}, {action_space})."
        )
    other_keys = policy_kwargs.keys() - _OPTIMIZER_KEYS
    if other_keys:
        raise ValueError(
            f"policy_kwargs cannot set {', '.join(sorted(other_keys))} for a policy object, whose network exists "
            "already. It may only set optimizer_class and optimizer_kwargs."
        )
    policy = unwrap_compiled(policy)
    if hasattr(policy, "action_dist"):
        policy.action_dist.distribution = None  # It may hold the graph of an update, which deepcopy rejects.
    if policy_kwargs:
        policy.optimizer_class = policy_kwargs.get("optimizer_class", policy.optimizer_class)
        policy.optimizer_kwargs = policy_kwargs.get("optimizer_kwargs") or {}
        learning_rate = policy.optimizer.param_groups[0]["lr"]
        policy.optimizer = policy.optimizer_class(policy.parameters(), lr=learning_rate, **policy.optimizer_kwargs)


def list_objects(policy: Policy) -> list[object]:
    """The parts of a policy that a state dict does not describe."""
    policy = unwrap_compiled(policy)
    return [*policy.modules(), policy.optimizer, getattr(policy, "action_dist", None)]


def has_custom_code(policy: Policy) -> bool:
    """Whether any code other than SB3's flattening processes the observation before the first layers."""
    is_flattening = type(policy.features_extractor) in (FlattenExtractor, CombinedExtractor)
    return not (is_flattening and is_library_class(type(policy)))


def has_random_weights(policy: Policy, create: Callable[[], Policy], prefix: str = "") -> bool:
    """Whether the weight matrices under ``prefix`` differ in a second policy from ``create``, unlike pretrained."""
    with torch.random.fork_rng(devices=[]):
        other = dict(create().named_parameters())
    return not any(
        name.startswith(prefix) and weight.ndim > 1 and weight.any() and torch.equal(weight, other[name])
        for name, weight in policy.named_parameters()
    )


def add_observation_scaling(policy: Policy, policy_kwargs: dict) -> dict:
    """Put scaling in front of the policy's extractors. Returns ``policy_kwargs`` that create it again, if any can."""
    extractor_class = policy.features_extractor_class
    if extractor_class is ScaledExtractor:
        return policy_kwargs
    is_library_policy = is_library_class(type(policy))
    has_own_code = has_custom_code(policy)
    for extractor in dict.fromkeys((policy.features_extractor, policy.vf_features_extractor)):
        add_scaling(extractor, policy.observation_space, has_own_code)
    extractor_kwargs = {
        "extractor_class": extractor_class,
        "extractor_kwargs": policy.features_extractor_kwargs,
        "has_own_code": has_own_code,
    }
    policy.features_extractor_class = ScaledExtractor
    policy.features_extractor_kwargs = extractor_kwargs
    scaling_kwargs = {"features_extractor_class": ScaledExtractor, "features_extractor_kwargs": extractor_kwargs}

    # A policy class may choose its extractor itself, or take no such argument.
    parameters = inspect.signature(type(policy)).parameters
    has_var_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    configurable_classes = policy_kwargs.get("features_extractor_class"), FlattenExtractor, CombinedExtractor
    if not (scaling_kwargs.keys() <= parameters.keys() or (has_var_kwargs and extractor_class in configurable_classes)):
        return policy_kwargs
    if is_library_policy and policy.net_arch == []:  # SB3 chooses this default for NatureCNN only.
        scaling_kwargs["net_arch"] = []
    return policy_kwargs | scaling_kwargs


def is_faster_on_cpu(policy: nn.Module) -> bool:
    has_convolutions = any(isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) for module in policy.modules())
    return not has_convolutions and sum(each.numel() for each in policy.parameters()) < MAX_CPU_WEIGHT_COUNT
