"""The first layers after a scaled extractor, which can absorb any change of its affine map."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import Tensor, nn

from sb3_pg.library_code import is_unmodified
from sb3_pg.policies import introspection
from sb3_pg.policies.introspection import Policy
from sb3_pg.policies.observation_scaling import GAIN, SHIFT


class InputLayer(NamedTuple):
    weight: Tensor
    bias: Tensor
    #: For each column of ``obs_affine``: the column of ``weight`` that reads it.
    columns: np.ndarray
    #: False for an output layer, whose weights are in the env's units.
    is_hidden: bool

    @torch.no_grad()
    def absorb(self, old_affine: np.ndarray, new_affine: np.ndarray) -> None:
        """Change the weights so that the layer computes with ``new_affine`` what it did with ``old_affine``."""
        # In NumPy, since torch's operations on such small arrays would slow the first thousands of A2C's updates.
        old = old_affine.astype(np.float64)
        new = new_affine.astype(np.float64)
        weight = self.weight.detach().cpu().double().numpy()
        block = weight[:, self.columns]
        self.bias.add_(torch.from_numpy(block @ (old[GAIN] * (new[SHIFT] - old[SHIFT]))).to(self.bias))
        ratio = np.divide(old[GAIN], new[GAIN], out=np.ones_like(old[GAIN]), where=old[GAIN] != new[GAIN])
        weight[:, self.columns] = block * ratio
        self.weight.copy_(torch.from_numpy(weight))


def find_input_layers(policy: Policy, extractor: nn.Module, includes_critic: bool) -> list[InputLayer] | None:
    """All the layers that read ``extractor``'s scaled columns. ``None`` if other code may read them too."""
    columns = _find_feature_columns(extractor, policy.observation_space)
    if columns is None or not introspection.has_standard_structure(policy):
        return None
    modules = []
    if extractor is policy.pi_features_extractor:
        modules.append(_find_first_module(policy, is_actor=True))
    if includes_critic and extractor is policy.vf_features_extractor and not getattr(policy, "shared_lstm", False):
        modules.append(_find_first_module(policy, is_actor=False))
    addresses = [parameter.data_ptr() for _, parameter in policy.named_parameters(remove_duplicate=False)]
    layers = []
    for module in modules:
        if module is None or not introspection.runs_library_code(module, "forward"):
            return None
        if type(module) is nn.LSTM and not module.bidirectional:
            parameters: tuple[Any, Any] = module.weight_ih_l0, getattr(module, "bias_ih_l0", None)
        elif type(module) is nn.Linear:
            parameters = module.weight, module.bias
        else:
            return None
        # A layer that is frozen, or tied to another, must keep its values.
        if not all(
            each is not None and each.requires_grad and addresses.count(each.data_ptr()) == 1 for each in parameters
        ):
            return None
        layers.append(InputLayer(*parameters, columns, module not in (policy.action_net, policy.value_net)))
    return layers


def _find_first_module(policy: Policy, is_actor: bool) -> nn.Module | None:
    if introspection.is_recurrent(policy):
        return policy.lstm_actor if is_actor else policy.lstm_critic or policy.critic
    mlp_extractor = policy.mlp_extractor
    if not is_unmodified(mlp_extractor, *introspection.MLP_EXTRACTOR_METHODS):
        return None
    layers = getattr(mlp_extractor, "policy_net" if is_actor else "value_net", None)
    if type(layers) is not nn.Sequential or not introspection.runs_library_code(layers, "forward"):
        return None
    if len(layers):
        return layers[0]
    if is_actor and getattr(policy, "use_sde", False):  # Its noise is computed from the features as well.
        return None
    return policy.action_net if is_actor else policy.value_net


def _find_feature_columns(extractor: nn.Module, space: spaces.Space) -> np.ndarray | None:
    """Where the scaled columns lie among the extractor's outputs, if it only flattens them."""
    scaled_columns = vars(extractor)["scaled_columns"]
    if not introspection.runs_library_code(extractor, "forward"):
        return None
    if type(extractor) is FlattenExtractor:
        return np.arange(extractor.features_dim) if _is_unmodified_flatten(extractor.flatten) else None
    if type(extractor) is not CombinedExtractor or not isinstance(space, spaces.Dict):
        return None
    ranges = {}
    offset = 0
    for key, module in extractor.extractors.items():
        if _is_unmodified_flatten(module):
            size = spaces.flatdim(space[key])
        elif type(module) is NatureCNN and key not in scaled_columns:
            size = module.features_dim
        else:
            return None
        ranges[key] = np.arange(offset, offset + size)
        offset += size
    return np.concatenate([ranges[key] for key in scaled_columns])


def _is_unmodified_flatten(module: nn.Module) -> bool:
    return type(module) is nn.Flatten and introspection.runs_library_code(module, "forward")
