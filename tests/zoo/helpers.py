import shlex
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from stable_baselines3.common.callbacks import BaseCallback

from sb3_pg.cli import main

zoo = pytest.importorskip("sb3_pg.zoo")
parametrize_algo = pytest.mark.parametrize("algo", zoo.ALGORITHMS)
VALID_CONFIG = """\
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 20
  n_steps: 20
  learning_rate: 0.001
  vf_learning_rate: lin_0.0003
"""


class ShortEnv(gym.Env):
    """Pays ``reward`` on each of two steps. Every episode scores the same, so the first evaluation stays the best."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = gym.spaces.Box(-1, 1, (4,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, reward=1.0, level="default", render_mode=None):
        assert isinstance(level, str)
        self.reward = reward
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._sample_observation(), {}

    def step(self, action):
        self.step_count += 1
        return self._sample_observation(), self.reward, self.step_count == 2, False, {"sold": 7}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)

    def _sample_observation(self):
        return self.np_random.uniform(-1, 1, 4).astype(np.float32)


gym.register("Short-v0", ShortEnv)
gym.register("Renamed-v0", ShortEnv)


class RecordSettings(BaseCallback):
    """Appends the attributes of each model to ``records``, and the rewards that it trains on."""

    records = []  # noqa: RUF012

    def _on_training_start(self):
        self.records.append(vars(self.model) | {"rewards": set()})

    def _on_step(self):
        self.records[-1]["rewards"].update(self.locals["rewards"].tolist())
        return True


def run_command(command):
    main(shlex.split(command))


def run_suggested_command(output, extra_flags=""):
    """Run the command on the last line, as a shell would read it."""
    program, *arguments = shlex.split(output.splitlines()[-1])
    assert program == "sb3-pg"
    main(arguments + extra_flags.split())


def load_model(algo="reinforce_baseline", env="CartPole-v1", run_id=1):
    return zoo.ALGORITHMS[algo].load(f"logs/{algo}/{env}_{run_id}/{env}.zip")


def get_config_path(algo="reinforce_baseline", env="CartPole-v1", run_id=1):
    return Path(f"logs/{algo}/{env}_{run_id}/{env}/config.yml")


def read_saved_config(*args, **kwargs):
    """Reads it as the Zoo does."""
    return yaml.load(get_config_path(*args, **kwargs).read_text(), yaml.UnsafeLoader)


def read_evaluation_timesteps(run_directory):
    return np.load(f"{run_directory}/evaluations.npz")["timesteps"].tolist()


def get_weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).tolist()


def predict_first_feature(observations):
    """A baseline for a config to name."""
    return observations[:, 0]
