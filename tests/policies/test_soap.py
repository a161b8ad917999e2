import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize
from torch.testing import assert_close

from sb3_pg import SOAP, LinearDecay, REINFORCEBaseline
from sb3_pg.backends.numba.optimizer_stepper import KernelStepper
from sb3_pg.policies import soap
from tests.envs import ACTION_SPACES, IMAGE_SPACE, ScriptedEnv
from tests.helpers import get_actor_weights, get_named_weights, get_weights
from tests.policy_cases import CNN_KWARGS

OPTIMIZER_KWARGS = {"lr": 0.1, "betas": (0.5, 0.99), "eps": 1e-5, "weight_decay": 0.02}
SOAP_KWARGS = {"optimizer_class": SOAP}


def apply_gradients(optimizer_class, initial_value, gradients, **kwargs):
    """The value of a parameter after one optimizer step for each of ``gradients``."""
    parameter = torch.nn.Parameter(initial_value.clone())
    optimizer = optimizer_class([parameter], **OPTIMIZER_KWARGS | kwargs)
    for gradient in gradients:
        parameter.grad = gradient
        optimizer.step()
    return parameter.detach()


def test_first_step_is_orthogonalized_gradient():
    gradient = torch.tensor([[3.0, -0.4], [4.0, 0.3]])  # A rotation times diag(5, 0.5).
    parameter = apply_gradients(SOAP, torch.zeros(2, 2), [gradient], eps=1e-3)
    assert_allclose(parameter, [[-0.06, 0.08], [-0.08, -0.06]], atol=3e-4)


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (3, 2, 2, 2)])
def test_soap_without_preconditioner_matches_adamw(shape):
    initial_value, *gradients = torch.randn(25, *shape, generator=torch.Generator().manual_seed(0))
    expected = apply_gradients(torch.optim.AdamW, initial_value, gradients)
    assert_close(apply_gradients(SOAP, initial_value, gradients, max_side=2), expected)


@given(row_count=st.integers(1, 6), column_count=st.integers(1, 6), seed=st.integers(0, 99))
def test_steps_are_rotation_equivariant(row_count, column_count, seed):
    torch.manual_seed(seed)
    left = torch.linalg.qr(torch.randn(row_count, row_count, dtype=torch.float64)).Q
    right = torch.linalg.qr(torch.randn(column_count, column_count, dtype=torch.float64)).Q
    matrices = torch.randn(25, row_count, column_count, dtype=torch.float64)
    rotated = left @ matrices @ right
    expected = left @ apply_gradients(SOAP, matrices[0], matrices[1:]) @ right
    assert_close(apply_gradients(SOAP, rotated[0], rotated[1:]), expected, atol=1e-6, rtol=0)


def test_zero_gradient_applies_only_weight_decay():
    assert_allclose(apply_gradients(SOAP, torch.ones(3, 3), [torch.zeros(3, 3)]), 0.998)


def test_compiled_backend_takes_same_steps_as_torch(algorithm):
    """The first step is always torch's, because it creates the state that the kernel needs."""

    def compute_later_steps(backend):
        # A large eps keeps the step smooth where the gradient has no component along an eigenvector.
        policy_kwargs = SOAP_KWARGS | {
            "optimizer_kwargs": {"eps": 0.01},
            "activation_fn": torch.nn.Tanh,
            "net_arch": [4],
        }
        env = ScriptedEnv(action_space=ACTION_SPACES["Box"])
        model = algorithm(
            "MlpPolicy",
            env,
            0.01,
            n_steps=6,
            target_kl=None,
            scale_observations=False,
            policy_kwargs=policy_kwargs,
            backend=backend,
            seed=0,
        )
        before = get_actor_weights(model.learn(6))
        return get_actor_weights(model.learn(18, reset_num_timesteps=False)) - before

    steps = compute_later_steps("auto")
    assert abs(steps).max() > 0.005
    assert_allclose(steps, compute_later_steps("torch"), atol=5e-4, rtol=0.02)


