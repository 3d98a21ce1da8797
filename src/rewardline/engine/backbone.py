"""A model's own layers, run with our attention and our linear layers.

The twin shares every tensor with the model and leaves the model as it is, so the plain path stays available.
"""

import copy
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import AttentionInterface

from rewardline.engine.compiling import compiled, varying

Attention = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""From queries, keys and values as [tokens, heads, dim], and the scale, to the output in the queries' shape."""

# Each is tested against the plain path. They embed, rotate, run their layers and normalise, with nothing between.
ARCHITECTURES = frozenset({"llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3"})


class Shape(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int

    @classmethod
    def of(cls, model: nn.Module) -> "Shape":
        """Exact for the fast path's architectures. For others it only sizes batches, so an estimate will do."""
        config = model.config.get_text_config(decoder=True)
        embedding = model.get_input_embeddings().weight

        def size(name: str, default: int) -> int:
            """A recurrent model has no heads, and some models give a size for each layer."""
            layers = config.per_layer_config if config.is_heterogeneous else [config]
            values = np.concatenate([np.ravel(getattr(layer, name, None) or 0) for layer in layers])
            return int(values.max()) if values.max() > 0 else default

        hidden, heads = size("hidden_size", embedding.shape[1]), size("num_attention_heads", 1)
        return cls(
            size("num_hidden_layers", 1),
            hidden,
            size("intermediate_size", 4 * hidden),
            heads,
            size("num_key_value_heads", heads),
            size("head_dim", hidden // heads),
            size("vocab_size", embedding.shape[0]),
        )

    @property
    def cache_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim


def why_unsupported(model: nn.Module) -> str | None:
    """What the fast path could not do exactly for this model, if anything."""
    config = model.config
    if config.model_type not in ARCHITECTURES:
        return f"the {config.model_type} architecture"
    layer_types = getattr(config, "layer_types", None)
    if set(layer_types) != {"full_attention"} if layer_types else getattr(config, "sliding_window", None):
        return "sliding-window or hybrid layers"
    if config.rope_parameters.get("rope_type") in ("dynamic", "longrope"):
        return "rotary embeddings that change with the batch"
    if getattr(config, "quantization_config", None):
        return "quantised weights"
    for adapter in getattr(model, "peft_config", {}).values():
        extras = ("modules_to_save", "lora_bias", "trainable_token_indices", "target_parameters")
        if adapter.peft_type != "LORA" or adapter.bias != "none" or any(getattr(adapter, name) for name in extras):
            return "an adapter that is more than plain LoRA"
    inside = set(model.get_decoder().layers.modules())
    if any(isinstance(m, LoraLayer) and (m.lora_variant or m not in inside) for m in model.modules()):
        return "an adapter that is more than plain LoRA"
    return None


def active_adapter(model: nn.Module) -> str | None:
    layer = next((module for module in model.modules() if isinstance(module, LoraLayer)), None)
    return None if layer is None or layer.disable_adapters else layer.active_adapters[0]


def low_rank(linear: nn.Module, adapter: str | None) -> tuple[Tensor, Tensor, float] | None:
    """An adapter's A, B and scale on this layer, if it has any."""
    if isinstance(linear, LoraLayer) and adapter in linear.lora_A:
        return linear.lora_A[adapter].weight, linear.lora_B[adapter].weight, linear.scaling[adapter]
    return None


class Backbone:
    def __init__(self, model: nn.Module, stand_ins: Callable[[list[nn.Module]], list[nn.Module]]) -> None:
        """`stand_ins` replaces linear layers; it gets those that read the same input together, in calling order."""
        decoder = model.get_decoder()
        shared: dict[int, Any] = {id(tensor): tensor for tensor in chain(decoder.parameters(), decoder.buffers())}
        for layer in decoder.layers:
            attention, mlp = layer.self_attn, layer.mlp
            for linears in (
                [attention.q_proj, attention.k_proj, attention.v_proj],
                [attention.o_proj],
                [mlp.gate_proj, mlp.up_proj],
                [mlp.down_proj],
            ):
                shared.update(zip(map(id, linears), stand_ins(linears), strict=True))
        self.decoder = copy.deepcopy(decoder, shared).eval()
        self.decoder.config._attn_implementation = "rewardline"

    def __call__(self, tokens: Tensor, positions: Tensor, attentions: list[Attention], compile: bool) -> Tensor:
        """Final hidden states of a flat run of tokens; `attentions` decides, per layer, what each token sees."""
        hidden = self.decoder.embed_tokens(tokens[None])
        if torch.is_grad_enabled() and not hidden.requires_grad:
            hidden.requires_grad_()  # so that the first layer compiles to the same graph as the others
        rotary = tuple(varying(part, 1) for part in self.decoder.rotary_emb(hidden, positions[None]))
        run = compiled(_run_layer, compile)
        for layer, attention in zip(self.decoder.layers, attentions, strict=True):
            hidden = run(layer, varying(hidden, 1), rotary, attention)
        return self.decoder.norm(hidden)[0]


def _run_layer(layer: nn.Module, hidden: Tensor, rotary: tuple[Tensor, ...], attention: Attention) -> Tensor:
    return layer.forward(hidden, position_embeddings=rotary, attention_mask=attention)


def _attend(
    _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention: Attention, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    q, k, v = (part[0].transpose(0, 1).to(v.dtype) for part in (q, k, v))
    return attention(q, k, v, scaling)[None], None


AttentionInterface.register("rewardline", _attend)
