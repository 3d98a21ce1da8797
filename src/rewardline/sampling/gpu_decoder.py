"""Decoding on a GPU: one CUDA graph per batch size, replayed for a whole burst with no word from the host."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rewardline.engine.backbone import Attention
from rewardline.engine.compiling import varying
from rewardline.sampling.base import Demand
from rewardline.sampling.decoder import Burst, Decoder
from rewardline.sampling.kernels import decode_attention
from rewardline.sampling.scheduler import Scheduler, pages_for
from rewardline.sampling.weights import MergedWeights


def bucket(rows: int) -> int:
    """The next of 8, 16, 32, 64, 128, 192, 256, 320, …: few graphs, and little padding."""
    return max(8, 1 << (rows - 1).bit_length()) if rows <= 64 else -(-rows // 64) * 64


class GpuDecoder(Decoder):
    """A graph reads and writes fixed addresses, so every input lives in a buffer made here."""

    def __init__(self, weights: MergedWeights, scheduler: Scheduler, demand: Demand) -> None:
        super().__init__(weights, scheduler)
        rows, steps = bucket(scheduler.capacity), scheduler.burst
        integers = partial(torch.zeros, dtype=torch.int64, device=self.hardware.device)
        floats = partial(torch.zeros, dtype=torch.float32, device=self.hardware.device)
        self.spans = (
            integers(rows, scheduler.group_size),
            integers(rows, max(2, pages_for(demand.prompt_tokens))),
            integers(rows),
            integers(rows, max(2, pages_for(demand.new_tokens + steps))),
            integers(rows),
        )
        self.positions, self.temperature = integers(rows), floats(rows)
        self.known, self.uniforms = integers(steps, rows), floats(steps, rows, 2)
        self.results, self.last, self.clock = floats(steps, rows, 3), integers(rows), integers(1)
        self.graphs: dict[int, Callable[[], None]] = {}
        self.graph_memory = torch.cuda.graph_pool_handle() if self.hardware.is_gpu else None

    def run(self, burst: Burst) -> Tensor:
        rows = len(burst.positions)
        size = bucket(rows)
        self._load(burst)
        if size not in self.graphs:
            self.graphs[size] = self._capture(partial(self._step, size))
            self._load(burst)  # capturing ran a step
        for _ in burst.known:
            self.graphs[size]()
        return self.results[:, :rows].cpu()

    def _load(self, burst: Burst) -> None:
        arrays = (*burst.prompts, *burst.owns[1:], burst.positions, burst.temperature, burst.known, burst.uniforms)
        buffers = (*self.spans, self.positions, self.temperature, self.known, self.uniforms)
        for buffer, array in zip(buffers, arrays, strict=True):
            padding = [(0, room - used) for room, used in zip(buffer.shape, array.shape, strict=True)]
            buffer.copy_(torch.from_numpy(np.pad(array, padding, constant_values=-(buffer is self.spans[0]))))
        self.clock.zero_()

    def _step(self, size: int) -> None:
        spans = [varying(buffer[:size].detach(), 0, *range(1, buffer.ndim)) for buffer in self.spans]
        attentions: list[Attention] = [
            _KernelAttention([*(varying(pool, 0) for pool in pools), *spans])
            for pools in zip(self.prompts.keys, self.prompts.values, self.owns.keys, self.owns.values, strict=True)
        ]
        known, uniforms = (buffer.index_select(0, self.clock)[0, :size] for buffer in (self.known, self.uniforms))
        tokens = torch.where(known < 0, self.last[:size], known)
        result = self.advance(
            tokens, self.positions[:size], attentions, self.temperature[:size].clone(), uniforms.clone()
        )
        self.results[:, :size].index_copy_(0, self.clock, result[None])
        self.last[:size] = result[:, 0].clamp(0, self.shape.vocabulary - 1).nan_to_num().long()
        for counter in (self.positions, self.spans[-1], self.clock):
            counter.add_(1)

    def _capture(self, step: Callable[[], None]) -> Callable[[], None]:
        step()  # compilation and autotuning cannot be captured
        if not self.hardware.is_gpu:  # under Triton's interpreter
            return step
        graph = torch.cuda.CUDAGraph()
        with _no_collection(), torch.cuda.graph(graph, pool=self.graph_memory, capture_error_mode="thread_local"):
            step()
        return graph.replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """The garbage may hold an earlier run's graphs, and destroying one breaks a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _KernelAttention:
    def __init__(self, cache: list[Tensor]) -> None:
        self.cache = cache

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return decode_attention(q, k, v, *self.cache, scale)
