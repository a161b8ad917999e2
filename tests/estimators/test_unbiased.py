"""Mean updates, through the real sampler with several envs, against exact gradients of a tabular MDP."""

import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from sb3_pg.estimators import baselines, formulas
from sb3_pg.rollout.stop_conditions import EpisodeLimit
from tests.envs import TabularEnv
from tests.helpers import TABULAR_KWARGS, fill_layer

LOGITS = np.array([[-0.3, 0.3], [0.0, 0.5], [0.4, -0.4]])
POLICY = torch.tensor(LOGITS).softmax(1).numpy()
BATCH_COUNT = 500
#: An unbiased mean is within this many standard errors of the gradient, and an injected bias exceeds it.
MAX_Z_SCORE = 4
ESTIMATORS = {
    "total": (REINFORCE, {"returns": "total"}),
    "to_go": (REINFORCE, {}),
    **{name: (REINFORCEBaseline, {"baseline": name}) for name in baselines.NAMES},
    "custom": (REINFORCEBaseline, {"baseline": lambda states: 2.0 * states - 1}),
}


def compute_exact_values(logits, gamma):
    """v = (I − γP)⁻¹ r, differentiably."""
    policy = logits.softmax(1)
    transitions = torch.einsum("sa,sat->st", policy, torch.tensor(TabularEnv.TRANSITIONS))
    mean_rewards = (policy * torch.tensor(TabularEnv.REWARDS)).sum(1)
    return torch.linalg.solve(torch.eye(3) - gamma * transitions, mean_rewards)


def compute_exact_gradient(gamma):
    """∇v(s₀) on each state's second logit; the first logit's is its negative."""
    logits = torch.tensor(LOGITS, requires_grad=True)
    return torch.autograd.grad(compute_exact_values(logits, gamma)[0], logits)[0][:, 1].numpy()


def compute_z_score(expected, algorithm, critic_values=(3.0, -2.0, 1.0), **kwargs):
    """The largest distance of a component of the mean update from ``expected``, in standard errors."""
    env = make_vec_env(TabularEnv, 4)
    model = algorithm.textbook("MlpPolicy", env, learning_rate=1, policy_kwargs=TABULAR_KWARGS, seed=0, **kwargs)
    original_train = model.train
    updates = []

    def reset_weights():
        fill_layer(model.policy.action_net, LOGITS.T)
        fill_layer(model.policy.value_net, critic_values)

    def record_update_and_reset_weights():
        original_train()
        updates.append(model.policy.action_net.weight[1].detach().numpy() - LOGITS[:, 1])
        reset_weights()

    model.train = record_update_and_reset_weights
    reset_weights()
    if algorithm is A2C:
        model.learn(BATCH_COUNT * kwargs["n_steps"] * env.num_envs, log_interval=None)
    else:
        model.learn(total_episodes=BATCH_COUNT * kwargs["n_episodes"], log_interval=None)
    assert len(updates) == BATCH_COUNT
    standard_error = np.std(updates, 0, ddof=1) / BATCH_COUNT**0.5
    return np.abs((np.mean(updates, 0) - expected) / standard_error).max()


def compute_td_z_score(critic_values, gamma=0.6):
    # A2C averages over steps, so its mean is the gradient per step of an episode.
    transitions = np.einsum("sa,sat->st", POLICY, TabularEnv.TRANSITIONS)
    mean_length = np.linalg.solve(np.eye(3) - transitions, np.ones(3))[0]
    expected = compute_exact_gradient(gamma) / mean_length
    return compute_z_score(expected, A2C, critic_values, gamma=gamma, discount_gradient=True, n_steps=10)


# A biased baseline shows most at gamma = 1, and the discount is applied in the same way after any baseline.
@pytest.mark.parametrize(
    ("name", "gamma"), [*((name, 1.0) for name in ESTIMATORS), ("total", 0.6), ("to_go", 0.6), ("value", 0.6)]
)
def test_monte_carlo_estimator_is_unbiased(name, gamma):
    algorithm, kwargs = ESTIMATORS[name]
    kwargs = kwargs | {"gamma": gamma, "discount_gradient": True, "n_episodes": 6}
    assert compute_z_score(compute_exact_gradient(gamma), algorithm, **kwargs) < MAX_Z_SCORE


def test_update_without_discount_gradient_is_biased():
    assert compute_z_score(compute_exact_gradient(0.6), REINFORCE, gamma=0.6, n_episodes=6) > MAX_Z_SCORE


def test_score_function_has_zero_mean(monkeypatch):
    monkeypatch.setattr(formulas, "returns_to_go", lambda rewards, *_: np.ones_like(rewards))
    assert compute_z_score(0, REINFORCE, n_episodes=6) < MAX_Z_SCORE


def test_td_is_unbiased_only_with_exact_critic():
    exact_values = compute_exact_values(torch.tensor(LOGITS), 0.6)
    assert compute_td_z_score(exact_values) < MAX_Z_SCORE
    assert compute_td_z_score(exact_values + torch.tensor([0, 1, 0])) > MAX_Z_SCORE


def test_bias_from_keeping_first_finished_episodes_is_detected(monkeypatch):
    def end_episode(self, *_):
        self.finished_count = getattr(self, "finished_count", 0) + 1
        return self.finished_count <= self.n_episodes

    def is_running(self, *_):
        return getattr(self, "finished_count", 0) < self.n_episodes

    monkeypatch.setattr(EpisodeLimit, "end_episode", end_episode)
    monkeypatch.setattr(EpisodeLimit, "is_running", is_running)
    assert compute_z_score(compute_exact_gradient(1), REINFORCE, gamma=1, n_episodes=6) > MAX_Z_SCORE


def test_bias_from_fitting_baseline_before_predict_is_detected(monkeypatch):
    original_predict = baselines.Linear.predict

    def fit_and_predict(self, batch, returns):
        self.fit(batch, returns)
        return original_predict(self, batch, returns)

    monkeypatch.setattr(baselines.Linear, "predict", fit_and_predict)
    z_score = compute_z_score(compute_exact_gradient(1), REINFORCEBaseline, gamma=1, baseline="linear", n_episodes=2)
    assert z_score > MAX_Z_SCORE


def test_bias_from_leaving_out_steps_instead_of_episodes_is_detected(monkeypatch):
    monkeypatch.setattr(formulas, "leave_one_out", lambda returns, _: (returns.sum() - returns) / (len(returns) - 1))
    kwargs = {"gamma": 1, "baseline": "leave_one_out", "n_episodes": 2}
    assert compute_z_score(compute_exact_gradient(1), REINFORCEBaseline, **kwargs) > MAX_Z_SCORE
