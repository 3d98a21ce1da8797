"""Which rows run, and which cache pages they hold. It knows no tensors."""

import heapq
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rewardline.sampling.base import Continuation

PAGE = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False)
class Span:
    """A run of cached tokens: a prompt that a group shares, or what one row added to it."""

    reserved: int
    length: int = 0
    pages: list[int] = field(default_factory=list)
    users: int = 1


class Pages:
    """Page numbers of one pool. A span reserves its worst case up front, so a running row never lacks a page.

    Page 0 belongs to nobody: rows that only pad a batch write there.
    """

    def __init__(self, count: int) -> None:
        self.count, self.unreserved, self.top = count + 1, count, 1
        self.holes: list[int] = []
        self.spans: dict[Span, None] = {}

    def reserve(self, tokens: int, users: int = 1) -> Span:
        span = Span(pages_for(tokens), users=users)
        self.unreserved -= span.reserved
        self.spans[span] = None
        return span

    def cover(self, span: Span, tokens: int) -> None:
        while len(span.pages) * PAGE < tokens:
            span.pages.append(heapq.heappop(self.holes) if self.holes else self.top)
            self.top = max(self.top, span.pages[-1] + 1)

    def leave(self, span: Span) -> None:
        span.users -= 1
        if not span.users:
            del self.spans[span]
            self.unreserved += span.reserved
            for page in span.pages:
                heapq.heappush(self.holes, page)

    def compact(self) -> tuple[list[int], list[int]]:
        """Once holes are many, renumber the highest pages into them. Returns the moves, as from and to."""
        sources: list[int] = []
        targets: list[int] = []
        if 6 * len(self.holes) > self.top:
            self.top -= len(self.holes)
            for span in self.spans:
                for at, page in enumerate(span.pages):
                    if page >= self.top:
                        span.pages[at] = heapq.heappop(self.holes)
                        sources.append(page)
                        targets.append(span.pages[at])
            self.holes = []
        return sources, targets


class Seat(NamedTuple):
    """The prompt's last token is not in the shared span: it is the first that each row feeds."""

    prompt: Span
    own: Span


class Layout(NamedTuple):
    """Spans of one pool as arrays: who reads each (-1 for nobody), its pages and its length."""

    readers: np.ndarray
    pages: np.ndarray
    lengths: np.ndarray


class Scheduler:
    def __init__(self, rows: int, group_size: int, prompt_pages: int, own_pages: int, burst: int) -> None:
        self.capacity, self.group_size, self.burst = rows, group_size, burst
        self.prompts, self.owns = Pages(prompt_pages), Pages(own_pages)
        self.seats: dict[Continuation, Seat] = {}

    def admit(self, group: list[Continuation]) -> Span | None:
        """Seat a group if it fits, and return the span that its prompt must be written to."""
        shared = len(group[0].prompt) - 1
        if (
            len(self.seats) + len(group) > self.capacity
            or pages_for(shared) > self.prompts.unreserved
            or sum(pages_for(row.limit + self.burst) for row in group) > self.owns.unreserved
        ):
            return None
        prompt = self.prompts.reserve(shared, users=len(group))
        prompt.length = shared
        self.prompts.cover(prompt, shared)
        for row in group:
            self.seats[row] = Seat(prompt, self.owns.reserve(row.limit + self.burst))
        return prompt

    def release(self, row: Continuation) -> None:
        seat = self.seats.pop(row)
        self.prompts.leave(seat.prompt)
        self.owns.leave(seat.own)

    def plan(self, rows: list[Continuation]) -> tuple[Layout, Layout]:
        """Give the rows room for one burst, and describe the prompt spans and their own."""
        groups: dict[Span, list[int]] = {}
        owns: dict[Span, list[int]] = {}
        for at, row in enumerate(rows):
            seat = self.seats[row]
            self.owns.cover(seat.own, seat.own.length + self.burst)
            groups.setdefault(seat.prompt, []).append(at)
            owns[seat.own] = [at]
        return _layout(groups, self.group_size), _layout(owns, 1)


def _layout(readers: dict[Span, list[int]], width: int) -> Layout:
    most = max(1, *(len(span.pages) for span in readers))
    return Layout(
        np.array([rows + [-1] * (width - len(rows)) for rows in readers.values()]),
        np.array([span.pages + [0] * (most - len(span.pages)) for span in readers]),
        np.array([span.length for span in readers]),
    )
