"""The envs behind ``--vec-env gymnasium`` and ``--vec-env envpool``."""

from dataclasses import dataclass, replace

import gymnasium as gym
from gymnasium.vector import VectorEnv
from rl_zoo3.exp_manager import ExperimentManager

from sb3_pg import validation
from sb3_pg.extras import import_extra
from sb3_pg.validation import UsageError
from sb3_pg.vec_env import GymVecEnv
from sb3_pg.zoo import atari
from sb3_pg.zoo.config import Settings

VECTOR_ENVS = ("gymnasium", "envpool")
_ALE_ENTRY_POINT = "sb3_pg.zoo.ale_vector_env:FireOnLifeLossVectorEnv"


@dataclass(frozen=True)
class VectorEnvFactory:
    """Creates the vector envs of one run."""

    #: One of ``VECTOR_ENVS``.
    library: str
    env_id: str
    atari_preprocessing: atari.AtariPreprocessing | None

    @classmethod
    def from_settings(cls, library: str, env_id: str, settings: Settings) -> "VectorEnvFactory":
        preprocessing = atari.read_preprocessing(settings) if ExperimentManager.is_atari(env_id) else None
        if settings.get("env_wrapper") and preprocessing is None:
            raise UsageError(f"--vec-env {library} cannot apply the config's env_wrapper. Use --vec-env dummy.")
        return cls(library, env_id, preprocessing)

    def drop_applied_settings(self, settings: Settings) -> Settings:
        """The settings that remain for the Zoo to apply."""
        applied_keys = ("env_wrapper", "frame_stack") if self.atari_preprocessing else ()
        return {key: value for key, value in settings.items() if key not in applied_keys}

    def create_env(
        self,
        n_envs: int,
        seed: int,
        env_kwargs: Settings,
        monitor_path: str | None = None,
        monitor_kwargs: Settings | None = None,
    ) -> GymVecEnv:
        monitor_kwargs = monitor_kwargs or {}
        if monitor_kwargs.get("reset_keywords"):
            raise UsageError(f"--vec-env {self.library} cannot record the reset_keywords of monitor_kwargs.")
        if self.library == "envpool":
            env = self._create_envpool(n_envs, seed, env_kwargs)
        else:
            env = self._create_gymnasium_env(n_envs, env_kwargs)
        return GymVecEnv(env, monitor_path, info_keywords=tuple(monitor_kwargs.get("info_keywords", ())))

    def _create_gymnasium_env(self, n_envs: int, env_kwargs: Settings) -> VectorEnv:
        if self.atari_preprocessing is None:
            return gym.make_vec(self.env_id, n_envs, **env_kwargs)
        options = atari.get_ale_options(self.env_id, env_kwargs, self.atari_preprocessing)
        known_names = validation.get_argument_names(import_extra("ale_py.vector_env", "envs").AtariVectorEnv)
        if description := validation.describe_unknown_names(options, known_names):
            raise UsageError(f"ALE's vector env has no argument {description}. Use --vec-env dummy.")
        return gym.make_vec(replace(gym.spec(self.env_id), vector_entry_point=_ALE_ENTRY_POINT, kwargs=options), n_envs)

    def _create_envpool(self, n_envs: int, seed: int, env_kwargs: Settings) -> VectorEnv:
        envpool = import_extra("envpool", "envpool")
        if ExperimentManager.is_atari(self.env_id):
            options = atari.get_envpool_options(self.env_id, env_kwargs, self.atari_preprocessing)
        else:
            options = {"task_id": self.env_id} | env_kwargs
        task_id = options.pop("task_id")
        if task_id not in envpool.list_all_envs():
            raise UsageError(f"EnvPool has no {task_id}. Use --vec-env gymnasium.")
        try:
            # EnvPool takes a signed 32-bit seed, and adds the env's index to it.
            return envpool.make_gymnasium(task_id, num_envs=n_envs, seed=seed % 2**30, **options)
        except TypeError as error:
            raise UsageError(f"EnvPool's {task_id} rejects env_kwargs: {error}. Use --vec-env dummy.") from error
