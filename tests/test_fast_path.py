"""The fast path against the plain one. In float32 any real difference stands far above rounding."""

import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import CPU, VOCABULARY, gradient, random_model, relative_gap
from scipy.stats import chisquare

from rewardline.config.schema import Model
from rewardline.engine import block_attention, tree
from rewardline.engine.backbone import ARCHITECTURES, why_unsupported
from rewardline.engine.block_attention import BlockTreeAttention
from rewardline.engine.hardware import has_compiler
from rewardline.engine.scoring import PackedScorer, PlainScorer, Row
from rewardline.errors import RewardlineError
from rewardline.policy.chat import Chat
from rewardline.policy.model import Policy
from rewardline.rollout import fast_path
from rewardline.sampling import weights
from rewardline.sampling.base import Continuation, Demand
from rewardline.sampling.draw import draw
from rewardline.sampling.fast import FastSampler
from rewardline.sampling.plain import PlainSampler

MEMORY = 2**30
STOPS = range(6)


def tokens(rng, fewest, most):
    return [rng.randrange(6, VOCABULARY) for _ in range(rng.randint(fewest, most))]


def ragged_rows(seed=0):
    """Groups with a shared opening, a repeated row, a row inside another, and holes where a tool spoke."""
    rng = random.Random(seed)
    opening, rows = tokens(rng, 9, 9), []
    for _ in range(3):
        prompt = opening + tokens(rng, 1, 70)
        completions = [tokens(rng, 1, 90) for _ in range(3)]
        for completion in [*completions, completions[0], completions[1][:2]]:
            scored = np.array([at for at in range(len(completion)) if at % 7 != 3])
            rows.append(Row(prompt + completion, len(prompt) + scored))
    rng.shuffle(rows)
    return rows


def sample(sampler, temperature, groups=5, size=3, rows=6, limit=45):
    rng = random.Random(1)
    prompts = [[7], *(tokens(rng, 2, 70) for _ in range(groups - 1))]
    asked = [[Continuation(p, limit, temperature, (at, n)) for n in range(size)] for at, p in enumerate(prompts)]
    assert sampler.prepare(Demand(rows, size, 70, limit))
    assert len(list(sampler.complete(asked))) == groups * size
    return [row for group in asked for row in group]


def assert_same(found, wanted):
    assert [(row.tokens, row.stop_reason) for row in found] == [(row.tokens, row.stop_reason) for row in wanted]
    for ours, plain in zip(found, wanted, strict=True):
        assert ours.logprobs == pytest.approx(plain.logprobs, abs=2e-4)
        assert ours.entropy_sum == pytest.approx(plain.entropy_sum, rel=1e-3)


def assert_same_gradient(model, hardware, rows):
    results = []
    for scorer in (PackedScorer(model, hardware), PlainScorer(model, CPU)):
        logprobs = scorer(rows, 0.7)
        (logprobs * torch.linspace(-1, 2, len(logprobs))).sum().backward()
        results.append((logprobs.detach(), gradient(model)))
    torch.testing.assert_close(results[0][0], results[1][0], atol=2e-4, rtol=0)
    assert relative_gap(results[0][1], results[1][1]) < 1e-4


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("kind", sorted(ARCHITECTURES))
def test_logprobs_and_gradients(kind, lora):
    model = random_model(kind, lora, tie_word_embeddings=kind == "qwen3")
    assert why_unsupported(model) is None
    assert_same_gradient(model, CPU, ragged_rows())


@pytest.mark.parametrize("temperature", [0.0, 0.8])
@pytest.mark.parametrize("kind", sorted(ARCHITECTURES))
def test_text_with_more_requests_than_seats(kind, temperature):
    model = random_model(kind)
    found = sample(FastSampler(model, CPU, STOPS, MEMORY), temperature)
    assert_same(found, sample(PlainSampler(model, CPU, STOPS, MEMORY), temperature))
    assert temperature == 0 or {row.stop_reason for row in found} == {"stop", "length"}


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_greedy_text_is_that_of_bare_generate(kind):
    model = random_model(kind)
    for row in sample(FastSampler(model, CPU, STOPS, MEMORY), 0.0, size=1):
        plain = model.generate(
            torch.tensor([row.prompt]), max_new_tokens=row.limit, eos_token_id=list(STOPS), pad_token_id=0
        )
        assert row.prompt + row.tokens == plain[0].tolist()


