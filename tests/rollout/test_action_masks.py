"""Training and evaluation with ``action_masks()``."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from tests.envs import ACTION_SPACES, MaskedEnv, ScriptedEnv
from tests.helpers import get_weights
from tests.policy_cases import EPISODES

MASKS = {"Discrete": [1, 0, 1], "MultiDiscrete": [0, 1, 1, 1, 0], "MultiBinary": [1, 0, 1, 1, 0, 1]}


@pytest.mark.parametrize(("algorithm", "backend"), [(REINFORCE, "auto"), (REINFORCEBaseline, "torch"), (A2C, "auto")])
def test_masked_actions_are_never_taken(algorithm, backend):
    env = make_vec_env(MaskedEnv, 2)  # It raises on a masked action.
    model = algorithm(MaskableActorCriticPolicy, env, 0.01, ent_coef=0.01, backend=backend, seed=0)
    callbacks = [
        cls(make_vec_env(MaskedEnv), eval_freq=50, n_eval_episodes=2) for cls in (MaskableEvalCallback, EvalCallback)
    ]
    model.learn(400, callbacks)
    if algorithm is not A2C:  # 400 steps are only two batches.
        model.learn(3000)
    model.save("model")
    mean_return, _ = evaluate_policy(algorithm.load("model"), make_vec_env(MaskedEnv, seed=0), 20)
    assert mean_return > 7  # The optimum is 25 / 3, and a uniform policy gets 5.


@pytest.mark.parametrize("space_name", MASKS)
def test_masked_gradients_match_between_backends(algorithm, space_name):
    def train_weights(backend):
        env = ActionMasker(ScriptedEnv(EPISODES, ACTION_SPACES[space_name]), lambda _: MASKS[space_name])
        model = algorithm.textbook("MaskableMlpPolicy", env, ent_coef=0.5, seed=0, backend=backend)
        return get_weights(model.learn(20))

    assert_allclose(train_weights("auto"), train_weights("torch"), atol=1e-6)


def test_env_without_action_masks_raises():
    with pytest.raises(ValueError, match="ActionMasker"):
        A2C("MaskableMlpPolicy", "CartPole-v1").learn(1)


@pytest.mark.parametrize(("mask", "message"), [([0, 0], "allows no action"), ([1, 1, 1], "2 entries")])
def test_invalid_discrete_mask_raises(mask, message):
    with pytest.raises(ValueError, match=message):
        A2C("MaskableMlpPolicy", ActionMasker(ScriptedEnv(), lambda _: mask)).learn(1)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([[1, 1], [1, 1, 1]], r"np\.concatenate"),
        ([1, 1], r"5 entries.*shape \(2,\)"),
        (np.ones((5, 2)), r"5 entries.*shape \(5, 2\)"),
        ([0, 1, 2, 3, 4], "each True or False"),
    ],
)
def test_invalid_multi_discrete_mask_raises(mask, message):
    env = ActionMasker(ScriptedEnv(action_space=ACTION_SPACES["MultiDiscrete"]), lambda _: mask)
    with pytest.raises(ValueError, match=f"action_masks.*{message}"):
        REINFORCE("MaskableMlpPolicy", env).learn(1)
