"""What callbacks, input types and options cost, in steps per CPU second."""

import contextlib
import io
from argparse import Namespace
from functools import partial
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.tasks import make_env
from benchmarks.timing import measure_ratios, measure_step_rate, print_header, print_row
from sb3_pg import A2C, REINFORCEBaseline
from sb3_pg.estimators import CriticReturn

#: The steps of each timed run.
STEP_COUNTS = {REINFORCEBaseline: 20_000, A2C: 6_000}
#: The policy for each env. The first env is the reference.
POLICIES = {
    "Inventory-v0": "MlpPolicy",
    "Maintenance-v0": "MaskableMultiInputPolicy",
    "RareLoss-v0": "MlpPolicy",
    "MinAtar/Breakout-v1": "MlpPolicy",
}


def estimate_returns(batch: Any) -> Any:
    return CriticReturn()(batch)


def compute_extra_loss(policy: Any, steps: Any) -> Any:
    return 0.01 * steps.log_probs.square()


OPTIONS: dict[str, dict] = {
    "`scale_observations=False`": {"scale_observations": False},
    "`gae_lambda=0.95`": {"gae_lambda": 0.95},
    "A custom `estimator`": {"estimator": estimate_returns},
    "An `extra_loss`": {"extra_loss": compute_extra_loss},
    "Groups of 4": {"group_size": 4, "baseline": "leave_one_out"},
    "The greedy baseline": {"baseline": "greedy"},
}


class RewardReader(BaseCallback):
    def _on_step(self) -> bool:
        self.last_reward = self.locals["rewards"][0]
        return True


def measure_rate(algorithm: Any, env_id: str, settings: dict, **learn_kwargs: Any) -> float:
    env = make_vec_env(partial(make_env, env_id))
    model = algorithm(POLICIES.get(env_id, "MlpPolicy"), env, seed=0, **settings)
    with contextlib.redirect_stdout(io.StringIO()):
        return measure_step_rate(model, STEP_COUNTS[algorithm], **learn_kwargs)


def measure_callbacks(args: Namespace) -> None:
    print_header("CartPole-v1", "No callback", 'Reading `locals["rewards"]`', "`progress_bar=True`")
    for algorithm in STEP_COUNTS:
        measure = partial(measure_rate, algorithm, "CartPole-v1", {})
        measure()  # Loads the compiled code.
        measurements = [measure, partial(measure, callback=RewardReader()), partial(measure, progress_bar=True)]
        print_row(f"`{algorithm.__name__}`", *measure_ratios(measurements, args.repeats))


def measure_inputs(args: Namespace) -> None:
    print_header("Algorithm", *POLICIES)
    for algorithm in STEP_COUNTS:
        for env_id, policy in POLICIES.items():
            algorithm(policy, make_env(env_id), seed=0).learn(500)  # Loads the compiled code.
        measurements = [partial(measure_rate, algorithm, env_id, {}) for env_id in POLICIES]
        print_row(f"`{algorithm.__name__}`", *measure_ratios(measurements, args.repeats))


def measure_options(args: Namespace) -> None:
    all_settings = [{"n_steps": 500, **settings} for settings in ({}, *OPTIONS.values())]
    measurements = [partial(measure_rate, REINFORCEBaseline, "Acrobot-v1", settings) for settings in all_settings]
    measurements[0]()  # Loads the compiled code.
    print_header("`REINFORCEBaseline` on Acrobot-v1", "Rate")
    for name, cell in zip(("No option", *OPTIONS), measure_ratios(measurements, args.repeats), strict=True):
        print_row(name, cell)
