from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from sb3_pg import REINFORCEBaseline
from sb3_pg.backends.numba import threads
from tests.envs import ScriptedEnv
from tests.helpers import get_weights


@pytest.mark.parametrize(
    ("policy", "space", "episode_length"),
    [("MlpPolicy", spaces.Box(-1, 1, (3,)), 700), ("CnnPolicy", spaces.Box(0, 255, (3, 40, 44), np.uint8), 100)],
)
def test_update_is_independent_of_thread_count_and_matches_torch(policy, space, episode_length, monkeypatch):
    pool_sizes = []

    def create_pool(thread_count):
        pool_sizes.append(thread_count)
        return ThreadPoolExecutor(thread_count)

    def train_weights(thread_count, backend="auto"):
        monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
        space.seed(0)
        env = ScriptedEnv([(list(np.sin(range(episode_length))), "terminated")], observation_space=space)
        policy_kwargs = {"net_arch": [300, 300], "ortho_init": False}
        model = REINFORCEBaseline.textbook(
            policy, env, 1e-4, n_episodes=1, vf_steps=2, policy_kwargs=policy_kwargs, seed=0, backend=backend
        )
        return get_weights(model.learn(1))

    monkeypatch.setattr(threads, "ThreadPoolExecutor", create_pool)
    single_thread_weights = train_weights(1)
    assert not pool_sizes
    assert_array_equal(train_weights(3), single_thread_weights)
    assert max(pool_sizes) == 3
    assert_allclose(single_thread_weights, train_weights(1, "torch"), atol=1e-5)
