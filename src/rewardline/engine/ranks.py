"""Work shared between the processes of a data-parallel job. With one process each function is trivial."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate.utils import broadcast_object_list, gather_object

T = TypeVar("T")


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def index() -> int:
    return int(os.environ.get("RANK", 0))


def share(items: Sequence[T]) -> list[T]:
    """This process's part; `gather` puts the parts back in order."""
    return list(items[len(items) * index() // count() : len(items) * (index() + 1) // count()])


def gather(items: list[T]) -> list[T]:
    return gather_object(items) if count() > 1 else items


def on_first(work: Callable[[], T]) -> T:
    """Do the work in the first process only, and give every process its result or its exception."""
    if count() == 1:
        return work()
    outcome: list = [None, None]
    if index() == 0:
        try:
            outcome[0] = work()
        except Exception as error:
            outcome[1] = error
    result, failure = broadcast_object_list(outcome)
    if failure:
        raise failure
    return result


def average(tensors: Iterable[torch.Tensor]) -> None:
    if count() > 1:
        for pending, tensor in [(dist.all_reduce(tensor, async_op=True), tensor) for tensor in tensors]:
            pending.wait()
            tensor.div_(count())
