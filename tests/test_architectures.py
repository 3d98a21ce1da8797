"""A model that loads either trains, or is refused before any training."""

import gc
import shutil

import pytest
import torch
from models import grpo_run
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from rewardline import Example, evaluate, train
from rewardline.card import Card
from rewardline.config.loading import validate
from rewardline.errors import RewardlineError
from rewardline.policy.chat import Chat
from rewardline.policy.model import load_policy
from rewardline.training.sft import train_sft

EXAMPLES = [Example("1 + 2?", "3"), Example("And what is 2 + 2 now?", "4")]
REWARDS = {"odd": lambda completions, completion_ids, **_: [ids[0] % 2 for ids in completion_ids]}
GRPO = {"grpo.max_steps": 1, "grpo.prompts_per_step": 2, "grpo.group_size": 4, "grpo.max_new_tokens": 3}
GRPO |= {"audit.enabled": False}
SHAPE = {"vocab_size": 512, "hidden_size": 16, "num_hidden_layers": 2, "bos_token_id": 0, "eos_token_id": 1}
ATTENTION = SHAPE | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 16}
EXPERTS = ATTENTION | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
VISION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
CONFIGS = {
    "llama": ATTENTION,
    "glm4_moe": EXPERTS | {"n_routed_experts": 4, "num_hidden_layers": 3},
    "mixtral": ATTENTION | {"num_local_experts": 4},
    "mamba": SHAPE | {"state_size": 2, "num_hidden_layers": 1},
    "rwkv": SHAPE,
    "gpt2": SHAPE | {"n_head": 2},
    "gemma3": {"text_config": ATTENTION, "vision_config": VISION | {"image_size": 32}, "mm_tokens_per_image": 4},
    "bert": SHAPE | {"num_attention_heads": 2, "intermediate_size": 16},
}


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Every training collects garbage, and would spend most of its time here on the objects of imported libraries."""
    gc.freeze()
    yield
    gc.unfreeze()


def write_model(tiny, folder, kind, **options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **CONFIGS[kind] | options))
    model.generation_config = GenerationConfig(eos_token_id=list(range(1, 256)))  # so that random rollouts end
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny / "model" / name, folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "lora", "kl"),
    [
        ("glm4_moe", True, 0.1),
        ("mixtral", True, 0.0),
        ("mamba", True, 0.1),
        ("rwkv", False, 0.0),
        ("gpt2", True, 0.0),
        ("gemma3", False, 0.1),
    ],
)
def test_it_trains(tiny, tmp_path, kind, lora, kl):
    settings = {"runtime.precision": "fp32", "lora.enabled": lora}
    base = write_model(tiny, tmp_path / "base", kind)
    sft = train("sft", base, EXAMPLES, tmp_path / "sft", settings=settings | {"sft.warmup_steps": 0})
    grpo = train("grpo", sft.path, EXAMPLES, tmp_path / "grpo", REWARDS, settings=settings | GRPO | {"grpo.kl": kl})
    (step,) = grpo.history
    assert sft.history[0]["grad_norm"] > 0 and step["grad_norm"] > 0
    assert step["logprob_gap"] < 1e-4 and step.get("kl", 0) < 1e-6
    before, after = (load_file(next(one.path.glob("*.safetensors"))) for one in (sft, grpo))
    assert before.keys() == after.keys()
    assert len(evaluate(grpo.path, EXAMPLES, settings={"evaluate.max_new_tokens": 2}).test) == 2


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [("bert", {}, "not causal"), ("llama", {"vocab_size": 100}, "tokens that its weights lack")],
)
def test_it_is_refused_before_training(tiny, tmp_path, kind, options, reason):
    base = write_model(tiny, tmp_path / "base", kind, **options)
    for algorithm in ("sft", "grpo"):
        with pytest.raises(RewardlineError, match=reason):
            train(algorithm, base, EXAMPLES, tmp_path / "out")
    with pytest.raises(RewardlineError, match=reason):
        evaluate(base, EXAMPLES)
    assert not (tmp_path / "out").exists()


def test_a_whole_models_reference_is_a_copy_beside_it(tiny, tmp_path, monkeypatch):
    base = write_model(tiny, tmp_path / "base", "llama")
    start = train("sft", base, EXAMPLES, tmp_path / "sft", settings={"lora.enabled": False}).path
    # Loaded by TRL, it would be spread over every visible GPU.
    monkeypatch.setattr("trl.trainer.grpo_trainer.create_model_from_path", lambda *_, **__: pytest.fail("loaded"))
    trainer = grpo_run(start, EXAMPLES, tmp_path / "run", lora__enabled=False, grpo__kl=0.1).trainer
    assert trainer.beta == 0.1
    for ours, reference in zip(trainer.model.parameters(), trainer.ref_model.parameters(), strict=True):
        assert torch.equal(ours, reference) and ours.device == reference.device
        assert ours.data_ptr() != reference.data_ptr() and not reference.requires_grad


def test_a_whole_mixture_of_experts_resumes_with_its_experts(tiny, tmp_path):
    base = write_model(tiny, tmp_path / "base", "mixtral")
    params = validate({"model": {"name": str(base)}, "lora": {"enabled": False}, "sft": {"warmup_steps": 0}})
    card = Card(model=params.model, task=params.task, prompt=params.prompt, turns=params.turns)
    weights = []
    for _ in ("trained", "resumed"):
        policy = load_policy(params.model, Chat(params.model), params.runtime, None, params.lora)
        train_sft(policy, [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}], params, card, tmp_path)
        weights.append(policy.model.state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)
