"""Keeps weights from loading into a network that would silently act differently: other activations or scaling."""

from typing import Any

import torch
from torch import nn

from sb3_pg.policies.introspection import Policy
from sb3_pg.policies.observation_scaling import AFFINE_BUFFER, has_scaling

#: The name of ``MarkedReLU``'s buffer, which is a key in saved files.
RELU_BUFFER = "is_relu"
_METADATA_KEY = "activations"


class MarkedReLU(nn.ReLU):
    """``nn.ReLU`` with an entry in the state dict, so that SB3's default Tanh network rejects its weights."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.register_buffer(RELU_BUFFER, torch.ones(1))


def add_activation_check(policy: Policy) -> None:
    """Record the activations in the metadata of the policy's state dicts, and compare them when one is loaded."""
    # The public forms of these two methods need torch 2.5.
    policy._register_state_dict_hook(_record_activations)  # noqa: SLF001
    policy._register_load_state_dict_pre_hook(_check_activations, with_module=True)  # noqa: SLF001
    policy._register_load_state_dict_pre_hook(_check_scaling, with_module=True)  # noqa: SLF001


def set_saved_activation(state_dict: Any, class_name: str) -> None:
    """Record the activation function of a state dict that another library has written, if it has no record."""
    metadata = getattr(state_dict, "_metadata", {}).get("", {})
    metadata.setdefault(_METADATA_KEY, ["ReLU" if class_name == MarkedReLU.__name__ else class_name])


def _get_activations(policy: Policy) -> dict[str, nn.Module]:
    modules = policy.mlp_extractor.named_modules(prefix="mlp_extractor")
    return {name: module for name, module in modules if not list(module.parameters()) and not list(module.children())}


def _get_activation_names(policy: Policy) -> list[str]:
    classes = {type(module) for module in _get_activations(policy).values()} - {nn.Sequential}
    return sorted({"ReLU" if cls is MarkedReLU else cls.__name__ for cls in classes})


def _record_activations(policy: Policy, state_dict: dict, prefix: str, metadata: dict) -> None:
    metadata[_METADATA_KEY] = _get_activation_names(policy)


def _check_activations(policy: Policy, state_dict: dict, prefix: str, metadata: dict, *_: Any) -> None:
    """Runs before any weight is copied, on torch's own copy of ``state_dict``."""
    keys = [key for key in state_dict if key.startswith(f"{prefix}mlp_extractor.")]
    if not keys:
        return
    saved_markers = [key for key in keys if key.endswith(f".{RELU_BUFFER}")]
    marked_names = [name for name, module in _get_activations(policy).items() if isinstance(module, MarkedReLU)]
    markers = [f"{prefix}{name}.{RELU_BUFFER}" for name in marked_names]
    saved_names = metadata.get(_METADATA_KEY, ["ReLU"] if saved_markers else None)
    names = _get_activation_names(policy)
    if saved_names is None and not markers:
        return  # They come from SB3, and the user has chosen the activations.
    if saved_names != names:
        source = "another library's policy" if saved_names is None else f"a network with {', '.join(saved_names)}"
        raise RuntimeError(
            f"These weights come from {source}, and this policy has {', '.join(names) or 'no'} activations, so it may "
            "act differently. Pass the other policy object to the constructor, or set policy_kwargs['activation_fn']."
        )
    for key in saved_markers:
        del state_dict[key]
    state_dict.update(dict.fromkeys(markers, torch.ones(1)))


def _check_scaling(policy: Policy, state_dict: dict, prefix: str, *_: Any) -> None:
    """With ``strict=False``, torch would ignore the missing or unexpected scaling of a whole network."""
    names = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
    is_whole_network = all(name in names for name, _ in policy.named_parameters())
    has_saved_scaling = any(name.endswith(AFFINE_BUFFER) for name in names)
    if is_whole_network and has_saved_scaling != has_scaling(policy):
        raise RuntimeError(
            f"These weights expect {'scaled' if has_saved_scaling else 'raw'} observations, and this policy does not "
            f"give them that. Pass the other policy object to the constructor, or "
            f"scale_observations={has_saved_scaling}."
        )
