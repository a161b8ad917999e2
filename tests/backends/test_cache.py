"""The backend is rebuilt, or replaced by torch's, when user code mutates the policy or its optimizer."""

import copy

import gymnasium as gym
import pytest
import torch
from numpy.testing import assert_allclose
from stable_baselines3.common.callbacks import BaseCallback
from torch import nn, optim
from torch.nn.utils import parametrizations, prune

from sb3_pg import A2C, REINFORCEBaseline
from tests.envs import FaultInjectionWrapper
from tests.helpers import ADAM_KWARGS, HookCallback, get_weights


def get_actor_layers(model):
    return model.policy.mlp_extractor.policy_net


def replace_optimizer(model, optimizer_class, parameters=None, **kwargs):
    model.policy.optimizer = optimizer_class(parameters or model.policy.parameters(), lr=1, **kwargs)


def replace_policy(model):
    model.policy = type(model.policy)(model.observation_space, model.action_space, model.lr_schedule)


def replace_parameter(model):
    model.policy.value_net.bias = nn.Parameter(model.policy.value_net.bias.data)


def replace_activation(model):
    get_actor_layers(model)[1] = nn.ReLU()


def replace_activation_class(model):
    class DoubledTanh(nn.Tanh):
        def forward(self, x):
            return 2 * x.tanh()

    get_actor_layers(model)[1].__class__ = DoubledTanh


def replace_state_tensors(model):
    for state in model.policy.optimizer.state.values():
        state["exp_avg"] = state["exp_avg"] * -3


def replace_state_data(model):
    for state in model.policy.optimizer.state.values():
        state["exp_avg"].data = state["exp_avg"] * -3


def freeze_critic(model):
    for name, parameter in model.policy.named_parameters():
        if "value" in name:
            parameter.requires_grad_(False)


def register_step_hook(model):
    model.policy.optimizer.register_step_post_hook(lambda *_: get_actor_layers(model)[0].bias.data.zero_())


def transpose_weight(model):
    weight = get_actor_layers(model)[2].weight
    weight.data = weight.data.T


def tie_weights(model):
    model.policy.mlp_extractor.value_net[2].weight = get_actor_layers(model)[2].weight


#: Mutations after which the compiled backend still runs.
SUPPORTED_MUTATIONS = {
    "in place": lambda model: get_actor_layers(model)[0].weight.data.mul_(0.5),
    "new data": lambda model: model.policy.load_from_vector(get_weights(model) * 0.5),
    "new parameter": replace_parameter,
    "frozen layer": lambda model: get_actor_layers(model)[0].requires_grad_(False),
    "frozen critic": freeze_critic,
    "new activation": replace_activation,
    "new policy": replace_policy,
    "new optimizer": lambda model: replace_optimizer(model, optim.SGD, momentum=0.5),
    "parameter subset": lambda model: replace_optimizer(
        model, optim.Adam, model.policy.action_net.parameters(), eps=1e-5
    ),
    "betas": lambda model: model.policy.optimizer.param_groups[0].update(betas=(0.1, 0.5)),
    "maximize": lambda model: model.policy.optimizer.param_groups[0].update(maximize=True),
    "cleared state": lambda model: model.policy.optimizer.state.clear(),
    "new state": replace_state_tensors,
    "new state data": replace_state_data,
    "reloaded state": lambda model: model.set_parameters(copy.deepcopy(model.get_parameters())),
    "zero_grad": lambda model: model.policy.optimizer.zero_grad(),
    "step hook": register_step_hook,
    "patched step": lambda model: setattr(model.policy.optimizer, "step", lambda: None),
}
#: Mutations that require the torch backend.
UNSUPPORTED_MUTATIONS = {
    "forward hook": lambda model: model.policy.action_net.register_forward_hook(lambda _, x, y: 3 * y),
    "gradient hook": lambda model: get_actor_layers(model)[0].weight.register_hook(lambda gradient: -gradient),
    "patched forward": lambda model: setattr(get_actor_layers(model)[1], "forward", torch.sin),
    "patched method": lambda model: setattr(model.policy.mlp_extractor, "forward_actor", lambda x: x.repeat(1, 16)),
    "new class": replace_activation_class,
    "unknown layer": lambda model: get_actor_layers(model).append(nn.LayerNorm(64)),
    "pruning": lambda model: prune.l1_unstructured(get_actor_layers(model)[0], "weight", 0.5),
    "parametrization": lambda model: parametrizations.weight_norm(get_actor_layers(model)[0]),
    "transposed weight": transpose_weight,
    "tied weights": tie_weights,
}
MUTATIONS = SUPPORTED_MUTATIONS | UNSUPPORTED_MUTATIONS


@pytest.mark.parametrize("name", MUTATIONS)
@pytest.mark.parametrize("algorithm", [A2C, REINFORCEBaseline])
def test_mutation_between_steps_matches_torch(algorithm, name):
    def mutate_on_third_step(callback):
        if callback.n_calls == 3:
            MUTATIONS[name](callback.model)

    def train_model(backend):
        kwargs = {"n_episodes": 1, "vf_steps": 2} if algorithm is REINFORCEBaseline else {}
        model = algorithm(
            "MlpPolicy",
            gym.make("CartPole-v1", max_episode_steps=5),
            1e-3,
            seed=0,
            backend=backend,
            policy_kwargs=ADAM_KWARGS,
            **kwargs,
        )
        model.learn(5)
        callback = HookCallback(mutate_on_third_step)
        return model.learn(6 if algorithm is A2C else 10, callback, reset_num_timesteps=False)

    model = train_model("auto")
    assert model.get_backend_name() == ("compiled" if name in SUPPORTED_MUTATIONS else "torch")
    assert_allclose(get_weights(model), get_weights(train_model("torch")), atol=3e-5)


def test_patched_class_and_removed_hook_switch_backend(monkeypatch, capsys):
    def patch_tanh(_):
        monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.sin())

    model = A2C("MlpPolicy", "CartPole-v1", policy_kwargs=ADAM_KWARGS, verbose=1)
    handle = model.policy.action_net.register_forward_hook(lambda *_: None)
    model.learn(2, log_interval=None)
    handle.remove()
    model.learn(2, HookCallback(patch_tanh), log_interval=None)
    assert [line for line in capsys.readouterr().out.splitlines() if "backend" in line] == [
        "Using the compiled backend: the policy is a built-in MLP",
        "Using the torch backend: a Linear layer has hooks or custom code",
        "Using the compiled backend: the policy is a built-in MLP",
        "Using the torch backend: a Tanh layer has hooks or custom code",
    ]


@pytest.mark.parametrize("mutation_source", ["env", "schedule", "_on_rollout_start", "_on_rollout_end"])
def test_mutation_is_detected_after_each_type_of_user_code(mutation_source):
    model = None

    def register_hook(*args):
        if model is not None:  # The constructor calls the schedule too.
            model.policy.action_net.register_forward_hook(lambda *_: None)
        return args

    env = gym.make("CartPole-v1")
    learning_rate = 1e-3
    callback = None
    if mutation_source == "env":
        env = FaultInjectionWrapper(env, 2, register_hook)
    elif mutation_source == "schedule":
        learning_rate = lambda _: register_hook() or 1e-3  # noqa: E731
    else:
        methods = {"_on_step": lambda _: True, mutation_source: register_hook}
        callback = type("MutatingCallback", (BaseCallback,), methods)()
    model = A2C("MlpPolicy", env, learning_rate)
    assert model.get_backend_name() == "compiled"
    model.learn(3, callback)
    assert model._backend_cache._backend.name == "torch"  # get_backend_name would validate it again.
