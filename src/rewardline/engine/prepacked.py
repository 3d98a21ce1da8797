"""Weights kept in oneDNN's own layout. A CPU otherwise repacks a matrix for every product, which for a decoding
batch costs more than half as much as the product."""

import torch
from torch import Tensor


def can_prepack(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def prepack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.rewardline.prepacked_linear(x, weight)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


# An operator of our own, because the compiler takes oneDNN's only with weights that never change.
_library = torch.library.Library("rewardline", "FRAGMENT")
_library.define("prepacked_linear(Tensor x, Tensor weight) -> Tensor")
_library.impl("prepacked_linear", _product, "CompositeExplicitAutograd")
torch.library.register_fake(
    "rewardline::prepacked_linear", lambda x, weight: x.new_empty(*x.shape[:-1], weight.shape[0])
)
