"""Attention over a prefix tree: FlexAttention on a GPU, block by block on a CPU."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from rewardline.engine.backbone import Attention
from rewardline.engine.compiling import compiled, varying
from rewardline.engine.hardware import Hardware
from rewardline.engine.tree import BLOCK, Tree

KEY_MULTIPLE = 32  # oneDNN builds a kernel for each new shape


def tree_attention(tree: Tree, hardware: Hardware) -> Attention:
    return FlexTreeAttention(tree, hardware) if hardware.is_gpu else BlockTreeAttention(tree, hardware)


class FlexTreeAttention:
    def __init__(self, tree: Tree, hardware: Hardware) -> None:
        ends = varying(torch.from_numpy(tree.ends).to(hardware.device), 0)

        def visible(_batch: Tensor, _head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return (k <= q) & (q < ends[k])

        self.mask = compiled(create_block_mask, hardware.compile)(
            visible, None, None, len(ends), len(ends), hardware.device
        )
        self.flex = compiled(flex_attention, hardware.compile)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        flex = flex_attention if torch.compiler.is_compiling() else self.flex
        q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
        return flex(q, k, v, block_mask=self.mask, scale=scale, enable_gqa=True)[0].transpose(0, 1)


class BlockTreeAttention:
    """Each block of queries gathers the nodes that any of them sees, and masks the rest."""

    def __init__(self, tree: Tree, hardware: Hardware) -> None:
        keys, visible = [], []
        for start in range(0, len(tree.ends), BLOCK):
            queries = np.arange(start, start + BLOCK)[:, None]
            seen = np.flatnonzero(tree.ends[: start + BLOCK] > start)
            padding = -len(seen) % KEY_MULTIPLE
            keys.append(np.pad(seen, (0, padding)))
            visible.append(np.pad((seen <= queries) & (queries < tree.ends[seen]), ((0, 0), (0, padding))))
        self.keys = varying(torch.from_numpy(np.concatenate(keys)), 0)
        self.bounds = varying(torch.tensor([0, *map(len, keys)]).cumsum(0), 0)
        self.bias = varying(torch.from_numpy(np.concatenate(visible, 1)).to(hardware.dtype).log(), 1)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        # The queries of the heads that share a key head become more rows, so keys are never repeated.
        kv_heads, dim = k.shape[1:]
        folded = q.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2).contiguous()
        k, v = (part.transpose(0, 1).contiguous() for part in (k, v))
        out = _attend_blocks(folded, k, v, self.keys, self.bounds, self.bias, scale)
        return out.view(kv_heads, len(q), -1, dim).transpose(0, 1).flatten(1, 2)


def _blocks(
    q: Tensor, k: Tensor, keys: Tensor, bounds: Tensor, bias: Tensor, scale: float
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """For each block: its rows of `q`, its nodes, its queries, its keys and its attention weights."""
    repeat = q.shape[1] // k.shape[1]
    for block, (start, end) in enumerate(pairwise(bounds.tolist())):
        rows, nodes = slice(block * BLOCK * repeat, (block + 1) * BLOCK * repeat), keys[start:end]
        queries, seen = q[:, rows].contiguous(), k.index_select(1, nodes)
        scores = torch.bmm(queries, seen.mT)
        grouped = scores.view(len(q), BLOCK, repeat, -1)
        torch.add(bias[:, None, start:end], grouped, alpha=scale, out=grouped)
        yield rows, nodes, queries, seen, scores.softmax(-1)


@torch.library.custom_op("rewardline::attend_blocks", mutates_args=())
def _attend_blocks(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, bounds: Tensor, bias: Tensor, scale: float) -> Tensor:
    out = torch.empty_like(q)
    for rows, nodes, _, _, weights in _blocks(q, k, keys, bounds, bias, scale):
        out[:, rows] = torch.bmm(weights, v.index_select(1, nodes))
    return out


@torch.library.custom_op("rewardline::attend_blocks_backward", mutates_args=())
def _attend_blocks_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, bounds: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights are computed again rather than kept, so that memory grows with tokens and not their square."""
    grad_q = torch.empty_like(q)
    grad_k, grad_v = (torch.zeros(k.shape[1], len(k), k.shape[2]) for _ in "kv")
    for rows, nodes, queries, seen, weights in _blocks(q, k, keys, bounds, bias, scale):
        grad_out = grad[:, rows].contiguous()
        grad_weights = torch.bmm(grad_out, v.index_select(1, nodes).mT)
        grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, q.dtype)
        grad_q[:, rows] = torch.bmm(grad_scores, seen)
        for total, part in ((grad_k, torch.bmm(grad_scores.mT, queries)), (grad_v, torch.bmm(weights.mT, grad_out))):
            total.index_add_(0, nodes, part.transpose(0, 1).to(total.dtype, memory_format=torch.contiguous_format))
    grad_k, grad_v = (torch.empty_like(k).copy_(part.transpose(0, 1)) for part in (grad_k.mul_(scale), grad_v))
    return grad_q.mul_(scale), grad_k, grad_v


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_attend_blocks_backward(grad, *ctx.saved_tensors, ctx.scale), None, None, None, None


_attend_blocks.register_autograd(_backward, setup_context=_keep_inputs)
_attend_blocks.register_fake(lambda q, *_: torch.empty_like(q))
_attend_blocks_backward.register_fake(lambda _grad, q, k, v, *_: tuple(map(torch.empty_like, (q, k, v))))