def test_optimizer_state_is_saved(algorithm):
    model = algorithm("MlpPolicy", "CartPole-v1", policy_kwargs=SOAP_KWARGS, seed=0).learn(50)
    model.save("model")
    loaded = algorithm.load("model")
    clone = copy.deepcopy(model)
    for policy in (loaded.policy, clone.policy):
        for parameter in policy.parameters():
            parameter.grad = torch.ones_like(parameter)
        policy.optimizer.step()
    assert_array_equal(get_weights(loaded), get_weights(clone))


def test_convolution_weights_are_updated():
    env = ScriptedEnv(observation_space=IMAGE_SPACE)
    model = REINFORCEBaseline("CnnPolicy", env, policy_kwargs=CNN_KWARGS | SOAP_KWARGS, seed=0)
    before = get_named_weights(model)
    for name, tensor in get_named_weights(model.learn(30)).items():
        assert (tensor != before[name]).any()
        assert tensor.isfinite().all()


def test_documented_hyperparameters_learn_cartpole():
    model = REINFORCEBaseline(
        "MlpPolicy",
        VecNormalize(make_vec_env("CartPole-v1"), norm_reward=False),
        LinearDecay(5e-3),
        n_episodes=2,
        vf_learning_rate=1e-3,
        vf_steps=20,
        vf_batch_size=128,
        vf_memory=15_000,
        policy_kwargs=SOAP_KWARGS,
        seed=0,
    )
    mean_return, _ = evaluate_policy(model.learn(12_000), model.get_env(), 3)
    assert mean_return > 200


@pytest.mark.parametrize(
    ("name", "value"), [("lr", -1), ("betas", (0.9, 1)), ("betas", (0.9,)), ("eps", 0), ("refresh_interval", 0)]
)
def test_invalid_argument_raises_with_its_name(name, value):
    with pytest.raises(ValueError, match=name):
        SOAP([torch.zeros(1)], **{name: value})


@pytest.mark.parametrize("max_side", [0, 4, 9])
@pytest.mark.parametrize("shape", [(), (5,), (3, 3), (4, 6), (3, 2, 2, 2)])
def test_kernel_matches_optimizer_step(shape, max_side):
    initial_value, *gradients = torch.randn(30, *shape, generator=torch.Generator().manual_seed(0))
    kwargs = OPTIMIZER_KWARGS | {"max_side": max_side, "refresh_interval": 12, "eps": 0.1}
    parameter = torch.nn.Parameter(initial_value.clone())
    gradient_buffer = torch.zeros(shape)
    stepper = KernelStepper(SOAP([parameter], **kwargs), {parameter: gradient_buffer})
    for gradient in gradients:
        gradient_buffer.copy_(gradient)
        stepper.step(0.1)
    assert stepper.is_bound
    assert_close(parameter.detach(), apply_gradients(SOAP, initial_value, gradients, **kwargs), atol=2e-3, rtol=0)


def test_eigenbasis_is_refreshed_on_first_steps_and_then_at_interval():
    refresh_steps = [step for step in range(1, 60) if soap.is_refresh_due(step, {"refresh_interval": 25})]
    assert refresh_steps == [*range(1, 10), 25, 50]


@pytest.mark.parametrize("raises", [True, False])
def test_failed_eigendecomposition_keeps_previous_eigenbasis(raises, backend, monkeypatch):
    def fail_eigh(matrix):
        if raises:
            raise torch.linalg.LinAlgError("failed to converge")
        return torch.return_types.linalg_eigh((matrix[0], matrix * torch.nan))

    def get_eigenbasis():
        return model.policy.optimizer.state[model.policy.action_net.weight]["axes"][1].clone()

    model = REINFORCEBaseline("MlpPolicy", "FrozenLake-v1", n_episodes=2, policy_kwargs=SOAP_KWARGS, backend=backend)
    before = get_weights(model.learn(total_episodes=4))
    previous_eigenbasis = get_eigenbasis()
    monkeypatch.setattr(torch.linalg, "eigh", fail_eigh)
    after = get_weights(model.learn(total_episodes=4))
    assert 0 < abs(after - before).max() < 1
    assert_array_equal(get_eigenbasis(), previous_eigenbasis)