@pytest.mark.xdist_group("compiling")
def test_the_gpu_decoder_under_tritons_interpreter():
    """Compiled. The test of a new turn runs it uncompiled."""
    pytest.importorskip("triton")
    model, shape = random_model("qwen3", num_hidden_layers=1), {"groups": 3, "size": 2, "rows": 4, "limit": 36}
    found = sample(FastSampler(model, replace(CPU, compile=has_compiler()), [1, 2], MEMORY, kernels=True), 0.8, **shape)
    assert_same(found, sample(PlainSampler(model, CPU, [1, 2], MEMORY), 0.8, **shape))
    assert max(len(row.tokens) for row in found) > 32, "a row must cross a page"


def test_the_kernels_compile_for_gpus_and_fit_their_shared_memory(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    lines = subprocess.check_output([sys.executable, Path(__file__).with_name("compile_kernels.py")]).splitlines()
    sizes = [tuple(map(int, line.split())) for line in lines]
    assert len(sizes) == 6 and all(binary > 0 and shared <= 64 * 1024 for binary, shared in sizes)


@pytest.mark.parametrize("kept_keys", [0, 100])
def test_attention_weights_and_masks_past_the_room_kept_for_them_are_computed_again(monkeypatch, kept_keys):
    monkeypatch.setattr(block_attention, "KEPT_KEYS", kept_keys)
    monkeypatch.setattr(block_attention, "STORED_KEYS", kept_keys)
    monkeypatch.setattr(block_attention, "BATCH_KEYS", 300)
    assert_same_gradient(random_model("llama"), CPU, ragged_rows())


def test_passes_are_cut_between_groups():
    rows = [[group] * 20 + [member] * 10 for group in range(3) for member in range(10, 14)]
    assert tree.split(rows, 100) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


@pytest.mark.skipif(not has_compiler(), reason="needs g++")
@pytest.mark.xdist_group("compiling")
def test_compiled_layers_match_and_do_not_recompile():
    model, hardware = random_model("qwen2"), replace(CPU, compile=True)
    sampler, plain = FastSampler(model, hardware, STOPS, MEMORY), PlainSampler(model, CPU, STOPS, MEMORY)
    assert_same(sample(sampler, 0.8), sample(plain, 0.8))
    assert_same_gradient(model, hardware, ragged_rows())
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same(sample(sampler, 1.0, groups=9, rows=21, limit=70), sample(plain, 1.0, groups=9, limit=70))
        assert_same_gradient(model, hardware, ragged_rows(1)[:7])


@pytest.mark.parametrize("kernels", [False, True])
def test_a_new_turn_continues_from_the_cache(kernels):
    model = random_model("llama", num_hidden_layers=1)
    fast, results = FastSampler(model, CPU, range(30), MEMORY, kernels), []
    for sampler in (fast, PlainSampler(model, CPU, range(30), MEMORY)):
        sampler.prepare(Demand(2, 2, 8, 60))
        sampler.add(rows := [Continuation([40, 41, 42], 60, 1.0, (seed,)) for seed in range(2)])
        while moved := sampler.step():
            for row in moved:
                if row.stop_reason == "stop" and all(row.sampled):
                    row.force([50, 51, 52, 53, 54])
        results.append(rows)
    assert_same(*results)
    assert all(row.sampled.count(False) == 5 and row.sampled[-1] for row in results[0])
    assert [seat.own.length for seat in fast.scheduler.seats.values()] == [len(row.tokens) for row in results[0]]


def test_draws_follow_the_softmax():
    torch.manual_seed(0)
    logits, count = torch.randn(300), 60_000
    drawn, logprobs, entropy = draw(logits.expand(count, -1), torch.full([count], 1.3), 1 - torch.rand(count, 2))
    wanted = torch.distributions.Categorical(logits=logits.double() / 1.3)
    assert chisquare(drawn.bincount(minlength=300), wanted.probs * count).pvalue > 0.01
    torch.testing.assert_close(logprobs, wanted.log_prob(drawn).float())
    assert float(entropy[0]) == pytest.approx(float(wanted.entropy()), rel=1e-5)


@pytest.mark.parametrize("size", [1e-4, 1e-5])
def test_a_young_adapter_survives_merging_in_bf16(size):
    torch.manual_seed(0)
    base, update = (0.2 * torch.randn(1024, 1024)).bfloat16().float(), size * torch.randn(1024, 1024)

    def surviving(merged):
        return float(((merged.bfloat16().float() - base) * update).sum() / update.square().sum())

    assert surviving(base + update) < 0.5
    assert surviving(weights.round_without_bias(base + update)) == pytest.approx(1, abs=0.05)


def test_sampling_follows_the_model_and_leaves_it_untouched():
    model = random_model("llama")
    sampler = FastSampler(model, CPU, STOPS, MEMORY)
    for parameter in model.parameters():
        parameter.data += 0.05 * parameter.requires_grad
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    sampler.refresh()
    assert_same(sample(sampler, 1.0), sample(PlainSampler(model, CPU, STOPS, MEMORY), 1.0))
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)


