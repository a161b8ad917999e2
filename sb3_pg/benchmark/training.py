"""Training and scoring one run through the Zoo."""

import io
import json
import math
import tempfile
import traceback
from contextlib import closing, redirect_stderr, redirect_stdout
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from numba.core.event import install_listener
from rl_zoo3.callbacks import SaveVecNormalizeCallback
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import EventCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from sb3_pg.benchmark.runs import Run
from sb3_pg.benchmark.storage import LOG_FILE, RESULT_FILE
from sb3_pg.benchmark.timing import NUMBA_COMPILE_EVENT, TimedEvalCallback
from sb3_pg.policies.introspection import is_maskable
from sb3_pg.rollout.masked_evaluation import MaskedModel
from sb3_pg.zoo import scripts
from sb3_pg.zoo.config import Settings, format_config
from sb3_pg.zoo.manager import Manager

CURVE_POINT_COUNT = 20
CURVE_EPISODE_COUNT = 3
#: Separates the final episodes from those of training and of the curve.
EVALUATION_SEED_OFFSET = 2**20


class _RunManager(Manager):
    """Takes its settings from ``run``, where they may be any Python objects."""

    run: Run

    def read_hyperparameters(self) -> tuple[Settings, Settings]:
        # An estimator or a callback keeps state, and serves several runs.
        self.custom_hyperparams = deepcopy(self.run.settings)
        return super().read_hyperparameters()


class _ValidatingManager(_RunManager):
    """Builds the env and the model, and trains nothing."""

    def learn(self, model: BaseAlgorithm) -> None:
        if model.env is not None:
            model.env.close()

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        pass


class _ScoringManager(_RunManager):
    def learn(self, model: BaseAlgorithm) -> None:
        # One env for each episode of an evaluation, because a call to predict costs more than most env steps.
        with closing(self.create_envs(CURVE_EPISODE_COUNT, eval_env=True)) as env:
            evaluation = TimedEvalCallback(
                env,
                callback_on_new_best=SaveVecNormalizeCallback(1, self.params_path),
                n_eval_episodes=CURVE_EPISODE_COUNT,
                eval_freq=max(self.n_timesteps // CURVE_POINT_COUNT // self.n_envs, 1),
                log_path=self.save_path,
                best_model_save_path=self.save_path,
                deterministic=self.deterministic_eval,
                verbose=0,
            )
            # The Zoo ends its first callback even after Ctrl-C, so an empty one takes that index.
            self.callbacks = [EventCallback(), *self.callbacks, evaluation]
            with install_listener(NUMBA_COMPILE_EVENT, evaluation.clock):
                super().learn(model)
            if not evaluation.is_finished:
                raise KeyboardInterrupt  # The Zoo caught it, and a partial run is not a result.
            score = self._compute_score(model, env)
        result = {
            "key": self.run.key,
            "seed": self.seed,
            "settings": _describe_objects(self.run.settings),
            "score": score,
            "steps": model.num_timesteps,
            **evaluation.clock.get_times(),
            "curve": evaluation.curve,
        }
        Path(self.save_path, RESULT_FILE).write_text(json.dumps(result, indent=1, default=float), encoding="utf-8")

    def _compute_score(self, model: BaseAlgorithm, env: VecEnv) -> float:
        if model.env is not None and model.get_vec_normalize_env() is not None:
            sync_envs_normalization(model.env, env)
        env.seed(self.seed + EVALUATION_SEED_OFFSET)
        agent = MaskedModel(model, env) if is_maskable(model.policy) and is_masking_supported(env) else model
        score = float(np.mean(evaluate_policy(agent, env, self.run.n_eval_episodes, self.deterministic_eval)[0]))
        if not math.isfinite(score):
            raise ValueError(f"The final score is {score}.")
        return score


def validate_run(run: Run) -> None:
    """Raise what the Zoo or the algorithm's constructor would raise for these settings."""
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        _call_zoo(replace(run, device="cpu"), Path(directory), _ValidatingManager)


def train_run(run: Run, staging_directory: Path) -> str | None:
    """Train and score a run, with its output in a log file. Returns the error message if it fails."""
    with (staging_directory / LOG_FILE).open("w", encoding="utf-8") as log, redirect_stdout(log), redirect_stderr(log):
        try:
            _call_zoo(run, staging_directory, _ScoringManager)
        except Exception as error:
            traceback.print_exc()
            return f"{type(error).__name__}: {error}"
    return None


def _call_zoo(run: Run, directory: Path, manager_class: type[_RunManager]) -> None:
    env_id = run.env_spec.id
    gym.registry.setdefault(env_id, run.env_spec)
    # The Zoo requires a config file. The run's own settings override this one.
    config_path = directory / "config.yml"
    config_path.write_text(format_config(env_id, {"policy": "MlpPolicy"}), encoding="utf-8")
    flags = {
        "algo": run.algo,
        "env": env_id,
        "seed": run.seed,
        "conf-file": config_path,
        "log-folder": directory,
        "device": run.device,
        "eval-freq": -1,
        "verbose": 0,
    }
    argv = [f"--{name}={value}" for name, value in flags.items()]
    if run.gym_packages:
        argv += ["--gym-packages", *run.gym_packages]
    scripts.train(argv, type(manager_class.__name__, (manager_class,), {"run": run}))


def _describe_objects(value: Any) -> Any:
    """Plain data for the result file, with each class or function as its import path."""
    if isinstance(value, dict):
        return {_describe_objects(key): _describe_objects(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_describe_objects, value))
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (str, bool, int, float):
        return value
    if hasattr(value, "__qualname__") and hasattr(value, "__module__"):
        return f"{value.__module__}.{value.__qualname__}"
    return repr(value)
