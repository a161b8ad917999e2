"""What ``save`` and ``load`` add to SB3's. It is a part of the model, so it uses that model's private attributes."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sb3_pg import validation
from sb3_pg.export.source import ExportSource, create_source
from sb3_pg.optimization.components import UNSAVED_COMPONENTS
from sb3_pg.policies import building
from sb3_pg.policies.observation_scaling import has_scaling
from sb3_pg.rollout.loop import Position
from sb3_pg.serialization import archive, migration
from sb3_pg.serialization.archive import PathOrFile
from sb3_pg.serialization.pickled_policy import pickle_policy

EXCLUDED_ATTRIBUTES = (
    # These are saved as plain data, in ``_saved_state``.
    "_components",
    "_monitored_step_counts",
    "_position",
    "_rng",
    "_was_trained_under_vec_normalize",
    "history",
    # These are created again.
    "_backend_cache",
    "_built_objects",
    "_chooses_device",
    "_mask_warnings",
    "_memory_limit",
    "_policy_lock",
    "_session",
    # Workers belong to the machine, not to the model.
    "executor",
    "n_workers",
)
#: SB3 stores these for every algorithm, including those that do not take them.
_UNUSED_ATTRIBUTES = {"gae_lambda", "vf_coef"}


@contextmanager
def add_saved_attributes(model: Any) -> Iterator[None]:
    """SB3 saves a model's attributes, so inside this block the rest of its state is among them."""
    components = model._components.state_dict()
    normalize = model._vec_normalize_env
    saved_state = {
        "components": {name: state for name, state in components.items() if name not in UNSAVED_COMPONENTS},
        "history": model.history.state_dict(),
        "rng": model._rng.bit_generator.state,
        "position": None if model._position is None else tuple(model._position),
        "monitored_steps": model._monitored_step_counts,
        "has_scaling": has_scaling(model.policy),
        "under_vec_normalize": model._was_trained_under_vec_normalize if normalize is None else normalize.norm_obs,
    }
    temporary: dict[str, object] = {"_saved_state": saved_state}
    if building.list_objects(model.policy) != model._built_objects:
        temporary["_pickled_policy"] = pickle_policy(model.policy)
    vars(model).update(temporary, algorithm=model.algorithm, format_version=archive.FORMAT_VERSION)
    try:
        yield
    finally:
        for name in temporary:
            delattr(model, name)


def read_model_file(cls: Any, path: PathOrFile, custom_objects: dict, kwargs: dict) -> tuple[io.BytesIO, set[str]]:
    """The file in the present format, and the names of the settings that ``load`` gives other values."""
    content, attributes = archive.read_archive(path)
    archive.check_origin(path, attributes, cls.algorithm)
    known_names = validation.get_argument_names(cls) | (attributes.keys() - _UNUSED_ATTRIBUTES)
    unknown_names = validation.describe_unknown_names(kwargs, known_names)
    if unknown_names:
        raise TypeError(f"{cls.__name__} has no argument {unknown_names}.")
    replaced = custom_objects | kwargs
    changed = {name for name in ("seed", "baseline") if name in replaced and replaced[name] != attributes.get(name)}
    return migration.upgrade_archive(content, attributes, custom_objects), changed


def restore_training_state(model: Any, changed_settings: set[str]) -> None:
    """After SB3's ``load``. The saved state of a setting that has changed no longer applies."""
    state = vars(model).pop("_saved_state")
    if "baseline" in changed_settings:
        state["components"].pop("baseline", None)
    model._components.load_state_dict(state["components"])
    model.history.load_state_dict(state["history"])
    if state["rng"] is not None and "seed" not in changed_settings:
        model._rng.bit_generator.state = state["rng"]
    if state["position"] is not None and len(state["position"][0]) == model.n_envs:
        model._position = Position(*state["position"])
    model._monitored_step_counts = state["monitored_steps"]
    model._was_trained_under_vec_normalize = state["under_vec_normalize"]
    warn_if_normalization_is_missing(model)


def create_export_source(model: Any) -> ExportSource:
    if model._was_trained_under_vec_normalize and model._vec_normalize_env is None:
        warnings.warn(
            "This model was trained under VecNormalize, and has none now, so the export expects normalized "
            'observations. To export the statistics too, load it with env=VecNormalize.load("vecnormalize.pkl", env).',
            stacklevel=3,
        )
    with model._policy_lock:
        return create_source(model)


def warn_if_normalization_is_missing(model: Any) -> None:
    if model._was_trained_under_vec_normalize and model.env is not None and model._vec_normalize_env is None:
        warnings.warn(
            "This model was trained under VecNormalize, and its env now has none, so it will act wrongly. "
            'Give it the saved statistics: env = VecNormalize.load("vecnormalize.pkl", env)',
            stacklevel=3,
        )
