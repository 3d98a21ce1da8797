"""The weights that the sampler reads: the model's, with the adapter merged into a copy."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rewardline.engine import prepacked
from rewardline.engine.backbone import Backbone, Shape, low_rank
from rewardline.engine.hardware import Hardware


class MergedWeights:
    def __init__(self, model: nn.Module, hardware: Hardware) -> None:
        self.hardware, self.shape = hardware, Shape.of(model)
        self.backbone = Backbone(model, lambda sources: _merged_linears(sources, hardware.dtype))
        self.head = MergedLinear([model.get_output_embeddings()], hardware.dtype)
        self.refresh()

    def refresh(self) -> None:
        for module in (self.head, *self.backbone.decoder.modules()):
            if isinstance(module, MergedLinear):
                module.refresh()


def _merged_linears(sources: list[nn.Module], dtype: torch.dtype) -> list[nn.Module]:
    """Stand-ins for layers that are called in turn on one input. The first does one product for them all."""
    first = MergedLinear(sources, dtype)
    return [first, *(_Sibling(first.pending, source.bias) for source in sources[1:])]


class MergedLinear(nn.Module):
    def __init__(self, sources: list[nn.Module], dtype: torch.dtype) -> None:
        super().__init__()
        self.sources, self.dtype, self.bias = tuple(sources), dtype, sources[0].bias
        self.sizes = [len(source.weight) for source in sources]
        self.is_prepacked = prepacked.can_prepack(sources[0].weight.device, dtype)
        self.pending: list[Tensor] = []
        self.weight: Tensor | None
        self.register_buffer("weight", None)

    @torch.no_grad()
    def refresh(self) -> None:
        changes = any(source.weight.requires_grad or low_rank(source, "default") for source in self.sources)
        if self.weight is not None and not changes:
            return
        parts = [_merge(source, self.dtype) for source in self.sources]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self.is_prepacked:
            self.weight = prepacked.prepack(weight)
        elif self.weight is None:
            self.weight = weight
        else:
            self.weight.copy_(weight)  # in place, because a CUDA graph holds the address

    def forward(self, x: Tensor) -> Tensor:
        product = prepacked.linear if self.is_prepacked else F.linear
        own, *others = product(x.to(self.dtype), self.weight).split(self.sizes, -1)
        self.pending.extend(reversed(others))
        return _add_bias(own, self.bias)


class _Sibling(nn.Module):
    def __init__(self, pending: list[Tensor], bias: Tensor | None) -> None:
        super().__init__()
        self.pending, self.bias = pending, bias

    def forward(self, _x: Tensor) -> Tensor:
        return _add_bias(self.pending.pop(), self.bias)


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else (y + bias).to(y.dtype)


def _merge(source: nn.Module, dtype: torch.dtype) -> Tensor:
    weight = source.weight.detach()
    if adapter := low_rank(source, "default"):
        down, up, scale = adapter
        weight = weight.to(torch.float32, copy=True).addmm_(up.float(), down.float(), alpha=scale)
        if dtype == torch.bfloat16:
            weight = round_without_bias(weight)
    return weight.to(dtype)


def round_without_bias(weight: Tensor) -> Tensor:
    """Round float32, in place, up or down to a bf16 value, each with the chance that keeps the mean.

    Rounding to the nearest would erase an update under half a bf16 step, which is most of a young adapter.
    """
    weight.view(torch.int32).add_(_dither(weight.shape, weight.device)).bitwise_and_(-(2**16))
    return weight


@functools.cache
def _dither(shape: torch.Size, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**16, shape, generator=generator, dtype=torch.int32).to(device)
