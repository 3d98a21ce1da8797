"""Decoding in plain tensor operations. Every page is attended to on its own, and a row's pages are then combined.

So rows of different lengths need no padding, and a prompt's page is read once for its whole group.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rewardline.engine.backbone import Attention
from rewardline.engine.compiling import varying
from rewardline.sampling.decoder import Burst, Decoder
from rewardline.sampling.scheduler import PAGE, Layout

MASKED = -1e30
ROW_MULTIPLE = 4  # oneDNN builds a kernel for each new shape
FEW_QUERIES = 8


class PageIndex(NamedTuple):
    readers: Tensor
    """[pages, width]: the rows that read each page."""
    fill: Tensor
    """[pages]: the tokens in each page; 0 if no running row reads it."""
    parts: Tensor
    """[rows, most pages]: where a row's results lie in [pages * width]. Page 0 stands for none."""


class CpuDecoder(Decoder):
    def tidy(self) -> None:
        self.prompts.move(*self.scheduler.prompts.compact())
        self.owns.move(*self.scheduler.owns.compact())

    def run(self, burst: Burst) -> Tensor:
        rows = len(burst.positions)
        padding = -rows % ROW_MULTIPLE

        def padded(array: np.ndarray) -> Tensor:
            return varying(torch.from_numpy(np.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1))), 0)

        owns = burst.owns
        page, offset = padded(owns.pages[np.arange(rows), owns.lengths // PAGE]), padded(owns.lengths % PAGE)
        prompt_index = _index(burst.prompts, rows + padding, self.scheduler.prompts.top)
        own_index = _index(owns._replace(lengths=owns.lengths + 1), rows + padding, self.scheduler.owns.top)
        attentions: list[Attention] = [
            _PagedAttention([varying(pool, 0) for pool in pools], prompt_index, own_index, page, offset)
            for pools in zip(self.prompts.keys, self.prompts.values, self.owns.keys, self.owns.values, strict=True)
        ]
        tokens, positions, temperature, uniforms = map(
            padded, (burst.known[0], burst.positions, burst.temperature, burst.uniforms[0])
        )
        return self.advance(tokens, positions, attentions, temperature, uniforms)[None, :rows]


def _index(layout: Layout, rows: int, pages: int) -> PageIndex:
    width = layout.readers.shape[1]
    # No size is ever 1, for which torch.compile would make another graph.
    table = np.pad(layout.pages, ((0, 0), (0, int(layout.pages.shape[1] == 1))))
    readers, fill = np.zeros((max(pages, 2), width), np.int64), np.zeros(max(pages, 2), np.int64)
    readers[table] = layout.readers.clip(0)[:, None]
    fill[table] = (layout.lengths[:, None] - PAGE * np.arange(table.shape[1])).clip(0, PAGE)
    fill[0] = 0
    parts = np.zeros((rows, table.shape[1]), np.int64)
    span, place = np.nonzero(layout.readers >= 0)
    parts[layout.readers[span, place]] = table[span] * width + place[:, None]
    return PageIndex(
        varying(torch.from_numpy(readers), 0),
        varying(torch.from_numpy(fill), 0),
        varying(torch.from_numpy(parts), 0, 1),
    )


class _PagedAttention:
    def __init__(self, pools: list[Tensor], prompts: PageIndex, owns: PageIndex, page: Tensor, offset: Tensor) -> None:
        self.pools, self.prompts, self.owns, self.page, self.offset = pools, prompts, owns, page, offset

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        prompt_keys, prompt_values, own_keys, own_values = self.pools
        own_keys[self.page, :, :, self.offset] = k
        own_values[self.page, :, self.offset] = v
        q = q.unflatten(1, (k.shape[1], -1))
        prompt_top, prompt_total, prompt_out = _read(q, prompt_keys, prompt_values, self.prompts, scale)
        own_top, own_total, own_out = _read(q, own_keys, own_values, self.owns, scale)
        top = torch.maximum(prompt_top, own_top)
        prompt_share, own_share = (prompt_top - top).exp(), (own_top - top).exp()
        out = (prompt_share * prompt_out + own_share * own_out) / (prompt_share * prompt_total + own_share * own_total)
        return out.flatten(1, 2).to(v.dtype)


def _read(q: Tensor, keys: Tensor, values: Tensor, index: PageIndex, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's highest score in this pool, and its softmax denominator and numerator relative to that."""
    pages, width = index.readers.shape
    asked = q[index.readers].transpose(1, 2).flatten(2, 3)
    scores = _product(asked, keys[:pages]) * scale
    scores = scores.masked_fill(torch.arange(PAGE) >= index.fill[:, None, None, None], MASKED)
    top = scores.amax(-1, keepdim=True)
    weights = (scores - top).exp()
    top, total, out = (
        part.unflatten(2, (width, -1))[index.parts // width, :, index.parts % width]
        for part in (top, weights.sum(-1, keepdim=True), _product(weights, values[:pages]))
    )
    highest = top.amax(1)
    share = (top - highest[:, None]).exp()
    return highest, (share * total).sum(1), (share * out).sum(1)


def _product(left: Tensor, right: Tensor) -> Tensor:
    if torch.compiler.is_compiling() and left.shape[2] <= FEW_QUERIES:
        # For so few rows, a fused loop is faster than a matrix product, which first repacks the page. Written as one
        # sum per row, it reads the page once for them all. `as_strided` keeps the making of `left` out of that loop.
        left, right = left.float().contiguous(), right.float()
        rows = left.as_strided(left.shape, left.stride()).unbind(2)
        return torch.stack([(row[..., None] * right).sum(2) for row in rows], 2)
    return (left.to(right.dtype) @ right).float()
