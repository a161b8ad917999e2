"""``learn``: learning rates, non-finite input, and stopping and resuming."""

import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_pg import A2C, REINFORCE, LinearDecay, REINFORCEBaseline
from tests.envs import ACTION_SPACES, OBSERVATION_SPACES, FaultInjectionWrapper, ScriptedEnv
from tests.helpers import (
    ADAM_KWARGS,
    SMALL_NETWORK_KWARGS,
    HookCallback,
    fill_layer,
    get_actor_weights,
    get_critic_weights,
    get_named_weights,
    get_weights,
)
from tests.policy_cases import LinearExtractor, parametrize_algorithm_and_backend
from tests.vec_envs import CounterEnv, assert_whole_episodes


def test_exceeding_total_timesteps_keeps_progress_non_negative():
    progress_values = []

    def compute_learning_rate(progress):
        progress_values.append(progress)
        return 1e-3 * progress

    model = REINFORCEBaseline(
        "MlpPolicy", "Pendulum-v1", compute_learning_rate, vf_learning_rate=compute_learning_rate, n_episodes=1
    )
    assert model.learn(300).num_timesteps == 400
    assert min(progress_values) == pytest.approx(1 / 3)
    assert model._current_progress_remaining == 0


@pytest.mark.parametrize("algorithm", [REINFORCEBaseline, A2C])
def test_actor_and_critic_learning_rates_persist_through_updates_and_load(algorithm, backend):
    def measure_learning_rates(model):
        """On Adam's first step, the largest change of any weight equals the learning rate."""
        model.policy.optimizer.state.clear()
        actor_before = get_actor_weights(model)
        critic_before = get_critic_weights(model)
        model.learn(1)
        return abs(get_actor_weights(model) - actor_before).max(), abs(get_critic_weights(model) - critic_before).max()

    kwargs = {"vf_steps": 0, "target_kl": None} if algorithm is REINFORCEBaseline else {}
    model = algorithm(
        "MlpPolicy",
        "CartPole-v1",
        1e-4,
        vf_learning_rate=1e-2,
        normalize_value=False,
        scale_observations=False,  # New statistics would rescale the first layers' weights.
        policy_kwargs=ADAM_KWARGS,
        backend=backend,
        seed=0,
        **kwargs,
    )
    model.learn(20).save("model")
    assert measure_learning_rates(model) == pytest.approx((1e-4, 1e-2), rel=0.02)
    assert measure_learning_rates(algorithm.load("model", "CartPole-v1")) == pytest.approx((1e-4, 1e-2), rel=0.02)
    overridden = algorithm.load("model", "CartPole-v1", learning_rate=5e-4)
    assert measure_learning_rates(overridden) == pytest.approx((5e-4, 1e-2), rel=0.02)


@pytest.mark.parametrize("policy_kwargs", [{}, {"features_extractor_class": LinearExtractor}])
def test_actor_and_critic_gradients_are_clipped_separately(policy_kwargs, backend):
    def compute_actor_step(critic_error):
        def shift_returns(_):
            model.rollout_buffer.returns = model.rollout_buffer.returns + np.float32(critic_error)

        model = A2C.textbook(
            "MlpPolicy", "CartPole-v1", max_grad_norm=0.5, policy_kwargs=policy_kwargs, seed=0, backend=backend
        )
        before = get_named_weights(model)["action_net.weight"]
        model.learn(1, HookCallback(on_rollout_end=shift_returns))
        return get_named_weights(model)["action_net.weight"] - before

    expected_step = compute_actor_step(0)
    assert expected_step.abs().max() > 0
    assert_array_equal(compute_actor_step(1e6), expected_step)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_target_kl_scales_step_and_preserves_direction(algorithm, env, backend):
    def compute_step_and_kl(target_kl):
        kwargs = {"n_steps": 50, "scale_observations": False, "policy_kwargs": ADAM_KWARGS}
        model = algorithm("MlpPolicy", env, 0.03, target_kl=target_kl, seed=0, backend=backend, **kwargs)
        before = get_actor_weights(model)
        old_policy = copy.deepcopy(model.policy)
        obs = torch.tensor(model.learn(1).rollout_buffer.observations)
        old_distribution = old_policy.get_distribution(obs).distribution
        kl = torch.distributions.kl_divergence(old_distribution, model.policy.get_distribution(obs).distribution)
        return get_actor_weights(model) - before, kl.mean().item()

    full_step, full_kl = compute_step_and_kl(None)
    constrained_step, constrained_kl = compute_step_and_kl(1e-3)
    assert full_kl > 0.01
    assert 3e-4 < constrained_kl < 1.5e-3
    direction = full_step / np.linalg.norm(full_step)
    assert_allclose(constrained_step / np.linalg.norm(constrained_step), direction, atol=1e-5)
    assert_array_equal(compute_step_and_kl(1e9)[0], full_step)


