"""Token requests in, continuations out."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from torch import nn

from rewardline.engine.backbone import Shape
from rewardline.engine.hardware import Hardware


class Demand(NamedTuple):
    """The most that a sampler will be asked for; it sizes its cache from this."""

    rows: int
    group_size: int
    prompt_tokens: int
    new_tokens: int


@dataclass(eq=False)
class Continuation:
    """One row being written. Its random draws depend on its seed alone, not on the rows beside it."""

    prompt: list[int]
    limit: int
    temperature: float = 0.0
    seed: tuple[int, ...] = (0,)
    tokens: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy_sum: float = 0.0
    stop_reason: Literal["stop", "length"] | None = None
    _uniforms: np.ndarray | None = None

    def uniforms(self, start: int, count: int) -> np.ndarray:
        """For each of these token indexes, the two numbers in (0, 1] that decide it."""
        if self._uniforms is None:
            self._uniforms = 1 - np.random.default_rng(self.seed).random((self.limit, 2), np.float32)
        return self._uniforms.take(range(start, start + count), axis=0, mode="clip")

    def append(self, token: int, logprob: float, entropy: float, stop_ids: frozenset[int]) -> None:
        self.tokens.append(token)
        self.sampled.append(True)
        self.logprobs.append(logprob)
        self.entropy_sum += entropy
        if token in stop_ids:
            self.stop_reason = "stop"
        elif len(self.tokens) >= self.limit:
            self.stop_reason = "length"

    def force(self, tokens: list[int]) -> None:
        """Add tokens that the model did not choose, and let it go on. They must leave room under the limit."""
        self.tokens += tokens
        self.sampled += [False] * len(tokens)
        self.logprobs += [0.0] * len(tokens)
        self.stop_reason = None


class Sampler(ABC):
    """A row that stops keeps its place until it is released, so `force` can start its next turn."""

    def __init__(self, model: nn.Module, hardware: Hardware, stop_ids: Iterable[int], memory: int) -> None:
        self.model, self.hardware, self.stop_ids, self.memory = model, hardware, frozenset(stop_ids), memory
        self.shape = Shape.of(model)
        self.waiting: deque[list[Continuation]] = deque()

    @abstractmethod
    def prepare(self, demand: Demand) -> int:
        """Size the cache, while no row runs. Returns how many rows fit at once; 0 if not even one does."""

    def add(self, group: list[Continuation]) -> None:
        """Queue rows that have the same prompt."""
        self.waiting.append(list(group))

    @abstractmethod
    def step(self) -> list[Continuation]:
        """Advance, and return the rows that gained tokens; none means that there was nothing to do."""

    @abstractmethod
    def release(self, row: Continuation) -> None:
        """Forget a row, whether it waits, runs or has stopped."""

    def refresh(self) -> None:  # noqa: B027
        """Pick up the model's current weights."""

    def complete(self, groups: Iterable[list[Continuation]]) -> Iterator[Continuation]:
        """Run single-turn rows, yielding each as it ends."""
        left = 0
        for group in groups:
            self.add(group)
            left += len(group)
        while left:
            for row in self.step():
                if row.stop_reason:
                    self.release(row)
                    left -= 1
                    yield row

    def _withdraw(self, row: Continuation) -> None:
        groups = ([other for other in group if other is not row] for group in self.waiting)
        self.waiting = deque(group for group in groups if group)
