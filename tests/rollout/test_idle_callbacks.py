"""Skipping the idle calls of built-in callbacks gives the result of making every call."""

from unittest.mock import NonCallableMock

import pytest
from numpy.testing import assert_array_equal
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import A2C, REINFORCEBaseline
from sb3_pg.rollout.callbacks import CallbackAdapter
from tests.helpers import SMALL_NETWORK_KWARGS


class NoOpCallback(BaseCallback):
    """User code, which makes every step due."""

    def _on_step(self):
        return True


@pytest.mark.parametrize(
    ("algorithm", "n_envs", "settings"),
    [
        (A2C, 2, {}),
        (REINFORCEBaseline, 1, {}),
        (REINFORCEBaseline, 3, {}),
        (REINFORCEBaseline, 2, {"baseline": "greedy"}),
    ],
)
def test_skipped_calls_change_no_evaluation_or_checkpoint(algorithm, n_envs, settings, tmp_path, monkeypatch):
    notified_steps = []
    notify_step = CallbackAdapter.notify_step
    monkeypatch.setattr(
        CallbackAdapter, "notify_step", lambda self, step: notified_steps.append(step) or notify_step(self, step)
    )

    def train(directory, extra_callbacks):
        notified_steps.clear()
        evaluation = EvalCallback(
            make_vec_env("CartPole-v1", seed=1), n_eval_episodes=1, eval_freq=47, log_path=directory, verbose=0
        )
        checkpoint = CheckpointCallback(110, directory)
        model = algorithm(
            "MlpPolicy", make_vec_env("CartPole-v1", n_envs), seed=0, policy_kwargs=SMALL_NETWORK_KWARGS, **settings
        )
        model.learn(400, [evaluation, checkpoint, *extra_callbacks])
        filenames = sorted(path.name for path in directory.iterdir())
        record = evaluation.n_calls, checkpoint.n_calls, evaluation.evaluations_timesteps, filenames
        return record, model.policy.parameters_to_vector(), len(notified_steps)

    expected_record, expected_weights, full_count = train(tmp_path / "every_call", [NoOpCallback()])
    record, weights, reduced_count = train(tmp_path / "skipped_calls", [])
    assert record == expected_record
    assert_array_equal(weights, expected_weights)
    assert 0 < reduced_count < full_count / 10


def test_progress_bar_counts_the_skipped_steps(monkeypatch):
    updates = []
    bar = NonCallableMock(miniters=50, update=updates.append)
    monkeypatch.setattr("stable_baselines3.common.callbacks.tqdm", lambda total: bar)
    model = REINFORCEBaseline("MlpPolicy", "CartPole-v1", seed=0).learn(500, progress_bar=True)
    assert sum(updates) == model.num_timesteps
    assert len(updates) < model.num_timesteps / 10
