"""Triton kernels for one decoding step over the paged cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rewardline.sampling.scheduler import PAGE


@triton.jit
def _fold_span(  # type: ignore[no-untyped-def]
    q, KEYS, VALUES, table, length, head, scale, top, total, acc,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDE: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """Fold a span's pages into a running softmax."""
    d, t = tl.arange(0, WIDE), tl.arange(0, PAGE)
    for start in range(0, length, PAGE):
        at = (tl.load(table + start // PAGE) * HEADS + head) * (PAGE * DIM)
        k = tl.load(KEYS + at + d[:, None] * PAGE + t[None, :], mask=d[:, None] < DIM, other=0.0)
        v = tl.load(VALUES + at + t[:, None] * DIM + d[None, :], mask=d[None, :] < DIM, other=0.0)
        score = tl.where((start + t < length)[None, :], tl.dot(q, k, input_precision="ieee") * scale, -1e30)
        new_top = tl.maximum(top, tl.max(score, 1))
        weight, decay = tl.exp(score - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay + tl.sum(weight, 1)
        acc = acc * decay[:, None] + tl.dot(weight.to(v.dtype), v, input_precision="ieee")
        top = new_top
    return top, total, acc


@triton.jit
def _prompt_kernel(  # type: ignore[no-untyped-def]
    Q, KEYS, VALUES, READERS, TABLE, LENGTHS, PARTIAL, LOG_TOTAL, scale, table_width,
    GROUP: tl.constexpr, HEADS: tl.constexpr, REPEAT: tl.constexpr, DIM: tl.constexpr,
    WIDE: tl.constexpr, QUERIES: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """One program per prompt and key head: the queries of the whole group read the prompt together."""
    span, head = tl.program_id(0), tl.program_id(1)
    n, d = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, WIDE)
    row = tl.load(READERS + span * GROUP + n // REPEAT, mask=n < GROUP * REPEAT, other=-1)
    query = (row * HEADS + head) * REPEAT + n % REPEAT
    at, wanted = query[:, None] * DIM + d[None, :], (row >= 0)[:, None] & (d < DIM)[None, :]
    top, total, acc = _fold_span(
        tl.load(Q + at, mask=wanted, other=0.0), KEYS, VALUES, TABLE + span * table_width, tl.load(LENGTHS + span),
        head, scale, tl.full([QUERIES], -1e30, tl.float32), tl.full([QUERIES], 1.0, tl.float32),
        tl.zeros([QUERIES, WIDE], tl.float32), HEADS, DIM, WIDE, PAGE,
    )  # fmt: skip
    tl.store(PARTIAL + at, acc / total[:, None], mask=wanted)
    tl.store(LOG_TOTAL + query, top + tl.log(total), mask=row >= 0)


@triton.jit
def _row_kernel(  # type: ignore[no-untyped-def]
    Q, K, V, KEYS, VALUES, TABLE, LENGTHS, PARTIAL, LOG_TOTAL, OUT, scale, table_width,
    HEADS: tl.constexpr, REPEAT: tl.constexpr, DIM: tl.constexpr,
    WIDE: tl.constexpr, QUERIES: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """One program per row and key head: go on from the prompt's result to the new token and the row's own pages."""
    row, head = tl.program_id(0), tl.program_id(1)
    n, d = tl.arange(0, QUERIES), tl.arange(0, WIDE)
    query = (row * HEADS + head) * REPEAT + n
    at, wanted = query[:, None] * DIM + d[None, :], (n < REPEAT)[:, None] & (d < DIM)[None, :]
    q = tl.load(Q + at, mask=wanted, other=0.0)
    k = tl.load(K + (row * HEADS + head) * DIM + d, mask=d < DIM, other=0.0)
    v = tl.load(V + (row * HEADS + head) * DIM + d, mask=d < DIM, other=0.0)
    table, length = TABLE + row * table_width, tl.load(LENGTHS + row)
    before = tl.load(LOG_TOTAL + query, mask=n < REPEAT, other=0.0)
    score = tl.sum(q.to(tl.float32) * k.to(tl.float32)[None, :], 1) * scale
    top = tl.maximum(before, score)
    old, new = tl.exp(before - top), tl.exp(score - top)
    acc = old[:, None] * tl.load(PARTIAL + at, mask=wanted, other=0.0) + new[:, None] * v.to(tl.float32)[None, :]
    top, total, acc = _fold_span(
        q, KEYS, VALUES, table, length, head, scale, top, old + new, acc, HEADS, DIM, WIDE, PAGE
    )
    tl.store(OUT + at, (acc / total[:, None]).to(OUT.dtype.element_ty), mask=wanted)
    page = (tl.load(table + length // PAGE) * HEADS + head) * (PAGE * DIM)
    tl.store(KEYS + page + d * PAGE + length % PAGE, k, mask=d < DIM)
    tl.store(VALUES + page + length % PAGE * DIM + d, v, mask=d < DIM)


@torch.library.custom_op("rewardline::decode_attention", mutates_args=("own_keys", "own_values"))
def decode_attention(
    q: Tensor, k: Tensor, v: Tensor,
    prompt_keys: Tensor, prompt_values: Tensor, own_keys: Tensor, own_values: Tensor,
    readers: Tensor, prompt_pages: Tensor, prompt_lengths: Tensor, own_pages: Tensor, own_lengths: Tensor,
    scale: float,
) -> Tensor:  # fmt: skip
    """Attend each row's query to its prompt, its own cache and its new token, and store that token."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    rows, heads, dim = k.shape
    repeat, group = q.shape[1] // heads, readers.shape[1]
    sizes = {"HEADS": heads, "REPEAT": repeat, "DIM": dim, "WIDE": _tile(dim), "PAGE": PAGE}
    # Rows that only pad the batch have no prompt and read leftovers here; they write to page 0, which nobody reads.
    partial, log_total = q.new_empty(q.shape, dtype=torch.float32), q.new_empty(q.shape[:2], dtype=torch.float32)
    out, queries = torch.empty_like(q), min(64, _tile(group * repeat))
    _prompt_kernel[(len(readers), heads, triton.cdiv(group * repeat, queries))](
        q, prompt_keys, prompt_values, readers, prompt_pages, prompt_lengths, partial, log_total,
        scale, prompt_pages.stride(0), GROUP=group, QUERIES=queries, **sizes,
    )  # fmt: skip
    _row_kernel[(rows, heads)](
        q, k, v, own_keys, own_values, own_pages, own_lengths, partial, log_total, out,
        scale, own_pages.stride(0), QUERIES=_tile(repeat), num_warps=2, num_stages=3, **sizes,
    )  # fmt: skip
    return out


def _tile(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


decode_attention.register_fake(lambda q, *_: q.new_empty(q.shape))
