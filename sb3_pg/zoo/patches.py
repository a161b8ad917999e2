"""Everything that depends on the Zoo's internals, because it offers no hook. Each patch states its reason."""

import gc
import re
import runpy
import subprocess
import sys
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import huggingface_sb3
import optuna
import rl_zoo3.enjoy
import rl_zoo3.train
from huggingface_hub import repocard
from huggingface_hub.utils import EntryNotFoundError
from requests import HTTPError
from rl_zoo3 import exp_manager, utils
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS, create_test_env, get_callback_list, get_wrapper_class
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_pg import SOAP, LinearDecay, UpdateDecay
from sb3_pg.policies.introspection import is_maskable
from sb3_pg.rollout.masked_evaluation import MaskedModel
from sb3_pg.validation import UsageError
from sb3_pg.zoo import runs
from sb3_pg.zoo.callbacks import ZooTrialEvalCallback
from sb3_pg.zoo.config import ALGORITHMS, Settings

# Training


class PatchedExperimentManager(ExperimentManager):
    """The overrides of the Zoo's private methods. ``Manager`` overrides only public ones."""

    #: The ``VecNormalize`` statistics of ``--trained-agent``.
    statistics_path: Path | None = None

    def _preprocess_hyperparams(self, hyperparams: Settings) -> Any:
        """The Zoo looks for a dot in ``policy``, which fails for a class."""
        policy = {"policy": hyperparams.pop("policy")} if isinstance(hyperparams.get("policy"), type) else {}
        arguments, *wrappers_and_callbacks = super()._preprocess_hyperparams(hyperparams)
        return arguments | policy, *wrappers_and_callbacks

    def _preprocess_schedules(self, hyperparams: Settings) -> Settings:  # type: ignore[override]
        """The Zoo rejects a ``learning_rate`` that is None or a function."""
        if self.algo in ALGORITHMS:
            return hyperparams
        unparsed = {key: value for key, value in hyperparams.items() if not callable(value)}
        return hyperparams | super()._preprocess_schedules(unparsed)

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        """The Zoo loads a run's last statistics for any of its models, and passes ``gamma=None`` to the wrapper."""
        if self.statistics_path:
            return runs.load_vec_normalize(self.statistics_path, env, frozen=eval_env)
        if not self.normalize:
            return env
        options = {key: value for key, value in self.normalize_kwargs.items() if value is not None}
        if eval_env:
            options |= {"norm_reward": False, "training": False}
        return VecNormalize(env, **options)

    def _load_pretrained_agent(self, hyperparams: Settings, env: VecEnv) -> BaseAlgorithm:
        """A file of another algorithm or for other spaces is a usage error."""
        try:
            return super()._load_pretrained_agent(hyperparams, env)
        except ValueError as error:
            raise UsageError(f"Cannot resume {self.trained_agent}: {error}") from error

    def _save_config(self, saved_hyperparams: Settings) -> None:
        """The Zoo dumps classes and functions by a name that may not be importable. ``Manager`` writes the file."""
        super()._save_config({})

    def _create_sampler(self, sampler_method: str) -> optuna.samplers.BaseSampler:
        """The Zoo's TPE samples jointly only the parameters of every trial, and the first trial has none."""
        if sampler_method != "tpe" or self.algo not in ALGORITHMS:
            return super()._create_sampler(sampler_method)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            return optuna.samplers.TPESampler(
                n_startup_trials=self.n_startup_trials, seed=self.seed, multivariate=True, group=True
            )

    def wrap_vector_env(self, env: VecEnv, eval_env: bool) -> VecEnv:
        """Apply the config's VecEnv wrappers. The Zoo does so only inside ``create_envs``, to an env of its own."""
        manager = copy(self)  # With --n-jobs, several threads share this manager.
        manager.vec_env_class = lambda *_, **__: env  # type: ignore[assignment]
        return ExperimentManager.create_envs(manager, env.num_envs, eval_env, no_log=True)


def create_resuming_proxy(model: BaseAlgorithm) -> Any:
    """The Zoo's ``learn`` cannot pass ``reset_num_timesteps``. It uses only these attributes of a model."""
    return SimpleNamespace(learn=partial(model.learn, reset_num_timesteps=False), env=model.env)


@contextmanager
def use_sampler(algo: str, sample_settings: Callable) -> Iterator[None]:
    """``objective`` tells a sampler nothing about the config, and looks it up in this registry."""

    def plot_importances(study: optuna.Study) -> object:
        # By default Optuna ranks the parameters of every trial, and the first trial has none.
        return optuna.visualization.plot_param_importances(study, params=list(study.trials[-1].params))

    original = HYPERPARAMS_SAMPLER[algo]
    HYPERPARAMS_SAMPLER[algo] = sample_settings
    try:
        with _replace_attribute(exp_manager, "plot_param_importances", plot_importances):
            yield
    finally:
        HYPERPARAMS_SAMPLER[algo] = original


