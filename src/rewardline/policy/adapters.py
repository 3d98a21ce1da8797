"""Putting a LoRA adapter on a model."""

from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from rewardline.config.schema import Lora
from rewardline.errors import RewardlineError

# Their fused kernels read the weight of `out_proj` directly, so PEFT refuses to adapt it.
MAMBA_TYPES = frozenset({"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"})
_ROUTERS = ("gate", "router")


def add_adapter(model: nn.Module, lora: Lora, seed: int) -> nn.Module:
    head = model.get_output_embeddings()
    layers = {name: module for name, module in model.named_modules() if module is not head}
    if isinstance(lora.target_modules, str):
        targets = _linear_layers(layers, model.config.model_type)
    else:
        targets = lora.target_modules
        for target in targets:
            if not any(name == target or name.endswith(f".{target}") for name in layers):
                raise RewardlineError(f"lora.target_modules: the model has no layer {target} that can be adapted.")
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(seed)
    try:
        return _name_targets_in_full(get_peft_model(model, config))
    except (ValueError, TypeError, AttributeError) as error:
        raise RewardlineError(
            f"LoRA cannot adapt this {model.config.model_type} model: {str(error).strip()[:300]}\n"
            "Name other layers in lora.target_modules, or set lora.enabled: false."
        ) from None


def load_adapter(model: nn.Module, folder: Path, trainable: bool) -> nn.Module:
    return _name_targets_in_full(PeftModel.from_pretrained(model, folder, is_trainable=trainable))


def has_fused_experts(model: PeftModel) -> bool:
    """PEFT rewrites the targets of such a model, and leaves this sign."""
    return getattr(model.peft_config["default"], "target_parameters", None) is not None


def _linear_layers(layers: dict[str, nn.Module], model_type: str) -> list[str]:
    """PEFT's `all-linear` would also take fused experts, and build a copy of all their weights on each pass.

    A router keeps its weights too: no loss here would keep its experts in balance.
    """
    skipped = (*_ROUTERS, "out_proj") if model_type in MAMBA_TYPES else _ROUTERS
    return [name for name, module in layers.items() if _is_linear(module) and name.rpartition(".")[2] not in skipped]


def _is_linear(module: nn.Module) -> bool:
    """A grouped layer inherits from `Linear`, but each of its outputs reads only a part of the input."""
    return isinstance(module, nn.Linear | Conv1D) and "Grouped" not in type(module).__name__


def _name_targets_in_full(model: PeftModel) -> PeftModel:
    """PEFT shortens the names. In a mixture of experts they then match more when the adapter is loaded."""
    config = model.peft_config["default"]
    if has_fused_experts(model):
        adapted = {name: m for name, m in model.get_base_model().named_modules() if isinstance(m, LoraLayer)}
        config.target_modules = {name for name, layer in adapted.items() if not isinstance(layer, ParamWrapper)}
        config.target_parameters = sorted(config.target_parameters)
    return model
