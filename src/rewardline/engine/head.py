"""Log-probabilities of given tokens, without ever holding the logits of a whole batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rewardline.engine.compiling import compiled, varying
from rewardline.engine.hardware import Hardware


def chunk_rows(hardware: Hardware) -> int:
    return 2048 if hardware.is_gpu else 256


def token_logprobs(hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, hardware: Hardware) -> Tensor:
    rows = chunk_rows(hardware)
    chunks = zip(hidden.to(hardware.dtype).split(rows), labels.split(rows), strict=True)
    if weight.requires_grad or not hidden.requires_grad:
        cast = weight.to(hardware.dtype)
        parts = [checkpoint(_logprobs, part, cast, ids, temperature, use_reentrant=False) for part, ids in chunks]
    else:
        parts = [_FrozenHead.apply(part, weight, ids, temperature, hardware.compile) for part, ids in chunks]
    return torch.cat(parts)


def _logprobs(hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float) -> Tensor:
    return -F.cross_entropy(F.linear(hidden, weight).float() / temperature, labels, reduction="none")


def _softmax(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    scaled = logits.float() * (1 / temperature)
    total = scaled.logsumexp(-1, keepdim=True)
    return (scaled - total).exp().to(logits.dtype), total


class _FrozenHead(torch.autograd.Function):
    """A token's gradient has one direction whatever the loss, so it is taken while the logits are at hand."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, compile: bool) -> Tensor:
        logits = varying(F.linear(hidden, weight), 0)
        slopes, total = compiled(_softmax, compile)(logits, temperature)
        logprobs = logits.gather(1, labels[:, None]).float() / temperature - total
        slopes.scatter_(1, labels[:, None], logprobs.expm1().to(slopes.dtype))
        ctx.save_for_backward(slopes @ weight)
        ctx.factor = -1 / temperature
        return logprobs[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (direction,) = ctx.saved_tensors
        return (ctx.factor * grad[:, None] * direction).to(direction.dtype), None, None, None, None
