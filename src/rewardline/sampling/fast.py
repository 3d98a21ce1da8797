"""The fast sampler: a prompt is read once per group, and a finished row gives its place to a waiting one."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from rewardline.engine import tree
from rewardline.engine.block_attention import BlockTreeAttention
from rewardline.engine.hardware import Hardware
from rewardline.sampling.base import Continuation, Demand, Sampler
from rewardline.sampling.cpu_decoder import CpuDecoder
from rewardline.sampling.decoder import Burst, Decoder
from rewardline.sampling.scheduler import PAGE, Scheduler, Span, pages_for
from rewardline.sampling.weights import MergedWeights

GPU_BURST = 16
# Past these, a larger batch is no faster per token.
MOST_ROWS = {"cpu": 192, "cuda": 1024}
# Rows with a prompt each fill the cache fastest. Past these, they cost much memory for little speed.
MOST_GROUPS = {"cpu": 96, "cuda": 1024}
PREFILL_TOKENS = {"cpu": 1024, "cuda": 8192}


class FastSampler(Sampler):
    def __init__(
        self, model: nn.Module, hardware: Hardware, stop_ids: Iterable[int], memory: int, kernels: bool = False
    ) -> None:
        """`kernels` runs the GPU's decoder on any device, which needs Triton's interpreter on a CPU."""
        super().__init__(model, hardware, stop_ids, memory)
        self.kernels = kernels or hardware.is_gpu
        self.weights = MergedWeights(model, hardware)
        self.demand = Demand(0, 0, 0, 0)
        self.decoder: Decoder

    def prepare(self, demand: Demand) -> int:
        if demand == self.demand:
            return self.scheduler.capacity
        burst = GPU_BURST if self.kernels else 1
        prompt_pages, own_pages = pages_for(demand.prompt_tokens), pages_for(demand.new_tokens + burst)
        page_bytes = PAGE * self.shape.cache_values_per_token * self.hardware.dtype.itemsize
        row_bytes = own_pages * page_bytes + (6 if self.hardware.compile else 24) * self.shape.vocabulary
        # A prompt stays until the last row of its group ends, so waiting groups need room for spare prompts.
        spare = 1.5 if demand.group_size > 1 else 1
        size = min(demand.group_size, (self.memory - prompt_pages * page_bytes) // row_bytes)
        if size < 1:
            return 0
        device = self.hardware.device.type
        wanted = min(-(-min(demand.rows, MOST_ROWS[device]) // size), MOST_GROUPS[device])
        groups = max(1, min(wanted, int(self.memory / (spare * prompt_pages * page_bytes + size * row_bytes))))
        prompts = groups if groups * size >= demand.rows else int(spare * groups)
        self.demand = demand
        self.scheduler: Scheduler = Scheduler(
            groups * size, size, prompts * prompt_pages, groups * size * own_pages, burst
        )
        vars(self).pop("decoder", None)  # free the old cache first
        if self.kernels:
            from rewardline.sampling.gpu_decoder import GpuDecoder  # CPU builds of torch come without Triton

            self.decoder = GpuDecoder(self.weights, self.scheduler, demand)
        else:
            self.decoder = CpuDecoder(self.weights, self.scheduler)
        return self.scheduler.capacity

    def refresh(self) -> None:
        self.weights.refresh()

    def add(self, group: list[Continuation]) -> None:
        if len(group[0].prompt) > self.demand.prompt_tokens or any(r.limit > self.demand.new_tokens for r in group):
            raise ValueError(f"The request is larger than the sampler was sized for: {self.demand}.")
        size = self.scheduler.group_size
        for start in range(0, len(group), size):
            super().add(group[start : start + size])

    def release(self, row: Continuation) -> None:
        if row in self.scheduler.seats:
            self.scheduler.release(row)
        else:
            self._withdraw(row)

    @torch.no_grad()
    def step(self) -> list[Continuation]:
        self._admit()
        rows = [row for row in self.scheduler.seats if not row.stop_reason]
        if not rows:
            return rows
        self.decoder.tidy()
        results = self.decoder.run(self._plan(rows)).transpose(0, 1).tolist()
        for row, steps in zip(rows, results, strict=True):
            own = self.scheduler.seats[row].own
            for token, logprob, entropy in steps:
                own.length += 1
                if own.length > len(row.tokens):  # otherwise the next token is a forced one
                    row.append(int(token), logprob, entropy, self.stop_ids)
                    if row.stop_reason:
                        break
        return rows

    def _plan(self, rows: list[Continuation]) -> Burst:
        prompts, owns = self.scheduler.plan(rows)
        steps = self.scheduler.burst
        known, uniforms = np.full((steps, len(rows)), -1), np.empty((steps, len(rows), 2), np.float32)
        for at, (row, fed) in enumerate(zip(rows, owns.lengths.tolist(), strict=True)):
            unfed = row.tokens[fed - 1 : fed - 1 + steps] if fed else (row.prompt[-1:] + row.tokens)[:steps]
            known[: len(unfed), at] = unfed
            uniforms[:, at] = row.uniforms(fed, steps)
        positions = owns.lengths + [len(row.prompt) - 1 for row in rows]
        return Burst(prompts, owns, positions, np.array([row.temperature for row in rows], np.float32), known, uniforms)

    def _admit(self) -> None:
        # Prompts are cheaper by the batch, so a long queue waits until several seats are free.
        free = self.scheduler.capacity - len(self.scheduler.seats)
        running = any(not row.stop_reason for row in self.scheduler.seats)
        if running and len(self.waiting) > free and 12 * free < self.scheduler.capacity:
            return
        prompts, spans = [], []
        while self.waiting and (span := self.scheduler.admit(self.waiting[0])):
            prompts.append(self.waiting.popleft()[0].prompt[:-1])
            spans.append(span)
        budget = max(PREFILL_TOKENS[self.hardware.device.type], 2 * self.demand.prompt_tokens)
        for batch in tree.split(prompts, budget):
            self._prefill([prompts[at] for at in batch], [spans[at] for at in batch])

    def _prefill(self, prompts: list[list[int]], spans: list[Span]) -> None:
        packed = tree.grow(prompts)
        attention = BlockTreeAttention(packed, self.hardware)
        nodes = np.concatenate([np.pad(path, (0, -len(path) % PAGE)) for path in packed.paths])
        pages = np.array([page for span in spans for page in span.pages], np.int64)
        tokens, positions, nodes, pages = (
            torch.from_numpy(array).to(self.hardware.device)
            for array in (packed.tokens, packed.positions, nodes, pages)
        )

        def store_and_attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            self.decoder.prompts.write_pages(layer, pages, k.index_select(0, nodes), v.index_select(0, nodes))
            return attention(q, k, v, scale)

        if len(pages):
            attentions = [partial(store_and_attend, layer) for layer in range(self.shape.layers)]
            self.weights.backbone(tokens, positions, list(attentions), compile=False)
