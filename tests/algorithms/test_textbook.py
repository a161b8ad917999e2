"""``textbook`` against a reference that applies the update rule step by step with autograd."""

import copy

import numpy as np
import pytest
import torch
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from tests.envs import ACTION_SPACES, ScriptedEnv
from tests.helpers import HookCallback, get_named_weights
from tests.policy_cases import EPISODES, LinearExtractor

GAMMA = 0.5
BETA = 0.02
ALPHA = 0.007
LSTM_VARIANTS = [
    {},
    {"shared_lstm": True, "enable_critic_lstm": False},
    {"enable_critic_lstm": False},
    {"n_lstm_layers": 2},
]
parametrize_action_space = pytest.mark.parametrize("space", ACTION_SPACES.values(), ids=ACTION_SPACES)
parametrize_discount_gradient = pytest.mark.parametrize("discount_gradient", [False, True])


def evaluate_step(policy, episode, t):
    """v(sₜ), and log π(aₜ|sₜ) unless the episode has ended. LSTMs are run from the episode's start."""
    obs = torch.tensor(np.array(episode["observations"][: t + 1]))
    actions = torch.tensor(np.array([*episode["actions"], episode["actions"][0]][: t + 1]))
    if hasattr(policy, "lstm_actor"):
        zero_state = (torch.zeros(policy.lstm_hidden_state_shape),) * 2
        episode_starts = torch.eye(t + 1)[0]
        values, log_probs, _ = policy.evaluate_actions(obs, actions, RNNStates(zero_state, zero_state), episode_starts)
    else:
        values, log_probs, _ = policy.evaluate_actions(obs, actions)
    return values[-1, 0], log_probs[-1]