@contextmanager
def freeze_heap() -> Iterator[None]:
    """Exclude the imported libraries from garbage collection, which ``objective`` runs after each trial."""
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def _get_wrapper_class(hyperparams: Settings, key: str = "env_wrapper") -> Callable | None:
    """The Zoo rejects a wrapper that is neither a string nor a class, such as a function."""

    def convert(wrapper: Any, kwargs: Settings) -> object:
        if isinstance(wrapper, (str, type)) or not callable(wrapper):
            return {wrapper: kwargs}
        return type("FunctionWrapper", (), {"__new__": lambda _, env: wrapper(env, **kwargs)})

    return get_wrapper_class({key: _convert_items(hyperparams.get(key), convert)}, key)


def _get_callback_list(hyperparams: Settings) -> list[BaseCallback]:
    """The Zoo takes a callback as an import path or an instance, but not as a class or a function."""

    def convert(callback: Any, kwargs: Settings) -> object:
        if isinstance(callback, type):
            return callback(**kwargs)
        if callable(callback) and not isinstance(callback, BaseCallback):
            return ConvertCallback(partial(callback, **kwargs))
        return {callback: kwargs} if kwargs else callback

    return get_callback_list({"callback": _convert_items(hyperparams.get("callback"), convert)})


def _convert_items(items: object, convert: Callable[[Any, Settings], object]) -> list | None:
    """The Zoo's syntax is one item or a list, and each item is a name or ``{name: kwargs}``."""
    if items is None:
        return None
    converted = []
    for item in items if isinstance(items, (list, tuple)) else [items]:
        if not isinstance(item, dict):
            converted.append(convert(item, {}))
        elif len(item) == 1:
            name, kwargs = next(iter(item.items()))
            converted.append(convert(name, kwargs or {}))
        else:
            raise UsageError(f"{item} must map one name to its arguments. Are they indented under it?")
    return converted


# Running a trained model


class Playback:
    """The Zoo's scripts find a model, create an env and load the model, in three unconnected calls.

    These proxies connect them, so that the env gets that model's statistics, and the model that env's masks.
    """

    def __init__(self) -> None:
        self._model_path: Path | None = None
        loaders = {
            algo: SimpleNamespace(load=partial(self._load_model, algorithm), __name__=algorithm.__name__)
            for algo, algorithm in ALGORITHMS.items()
        }
        self.algorithms: ChainMap[str, Any] = ChainMap(loaders, ALGOS)

    def get_model_path(self, *args: Any, **kwargs: Any) -> tuple[str, str, str]:
        result = runs.locate_model(*args, **kwargs)
        self._model_path = Path(result[1])
        return result

    def create_test_env(
        self, env_id: str, n_envs: int = 1, stats_path: str | None = None, *args: Any, **kwargs: Any
    ) -> VecEnv:
        model_path = self._model_path
        self._model_path = None
        if model_path and stats_path and Path(stats_path).parent == model_path.parent and not args:
            options = {"n_envs": n_envs, "should_render": True} | kwargs
            self._env = runs.create_run_env(model_path, env_id, options, frozen=True)
        else:
            self._env = create_test_env(env_id, n_envs, stats_path, *args, **kwargs)
        return self._env

    def _load_model(self, algorithm: type[BaseAlgorithm], path: str, **kwargs: Any) -> object:
        model = algorithm.load(path, **kwargs)
        return MaskedModel(model, self._env) if is_maskable(model.policy) else model


_PLAYBACK = Playback()


def patch_zoo(manager_class: type[PatchedExperimentManager]) -> None:
    """Apply the patches that last as long as the process."""

    def create_manager(cls: type, *args: object, **kwargs: object) -> object:
        if cls is ExperimentManager:
            cls = manager_class
        elif not issubclass(cls, manager_class):  # A user's subclass keeps its methods, with ours under them.
            cls = type(cls.__name__, (cls, manager_class), {})
        return object.__new__(cls)

    # The Zoo's train(), and scripts like it, name this class themselves and may have imported it already.
    ExperimentManager.__new__ = staticmethod(create_manager)  # type: ignore[assignment]
    # objective() creates this callback in the middle of a trial.
    vars(exp_manager).update(TrialEvalCallback=ZooTrialEvalCallback)
    # --hyperparams is evaluated in this module's namespace.
    vars(utils).update(SOAP=SOAP, LinearDecay=LinearDecay, UpdateDecay=UpdateDecay)
    for module in (exp_manager, utils):
        vars(module).update(get_wrapper_class=_get_wrapper_class, get_callback_list=_get_callback_list)
    # See Playback.
    vars(rl_zoo3.enjoy).update(ALGOS=_PLAYBACK.algorithms)
    for module in (rl_zoo3, utils, rl_zoo3.enjoy):
        vars(module).update(get_model_path=_PLAYBACK.get_model_path, create_test_env=_PLAYBACK.create_test_env)


