"""A script that loads and trains exported zips in a process where ``sb3_pg`` and ``tests`` cannot be imported."""

import pickle
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize


class RandomEnv(gym.Env):
    def __init__(self, observation_space, action_space, mask):
        self.observation_space = observation_space
        self.action_space = action_space
        self.mask = mask

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), np.random.rand(), False, False, {}

    def action_masks(self):
        return self.mask


def compute_outputs(model, predict_kwargs):
    """The actions, their log-probabilities and the values."""
    policy = model.policy
    actions, state = model.predict(**predict_kwargs)
    obs, _ = policy.obs_to_tensor(predict_kwargs["observation"])
    arguments = []
    if state is not None:
        tensors = tuple(map(torch.as_tensor, state))
        states = sb3_contrib.common.recurrent.type_aliases.RNNStates(tensors, tensors)
        arguments = [states, torch.zeros(len(actions))]
    with torch.no_grad():
        _, values, log_probs, *_ = policy(obs, *arguments, deterministic=True)
    return actions, log_probs.numpy(), values.numpy()


def run_model(path, class_name, predict_kwargs):
    cls = getattr(stable_baselines3 if class_name == "PPO" else sb3_contrib, class_name)
    model = cls.load(path, n_steps=4, batch_size=4, n_epochs=1)
    mask = predict_kwargs.get("action_masks", [None])[0]
    env = DummyVecEnv([lambda: RandomEnv(model.observation_space, model.action_space, mask)])
    statistics_path = path.with_name(f"{path.stem}_vecnormalize.pkl")
    if statistics_path.exists():
        env = VecNormalize.load(statistics_path, env)
        predict_kwargs["observation"] = env.normalize_obs(predict_kwargs["observation"])
    outputs = compute_outputs(model, predict_kwargs)
    weights = model.policy.parameters_to_vector()
    model.set_env(env)
    model.learn(4)
    return outputs, abs(model.policy.parameters_to_vector() - weights).max()


if __name__ == "__main__":
    sys.modules.update(sb3_pg=None, tests=None)
    directory = Path(sys.argv[1])
    jobs = pickle.loads((directory / "jobs.pkl").read_bytes())
    results = {name: run_model(directory / f"{name}.zip", *job) for name, job in jobs.items()}
    (directory / "results.pkl").write_bytes(pickle.dumps(results))
