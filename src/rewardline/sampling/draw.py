"""From logits to a token, by plain temperature sampling."""

import torch
import torch.nn.functional as F
from torch import Tensor

SPAN = 128


def draw(logits: Tensor, temperature: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's token, its log-probability and the row's entropy. Temperature 0 takes the likeliest token.

    It picks a span of the vocabulary and then a token in it. A running sum over the whole vocabulary, or one
    random number per entry, would cost more than the layers of a small model.
    """
    greedy = temperature == 0
    scaled = logits.float() / torch.where(greedy, 1.0, temperature)[:, None]
    spans = F.pad(scaled.clamp(min=-1e30), (0, -logits.shape[1] % SPAN), value=-1e30).unflatten(1, (-1, SPAN))
    peaks = spans.amax(-1)
    top = peaks.amax(-1, keepdim=True)
    shifted = spans - top[:, :, None]
    weights = shifted.exp()
    masses, moments = weights.sum(-1), (weights * shifted).sum(-1)
    total = masses.sum(-1)
    span = torch.where(greedy, peaks.argmax(-1), _pick(masses, uniforms[:, 0]))
    inside = spans.gather(1, span[:, None, None].expand(-1, 1, SPAN))[:, 0] - top
    offset = torch.where(greedy, inside.argmax(-1), _pick(inside.softmax(-1), uniforms[:, 1]))
    logprob = inside.gather(1, offset[:, None])[:, 0] - total.log()
    return span * SPAN + offset, logprob, total.log() - moments.sum(-1) / total


def _pick(weights: Tensor, uniform: Tensor) -> Tensor:
    cumulative = weights.cumsum(-1)
    return (cumulative < uniform[:, None] * cumulative[:, -1:]).sum(-1)
