"""What ``--optimize`` adds to a search space: fixed settings, and the config as the first trial."""

from collections.abc import Collection

import optuna
from optuna.storages.journal import JournalFileBackend
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

from sb3_pg import validation
from sb3_pg.validation import UsageError
from sb3_pg.zoo.config import ALGORITHMS, Settings, format_value
from sb3_pg.zoo.search_spaces import SAMPLERS, SEARCHED_NAMES, get_free_names, round_up_to_groups

#: A trial's user attribute with the searchable settings that it took from the config.
_CONFIG_ATTRIBUTE = "from_config"


class Search:
    """One run of ``--optimize``.

    :param settings: The config, as it is saved.
    :param fixed_names: The settings that no trial changes.
    """

    def __init__(self, algo: str, settings: Settings, fixed_names: Collection[str]) -> None:
        self.algo = algo
        self.settings = settings
        self.fixed_names = fixed_names
        self.study: optuna.Study | None = None
        self._sample_space = HYPERPARAMS_SAMPLER[algo]
        self._group_size = settings.get("group_size", 1)
        validation.validate_count("group_size", self._group_size)

    def describe_space(self) -> str:
        if self._sample_space is not SAMPLERS.get(self.algo):
            return f"Searching the space that is registered for {self.algo}."
        free_names = get_free_names(self.algo, self.fixed_names)
        kept_names = ", ".join(name for name in SEARCHED_NAMES[self.algo] if name not in free_names)
        if not free_names:
            raise UsageError(
                f"--optimize has nothing to search: your config and --hyperparams fix {kept_names}. "
                "Remove the settings that it should search."
            )
        description = f"Searching {', '.join(free_names)}."
        return f"{description} Keeping your {kept_names}." if kept_names else description

    def sample_settings(self, trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict) -> Settings:
        """The settings in which this trial differs from the config."""
        self.study = trial.study
        if self.algo in ALGORITHMS and trial.number == 0:
            changes = self._get_first_trial_changes()
        else:
            additional_args = additional_args | {"fixed_names": self.fixed_names, "group_size": self._group_size}
            changes = self._drop_fixed(self._sample_space(trial, n_actions, n_envs, additional_args))
        self._record_config(trial, self.settings | changes)
        return changes

    def get_best_settings(self, study: optuna.Study) -> Settings:
        return self.settings | self._drop_fixed(get_trial_settings(self.algo, study.best_trial))

    def _get_first_trial_changes(self) -> Settings:
        episode_count = self.settings.get("n_episodes")
        if episode_count is None or "n_episodes" in self.fixed_names:
            return {}
        # A shipped entry's count may not be a multiple of the user's group_size.
        return {"n_episodes": round_up_to_groups(episode_count, self._group_size)}

    def _drop_fixed(self, settings: Settings) -> Settings:
        return {name: value for name, value in settings.items() if name not in self.fixed_names}

    def _record_config(self, trial: optuna.Trial, settings: Settings) -> None:
        """``--trial-id`` needs these, because they are not among the trial's parameters."""
        recorded = {}
        for name in SEARCHED_NAMES.get(self.algo, ()):
            if name in settings and name not in trial.params:
                value = format_value(name, settings[name])
                if isinstance(value, (str, int, float, type(None))):  # Optuna stores JSON.
                    recorded[name] = value
        if recorded:
            trial.set_user_attr(_CONFIG_ATTRIBUTE, recorded)


def get_trial_settings(algo: str, trial: optuna.trial.FrozenTrial) -> Settings:
    sampled = HYPERPARAMS_CONVERTER[algo](trial.params) if trial.params else {}
    return trial.user_attrs.get(_CONFIG_ATTRIBUTE, {}) | sampled


def load_study(storage: str, study_name: str) -> optuna.Study:
    """The Zoo takes a ``--storage`` that ends in ``.log`` as a journal file."""
    if storage.endswith(".log"):
        journal = optuna.storages.JournalStorage(JournalFileBackend(storage))
        return optuna.load_study(study_name=study_name, storage=journal)
    return optuna.load_study(study_name=study_name, storage=storage)