# Scripts


def use_arguments(argv: list[str]) -> AbstractContextManager[None]:
    """The Zoo's scripts take their arguments from ``sys.argv`` alone."""
    return _replace_attribute(sys, "argv", argv)


def run_script(name: str) -> None:
    """Some scripts have no function to call."""
    with warnings.catch_warnings():
        # enjoy imports load_from_hub, which is harmless: it has no state.
        warnings.filterwarnings("ignore", ".* found in sys.modules after import", RuntimeWarning)
        runpy.run_module(f"rl_zoo3.{name}", run_name="__main__")


def use_manager(manager_class: type[PatchedExperimentManager]) -> AbstractContextManager[None]:
    """``train()`` takes no manager, and ours carries the flags that the Zoo does not know."""
    return _replace_attribute(rl_zoo3.train, "ExperimentManager", manager_class)


@contextmanager
def use_playback_algorithms() -> Iterator[None]:
    """``record_video`` and ``push_to_hub`` import ``ALGOS`` as they run. See ``Playback``."""
    with (
        _replace_attribute(utils, "ALGOS", _PLAYBACK.algorithms),
        _replace_attribute(rl_zoo3, "ALGOS", _PLAYBACK.algorithms),
    ):
        yield


def redirect_video_processes(packages: list[str]) -> AbstractContextManager[None]:
    """``record_training`` records each checkpoint in a new process, which would not know our algorithms."""

    def call(command: list[str], **options: Any) -> int:
        if command[:3] == ["python", "-m", "rl_zoo3.record_video"]:
            # The Zoo then writes this path, unquoted, into shell commands for ffmpeg.
            output_directory = Path(command[command.index("-o") + 1]).absolute()
            if re.search(r"""[\s$`;&|<>()'"*?]""", str(output_directory)):
                raise UsageError(
                    f"The Zoo cannot pass the path {output_directory} to ffmpeg. "
                    "Choose an --output-folder with no spaces, quotes or other shell characters."
                )
            command = [sys.executable, "-m", "sb3_pg", "record_video", *command[3:], "--gym-packages", *packages]
        return subprocess.run(command, **options).returncode

    return _replace_attribute(subprocess, "call", call)


def patch_model_card() -> AbstractContextManager[None]:
    """``push_to_hub`` writes a model card whose commands fail for our algorithms."""
    integration = vars(sys.modules["huggingface_sb3.push_to_hub"])
    # The Zoo imports this function, which version 3.2 of huggingface_sb3 has made private.
    integration.setdefault("generate_metadata", lambda *args: integration["_generate_metadata"](*args).to_dict())
    save_metadata = repocard.metadata_save

    def rewrite_card(path: Path, metadata: dict) -> None:
        text = path.read_text(encoding="utf-8")
        if any(f"--algo {algo} " in text for algo in ALGORITHMS):
            text = text.replace("python -m rl_zoo3.", "sb3-pg ")
            text = text.replace("pip install rl_zoo3", 'pip install "sb3-pg[zoo]"')
            path.write_text(text, encoding="utf-8")
        save_metadata(path, metadata)

    return _replace_attribute(repocard, "metadata_save", rewrite_card)


def patch_hub_downloads() -> AbstractContextManager[None]:
    """The Zoo expects an error of ``requests`` for a run with no statistics. huggingface_hub 1.0 dropped that."""
    load_from_hub = huggingface_sb3.load_from_hub

    def download_file(repo_id: str, filename: str) -> str:
        try:
            return load_from_hub(repo_id, filename)
        except EntryNotFoundError as error:
            # A FileNotFoundError means that the Hub was unreachable, so the file may well exist.
            if filename == "vec_normalize.pkl" and not isinstance(error, FileNotFoundError):
                raise HTTPError(str(error)) from error
            raise

    return _replace_attribute(huggingface_sb3, "load_from_hub", download_file)


@contextmanager
def _replace_attribute(module: ModuleType, name: str, value: object) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)
