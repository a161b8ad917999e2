"""Steps per CPU second, against SB3's A2C with the same ``n_steps``, networks and envs."""

import re
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium as gym
import stable_baselines3 as sb3
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from benchmarks import envs
from benchmarks.timing import measure_ratios, measure_step_rate, print_header, print_row
from sb3_pg import A2C, REINFORCE, REINFORCEBaseline

#: The approximate CPU time of each timed run.
RUN_SECONDS = 1.0


class LayerNormExtractor(BaseFeaturesExtractor):
    def __init__(self, space: Any) -> None:
        super().__init__(space, 64)
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 64), nn.LayerNorm(64), nn.ReLU())

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.layers(obs)


def create_one_epoch_factory(algorithm: Any) -> Callable:
    """sb3-contrib has no A2C, so its PPO takes one step on the whole batch."""

    def create_model(policy: str, env: Any, n_steps: int, **settings: Any) -> Any:
        batch_size = max(n_steps * env.num_envs, 2)
        options = {"batch_size": batch_size, "n_epochs": 1, "normalize_advantage": False}
        return algorithm(policy.removeprefix("Maskable"), env, n_steps=n_steps, **options, **settings)

    return create_model


@dataclass
class Case:
    name: str
    env: Any = "CartPole-v1"
    n_envs: int = 1
    policy: str = "MlpPolicy"
    policy_kwargs: dict = field(default_factory=dict)
    wrap_env: Callable = lambda env: env
    peer: Callable = sb3.A2C

    def measure_rate(self, algorithm: Any, n_steps: int, step_count: int) -> float:
        # Given an id, SB3 would set a render mode.
        create_env = partial(gym.make, self.env) if isinstance(self.env, str) else self.env
        env = self.wrap_env(make_vec_env(create_env, self.n_envs))
        settings = {"n_steps": n_steps, "policy_kwargs": dict(self.policy_kwargs), "seed": 0, "device": "cpu"}
        return measure_step_rate(algorithm(self.policy, env, **settings), step_count)

    def create_measurement(self, algorithm: Any, n_steps: int) -> Callable[[], float]:
        """A first run loads the compiled code, and a second finds how many steps the timed runs need."""
        self.measure_rate(algorithm, min(n_steps, 5), 20)
        step_count = int(RUN_SECONDS * self.measure_rate(algorithm, n_steps, 200))
        return partial(self.measure_rate, algorithm, n_steps, step_count)


CASES = [
    Case("CartPole, 1 env"),
    Case("CartPole, 8 envs", n_envs=8),
    Case("Pendulum, 1 env", "Pendulum-v1"),
    Case("Taxi, one-hot, 1 env", "Taxi-v4"),
    Case("384×384, 12 envs", n_envs=12, policy_kwargs={"net_arch": [384, 384]}),
    Case("CNN on 84×84, 1 env", partial(envs.create_image_env, (4, 84, 84)), policy="CnnPolicy"),
    Case("`Dict` observations, 1 env", envs.create_dict_cartpole, policy="MultiInputPolicy"),
    Case(
        "Masks, 1 env",
        envs.create_masked_cartpole,
        policy="MaskableMlpPolicy",
        peer=create_one_epoch_factory(MaskablePPO),
    ),
    Case("`VecNormalize`, 1 env", wrap_env=VecNormalize),
    Case("A custom extractor, 1 env", policy_kwargs={"features_extractor_class": LayerNormExtractor}),
    Case("LSTM, 1 env", policy="MlpLstmPolicy", peer=create_one_epoch_factory(RecurrentPPO)),
]


def compare_with_sb3(args: Namespace) -> None:
    print_header("Case", "Peer, `n_steps=500`", "`REINFORCE`", "`REINFORCEBaseline`", "Peer, `n_steps=1`", "`A2C`")
    for case in CASES:
        if re.search(args.case, case.name):
            episodic = [case.create_measurement(each, 500) for each in (case.peer, REINFORCE, REINFORCEBaseline)]
            one_step = [case.create_measurement(each, 1) for each in (case.peer, A2C)]
            print_row(case.name, *measure_ratios(episodic, args.repeats), *measure_ratios(one_step, args.repeats))
