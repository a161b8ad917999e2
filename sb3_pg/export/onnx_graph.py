"""``predict(deterministic=True)`` as a module that takes and returns only tensors."""

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor, nn

from sb3_pg import sb3_internals
from sb3_pg.export import probes
from sb3_pg.export.normalization import create_normalizers
from sb3_pg.export.source import ExportSource
from sb3_pg.policies import introspection
from sb3_pg.policies.observation_scaling import WHOLE_OBSERVATION, get_subspaces

STATE_INPUTS = ("lstm_hidden", "lstm_cell")
STATE_OUTPUTS = ("next_lstm_hidden", "next_lstm_cell")
_RESERVED_NAMES = {"action_masks", "episode_start", "actions", *STATE_INPUTS, *STATE_OUTPUTS}


def get_batch_axis(name: str) -> int:
    return 1 if name in STATE_INPUTS + STATE_OUTPUTS else 0


def _get_input_name(key: str) -> str:
    if key == WHOLE_OBSERVATION:
        return "observation"
    # Torch rejects a number as a name.
    return f"observation_{key}" if key in _RESERVED_NAMES or key.isdigit() else key


class PolicyGraph(nn.Module):
    """Its arguments and results are in the order of ``input_names`` and ``output_names``."""

    def __init__(self, source: ExportSource, channels_last: bool) -> None:
        super().__init__()
        self.policy = source.policy
        self.is_maskable = introspection.is_maskable(self.policy)
        self.is_recurrent = introspection.is_recurrent(self.policy)
        self.subspaces = get_subspaces(self.policy.observation_space)
        self.normalizers = create_normalizers(source.load_vec_normalize(), self.policy.observation_space)
        self.transposed_keys = {key for key, space in self.subspaces.items() if channels_last and is_image_space(space)}
        self.input_names = [_get_input_name(key) for key in self.subspaces]
        self.output_names = ["actions"]
        if self.is_maskable:
            self.input_names.append("action_masks")
        if self.is_recurrent:
            self.input_names += [*STATE_INPUTS, "episode_start"]
            self.output_names += STATE_OUTPUTS

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        obs = probes.join_subspaces(self.preprocess_observations(inputs), self.policy.observation_space)
        kwargs = {"action_masks": inputs["action_masks"]} if self.is_maskable else {}
        if not self.is_recurrent:
            actions = sb3_internals.predict_tensors(self.policy, obs, deterministic=True, **kwargs)
            return (self._convert_actions(actions),)

        # The state is cleared here, because the policy branches on episode_starts and tracing records one branch.
        is_continuing = (~inputs["episode_start"]).float()
        state = tuple(inputs[name] * is_continuing[None, :, None] for name in STATE_INPUTS)
        episode_starts = torch.zeros_like(is_continuing)
        if self.is_maskable:
            distribution, state = self.policy.get_distribution(obs, state, episode_starts, **kwargs)
            actions = distribution.mode()
        else:
            actions, state = sb3_internals.predict_tensors(self.policy, obs, state, episode_starts, deterministic=True)
        return self._convert_actions(actions), *state

    def preprocess_observations(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """From the graph's inputs to the policy's observation, by key."""
        obs = {key: inputs[_get_input_name(key)] for key in self.subspaces}
        for key, normalizer in self.normalizers.items():
            obs[key] = normalizer(obs[key])
        for key in self.transposed_keys:
            obs[key] = obs[key].permute(0, 3, 1, 2)
        return obs

    def _convert_actions(self, actions: Tensor) -> Tensor:
        space = self.policy.action_space
        actions = actions.reshape(-1, *space.shape)
        if not isinstance(space, spaces.Box):
            return actions
        dtype = np.result_type(np.float32, space.dtype)
        low = torch.from_numpy(space.low.astype(dtype))
        high = torch.from_numpy(space.high.astype(dtype))
        actions = actions.to(low.dtype)
        if self.policy.squash_output:
            return low + 0.5 * (actions + 1) * (high - low)
        return torch.minimum(torch.maximum(actions, low), high)

    def sample_inputs(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """``PROBE_COUNT`` rows of each input, by name."""
        obs = probes.sample_observations(self.policy, rng)
        for key, normalizer in self.normalizers.items():
            obs[key] = normalizer.sample_inputs(probes.PROBE_COUNT, rng).astype(obs[key].dtype)
        for key in self.transposed_keys:
            obs[key] = np.ascontiguousarray(obs[key].transpose(0, 2, 3, 1))
        inputs = {_get_input_name(key): array for key, array in obs.items()}
        if self.is_maskable:
            inputs["action_masks"] = probes.sample_action_masks(self.policy, rng)
        if self.is_recurrent:
            inputs |= {name: probes.sample_lstm_state(self.policy, rng) for name in STATE_INPUTS}
            inputs["episode_start"] = np.arange(probes.PROBE_COUNT) % 3 == 0
        return inputs

    def predict_reference(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        """The outputs according to the policy's own ``predict``."""
        tensors = self.preprocess_observations({name: torch.from_numpy(array) for name, array in inputs.items()})
        obs = probes.join_subspaces({key: each.numpy() for key, each in tensors.items()}, self.policy.observation_space)
        kwargs = {"action_masks": inputs["action_masks"]} if self.is_maskable else {}
        if not self.is_recurrent:
            return [self.policy.predict(obs, deterministic=True, **kwargs)[0]]
        state = tuple(inputs[name] for name in STATE_INPUTS)
        actions, state = self.policy.predict(obs, state, inputs["episode_start"], deterministic=True, **kwargs)
        return [actions, *state]
