"""Shards independent tasks under torchrun. The processes need a common file system.

Without torchrun there is one process, of rank 0, and nothing is communicated.
"""

import atexit
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar, cast

import torch.distributed as dist

Value = TypeVar("Value")
TIMEOUT = timedelta(days=30)  # one shard may take far longer than another


def get_rank() -> int:
    return int(os.environ.get("RANK", 0))


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def print_on_rank_zero(text: str) -> None:
    if get_rank() == 0:
        print(text, flush=True)


def shard_tasks(tasks: Sequence[Value]) -> Sequence[Value]:
    """This process's part of `tasks`. Every process must pass the same list."""
    return tasks[get_rank() :: get_world_size()]


def gather_values(value: Value) -> list[Value]:
    """Wait for all processes, and return each one's value, by rank."""
    if get_world_size() == 1:
        return [value]
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=TIMEOUT)
        atexit.register(dist.destroy_process_group)
    values: list[Value | None] = [None] * get_world_size()
    dist.all_gather_object(values, value)
    dist.barrier()  # a process that exits while gloo's thread still holds the values is aborted
    return cast(list[Value], values)


def broadcast_value(value: Value) -> Value:
    """Wait for all processes, and return the value of rank 0."""
    return gather_values(value)[0]


def wait_for_processes() -> None:
    gather_values(None)
