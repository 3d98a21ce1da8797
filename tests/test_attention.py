"""The attention that a GPU uses, as far as a CPU can show it: what it sees, and that its memory is linear."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from models import CPU, VOCABULARY, random_model, relative_gap
from torch.nn.attention.flex_attention import create_block_mask

from rewardline.engine import block_attention, scoring, tree, tree_attention
from rewardline.engine.block_attention import BlockTreeAttention
from rewardline.engine.hardware import Hardware
from rewardline.engine.scoring import PackedScorer, PlainScorer, Row
from rewardline.engine.tree_attention import TILE, FlexTreeAttention
from rewardline.sampling.base import Continuation, Demand
from rewardline.sampling.fast import FastSampler


class Card(Hardware):
    """Makes a GPU's choices, with its tensors on the CPU."""

    is_gpu = True


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(tree_attention, "_lacks_shared_memory", lambda _: True)
    return Card(torch.device("cpu"), torch.bfloat16, compile=True)


def forest(seed, groups=2):
    rng = random.Random(seed)
    prompts = [rng.choices(range(99), k=rng.randint(1, 400)) for _ in range(groups)]
    rows = [prompt + rng.choices(range(99), k=rng.randint(0, 300)) for prompt in prompts for _ in range(3)]
    return tree.grow(rows, 2 * TILE)


def heads(packed, **options):
    return [torch.randn(len(packed.tokens), count, 16, **options) for count in (6, 2, 2)]


def largest_allocation(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    return max(event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")


@pytest.mark.parametrize("seed", range(4))
def test_tiles_found_from_the_tree_are_those_of_the_whole_mask(seed):
    packed = forest(seed)
    nodes = len(packed.tokens)
    ours = FlexTreeAttention(packed, CPU).mask(nodes)
    whole = create_block_mask(ours.mask_mod, None, None, nodes, nodes, "cpu")
    assert whole.full_kv_num_blocks.any()
    for side in ("kv", "full_kv", "q", "full_q"):
        for name in (f"{side}_num_blocks", f"{side}_indices"):
            torch.testing.assert_close(getattr(ours, name), getattr(whole, name), check_stride=True)


def test_flex_attention_sees_what_the_blocks_do_and_one_graph_serves_every_length(card):
    graphs = []

    def keep(graph, _inputs):
        graphs.append(graph)
        return graph

    attend = torch.compile(lambda attention, *parts: attention(*parts, 0.3), backend=keep)
    for packed in (tree.grow([[1, 2, 3]], 2 * TILE), forest(0, groups=1), forest(1)):
        parts = heads(packed)
        for part in parts:
            torch._dynamo.maybe_mark_dynamic(part, 0)
        found = attend(FlexTreeAttention(packed, card), *parts)
        torch.testing.assert_close(found, BlockTreeAttention(packed, CPU)(*parts, 0.3))
    assert len(graphs) == 1 and "flex_attention" in graphs[0].code


def test_flex_attention_that_cannot_be_traced_is_an_error(card, monkeypatch):
    monkeypatch.setattr(tree_attention, "flex_attention", torch.compiler.disable(tree_attention.flex_attention))
    packed = forest(0, groups=1)
    attention = FlexTreeAttention(packed, card)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda *parts: attention(*parts, 0.3), backend="eager")(*heads(packed))


def test_block_attention_keeps_to_its_device_and_reads_nothing_back():
    packed = tree.grow([list(range(2200))])  # long enough that part of the mask is not stored
    attention = BlockTreeAttention(packed, Card(torch.device("meta"), torch.bfloat16))
    q, k, v = (torch.empty(2, rows * len(packed.tokens), 16, device="meta").bfloat16() for rows in (3, 1, 1))
    index = (attention.blocks, attention.keys, attention.ends, attention.bias)
    # The operators' own code: on this device torch would otherwise run only their shape functions.
    out, kept = block_attention._attend_blocks._init_fn(q, k, v, *index, 0.3, 0)
    gradients = block_attention._attend_blocks_backward._init_fn(out, q, k, v, *index, kept, 0.3)
    assert [(one.shape, one.device, one.dtype) for one in gradients] == [
        (x.shape, x.device, x.dtype) for x in (q, k, v)
    ]


def test_large_scores_keep_their_precision_on_a_gpu(card):
    """Qwen2's keys have biases in the hundreds, and the differences between such scores are below a bf16 step."""
    packed, results = forest(0, groups=1), []
    q, k, v = heads(packed, dtype=torch.bfloat16)
    for hardware in (card, CPU):
        parts = [part.to(hardware.dtype, copy=True).requires_grad_() for part in (q, k + 100, v)]
        out = BlockTreeAttention(packed, hardware)(*parts, 0.25)
        results.append([out, *torch.autograd.grad(out.sum(), parts)])
    for found, wanted in zip(*results, strict=True):
        assert relative_gap(found.detach().float(), wanted.detach()) < 0.01


@pytest.mark.parametrize("path", ["uncompiled", "compiler gave up", "prefill"])
def test_memory_grows_with_the_tokens_and_not_with_their_square(card, path):
    model = random_model("qwen3", num_hidden_layers=1, num_attention_heads=2).bfloat16()

    def work(length):
        tokens = [at % VOCABULARY for at in range(length)]
        if path == "prefill":
            sampler = FastSampler(model, card, [], 2**30)
            sampler.kernels = False
            sampler.prepare(Demand(1, 1, length, 1))
            sampler.add([Continuation(tokens, 1)])
            torch.no_grad()(sampler._admit)()
        else:
            scorer = PackedScorer(model, replace(card, compile=path != "uncompiled"))
            scorer([Row(tokens, np.arange(length - 8, length))], 1.0).sum().backward()

    with torch.compiler.set_stance("force_eager"):
        short, long = (largest_allocation(lambda length=length: work(length)) for length in (2048, 4096))
    assert long < 2.3 * short
    assert long < 4096**2


def test_the_plain_pass_in_float32_asks_a_gpu_for_no_shared_keys():
    model, rows = random_model("llama"), [Row(list(range(40)), np.arange(5, 40))]
    wanted = PlainScorer(model, CPU)(rows, 1.0)
    with torch.profiler.profile(record_shapes=True) as profile:
        found = PlainScorer(model, Card(CPU.device, CPU.dtype))(rows, 1.0)
    calls = [event.input_shapes for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    assert calls and all(q == k for q, k, *_ in calls)
    torch.testing.assert_close(found, wanted)


def test_a_small_card_fits_a_pass_that_is_shorter_than_a_chunk_of_the_head(card):
    scorer = PackedScorer(random_model("qwen3"), card)
    scorer.shape = scorer.shape._replace(layers=28, hidden=1024, intermediate=3072, vocabulary=151936)
    assert 512 <= scorer.capacity(2 * 2**30) < scoring.chunk_rows(card)
