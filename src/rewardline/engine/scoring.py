"""Log-probabilities of whole sequences, with gradients: the packed pass, and the plain one it must equal."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rewardline.engine import tree
from rewardline.engine.backbone import Backbone, Shape, active_adapter, low_rank
from rewardline.engine.block_attention import kept_keys
from rewardline.engine.fused_attention import fused_attention
from rewardline.engine.hardware import Hardware
from rewardline.engine.head import chunk_rows, token_logprobs
from rewardline.engine.tree_attention import node_multiple, tree_attention


class Row(NamedTuple):
    tokens: list[int]
    scored: np.ndarray
    """Positions of the tokens whose log-probability is wanted; never 0."""


class Scorer(Protocol):
    hardware: Hardware

    def capacity(self, memory: int) -> int:
        """How many tokens one gradient pass can hold in this many bytes."""

    def batches(self, rows: Sequence[Row], capacity: int) -> list[list[int]]:
        """Indexes of the rows, split into passes."""

    def __call__(self, rows: Sequence[Row], temperature: float) -> Tensor:
        """The wanted log-probabilities, row after row."""


class PackedScorer:
    """Like the model itself, it uses whichever adapter is active when it is called."""

    def __init__(self, model: nn.Module, hardware: Hardware) -> None:
        self.model, self.hardware, self.shape = model, hardware, Shape.of(model)
        self.head = model.get_output_embeddings().weight
        self.multiple = node_multiple(hardware, self.shape.head_dim)
        self.backbones: dict[str | None, Backbone] = {}

    @property
    def backbone(self) -> Backbone:
        adapter, dtype = active_adapter(self.model), self.hardware.dtype
        if adapter not in self.backbones:
            self.backbones[adapter] = Backbone(
                self.model, lambda some: [_AdaptedLinear(x, adapter, dtype) for x in some]
            )
        return self.backbones[adapter]

    def capacity(self, memory: int) -> int:
        lean = self.hardware.compile and not self.head.requires_grad
        layers = _activation_bytes(self.shape, self.hardware, lean)
        head = _logit_bytes(self.hardware, lean) * self.shape.vocabulary
        tokens = (memory - head * chunk_rows(self.hardware)) // layers
        if self.hardware.is_gpu:  # on a small card, a whole pass is shorter than a chunk of the head
            tokens = max(tokens, memory // (layers + head))
        return tokens // self.multiple * self.multiple

    def batches(self, rows: Sequence[Row], capacity: int) -> list[list[int]]:
        # A GPU wants large passes. A CPU wants them to stay in its cache, yet not to repeat long prompts.
        prompt = max(row.scored[0] for row in rows)
        wanted = 16384 if self.hardware.is_gpu else max(2048, 4 * prompt)
        return tree.split([row.tokens[:-1] for row in rows], min(capacity, wanted))

    def __call__(self, rows: Sequence[Row], temperature: float) -> Tensor:
        packed = tree.grow([row.tokens[:-1] for row in rows], self.multiple)
        nodes = np.concatenate([path[row.scored - 1] for path, row in zip(packed.paths, rows, strict=True)])
        labels = np.concatenate([np.array(row.tokens)[row.scored] for row in rows])
        pairs, pair_of = np.unique(nodes * self.shape.vocabulary + labels, return_inverse=True)
        pairs = np.pad(pairs, (0, -len(pairs) % tree.BLOCK))  # so that the head sees few shapes
        tokens, positions, nodes, labels, pair_of = (
            torch.from_numpy(array).to(self.hardware.device)
            for array in (packed.tokens, packed.positions, *divmod(pairs, self.shape.vocabulary), pair_of)
        )
        attentions = [tree_attention(packed, self.hardware, self.shape.head_dim)] * self.shape.layers
        hidden = self.backbone(tokens, positions, attentions, self.hardware.compile).index_select(0, nodes)
        return token_logprobs(hidden, self.head, labels, temperature, self.hardware).index_select(0, pair_of)


class PlainScorer:
    """The model's own forward pass on padded rows. It serves every architecture."""

    def __init__(self, model: nn.Module, hardware: Hardware) -> None:
        self.model, self.hardware, self.shape = model, hardware, Shape.of(model)

    def capacity(self, memory: int) -> int:
        return memory // (2 * _activation_bytes(self.shape, self.hardware, lean=False) + 16 * self.shape.vocabulary)

    def batches(self, rows: Sequence[Row], capacity: int) -> list[list[int]]:
        budget = min(capacity, 16384 if self.hardware.is_gpu else 2048)
        batches: list[list[int]] = []
        for index in sorted(range(len(rows)), key=lambda at: (len(rows[at].tokens), rows[at].tokens)):
            if not batches or (len(batches[-1]) + 1) * len(rows[index].tokens) > budget:
                batches.append([])
            batches[-1].append(index)
        return batches

    def __call__(self, rows: Sequence[Row], temperature: float) -> Tensor:
        device, dtype = self.hardware.device, self.hardware.dtype
        tokens = pad_sequence([torch.tensor(row.tokens) for row in rows], batch_first=True).to(device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32), fused_attention(self.hardware):
            # Padding follows every real token, so the causal mask already hides it. `eval` turns dropout off.
            training = self.model.training
            logits = self.model.eval()(input_ids=tokens, use_cache=False).logits
            self.model.train(training)
        owners = np.repeat(np.arange(len(rows)), [len(row.scored) for row in rows])
        at = torch.from_numpy(owners * tokens.shape[1] + np.concatenate([row.scored for row in rows])).to(device)
        wanted = logits.flatten(0, 1).index_select(0, at - 1).float() / temperature
        return -F.cross_entropy(wanted, tokens.flatten()[at], reduction="none")


def _activation_bytes(shape: Shape, hardware: Hardware, lean: bool) -> int:
    """What the backward pass keeps per token. Compiled layers keep about half as much."""
    per_layer = 4 * shape.intermediate + 10 * shape.hidden + 3 * (shape.heads + shape.kv_heads) * shape.head_dim
    weights = shape.heads * kept_keys(hardware)
    return (shape.layers + 2) * (per_layer * (2 if lean else 3) // 2 + weights) * hardware.dtype.itemsize


def _logit_bytes(hardware: Hardware, lean: bool) -> int:
    """Uncompiled, the softmax holds three float32 copies of the logits."""
    if not hardware.is_gpu:
        return 12
    return 2 * hardware.dtype.itemsize + (4 if lean else 12)


class _AdaptedLinear(nn.Module):
    """A linear layer and one LoRA adapter. PEFT's own layer would cast every activation to float32."""

    def __init__(self, linear: nn.Module, adapter: str | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias, self.dtype = linear.weight, linear.bias, dtype
        factors: tuple[Any, Any, float] = low_rank(linear, adapter) or (None, None, 0.0)
        self.down, self.up, self.scale = factors

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        y = F.linear(x, self.weight.to(self.dtype), None if self.bias is None else self.bias.to(self.dtype))
        if self.down is None:
            return y
        return y + F.linear(F.linear(x, self.down.to(self.dtype)), (self.up * self.scale).to(self.dtype))
