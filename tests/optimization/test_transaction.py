"""After any error, the model's state is rolled back to the start of that batch."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pg import A2C, REINFORCE, Baseline, REINFORCEBaseline
from tests.envs import ACTION_SPACES, ScriptedEnv
from tests.helpers import HookCallback, get_training_state, get_weights
from tests.vec_envs import CounterEnv, assert_whole_episodes

MODEL_CASES = {
    "REINFORCE": (REINFORCE, {}),
    "critic": (REINFORCEBaseline, {"vf_memory": 100}),
    "minibatches": (REINFORCEBaseline, {"batch_size": 4}),
    "mean": (REINFORCEBaseline, {"baseline": "mean", "target_kl": None}),
    "linear": (REINFORCEBaseline, {"baseline": "linear", "target_kl": None}),
    "A2C": (A2C, {}),
}


class ScaledRewardEnv(gym.RewardWrapper):
    scale = 1.0

    def __init__(self):
        super().__init__(ScriptedEnv([([3, 3, 3], "truncated"), ([3, 3], "terminated")], ACTION_SPACES["Box"]))

    def reward(self, reward):
        return self.scale * reward


def raise_error(*_):
    raise ValueError("injected fault")


def create_counter_env(n_envs):
    return make_vec_env(CounterEnv, n_envs, env_kwargs={"lengths": (4, 7)})


def inject_callback_error(model):
    return HookCallback(on_rollout_end=raise_error)


def inject_reward_overflow(model):
    """The returns overflow float32. A2C sums no rewards, so there each reward overflows."""
    for monitor in model.get_env().envs:
        monitor.env.scale = 1e39 if isinstance(model, A2C) else 1e38


def inject_optimizer_error(model):
    model.policy.optimizer.register_step_post_hook(raise_error)


def inject_nan_weights(model):
    model.policy.optimizer.register_step_post_hook(lambda *_: model.policy.action_net.bias.data.fill_(np.nan))


def inject_schedule_error(model):
    model.learning_rate = raise_error


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "inject_fault",
    [inject_callback_error, inject_reward_overflow, inject_optimizer_error, inject_nan_weights, inject_schedule_error],
)
@pytest.mark.parametrize("name", MODEL_CASES)
def test_failed_batch_is_rolled_back(name, inject_fault, backend):
    algorithm, kwargs = MODEL_CASES[name]
    env = make_vec_env(ScaledRewardEnv, 2)
    model = algorithm("MlpPolicy", env, n_steps=5, policy_kwargs={"net_arch": [4]}, backend=backend, seed=0, **kwargs)
    before = get_training_state(model.learn(20))
    callback = inject_fault(model)
    with pytest.raises(ValueError):
        model.learn(1, callback, reset_num_timesteps=False)
    assert get_training_state(model) == before


@pytest.mark.parametrize("kwargs", [{}, {"n_workers": 0}], ids=str)
def test_vec_normalize_statistics_are_rolled_back(kwargs):
    env = VecNormalize(make_vec_env("CartPole-v1"))
    model = REINFORCE("MlpPolicy", env, n_episodes=2, **kwargs).learn(1)
    before = copy.deepcopy([vars(env.obs_rms), vars(env.ret_rms)])
    with pytest.raises(ValueError, match="injected fault"):
        model.learn(1, HookCallback(on_rollout_end=raise_error), reset_num_timesteps=False)
    np.testing.assert_equal([vars(env.obs_rms), vars(env.ret_rms)], before)


def test_error_in_baseline_fit_rolls_back_policy_update():
    class FailingBaseline(Baseline):
        fit = raise_error

    model = REINFORCEBaseline("MlpPolicy", ScriptedEnv(), baseline=FailingBaseline)
    before = get_weights(model)
    with pytest.raises(ValueError, match="injected fault"):
        model.learn(1)
    np.testing.assert_array_equal(get_weights(model), before)
    assert len(model.policy.optimizer.state) == 0
    assert len(model.history) == 0
    assert model.num_timesteps == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("learning_rate", [1.0, 1e6])
@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.RMSprop])
def test_a2c_divergence_raises_and_leaves_finite_weights(learning_rate, optimizer_class, backend):
    model = A2C.textbook(
        "MlpPolicy",
        "Pendulum-v1",
        learning_rate,
        vf_learning_rate=learning_rate,
        policy_kwargs={"optimizer_class": optimizer_class, "activation_fn": torch.nn.ReLU},
        backend=backend,
        seed=0,
    )
    with pytest.raises(ValueError, match=r"(?i)lower.*learning.rate"):
        model.learn(2000)
    assert np.isfinite(get_weights(model)).all()


@pytest.mark.parametrize("n_envs", [1, 3])
def test_mid_episode_evaluation_on_training_env_raises_and_separate_env_works(episodic_algorithm, n_envs):
    def create_eval_callback(env):
        return EvalCallback(env, eval_freq=2, n_eval_episodes=1, verbose=0)

    model = episodic_algorithm("MlpPolicy", create_counter_env(n_envs), n_episodes=4)
    with pytest.raises(ValueError, match="an env of its own"):
        model.learn(50, create_eval_callback(model.get_env()))
    assert model.num_timesteps == 0
    check_callback = HookCallback(on_rollout_end=lambda _: assert_whole_episodes(model.rollout_buffer.batch))
    assert model.learn(50, [check_callback, create_eval_callback(create_counter_env(n_envs))])._n_updates > 1


@pytest.mark.parametrize("hook_name", ["on_step", "on_rollout_end"])
def test_evaluation_on_training_env_does_not_merge_episodes(algorithm, hook_name):
    def check_segments(_):
        batch = model.rollout_buffer.batch
        for segment, last_observation in zip(batch.split(batch.observations), batch.last_observations, strict=True):
            assert set(segment[:, 1]) == {last_observation[1]}  # Feature 1 is the episode's index.
        np.testing.assert_array_equal(batch.time_steps, batch.observations[:, 2])

    def evaluate_model(callback):
        if hook_name == "on_rollout_end" or (algorithm is A2C and callback.n_calls % 5 == 2):
            evaluate_policy(model, model.get_env(), 1)

    model = algorithm("MlpPolicy", create_counter_env(2), n_steps=3)
    model.learn(60, [HookCallback(on_rollout_end=check_segments), HookCallback(**{hook_name: evaluate_model})])
    assert set(model.history.lengths) <= {4, 7}
