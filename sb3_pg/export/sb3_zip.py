"""A zip for ``PPO.load``, ``MaskablePPO.load`` or ``RecurrentPPO.load``, which has no reference to this package."""

import base64
import inspect
import io
import json
import os
import pickletools
import sys
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cloudpickle
import numpy as np
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3 import PPO
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from torch import nn

from sb3_pg import sb3_internals
from sb3_pg.export import folding, probes
from sb3_pg.export.source import ExportError, ExportSource, copy_policy
from sb3_pg.library_code import is_library_class
from sb3_pg.policies import building, introspection
from sb3_pg.policies.activation import MarkedReLU
from sb3_pg.policies.introspection import Policy
from sb3_pg.policies.maskable_lstm import get_lstm_kwargs
from sb3_pg.serialization import archive
from sb3_pg.serialization.archive import PathOrFile


def export_sb3(source: ExportSource, path: PathOrFile) -> None:
    """Nothing is written until the zip is complete and has been checked."""
    try:
        content = _create_zip(source)
    except ExportError as error:
        raise ExportError(f"This policy has no plain SB3 equivalent: {error}. Export it to ONNX instead.") from error
    with ExitStack() as stack:
        stack.enter_context(archive.open_for_writing(path)).write(content)
        if source.pickled_vec_normalize is not None and isinstance(path, (str, os.PathLike)):
            stack.enter_context(archive.atomic_write(get_statistics_path(path))).write(source.pickled_vec_normalize)


def get_statistics_path(zip_path: str | os.PathLike) -> Path:
    return Path(zip_path).with_name(f"{Path(zip_path).stem}_vecnormalize.pkl")


def get_algorithm_class(policy: Policy) -> type[OnPolicyAlgorithm]:
    if introspection.is_recurrent(policy) and introspection.is_maskable(policy):
        raise ExportError("no algorithm in SB3 or sb3-contrib supports both action masks and an LSTM")
    if introspection.is_recurrent(policy):
        return RecurrentPPO
    return MaskablePPO if introspection.is_maskable(policy) else PPO


def _create_zip(source: ExportSource) -> bytes:
    algorithm_class = get_algorithm_class(source.policy)
    folded = copy_policy(source.policy)
    folding.fold_observation_scaling(folded)
    target = _create_target(algorithm_class, source)
    _validate_structure(folded, target.policy)
    target.policy.load_state_dict(folding.get_plain_state_dict(folded))
    _validate_outputs(source.policy, target.policy)
    file = io.BytesIO()
    with _pickle_custom_classes_by_value([target.policy_class, *target.policy_kwargs.values()]):
        try:
            target.save(file)
        except Exception as error:
            raise ExportError(f"its class or its policy_kwargs cannot be pickled ({error})") from error
    _validate_references(file)
    return file.getvalue()


def _create_target(algorithm_class: type, source: ExportSource) -> OnPolicyAlgorithm:
    """An untrained model with the source's architecture, and otherwise the algorithm's defaults."""
    policy = source.policy
    uses_sde = getattr(policy, "use_sde", False)
    sde_kwargs = {"use_sde": True, "sde_sample_freq": source.sde_sample_freq} if uses_sde else {}
    target = algorithm_class(
        type(policy),
        env=None,
        gamma=source.gamma,  # The value head estimates returns with this discount.
        policy_kwargs=building.copy_containers(folding.convert_policy_kwargs(_get_policy_kwargs(source))),
        device="cpu",
        _init_setup_model=False,
        **sde_kwargs,
    )
    target.observation_space = policy.observation_space
    target.action_space = policy.action_space
    target.n_envs = 1
    target.num_timesteps = source.num_timesteps
    try:
        with torch.random.fork_rng(devices=[]):
            sb3_internals.set_up_model(target)
    except Exception as error:
        message = f"{algorithm_class.__name__} cannot create its {type(policy).__name__} ({error!r})"
        raise ExportError(message) from error
    return target