def test_predicted_values_are_in_reward_units():
    model = REINFORCEBaseline(
        "MlpPolicy",
        ScriptedEnv([([1000.0], "terminated")]),
        vf_learning_rate=LinearDecay(3e-3),
        n_episodes=4,
        vf_steps=4,
        scale_observations=False,
        policy_kwargs=ADAM_KWARGS,
        seed=0,
    )
    assert model.learn(300).policy.predict_values(torch.zeros(1, 3)).item() == pytest.approx(1000, rel=0.02)


#: Each key is the expected text of the error.
NON_FINITE_FAULTS = {
    "reward of nan": lambda obs, reward, *rest: (obs, np.nan, *rest),
    "reward of -inf": lambda obs, reward, *rest: (obs, -np.inf, *rest),
    "observation that holds inf": lambda obs, *rest: (obs + np.inf, *rest),
    "observation that holds nan": lambda obs, reward, *_: (obs * np.nan, reward, False, True, {}),
}


@parametrize_algorithm_and_backend
@pytest.mark.parametrize("fault", NON_FINITE_FAULTS)
@pytest.mark.parametrize("wrap_env", [lambda env: env, VecNormalize, lambda env: VecFrameStack(VecNormalize(env), 2)])
def test_non_finite_step_raises_with_env_index_and_preserves_weights(algorithm, fault, wrap_env, backend):
    env_factories = [
        lambda: gym.make("CartPole-v1"),
        lambda: FaultInjectionWrapper(gym.make("CartPole-v1"), 3, NON_FINITE_FAULTS[fault]),
    ]
    model = algorithm(
        "MlpPolicy",
        wrap_env(DummyVecEnv(env_factories)),
        n_steps=5,
        backend=backend,
        policy_kwargs=SMALL_NETWORK_KWARGS,
    )
    before = get_weights(model)
    with pytest.raises(ValueError, match=f"Env 1 returned an? {fault} at step 3 "):
        model.learn(100)
    assert_array_equal(get_weights(model), before)
    assert np.isfinite(get_weights(model.learn(10, reset_num_timesteps=False))).all()


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_nan_policy_output_raises_divergence_error(env, backend):
    model = A2C("MlpPolicy", env, backend=backend)
    fill_layer(model.policy.action_net, bias=np.nan)
    with pytest.raises(ValueError, match="diverged"):
        model.learn(1)


def test_interrupted_update_restores_weights(backend):
    step_count = 0

    def interrupt_fourth_step(*_):
        nonlocal step_count
        step_count += 1
        if step_count == 4:
            raise KeyboardInterrupt

    model = REINFORCEBaseline("MlpPolicy", "CartPole-v1", backend=backend)
    model.policy.optimizer.register_step_post_hook(interrupt_fourth_step)
    before = get_weights(model)
    with pytest.raises(KeyboardInterrupt):
        model.learn(1)
    assert_array_equal(get_weights(model), before)


