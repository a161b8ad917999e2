"""Checks the argument of ``set_parameters``."""

import re

import torch
from stable_baselines3.common.save_util import load_from_zip_file
from torch.optim import Optimizer

from sb3_pg.policies.activation import set_saved_activation
from sb3_pg.serialization.archive import PathOrFile, read_archive

#: Schedulers and named parameters add these to any optimizer's groups.
_OPTIONAL_KEYS = {"initial_lr", "param_names"}


def read_parameters(source: PathOrFile | dict, device: torch.device | str) -> dict:
    if isinstance(source, dict):
        return source
    content, attributes = read_archive(source)
    state_dicts = load_from_zip_file(content, device=device, load_data=False)[1]
    # SB3 writes each entry's ``str`` beside the pickle, as in "<class 'torch.nn.modules.activation.ReLU'>".
    activation_class = attributes.get("policy_kwargs", {}).get("activation_fn", "")
    match = re.fullmatch(r"<class '.*\.(\w+)'>", activation_class)
    if match:
        set_saved_activation(state_dicts["policy"], match[1])
    return state_dicts


def check_optimizer_state(optimizer: Optimizer, state_dict: dict | None) -> None:
    """Torch loads the state of any optimizer into any other, which then fails in its next step."""
    if state_dict is None:
        return
    expected = optimizer.param_groups[0].keys() - _OPTIONAL_KEYS
    actual = state_dict["param_groups"][0].keys() - _OPTIONAL_KEYS
    if not (expected <= actual or actual <= expected):  # A later version of the same optimizer may add settings.
        raise ValueError(
            f"These parameters hold the state of another type of optimizer than {type(optimizer).__name__}. Copy only "
            "the weights, with model.policy.load_state_dict(other.policy.state_dict()), or pass other.policy to the "
            "constructor."
        )
