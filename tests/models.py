"""Small random models, and policies over the smoke model."""

import weakref

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from rewardline.card import Card
from rewardline.config.loading import assign, validate
from rewardline.engine.hardware import Hardware
from rewardline.policy.chat import Chat
from rewardline.policy.model import load_policy
from rewardline.rewards.rubric import Rewards
from rewardline.rollout.toolbox import Toolbox
from rewardline.tasks.gsm8k import Gsm8k
from rewardline.training.grpo import GrpoJob, GrpoRun
from rewardline.training.rewarding import audited_rubric

CPU = Hardware(torch.device("cpu"), torch.float32)
VOCABULARY = 200


def random_model(kind, lora=True, vocabulary=VOCABULARY, **options):
    torch.manual_seed(0)
    shape = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 6}
    shape |= {"num_key_value_heads": 2, "vocab_size": vocabulary, "initializer_range": 0.15}
    ids = {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 1}
    defaults = {"qwen3": {"head_dim": 24}, "mistral": {"sliding_window": None}, "smollm3": {"no_rope_layers": [1, 0]}}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **shape | ids | defaults.get(kind, {}) | options)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    if lora:
        model = get_peft_model(
            model, LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
        )
    return model.eval()


def grpo_run(start, examples, folder, rewards=None, validation=(), watch=None, replay=None, **settings):
    """A run from a trained folder, ready to `run`. Settings are written as grpo__max_steps."""
    card = Card.load(start)
    document = card.model_dump(mode="json", include={"model", "turns"})
    document |= {"runtime": {"precision": "fp32"}, "audit": {"enabled": False}, "evaluate": {"max_new_tokens": 24}}
    document["grpo"] = {
        "max_steps": 4,
        "prompts_per_step": 4,
        "group_size": 4,
        "max_new_tokens": 24,
        "learning_rate": 1e-3,
    }
    for key, value in settings.items():
        assign(document, key.replace("__", "."), value)
    params, task = validate(document), Gsm8k()
    toolbox = Toolbox(params.turns, task)
    policy = load_policy(params.model, Chat(params.model, toolbox.schemas), params.runtime, start, params.lora)
    chosen = Rewards.from_settings(rewards or {"accuracy": 1.0}, params.turns)
    rubric = audited_rubric(chosen, params, task, examples, policy.chat.encode, folder, replay, watch)
    run = GrpoRun(GrpoJob(params, policy, task, toolbox, examples, validation, rubric, card, folder))
    weakref.finalize(run, rubric.close)
    return run


def gradient(model):
    found = torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])
    model.zero_grad()
    return found


def relative_gap(found, wanted):
    assert wanted.norm() > 0
    return float((found - wanted).norm() / wanted.norm())