def apply_update_rule(policy, steps, sample_count, compute_target, has_critic, discount_gradient):
    """θ ← θ − β·δ·∇log π and w ← w − α·δ·∇v, summed over ``steps`` and divided by ``sample_count``."""
    loss = 0
    for episode, t in steps:
        value, log_prob = evaluate_step(policy, episode, t)
        baseline = value.item() if has_critic else 0
        delta = baseline - compute_target(policy, episode, t)
        discount = GAMMA**t if discount_gradient else 1
        loss = loss + BETA * delta * discount * log_prob
        if has_critic:
            loss = loss + ALPHA * delta * value
    parameters = list(policy.parameters())
    gradients = torch.autograd.grad(loss / sample_count, parameters, materialize_grads=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.data -= gradient


def compute_return_to_go(policy, episode, t):
    return sum(GAMMA**k * reward for k, reward in enumerate(episode["rewards"][t:]))


def compute_total_return(policy, episode, t):
    return compute_return_to_go(policy, episode, 0)


def compute_td_target(policy, episode, t):
    is_terminal = t + 1 == len(episode["rewards"]) and episode["ending"] != "truncated"
    next_value = 0 if is_terminal else evaluate_step(policy, episode, t + 1)[0].item()
    return episode["rewards"][t] + GAMMA * next_value


def create_model_and_reference(algorithm, env, policy="MlpPolicy", **kwargs):
    if algorithm is not REINFORCE:
        kwargs["vf_learning_rate"] = ALPHA
    model = algorithm.textbook(policy, env, learning_rate=BETA, gamma=GAMMA, seed=1, **kwargs)
    nn.init.normal_(model.policy.action_net.weight, std=0.3)
    return model, copy.deepcopy(model.policy)


def get_steps(env):
    return [(episode, t) for episode in env.recorded_episodes for t in range(len(episode["actions"]))]


def assert_weights_match(model, reference):
    torch.testing.assert_close(get_named_weights(model), dict(reference.named_parameters()), atol=2e-5, rtol=1e-4)


def check_reinforce_baseline(env, policy="MlpPolicy", batch_size=None, discount_gradient=False, **kwargs):
    """Train on three episodes, and compare the weights with the reference's."""
    model, reference = create_model_and_reference(
        REINFORCEBaseline,
        env,
        policy,
        n_episodes=3,
        batch_size=batch_size,
        discount_gradient=discount_gradient,
        **kwargs,
    )
    model.learn(1)
    steps = get_steps(env)
    assert len(steps) == 9
    minibatch_size = batch_size or len(steps)
    for start in range(0, len(steps), minibatch_size):
        minibatch = steps[start : start + minibatch_size]
        apply_update_rule(reference, minibatch, 3, compute_return_to_go, True, discount_gradient)
    assert_weights_match(model, reference)


@parametrize_action_space
@parametrize_discount_gradient
@pytest.mark.parametrize(
    ("returns", "compute_target"), [("to_go", compute_return_to_go), ("total", compute_total_return)]
)
def test_reinforce_matches_update_rule(space, discount_gradient, returns, compute_target, backend):
    env = ScriptedEnv(EPISODES, space)
    model, reference = create_model_and_reference(
        REINFORCE, env, returns=returns, n_episodes=3, discount_gradient=discount_gradient, backend=backend
    )
    model.learn(1)
    apply_update_rule(reference, get_steps(env), 3, compute_target, False, discount_gradient and returns == "to_go")
    assert_weights_match(model, reference)
    assert model.get_backend_name() == ("compiled" if backend == "auto" else "torch")


@parametrize_action_space
@parametrize_discount_gradient
@pytest.mark.parametrize("batch_size", [None, 1, 4])
def test_reinforce_baseline_matches_update_rule(space, discount_gradient, batch_size, backend):
    env = ScriptedEnv(EPISODES, space)
    check_reinforce_baseline(env, batch_size=batch_size, discount_gradient=discount_gradient, backend=backend)


@parametrize_action_space
@parametrize_discount_gradient
@pytest.mark.parametrize(("n_envs", "n_steps"), [(1, 1), (2, 1), (2, 3)])
def test_a2c_matches_update_rule(space, discount_gradient, n_envs, n_steps, backend):
    envs = [ScriptedEnv(EPISODES[index:] + EPISODES[:index], space) for index in range(n_envs)]
    vec_env = DummyVecEnv([lambda env=env: env for env in envs])
    model, reference = create_model_and_reference(
        A2C, vec_env, n_steps=n_steps, discount_gradient=discount_gradient, backend=backend
    )
    model.learn(9 * n_envs)
    for start in range(0, 9, n_steps):
        steps = [step for env in envs for step in get_steps(env)[start : start + n_steps]]
        apply_update_rule(reference, steps, len(steps), compute_td_target, True, discount_gradient)
    assert_weights_match(model, reference)


@pytest.mark.parametrize("is_shared", [True, False])
def test_extractor_receives_actor_and_critic_gradients(is_shared):
    policy_kwargs = {"features_extractor_class": LinearExtractor, "share_features_extractor": is_shared}
    check_reinforce_baseline(ScriptedEnv(EPISODES), policy_kwargs=policy_kwargs)


@pytest.mark.parametrize("lstm_kwargs", LSTM_VARIANTS, ids=str)
@pytest.mark.parametrize("batch_size", [None, 2])
def test_lstm_gradients_flow_through_whole_episodes(lstm_kwargs, batch_size):
    policy_kwargs = {"lstm_hidden_size": 4} | lstm_kwargs
    check_reinforce_baseline(ScriptedEnv(EPISODES), "MlpLstmPolicy", batch_size, policy_kwargs=policy_kwargs)


@pytest.mark.parametrize("lstm_kwargs", LSTM_VARIANTS, ids=str)
@pytest.mark.parametrize("n_steps", [1, 4])
def test_lstm_td_targets_use_whole_episode_history(lstm_kwargs, n_steps):
    env = ScriptedEnv(EPISODES)
    model = A2C(
        "MlpLstmPolicy",
        env,
        0.0,
        vf_learning_rate=0.0,
        gamma=GAMMA,
        n_steps=n_steps,
        scale_observations=False,
        policy_kwargs={"lstm_hidden_size": 4} | lstm_kwargs,
    )
    nn.init.normal_(model.policy.value_net.weight)
    targets = []
    model.learn(12, HookCallback(on_rollout_end=lambda _: targets.extend(model.rollout_buffer.returns)))
    expected = [compute_td_target(model.policy, episode, t) for episode, t in get_steps(env)]
    np.testing.assert_allclose(targets, expected, atol=1e-5)
