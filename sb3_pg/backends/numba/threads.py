"""Distributes a large batch over ``torch.get_num_threads()`` threads.

The blocks depend on the batch alone, and their results are added in order, so no result depends on the threads.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from sb3_pg.data.chunking import split_evenly

Result = TypeVar("Result")
#: A block takes at least about this many multiplications in its forward pass, to amortize the start of a thread.
MIN_BLOCK_COST = 2**24
#: Each block has a gradient of its own to add up.
MAX_BLOCKS = 16


def compute_block_size(row_cost: int, min_rows: int) -> int:
    return max(min_rows, MIN_BLOCK_COST // row_cost)


def split_into_blocks(row_count: int, size: int) -> list[slice]:
    return split_evenly(row_count, max(size, -(-row_count // MAX_BLOCKS)))


def map_in_threads(function: Callable[[slice], Result], blocks: Sequence[slice]) -> Iterator[Result]:
    """Each block's result, in order."""
    thread_count = min(len(blocks), torch.get_num_threads())
    if thread_count == 1:
        yield from map(function, blocks)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, blocks)