def _get_policy_kwargs(source: ExportSource) -> dict:
    """A custom class may take any arguments. Otherwise they are read from the policy, which may have been adopted."""
    policy = source.policy
    if not is_library_class(type(policy)) and source.policy_kwargs is not None:
        return source.policy_kwargs
    kwargs = sb3_internals.get_constructor_parameters(policy)
    kwargs["share_features_extractor"] = policy.share_features_extractor
    kwargs["ortho_init"] = False  # It takes seconds for wide layers, and loading overwrites the result.
    if introspection.is_recurrent(policy):
        kwargs |= get_lstm_kwargs(policy)
    # The algorithm passes these itself.
    names = inspect.signature(type(policy)).parameters.keys() - {"observation_space", "action_space", "lr_schedule"}
    return {name: value for name, value in kwargs.items() if name in names - {"use_sde"} and value is not None}


def _validate_structure(policy: Policy, target: Policy) -> None:
    """An SB3 file holds only a class, its arguments and weights, so it would lose any other change to the policy."""
    descriptions = _describe_modules(policy)
    target_descriptions = _describe_modules(target)
    for name in descriptions | target_descriptions:
        if descriptions.get(name) != target_descriptions.get(name):
            raise ExportError(
                f"{name} was changed after the policy was created, so its class and policy_kwargs do not recreate it"
            )


def _describe_modules(policy: Policy) -> dict[str, tuple]:
    descriptions = {}
    for name, module in policy.named_modules(prefix="policy", remove_duplicate=False):
        module_class = nn.ReLU if type(module) is MarkedReLU else type(module)
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        shapes = {key: tensor.shape for key, tensor in tensors if key not in folding.PACKAGE_BUFFERS}
        descriptions[name] = module_class, module.extra_repr(), shapes, introspection.has_hooks(module)
    return descriptions


def _validate_outputs(policy: Policy, target: Policy) -> None:
    rng = np.random.default_rng(0)
    obs = probes.join_subspaces(probes.sample_observations(policy, rng), policy.observation_space)
    obs_tensor, _ = policy.obs_to_tensor(obs)
    state_arguments = []
    if introspection.is_recurrent(policy):
        state = torch.from_numpy(probes.sample_lstm_state(policy, rng))
        state_arguments = [RNNStates((state, state), (state, state)), torch.zeros(probes.PROBE_COUNT)]
    target.set_training_mode(False)
    with torch.no_grad():
        actions = policy(obs_tensor, *state_arguments, deterministic=True)[0]
        flat_actions = actions.flatten(1) if actions.ndim > 2 else actions
        expected_outputs = policy.evaluate_actions(obs_tensor, flat_actions, *state_arguments)[:2]
        outputs = target.evaluate_actions(obs_tensor, flat_actions, *state_arguments)[:2]
        comparisons = [*zip(outputs, expected_outputs, strict=True)]
        if actions.is_floating_point() and not introspection.is_maskable(policy):
            comparisons.append((target(obs_tensor, *state_arguments, deterministic=True)[0], actions))
    if any(probes.find_mismatches(actual.numpy(), expected.numpy()).any() for actual, expected in comparisons):
        raise ExportError(
            "the recreated policy gives other outputs. Either the policy has state outside its weights, or the mean of "
            "an observation is so large against its spread that float32 weights cannot absorb the scaling"
        )


@contextmanager
def _pickle_custom_classes_by_value(values: list) -> Iterator[None]:
    """The module that defines a custom class probably imports this package, and the reader may not have it at all."""
    classes = [base for value in values if isinstance(value, type) for base in value.__mro__]
    names = {cls.__module__ for cls in classes if not is_library_class(cls)}
    names -= sys.stdlib_module_names | cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name in names & sys.modules.keys():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


def _validate_references(file: io.BytesIO) -> None:
    with zipfile.ZipFile(file) as zip_file:
        attributes = json.loads(zip_file.read("data"))
    for name, entry in attributes.items():
        if isinstance(entry, dict) and ":serialized:" in entry:
            for _, argument, _ in pickletools.genops(base64.b64decode(entry[":serialized:"])):
                if isinstance(argument, str) and argument.partition(".")[0] == "sb3_pg":
                    raise ExportError(f"its {name} has code that uses {argument}")
