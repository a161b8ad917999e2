"""Why the kernels might not compute what a policy, or a part of it, computes."""

import math
from collections.abc import Sequence

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_pg.backends.distributions import Categorical, Gaussian, create_distribution
from sb3_pg.backends.numba import activations
from sb3_pg.library_code import is_unmodified
from sb3_pg.policies import introspection
from sb3_pg.policies.introspection import Policy, is_float32_array
from sb3_pg.policies.observation_scaling import get_scaling

#: Beyond this, the time goes to large matrix products, which torch does at least as fast.
MAX_PARAMETERS = 1_500_000
_NATURE_CNN_LAYERS = [nn.Conv2d, nn.ReLU] * 3 + [nn.Flatten, nn.Linear, nn.ReLU]


def get_mlp_layers(policy: Policy) -> tuple[list[nn.Module], list[nn.Module]]:
    """The actor's and the critic's layers, from the features on."""
    extractor = policy.mlp_extractor
    return [*extractor.policy_net, policy.action_net], [*extractor.value_net, policy.value_net]


def get_unsupported_reason(policy: Policy) -> str | None:
    """Why the kernels cannot run everything after the features extractor, or ``None``."""
    if not introspection.has_standard_structure(policy):
        return "the policy has hooks or custom code"
    distribution = create_distribution(policy)
    if distribution is None:
        return f"the policy uses a {type(policy.action_dist).__name__}"
    if policy.pi_features_extractor is not policy.vf_features_extractor and not has_flatten_extractor(policy):
        return "actor and critic each have a features extractor"
    stacks = [getattr(policy.mlp_extractor, name, None) for name in ("policy_net", "value_net")]
    if not is_unmodified(policy.mlp_extractor, *introspection.MLP_EXTRACTOR_METHODS) or not all(
        type(stack) is nn.Sequential and introspection.runs_library_code(stack, "forward") for stack in stacks
    ):
        return "mlp_extractor has hooks or custom code"
    output_size = int(
        distribution.sizes.sum() if isinstance(distribution, Categorical) else math.prod(distribution.shape[1:])
    )
    actor, critic = get_mlp_layers(policy)
    width = policy.features_dim
    reason = _get_unsupported_layer_reason(actor, width, output_size) or _get_unsupported_layer_reason(critic, width, 1)
    if reason is not None:
        return reason
    parameters: list[torch.Tensor] = [parameter for layer in actor + critic for parameter in layer.parameters()]
    parameters += [distribution.parameter] if isinstance(distribution, Gaussian) else []
    if sum(parameter.numel() for parameter in parameters) > MAX_PARAMETERS:
        return "the network is so large that torch is as fast"
    in_extractor = {parameter.data_ptr() for parameter in policy.features_extractor.parameters()}
    if len({parameter.data_ptr() for parameter in parameters} - in_extractor) < len(parameters):
        return "some layers share their weights"
    return _get_unsupported_weight_reason(parameters)


def has_flatten_extractor(policy: Policy) -> bool:
    """Whether the features are the flattened observations, with categories one-hot and with our scaling."""
    space = policy.observation_space
    subspaces = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    if policy.normalize_images and any(map(is_image_space, subspaces.values())):
        return False
    width = sum(spaces.flatdim(subspace) for subspace in subspaces.values() if isinstance(subspace, spaces.Box))
    for extractor in (policy.pi_features_extractor, policy.vf_features_extractor):
        if isinstance(space, spaces.Dict):
            is_supported = type(extractor) is CombinedExtractor and list(extractor.extractors) == list(subspaces)
            is_supported = is_supported and policy.share_features_extractor
            submodules = list(extractor.extractors.values()) if is_supported else []
        else:
            is_supported = type(extractor) is FlattenExtractor
            submodules = [getattr(extractor, "flatten", None)]
        if not (
            is_supported
            and all(type(each) is nn.Flatten for each in submodules)
            and _are_unmodified([extractor, *submodules])
        ):
            return False
        scaling = get_scaling(extractor)
        if scaling is not None and not (is_float32_array(scaling) and scaling.shape == (3, width)):
            return False
    return policy.features_dim == spaces.flatdim(space)


def get_convolution_layers(policy: Policy) -> list[nn.Module] | None:
    """The layers of the extractor, if it is SB3's ``NatureCNN`` and at most their sizes have been changed."""
    extractor = policy.features_extractor
    if type(extractor) is not NatureCNN or {type(extractor.cnn), type(extractor.linear)} != {nn.Sequential}:
        return None
    layers = [*extractor.cnn, *extractor.linear]
    if list(map(type, layers)) != _NATURE_CNN_LAYERS or not _are_unmodified(list(extractor.modules())):
        return None
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    if get_scaling(extractor) is not None or _get_unsupported_weight_reason(parameters):
        return None
    has_default_options = all(
        (each.padding, each.dilation, each.groups) == ((0, 0), (1, 1), 1) and is_unmodified(each, "_conv_forward")
        for each in layers
        if isinstance(each, nn.Conv2d)
    )
    return layers if has_default_options and len({p.data_ptr() for p in parameters}) == len(parameters) else None


def _are_unmodified(modules: Sequence) -> bool:
    return all(introspection.runs_library_code(module, "forward") for module in modules)


def _get_unsupported_weight_reason(parameters: Sequence[torch.Tensor]) -> str | None:
    if not all(map(is_float32_array, parameters)):
        return "the weights are not contiguous float32 tensors on the CPU"
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in parameters):  # noqa: SLF001
        return "a parameter has gradient hooks"
    return None


def _get_unsupported_layer_reason(modules: Sequence[nn.Module], input_size: int, output_size: int) -> str | None:
    """Why the kernels cannot run these layers in sequence, or ``None``."""
    width = input_size
    after_linear = False
    for module in modules:
        name = type(module).__name__
        if not introspection.runs_library_code(module, "forward"):
            return f"a {name} layer has hooks or custom code"
        if type(module) is nn.Linear:
            layer_parameters = dict(module.named_parameters())
            unit_count = len(module.weight)
            shapes = {"weight": (unit_count, width)} | ({} if module.bias is None else {"bias": (unit_count,)})
            if {name: parameter.shape for name, parameter in layer_parameters.items()} != shapes:
                return "a Linear layer has weights of an unexpected shape"
            width = unit_count
            after_linear = True
        elif after_linear and activations.is_supported(module):
            after_linear = False
        else:
            return f"the network has a {name} layer"
    return None if after_linear and width == output_size else "an output layer is not the expected Linear"
