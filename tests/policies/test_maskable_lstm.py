import copy
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.masked_memory import MaskedRecallEnv
from sb3_pg import A2C, REINFORCE, MaskableMlpLstmPolicy, REINFORCEBaseline
from tests.envs import ACTION_SPACES, IMAGE_SPACE, MaskedEnv, ScriptedEnv
from tests.helpers import ADAM_KWARGS, get_weights
from tests.policy_cases import CNN_KWARGS, DICT_SPACE, EPISODES, LSTM_KWARGS

POLICY = "MaskableMlpLstmPolicy"


class FixedMaskWrapper(gym.Wrapper):
    def __init__(self, env, mask):
        super().__init__(env)
        self.mask = np.array(mask, bool)

    def action_masks(self):
        return self.mask


class CustomPolicy(MaskableMlpLstmPolicy):
    """The override makes training call ``forward`` and ``evaluate_actions`` instead of the layers."""

    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


@pytest.mark.parametrize(
    ("policy", "observation_space", "action_name", "mask", "expected_action", "policy_kwargs"),
    [
        (POLICY, spaces.MultiDiscrete([2, 3]), "MultiBinary", [0, 1, 1, 0, 0, 1], [1, 0, 1], {}),
        ("MaskableCnnLstmPolicy", IMAGE_SPACE, "Discrete", [0, 0, 1], 2, CNN_KWARGS),
        ("MaskableMultiInputLstmPolicy", DICT_SPACE, "MultiDiscrete", [0, 1, 0, 0, 1], [1, 2], {}),
        (CustomPolicy, None, "MultiDiscrete", [0, 1, 0, 0, 1], [1, 2], {}),
    ],
)
def test_training_and_loaded_model_apply_masks(
    algorithm, policy, observation_space, action_name, mask, expected_action, policy_kwargs
):
    env = ScriptedEnv(EPISODES, ACTION_SPACES[action_name], observation_space)
    policy_kwargs = policy_kwargs | LSTM_KWARGS | ADAM_KWARGS | {"ortho_init": False}
    model = algorithm(policy, FixedMaskWrapper(env, mask), policy_kwargs=policy_kwargs, seed=0).learn(4)
    actions = [action.tolist() for episode in env.recorded_episodes for action in episode["actions"]]
    assert actions == [expected_action] * model.num_timesteps

    model.save("model")
    obs, _ = env.reset()
    action, state = algorithm.load("model").predict(obs, action_masks=mask)
    assert action.tolist() == expected_action
    assert_array_equal(state, model.predict(obs, action_masks=mask)[1])


@pytest.mark.parametrize("policy", [POLICY, CustomPolicy])
def test_update_follows_masked_gradient_through_time(policy):
    model = REINFORCE.textbook(
        policy, MaskedEnv(), learning_rate=0.1, gamma=1, n_episodes=2, policy_kwargs=LSTM_KWARGS, seed=0
    )
    reference = copy.deepcopy(model.policy)
    batch = model.learn(1).rollout_buffer.batch
    objective = 0
    for obs, actions, masks, rewards in zip(
        *map(batch.split, (batch.observations, batch.actions, batch.masks, batch.rewards)), strict=True
    ):
        latent, _ = reference.lstm_actor(torch.as_tensor(obs))
        logits = reference.action_net(reference.mlp_extractor.forward_actor(latent))
        log_probs = logits.masked_fill(~torch.as_tensor(masks), -torch.inf).log_softmax(1)
        returns = torch.as_tensor(rewards[::-1].cumsum()[::-1].copy())
        objective += (returns * log_probs[range(len(obs)), actions.ravel()]).sum() / 2
    objective.backward()
    for before, after in zip(reference.parameters(), model.policy.parameters(), strict=True):
        expected_step = torch.zeros_like(before) if before.grad is None else 0.1 * before.grad
        assert_allclose((after - before).detach(), expected_step, atol=1e-6)
    assert reference.lstm_actor.weight_hh_l0.grad.abs().max() > 1e-4


