"""What a benchmark compares: named candidates from Python or YAML, or plain Zoo ids."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml
from rl_zoo3.utils import ALGOS

from sb3_pg import validation
from sb3_pg.benchmark.storage import ALTERNATIVE_DIRECTORY, get_candidate_directory
from sb3_pg.validation import UsageError
from sb3_pg.zoo import register
from sb3_pg.zoo.config import ALGORITHMS, Settings
from sb3_pg.zoo.yaml_format import ConfigLoader

BASE_CONFIGS = ("tuned", "defaults")
_ENTRY_EXAMPLE = "{algo: ppo, learning_rate: 0.001}"


@dataclass(frozen=True)
class Candidate:
    label: str
    algo: str
    #: The Zoo log directory of its runs, relative to the benchmark's.
    directory: Path
    #: How an error message names it.
    description: str
    hyperparameters: Settings = field(default_factory=dict)
    env_overrides: Mapping[str, Settings] = field(default_factory=dict)
    #: One of ``BASE_CONFIGS``, or "scaled": the entry of ``config_file`` with the scaling wrappers.
    base_config: str = "tuned"
    config_file: Path | None = None
    #: Whether ``--algos`` created it. An env that it cannot train on then fails only those runs.
    is_implicit: bool = False


class _CandidatesLoader(ConfigLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """Read the labels as text. YAML would turn 0.10 into 0.1, and ``off`` into False."""
        if isinstance(node, yaml.MappingNode):
            for key, _ in node.value:
                key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_document(node)


def load_candidates(source: Mapping[str, Mapping[str, Any]] | str | os.PathLike) -> list[Candidate]:
    """Validate a mapping from labels to entries, or a YAML file that holds one."""
    register()
    entries: object = source
    location = ""
    if isinstance(source, str | os.PathLike):
        entries = _read_yaml(Path(source))
        location = f" in {source}"
    if not isinstance(entries, Mapping) or not entries:
        raise UsageError(f"The candidates{location} must map each label to an entry such as {_ENTRY_EXAMPLE}.")
    candidates = []
    for label, entry in entries.items():
        description = f"Candidate {label!r}{location}"
        try:
            candidates.append(_parse_entry(label, entry, description))
        except ValueError as error:
            raise UsageError(f"{description}: {error}") from error
    return candidates


def _read_yaml(path: Path) -> object:
    try:
        with path.open("rb") as file:  # As bytes, so that PyYAML reads a byte-order mark.
            return yaml.load(file, _CandidatesLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read the candidates in {path}: {error}") from error


def _parse_entry(label: object, entry: object, description: str) -> Candidate:
    if not isinstance(label, str) or not label.strip():
        raise ValueError("A label must be text that is not empty.")
    hyperparameters = _validate_settings("The entry", entry)
    algo = hyperparameters.pop("algo", None)
    if not isinstance(algo, str) or algo not in ALGOS:
        problem = (
            "algo is missing" if algo is None else f"algo is {validation.describe_unknown_names([str(algo)], ALGOS)}"
        )
        raise ValueError(f"{problem}. It must be one of {', '.join(ALGOS)}.")
    base_config = hyperparameters.pop("base_config", "tuned")
    validation.validate_choice("base_config", base_config, BASE_CONFIGS)
    env_overrides = _validate_settings("env_overrides", hyperparameters.pop("env_overrides", {}))
    if unknown := validation.describe_unknown_names(env_overrides, gym.registry):
        raise ValueError(f"env_overrides names {unknown}, which is not a registered env.")
    return Candidate(
        label=label,
        algo=algo,
        directory=get_candidate_directory(label),
        description=description,
        hyperparameters=hyperparameters,
        env_overrides={
            env_id: _validate_settings(f"env_overrides[{env_id!r}]", settings)
            for env_id, settings in env_overrides.items()
        },
        base_config=base_config,
    )


def _validate_settings(name: str, settings: object) -> Settings:
    if not isinstance(settings, Mapping) or not all(isinstance(key, str) for key in settings):
        raise ValueError(f"{name} must map names to values, got {settings!r}. In YAML, indent them under it.")
    return dict(settings)


def create_implicit_candidates(
    algos: Sequence[str], hyperparameters: Settings, config_file: Path | None
) -> list[Candidate]:
    """The candidates of ``--algos``: one for each of our algorithms, and two for each of the Zoo's own."""
    argument_names = {algo: validation.get_argument_names(ALGOS[algo]) for algo in algos}
    all_argument_names = set().union(*argument_names.values())
    candidates = []
    for algo, names in argument_names.items():
        # An argument of another algorithm is left out. A misspelt name is kept, so that it is reported.
        applicable = {key: value for key, value in hyperparameters.items() if key not in all_argument_names - names}
        base_configs = ["tuned"] if algo in ALGORITHMS else ["tuned", "scaled" if config_file else "defaults"]
        for base_config in base_configs:
            is_alternative = base_config != "tuned"
            details = [base_config] * is_alternative + [f"{key}={value}" for key, value in applicable.items()]
            label = f"{algo} ({', '.join(details)})" if details else algo
            candidate = Candidate(
                label=label,
                algo=algo,
                directory=Path(ALTERNATIVE_DIRECTORY if is_alternative else ""),
                description=f"The config for {algo}",
                hyperparameters=applicable,
                base_config=base_config,
                config_file=config_file,
                is_implicit=True,
            )
            candidates.append(candidate)
    return candidates
