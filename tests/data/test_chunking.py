"""An update's working memory does not grow with the batch."""

import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_pg import REINFORCEBaseline
from sb3_pg.backends import network, torch_backend
from sb3_pg.backends.numba import backend as numba_backend
from tests.envs import ScriptedEnv

LARGE_IMAGE_SPACE = spaces.Box(0, 255, (1, 128, 128), np.uint8)
LARGE_DISCRETE_SPACE = spaces.Discrete(25_000)
MEMORY_LIMITS = [(network, "CHUNK_ENTRIES"), (torch_backend, "MAX_FEATURE_BYTES"), (numba_backend, "MAX_FEATURE_BYTES")]
SMALL_CNN_LSTM_KWARGS = {"features_extractor_kwargs": {"features_dim": 2}, "lstm_hidden_size": 2}


class TensorSizeRecorder(TorchDispatchMode):
    """Records the element count of the largest floating-point tensor that an operator returns."""

    max_size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.max_size = max(self.max_size, result.numel())
        return result


CASES = {
    "discrete observations, compiled": ("MlpPolicy", {"observation_space": LARGE_DISCRETE_SPACE}, {}, "auto"),
    "discrete observations, torch": ("MlpPolicy", {"observation_space": LARGE_DISCRETE_SPACE}, {}, "torch"),
    "discrete actions, compiled": ("MlpPolicy", {"action_space": LARGE_DISCRETE_SPACE}, {}, "auto"),
    "discrete actions, torch": ("MlpPolicy", {"action_space": LARGE_DISCRETE_SPACE}, {}, "torch"),
    "images": ("MlpPolicy", {"observation_space": LARGE_IMAGE_SPACE}, {}, "auto"),
    "images, lstm": ("CnnLstmPolicy", {"observation_space": LARGE_IMAGE_SPACE}, SMALL_CNN_LSTM_KWARGS, "auto"),
}


@pytest.mark.parametrize(("policy", "env_kwargs", "policy_kwargs", "backend"), CASES.values(), ids=CASES)
def test_large_samples_are_processed_in_chunks(policy, env_kwargs, policy_kwargs, backend, monkeypatch):
    for module, name in MEMORY_LIMITS:  # Smaller samples, which are faster, then need chunks too.
        monkeypatch.setattr(module, name, getattr(module, name) // 4)
    episode_length = 40 if policy == "CnnLstmPolicy" else 80  # A convolution's output is twice as large as its input.
    env = make_vec_env(lambda: ScriptedEnv([([1.0] * episode_length, "truncated")], **env_kwargs), 2)
    policy_kwargs = {"net_arch": [2], "ortho_init": False, "optimizer_class": torch.optim.SGD} | policy_kwargs
    model = REINFORCEBaseline(policy, env, n_episodes=2, vf_steps=1, policy_kwargs=policy_kwargs, backend=backend)
    with TensorSizeRecorder() as recorder:
        model.learn(1)
    assert recorder.max_size <= 2**21  # All rows at once would have 2.5 million elements or more.

    # The dispatch mode does not see NumPy's and Numba's allocations. The kernels have been compiled by now.
    if backend == "auto" and LARGE_IMAGE_SPACE not in env_kwargs.values():  # Stored images exceed this limit.
        tracemalloc.start()
        try:
            model.learn(1)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak_bytes < 13.75e6  # All 160 rows would take 16 MB as one-hot inputs or as logits.
