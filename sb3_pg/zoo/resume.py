"""What a run inherits from its ``--trained-agent``."""

import inspect
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_pg import LinearDecay, UpdateDecay
from sb3_pg.validation import UsageError
from sb3_pg.zoo import runs
from sb3_pg.zoo.config import FLAG_KEYS, Settings

#: The Zoo ignores these settings when it loads a model.
POLICY_KEYS = {"policy", "policy_kwargs"}
#: Constructor arguments that a model file does not store.
UNSAVED_KEYS = {"n_workers", "executor", "_init_setup_model"}
_SCALAR_TYPES = (str, int, float, type(None), LinearDecay, UpdateDecay)


def find_resumed_statistics(model_path: Path, env_id: str, normalize: object, is_override: bool) -> Path | None:
    """A trained model needs the normalization that it was trained under, whatever the config says now.

    :param is_override: Whether ``normalize`` comes from ``--hyperparams``.
    """
    statistics_path = runs.find_statistics(model_path, env_id)
    if statistics_path and is_override and not normalize:
        raise UsageError(f"{model_path} was trained under VecNormalize, so normalize cannot be off.")
    if normalize and not statistics_path:
        raise UsageError(
            f"normalize is set, but {model_path} has no VecNormalize statistics. If it was trained with "
            "them, resume it from its run's directory. Otherwise add --hyperparams normalize:False."
        )
    return statistics_path


def get_model_settings(model: BaseAlgorithm, parent_settings: Settings) -> Settings:
    """The settings in which a loaded model differs from its constructor's defaults.

    :param parent_settings: The config of the run that trained it, which names objects as the user wrote them.
    """
    settings = {}
    for name, parameter in inspect.signature(type(model)).parameters.items():
        if name in FLAG_KEYS | POLICY_KEYS | UNSAVED_KEYS:
            continue
        value = vars(model).get(name, parameter.default)
        if isinstance(value, dict) and not value:
            value = None
        if value != parameter.default:
            settings[name] = value if isinstance(value, _SCALAR_TYPES) else parent_settings.get(name, value)
    if parent_settings:
        return settings | {key: value for key, value in parent_settings.items() if key in POLICY_KEYS}
    aliases = {policy_class: name for name, policy_class in model.policy_aliases.items()}
    settings["policy"] = aliases.get(model.policy_class, model.policy_class)
    settings["policy_kwargs"] = model.policy_kwargs
    return settings
