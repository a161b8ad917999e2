"""A whole policy object as bytes, for one that its class and ``policy_kwargs`` would not create again."""

import io

import cloudpickle
import torch

from sb3_pg.policies.introspection import Policy, unwrap_compiled


def pickle_policy(policy: Policy) -> bytes:
    policy = unwrap_compiled(policy)
    if hasattr(policy, "action_dist"):
        policy.action_dist.distribution = None  # The outputs for the last batch. Each forward pass replaces them.
    file = io.BytesIO()
    try:
        torch.save(policy, file, pickle_module=cloudpickle)
    except Exception as error:
        raise ValueError(
            f"The policy differs from what policy_kwargs would create, so it is saved whole, but it cannot be pickled "
            f"({error}). Create its layers in a policy class or a features extractor class instead."
        ) from error
    return file.getvalue()


def unpickle_policy(data: bytes) -> Policy:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
