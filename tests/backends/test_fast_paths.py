"""The fast paths for one-hot inputs, action masks, Dict observations and callbacks, against the plain computation."""

import gc
import logging

import numba
import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor
from torch import nn

from sb3_pg import jit
from sb3_pg.backends import BackendCache, LossInputs
from sb3_pg.backends.cache import create_backend
from sb3_pg.backends.numba import passes
from sb3_pg.data import observations
from sb3_pg.data.batch import Samples
from sb3_pg.policies.output_scaling import ActionScaler
from tests.helpers import sample_observations


def create_policy(observation_space, policy_class=ActorCriticPolicy):
    torch.manual_seed(0)
    return policy_class(observation_space, spaces.Discrete(3), lambda _: 0.1, ortho_init=False)


@pytest.mark.parametrize("space", [spaces.Discrete(70), spaces.MultiDiscrete([50, 41])])
def test_one_hot_lookup_matches_torch(space):
    policy = create_policy(space)
    row_count = 300  # More than one block of rows, so gradients accumulate.
    rng = np.random.default_rng(0)
    actions = rng.integers(3, size=(row_count, 1)).astype(np.float32)
    samples = Samples(sample_observations(space, row_count), actions, None, np.array([row_count]))
    weights, targets = rng.normal(size=(2, row_count)).astype(np.float32)
    compiled = create_backend(policy)
    reference = create_backend(policy, "torch")
    assert compiled._actor.layers[0, passes.SPARSE_FORWARD]
    assert_allclose(compiled.predict_values(samples), reference.predict_values(samples), atol=1e-6)
    expected = reference.compute_gradients(samples, LossInputs(weights=weights, targets=targets))
    for _ in range(2):  # The second call must overwrite the first one's gradients.
        actual = compiled.compute_gradients(samples, LossInputs(weights=weights, targets=targets))
        for parameter, gradient in (expected.actor | expected.critic).items():
            assert_allclose((actual.actor | actual.critic)[parameter], gradient, atol=1e-4)


def test_masked_sampling_matches_torch():
    space = spaces.Box(-1, 1, (4,))
    policy = create_policy(space, MaskableActorCriticPolicy)
    obs = sample_observations(space, 60)
    masks = np.arange(3) != np.arange(60)[:, None] % 3
    actions, _ = create_backend(policy).sample_actions(obs, masks, None, np.random.default_rng(0))
    expected, _ = create_backend(policy, "torch").sample_actions(obs, masks, None, np.random.default_rng(0))
    assert_array_equal(actions, expected)
    assert masks[np.arange(60), actions].all()


@pytest.mark.parametrize("net_arch", [[], [8, 8]])
def test_output_gradients_match_torch_and_leave_later_gradients_whole(net_arch):
    space = spaces.Box(-1, 1, (4,))
    policy = MaskableActorCriticPolicy(space, spaces.Discrete(3), lambda _: 0.1, net_arch)
    row_count = 300  # More than one block of rows, so each array is read at an offset.
    actions = np.arange(row_count, dtype=np.float32)[:, None] % 3
    masks = np.arange(3) != (actions + 1) % 3
    samples = Samples(sample_observations(space, row_count), actions, masks, np.array([row_count]))
    weights = np.random.default_rng(0).normal(size=row_count).astype(np.float32)
    expected = create_backend(policy, "torch").compute_output_gradients(samples, weights)
    compiled = create_backend(policy)

    output_gradients = compiled.compute_output_gradients(samples, weights)
    assert set(output_gradients) == set(policy.action_net.parameters())
    for parameter, gradient in output_gradients.items():
        assert_allclose(gradient, expected[parameter], atol=1e-4)
    all_gradients = compiled.compute_gradients(samples, LossInputs(weights)).actor
    for parameter, gradient in expected.items():
        assert_allclose(all_gradients[parameter], gradient, atol=1e-4)


@pytest.mark.parametrize(
    ("observation_shape", "action_shape", "message"),
    [((5, 3), (5, 1), "takes 4 inputs"), ((4, 4), (5, 1), "4 observations for 5"), ((5, 4), (5, 2), "have 1 entries")],
)
def test_kernels_reject_arrays_of_the_wrong_shape(observation_shape, action_shape, message):
    backend = create_backend(create_policy(spaces.Box(-1, 1, (4,))))
    samples = Samples(np.zeros(observation_shape, np.float32), np.zeros(action_shape, np.float32), None, np.array([5]))
    inputs = LossInputs(np.ones(5, np.float32))
    with pytest.raises(ValueError, match=message):
        backend.compute_gradients(samples, inputs)
    with pytest.raises(ValueError, match=message):
        backend.create_fused_update(ActionScaler(backend.policy, False)).run(samples, inputs, 5, (0.1, 0.1), 1.0)


def test_dict_flattener_matches_sb3():
    space = spaces.Dict(
        grid=spaces.Box(0, 1, (2, 3), np.float64),
        flags=spaces.MultiBinary(2),
        mode=spaces.Discrete(4),
        pair=spaces.MultiDiscrete([2, 3]),
    )
    obs = sample_observations(space, 5)
    expected = CombinedExtractor(space)(preprocess_obs(observations.apply(torch.from_numpy, obs), space))
    flatten = observations.create_flattener(space)
    assert_array_equal(flatten(obs), expected)
    with pytest.raises(ValueError, match="'grid' has shape"):
        flatten(obs | {"grid": np.zeros((5, 1))})


def test_sampling_backend_is_rebuilt_only_for_actor_mutations():
    policy = create_policy(spaces.Box(-1, 1, (4,)))
    cache = BackendCache()
    first_backend = cache.get_backend(policy, "auto")
    policy.mlp_extractor.value_net[1] = nn.ReLU()
    cache.mark_dirty()
    assert cache.get_sampling_backend(policy, "auto") is first_backend
    second_backend = cache.get_backend(policy, "auto")
    assert second_backend is not first_backend
    policy.action_net.weight.data = policy.action_net.weight.data.clone()
    cache.mark_dirty()
    assert cache.get_sampling_backend(policy, "auto") is not second_backend


def test_compilation_is_reported_once(monkeypatch):
    messages = []
    monkeypatch.setattr(logging.getLogger("sb3_pg"), "warning", messages.append)
    monkeypatch.setattr(jit._compilation_listener, "_has_reported", False)
    namespace = {"__name__": "sb3_pg.example"}
    exec("def increment(x): return x + 1", namespace)
    kernel = numba.njit(namespace["increment"])
    assert (kernel(1), kernel(1.5)) == (2, 2.5)
    assert messages == [jit.COMPILING_MESSAGE]
    assert gc.isenabled()
