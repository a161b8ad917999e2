"""``VecNormalize``'s observation statistics as a layer of an ONNX graph."""

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from sb3_pg.export.source import ExportError
from sb3_pg.policies.observation_scaling import WHOLE_OBSERVATION, get_subspaces


class Normalizer(nn.Module):
    """For one observation, or for ``frame_count`` of them that ``VecFrameStack`` has joined on the last axis."""

    def __init__(self, mean: np.ndarray, std: np.ndarray, limit: float, frame_count: int) -> None:
        super().__init__()
        # float64, as in VecNormalize.
        self.mean = torch.from_numpy(mean).double()
        self.std = torch.from_numpy(std).double()
        self.limit = float(limit)
        self.frame_count = frame_count

    def forward(self, obs: Tensor) -> Tensor:
        if self.frame_count == 1:
            return self._normalize(obs)
        # VecFrameStack pads the start of an episode with zeros after normalization, so those must stay zeros.
        *older_frames, last_frame = obs.split(self.mean.shape[-1], dim=-1)
        frames = []
        magnitude = torch.zeros(1)
        for frame in older_frames:
            magnitude = magnitude + frame.float().abs().sum(tuple(range(1, obs.ndim)), keepdim=True)
            frames.append(self._normalize(frame) * (magnitude > 0))
        return torch.cat([*frames, self._normalize(last_frame)], dim=-1)

    def _normalize(self, obs: Tensor) -> Tensor:
        return ((obs.double() - self.mean) / self.std).float().clamp(-self.limit, self.limit)

    def sample_inputs(self, count: int, rng: np.random.Generator) -> np.ndarray:
        frames = rng.normal(self.mean.numpy(), self.std.numpy(), (self.frame_count, count, *self.mean.shape))
        return np.concatenate(frames, axis=-1)


def create_normalizers(vec_normalize: VecNormalize | None, space: spaces.Space) -> dict[str, Normalizer]:
    """By the keys of ``get_subspaces``. ``space`` is the policy's."""
    if vec_normalize is None:
        return {}
    statistics = vec_normalize.obs_rms
    normalizers = {}
    for key, moments in (statistics if isinstance(statistics, dict) else {WHOLE_OBSERVATION: statistics}).items():
        shape = getattr(get_subspaces(space).get(key), "shape", None)
        frame_count = shape[-1] // moments.mean.shape[-1] if shape else 0
        if shape != (*moments.mean.shape[:-1], frame_count * moments.mean.shape[-1]):
            raise ExportError(
                f"VecNormalize has statistics of shape {moments.mean.shape}, but the policy's observation space is "
                f"{space}. Between the two, ONNX export supports only VecFrameStack on the last axis."
            )
        std = np.sqrt(moments.var + vec_normalize.epsilon)
        normalizers[key] = Normalizer(moments.mean, std, vec_normalize.clip_obs, frame_count)
    return normalizers
