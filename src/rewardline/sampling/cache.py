"""Paged storage for keys and values."""

import math
import mmap

import torch
from torch import Tensor

from rewardline.engine.backbone import Shape
from rewardline.engine.hardware import Hardware
from rewardline.sampling.scheduler import PAGE


class Pool:
    """Per layer, keys as [pages, heads, dim, PAGE] and values as [pages, heads, PAGE, dim].

    Both products of attention then run along contiguous memory.
    """

    def __init__(self, pages: int, shape: Shape, hardware: Hardware) -> None:
        self.keys = [_zeros((pages, shape.kv_heads, shape.head_dim, PAGE), hardware) for _ in range(shape.layers)]
        self.values = [_zeros((pages, shape.kv_heads, PAGE, shape.head_dim), hardware) for _ in range(shape.layers)]

    def write_pages(self, layer: int, pages: Tensor, k: Tensor, v: Tensor) -> None:
        """Store whole pages, given as [pages * PAGE, heads, dim]."""
        self.keys[layer][pages] = k.unflatten(0, (-1, PAGE)).permute(0, 2, 3, 1)
        self.values[layer][pages] = v.unflatten(0, (-1, PAGE)).transpose(1, 2)

    def move(self, sources: list[int], targets: list[int]) -> None:
        if sources:
            old, new = torch.tensor(sources), torch.tensor(targets)
            for tensor in self.keys + self.values:
                tensor.index_copy_(0, new, tensor.index_select(0, old))


def _zeros(shape: tuple[int, ...], hardware: Hardware) -> Tensor:
    if hardware.is_gpu:
        return torch.zeros(shape, dtype=hardware.dtype, device=hardware.device)
    # The kernel zeroes a mapped page when it is first touched, so room that no row reaches costs nothing.
    memory = mmap.mmap(-1, math.prod(shape) * hardware.dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=hardware.dtype).view(shape).detach()
