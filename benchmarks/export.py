"""Prints the table in docs/export.md: the CPU time of each export, and the latency of one action."""

import io
import statistics
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import onnxruntime
import torch
from stable_baselines3.common.envs import FakeImageEnv

from benchmarks.timing import measure_cpu_seconds, print_header, print_row
from sb3_pg import A2C

REPEAT_COUNT = 3
CASES = {
    "`MlpPolicy`, CartPole": ("MlpPolicy", partial(gym.make, "CartPole-v1"), {}),
    "`MlpLstmPolicy`, CartPole": ("MlpLstmPolicy", partial(gym.make, "CartPole-v1"), {}),
    "`CnnPolicy`, 84×84×4": ("CnnPolicy", partial(FakeImageEnv, n_channels=4), {}),
    "`MlpPolicy`, 3×2,048 units": ("MlpPolicy", partial(gym.make, "CartPole-v1"), {"net_arch": [2048] * 3}),
}


def measure_median_seconds(function: Callable[[], object], call_count: int = 1) -> float:
    return statistics.median(measure_cpu_seconds(function, call_count) for _ in range(REPEAT_COUNT))


def print_costs(label: str, model: A2C) -> None:
    file = io.BytesIO()
    model.export_onnx(file)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    obs = model.env.reset()
    inputs = {"observation": obs}
    _, state = model.predict(obs)
    if state is not None:
        inputs |= {"lstm_hidden": state[0], "lstm_cell": state[1], "episode_start": torch.zeros(1).bool().numpy()}
    cells = [
        label,
        f"{sum(each.numel() for each in model.policy.parameters()):,}",
        f"{measure_median_seconds(lambda: model.export_sb3(io.BytesIO())):.2f} s",
        f"{measure_median_seconds(lambda: model.export_onnx(io.BytesIO())):.2f} s",
        f"{1e6 * measure_median_seconds(lambda: model.predict(obs, state, deterministic=True), 100):,.0f} µs",
        f"{1e6 * measure_median_seconds(lambda: session.run(None, inputs), 100):,.0f} µs",
    ]
    print_row(*cells)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_header("Policy", "Parameters", "`export_sb3`", "`export_onnx`", "`predict`", "ONNX Runtime")
    for name, (policy, create_env, policy_kwargs) in CASES.items():
        print_costs(name, A2C(policy, create_env(), policy_kwargs=policy_kwargs, backend="torch", device="cpu", seed=0))
