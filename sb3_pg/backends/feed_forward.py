"""Any feed-forward policy, evaluated through torch."""

import numpy as np
import torch

from sb3_pg.backends.distributions import apply_action_mask
from sb3_pg.backends.network import (
    EMPTY,
    LstmStates,
    Network,
    NetworkOutputs,
    create_outputs,
    evaluate_distribution,
    to_numpy,
    use_seeded_rng,
)
from sb3_pg.data import observations
from sb3_pg.data.batch import Batch, Samples
from sb3_pg.data.chunking import Chunker, split_evenly
from sb3_pg.data.observations import Observations
from sb3_pg.policies.introspection import Policy


class FeedForwardNetwork(Network):
    def __init__(self, policy: Policy, use_kernels: bool) -> None:
        super().__init__(policy, use_kernels)
        self.chunker = Chunker(self.chunk_size)

    def sample_actions(
        self,
        obs: Observations,
        action_masks: np.ndarray | None,
        lstm_states: LstmStates,
        rng: np.random.Generator | None,
        tracks_critic_state: bool,
    ) -> tuple[np.ndarray, LstmStates]:
        policy = self.policy
        if self.distribution is not None:
            with torch.no_grad():
                features = self.extract_features(obs, policy.pi_features_extractor)
                outputs = policy.action_net(policy.mlp_extractor.forward_actor(features))
            return self.distribution.select_actions(apply_action_mask(to_numpy(outputs), action_masks), rng), None
        kwargs: dict[str, object] = dict(self.get_mask_kwargs(action_masks))
        with use_seeded_rng(rng, self.device):
            if self.is_separable:
                actions = policy.get_distribution(self.to_tensor(obs), **kwargs).get_actions(rng is None)
            else:
                if rng is None:  # A custom forward method need not take this argument otherwise.
                    kwargs["deterministic"] = True
                actions = policy(self.to_tensor(obs), **kwargs)[0]
        return actions.cpu().numpy().reshape(-1, *policy.action_space.shape), None

    def evaluate(self, samples: Samples, actor: bool = True, critic: bool = True) -> NetworkOutputs:
        obs = self.to_tensor(samples.observations)
        actions = self.to_action_tensor(samples.actions)
        kwargs = self.get_mask_kwargs(samples.masks)
        if (actor and critic) or not self.is_separable:
            return create_outputs(*self.policy.evaluate_actions(obs, actions, **kwargs))
        if critic:
            return NetworkOutputs(self.policy.predict_values(obs).flatten())
        return evaluate_distribution(EMPTY, self.policy.get_distribution(obs, **kwargs), actions)

    def predict_values(self, samples: Samples) -> np.ndarray:
        return self._predict_values(samples.observations)

    def predict_batch_values(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        if len(batch) >= self.chunker.chunk_size:
            return self._predict_values(batch.observations), self._predict_values(batch.last_observations)
        values = self._predict_values(observations.concatenate([batch.observations, batch.last_observations]))
        return values[: len(batch)], values[len(batch) :]

    @torch.no_grad()
    def _predict_values(self, obs: Observations) -> np.ndarray:
        chunks = []
        for rows in split_evenly(observations.count_rows(obs), self.chunker.chunk_size):
            values = self.policy.predict_values(self.to_tensor(observations.take(obs, rows)))
            chunks.append(to_numpy(values).ravel())
        return np.concatenate(chunks)
