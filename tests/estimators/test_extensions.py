"""A custom ``estimator``, ``baseline`` or ``extra_loss``, and ``gae_lambda``."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from sb3_pg.diagnostics import gradient_variance
from tests.envs import BanditEnv, MaskedEnv, ScriptedEnv
from tests.extensions import (
    BatchCountEstimator,
    TimeStepBaseline,
    compute_entropy_loss,
    estimate_returns_to_go,
    estimate_td_targets,
)
from tests.helpers import (
    SMALL_NETWORK_KWARGS,
    TABULAR_KWARGS,
    HookCallback,
    fill_layer,
    get_weights,
    set_uniform_policy,
)
from tests.policy_cases import EPISODES

EXTENSIONS = {"estimator": BatchCountEstimator, "baseline": TimeStepBaseline, "extra_loss": compute_entropy_loss}


@pytest.mark.parametrize("discount_gradient", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "estimator", "builtin_kwargs"),
    [
        (REINFORCE, estimate_returns_to_go, {}),
        (A2C, estimate_td_targets, {}),
        (REINFORCEBaseline, estimate_td_targets, {"gae_lambda": 0}),
    ],
)
def test_custom_estimator_matches_equivalent_builtin(algorithm, estimator, builtin_kwargs, discount_gradient, backend):
    def train_weights(**kwargs):
        kwargs |= {"gamma": 0.5, "discount_gradient": discount_gradient, "backend": backend, "seed": 0}
        return get_weights(algorithm.textbook("MlpPolicy", ScriptedEnv(EPISODES), 0.05, **kwargs).learn(30))

    assert_allclose(train_weights(estimator=estimator), train_weights(**builtin_kwargs), atol=1e-5)


@pytest.mark.parametrize("normalize_advantage", [False, "scale"])
def test_negative_entropy_extra_loss_matches_ent_coef(algorithm, backend, normalize_advantage):
    def train_weights(**kwargs):
        kwargs |= {"normalize_advantage": normalize_advantage, "backend": backend, "seed": 0}
        model = algorithm.textbook("MlpPolicy", ScriptedEnv(EPISODES), 0.1, **kwargs)
        fill_layer(model.policy.action_net, bias=[0, 1])
        return get_weights(model.learn(18))

    weights = train_weights(extra_loss=compute_entropy_loss)
    assert_allclose(weights, train_weights(ent_coef=0.5), atol=1e-5)
    assert abs(weights - train_weights()).max() > 1e-3


def test_extra_loss_receives_masks_and_actions():
    are_actions_allowed = []

    def compute_checked_loss(policy, steps):
        are_actions_allowed.append(steps.action_masks.gather(1, steps.actions[:, None]).all())
        expected = policy.get_distribution(steps.observations, steps.action_masks).log_prob(steps.actions)
        torch.testing.assert_close(steps.log_probs, expected)
        return steps.entropy.mean()

    REINFORCE("MaskableMlpPolicy", MaskedEnv(), n_episodes=2, extra_loss=compute_checked_loss).learn(1)
    assert are_actions_allowed == [True]


def test_baseline_receives_batch_and_predicts_before_fit(backend):
    baseline = TimeStepBaseline()
    model = REINFORCEBaseline("MlpPolicy", ScriptedEnv(), baseline=baseline, gamma=0.5, n_episodes=1, backend=backend)
    advantages = []
    model.learn(6, HookCallback(on_rollout_end=lambda _: advantages.append(model.rollout_buffer.advantages.tolist())))
    assert advantages == [[2.75, 3.5, 3], [0, 0, 0]]


@pytest.mark.parametrize("argument_name", EXTENSIONS)
def test_extension_runs_on_workers_and_resumes_from_file(argument_name):
    def create_model(**kwargs):
        return REINFORCEBaseline(
            "MlpPolicy", "CartPole-v1", n_episodes=2, seed=0, policy_kwargs=SMALL_NETWORK_KWARGS, **kwargs
        )

    extension = EXTENSIONS[argument_name]

    def create_object():
        return extension() if isinstance(extension, type) else extension

    with ThreadPoolExecutor(2) as executor:
        uninterrupted = create_model(executor=executor, **{argument_name: create_object()}).learn(total_episodes=8)
    for value in (create_object(), f"{extension.__module__}.{extension.__name__}"):
        create_model(n_workers=0, **{argument_name: value}).learn(total_episodes=4).save("model")
        resumed = REINFORCEBaseline.load("model", "CartPole-v1", n_workers=0)
        resumed.learn(total_episodes=4, reset_num_timesteps=False)
        assert_array_equal(get_weights(resumed), get_weights(uninterrupted))
    without_extension = create_model(n_workers=0).learn(total_episodes=8)
    assert (get_weights(without_extension) != get_weights(uninterrupted)).any()


def test_gradient_variance_measures_custom_estimators_without_fitting_them():
    estimator = BatchCountEstimator()
    baseline = TimeStepBaseline()
    model = set_uniform_policy(REINFORCE("MlpPolicy", BanditEnv(), estimator=estimator, policy_kwargs=TABULAR_KWARGS))
    estimators = {
        "equivalent": "tests.extensions.estimate_returns_to_go",
        "optimal": lambda batch: (batch.rewards, np.full(len(batch), 10.5)),
        "time": baseline,
    }
    report = gradient_variance(model, 64, estimators=estimators)
    assert report["equivalent"].variance == report["to_go"].variance
    assert report["to_go"].variance > report["own"].variance > report["time"].variance
    assert report["optimal"].variance == 0
    assert estimator.batch_count == 0
    assert not baseline.table.any()


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"estimator": lambda batch: batch.rewards}, r"\(targets, baselines\)"),
        ({"estimator": lambda batch: (batch.rewards, 0)}, r"estimator returned shape \(\)"),
        ({"estimator": lambda batch: (batch.rewards * np.nan, batch.rewards)}, "estimator returned NaN"),
        ({"estimator": 3}, "estimator must be a function"),
        ({"estimator": estimate_returns_to_go, "baseline": "mean"}, "leave baseline and gae_lambda out"),
        ({"extra_loss": "no_such.module"}, "extra_loss.*cannot be imported"),
        ({"extra_loss": lambda policy, steps: 1.0}, "extra_loss must return a tensor"),
        ({"gae_lambda": 1.5}, "gae_lambda"),
        ({"gae_lambda": 0.9, "baseline": "mean"}, "gae_lambda.*needs the critic"),
    ],
)
def test_invalid_extension_raises_with_argument_name(kwargs, message):
    with pytest.raises(ValueError, match=message):
        REINFORCEBaseline("MlpPolicy", ScriptedEnv(), n_episodes=1, **kwargs).learn(1)


@pytest.mark.parametrize(
    ("gae_lambda", "expected"), [(0, [-0.5, 3, -1]), (0.5, [0.1875, 2.75, -1]), (1, [0.75, 2.5, -1])]
)
def test_gae_advantages_match_known_values(gae_lambda, expected):
    values = [2, 1, 4]

    def set_values(_):
        model.rollout_buffer.values[:] = values
        model.rollout_buffer.compute_returns_and_advantage(None, None)

    model = REINFORCEBaseline("MlpPolicy", ScriptedEnv(), gamma=0.5, gae_lambda=gae_lambda, n_episodes=1)
    buffer = model.learn(1, HookCallback(on_rollout_end=set_values)).rollout_buffer
    assert_array_equal(buffer.advantages, expected)
    assert_array_equal(buffer.returns, np.add(expected, values))


def test_gae_lambda_is_saved_and_used_by_gradient_variance():
    REINFORCEBaseline("MlpPolicy", make_vec_env("CartPole-v1"), gae_lambda=0).learn(1).save("model")
    report = gradient_variance(REINFORCEBaseline.load("model", "CartPole-v1"), 4)
    assert report["own"].variance == pytest.approx(report["td"].variance, rel=1e-3)
