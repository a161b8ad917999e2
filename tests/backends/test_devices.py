"""The choice of a device, and CUDA against the CPU."""

import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import A2C, REINFORCEBaseline
from sb3_pg.policies import building
from tests.envs import ACTION_SPACES, IMAGE_SPACE, MaskedEnv, ScriptedEnv
from tests.helpers import get_weights
from tests.policy_cases import CNN_KWARGS, EPISODES, POLICY_CASES

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")


@pytest.fixture(autouse=True)
def _use_reproducible_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def create_env(observation_space=None, action_space=None, n_envs=2):
    return make_vec_env(lambda: ScriptedEnv(EPISODES, action_space, observation_space), n_envs)


# Tests that need no GPU


def test_auto_keeps_a_small_mlp_on_the_cpu_even_with_a_gpu(monkeypatch):
    monkeypatch.setattr("stable_baselines3.common.base_class.get_device", lambda _: torch.device("cuda"))
    model = A2C("MlpPolicy", "CartPole-v1")
    assert (model.device.type, model.get_backend_name()) == ("cpu", "compiled")


def test_auto_prefers_a_gpu_for_convolutions_and_large_networks():
    cnn = A2C("CnnPolicy", ScriptedEnv(observation_space=IMAGE_SPACE), policy_kwargs=CNN_KWARGS)
    wide = A2C("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [1024, 1024], "ortho_init": False})
    assert not building.is_faster_on_cpu(cnn.policy)
    assert not building.is_faster_on_cpu(wide.policy)


def test_load_moves_optimizer_step_counts_to_the_cpu(monkeypatch):
    """SB3 reads a file onto the GPU if there is one. A tensor subclass that reports another device mocks that."""

    class MockDeviceTensor(torch.Tensor):
        is_cpu = False

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    def load_state_dict(optimizer, saved):
        original_load_state_dict(optimizer, saved)
        for state in optimizer.state.values():
            state["step"] = state["step"].as_subclass(MockDeviceTensor)

    A2C("MlpPolicy", "CartPole-v1", policy_kwargs={"optimizer_class": torch.optim.Adam}).learn(3).save("model")
    original_load_state_dict = torch.optim.Adam.load_state_dict
    monkeypatch.setattr(torch.optim.Adam, "load_state_dict", load_state_dict)
    assert {state["step"].is_cpu for state in A2C.load("model").policy.optimizer.state.values()} == {True}


def test_gsde_samples_its_first_noise_on_the_policy_device(monkeypatch):
    """Torch's "meta" device has shapes and no data, so every machine has it."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
    model = A2C("MlpPolicy", "Pendulum-v1", use_sde=True, scale_observations=False, device="meta")
    assert model.policy.action_dist.exploration_mat.is_meta


def test_optimizer_state_moves_to_the_policy_device(monkeypatch):
    """Adagrad creates its state in its constructor, while the policy is on the CPU."""
    # A move to "meta" then keeps each Parameter object, as a move to "cuda" does.
    monkeypatch.setattr(torch.__future__, "get_swap_module_params_on_conversion", lambda: True)
    policy_kwargs = {"optimizer_class": torch.optim.Adagrad}
    model = A2C("MlpPolicy", "CartPole-v1", policy_kwargs=policy_kwargs, scale_observations=False, device="meta")
    assert {state["sum"].device.type for state in model.policy.optimizer.state.values()} == {"meta"}


# CUDA against the CPU


@requires_cuda
@pytest.mark.parametrize("case_name", ["cnn", "dict", "lstm", "cnn lstm", "dict lstm"])
def test_cuda_trains_like_the_cpu(algorithm, case_name):
    def train(device):
        return algorithm.textbook(policy, create_env(space), policy_kwargs=kwargs, seed=0, device=device).learn(20)

    policy, space, kwargs = POLICY_CASES[case_name]
    assert_allclose(get_weights(train("cuda")), get_weights(train("cpu")), atol=1e-4)


@requires_cuda
@pytest.mark.parametrize("case_name", POLICY_CASES)
def test_saved_model_continues_training_on_the_other_device(algorithm, case_name):
    policy, space, policy_kwargs = POLICY_CASES[case_name]
    model = algorithm(policy, create_env(space), policy_kwargs=policy_kwargs, device="cuda").learn(20)
    for device in ("cpu", "cuda"):
        model.save("model")
        saved_weights = get_weights(model)
        model = algorithm.load("model", model.get_env(), device=device)
        assert_array_equal(get_weights(model), saved_weights)
        assert model.learn(5).policy.device.type == device
        assert (get_weights(model) != saved_weights).any()


@requires_cuda
@pytest.mark.parametrize(("first_device", "second_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_trained_policy_object_continues_training_on_the_other_device(first_device, second_device):
    env = create_env(None, ACTION_SPACES["Box"])
    policy = A2C("MlpPolicy", env, use_sde=True, device=first_device).learn(4).policy
    model = A2C(policy, env, device=second_device)
    model.predict(env.reset())
    assert model.learn(4).policy.device.type == second_device


@requires_cuda
def test_observation_scaling_on_cuda_matches_the_cpu(algorithm):
    def train(device):
        env = create_env(spaces.Box(100, 300, (3,)))
        policy_kwargs = {"optimizer_class": torch.optim.SGD}
        return algorithm("MlpPolicy", env, 1e-4, policy_kwargs=policy_kwargs, seed=0, device=device).learn(300)

    model = train("cuda")
    expected = train("cpu")
    assert_allclose(model.policy.features_extractor.obs_affine[0].cpu(), 200, atol=20)
    assert_allclose(get_weights(model), get_weights(expected), atol=1e-3)


@requires_cuda
def test_gsde_on_cuda_follows_the_seed_alone(algorithm):
    def train(cuda_seed):
        model = algorithm("MlpPolicy", create_env(None, ACTION_SPACES["Box"]), use_sde=True, seed=0, device="cuda")
        torch.cuda.manual_seed(cuda_seed)
        return get_weights(model.learn(20))

    assert_array_equal(train(1), train(2))


@requires_cuda
def test_masked_actions_are_never_taken_on_cuda(algorithm):
    """The env raises an error for a masked action."""
    model = algorithm("MaskableMlpPolicy", make_vec_env(MaskedEnv, 2), device="cuda").learn(60)
    assert model.num_timesteps >= 60


@requires_cuda
def test_workers_collect_for_a_model_on_cuda():
    def train(device):
        model = REINFORCEBaseline.textbook("MlpPolicy", "CartPole-v1", n_workers=2, n_episodes=4, seed=0, device=device)
        return get_weights(model.learn(total_episodes=8))

    assert_allclose(train("cuda"), train("cpu"), atol=1e-4)


class CudaTensorWrapper(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        obs, info = self.env.reset(seed=seed, options=options)
        return torch.tensor(obs, device="cuda"), info

    def step(self, actions):
        assert actions.is_cuda
        *arrays, info = self.env.step(actions.cpu().numpy())
        return *(torch.tensor(array, device="cuda") for array in arrays), info


@requires_cuda
def test_cuda_tensor_env_trains_like_an_array_env(algorithm):
    def train(wrapper_class):
        env = wrapper_class(SyncVectorEnv([lambda: ScriptedEnv(EPISODES)] * 3))
        return get_weights(algorithm("MlpPolicy", env, seed=0, device="cuda").learn(60))

    assert_array_equal(train(CudaTensorWrapper), train(VectorWrapper))
