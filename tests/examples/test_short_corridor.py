from pathlib import Path

import numpy as np
import pytest

from sb3_pg import REINFORCE, REINFORCEBaseline


@pytest.fixture
def corridor(import_example):
    return import_example("short_corridor")


def test_second_state_swaps_actions(corridor):
    left = corridor.LEFT
    right = corridor.RIGHT
    env = corridor.ShortCorridor()
    env.reset()
    steps = [(*env.step(action)[:3], env.state) for action in (left, right, right, right, left, left, left, right)]
    assert steps == [(0, -1, state == 3, state) for state in (0, 1, 0, 1, 2, 1, 2, 3)]


@pytest.mark.parametrize(("algorithm", "vf_learning_rate"), [(REINFORCE, 0), (REINFORCEBaseline, 2**-6)])
def test_training_matches_book_pseudocode(corridor, monkeypatch, algorithm, vf_learning_rate):
    original_step = corridor.ShortCorridor.step
    actions = []

    def record_step(env, action):
        actions.append(action)
        return original_step(env, action)

    monkeypatch.setattr(corridor.ShortCorridor, "step", record_step)
    kwargs = {"vf_learning_rate": vf_learning_rate} if vf_learning_rate else {}
    model = corridor.train_model(algorithm, 5, seed=0, learning_rate=2**-12, **kwargs)

    theta = np.log([0.95, 0.05])
    w = 0.0
    remaining_steps = [count for length in model.history.lengths for count in range(length, 0, -1)]
    for action, step_count in zip(actions, remaining_steps, strict=True):
        delta = -step_count - w
        w += vf_learning_rate * delta
        theta += 2**-12 * delta * (np.eye(2)[action] - np.exp(theta) / np.exp(theta).sum())
    assert len(model.history) == 5
    assert model.policy.action_net.weight.flatten().tolist() == pytest.approx(theta, abs=1e-4)
    assert model.policy.value_net.weight.item() == pytest.approx(w, abs=1e-3)


def test_main_writes_both_figures_and_baseline_learns_fastest(corridor):
    curves = corridor.main(n_runs=3, n_episodes=120)
    final_returns = {
        label: np.mean([history.returns[-40:] for history in histories]) for label, histories in curves.items()
    }
    assert final_returns["With a baseline, step sizes 2^-9 and 2^-6"] > -15
    assert final_returns["Step size 2^-14"] < final_returns["Step size 2^-12"] < -15
    assert Path("figure_13_1.png").exists()
    assert Path("figure_13_2.png").exists()
