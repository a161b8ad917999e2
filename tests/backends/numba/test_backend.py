"""The compiled backend matches the torch backend and autograd."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn, optim

from sb3_pg.backends import LossInputs, create_backend
from sb3_pg.backends.numba.layer_stack import LayerStack
from sb3_pg.data.batch import Batch
from sb3_pg.optimization.updater import PolicyUpdater, UpdateConfig
from tests.envs import ACTION_SPACES, OBSERVATION_SPACES, sample_space
from tests.helpers import ADAM_KWARGS, HookCallback, fill_layer, get_weights

ACTIVATIONS = [
    nn.Tanh,
    nn.ReLU,
    partial(nn.LeakyReLU, 0.2),
    partial(nn.ELU, 0.7),
    nn.Sigmoid,
    nn.SiLU,
    nn.GELU,
    nn.Identity,
]
OPTIMIZERS = [
    (optim.SGD, {}),
    (optim.SGD, {"weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.Adam, {"eps": 1e-3}),
    (optim.Adam, {"eps": 1e-3, "betas": (0.5, 0.9), "weight_decay": 0.1}),
    (optim.Adam, {"eps": 1e-3, "amsgrad": True}),
    (optim.AdamW, {"eps": 1e-3, "weight_decay": 0.3}),
    (optim.RMSprop, {"eps": 1e-2, "alpha": 0.8}),
    (RMSpropTFLike, {}),
]
LAYER_SIZES = st.lists(st.integers(1, 20), max_size=3)


def create_batch(obs, actions):
    """One terminated episode with zero rewards."""
    return Batch(
        obs,
        actions,
        None,
        np.array([len(obs)]),
        rewards=np.zeros(len(obs), np.float32),
        first_steps=np.array([0]),
        terminated=np.array([True]),
        truncated=np.array([False]),
        last_observations=obs[:1],
    )


@settings(max_examples=150)
@given(
    observation_space=st.sampled_from(list(OBSERVATION_SPACES.values())),
    action_space=st.sampled_from(list(ACTION_SPACES.values())),
    net_arch=st.fixed_dictionaries({"pi": LAYER_SIZES, "vf": LAYER_SIZES}),
    activation=st.sampled_from(ACTIVATIONS),
    optimizer=st.sampled_from(OPTIMIZERS),
    row_count=st.sampled_from([1, 2, 3, 4, 40, 300]),
    max_grad_norm=st.sampled_from([0.1, np.inf]),
    seed=st.integers(0, 1000),
)
def test_outputs_gradients_and_steps_match_autograd(
    observation_space, action_space, net_arch, activation, optimizer, row_count, max_grad_norm, seed
):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    optimizer_class, optimizer_kwargs = optimizer
    policy = ActorCriticPolicy(
        observation_space,
        action_space,
        lambda _: 0,
        net_arch,
        activation,
        ortho_init=False,
        log_std_init=3.0,
        optimizer_class=optimizer_class,
        optimizer_kwargs=optimizer_kwargs,
    )
    reference = copy.deepcopy(policy)
    backend = create_backend(policy)
    assert backend.name == "compiled"
    updater = PolicyUpdater(backend, scale_actions=False)

    obs = np.array([sample_space(observation_space, rng) for _ in range(row_count)])
    actions = np.array([sample_space(action_space, rng) for _ in range(row_count)])
    batch = create_batch(obs, actions.reshape(row_count, -1).astype(np.float32))
    action_tensor = torch.tensor(actions if actions.ndim == 1 else batch.actions)
    for _ in range(3):
        values, log_probs, entropy = reference.evaluate_actions(torch.tensor(obs), action_tensor)
        assert_allclose(backend.predict_values(batch), values.detach()[:, 0], atol=1e-4)
        assert_allclose(backend.compute_log_probs(batch), log_probs.detach(), atol=1e-4, rtol=1e-4)

        advantages, targets = rng.normal(size=(2, row_count)).astype(np.float32)
        loss_inputs = LossInputs(weights=advantages / row_count, entropy_weight=0.1 / row_count, targets=targets)
        config = UpdateConfig(0.01, max_grad_norm=max_grad_norm, vf_learning_rate=0.02)
        losses = updater.update_policy(batch, loss_inputs, config, rng).loss_values
        policy_loss = -(torch.tensor(advantages) * log_probs).mean()
        assert losses.policy_loss == pytest.approx(policy_loss.item(), abs=1e-4)
        assert losses.mean_entropy == pytest.approx(entropy.mean().item(), abs=1e-4)

        actor_loss = policy_loss - 0.1 * entropy.mean()
        critic_loss = (values[:, 0] - torch.tensor(targets)).square().mean() / 2
        for loss, learning_rate in ((actor_loss, 0.01), (critic_loss, 0.02)):
            reference.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(reference.parameters(), max_grad_norm)
            reference.optimizer.param_groups[0]["lr"] = learning_rate
            reference.optimizer.step()
        assert_allclose(policy.parameters_to_vector(), reference.parameters_to_vector(), atol=2e-5)
    expected_state = reference.optimizer.state_dict()["state"]
    torch.testing.assert_close(policy.optimizer.state_dict()["state"], expected_state, atol=1e-4, rtol=1e-3)


def test_tanh_has_float32_precision():
    x = np.concatenate([np.linspace(-12, 12, 20_001), [1e-20, 1e30, -np.inf, np.nan]]).astype(np.float32)
    layers = [nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, 1)]
    fill_layer(layers[0], 1)
    fill_layer(layers[2], 1)
    y = LayerStack(layers, [], None, 256).forward(x[:, None])[:, 0]
    assert_allclose(y, np.tanh(x.astype(np.float64)), rtol=5e-7)


@pytest.mark.parametrize("space", ACTION_SPACES.values(), ids=ACTION_SPACES)
def test_sampled_actions_follow_policy_distribution(space):
    torch.manual_seed(0)
    policy = ActorCriticPolicy(OBSERVATION_SPACES["Box"], space, lambda _: 0, log_std_init=-0.7)
    nn.init.normal_(policy.action_net.bias)
    obs = np.ones((5000, 3), np.float32)
    actions = create_backend(policy).sample_actions(obs, None, None, np.random.default_rng(0))[0]
    reference_actions = policy(torch.tensor(obs))[0].detach().numpy()
    assert actions.shape == reference_actions.shape
    assert actions.dtype == reference_actions.dtype
    projection = np.array([1, 3.1, 9.7])[: actions[0].size]
    result = stats.ks_2samp(actions.reshape(5000, -1) @ projection, reference_actions.reshape(5000, -1) @ projection)
    assert result.pvalue > 0.001


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
@pytest.mark.parametrize("width", [16, 256])
def test_training_matches_torch_and_predict_matches_policy(algorithm, env, width):
    def compare_predictions(callback):
        if callback.n_calls % 20 == 0:
            obs = callback.locals["new_obs"]
            expected_actions, _ = callback.model.policy.predict(obs, deterministic=True)
            assert_allclose(callback.model.predict(obs, deterministic=True)[0], expected_actions, atol=1e-6)

    kwargs = {"policy_kwargs": ADAM_KWARGS | {"net_arch": [width, width]}, "seed": 0}
    create_env = partial(gym.make, env, max_episode_steps=15)
    model = algorithm("MlpPolicy", create_env(), **kwargs).learn(40, HookCallback(compare_predictions))
    reference = algorithm("MlpPolicy", create_env(), backend="torch", **kwargs).learn(40)
    assert_allclose(get_weights(model), get_weights(reference), atol=2e-4)


@pytest.mark.parametrize("batch_size", [1, 7, 3000])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_sequential_minibatch_updates_match_torch(episodic_algorithm, env, batch_size):
    def compute_update_and_losses(backend):
        model = episodic_algorithm(
            "MlpPolicy",
            gym.make(env, max_episode_steps=20),
            0.02,
            n_episodes=1,
            batch_size=batch_size,
            discount_gradient=True,
            target_kl=None,
            policy_kwargs={"net_arch": [5], "activation_fn": nn.Tanh, "optimizer_class": optim.SGD},
            seed=0,
            backend=backend,
        )
        before = get_weights(model)
        logs = model.learn(total_episodes=2).logger.name_to_value
        return np.append(get_weights(model) - before, [logs["train/policy_loss"], logs["train/entropy_loss"]])

    assert_allclose(compute_update_and_losses("auto"), compute_update_and_losses("torch"), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("optimizer_class", [optim.SGD, optim.Adam, optim.RMSprop])
@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("action_space", [spaces.Discrete(2), spaces.Box(-3, 7, (1,))], ids=str)
def test_fused_kernel_matches_unfused_update(optimizer_class, batch_size, action_space):
    def run_updates(backend_name, is_fused):
        torch.manual_seed(0)
        policy = ActorCriticPolicy(
            spaces.Box(-1, 1, (2,)),
            action_space,
            lambda _: 0,
            [5],
            optimizer_class=optimizer_class,
            optimizer_kwargs={} if optimizer_class is optim.SGD else {"eps": 0.01},
        )
        backend = create_backend(policy, backend_name)
        backend.chunker.chunk_size = 10 if batch_size else 100  # The minibatches span three chunks.
        updater = PolicyUpdater(backend, scale_actions=True)
        fused_calls = []
        if is_fused:
            run = updater._fused_update.run
            updater._fused_update.run = lambda *args: fused_calls.append(1) or run(*args)
        else:
            updater._fused_update = None
        obs, numbers = np.random.default_rng(0).random((2, 23, 2), np.float32)
        inputs = LossInputs(numbers[:, 0].copy(), 0.1, targets=numbers[:, 1].copy(), value_scale=4.0)
        inputs.value_weights = obs[:, 0] if batch_size else None
        config = UpdateConfig(0.01, max_grad_norm=1, batch_size=batch_size, vf_learning_rate=0.02)
        for _ in range(3):
            metrics = updater.update_policy(create_batch(obs, numbers[:, :1].round()), inputs, config, None)
        assert bool(fused_calls) == is_fused
        return [*policy.parameters_to_vector(), *metrics.loss_values]

    fused = run_updates("auto", is_fused=True)
    assert_allclose(fused, run_updates("auto", is_fused=False), atol=1e-5, rtol=1e-5)
    assert_allclose(fused, run_updates("torch", is_fused=False), atol=1e-5, rtol=1e-4)
