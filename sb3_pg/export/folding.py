"""Removes this package's parts from a copy of a policy, and leaves the function that it computes unchanged.

Action and value scaling need no step here: outside an update, the output layers hold the env's units.
"""

import numpy as np
from torch import nn

from sb3_pg.export.source import ExportError
from sb3_pg.policies.activation import RELU_BUFFER, MarkedReLU
from sb3_pg.policies.input_layers import find_input_layers
from sb3_pg.policies.introspection import Policy
from sb3_pg.policies.observation_scaling import (
    AFFINE_BUFFER,
    GAIN,
    LIMIT,
    SHIFT,
    ScaledExtractor,
    create_identity_affine,
    get_scaling,
)

#: The buffers that this package adds to a policy's modules.
PACKAGE_BUFFERS = (AFFINE_BUFFER, RELU_BUFFER)


def fold_observation_scaling(policy: Policy) -> None:
    """Move each extractor's affine map into the layers after it, which leaves the identity in its place."""
    policy.requires_grad_(True)  # Unlike training, an export may modify frozen layers.
    for extractor in dict.fromkeys((policy.pi_features_extractor, policy.vf_features_extractor)):
        buffer = get_scaling(extractor)
        if buffer is None:
            continue
        affine = buffer.numpy()
        # The space's bounds cannot rule clipping out: VecNormalize, for one, returns observations outside them.
        if np.isfinite(affine[LIMIT, affine[GAIN] != 0]).any():
            raise ExportError(
                f"its observation scaling clips scaled values at ±{affine[LIMIT].min():g} (as in a model from "
                "sb3-pg 0.3, or with a custom extractor), and SB3's policies have no layer that clips"
            )
        identity = create_identity_affine(affine.shape[1])
        if (affine[[SHIFT, GAIN]] != identity[[SHIFT, GAIN]]).any():
            layers = find_input_layers(policy, extractor, includes_critic=True)
            if layers is None:
                raise ExportError(
                    "no linear layer can absorb its observation scaling, because custom code or gSDE's noise reads "
                    "the scaled observations too"
                )
            for layer in layers:
                layer.absorb(affine, identity)
        affine[...] = identity


def convert_policy_kwargs(policy_kwargs: dict) -> dict:
    """The arguments for the same layers without scaling, and with SB3's default optimizer."""
    kwargs = {key: value for key, value in policy_kwargs.items() if not key.startswith("optimizer_")}
    if kwargs.get("activation_fn") is MarkedReLU:
        kwargs["activation_fn"] = nn.ReLU
    if kwargs.get("features_extractor_class") is ScaledExtractor:
        wrapped = kwargs["features_extractor_kwargs"]
        kwargs["features_extractor_class"] = wrapped["extractor_class"]
        kwargs["features_extractor_kwargs"] = wrapped["extractor_kwargs"]
    return kwargs


def get_plain_state_dict(policy: Policy) -> dict:
    """The state dict without this package's buffers. The scaling must have been folded."""
    entries = policy.state_dict().items()
    return {name: tensor for name, tensor in entries if name.rpartition(".")[2] not in PACKAGE_BUFFERS}