@pytest.fixture
def policy_of(tiny):
    chat = Chat(Model(name=str(tiny / "model")))
    return lambda kind, **options: Policy(
        random_model(kind, vocabulary=len(chat.tokenizer), **options), chat, CPU, True
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("mistral", {"sliding_window": 300}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1}),
        ("gemma2", {"head_dim": 8}),
    ],
)
def test_other_architectures_take_the_plain_path(policy_of, kind, options):
    policy = policy_of(kind, **options)
    sampler, scorer = fast_path.make_sampler(policy, Demand(6, 3, 70, 45), MEMORY, ""), fast_path.make_scorer(policy)
    assert (type(sampler), type(scorer)) == (PlainSampler, PlainScorer)
    row = sample(sampler, 1.0, limit=8)[4]
    scored = scorer([Row(row.prompt + row.tokens, len(row.prompt) + np.arange(len(row.tokens)))], 1.0)
    assert scored.tolist() == pytest.approx(row.logprobs, abs=1e-3)


def test_a_mismatch_at_start_up_never_trains(policy_of, monkeypatch):
    policy, demand = policy_of("llama"), Demand(6, 3, 70, 45)
    assert type(fast_path.make_sampler(policy, demand, MEMORY, "")) is FastSampler
    assert type(fast_path.make_scorer(policy)) is PackedScorer
    right = BlockTreeAttention.__call__
    monkeypatch.setattr(BlockTreeAttention, "__call__", lambda self, q, k, v, scale: right(self, q, k, v, 1.2 * scale))
    assert type(fast_path.make_sampler(policy, demand, MEMORY, "")) is PlainSampler
    assert type(fast_path.make_scorer(policy)) is PlainScorer


def test_little_memory_runs_fewer_rows_and_too_little_names_the_setting(policy_of):
    model = random_model("llama")
    tight = FastSampler(model, CPU, STOPS, 65_000)
    assert_same(sample(tight, 1.0), sample(PlainSampler(model, CPU, STOPS, MEMORY), 1.0))
    assert tight.scheduler.capacity < 3
    with pytest.raises(RewardlineError, match=r"Lower grpo\.max_new_tokens"):
        fast_path.make_sampler(policy_of("llama"), Demand(6, 3, 70, 45), 10_000, "grpo.max_new_tokens")


@given(st.lists(st.lists(st.integers(0, 2), max_size=8), min_size=1, max_size=8), st.integers(8, 30))
def test_a_node_sees_exactly_its_own_sequence(sequences, budget):
    packed = tree.grow(sequences)
    for sequence, path in zip(sequences, packed.paths, strict=True):
        assert packed.tokens[path].tolist() == sequence
        for at, node in enumerate(path):
            assert [k for k in range(node + 1) if node < packed.ends[k]] == path[: at + 1].tolist()
    batches = tree.split(sequences, budget)
    assert sorted(at for batch in batches for at in batch) == list(range(len(sequences)))
    for batch in batches:
        assert len({node for path in tree.grow([sequences[at] for at in batch]).paths for node in path}) <= budget
