import zipfile

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from sb3_pg import REINFORCEBaseline
from sb3_pg.optimization.critic_buffer import CriticBuffer
from tests.envs import IMAGE_SPACE, VECTOR_SPACE, ScriptedEnv
from tests.helpers import TABULAR_KWARGS, get_actor_weights, get_critic_weights
from tests.optimization.batches import create_batch
from tests.policy_cases import CNN_KWARGS, DICT_SPACE


def fill_buffer(lengths, max_step_count):
    """What the buffer returns after each episode. Observations and targets hold the episode's index."""
    buffer = CriticBuffer()
    for index, length in enumerate(lengths):
        rows = np.full(length, index)
        yield buffer.extend(create_batch([rows], observations=rows), rows, max_step_count)


def test_buffer_evicts_oldest_batches_and_never_truncates_newest():
    buffered = [returns.tolist() for _, returns in fill_buffer([2, 3, 1, 6, 1], 5)]
    assert buffered == [[0, 0], [0, 0, 1, 1, 1], [1, 1, 1, 2], [3] * 6, [4]]


@given(lengths=st.lists(st.integers(1, 9), min_size=1, max_size=40), max_step_count=st.integers(0, 200))
def test_memory_is_bounded_and_keeps_returns_with_their_steps(lengths, max_step_count):
    for length, (steps, returns) in zip(lengths, fill_buffer(lengths, max_step_count), strict=True):
        assert length <= len(steps) <= max(length, max_step_count) and len(steps.lengths) <= 16
        assert_array_equal(steps.observations, returns)


@pytest.mark.parametrize(("vf_memory", "expected"), [(0, 8), (2, 5), (9, 4)])
def test_critic_fits_the_mean_of_the_buffered_returns(vf_memory, expected, backend):
    env = ScriptedEnv([([reward], "terminated") for reward in (2, 2, 8)], observation_space=spaces.Discrete(1))
    exact = {"vf_steps": 4, "vf_learning_rate": 0.5, "vf_memory": vf_memory, "n_episodes": 1}
    model = REINFORCEBaseline.textbook("MlpPolicy", env, policy_kwargs=TABULAR_KWARGS, backend=backend, **exact).learn(
        3
    )
    assert_allclose(get_critic_weights(model).sum(), expected, rtol=1e-5)


def test_actor_uses_only_newest_batch(backend):
    """With the critic frozen, its buffer has no way to reach the actor."""

    def train_actor(vf_memory):
        settings = {"vf_memory": vf_memory, "vf_learning_rate": 0, "vf_batch_size": 1000, "n_episodes": 4}
        return get_actor_weights(
            REINFORCEBaseline("MlpPolicy", ScriptedEnv(), seed=0, backend=backend, **settings).learn(60)
        )

    assert_array_equal(train_actor(1000), train_actor(0))


@pytest.mark.parametrize(
    ("policy", "space", "settings"),
    [
        ("MlpLstmPolicy", VECTOR_SPACE, {"lstm_hidden_size": 4}),
        ("CnnPolicy", IMAGE_SPACE, CNN_KWARGS),
        ("MultiInputPolicy", DICT_SPACE, {}),
    ],
)
def test_vf_memory_affects_every_critic_type(policy, space, settings):
    def train_critic(vf_memory):
        env = ScriptedEnv(observation_space=space)
        return get_critic_weights(
            REINFORCEBaseline(policy, env, vf_memory=vf_memory, n_episodes=4, policy_kwargs=settings, seed=0).learn(24)
        )

    assert (train_critic(100) != train_critic(0)).any()


def test_save_excludes_critic_buffer():
    def get_saved_size(vf_memory):
        env = ScriptedEnv(observation_space=spaces.Box(-1, 1, (500,)))
        model = REINFORCEBaseline(
            "MlpPolicy", env, vf_memory=vf_memory, n_episodes=4, policy_kwargs=TABULAR_KWARGS, seed=0
        ).learn(24)
        assert len(model._components.critic_buffer.entries) == (2 if vf_memory else 0)
        model.save("model")
        with zipfile.ZipFile("model.zip") as archive:
            return archive.getinfo("data").file_size

    assert get_saved_size(50) == pytest.approx(get_saved_size(0), abs=1000)  # The observations take 48,000 bytes.
    assert REINFORCEBaseline.load("model", vf_memory=50)._components.critic_buffer.entries == ()


@pytest.mark.parametrize("bad", [-1, 0.5, 10**12])
def test_invalid_size_raises_with_argument_name(bad):
    with pytest.raises(ValueError, match="vf_memory"):
        REINFORCEBaseline("MlpPolicy", ScriptedEnv(), vf_memory=bad)
