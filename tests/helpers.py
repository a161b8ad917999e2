"""Accessors for a model's weights and state, a callback built from functions, and a subprocess runner."""

import copy
import subprocess
import sys

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

#: ``policy_kwargs`` for one linear layer: on a Discrete observation, a table of logits and of values.
TABULAR_KWARGS = {"net_arch": []}
#: ``policy_kwargs`` for a test in which the network's size is irrelevant. SOAP's time is cubic in a layer's width.
SMALL_NETWORK_KWARGS = {"net_arch": [8], "ortho_init": False}
#: ``policy_kwargs`` for SB3's default activation and optimizer, whose steps are smooth in the gradient.
ADAM_KWARGS = {"optimizer_class": torch.optim.Adam, "activation_fn": torch.nn.Tanh}


def get_named_weights(model):
    return {name: parameter.detach().cpu().clone() for name, parameter in model.policy.named_parameters()}


def get_weights(model):
    return _flatten_tensors(get_named_weights(model).values())


def get_actor_weights(model):
    return _flatten_tensors(tensor for name, tensor in get_named_weights(model).items() if "value" not in name)


def get_critic_weights(model):
    return _flatten_tensors(tensor for name, tensor in get_named_weights(model).items() if "value" in name)


def _flatten_tensors(tensors):
    return np.concatenate([tensor.numpy().ravel() for tensor in tensors])


def fill_layer(layer, weight=0.0, bias=0.0):
    with torch.no_grad():
        layer.weight[:] = torch.as_tensor(weight)
        layer.bias[:] = torch.as_tensor(bias)


def set_uniform_policy(model):
    """Set every logit to 0, and return ``model``."""
    fill_layer(model.policy.action_net)
    return model


class HookCallback(BaseCallback):
    """Calls ``on_step(callback)`` and ``on_rollout_end(callback)``. Training stops if ``on_step`` returns False."""

    def __init__(self, on_step=None, on_rollout_end=None):
        super().__init__()
        self.step_hook = on_step
        self.rollout_end_hook = on_rollout_end

    def _on_step(self):
        return self.step_hook is None or self.step_hook(self) is not False

    def _on_rollout_end(self):
        if self.rollout_end_hook:
            self.rollout_end_hook(self)


def sample_observations(space, count=20):
    """The same rows on every call."""
    space = copy.deepcopy(space)
    space.seed(0)
    rows = [space.sample() for _ in range(count)]
    if isinstance(space, spaces.Dict):
        return {key: np.stack([row[key] for row in rows]) for key in space}
    return np.stack(rows)


def run_python(code, *arguments, **options):
    """The output of ``code`` in a new process, without garbage collection and shutdown, which torch makes slow."""
    program = f"import gc, os, sys\ngc.disable()\n{code}\nsys.stdout.flush()\nos._exit(0)"
    return subprocess.check_output([sys.executable, "-c", program, *arguments], text=True, **options)


def get_training_state(model):
    """All the state that training changes, as built-in types that compare with ``==``."""
    state = model._components.state_dict() | {"history": model.history.state_dict()}
    state["critic_buffer"] = [id(batch) for batch, _ in state.get("critic_buffer", {}).get("entries", ())]
    state |= {"counts": (model.num_timesteps, model._episode_num, model._n_updates, list(model.ep_info_buffer))}
    state |= {"weights": model.policy.state_dict(), "optimizer": model.policy.optimizer.state_dict()["state"]}
    return _convert_to_builtins(state)


def _convert_to_builtins(value):
    if isinstance(value, dict):
        return {key: _convert_to_builtins(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_convert_to_builtins(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
