"""Attention over a prefix tree: FlexAttention inside a GPU's compiled layers, and block by block everywhere else.

Neither holds a score or a mask bit for every pair of nodes.
"""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rewardline.engine.backbone import Attention
from rewardline.engine.block_attention import BlockTreeAttention
from rewardline.engine.compiling import varying
from rewardline.engine.hardware import Hardware
from rewardline.engine.tree import BLOCK, Tree

TILE = 128
FIXED_NODES = 2**15
# Torch sizes its kernels for the 163 KB of shared memory of an A100. Most other cards have 99 KB.
AMPLE_SHARED_MEMORY = 160 * 1024
SMALL_KERNELS = {
    "fwd_BLOCK_M": 64, "fwd_BLOCK_N": 64, "fwd_num_stages": 2, "fwd_num_warps": 4,
    "bwd_BLOCK_M1": 32, "bwd_BLOCK_N1": 64, "bwd_BLOCK_M2": 64, "bwd_BLOCK_N2": 32, "bwd_num_stages": 2,
}  # fmt: skip


def uses_flex(hardware: Hardware, head_dim: int) -> bool:
    """Its kernels refuse heads under 16. Wider heads, and float32, need more shared memory than many cards have."""
    return hardware.is_gpu and hardware.compile and hardware.dtype == torch.bfloat16 and 16 <= head_dim <= 128


def node_multiple(hardware: Hardware, head_dim: int) -> int:
    """What to pad a tree to. FlexAttention compiles anew for a single tile, and for a last tile that is not full."""
    return 2 * TILE if uses_flex(hardware, head_dim) else BLOCK


def tree_attention(tree: Tree, hardware: Hardware, head_dim: int) -> Attention:
    return FlexTreeAttention(tree, hardware) if uses_flex(hardware, head_dim) else BlockTreeAttention(tree, hardware)


class FlexTreeAttention:
    def __init__(self, tree: Tree, hardware: Hardware) -> None:
        self.tree, self.hardware = tree, hardware
        # One length for every usual pass, so that the kernels' mask holds no size that varies.
        ends = np.pad(tree.ends, (0, -len(tree.ends) % FIXED_NODES))
        self.ends = torch.tensor(ends, dtype=torch.int32, device=hardware.device)
        partly, wholly = _visible_tiles(tree.ends)
        self.tiles = [
            varying(torch.tensor(array, device=hardware.device)[None, None].detach(), *range(2, 2 + array.ndim))
            for table in (partly, wholly, partly.T, wholly.T)
            for array in _listed(table)
        ]
        self.options = SMALL_KERNELS if _lacks_shared_memory(hardware) else None

    @functools.cached_property
    def by_blocks(self) -> BlockTreeAttention:
        return BlockTreeAttention(self.tree, self.hardware)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        # Uncompiled, FlexAttention builds the whole score matrix. Torch goes uncompiled past its limit of
        # recompilations, and around whatever it cannot trace.
        if not torch.compiler.is_compiling():
            return self.by_blocks(q, k, v, scale)
        with torch._dynamo.error_on_graph_break(True):
            mask = self.mask(len(q))
            q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
            out = flex_attention(q, k, v, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=self.options)
        return out[0].transpose(0, 1)

    def mask(self, nodes: int) -> BlockMask:
        """Made while tracing, where `nodes` is a symbol. A stored length would be compiled in."""
        ends = self.ends

        def visible(_batch: Tensor, _head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return (k <= q) & (q < ends[k])

        return BlockMask((nodes, nodes), *self.tiles, (TILE, TILE), visible)


def _visible_tiles(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[query tiles, key tiles]: where some queries see some keys but not all see all, and where all see all."""
    tiles = ends.reshape(-1, TILE)
    starts = TILE * np.arange(len(tiles))
    some = (starts <= starts[:, None]) & (starts[:, None] < tiles.max(1))
    wholly = (starts < starts[:, None]) & (starts[:, None] + TILE <= tiles.min(1))
    return some & ~wholly, wholly


def _listed(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many columns of each row are set, and the columns with those first."""
    columns = np.argsort(~table, axis=1, kind="stable")
    return table.sum(1, dtype=np.int32), np.ascontiguousarray(columns, np.int32)


def _lacks_shared_memory(hardware: Hardware) -> bool:
    if not hardware.is_gpu:
        return False
    card = torch.cuda.get_device_properties(hardware.device)
    return getattr(card, "shared_memory_per_block_optin", 0) < AMPLE_SHARED_MEMORY
