"""The sampler and the packed gradient pass against the plain path in float32, on a full batch of ragged rows.

In bf16 the fast path may be a few times as far from that as the plain path in bf16 is.
"""

import functools
import random
from dataclasses import replace

import numpy as np
import torch
import workloads

from gpu_parts.watch import fast_path_only
from rewardline.engine.scoring import PlainScorer, Row
from rewardline.rollout import fast_path
from rewardline.sampling.base import Continuation, Demand

MEMORY_GB = 22
GROUP = 8
FLOAT32_LIMIT = 1e-3
TIMES_ROUNDING = 4
TIMES_MEAN = 10  # for the worst token, since a mean would hide one bad row


def sampler(box, findings, precision, compile=False):
    policy = _policy(box, precision, compile)
    groups = _requests(box, policy)
    # Fewer seats than rows, so that rows wait and pages are used again.
    demand = Demand(len(groups) * GROUP * 3 // 4, GROUP, *_longest(box))
    with fast_path_only(findings, compile):
        fast = fast_path.make_sampler(policy, demand, policy.hardware.free_bytes() * 2 // 3, "the batch")
        done = list(fast.complete(groups))
        del fast
    rows = [_row(one.prompt, one.tokens) for one in done]
    found = torch.tensor([logprob for one in done for logprob in one.logprobs])
    with torch.no_grad():
        plain = {name: _score(_plain(box, name), rows)[0] for name in {"fp32", precision}}
    findings.add(rows=len(rows), tokens=len(found))
    _compare_logprobs(findings, found, plain, precision)


def gradient(box, findings, precision, compile=False):
    policy = _policy(box, precision, compile)
    with fast_path_only(findings, compile):
        logprobs, found = _score(fast_path.make_scorer(policy), _written_rows(box))
    plain = {name: _plain_gradient(box, name) for name in {"fp32", precision}}
    findings.add(rows=len(_written_rows(box)), tokens=len(logprobs))
    _compare_logprobs(findings, logprobs, {name: one[0] for name, one in plain.items()}, precision)
    exact = plain["fp32"][1]
    gap, rounding = (float((one - exact).norm() / exact.norm()) for one in (found, plain[precision][1]))
    limit = _limit(precision, rounding, fast_path.TOLERANCE[torch.bfloat16][1])
    findings.add(gradient_gap=gap, gradient_limit=limit)
    findings.require(gap <= limit, "The gradient is off the plain one.")


compiled_sampler = functools.partial(sampler, compile=True)
compiled_gradient = functools.partial(gradient, compile=True)


def _compare_logprobs(findings, found, plain, precision):
    gaps, rounding = ((one - plain["fp32"]).abs() for one in (found, plain[precision]))
    limit = _limit(precision, float(rounding.mean()), fast_path.TOLERANCE[torch.bfloat16][0])
    findings.add(gap=float(gaps.mean()), worst_gap=float(gaps.max()), limit=limit)
    findings.require(gaps.mean() <= limit, "The log-probabilities are off the plain ones.")
    findings.require(gaps.max() <= TIMES_MEAN * limit, "A token's log-probability is far off the plain one.")


def _limit(precision, rounding, most):
    return FLOAT32_LIMIT if precision == "fp32" else min(most, TIMES_ROUNDING * rounding)


@functools.cache
def _loaded(box, precision):
    runtime = box.runtime(MEMORY_GB) | {"precision": precision}
    _, _, _, policy, _ = workloads.our_setup(box.arguments(), runtime=runtime)
    generator = torch.Generator().manual_seed(0)
    for parameter in _trained(policy.model):  # a new adapter changes nothing, and half of its gradient is zero
        parameter.data.copy_(0.02 * torch.randn(parameter.shape, generator=generator))
    return policy


def _policy(box, precision, compile):
    policy = _loaded(box, precision)
    return replace(policy, hardware=replace(policy.hardware, compile=compile))


def _plain(box, precision):
    policy = _loaded(box, precision)
    return PlainScorer(policy.model, policy.hardware)


@functools.cache
def _plain_gradient(box, precision):
    return _score(_plain(box, precision), _written_rows(box))


def _trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _longest(box):
    """The tokens of a prompt and of a completion."""
    return box.size((200, 256), (70, 40))


def _requests(box, policy):
    """Prompts with a common opening, the first of one token. One row of each group is greedy."""
    rng, vocabulary = random.Random(0), range(policy.model.config.vocab_size)
    prompt_tokens, new_tokens = _longest(box)
    opening = rng.choices(vocabulary, k=9)
    lengths = [1, prompt_tokens, *(rng.randint(2, prompt_tokens) for _ in range(box.size(30, 2)))]
    prompts = [(opening + rng.choices(vocabulary, k=length))[:length] for length in lengths]
    return [
        [Continuation(prompt, rng.randint(1, new_tokens), float(member > 0), (at, member)) for member in range(GROUP)]
        for at, prompt in enumerate(prompts)
    ]


@functools.cache
def _written_rows(box):
    rng, policy = random.Random(1), _loaded(box, "fp32")
    vocabulary = range(policy.model.config.vocab_size)
    return [_row(one.prompt, rng.choices(vocabulary, k=one.limit)) for group in _requests(box, policy) for one in group]


def _row(prompt, completion):
    return Row(prompt + completion, len(prompt) + np.arange(len(completion)))


def _score(scorer, rows):
    """Log-probabilities in the rows' order and, where gradients are on, that of a sum with a weight for each row."""
    logprobs, weights = {}, np.random.default_rng(0).normal(size=len(rows))
    scorer.model.zero_grad()
    for batch in scorer.batches(rows, scorer.capacity(scorer.hardware.free_bytes() * 3 // 4)):
        lengths = [len(rows[at].scored) for at in batch]
        found = scorer([rows[at] for at in batch], 1.0)
        if torch.is_grad_enabled():
            found.backward(torch.from_numpy(np.repeat(weights[batch], lengths)).to(found))
        logprobs.update(zip(batch, found.detach().cpu().split(lengths), strict=True))
    ordered = torch.cat([logprobs[at] for at in range(len(rows))])
    if not torch.is_grad_enabled():
        return ordered, None
    return ordered, torch.cat([parameter.grad.flatten() for parameter in _trained(scorer.model)]).cpu()
