"""Translates SB3's ``AtariWrapper`` and ``frame_stack`` into the options of EnvPool and of ALE's vector env."""

import inspect
import pkgutil
from dataclasses import dataclass

import gymnasium as gym
from stable_baselines3.common.atari_wrappers import AtariWrapper

from sb3_pg import validation
from sb3_pg.validation import UsageError
from sb3_pg.zoo.config import Settings


@dataclass(frozen=True)
class AtariPreprocessing:
    """The arguments of ``AtariWrapper``, and the config's ``frame_stack``."""

    noop_max: int
    frame_skip: int
    screen_size: int
    terminal_on_life_loss: bool
    clip_reward: bool
    action_repeat_probability: float
    frame_stack: int


def read_preprocessing(settings: Settings) -> AtariPreprocessing | None:
    """``None`` unless the config's ``env_wrapper`` is ``AtariWrapper`` alone."""
    wrapper = settings.get("env_wrapper")
    if isinstance(wrapper, list) and len(wrapper) == 1:
        wrapper = wrapper[0]
    wrapper_kwargs: Settings = {}
    if isinstance(wrapper, dict) and len(wrapper) == 1:
        wrapper, wrapper_kwargs = next(iter(wrapper.items()))
    if isinstance(wrapper, str) and wrapper.endswith(".AtariWrapper"):
        wrapper = pkgutil.resolve_name(wrapper)
    if wrapper is not AtariWrapper:
        return None
    parameters = inspect.signature(AtariWrapper.__init__).parameters
    defaults = {name: parameters[name].default for name in parameters.keys() - {"self", "env"}}
    if description := validation.describe_unknown_names(wrapper_kwargs, defaults):
        raise UsageError(f"AtariWrapper has no argument {description}.")
    return AtariPreprocessing(**defaults | wrapper_kwargs, frame_stack=settings.get("frame_stack") or 1)


def get_frame_skip_override(settings: Settings, env_id: str) -> Settings:
    """Ids such as ALE/Pong-v5 skip frames themselves, and ``AtariWrapper`` would repeat those steps."""
    preprocessing = read_preprocessing(settings)
    if preprocessing and preprocessing.frame_skip > 1 and gym.spec(env_id).kwargs.get("frameskip") != 1:
        return {"env_kwargs": {"frameskip": 1} | settings.get("env_kwargs", {})}
    return {}


def get_ale_options(env_id: str, env_kwargs: Settings, preprocessing: AtariPreprocessing) -> Settings:
    """Arguments for ``AtariVectorEnv``. Those in ``env_kwargs`` that only the vector env has take precedence."""
    options = gym.spec(env_id).kwargs | env_kwargs
    translated = {
        "episodic_life": preprocessing.terminal_on_life_loss,
        "reward_clipping": preprocessing.clip_reward,
        "maxpool": preprocessing.frame_skip > 1,
    }
    options = translated | _get_common_options(preprocessing) | options
    options["frameskip"] = _combine_frame_skips(options, preprocessing)
    options["repeat_action_probability"] = _combine_repeat_probabilities(options, preprocessing)
    return options


def get_envpool_options(env_id: str, env_kwargs: Settings, preprocessing: AtariPreprocessing | None) -> Settings:
    """Arguments for ``envpool.make``. Those in ``env_kwargs`` that only EnvPool has take precedence."""
    options = gym.spec(env_id).kwargs | env_kwargs
    # EnvPool has one id for each game, where ALE has several.
    options["task_id"] = options.pop("game").title().replace("_", "") + "-v5"
    if preprocessing is not None:
        translated = {
            "episodic_life": preprocessing.terminal_on_life_loss,
            "reward_clip": preprocessing.clip_reward,
            "frame_skip": _combine_frame_skips(options, preprocessing),
        }
        options = translated | _get_common_options(preprocessing) | options
        options["repeat_action_probability"] = _combine_repeat_probabilities(options, preprocessing)
    elif "frameskip" in env_kwargs:
        options.setdefault("frame_skip", env_kwargs["frameskip"])
    options.pop("frameskip", None)
    if frame_limit := options.pop("max_num_frames_per_episode", None):
        options.setdefault("max_episode_steps", frame_limit // options.get("frame_skip", 4))
    return options


def _get_common_options(preprocessing: AtariPreprocessing) -> Settings:
    return {
        "img_height": preprocessing.screen_size,
        "img_width": preprocessing.screen_size,
        "stack_num": preprocessing.frame_stack,
        "noop_max": max(preprocessing.noop_max, 1),  # Both draw from range(noop_max), which must not be empty.
    }


def _combine_frame_skips(options: Settings, preprocessing: AtariPreprocessing) -> int:
    """The wrapper repeats the steps of an env that may skip frames itself."""
    env_frame_skip = options.get("frameskip", 4)
    if not isinstance(env_frame_skip, int):
        raise UsageError(
            f"A vector env cannot draw frameskip={env_frame_skip} at random. Add --env-kwargs frameskip:1, "
            "or use --vec-env dummy."
        )
    return env_frame_skip * max(preprocessing.frame_skip, 1)


def _combine_repeat_probabilities(options: Settings, preprocessing: AtariPreprocessing) -> float:
    """Either the emulator or the wrapper may repeat the previous action."""
    return 1 - (1 - options["repeat_action_probability"]) * (1 - preprocessing.action_repeat_probability)
