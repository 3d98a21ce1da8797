"""When two examples are the same problem, and fair samples of problems."""

import re
import unicodedata
from collections.abc import Sequence

from rewardline.types import Example, digest

# Quotes and invisible characters go; each kind of dash becomes a hyphen.
_RESPELLED = str.maketrans(
    dict.fromkeys("'\"`´‘’‚‛“”„«»‹›ʼ\u00ad\u200b\u200c\u200d\u2060\ufeff", "") | dict.fromkeys("‐‑‒–—−", "-")
)
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")
# Numbers, words and signs such as + or $, but not a sentence's punctuation.
_TOKEN = re.compile(r"\d+(?:[.,:]\d+)*|\w+|[^\w\s.,;:!?¿¡。、؟]")


def wording(example: Example) -> str:
    """The question, whatever its case and spacing. A puzzle is its numbers, in any order."""
    if "nums" in example.columns and "target" in example.columns:
        return str((example.columns["target"], sorted(example.columns["nums"])))
    return " ".join(example.question.casefold().split())


def fingerprint(example: Example) -> str:
    """The same for questions that differ only in how they are typed. Adapters and workspaces store these."""
    text = unicodedata.normalize("NFKC", wording(example).translate(_RESPELLED))
    tokens = _TOKEN.findall(_THOUSANDS_COMMA.sub("", text))
    return digest(" ".join(tokens) or text)


def sample_examples(examples: Sequence[Example], most: int | None) -> list[Example]:
    """At most this many, in their order. They are chosen by id, a hash, so a sorted file gives a fair sample."""
    if most is None or len(examples) <= most:
        return list(examples)
    by_id = sorted(range(len(examples)), key=lambda at: examples[at].id)
    return [examples[at] for at in sorted(by_id[:most])]
