"""sb3-contrib's LSTM policies with its maskable distributions, a combination that sb3-contrib does not have.

An SB3 policy has one distribution object, ``action_dist``, which each forward pass updates in place. So each method
here runs the recurrent policy's own, and then applies the masks to that object.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.distributions import MaskableDistribution, MaybeMasks, make_masked_proba_distribution
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import (
    RecurrentActorCriticCnnPolicy,
    RecurrentActorCriticPolicy,
    RecurrentMultiInputActorCriticPolicy,
)
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor

from sb3_pg.data.observations import Observations

LstmState = tuple[np.ndarray, ...]


class MaskableMlpLstmPolicy(RecurrentActorCriticPolicy):
    """sb3-contrib's ``MlpLstmPolicy``, with the same arguments, whose methods also take ``action_masks``."""

    action_dist: MaskableDistribution
    #: The ``episode_start`` array of an evaluation that passes no state, and the state for its next step.
    _evaluation: tuple[np.ndarray, LstmState | None] | None = None

    def _build(self, lr_schedule: Schedule) -> None:
        if isinstance(self.action_space, spaces.Box):
            raise ValueError(f'Action masks need discrete actions, not {self.action_space}. Use "MlpLstmPolicy".')
        self.action_dist = make_masked_proba_distribution(self.action_space)
        MaskableActorCriticPolicy._build(self, lr_schedule)  # type: ignore[arg-type]  # noqa: SLF001

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> MaskableDistribution:
        return self.action_dist.proba_distribution(action_logits=self.action_net(latent_pi))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | get_lstm_kwargs(self)

    def forward(  # type: ignore[override]
        self,
        obs: Tensor,
        lstm_states: RNNStates,
        episode_starts: Tensor,
        deterministic: bool = False,
        action_masks: MaybeMasks = None,
    ) -> tuple[Tensor, Tensor, Tensor, RNNStates]:
        _, values, _, lstm_states = super().forward(obs, lstm_states, episode_starts, deterministic=True)
        self.action_dist.apply_masking(action_masks)
        actions = self.action_dist.get_actions(deterministic)
        return actions, values, self.action_dist.log_prob(actions), lstm_states

    def get_distribution(  # type: ignore[override]
        self, obs: Tensor, lstm_states: tuple[Tensor, Tensor], episode_starts: Tensor, action_masks: MaybeMasks = None
    ) -> tuple[MaskableDistribution, tuple[Tensor, ...]]:
        _, next_states = super().get_distribution(obs, lstm_states, episode_starts)
        self.action_dist.apply_masking(action_masks)
        return self.action_dist, next_states

    def evaluate_actions(  # type: ignore[override]
        self,
        obs: Tensor,
        actions: Tensor,
        lstm_states: RNNStates,
        episode_starts: Tensor,
        action_masks: MaybeMasks = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        values, _, _ = super().evaluate_actions(obs, actions, lstm_states, episode_starts)
        self.action_dist.apply_masking(action_masks)
        return values, self.action_dist.log_prob(actions), self.action_dist.entropy()

    @torch.no_grad()
    def predict(
        self,
        observation: Observations,
        state: LstmState | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, LstmState | None]:
        """The actions among those that ``action_masks`` allows, and the LSTM state for the next call.

        sb3-contrib's ``evaluate_policy`` discards the state whenever it uses masks. It passes ``state=None`` and one
        ``episode_start`` array, which begins all True and is updated in place. For such calls, the policy keeps it.
        """
        keeps_state = False
        if state is None and episode_start is not None:
            keeps_state = bool(np.all(episode_start))
            if self._evaluation is not None and self._evaluation[0] is episode_start:
                keeps_state = True
                state = self._evaluation[1]
        unmasked_actions, state = super().predict(observation, state, episode_start, deterministic=True)
        if keeps_state and episode_start is not None:
            self._evaluation = episode_start, state
        self.action_dist.apply_masking(action_masks)
        actions = self.action_dist.get_actions(deterministic)
        return actions.cpu().numpy().reshape(unmasked_actions.shape), state


class MaskableCnnLstmPolicy(MaskableMlpLstmPolicy, RecurrentActorCriticCnnPolicy):
    """The same for sb3-contrib's ``CnnLstmPolicy``."""


class MaskableMultiInputLstmPolicy(MaskableMlpLstmPolicy, RecurrentMultiInputActorCriticPolicy):
    """The same for sb3-contrib's ``MultiInputLstmPolicy``."""


def get_lstm_kwargs(policy: RecurrentActorCriticPolicy) -> dict[str, Any]:
    """The constructor arguments that a recurrent policy's ``_get_constructor_parameters`` omits."""
    return {
        "lstm_hidden_size": policy.lstm_output_dim,
        "n_lstm_layers": policy.lstm_hidden_state_shape[0],
        "shared_lstm": policy.shared_lstm,
        "enable_critic_lstm": policy.enable_critic_lstm,
        "lstm_kwargs": policy.lstm_kwargs,
        "share_features_extractor": policy.share_features_extractor,
    }
