"""sb3-contrib's LSTM policies, with backpropagation through each trajectory segment."""

from collections.abc import Callable

import numpy as np
import torch
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sb3_pg import sb3_internals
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
from sb3_pg.data.chunking import SequenceChunker, split_evenly
from sb3_pg.data.observations import Observations
from sb3_pg.policies import introspection
from sb3_pg.policies.introspection import Policy

#: On the CPU, ``nn.LSTM`` rearranges its weights for every call, which costs as much as this many steps of a cell.
MAX_CELL_STEPS = 4
#: Turns some rows of ``samples.observations`` into real observations, if those rows are only indices.
ObservationLookup = Callable[[Observations], Observations]


def _identity(obs: Observations) -> Observations:
    return obs


class RecurrentNetwork(Network):
    def __init__(self, policy: Policy, use_kernels: bool) -> None:
        super().__init__(policy, use_kernels)
        self.chunker = SequenceChunker(self.chunk_size)
        self._single_cell_lstms = set()
        if self.is_separable and use_kernels and self.device.type == "cpu":
            self._single_cell_lstms = set(filter(_is_single_cell, (policy.lstm_actor, policy.lstm_critic)))

    def sample_actions(
        self,
        obs: Observations,
        action_masks: np.ndarray | None,
        lstm_states: LstmStates,
        rng: np.random.Generator | None,
        tracks_critic_state: bool,
    ) -> tuple[np.ndarray, LstmStates]:
        env_count = observations.count_rows(obs)
        states = self._to_rnn_states(lstm_states, env_count)
        if self.distribution is None:
            episode_starts = self._create_episode_starts(env_count)
            kwargs = self.get_mask_kwargs(action_masks)
            with use_seeded_rng(rng, self.device):
                sampled, _, _, states = self.policy(self.to_tensor(obs), states, episode_starts, rng is None, **kwargs)
            actions = sampled.cpu().numpy()
        else:
            with torch.no_grad():
                latent, _, states = self._unroll(obs, states, True, tracks_critic_state)
                outputs = to_numpy(self.policy.action_net(latent))
            actions = self.distribution.select_actions(apply_action_mask(outputs, action_masks), rng)
        return actions, to_numpy(torch.stack([*states.pi, *states.vf]))

    def evaluate(
        self, samples: Samples, actor: bool = True, critic: bool = True, lookup: ObservationLookup = _identity
    ) -> NetworkOutputs:
        states = self._to_rnn_states(samples.lstm_states, len(samples.lengths))
        padded, real_rows = _pad_segments(samples)
        if not self.is_separable:
            chunks = [self._evaluate_custom_policy(padded, states, actor, lookup)]
        elif len(padded) <= self.chunker.chunk_size or len(samples.lengths) > 1:
            chunks = [self._evaluate_padded(padded, states, actor, critic, lookup)[0]]
        else:  # A long segment keeps only the states between its chunks, and recomputes each in the backward pass.
            chunks = []
            for rows in split_evenly(len(padded), self.chunker.chunk_size):
                arguments = padded.select(rows), states, actor, critic, lookup
                outputs, states = checkpoint(self._evaluate_padded, *arguments, use_reentrant=False)
                chunks.append(outputs)
        columns = zip(*chunks, strict=True)
        return NetworkOutputs(*(torch.cat(column)[real_rows] if len(column[0]) else EMPTY for column in columns))

    @torch.no_grad()
    def predict_values(self, samples: Samples, lookup: ObservationLookup = _identity) -> np.ndarray:
        chunks = (self.evaluate(chunk, False, True, lookup) for _, chunk in self.chunker.split(samples))
        return np.concatenate([to_numpy(outputs.values) for outputs in chunks])

    def predict_batch_values(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The last observation is read as one more step of its segment. Row indices avoid a copy of the batch."""
        count = len(batch)
        ends = batch.lengths.cumsum()
        indices = np.insert(np.arange(count), ends, count + np.arange(len(ends)))

        def lookup(rows: np.ndarray) -> Observations:
            obs = observations.take(batch.observations, np.minimum(rows, count - 1))
            is_last = rows >= count
            observations.put(obs, is_last, observations.take(batch.last_observations, rows[is_last] - count))
            return obs

        samples = Samples(indices, np.zeros(len(indices)), None, batch.lengths + 1, batch.lstm_states)
        values = self.predict_values(samples, lookup)  # type: ignore[arg-type]
        return values[indices < count], values[indices >= count]

    def _evaluate_custom_policy(
        self, padded: Samples, states: RNNStates, actor: bool, lookup: ObservationLookup
    ) -> NetworkOutputs:
        obs = self.to_tensor(lookup(padded.observations))
        episode_starts = self._create_episode_starts(len(padded))
        if not actor:
            return NetworkOutputs(self.policy.predict_values(obs, states.vf, episode_starts).flatten())
        actions = self.to_action_tensor(padded.actions)
        kwargs = self.get_mask_kwargs(padded.masks)
        return create_outputs(*self.policy.evaluate_actions(obs, actions, states, episode_starts, **kwargs))

    def _evaluate_padded(
        self, padded: Samples, states: RNNStates, actor: bool, critic: bool, lookup: ObservationLookup
    ) -> tuple[NetworkOutputs, RNNStates]:
        actor_latent, critic_latent, states = self._unroll(lookup(padded.observations), states, actor, critic)
        values = self.policy.value_net(critic_latent).flatten() if critic else EMPTY
        if not actor:
            return NetworkOutputs(values), states
        distribution = sb3_internals.get_distribution_from_latent(self.policy, actor_latent)
        if self.is_maskable:
            distribution.apply_masking(padded.masks)
        return evaluate_distribution(values, distribution, self.to_action_tensor(padded.actions)), states

    def _unroll(
        self, obs: Observations, states: RNNStates, actor: bool, critic: bool
    ) -> tuple[Tensor, Tensor, RNNStates]:
        """What a built-in policy's ``forward`` gives to its two output layers, for segments of equal length."""
        policy = self.policy
        actor_state, critic_state = states
        features = actor_latent = critic_latent = EMPTY
        if actor or policy.shared_lstm or policy.share_features_extractor:
            features = self.extract_features(obs, policy.pi_features_extractor)
        if actor or policy.shared_lstm:
            actor_latent, actor_state = self._run_lstm(policy.lstm_actor, features, actor_state)
        if critic and not policy.share_features_extractor:
            features = self.extract_features(obs, policy.vf_features_extractor)
        if critic and policy.lstm_critic is not None:
            critic_latent, critic_state = self._run_lstm(policy.lstm_critic, features, critic_state)
        elif critic:
            critic_latent = actor_latent.detach() if policy.shared_lstm else policy.critic(features)
        return (
            policy.mlp_extractor.forward_actor(actor_latent) if actor else EMPTY,
            policy.mlp_extractor.forward_critic(critic_latent) if critic else EMPTY,
            RNNStates(actor_state, actor_state if policy.lstm_critic is None else critic_state),
        )

    def _run_lstm(
        self, lstm: nn.LSTM, features: Tensor, state: tuple[Tensor, ...]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        segments = features.reshape(state[0].shape[1], -1, lstm.input_size)
        if segments.shape[1] > MAX_CELL_STEPS or lstm not in self._single_cell_lstms:
            outputs, state = lstm(segments.swapaxes(0, 1), state)
            return outputs.transpose(0, 1).flatten(0, 1), state
        hidden = state[0][0]
        cell = state[1][0]
        steps = []
        for inputs in segments.unbind(1):
            hidden, cell = torch.lstm_cell(inputs, (hidden, cell), *lstm.all_weights[0])
            steps.append(hidden)
        outputs = hidden if len(steps) == 1 else torch.stack(steps, 1).flatten(0, 1)
        return outputs, (hidden[None], cell[None])

    def _to_rnn_states(self, states: LstmStates, segment_count: int) -> RNNStates:
        if states is None:
            layer_count, _, hidden_size = self.policy.lstm_hidden_state_shape
            states = np.zeros((4, layer_count, segment_count, hidden_size), dtype=np.float32)
        tensors = self.to_tensor(np.ascontiguousarray(states)).unbind()
        return RNNStates(tensors[:2], tensors[2:])

    def _create_episode_starts(self, row_count: int) -> Tensor:
        # All are false, and the caller clears states instead: any start flag sends the policy into a per-step loop.
        return torch.zeros(row_count, device=self.device)


def _is_single_cell(lstm: nn.Module | None) -> bool:
    """Whether it is one built-in cell, applied to one step after another."""
    if type(lstm) is not nn.LSTM or not introspection.runs_library_code(lstm, "forward"):
        return False
    return lstm.num_layers == 1 and not (lstm.bidirectional or lstm.proj_size or lstm.batch_first)


def _pad_segments(samples: Samples) -> tuple[Samples, np.ndarray | slice]:
    """Segments of equal length, made by repeating last rows, and the indices of the real rows among them."""
    if len(samples.lengths) == 1:
        return samples.select(slice(None)), slice(samples.warm_up, None)
    lengths = samples.lengths[:, None]
    positions = np.arange(lengths.max())
    rows = lengths.cumsum(axis=0) - lengths + np.minimum(positions, lengths - 1)
    return samples.select(rows.ravel()), np.flatnonzero(positions < lengths)[samples.warm_up :]
