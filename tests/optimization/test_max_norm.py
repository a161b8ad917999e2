"""Max-norm regularization of the first hidden layers."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose

from sb3_pg import REINFORCEBaseline
from sb3_pg.optimization.max_norm import MaxNorm
from sb3_pg.policies.input_layers import InputLayer


class SpreadingEnv(gym.Env):
    """The second entry's spread grows 8-fold after 300 steps. The reward is 0, so no gradient moves a weight."""

    observation_space = spaces.Box(-8, 8, (2,))
    action_space = spaces.Discrete(2)
    step_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.step_count += 1
        obs = self.np_random.uniform(-1, 1, 2) * [1, 1 if self.step_count < 300 else 8]
        return obs.astype(np.float32), 0.0, self.step_count % 50 == 0, False, {}


def create_model(net_arch=(8,), **kwargs):
    policy_kwargs = {"net_arch": list(net_arch), "optimizer_class": torch.optim.Adam}
    return REINFORCEBaseline("MlpPolicy", SpreadingEnv(), ent_coef=0.0, policy_kwargs=policy_kwargs, seed=0, **kwargs)


def get_column_norms(model):
    """Each is √2 in a new network."""
    return model.policy.mlp_extractor.policy_net[0].weight.detach().norm(dim=0).numpy()


def test_only_columns_above_the_limit_shrink():
    layer = InputLayer(torch.tensor([[3.0, 0.0], [4.0, 5.0]]), torch.tensor([0.0, 11.0]), np.arange(2), True)
    max_norm = MaxNorm()
    max_norm.record_limits([layer])
    layer.weight.mul_(torch.tensor([1.9, 4.0]))
    max_norm.shrink_weights([layer])
    assert max_norm.limits == (10.0,)
    assert_allclose(layer.weight, [[5.7, 0.0], [7.6, 19.0]], rtol=1e-6)
    assert_allclose(layer.bias, [0.0, 10.45], rtol=1e-6)


def test_column_norm_of_growing_entry_is_limited_after_load():
    create_model().learn(200).save("model")
    model = REINFORCEBaseline.load("model", SpreadingEnv()).learn(8000)
    assert_allclose(get_column_norms(model), [2**0.5, 2 * 2**0.5], rtol=0.07)


@pytest.mark.parametrize("kwargs", [{"learning_rate": 0.02}, {"vf_learning_rate": 0.0}])
def test_explicit_learning_rates_disable_max_norm(kwargs):
    assert get_column_norms(create_model(**kwargs).learn(2000))[1] > 9


def test_pretrained_weights_are_not_limited():
    model = create_model()
    model.policy.mlp_extractor.policy_net[0].weight.data += 1e-3
    assert model.learn(600)._components.max_norm.limits == ()


def test_output_layers_are_not_limited():
    assert create_model(net_arch=()).learn(600)._components.max_norm.limits == ()
