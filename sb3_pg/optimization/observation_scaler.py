"""Observation scaling as a preconditioner: it changes how fast each weight learns, not what the policy computes.

When the scaling follows new statistics, the first layers absorb the change. The exception is the *warm-up* of a
network that this package has initialized and that no other code has touched. Its random weights are meant for inputs
of size 1, so the statistics of its first ``WARM_UP_ROWS`` observations are applied as they are.
"""

import math
import zlib

import numpy as np
import torch
from torch import nn

from sb3_pg.data import observations
from sb3_pg.data.batch import Batch
from sb3_pg.data.observations import Observations
from sb3_pg.optimization.max_norm import MaxNorm
from sb3_pg.optimization.observation_statistics import (
    HAS_FRACTION,
    WINSOR_LIMIT,
    ObservationStatistics,
    add_rows,
    has_outliers,
)
from sb3_pg.policies.input_layers import InputLayer, find_input_layers
from sb3_pg.policies.introspection import Policy, unwrap_compiled
from sb3_pg.policies.observation_scaling import AFFINE_BUFFER, GAIN, LIMIT, SHIFT, create_identity_affine, get_scaling

WARM_UP_ROWS = 200
#: After the warm-up, the scaling follows the statistics whenever their row count has grown by this factor.
REFRESH_FACTOR = 1.02
#: An update sees a value that is this many scales from the mean as one that is ``WINSOR_LIMIT`` scales from it.
OUTLIER_LIMIT = 100.0
#: Parameters whose name has one of these parts belong to the critic alone.
_CRITIC_NAMES = {"value_net", "vf_features_extractor", "lstm_critic", "critic"}


def compute_weights_checksum(policy: Policy, includes_critic: bool) -> int:
    checksum = 0
    for name, parameter in unwrap_compiled(policy).named_parameters():
        if includes_critic or _CRITIC_NAMES.isdisjoint(name.split(".")):
            checksum = zlib.crc32(parameter.detach().cpu().float().contiguous().numpy().data, checksum)
            checksum = zlib.crc32(bytes([parameter.requires_grad]), checksum)
    return checksum


def find_scaled_extractors(policy: Policy, includes_critic: bool) -> list[nn.Module]:
    policy = unwrap_compiled(policy)
    names = ("pi_features_extractor", "vf_features_extractor") if includes_critic else ("pi_features_extractor",)
    extractors = dict.fromkeys(getattr(policy, name) for name in names if hasattr(policy, name))
    return [each for each in extractors if "scaled_columns" in vars(each) and get_scaling(each) is not None]


