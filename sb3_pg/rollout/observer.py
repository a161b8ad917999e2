"""The events that the env loop reports."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sb3_pg.backends import Backend
from sb3_pg.data.batch import Batch
from sb3_pg.data.observations import Observations

#: The last info, the total reward and the length.
Episode = tuple[dict, float, int]


@dataclass(slots=True)
class VectorStep:
    """One step of a VecEnv, with a row for every env. A paused env keeps its observation, and has zeros otherwise."""

    obs: Observations
    starts: np.ndarray
    masks: np.ndarray | None
    lstm_states: np.ndarray | None
    actions: np.ndarray
    env_actions: np.ndarray
    new_obs: Observations
    rewards: np.ndarray
    dones: np.ndarray
    infos: Sequence[dict]
    #: The indices of the envs that stepped.
    active_envs: np.ndarray


class RolloutObserver:
    """Is notified of steps and episodes. This base class ignores them."""

    #: Whether ``notify_step`` is called.
    observes_steps = False
    #: Whether the observer may modify the policy or the env's settings.
    runs_user_code = False
    #: Whether the observer may step or reset the env.
    may_use_env = False

    def count_steps(self, count: int) -> None:
        """Called as soon as this many envs have stepped."""

    def is_step_due(self) -> bool:
        """Whether ``notify_step`` is needed for the step that was just counted, given ``observes_steps``."""
        return True

    def notify_step(self, step: VectorStep) -> bool:
        """Called before the step is stored, so that changes to its rewards count. False stops the batch."""
        return True

    def notify_episodes(self, episodes: Sequence[Episode]) -> None:
        """Called with the episodes of the batch that have just ended."""

    def notify_batch(self, batch: Batch, infos: list[dict]) -> bool:
        """Called instead of all the above with a batch that workers have collected."""
        return True

    def get_sampling_backend(self) -> Backend:
        """Called between two steps if ``runs_user_code``."""
        raise NotImplementedError

    def get_buffer_extras(self) -> tuple[object, object]:
        """The ``value`` and ``log_prob`` for a buffer's ``add``, which ``EpisodeBuffer`` ignores."""
        return None, None
