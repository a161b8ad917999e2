"""A GPU against SB3 on the same GPU."""

import time
from argparse import Namespace
from functools import partial
from typing import Any

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import envs
from benchmarks.timing import measure_interleaved, measure_step_rate, print_header, print_row
from sb3_pg import A2C, REINFORCEBaseline


def against_sb3(args: Namespace) -> None:
    if not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return

    def rate(algorithm: Any, n_envs: int, n_steps: int, steps: int) -> float:
        env = make_vec_env(partial(envs.create_image_env, (4, 84, 84)), n_envs)
        model = algorithm("CnnPolicy", env, n_steps=n_steps, device="cuda").learn(n_steps * n_envs)
        return measure_step_rate(model, steps * n_envs, time.perf_counter)

    print_header("84×84×4 frames, steps a second", "SB3's A2C", "Ours", "Ratio")
    for n_envs in (16, 256):
        for algorithm, n_steps, steps in ((A2C, 1, 300), (A2C, 5, 300), (REINFORCEBaseline, 100, 300)):
            peer, ours = measure_interleaved(
                [partial(rate, cls, n_envs, n_steps, steps) for cls in (sb3.A2C, algorithm)], args.repeats
            )
            print_row(
                f"`{algorithm.__name__}`, `n_steps={n_steps}`, {n_envs} envs",
                f"{peer:,.0f}",
                f"{ours:,.0f}",
                f"{ours / peer:.2f}",
            )
