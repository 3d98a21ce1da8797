"""Attention over a prefix tree, block by block, in plain tensor operations. It needs no compiler."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rewardline.engine.compiling import varying
from rewardline.engine.hardware import Hardware
from rewardline.engine.tree import BLOCK, Tree

KEY_MULTIPLE = 32  # oneDNN builds a kernel for each new shape
# Attention weights kept for the backward pass, per query and head. The rest are computed again, so that memory grows
# with tokens and not with their square.
KEPT_KEYS = 320
STORED_KEYS = 1024  # the same for the mask, which all layers share
BATCH_KEYS = 2048  # few enough that a batch of blocks stays in the cache
GPU_BATCH_KEYS = 16384  # a GPU wants few launches instead


def kept_keys(hardware: Hardware) -> int:
    return 0 if hardware.is_gpu else KEPT_KEYS


class BlockTreeAttention:
    """Each block of queries gathers the nodes that any of them sees, and masks the rest.

    Blocks that see equally many nodes go through each product together: one block is too little to share among threads.
    """

    def __init__(self, tree: Tree, hardware: Hardware) -> None:
        keys = []
        for start in range(0, len(tree.ends), BLOCK):
            seen = np.flatnonzero(tree.ends[: start + BLOCK] > start)
            keys.append(np.pad(seen, (0, -len(seen) % KEY_MULTIPLE)))
        widths = [len(seen) for seen in keys]
        order = sorted(range(len(keys)), key=widths.__getitem__)
        # No size is ever 1, for which torch.compile would make another graph. `blocks` steers a loop, so it stays here.
        self.blocks = varying(torch.tensor([value for at in order for value in (at, widths[at])]), 0)
        self.keys = varying(torch.from_numpy(np.concatenate([keys[at] for at in order])).to(hardware.device), 0)
        self.ends = varying(torch.tensor(tree.ends, device=hardware.device), 0)
        # Scores take the bias's type. On a GPU that is float32, as in the fused kernels that they must agree with.
        dtype = torch.float32 if hardware.is_gpu else hardware.dtype
        self.bias = varying(_stored_bias(self.blocks, self.keys, self.ends, dtype), 0)
        self.room = kept_keys(hardware)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        # The queries of the heads that share a key head become more rows, so keys are never repeated.
        kv_heads, dim = k.shape[1:]
        folded = q.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2).contiguous()
        k, v = (part.transpose(0, 1).contiguous() for part in (k, v))
        room = self.room if torch.is_grad_enabled() else 0
        out, _ = _attend_blocks(folded, k, v, self.blocks, self.keys, self.ends, self.bias, scale, room)
        return out.view(kv_heads, len(q), -1, dim).transpose(0, 1).flatten(1, 2)


class _Batch(NamedTuple):
    """Blocks of one width. Its tensors are [key heads * blocks, rows or nodes, dim]."""

    rows: int
    blocks: Tensor
    nodes: Tensor
    bias: Tensor
    kept: Tensor | None
    """Where its attention weights are kept, if there is room."""

    def own(self, q: Tensor) -> Tensor:
        return q.unflatten(1, (-1, self.rows)).index_select(1, self.blocks).flatten(0, 1)

    def seen(self, k: Tensor) -> Tensor:
        return k.index_select(1, self.nodes).view(len(k) * len(self.blocks), -1, k.shape[2])

    def store(self, whole: Tensor, own: Tensor) -> None:
        parts = own.unflatten(0, (len(whole), -1))
        if whole.device.type != "cpu":  # reading the block numbers would wait for the device
            whole.unflatten(1, (-1, self.rows)).index_copy_(1, self.blocks, parts.to(whole.dtype))
            return
        for at, block in enumerate(self.blocks.tolist()):
            whole[:, block * self.rows : (block + 1) * self.rows] = parts[:, at]

    def weigh(self, queries: Tensor, seen: Tensor, scale: float) -> Tensor:
        scores = torch.bmm(queries, seen.mT)
        grouped = scores.view(-1, len(self.blocks), BLOCK, self.rows // BLOCK, seen.shape[1])
        torch.add(self.bias, grouped, alpha=scale, out=grouped)
        return torch.softmax(scores, -1, out=self.kept)


def _runs(blocks: Tensor, device: torch.device) -> Iterator[tuple[Tensor, int, int]]:
    """The blocks of each batch, and where their keys start and end."""
    order, widths = blocks.view(-1, 2).T.contiguous()
    order, first, start = order.to(device, non_blocking=True), 0, 0
    most = BATCH_KEYS if device.type == "cpu" else GPU_BATCH_KEYS
    for width, equals in groupby(widths.tolist()):
        last = first + len(list(equals))
        while first < last:
            count = max(1, min(last - first, most // width))
            if device.type == "cpu":
                count = 1 << count.bit_length() - 1  # few shapes, as above
            yield order[first : first + count], start, start + count * width
            first, start = first + count, start + count * width


def _bias(blocks: Tensor, nodes: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """[blocks, queries, nodes]: 0 where the query sees the node, and minus infinity elsewhere."""
    queries = (blocks[:, None] * BLOCK + torch.arange(BLOCK, device=blocks.device))[:, :, None]
    seen = nodes.view(len(blocks), 1, -1)
    visible = (seen <= queries) & (queries < ends[seen])
    visible[:, :, 1:] &= seen[:, :, 1:] > 0  # after the first place, node 0 is padding
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _stored_bias(blocks: Tensor, keys: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """That of the narrowest batches, end to end, as far as there is room."""
    room = STORED_KEYS * len(ends) // BLOCK
    runs = [(some, start, end) for some, start, end in _runs(blocks, keys.device) if end <= room or start == 0]
    return torch.cat([_bias(some, keys[start:end], ends, dtype).flatten() for some, start, end in runs])


def _batches(q: Tensor, blocks: Tensor, keys: Tensor, ends: Tensor, stored: Tensor, kept: Tensor) -> Iterator[_Batch]:
    heads, rows = len(q), q.shape[1] // (len(blocks) // 2)
    for some, start, end in _runs(blocks, q.device):
        width, nodes, room = (end - start) // len(some), keys[start:end], None
        if end * heads * rows <= kept.numel():
            room = kept.view(-1)[start * heads * rows : end * heads * rows].view(-1, rows, width)
        is_stored = end * BLOCK <= len(stored)
        bias = stored[start * BLOCK : end * BLOCK] if is_stored else _bias(some, nodes, ends, q.dtype)
        yield _Batch(rows, some, nodes, bias.view(-1, BLOCK, 1, width), room)


@torch.library.custom_op("rewardline::attend_blocks", mutates_args=())
def _attend_blocks(
    q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, keys: Tensor, ends: Tensor, bias: Tensor, scale: float, room: int
) -> tuple[Tensor, Tensor]:
    out, kept = _outputs(q, room)
    q, k, v = (part.to(bias.dtype) for part in (q, k, v))
    for batch in _batches(q, blocks, keys, ends, bias, kept):
        batch.store(out, torch.bmm(batch.weigh(batch.own(q), batch.seen(k), scale), batch.seen(v)))
    return out, kept


def _outputs(q: Tensor, room: int) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), q.new_empty(*q.shape[:2], room)


@torch.library.custom_op("rewardline::attend_blocks_backward", mutates_args=())
def _attend_blocks_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor,
    blocks: Tensor, keys: Tensor, ends: Tensor, bias: Tensor, kept: Tensor, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
    grad, q, k, v = (part.to(bias.dtype) for part in (grad, q, k, v))
    heads, nodes, dim = k.shape
    # Keys' and values' gradients side by side and node by node, which is what `index_add_` is fast at.
    totals = k.new_zeros(nodes, 2, heads, dim, dtype=torch.float32)
    for batch in _batches(q, blocks, keys, ends, bias, kept):
        grad_out, queries, seen = batch.own(grad), batch.own(q), batch.seen(k)
        weights = batch.weigh(queries, seen, scale) if batch.kept is None else batch.kept
        grad_scores = torch._softmax_backward_data(torch.bmm(grad_out, batch.seen(v).mT), weights, -1, q.dtype)
        batch.store(grad_q, torch.bmm(grad_scores, seen))
        parts = totals.new_empty(len(batch.nodes), 2, heads, dim)
        for at, part in enumerate((torch.bmm(grad_scores.mT, queries), torch.bmm(weights.mT, grad_out))):
            parts[:, at] = part.view(heads, -1, dim).transpose(0, 1)
        totals.index_add_(0, batch.nodes, parts)
    grad_k.copy_((totals[:, 0] * scale).transpose(0, 1))
    grad_v.copy_(totals[:, 1].transpose(0, 1))
    return grad_q.mul_(scale), grad_k, grad_v


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, output[1])


def _backward(ctx: Any, grad: Tensor, _kept: None) -> tuple[Tensor | None, ...]:
    return *_attend_blocks_backward(grad, *ctx.saved_tensors, ctx.scale), None, None, None, None, None, None


_attend_blocks.register_autograd(_backward, setup_context=_keep_inputs)
_attend_blocks.register_fake(lambda q, *others: _outputs(q, others[-1]))
_attend_blocks_backward.register_fake(lambda _grad, q, k, v, *_: tuple(map(torch.empty_like, (q, k, v))))
