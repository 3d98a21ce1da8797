"""Keeping a model's own attention on a good fused kernel on a GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from rewardline.engine.hardware import Hardware


def fused_attention(hardware: Hardware) -> AbstractContextManager[Any]:
    if not hardware.is_gpu:
        return nullcontext()
    if hardware.dtype == torch.float32:
        return _RepeatedKeys()
    # Not cuDNN's, which plans anew for every shape.
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


class _RepeatedKeys(TorchFunctionMode):
    """Gives each query head its own copy of the keys and values.

    In float32, CUDA has no fused kernel for heads that share them, and torch then builds the whole score matrix.
    """

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        if function is F.scaled_dot_product_attention and len(args) >= 3 and options.pop("enable_gqa", False):
            q, k, v, *others = args
            k, v = (part.repeat_interleave(q.shape[-3] // part.shape[-3], -3) for part in (k, v))
            args = (q, k, v, *others)
        return function(*args, **options)
