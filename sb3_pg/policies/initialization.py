"""The initial values that depend on the spaces: the first hidden layers' weights, and the noise on continuous actions.

SB3's orthogonal initialization keeps the input's norm. With a few inputs, or one one-hot input, each of 64 units then
has so small a pre-activation that its tanh is linear. Such a network is slow to learn anything but a linear function.
"""

import math

import torch
from gymnasium import spaces

from sb3_pg.policies.actions import get_gaussian_size
from sb3_pg.policies.building import has_custom_code
from sb3_pg.policies.introspection import Policy, is_recurrent
from sb3_pg.policies.observation_scaling import get_subspaces

#: The least RMS of a first layer's outputs, before the activation function.
MIN_OUTPUT_RMS = 0.7
#: The ``log_std`` of an action with one entry.
SCALAR_LOG_STD = -0.45
#: With n entries, the standard deviation is divided by n to this power.
STD_POWER = 0.25


def choose_log_std(action_space: spaces.Space) -> float:
    """The noise of all entries adds up, so each entry of a larger action gets less of it."""
    return SCALAR_LOG_STD - STD_POWER * math.log(get_gaussian_size(action_space))


def count_nonzero_inputs(space: spaces.Space) -> int:
    """Each entry of an observation is one input of about size 1, since it is either scaled or one-hot."""
    return sum(math.prod(subspace.shape or ()) for subspace in get_subspaces(space).values())


def is_default_mlp(policy: Policy) -> bool:
    """Whether the first layers read the flattened observation, and have SB3's orthogonal initialization."""
    return not (has_custom_code(policy) or is_recurrent(policy)) and policy.ortho_init


@torch.no_grad()
def scale_first_layers(policy: Policy) -> None:
    """``policy`` is new, and ``is_default_mlp`` holds for it."""
    input_count = count_nonzero_inputs(policy.observation_space)
    for layers in (policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net):
        if len(layers):
            weight = layers[0].weight
            output_rms = math.sqrt(input_count * weight.square().mean().item())
            weight *= max(MIN_OUTPUT_RMS / output_rms, 1)
