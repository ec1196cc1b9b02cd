"""Read images in forked worker processes (Linux only).

Pixels are returned through anonymous shared memory. torch's own transport requires /dev/shm, which
is limited to 64 MB in a default container.
"""

import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

Key = TypeVar("Key")  # identifies one image, such as a patch's (x, y)
PREFETCH_FACTOR = 2  # blocks requested in advance from each worker


def prefetch_in_processes(
    read_block: Callable[[list[Key]], list[tuple[Key, np.ndarray]]],
    blocks: Sequence[list[Key]],
    image_shape: tuple[int, ...],
    workers: int | None = None,
) -> Iterator[list[tuple[Key, np.ndarray]]]:
    """Yield `read_block(block)` for each block in order, computed in worker processes.

    Args:
        read_block: returns at most one (key, uint8 image) pair for each key of a block.
        blocks: at least one list of keys.
        image_shape: the shape of every image.
        workers: the number of processes. The default is torch's thread count, at most 8.
    """
    workers = workers or min(8, torch.get_num_threads())
    # A ring buffer with one slot per pending block, and one for the block being copied out.
    slot_count = PREFETCH_FACTOR * workers + 1
    buffer_shape = (slot_count, max(map(len, blocks)), *image_shape)
    shared_memory = mmap.mmap(-1, math.prod(buffer_shape))
    ring_buffer = np.frombuffer(shared_memory, np.uint8).reshape(buffer_shape)

    def fill_slot(block_index: int) -> list[Key]:
        keyed_images = read_block(blocks[block_index])
        for destination, (_, image) in zip(ring_buffer[block_index % slot_count], keyed_images):
            destination[:] = image
        return [key for key, _ in keyed_images]

    loader = DataLoader(
        cast(Dataset[int], range(len(blocks))),
        batch_size=None,
        collate_fn=cast(Callable, fill_slot),  # without batching, it receives a single index
        num_workers=workers,
        prefetch_factor=PREFETCH_FACTOR,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # leaves the global random state unchanged
    )
    for block_index, keys in enumerate(loader):
        images = ring_buffer[block_index % slot_count, : len(keys)].copy()
        yield list(zip(keys, images))
