"""Schedules episodes in groups that share one ``reset(seed=...)``, each with an optional greedy episode.

The VecEnv collector, the workers and the diagnostics differ only in how they run a round of groups.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sb3_pg.data import observations
from sb3_pg.data.batch import Batch
from sb3_pg.data.observations import Observations
from sb3_pg.rollout.stop_conditions import EpisodeLimit

SEED_IGNORED_MESSAGE = (
    "Episodes from the same reset(seed=...) started differently, so the env ignores its seed, or its copies differ. "
    'Groups and baseline="greedy" need an env that calls super().reset(seed=seed) and draws from self.np_random.'
)


class EpisodeKey(NamedTuple):
    """Identifies an episode within a batch."""

    group_index: int
    #: The episode's index in its group. That of the greedy episode is ``group_size``.
    member_index: int
    is_greedy: bool


@dataclass(frozen=True)
class Round:
    """Groups that are scheduled together."""

    group_indices: range
    #: Their episodes, group after group.
    keys: list[EpisodeKey]
    #: The number of steps that the batch has from earlier rounds.
    previous_step_count: int


#: Runs a round, and returns its sampled episodes in the order of their keys, with the greedy ones as ``greedy``.
#: ``None`` stops the batch.
RoundRunner = Callable[[Round], Batch | None]


def collect_groups(
    limit: EpisodeLimit, run_round: RoundRunner, first_group_index: int = 0, validates_starts: bool = True
) -> Batch | None:
    """Run rounds until ``limit`` is met. A round's size is fixed before it starts, so long episodes are not dropped.

    :param validates_starts: False if the batch's observations and rewards are not comparable between episodes.
    """
    parts: list[Batch] = []
    episode_count = 0
    step_count = 0
    members_per_group = limit.group_size + limit.runs_greedy
    while group_count := limit.get_next_group_count(episode_count, step_count):
        start_index = first_group_index + episode_count // limit.group_size
        group_indices = range(start_index, start_index + group_count)
        keys = [
            EpisodeKey(group_index, member_index, is_greedy=member_index == limit.group_size)
            for group_index in group_indices
            for member_index in range(members_per_group)
        ]
        part = run_round(Round(group_indices, keys, step_count))
        if part is None:
            return None
        parts.append(replace(part, group_size=limit.group_size))
        episode_count += len(part.lengths)
        step_count += len(part)
    batch = Batch.join(parts)
    if validates_starts and limit.shares_starts:
        _validate_starts(batch)
    return batch


def join_episodes(keys: list[EpisodeKey], episodes: list[Batch]) -> Batch:
    """The result of a ``RoundRunner``, from one batch for each key."""
    sampled = [episode for key, episode in zip(keys, episodes, strict=True) if not key.is_greedy]
    greedy = [episode for key, episode in zip(keys, episodes, strict=True) if key.is_greedy]
    return replace(Batch.join(sampled), greedy=Batch.join(greedy) if greedy else None)


def _validate_starts(batch: Batch) -> None:
    """A group's episodes must have the same first observation, and the same reward for the same first action."""
    first_rows = batch.lengths.cumsum() - batch.lengths
    references = [(batch, first_rows[:: batch.group_size])]
    if batch.greedy is not None:
        references.append((batch.greedy, batch.greedy.lengths.cumsum() - batch.greedy.lengths))
    for reference, group_rows in references:
        reference_rows = group_rows.repeat(batch.group_size)
        validate_equal_starts(
            observations.take(batch.observations, first_rows), observations.take(reference.observations, reference_rows)
        )
        has_same_action = (batch.actions[first_rows] == reference.actions[reference_rows]).all(axis=1)
        validate_equal_starts(
            batch.rewards[first_rows[has_same_action]], reference.rewards[reference_rows[has_same_action]]
        )


def validate_equal_starts(actual: Observations, expected: Observations) -> None:
    """Raise unless these values, which come from the same seeds, are equal apart from rounding."""
    for actual_array, expected_array in zip(
        observations.get_arrays(actual), observations.get_arrays(expected), strict=True
    ):
        if not np.allclose(actual_array, expected_array, rtol=1e-5, atol=0):
            raise ValueError(SEED_IGNORED_MESSAGE)