class ObservationScaler:
    """Updates ``statistics`` and the scaling of ``policy``, which must have some. An unused critic is left alone."""

    def __init__(self, policy: Policy, statistics: ObservationStatistics, includes_critic: bool) -> None:
        self._policy = unwrap_compiled(policy)
        self._statistics = statistics
        self._includes_critic = includes_critic
        extractors = find_scaled_extractors(policy, includes_critic)
        self._input_layers = {each: find_input_layers(self._policy, each, includes_critic) for each in extractors}
        layers = [layer for each in self._input_layers.values() for layer in each or ()]
        self._hidden_layers = [layer for layer in layers if layer.is_hidden]
        self._columns: dict[str, tuple[int, int]] = vars(extractors[0])["scaled_columns"]
        # Where the layers cannot absorb a change, the policy itself clips, and whole numbers are not scaled.
        self._clips_outliers = None not in self._input_layers.values()
        width = extractors[0].get_buffer(AFFINE_BUFFER).shape[1]
        if statistics.moments is None or len(statistics.moments) != width:
            statistics.allocate(width)

    # The warm-up

    def check_weights(self) -> None:
        """End the warm-up if other code has changed the weights since ``record_weights``."""
        expected = self._statistics.weights_checksum
        if expected is not None and expected != compute_weights_checksum(self._policy, self._includes_critic):
            self.hide_observations(False)
            self._statistics.weights_checksum = None

    def record_weights(self) -> None:
        if self._statistics.weights_checksum is not None:
            self._statistics.weights_checksum = compute_weights_checksum(self._policy, self._includes_critic)

    def hide_observations(self, is_hidden: bool) -> None:
        """Until there are statistics, a new built-in network sees zeros, so the first batch depends on no unit."""
        if self._statistics.weights_checksum is None or self._statistics.row_count:
            return
        for extractor in self._input_layers:
            gain = extractor.get_buffer(AFFINE_BUFFER)[GAIN]
            # A gain that is not 0 may have been loaded together with other weights.
            if not extractor.has_own_code and (is_hidden or not gain.any()):
                gain.fill_(0 if is_hidden else 1)

    # Each batch

    def clip_outliers(self, batch: Batch) -> None:
        """One faulty reading would give a gradient so large that the optimizer's moments stalled later learning."""
        if not self._clips_outliers:
            return
        moments = self._statistics.moments
        assert moments is not None
        obs = batch.observations
        last_obs = batch.last_observations
        for key, (start, stop) in self._columns.items():
            rows = obs[key] if isinstance(obs, dict) else obs
            last_rows = last_obs[key] if isinstance(last_obs, dict) else last_obs
            if rows.ndim != 2 or rows.dtype.char not in "fd":
                rows = _to_float_rows(rows)
                last_rows = _to_float_rows(last_rows)
            if has_outliers(rows, last_rows, moments[start:stop], OUTLIER_LIMIT):
                batch.observations = self._clip(obs)
                batch.last_observations = self._clip(last_obs)
                return

    def update(self, obs: Observations, has_custom_callback: bool, max_norm: MaxNorm | None) -> None:
        """Add a batch's observations to the statistics, after the policy has learned from it.

        :param max_norm: It is applied whenever the scaling changes.
        """
        statistics = self._statistics
        assert statistics.moments is not None
        for key, (start, stop) in self._columns.items():
            rows = obs[key] if isinstance(obs, dict) else obs
            if rows.ndim != 2 or rows.dtype.char not in "fd":
                rows = _to_float_rows(rows)
            add_rows(rows, statistics.moments[start:stop])
        statistics.row_count += len(rows)
        is_early = statistics.row_count < WARM_UP_ROWS
        if statistics.weights_checksum is None and is_early:
            return  # Trained weights keep their scaling until the statistics are reliable.
        if is_early or statistics.row_count >= REFRESH_FACTOR * statistics.applied_row_count:
            if max_norm is not None and statistics.weights_checksum is not None:
                max_norm.record_limits(self._hidden_layers)
            elif max_norm is not None:
                max_norm.shrink_weights(self._hidden_layers)
            self._apply_statistics()
        if has_custom_callback and statistics.weights_checksum is not None:
            self.record_weights()  # The callback may change them before the next update.

    def _apply_statistics(self) -> None:
        statistics = self._statistics
        mean, scale = statistics.compute_mean_and_scale()
        is_warming_up = statistics.weights_checksum is not None
        for extractor, layers in self._input_layers.items():
            buffer = extractor.get_buffer(AFFINE_BUFFER)
            if is_warming_up:
                affine = self._create_initial_affine(mean, scale, extractor.has_own_code, layers is not None)
            elif layers is not None:
                affine = _move_affine(buffer.cpu().float().numpy().copy(), mean, scale, layers)
            else:
                continue
            buffer.copy_(torch.from_numpy(affine))
        statistics.applied_row_count = statistics.row_count
        # A network whose inputs have all been constant has not begun to use its first layers.
        if statistics.row_count >= WARM_UP_ROWS and scale.any():
            statistics.weights_checksum = None

    def _create_initial_affine(
        self, mean: np.ndarray, scale: np.ndarray, has_own_code: object, can_absorb: bool
    ) -> np.ndarray:
        """A constant entry gets a gain of 0, unless the gain can never change again."""
        gain = np.divide(1, scale, out=np.full_like(scale, 0 if can_absorb else 1), where=scale > 0)
        affine = np.array([mean, gain, np.full_like(scale, np.inf)], np.float32)
        if has_own_code and not can_absorb:
            assert self._statistics.moments is not None
            affine[LIMIT] = WINSOR_LIMIT
            # Custom code may use whole numbers as indices.
            affine[:, self._statistics.moments[:, HAS_FRACTION] == 0] = create_identity_affine(1)
        return affine

    def _clip(self, obs: Observations) -> Observations:
        """A copy, since the env loop may still hold the original."""
        obs = observations.apply(np.copy, obs)
        mean, scale = self._statistics.compute_mean_and_scale()
        for key, (start, stop) in self._columns.items():
            array = obs[key] if isinstance(obs, dict) else obs
            deviations = array.reshape(len(array), stop - start) - mean[start:stop]
            is_outlier = (abs(deviations) > OUTLIER_LIMIT * scale[start:stop]) & (scale[start:stop] > 0)
            clipped = mean[start:stop] + np.sign(deviations) * WINSOR_LIMIT * scale[start:stop]
            array[is_outlier.reshape(array.shape)] = clipped[is_outlier]
        return obs


def _move_affine(old: np.ndarray, mean: np.ndarray, scale: np.ndarray, layers: list[InputLayer]) -> np.ndarray:
    """The scaling for these statistics, which ``layers`` have absorbed."""
    # No change of a clipped entry's map can be absorbed, unless the network ignores that entry.
    can_move = (scale > 0) & (np.isinf(old[LIMIT]) | (old[GAIN] == 0))
    new = old.copy()
    new[SHIFT, can_move] = mean[can_move]
    new[GAIN, can_move] = 1 / scale[can_move]
    new[LIMIT, can_move] = np.inf
    for layer in layers:
        layer.absorb(old, new)
    return new


def _to_float_rows(array: np.ndarray) -> np.ndarray:
    rows = array.reshape(len(array), math.prod(array.shape[1:]))
    return rows.astype(np.float64 if array.dtype.char == "d" else np.float32, copy=False)
