"""The `smoke` preset's data and model, made on the spot and without torch."""

import json
import random
from itertools import product
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from rewardline.records.examples import write_rows

NAMES = ("Ada", "Ben", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana")
THINGS = ("apples", "books", "coins", "eggs", "pens", "shells", "stamps", "toys")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = 'user assistant Think step by step. End with the line "Final Answer: <answer>". Step 1: Final Answer'
WIDTH, LAYERS = 64, 2


def write_data(folder: Path) -> list[str]:
    rows = [
        {
            "question": f"{name} has {a} {things} and gets {b} more. How many now?",
            "answer": f"{a} + {b} = <<{a}+{b}={a + b}>>{a + b} now.\n#### {a + b}",
        }
        for name, things, a, b in product(NAMES, THINGS, (1, 2, 3), (1, 2, 3))
    ]
    random.Random(0).shuffle(rows)
    write_rows(folder / "test.jsonl", rows[:96])
    write_rows(folder / "train.jsonl", rows[96:])
    return [text for row in rows for text in row.values()]


def write_model(folder: Path, texts: list[str]) -> None:
    """A random two-layer Llama. Its tokenizer knows these texts' words, and spells anything else in bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=512,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*texts, WORDS, "\nFinal", "\nStep", "\nThink"], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    size = tokenizer.get_vocab_size()
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "pad_token": "<|im_end|>",
            "chat_template": TEMPLATE,
        },
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": size,
            "hidden_size": WIDTH,
            "intermediate_size": 2 * WIDTH,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 8192,
            "bos_token_id": None,
            "eos_token_id": 1,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1))

    rng = np.random.default_rng(0)
    # LoRA leaves the head as it is, so its weights must be large enough to express a confident choice.
    weights = {name: rng.normal(0, 0.3, (size, WIDTH)) for name in ("model.embed_tokens", "lm_head")}
    weights["model.norm"] = np.ones(WIDTH)
    attention = {"q": (WIDTH, WIDTH), "k": (WIDTH // 2, WIDTH), "v": (WIDTH // 2, WIDTH), "o": (WIDTH, WIDTH)}
    mlp = {"gate": (2 * WIDTH, WIDTH), "up": (2 * WIDTH, WIDTH), "down": (WIDTH, 2 * WIDTH)}
    for layer in (f"model.layers.{at}" for at in range(LAYERS)):
        for block, shapes in (("self_attn", attention), ("mlp", mlp)):
            weights |= {f"{layer}.{block}.{name}_proj": rng.normal(0, 0.05, shape) for name, shape in shapes.items()}
        weights |= {f"{layer}.{name}_layernorm": np.ones(WIDTH) for name in ("input", "post_attention")}
    tensors = {f"{name}.weight": array.astype(np.float32) for name, array in weights.items()}
    save_file(tensors, str(folder / "model.safetensors"), {"format": "pt"})
