"""What type a policy has, and whether it still runs only library code."""

from typing import Any, TypeAlias

import numpy as np
import torch
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from torch import nn

from sb3_pg.library_code import is_unmodified
from sb3_pg.policies.maskable_lstm import MaskableMlpLstmPolicy

#: SB3's ``ActorCriticPolicy``, or sb3-contrib's maskable or recurrent one. Their methods take different
#: arguments, and they have no common base class that declares them.
Policy: TypeAlias = Any
POLICY_METHODS = (
    "forward",
    "evaluate_actions",
    "extract_features",
    "get_distribution",
    "predict",
    "predict_values",
    "_get_action_dist_from_latent",
    "_predict",
    "_process_sequence",
)
MLP_EXTRACTOR_METHODS = ("forward", "forward_actor", "forward_critic")
DISTRIBUTION_METHODS = ("proba_distribution", "get_actions", "sample", "mode", "log_prob", "entropy")
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
#: The torch modules whose layers act differently in training mode.
_MODE_DEPENDENT_MODULES = ("dropout", "batchnorm", "instancenorm", "transformer")
_SCALING_MODULE = "sb3_pg.policies.observation_scaling"


def unwrap_compiled(policy: Policy) -> Policy:
    """The policy inside the wrapper that ``torch.compile`` returns."""
    return getattr(policy, "_orig_mod", policy)


def is_recurrent(policy: Policy) -> bool:
    return isinstance(unwrap_compiled(policy), RecurrentActorCriticPolicy)


def is_maskable(policy: Policy) -> bool:
    return is_maskable_class(type(unwrap_compiled(policy)))


def is_maskable_class(policy_class: type) -> bool:
    return issubclass(policy_class, (MaskableActorCriticPolicy, MaskableMlpLstmPolicy))


def get_mask_sizes(policy: Policy) -> np.ndarray:
    """How many entries of a mask belong to each component of the action."""
    return np.array(getattr(policy.action_dist, "action_dims", None) or [policy.action_dist.action_dim])


def is_float32_array(tensor: object) -> bool:
    """Whether a kernel may treat this tensor's address as a contiguous float32 array."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and tensor.layout == torch.strided
        and tensor.is_contiguous()
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook other than that of the observation scaling runs with this module."""
    for name in _HOOK_TABLES:
        global_hooks = getattr(torch.nn.modules.module, "_global" + name)
        for hook in (*getattr(module, name).values(), *global_hooks.values()):
            if getattr(hook, "__module__", None) != _SCALING_MODULE:
                return True
    return False


def runs_library_code(module: nn.Module, *method_names: str) -> bool:
    return is_unmodified(module, "__call__", *method_names) and not has_hooks(module)


def has_standard_structure(policy: Policy) -> bool:
    """Whether features → latent → ``action_net`` → distribution holds, whatever is inside each stage."""
    return (
        unwrap_compiled(policy) is policy
        and runs_library_code(policy, *POLICY_METHODS)
        and runs_library_code(policy.mlp_extractor, "forward")
        and is_unmodified(policy.action_dist, *DISTRIBUTION_METHODS)
        and policy.features_extractor is policy.pi_features_extractor
        and (policy.features_extractor is policy.vf_features_extractor or not policy.share_features_extractor)
    )


def has_default_train_method(module: nn.Module) -> bool:
    """Whether ``module.train`` only sets the attribute ``training``."""
    return (
        type(module).__setattr__ in (nn.Module.__setattr__, nn.RNNBase.__setattr__)
        and type(module).train is nn.Module.train
        and is_unmodified(module, "train", "set_training_mode")
    )


def depends_on_training_mode(module: nn.Module) -> bool:
    """Whether this module itself, apart from its children, may act differently in training mode."""
    module_name = type(module).__module__
    return (
        not is_unmodified(module, "forward", "train", "set_training_mode")
        or has_hooks(module)
        or module_name.endswith(_MODE_DEPENDENT_MODULES)
        or module_name.startswith(("torch.nn.utils", "torch.jit"))
        or isinstance(module, (nn.RReLU, nn.RNNBase, nn.MultiheadAttention))
    )
