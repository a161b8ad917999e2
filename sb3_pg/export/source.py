"""What an export reads from a model. These are copies, so an export can modify them while the model trains."""

import copy
import pickle
from typing import Any, NamedTuple

import cloudpickle
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pg.policies.introspection import Policy, unwrap_compiled
from sb3_pg.validation import UsageError
from sb3_pg.vec_env.conversion import get_wrapper_chain


class ExportError(UsageError):
    """The format cannot represent this policy."""


class ExportSource(NamedTuple):
    #: On the CPU, in evaluation mode, and with no optimizer.
    policy: Policy
    #: The arguments that created the policy, or ``None`` if the model was given a policy object.
    policy_kwargs: dict | None
    gamma: float
    sde_sample_freq: int
    num_timesteps: int
    #: As ``VecNormalize.save`` writes it. It is ``None`` unless observations are normalized.
    pickled_vec_normalize: bytes | None

    def load_vec_normalize(self) -> VecNormalize | None:
        """It has statistics and settings, but no env."""
        return None if self.pickled_vec_normalize is None else pickle.loads(self.pickled_vec_normalize)


def create_source(model: Any) -> ExportSource:
    """``model`` is a ``PolicyGradientAlgorithm``, which imports this module."""
    wrappers = [] if model.env is None else get_wrapper_chain(model.env)
    normalizers = [each for each in wrappers if isinstance(each, VecNormalize) and each.norm_obs]
    if len(normalizers) > 1:
        raise ExportError(
            f"The env has {len(normalizers)} VecNormalize wrappers with norm_obs. An export supports one."
        )
    return ExportSource(
        policy=copy_policy(model.policy),
        policy_kwargs=model.policy_kwargs or None,
        gamma=float(model.gamma),
        sde_sample_freq=model.sde_sample_freq,
        num_timesteps=model.num_timesteps,
        pickled_vec_normalize=cloudpickle.dumps(normalizers[0]) if normalizers else None,
    )


def copy_policy(policy: Policy) -> Policy:
    policy = unwrap_compiled(policy)
    # The distribution holds outputs of the last forward pass, which torch cannot deep-copy. The next one replaces them.
    replacements = {id(policy.optimizer): None, id(policy.action_dist): copy.copy(policy.action_dist)}
    try:
        result = copy.deepcopy(policy, replacements)
    except Exception as error:
        raise ExportError(f"An export works on a copy of the policy, but copy.deepcopy failed: {error}") from error
    result.to("cpu").set_training_mode(False)
    return result
