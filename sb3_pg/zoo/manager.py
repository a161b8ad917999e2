"""The Zoo's ``ExperimentManager``, as our algorithms and ``sb3-pg train`` need it."""

import shlex
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from pprint import pprint

import gymnasium as gym
from rl_zoo3.callbacks import SaveVecNormalizeCallback
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.validation import UsageError
from sb3_pg.zoo import atari, config, patches, resume, runs
from sb3_pg.zoo.callbacks import ProgressCallback, ZooCheckpointCallback, ZooEvalCallback, format_recent_return
from sb3_pg.zoo.config import ALGORITHMS, Settings
from sb3_pg.zoo.search import Search, get_trial_settings, load_study
from sb3_pg.zoo.vector_envs import VECTOR_ENVS, VectorEnvFactory
from sb3_pg.zoo.yaml_format import dump_yaml

#: A value of ``--n-eval-envs`` that leaves the count to the manager.
AUTOMATIC_EVAL_ENV_COUNT = 0
_MAX_EVAL_ENV_COUNT = 10


class Manager(patches.PatchedExperimentManager):
    #: Arguments for the algorithm that belong to this machine, and so stay out of the saved config.
    workers: Settings | None = None
    #: The value of ``--vec-env``, if it was given.
    vector_env: str | None = None

    _vector_env_factory: VectorEnvFactory | None = None
    #: The settings as they are saved: coerced, but not parsed.
    _saved_settings: Settings
    #: The names that the user set, in their own config or with ``--hyperparams``.
    _fixed_names: set[str]

    @property
    def _env_id(self) -> str:
        return self.env_name.gym_id

    @property
    def _is_resumed(self) -> bool:
        """The Zoo's own algorithms restart their step count and schedules, as they do without sb3-pg."""
        return self.continue_training and self.algo in ALGORITHMS

    # Settings

    def read_hyperparameters(self) -> tuple[Settings, Settings]:
        self._validate_flags()
        overrides = self.custom_hyperparams or {}
        is_shipped = self._select_config()
        entry_name, entry = config.read_entry(self.config, self._env_id)
        print(f"Using the entry {entry_name!r} of {self.config}")
        is_inherited = is_shipped and entry_name == config.RUN_ENTRY_NAME
        self._fixed_names = set(overrides)
        if self.algo in ALGORITHMS and not is_shipped:
            self._fixed_names |= entry.keys()

        changes = self._load_requested_trial() | overrides
        saved = config.coerce_scalars(entry | changes)
        if self.n_timesteps > 0:
            saved["n_timesteps"] = self.n_timesteps
        if self.env_kwargs:
            base_kwargs = saved.get("env_kwargs", {}) if entry_name == config.RUN_ENTRY_NAME else {}
            saved["env_kwargs"] = base_kwargs | self.env_kwargs
        settings = config.parse_settings(saved, self.algo, self.config)
        if is_shipped and not is_inherited:
            adapted = self._adapt_shipped_entry(entry_name, saved, changes)
            saved |= adapted
            settings |= adapted
        if self.continue_training:
            self.statistics_path = resume.find_resumed_statistics(
                Path(self.trained_agent), self._env_id, settings.get("normalize"), "normalize" in overrides
            )
            if self.statistics_path and not settings.get("normalize"):
                saved["normalize"] = True
                settings["normalize"] = True
        if is_inherited:
            # The model has these already. Passing them to load would reset a baseline's state, for example.
            passed_keys = config.ZOO_KEYS | resume.POLICY_KEYS | resume.UNSAVED_KEYS | changes.keys()
            settings = {key: value for key, value in settings.items() if key in passed_keys}

        self._saved_settings = dict(sorted(saved.items()))
        if self.verbose > 0:
            pprint(self._saved_settings)
        return self._apply_env_settings(settings) | (self.workers or {}), self._saved_settings

    def _validate_flags(self) -> None:
        if (self.workers or self.vector_env in VECTOR_ENVS) and self.algo not in ALGORITHMS:
            raise UsageError(f"{self.algo} cannot use workers or a Gymnasium vector env; sb3-pg's algorithms can.")
        if self.optimize_hyperparameters and self.continue_training:
            raise UsageError("--optimize trains each trial from scratch, so it cannot take --trained-agent.")

    def _select_config(self) -> bool:
        """Set ``config`` where the user gave no ``--conf-file``, and return whether that is so."""
        if self.algo not in ALGORITHMS:
            return False
        shipped_path = config.get_shipped_config_path(self.algo)
        # By default the Zoo looks for the config among its own.
        is_default = Path(self.config) == config.get_shipped_config_path("ppo").with_stem(self.algo)
        if not is_default:
            return Path(self.config).resolve() == shipped_path.resolve()
        self.config = str(shipped_path)
        if self._is_resumed:
            self._inherit_run(runs.get_config_directory(Path(self.trained_agent), self._env_id))
        return True

    def _inherit_run(self, directory: Path) -> None:
        if not (directory / runs.CONFIG_FILENAME).is_file():
            return
        self.config = str(directory / runs.CONFIG_FILENAME)
        flags = runs.read_run_file(directory / runs.FLAGS_FILENAME)
        if self.vector_env is None and not self.workers and flags.get("vec_env") in VECTOR_ENVS:
            self.vector_env = flags["vec_env"]

    def _load_requested_trial(self) -> Settings:
        if self.trial_id is None:
            return {}
        if not (self.storage and self.study_name):
            raise UsageError("--trial-id needs --storage and --study-name.")
        trials = load_study(self.storage, self.study_name).trials
        if not -len(trials) <= self.trial_id < len(trials):
            raise UsageError(f"The study {self.study_name} has {len(trials)} trials, so no --trial-id {self.trial_id}.")
        return get_trial_settings(self.algo, trials[self.trial_id])

    def _adapt_shipped_entry(self, entry_name: str, settings: Settings, changes: Settings) -> Settings:
        """The settings that the general entries need for this particular env."""
        if entry_name == "atari":
            return atari.get_frame_skip_override(settings, self._env_id)
        if entry_name == "default" and "env_wrapper" not in changes:
            with closing(gym.make(self._env_id, **settings.get("env_kwargs", {}))) as env:
                fitted = config.fit_to_spaces({"policy": str(settings["policy"])}, env)
            return {key: value for key, value in fitted.items() if key not in changes}
        return {}

    def _apply_env_settings(self, settings: Settings) -> Settings:
        """Returns the settings that remain for the Zoo."""
        # The Zoo would evaluate without the config's env_kwargs, and its older versions do not know that key.
        has_own_eval_kwargs = self.eval_env_kwargs != self.env_kwargs
        self.env_kwargs = settings.pop("env_kwargs", None) or {}
        if not has_own_eval_kwargs:
            self.eval_env_kwargs = self.env_kwargs
        elif self.is_atari(self._env_id) and "frameskip" in self.env_kwargs:
            self.eval_env_kwargs = {"frameskip": self.env_kwargs["frameskip"]} | self.eval_env_kwargs
        if self.n_eval_envs == AUTOMATIC_EVAL_ENV_COUNT:
            self.n_eval_envs = self._choose_eval_env_count()
        if self.vector_env not in VECTOR_ENVS:
            return settings
        self.args.vec_env = self.vector_env  # Saved with the run, for enjoy.
        self._vector_env_factory = VectorEnvFactory.from_settings(self.vector_env, self._env_id, settings)
        return self._vector_env_factory.drop_applied_settings(settings)

    def _choose_eval_env_count(self) -> int:
        """A call to ``predict`` costs more than a step of Gymnasium's envs. Other envs may be costly to create."""
        is_cheap = self.entry_point(self._env_id).startswith("gymnasium.") and "render_mode" not in self.eval_env_kwargs
        if is_cheap and self.algo in ALGORITHMS and self.vector_env in (None, "dummy"):
            return max(1, min(self.n_eval_episodes, _MAX_EVAL_ENV_COUNT))
        return 1

    # Set-up

    def setup_experiment(self) -> tuple[BaseAlgorithm, Settings] | None:
        self._saved_settings = {}
        self._fixed_names = set()
        with self._convert_setting_errors():
            result = super().setup_experiment()
        if result is None:
            return None
        model, settings = result
        if self._is_resumed:
            settings = self._add_inherited_settings(model, settings)
        flags = config.drop_unserializable(vars(self.args))
        Path(self.params_path, runs.CONFIG_FILENAME).write_text(config.format_run_config(settings), encoding="utf-8")
        Path(self.params_path, runs.FLAGS_FILENAME).write_text(dump_yaml(flags), encoding="utf-8")
        return model, settings

    @contextmanager
    def _convert_setting_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if str(error).partition(" ")[0] in self._saved_settings:  # A constructor has rejected a setting by name.
                raise UsageError(str(error)) from error
            raise

    def _add_inherited_settings(self, model: BaseAlgorithm, settings: Settings) -> Settings:
        directory = runs.find_config_directory(Path(self.trained_agent), self._env_id)
        inherited = resume.get_model_settings(model, runs.read_run_file(directory / runs.CONFIG_FILENAME))
        for key in sorted(resume.POLICY_KEYS & self._fixed_names):
            if config.format_value(key, settings[key]) != inherited.get(key):
                print(f"{key} is taken from {self.trained_agent}, because its network cannot change.")
        return inherited | {key: value for key, value in settings.items() if key not in resume.POLICY_KEYS}

    def create_log_folder(self) -> None:
        if not self.optimize_hyperparameters:  # A search trains no model to keep, so it takes no run number.
            super().create_log_folder()

    def create_callbacks(self) -> None:
        if self.show_progress:
            self.callbacks.insert(0, ProgressCallback())  # The Zoo ends its first callback even after Ctrl-C.
        if self.save_freq > 0:
            save_freq = max(self.save_freq // self.n_envs, 1)
            self.callbacks.append(ZooCheckpointCallback(save_freq, self.save_path, save_vecnormalize=True))
        if self.eval_freq > 0 and not self.optimize_hyperparameters:
            eval_callback = ZooEvalCallback(
                self.create_envs(self.n_eval_envs, eval_env=True),
                callback_on_new_best=SaveVecNormalizeCallback(1, self.params_path),
                n_eval_episodes=self.n_eval_episodes,
                eval_freq=max(self.eval_freq // self.n_envs, 1),
                log_path=self.save_path,
                best_model_save_path=self.save_path,
                deterministic=self.deterministic_eval,
                verbose=self.verbose,
            )
            self.callbacks.append(eval_callback)

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        no_log = no_log or eval_env or self.optimize_hyperparameters
        if self._vector_env_factory is None:
            return super().create_envs(n_envs, eval_env, no_log)
        env_kwargs = self.eval_env_kwargs if eval_env else self.env_kwargs
        monitor_path = None if no_log else f"{self.save_path}/0"
        env = self._vector_env_factory.create_env(n_envs, self.seed, env_kwargs, monitor_path, self.monitor_kwargs)
        return self.wrap_vector_env(env, eval_env)

    # Training and results

    def learn(self, model: BaseAlgorithm) -> None:
        super().learn(patches.create_resuming_proxy(model) if self._is_resumed else model)

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        super().save_trained_model(model)
        print(f"Trained for {model.num_timesteps:,} steps, {format_recent_return(model)}.")
        run_id = self.save_path.rpartition(f"{self.env_name}_")[2]
        if run_id.isdigit():
            command = self._format_command("enjoy", f"--folder={self.log_folder}", f"--exp-id={run_id}", "--no-render")
            print(f"To run the agent (leave out --no-render to watch it):\n  {command}")
        else:  # enjoy cannot name a run that --uuid made.
            command = self._format_command("train", f"--trained-agent={self.params_path}.zip")
            print(f"To train it further:\n  {command}")

    def hyperparameters_optimization(self) -> None:
        with self._convert_setting_errors():
            search = Search(self.algo, self._saved_settings, self._fixed_names)
            print(search.describe_space())
            with patches.use_sampler(self.algo, search.sample_settings), patches.freeze_heap():
                super().hyperparameters_optimization()
        # No trial runs if a stored study has all of its trials already.
        study = search.study or load_study(str(self.storage), str(self.study_name))
        text = config.format_config(self._env_id, search.get_best_settings(study))
        path = Path(self.log_path, f"best_{self.env_name}_{time.time_ns()}.yml")
        path.write_text(text, encoding="utf-8")
        flags = [f"--conf-file={path}", f"--log-folder={self.log_folder}"]
        if self.vector_env:
            flags.append(f"--vec-env={self.vector_env}")
        command = self._format_command("train", *flags)
        print(f"\nThe best trial as a config:\n\n{text}\nTo train with it:\n  {command}")

    def _format_command(self, name: str, *flags: str) -> str:
        command = ["sb3-pg", name, f"--algo={self.algo}", f"--env={self._env_id}", *flags]
        if packages := getattr(self.args, "gym_packages", None):
            command += ["--gym-packages", *packages]
        return shlex.join(command)
