"""Splits samples into chunks and minibatches that a policy can be evaluated on."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sb3_pg.data.batch import Samples
from sb3_pg.data.observations import Rows

#: A chunk of sequences may be padded to twice its rows, plus this many.
MAX_EXTRA_PADDING = 256


def split_evenly(row_count: int, max_size: int) -> list[slice]:
    """Slices of at most ``max_size`` rows. They are of equal size, because batch norm fails on a tiny remainder."""
    count = math.ceil(row_count / max_size)
    return [slice(index * row_count // count, (index + 1) * row_count // count) for index in range(count)]


def draw_rows(row_count: int, minibatch_count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """The row indices of each minibatch: ``size`` random ones, or all if there are no more than that."""
    if row_count <= size:
        return np.tile(np.arange(row_count), (minibatch_count, 1))
    return rng.integers(row_count, size=(minibatch_count, size))


class Chunker:
    """For feed-forward policies, which take any rows.

    :param chunk_size: The most rows in one forward pass. It bounds the memory that activations take.
    """

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def select_window(self, samples: Samples, start: int, stop: int) -> Samples:
        return samples.select(slice(start, stop))

    def split(self, samples: Samples) -> Iterator[tuple[slice, Samples]]:
        """Each chunk, with its rows in ``samples``."""
        if len(samples) <= self.chunk_size:
            return iter([(slice(None), samples)])
        return ((rows, samples.select(rows)) for rows in split_evenly(len(samples), self.chunk_size))

    def sample_minibatches(
        self, samples: Samples, count: int, size: int, rng: np.random.Generator
    ) -> Iterator[tuple[Rows, Samples]]:
        """``count`` minibatches of about ``size`` random rows, each with its rows in ``samples``."""
        if len(samples) <= size:
            return iter([(slice(None), samples)] * count)
        return self._sample_subsets(samples, count, size, rng)

    def _sample_subsets(
        self, samples: Samples, count: int, size: int, rng: np.random.Generator
    ) -> Iterator[tuple[Rows, Samples]]:
        for rows in draw_rows(len(samples), count, size, rng):
            yield rows, samples.select(rows)


class SequenceChunker(Chunker):
    """For recurrent policies, which must read each segment from its start."""

    def select_window(self, samples: Samples, start: int, stop: int) -> Samples:
        """These rows, after the earlier steps of their first segment as warm-up."""
        ends = samples.lengths.cumsum() - samples.warm_up
        stop = min(stop, len(samples))
        first, last = np.searchsorted(ends, [start, stop - 1], side="right")
        segment_start = ends[first] - samples.lengths[first]
        lengths = np.diff([segment_start, *ends[first:last], stop])
        window = samples.select(slice(segment_start + samples.warm_up, stop + samples.warm_up), lengths)
        states = None if samples.lstm_states is None else samples.lstm_states[:, :, first : last + 1]
        return replace(window, lstm_states=states, warm_up=int(start - segment_start))

    def split(self, samples: Samples) -> Iterator[tuple[slice, Samples]]:
        """Chunks of whole segments. A chunk ends before its padding would outweigh its rows."""
        start = stop = -samples.warm_up
        segment_count = 0
        max_length = 0
        for length in samples.lengths.tolist():
            padded_size = (segment_count + 1) * max(max_length, length)
            max_size = min(self.chunk_size, MAX_EXTRA_PADDING + 2 * (stop + length - start))
            if segment_count and padded_size > max_size:
                yield self._select_rows(samples, max(start, 0), stop)
                start = stop
                segment_count = 0
                max_length = 0
            stop += length
            segment_count += 1
            max_length = max(max_length, length)
        yield self._select_rows(samples, max(start, 0), stop)

    def _sample_subsets(
        self, samples: Samples, count: int, size: int, rng: np.random.Generator
    ) -> Iterator[tuple[Rows, Samples]]:
        """Whole segments, from a random one on, until they hold ``size`` rows."""
        ends = samples.lengths.cumsum()
        for start in rng.choice(ends - samples.lengths, count).tolist():
            last = min(int(np.searchsorted(ends, start + size)), len(ends) - 1)
            yield self._select_rows(samples, start, int(ends[last]))

    def _select_rows(self, samples: Samples, start: int, stop: int) -> tuple[slice, Samples]:
        return slice(start, stop), self.select_window(samples, start, stop)
