"""``total_episodes`` and ``model.history``."""

from functools import partial

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_pg import A2C, REINFORCEBaseline
from tests.envs import ScriptedEnv
from tests.helpers import HookCallback, get_weights
from tests.vec_envs import CounterEnv, CustomVecWrapper

ENV_FACTORIES = [partial(CounterEnv, index, (2, 5, 3)) for index in range(3)]
KWARGS_FACTORIES = {
    "no monitor": lambda: {"env": DummyVecEnv(ENV_FACTORIES)},
    "normalized": lambda: {"env": VecNormalize(DummyVecEnv(ENV_FACTORIES))},
    "cannot pause": lambda: {"env": CustomVecWrapper(DummyVecEnv(ENV_FACTORIES))},
    "gymnasium": lambda: {"env": SyncVectorEnv(ENV_FACTORIES)},
    "workers": lambda: {"env": VecNormalize(DummyVecEnv(ENV_FACTORIES)), "n_workers": 0},
}


@pytest.mark.parametrize("create_kwargs", KWARGS_FACTORIES.values(), ids=KWARGS_FACTORIES)
def test_total_episodes_is_collected_and_trained_on_exactly(episodic_algorithm, create_kwargs):
    episode_counts = []
    progress_values = []

    def record_episode_count(callback):
        episode_counts.append(len(callback.model.rollout_buffer.batch.lengths))

    def compute_learning_rate(progress):
        progress_values.append(progress)
        return 1e-3

    model = episodic_algorithm("MlpPolicy", n_episodes=4, **create_kwargs())
    model.learning_rate = compute_learning_rate
    history = model.learn(total_episodes=10, callback=HookCallback(on_rollout_end=record_episode_count)).history
    assert episode_counts == [4, 4, 2]
    assert model._n_updates == 3
    assert len(history) == 10
    assert progress_values == pytest.approx([1, 0.6, 0.2])
    assert_allclose(history.returns, history.lengths * (history.lengths + 1) / 2)
    assert history.timesteps[-1] == model.num_timesteps


@pytest.mark.parametrize("total_episodes", [1, 7, 130])
def test_default_batch_size_stops_at_total_episodes(episodic_algorithm, total_episodes):
    model = episodic_algorithm("MlpPolicy", DummyVecEnv(ENV_FACTORIES)).learn(total_episodes=total_episodes)
    assert len(model.history) == total_episodes


def test_leave_one_out_trains_on_last_batch_of_one_episode():
    model = REINFORCEBaseline("MlpPolicy", ScriptedEnv(), baseline="leave_one_out", n_episodes=2)
    assert model.learn(total_episodes=3)._n_updates == 2
    assert np.isfinite(get_weights(model)).all()


@pytest.mark.parametrize(("n_steps", "expected_updates"), [(1, 10), (4, 3)])
def test_a2c_stops_on_last_step_of_last_episode(n_steps, expected_updates):
    model = A2C("MlpPolicy", CounterEnv(0, (2, 5, 3)), n_steps=n_steps).learn(total_episodes=3)
    assert model.num_timesteps == 10
    assert model._n_updates == expected_updates
    assert_array_equal(model.history.returns, [3, 15, 6])
    assert_array_equal(model.history.timesteps, [2, 7, 10])


def test_first_limit_ends_training_and_total_episodes_disables_default_timesteps(algorithm, monkeypatch):
    monkeypatch.setattr("sb3_pg.algorithms.base.DEFAULT_TIMESTEPS", 5)
    model = algorithm("MlpPolicy", CounterEnv(), n_steps=3)
    assert model.learn(6, total_episodes=4).num_timesteps == 6
    assert model.learn(600, total_episodes=4).num_timesteps == 12
    assert model.learn(total_episodes=4).num_timesteps == 12


def test_history_continues_after_load_and_resets_with_timesteps(algorithm):
    algorithm("MlpPolicy", CounterEnv(), n_steps=1).learn(total_episodes=2).save("model")
    model = algorithm.load("model", CounterEnv(0, (4,))).learn(total_episodes=2, reset_num_timesteps=False)
    assert_array_equal(model.history.returns, [6, 6, 10, 10])
    assert_array_equal(model.history.lengths, [3, 3, 4, 4])
    assert_array_equal(model.history.timesteps, [3, 6, 10, 14])
    assert model.learn(total_episodes=1).history.timesteps.tolist() == [4]


def test_a2c_history_records_episode_that_spans_two_learn_calls():
    model = A2C("MlpPolicy", DummyVecEnv([lambda: CounterEnv(0, (4,))])).learn(2)
    model.learn(2, reset_num_timesteps=False)
    assert model.history.returns.tolist() == [10]
    assert model.history.lengths.tolist() == [4]


def test_progress_bar_counts_episodes(algorithm, capsys):
    algorithm("MlpPolicy", make_vec_env(CounterEnv)).learn(total_episodes=7, progress_bar=True)
    assert "7/7" in "".join(capsys.readouterr())
