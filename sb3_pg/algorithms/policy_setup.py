"""Gives a model its policy: a new one, one from a file, or the object that the user passed."""

from functools import partial
from typing import Any

import torch

from sb3_pg import sb3_internals
from sb3_pg.library_code import is_library_class
from sb3_pg.optimization.observation_scaler import compute_weights_checksum
from sb3_pg.policies import activation, building, initialization
from sb3_pg.policies.introspection import Policy, unwrap_compiled
from sb3_pg.policies.observation_scaling import find_scaled_columns, has_scaling
from sb3_pg.policies.output_scaling import ActionScaler
from sb3_pg.serialization.pickled_policy import unpickle_policy


def set_up_policy(model: Any) -> None:
    """``model`` is a ``PolicyGradientAlgorithm``, of whose ``_setup_model`` this is a part."""
    attributes = vars(model)
    #: The objects that ``policy_class`` and ``policy_kwargs`` create. Any other policy has to be saved whole.
    model._built_objects = []
    if "_pickled_policy" in attributes:
        model.policy = unpickle_policy(attributes.pop("_pickled_policy"))
    elif "_policy_object" in attributes:
        model.policy = attributes.pop("_policy_object")
        _adopt_policy(model)
    else:
        _create_policy(model, saved_state=attributes.get("_saved_state"))
    if model._chooses_device and building.is_faster_on_cpu(model.policy):
        model.device = torch.device("cpu")
    _move_policy(model.policy, model.device)


def _move_policy(policy: Policy, device: torch.device) -> None:
    """``policy.to`` moves neither the optimizer's state nor gSDE's noise."""
    previous_device = policy.device
    policy.to(device)
    if policy.device == previous_device:
        return
    policy.optimizer.load_state_dict(policy.optimizer.state_dict())  # It casts the state to each parameter's device.
    if getattr(policy, "use_sde", False):
        policy.reset_noise()


def _adopt_policy(model: Any) -> None:
    building.adopt_policy(model.policy, model.observation_space, model.action_space, model.policy_kwargs)
    model.use_sde = getattr(model.policy, "use_sde", False)
    if model.scale_observations and not has_scaling(model.policy):
        building.add_observation_scaling(unwrap_compiled(model.policy), {})
    if is_library_class(model.policy_class):  # So that another model can be built for these weights.
        model.policy_kwargs = sb3_internals.get_policy_kwargs(unwrap_compiled(model.policy))


def _create_policy(model: Any, saved_state: dict | None) -> None:
    create = partial(
        building.create_policy,
        model.policy_class,
        model.observation_space,
        model.action_space,
        model.lr_schedule,
        model.use_sde,
        model.policy_kwargs,
    )
    policy = create()
    has_custom_code = building.has_custom_code(policy)
    if saved_state is None:
        is_requested = not has_custom_code if model.scale_observations is None else model.scale_observations
        needs_scaling = is_requested and bool(find_scaled_columns(model.observation_space, has_custom_code))
    else:
        needs_scaling = saved_state["has_scaling"]
        if model.scale_observations and not needs_scaling and find_scaled_columns(model.observation_space, True):
            raise ValueError("scale_observations cannot be switched on for a model that was saved without it.")
    # Custom code may have loaded pretrained weights, whose meaning must not change.
    is_custom_scaled = has_custom_code and needs_scaling and saved_state is None
    has_random_weights = not is_custom_scaled or building.has_random_weights(policy, create)
    if needs_scaling:
        model.policy_kwargs = building.add_observation_scaling(policy, model.policy_kwargs)

    action_scaler = ActionScaler(policy, model.scale_actions)
    if action_scaler.parameters and (
        is_library_class(model.policy_class) or building.has_random_weights(policy, create, "action_net")
    ):
        action_scaler.initialize_weights()
    if is_library_class(model.policy_class):
        activation.add_activation_check(policy)
        if model.normalize_value and model.scale_observations is not False:
            torch.nn.init.zeros_(policy.value_net.weight)  # Its random predictions would be in no unit at all.
    if saved_state is None and model.scale_observations is not False and initialization.is_default_mlp(policy):
        initialization.scale_first_layers(policy)
    if has_random_weights and has_scaling(policy):
        model._components.observation_statistics.weights_checksum = compute_weights_checksum(policy, model.has_critic)
    model.policy = policy
    model._built_objects = building.list_objects(policy)
