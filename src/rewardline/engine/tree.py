"""Sequences packed as a prefix tree, so that what they share is computed once.

A group shares its prompt, a batch its system message, and similar completions their opening words.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

BLOCK = 64


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order, padded to whole blocks. Node q sees node k when k <= q < ends[k]."""

    tokens: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    paths: list[np.ndarray]
    """For each sequence, the node of each of its tokens."""


def grow(sequences: Sequence[list[int]], multiple: int = BLOCK) -> Tree:
    tokens: list[int] = []
    positions: list[int] = []
    path = np.empty(0, np.int64)
    paths = [path] * len(sequences)
    ends = np.arange(1, sum(map(len, sequences)) + multiple + 1)
    for index, shared in _in_order(sequences):
        sequence = sequences[index]
        paths[index] = path = np.concatenate([path[:shared], len(tokens) + np.arange(len(sequence) - shared)])
        tokens += sequence[shared:]
        positions += range(shared, len(sequence))
        ends[path] = len(tokens)
    padding = [0] * (-len(tokens) % multiple if tokens else multiple)
    return Tree(np.array(tokens + padding), np.array(positions + padding), ends[: len(tokens + padding)], paths)


def split(sequences: Sequence[list[int]], budget: int) -> list[list[int]]:
    """Indexes of the sequences, in batches whose trees have at most `budget` nodes, or hold one sequence.

    What two neighbours share is computed twice if a cut falls between them, so cuts look for the gaps between groups.
    """
    order = list(_in_order(sequences))
    batches, start = [], 0
    while start < len(order):
        end, nodes, cuts = start + 1, len(sequences[order[start][0]]), []
        while end < len(order):
            index, shared = order[end]
            if nodes >= budget // 2:
                cuts.append((shared / max(nodes, 1), -end))
            nodes += len(sequences[index]) - shared
            if nodes > budget:
                end = -min(cuts)[1] if cuts else end
                break
            end += 1
        batches.append([index for index, _ in order[start:end]])
        start = end
    return batches


def _in_order(sequences: Sequence[list[int]]) -> Iterator[tuple[int, int]]:
    """Each index in dictionary order, with how many tokens its sequence shares with the one before."""
    previous: list[int] = []
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        differences = (at for at, (a, b) in enumerate(zip(previous, sequence, strict=False)) if a != b)
        yield index, next(differences, len(previous))
        previous = sequence
