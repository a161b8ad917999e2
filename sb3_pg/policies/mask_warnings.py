"""Warnings about action masks that go unused. Either mistake would only show as invalid actions or a low return."""

import warnings

from gymnasium import spaces
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.policies import introspection
from sb3_pg.policies.introspection import Policy


class MaskWarnings:
    """Warns at most once for each model, whatever the warning filters are."""

    def __init__(self) -> None:
        self._has_warned = False

    def warn_if_masks_are_ignored(self, policy: Policy, env: VecEnv) -> None:
        if self._has_warned or introspection.is_maskable(policy) or isinstance(env.action_space, spaces.Box):
            return
        try:
            has_masks = is_masking_supported(env)
        except (AttributeError, NotImplementedError):  # A custom VecEnv, such as SuperSuit's, may lack get_attr.
            return
        if has_masks:
            name = "MaskableMlpLstmPolicy" if introspection.is_recurrent(policy) else "MaskableMlpPolicy"
            self._warn(
                "The env has action_masks(), but the policy ignores them, so it may take invalid actions. "
                f'Use a maskable policy, such as "{name}".'
            )

    def warn_if_masks_are_missing(self, policy: Policy) -> None:
        if not self._has_warned and introspection.is_maskable(policy):
            self._warn(
                "The policy is maskable, but predict got no action_masks, so it may return invalid actions. Pass "
                "action_masks=, and evaluate with sb3_contrib.common.maskable.evaluation.evaluate_policy."
            )

    def _warn(self, message: str) -> None:
        self._has_warned = True
        warnings.warn(message, stacklevel=4)  # The caller of ``learn`` or ``predict``.
