"""Choosing between the fast path and the plain one. The fast path runs only once it has matched a plain pass."""

import gc
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from rewardline.engine.backbone import why_unsupported
from rewardline.engine.hardware import GIB, Hardware
from rewardline.engine.scoring import PackedScorer, PlainScorer, Row, Scorer
from rewardline.errors import RewardlineError
from rewardline.policy.model import Policy
from rewardline.sampling.base import Continuation, Demand, Sampler
from rewardline.sampling.fast import FastSampler
from rewardline.sampling.plain import PlainSampler

T = TypeVar("T")
# Mean gap in log-probability, and relative gap in gradient. Rounding alone gives about a fifth of these.
TOLERANCE = {torch.float32: (1e-3, 1e-2), torch.bfloat16: (0.2, 0.35)}
PROBES = [
    "A baker fills 12 trays with 8 rolls each and sells all but 5. How many rolls does she sell that morning?",
    "A baker fills 12 trays with 8 rolls each. Then 3 trays burn, so she bakes 2 more. How many are good?",
    "Name the capital of France.",
]
log = logging.getLogger(__name__)


class MismatchError(Exception):
    pass


def make_sampler(policy: Policy, demand: Demand, memory: int, setting: str) -> Sampler:
    """`setting` is what to lower if not even one row fits."""

    def prepared(sampler: Sampler) -> Sampler:
        prepare(sampler, demand, setting)
        return sampler

    def fast(hardware: Hardware) -> Sampler:
        sampler = prepared(FastSampler(policy.model, hardware, policy.chat.stop_ids, memory))
        _check_sampler(policy, sampler, demand)
        return sampler

    sampler = _first_that_matches(policy, fast)
    _announce(policy, "sampling", "fast" if sampler else "plain")
    return sampler or prepared(PlainSampler(policy.model, policy.hardware, policy.chat.stop_ids, memory))


def prepare(sampler: Sampler, demand: Demand, setting: str) -> None:
    if not sampler.prepare(demand):
        raise too_little_memory(demand.prompt_tokens + demand.new_tokens, sampler.memory, f"Lower {setting}")


def make_scorer(policy: Policy) -> Scorer:
    def fast(hardware: Hardware) -> Scorer:
        scorer = PackedScorer(policy.model, hardware)
        _check_scorer(policy, scorer)
        return scorer

    scorer = _first_that_matches(policy, fast)
    _announce(policy, "gradient", "fast" if scorer else "plain")
    return scorer or PlainScorer(policy.model, policy.hardware)


def too_little_memory(tokens: int, memory: int, advice: str) -> RewardlineError:
    return RewardlineError(
        f"One sequence of {tokens} tokens does not fit in the {max(0, memory) / GIB:.1f} GB left for it. "
        f"{advice}, choose a smaller model.name, or raise runtime.memory_gb if it is set."
    )


def _announce(policy: Policy, work: str, path: str) -> None:
    policy.paths[work] = path
    log.info(
        "%s: device %s, precision %s, %s path.", work.title(), policy.hardware.name, policy.hardware.precision, path
    )


def _first_that_matches(policy: Policy, build: Callable[[Hardware], T]) -> T | None:
    for hardware in _candidates(policy):
        try:
            return build(hardware)
        except RewardlineError:
            raise
        except Exception as error:
            path = "compiled fast path" if hardware.compile else "fast path"
            log.warning("The %s failed its check and is not used: %s", path, str(error).strip()[:400])
        gc.collect()  # the failed attempt's cache hangs in its traceback, and the next attempt needs the room
    return None


def _candidates(policy: Policy) -> Iterator[Hardware]:
    if not policy.fast:
        return
    if reason := why_unsupported(policy.model):
        log.warning("Taking the plain path, which is slower: the fast one does not handle %s.", reason)
        return
    yield policy.hardware
    if policy.hardware.compile:
        yield replace(policy.hardware, compile=False)


def _probe_tokens(policy: Policy) -> list[list[int]]:
    return [tokens[:72] for tokens in policy.chat.encode([f"{text} {text}" for text in PROBES])]


@torch.no_grad()
def _check_sampler(policy: Policy, sampler: Sampler, demand: Demand) -> None:
    # The compiler tunes its loops to the first batch that it sees, so this one is not tiny.
    groups = [
        [
            Continuation(tokens[: demand.prompt_tokens], min(4, demand.new_tokens), 1.0, (at, member))
            for member in range(demand.group_size)
        ]
        for at, tokens in enumerate((_probe_tokens(policy) * 6)[: max(3, 16 // demand.group_size)])
    ]
    list(sampler.complete(groups))
    checked = [groups[0][0], groups[0][-1], groups[1][-1], groups[-1][0]]
    rows = [Row(row.prompt + row.tokens, len(row.prompt) + np.arange(len(row.tokens))) for row in checked]
    sampled = torch.tensor([logprob for row in checked for logprob in row.logprobs])
    _compare(policy, sampled, PlainScorer(policy.model, policy.hardware)(rows, 1.0).cpu())


def _check_scorer(policy: Policy, scorer: Scorer) -> None:
    rows = [Row(tokens, np.arange(len(tokens) // 3 + 1, len(tokens))) for tokens in _probe_tokens(policy)]
    # A few parameters from every depth: the gradients of a whole model would take too much room.
    trained = [parameter for parameter in policy.model.parameters() if parameter.requires_grad]
    trained = trained[1 :: len(trained) // 32 * 2 + 1]
    results = []
    for one in (scorer, PlainScorer(policy.model, policy.hardware)):
        logprobs = one(rows, 1.0)
        gradients = torch.autograd.grad(logprobs.sum(), trained)
        results.append((logprobs.detach(), torch.cat([gradient.flatten() for gradient in gradients])))
    (fast, fast_gradient), (plain, plain_gradient) = results
    _compare(policy, fast, plain)
    gap = (fast_gradient - plain_gradient).norm() / plain_gradient.norm().clamp(min=1e-12)
    if not gap <= TOLERANCE[policy.hardware.dtype][1]:
        raise MismatchError(f"its gradient is {gap:.0%} off the plain one")


def _compare(policy: Policy, fast: Tensor, plain: Tensor) -> None:
    gap = (fast - plain).abs().mean()
    if not gap <= TOLERANCE[policy.hardware.dtype][0]:
        raise MismatchError(f"its log-probabilities are {gap:.3g} off the plain ones")