def test_policy_methods_agree_on_masked_distribution():
    policy = A2C(POLICY, MaskedEnv(), policy_kwargs=LSTM_KWARGS | {"n_lstm_layers": 2}, seed=0).policy
    policy.save("policy")
    policy = MaskableMlpLstmPolicy.load("policy")
    obs = torch.rand(50, 3)
    state = torch.rand(2, 50, 8), torch.rand(2, 50, 8)
    states = RNNStates(state, state)
    starts = torch.arange(50.0) % 2
    masks = np.tile([True, False, True, False], (50, 1))
    actions, values, log_probs, _ = policy(obs, states, starts, action_masks=masks)
    assert set(actions.tolist()) == {0, 2}
    assert_allclose(log_probs.exp().detach(), 0.5, atol=0.02)
    distribution, _ = policy.get_distribution(obs, state, starts, masks)
    expected = values, distribution.log_prob(actions), distribution.entropy()
    torch.testing.assert_close(policy.evaluate_actions(obs, actions, states, starts, masks), expected)
    torch.testing.assert_close(log_probs, expected[1])


def test_learns_task_that_needs_masks_and_memory():
    """Without memory the best mean return is 1/2, and without masks it is 1/64."""
    env = make_vec_env(MaskedRecallEnv, 16)
    model = REINFORCEBaseline(POLICY, env, 0.01, n_episodes=32, policy_kwargs={"lstm_hidden_size": 32}, seed=0)
    model.learn(4_500)
    assert np.mean(model.history.returns[-100:]) > 0.8

    # sb3-contrib's evaluation discards the LSTM state.
    evaluation_env = make_vec_env(MaskedRecallEnv, 4, seed=0)
    assert evaluate_policy(model, evaluation_env, 20)[0] == 1
    callbacks = [cls(evaluation_env, n_eval_episodes=20, verbose=0) for cls in (EvalCallback, MaskableEvalCallback)]
    for callback in callbacks:
        callback.eval_freq = 3
    model.learn(1, callbacks)
    assert [callback.last_mean_reward for callback in callbacks] == [1, 1]


def test_predict_keeps_no_state_between_independent_calls():
    model = A2C(POLICY, MaskedEnv(), policy_kwargs=LSTM_KWARGS, seed=0)
    obs = np.ones((2, 3), np.float32)
    masks = np.ones((2, 4), bool)
    starts = np.ones(2, bool)
    continuations = np.zeros(2, bool)
    _, first_state = model.predict(obs, action_masks=masks)
    for episode_start in (starts, starts, continuations, continuations, None):
        assert_allclose(model.predict(obs, None, episode_start, action_masks=masks)[1], first_state, atol=1e-7)
    _, (hidden, _) = model.predict(obs, first_state, np.array([True, False]), action_masks=masks)
    assert np.isclose(hidden, first_state[0], atol=1e-7).all(axis=(0, 2)).tolist() == [True, False]


def test_workers_apply_masks():
    model = REINFORCEBaseline(POLICY, "Masked-v0", n_workers=0, policy_kwargs=LSTM_KWARGS, seed=0)
    initial_weights = get_weights(model)
    batch = model.learn(40).rollout_buffer.batch
    assert not batch.masks.all()
    assert batch.masks[range(len(batch)), batch.actions.ravel().astype(int)].all()
    assert (get_weights(model) != initial_weights).any()


def test_unsupported_env_is_rejected():
    with pytest.raises(ValueError, match="Action masks need discrete actions"):
        A2C(POLICY, "Pendulum-v1")
    with pytest.raises(ValueError, match=r"action_masks\(\) method"):
        A2C(POLICY, "CartPole-v1", policy_kwargs=LSTM_KWARGS).learn(1)


@pytest.mark.parametrize(
    ("policy", "has_masks", "message"),
    [
        ("MlpPolicy", True, 'ignores them, so it may take invalid actions. Use a maskable policy, such as "Maskable'),
        ("MlpLstmPolicy", True, '"MaskableMlpLstmPolicy"'),
        ("MaskableMlpPolicy", True, "predict got no action_masks"),
        (POLICY, True, "predict got no action_masks"),
        ("MlpPolicy", False, None),
    ],
)
def test_unused_masks_cause_one_warning(policy, has_masks, message):
    env = FixedMaskWrapper(ScriptedEnv(), [1, 0]) if has_masks else ScriptedEnv()
    model = A2C(policy, env, policy_kwargs=LSTM_KWARGS if "Lstm" in policy else {}, backend="torch")
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        for _ in range(2):
            model.learn(1).predict(np.zeros(3, np.float32))
    assert [(message in str(each.message), each.filename) for each in records] == [(True, __file__)] * has_masks
