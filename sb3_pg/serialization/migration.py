"""Converts a file of an older format to the present one, before SB3 reads it.

A migration takes and returns the file's attributes. Those that it does not need stay encoded, as SB3 wrote them.
"""

import base64
import io
import pickle
import zipfile
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.save_util import data_to_json

from sb3_pg.history import History
from sb3_pg.optimization.schedules import UpdateDecay
from sb3_pg.policies.output_scaling import MAX_FINITE_BOUND
from sb3_pg.serialization.archive import FORMAT_VERSION

#: Format 1 pickled our classes by the modules that they were in then.
_FORMAT_1_PUBLIC_CLASSES = {("sb3_pg.schedules", "LinearDecay"), ("sb3_pg.soap", "SOAP")}
_FORMAT_1_STATE_MODULES = ("sb3_pg.baselines", "sb3_pg.step_size")
_FORMAT_2_ENT_COEF = UpdateDecay(0.04, 300, 1)
_FORMAT_2_MAX_BOUND = 1e8
_FORMAT_2_MAX_HORIZON = 200.0
_FORMAT_2_DISCOUNT_FIELDS = (
    "short_horizon",
    "long_horizon",
    "terminated_fraction",
    "batch_count",
    "growth_rate",
    "growth_factor",
)


def upgrade_archive(content: io.BytesIO, attributes: dict, custom_objects: dict) -> io.BytesIO:
    """The attributes that ``custom_objects`` replaces need not be readable."""
    if attributes["format_version"] == FORMAT_VERSION:
        return content
    if attributes["format_version"] == 1:
        attributes = _migrate_format_1(attributes, custom_objects)
    attributes = _migrate_format_2(attributes, custom_objects)
    result = io.BytesIO()
    with zipfile.ZipFile(content) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            target.writestr(name, data_to_json(attributes) if name == "data" else source.read(name))
    return result


class _StateHolder(SimpleNamespace):
    """Replaces a class of format 1 that only held state."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module in _FORMAT_1_STATE_MODULES:
            return _StateHolder
        return super().find_class("sb3_pg" if (module, name) in _FORMAT_1_PUBLIC_CLASSES else module, name)


def _get_pickle(entry: object) -> bytes:
    return base64.b64decode(entry.get(":serialized:", "")) if isinstance(entry, dict) else b""


def _decode(entry: object) -> Any:
    data = _get_pickle(entry)
    return _Unpickler(io.BytesIO(data)).load() if data else entry


def _migrate_format_1(attributes: dict, custom_objects: dict) -> dict:
    attributes = dict(attributes)

    def pop(name: str) -> Any:
        return _decode(attributes.pop(name, None))

    if custom_objects.get("baseline", attributes.get("baseline")) != attributes.get("baseline"):
        attributes.pop("_baseline", None)
    rng = pop("_rng")
    position = pop("_position")
    baseline = pop("_baseline")
    state = {
        "rng": rng.bit_generator.state if isinstance(rng, np.random.Generator) else None,
        "position": (position[0], np.zeros(len(position[0])), position[1]) if isinstance(position, tuple) else None,
        "monitored_steps": pop("_monitored_steps"),
        "mean_length": pop("_mean_episode_length"),
        "advantage_size": getattr(pop("_advantage_scale"), "size", 0.0),
        "baseline": None if baseline is None else vars(baseline),
        "under_vec_normalize": attributes.get("_last_original_obs") is not None,
    }
    attributes.pop("_used_steps", None)
    attributes.pop("_sampled_steps", None)
    for name, entry in attributes.items():
        if name not in custom_objects and b"sb3_pg" in _get_pickle(entry):
            attributes[name] = _decode(entry)
    attributes |= {"format_version": 2, "_saved_state": state, "scale_observations": False, "scale_actions": False}
    if "n_episodes" in attributes:
        min_count = 4 if attributes["algorithm"] == "REINFORCEBaseline" else 1
        attributes["n_episodes"] = attributes["n_episodes"] or max(min_count, attributes["n_envs"])
    if attributes["algorithm"] == "A2C":
        attributes["normalize_value"] = False
    return attributes


def _migrate_format_2(attributes: dict, custom_objects: dict) -> dict:
    attributes = dict(attributes)
    state = _decode(attributes["_saved_state"])
    components = {
        "advantage_scale": {"running_rms": state["advantage_size"]},
        "action_bound_penalty": {"coefficient": 0.0},
        "observation_statistics": {"weights_checksum": None},
        "batch_size": {
            "mean_episode_length": state.get("mean_length"),
            "total_step_count": state.get("steps_learned", 0),
            "ends_with_learn": False,
        },
    }
    if state.get("baseline") is not None:
        components["baseline"] = state["baseline"]
    if state.get("horizon"):
        attributes["gamma"] = None
        components["gamma"] = dict(zip(_FORMAT_2_DISCOUNT_FIELDS, state["horizon"], strict=False))
        components["gamma"] |= {"is_tested": False, "max_lower_limit": _FORMAT_2_MAX_HORIZON}
    if state.get("chooses_ent_coef"):
        attributes["ent_coef"] = _FORMAT_2_ENT_COEF
    action_space = _decode(attributes["action_space"]) if "action_space" not in custom_objects else None
    if isinstance(action_space, spaces.Box):
        bounds = np.abs([action_space.low, action_space.high]).astype(np.float64)
        if ((bounds >= _FORMAT_2_MAX_BOUND) & (bounds < MAX_FINITE_BOUND)).any():
            attributes["scale_actions"] = False  # Such actions were learned in the env's units.
    history = History()
    if "history" in state:
        history.load_state_dict(dict(zip(("returns", "lengths", "timesteps"), state["history"], strict=True)))
    attributes.pop("default_policy_kwargs", None)
    attributes["format_version"] = 3
    attributes["_saved_state"] = {
        "components": components,
        "history": history.state_dict(),
        "rng": state["rng"],
        "position": state["position"],
        "monitored_steps": state["monitored_steps"],
        "has_scaling": state.get("has_scaling", False),
        "under_vec_normalize": state["under_vec_normalize"],
    }
    return attributes
