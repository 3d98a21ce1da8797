"""Keeping a model's own attention on a fused kernel.

In float32, CUDA has none for heads that share their keys, and torch then builds the whole score matrix.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from rewardline.engine.hardware import Hardware


def fused_attention(hardware: Hardware) -> AbstractContextManager[Any]:
    return RepeatedKeys() if hardware.is_gpu and hardware.dtype == torch.float32 else nullcontext()


class RepeatedKeys(TorchFunctionMode):
    """Gives each query head its own copy of the keys and values."""

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        if function is F.scaled_dot_product_attention and len(args) >= 3 and options.pop("enable_gqa", False):
            q, k, v, *others = args
            k, v = (part.repeat_interleave(q.shape[-3] // part.shape[-3], -3) for part in (k, v))
            args = (q, k, v, *others)
        return function(*args, **options)
