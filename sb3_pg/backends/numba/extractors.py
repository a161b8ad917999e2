"""A features extractor that actor and critic share, as the kernels after it need it."""

from collections.abc import Callable

import numpy as np
import torch
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_pg.backends.gradients import GradientMap, differentiate
from sb3_pg.backends.network import Network
from sb3_pg.backends.numba.convolutions import ConvolutionExtractor
from sb3_pg.backends.numba.support import get_convolution_layers
from sb3_pg.data.observations import Observations

#: From the loss's gradient with respect to the features, to its gradient with respect to these parameters.
Backward = Callable[[np.ndarray, list[nn.Parameter]], GradientMap]


class TorchExtractor:
    """Any extractor, run and differentiated by torch."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._module = network.policy.features_extractor

    def extract_features(self, obs: Observations) -> np.ndarray:
        with torch.no_grad():
            return _to_kernel_inputs(self._network.extract_features(obs, self._module))

    def extract_with_backward(self, obs: Observations) -> tuple[np.ndarray, Backward]:
        features = self._network.extract_features(obs, self._module)

        def backward(grad_output: np.ndarray, parameters: list[nn.Parameter]) -> GradientMap:
            return differentiate(features, parameters, torch.from_numpy(grad_output))

        return _to_kernel_inputs(features), backward


Extractor = TorchExtractor | ConvolutionExtractor


def create_extractor(network: Network) -> Extractor:
    policy = network.policy
    layers = get_convolution_layers(policy)
    if layers is not None:
        space = policy.observation_space
        max_pixel_value = 255 if policy.normalize_images and is_image_space(space) else 1
        extractor = ConvolutionExtractor(layers, space.shape, max_pixel_value)
        if extractor.has_matching_shapes:
            return extractor
    return TorchExtractor(network)


def _to_kernel_inputs(features: torch.Tensor) -> np.ndarray:
    return np.ascontiguousarray(features.float().numpy(force=True))
