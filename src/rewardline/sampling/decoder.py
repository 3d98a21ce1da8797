"""What the CPU and GPU decoders share: one token for every row."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rewardline.engine.backbone import Attention
from rewardline.engine.compiling import compiled, varying
from rewardline.sampling.cache import Pool
from rewardline.sampling.draw import draw
from rewardline.sampling.scheduler import Layout, Scheduler
from rewardline.sampling.weights import MergedWeights


class Burst(NamedTuple):
    """A few decoding steps of the running rows, which need no word from the host in between."""

    prompts: Layout
    owns: Layout
    positions: np.ndarray
    temperature: np.ndarray
    known: np.ndarray
    """[steps, rows]: the token to feed, or -1 for the one just drawn."""
    uniforms: np.ndarray


class Decoder(ABC):
    def __init__(self, weights: MergedWeights, scheduler: Scheduler) -> None:
        self.weights, self.scheduler, self.hardware, self.shape = weights, scheduler, weights.hardware, weights.shape
        self.prompts = Pool(scheduler.prompts.count, self.shape, self.hardware)
        self.owns = Pool(scheduler.owns.count, self.shape, self.hardware)

    def tidy(self) -> None:  # noqa: B027
        """Rearrange the cache, if that speeds up the next burst."""

    @abstractmethod
    def run(self, burst: Burst) -> Tensor:
        """[steps, rows, 3]: the token, its log-probability and the entropy."""

    def advance(
        self, tokens: Tensor, positions: Tensor, attentions: list[Attention], temperature: Tensor, uniforms: Tensor
    ) -> Tensor:
        logits = self.weights.head(self.weights.backbone(tokens, positions, attentions, self.hardware.compile))
        drawn = compiled(draw, self.hardware.compile)(*(varying(part, 0) for part in (logits, temperature, uniforms)))
        return torch.stack([part.float() for part in drawn], -1)  # float32 holds any token id exactly
