"""Refusing a model that loads as a causal language model, but cannot be trained as one."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from rewardline.engine.hardware import Hardware
from rewardline.errors import RewardlineError
from rewardline.policy.chat import Chat
from rewardline.policy.template import said

PROBE = "One and two make three, and two more make five."
MOST_TOKENS = 12


def check_trainable(model: nn.Module, chat: Chat, hardware: Hardware, name: str) -> None:
    """One short pass, forward and backward."""
    probe, exchange = chat.encode([PROBE, chat.render([said("user", "?")]) + chat.end_of_turn])
    reason: str | None
    try:
        if max(probe + exchange) >= len(model.get_input_embeddings().weight):
            reason = "its tokenizer or chat template has tokens that its weights lack"
        else:
            reason = _fault(model, torch.tensor([probe[:MOST_TOKENS]], device=hardware.device), hardware)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = f"a trial pass fails with {type(error).__name__}: {str(error).strip()[:200]}"
    if reason:
        raise RewardlineError(
            f"model.name: {name} ({model.config.model_type}) cannot be trained, because {reason}. Choose another "
            "causal language model."
        )


def check_reloadable(model: nn.Module, name: str) -> None:
    """A whole model is saved as it was loaded, which for a multimodal one may be its text part alone."""
    if type(model.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise RewardlineError(
            f"model.name: transformers could not load {name} again after saving it whole. Set lora.enabled: true."
        )


def _fault(model: nn.Module, tokens: Tensor, hardware: Hardware) -> str | None:
    embedded: list[Tensor] = []

    def watch(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # some models scale it in place

    autocast = torch.autocast(hardware.device.type, hardware.dtype, enabled=hardware.dtype != torch.float32)
    with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad(), autocast:
        logits = model(input_ids=tokens, use_cache=False).logits
        if logits.shape[:-1] != tokens.shape:
            return "it does not predict one token at each position"
        half = tokens.shape[1] // 2
        loss = logits[0, :half].float().logsumexp(-1).sum()
    # Comparing logits would need a tolerance for rounding. The gradient of a token that is not seen is zero.
    influence = torch.autograd.grad(loss, embedded[0])[0].flatten(0, -2).abs().sum(-1)
    with torch.no_grad(), autocast:  # a model that keeps its last state would hold on to the graph
        model(input_ids=tokens, use_cache=False)
    if not (loss.isfinite() and influence.isfinite().all()):
        return "its output or its gradient is not finite"
    if influence[half:].sum() > 1e-6 * influence.sum():
        return "it is not causal: each position sees the tokens after it"
    return None