@given(
    algorithm=st.sampled_from([REINFORCE, REINFORCEBaseline, A2C]),
    backend=st.sampled_from(["auto", "torch"]),
    n_envs=st.integers(1, 3),
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    stop_step=st.integers(1, 20),
    error_class=st.sampled_from([None, KeyboardInterrupt, RuntimeError]),
    reload=st.booleans(),
)
def test_training_resumes_after_stop_at_any_step(algorithm, backend, n_envs, lengths, stop_step, error_class, reload):
    def raise_error(*_):
        raise error_class

    def create_env(index):
        fault_step = stop_step if error_class and index == 0 else None
        return FaultInjectionWrapper(CounterEnv(index, lengths), fault_step, raise_error)

    def check_batch(callback):
        batch = callback.model.rollout_buffer.batch
        assert_array_equal(batch.rewards, batch.observations[:, 2] + 1)
        assert_array_equal(batch.last_observations[:, 2], batch.first_steps + batch.lengths)
        if algorithm is not A2C:
            assert_whole_episodes(batch)

    env = DummyVecEnv([partial(create_env, index) for index in range(n_envs)])
    model = algorithm("MlpPolicy", env, n_steps=2, backend=backend, policy_kwargs={"net_arch": [4]})
    if error_class:
        with pytest.raises(error_class):
            model.learn(10**6)
    else:
        model.learn(10**6, HookCallback(lambda callback: callback.n_calls < stop_step))
        assert model.num_timesteps == sum(single_env.unwrapped.steps for single_env in env.envs)
        assert stop_step <= model.num_timesteps <= stop_step * n_envs
    if reload:
        model.save("model")
        model = algorithm.load("model", env, force_reset=False)
    before = model.num_timesteps
    model.learn(20, HookCallback(on_rollout_end=check_batch), reset_num_timesteps=False)
    assert model.num_timesteps >= before + 20


@given(
    algorithm=st.sampled_from([REINFORCE, REINFORCEBaseline, A2C]),
    policy=st.sampled_from(["MlpPolicy", "MlpPolicy", "MlpLstmPolicy"]),
    observation_space=st.sampled_from(list(OBSERVATION_SPACES.values())),
    action_space=st.sampled_from(list(ACTION_SPACES.values())),
    n_envs=st.integers(1, 3),
    save_step=st.integers(1, 25),
)
@example(REINFORCE, "MlpLstmPolicy", OBSERVATION_SPACES["MultiDiscrete"], ACTION_SPACES["Discrete"], 1, 1)
def test_save_and_resume_matches_uninterrupted_run(
    algorithm, policy, observation_space, action_space, n_envs, save_step
):
    def create_model():
        episodes = [([1, 2, 3], "truncated"), ([4], "terminated"), ([0, 1], "both")]
        env = make_vec_env(lambda: ScriptedEnv(episodes, action_space, observation_space), n_envs)
        lstm_kwargs = {"lstm_hidden_size": 4} if "Lstm" in policy else {}
        kwargs = {} if algorithm is A2C else {"n_episodes": 2}
        return algorithm(policy, env, policy_kwargs={"net_arch": [4]} | lstm_kwargs, seed=0, **kwargs)

    model = create_model().learn(save_step)
    model.save("model")
    resumed = algorithm.load("model", model.get_env(), force_reset=False)
    resumed.get_env()._reset_seeds()  # SB3's load queues the seed for the env's next reset.
    resumed.learn(15, reset_num_timesteps=False)
    assert_array_equal(get_weights(resumed), get_weights(create_model().learn(resumed.num_timesteps)))


def test_seed_determines_weights(algorithm, backend):
    def train_weights(seed):
        model = algorithm(
            "MlpPolicy", "CartPole-v1", n_steps=10, seed=seed, backend=backend, policy_kwargs={"net_arch": [8]}
        )
        return get_weights(model.learn(40))

    weights = train_weights(0)
    assert_array_equal(train_weights(0), weights)
    assert (train_weights(1) != weights).any()


@pytest.mark.parametrize("clone_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_clone_trains_independently(algorithm, clone_model):
    model = algorithm("MlpPolicy", ScriptedEnv(), seed=0).learn(20)
    before = get_weights(model)
    clone = clone_model(model).learn(20, reset_num_timesteps=False)
    assert_array_equal(get_weights(model), before)
    assert_array_equal(get_weights(clone), get_weights(model.learn(20, reset_num_timesteps=False)))


@pytest.mark.parametrize("create_model", [REINFORCE, partial(REINFORCEBaseline, baseline="mean")])
@pytest.mark.parametrize(
    ("policy", "kwargs"), [("MlpPolicy", {}), ("MlpPolicy", {"use_sde": True}), ("MlpLstmPolicy", {})]
)
def test_unused_critic_is_never_evaluated(create_model, policy, kwargs):
    model = create_model(policy, ScriptedEnv(action_space=ACTION_SPACES["Box"]), n_steps=6, **kwargs)
    forward_calls = []
    model.policy.value_net.register_forward_hook(lambda *_: forward_calls.append(1))
    assert model.learn(20)._n_updates > 0
    assert not forward_calls
