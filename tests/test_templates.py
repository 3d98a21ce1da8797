"""Every chat template that TRL ships, and a base model with none."""

import functools
import json
import re
import shutil
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import trl
from safetensors.torch import load_file, save_file
from support import ROOT
from test_architectures import quick_collections  # noqa: F401
from tokenizers import AddedToken, Tokenizer, processors
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import chat_template_utils

from rewardline import Example, evaluate, train
from rewardline.card import Card
from rewardline.config.schema import Model, Turns
from rewardline.errors import RewardlineError
from rewardline.policy import chat as chat_module
from rewardline.policy.chat import Chat
from rewardline.rollout.demonstrations import sft_row, tokenize
from rewardline.rollout.dialogue import Dialogue
from rewardline.rollout.toolbox import Toolbox
from rewardline.serving.export import export
from rewardline.tasks import puzzles
from rewardline.tasks.countdown import Countdown
from rewardline.tasks.gsm8k import Gsm8k

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
SYSTEM = "Be brief, please."
SUM = Example("Half of 48, plus 48?", "72", "Half is 48/2 = <<48/2=24>>24.\nIn all that is 72.", {"system": SYSTEM})
PUZZLE = Countdown().prepare(puzzles.puzzle([2, 3, 4], 10))


class Family(NamedTuple):
    bos: str | None
    """If the tokenizer puts it before every text."""
    stops: list[str]
    """Those of the generation configuration. The first is the tokenizer's EOS."""


CHATML = Family(None, ["<|im_end|>", "<|endoftext|>"])
SENTENCEPIECE = Family("<s>", ["</s>"])
FAMILIES = {
    "none": SENTENCEPIECE,
    "qwen.*base": Family(None, ["<|endoftext|>"]),
    "qwen|smollm|nemotron|minicpmv|phi4(_training)?$": CHATML,
    "cohere": Family("<BOS_TOKEN>", ["<|END_OF_TURN_TOKEN|>"]),
    "deepseek": Family("<｜begin▁of▁sentence｜>", ["<｜end▁of▁sentence｜>"]),
    "gemma4|diffusion_gemma": Family("<bos>", ["<eos>", "<turn|>", "<|tool_response>"]),
    "gemma": Family("<bos>", ["<eos>", "<end_of_turn>"]),
    "glm": Family(None, ["<|endoftext|>", "<|user|>", "<|observation|>"]),
    "gptoss": Family(None, ["<|return|>", "<|endoftext|>", "<|call|>"]),
    "idefics2": Family("<s>", ["</s>", "<end_of_utterance>"]),
    "idefics3": Family("<|begin_of_text|>", ["<|end_of_text|>", "<end_of_utterance>"]),
    "inkling": Family(None, ["<|content_model_end_sampling|>"]),
    "laguna": Family("〈|EOS|〉", ["〈|EOS|〉", "</assistant>"]),
    "lfm": Family("<|startoftext|>", ["<|im_end|>"]),
    "llama3": Family("<|begin_of_text|>", ["<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"]),
    "llava|mistral|tinyllama": SENTENCEPIECE,
    "minicpm5": Family("<s>", ["</s>", "<|im_end|>"]),
    "muse": Family("<|begin_of_text|>", ["<|end_of_text|>", "<|eot|>"]),
    "olmo3": Family(None, ["<|endoftext|>", "<|im_end|>"]),
    "phi": Family(None, ["<|endoftext|>", "<|end|>"]),
    "smolvlm": Family(None, ["<end_of_utterance>"]),
}
SPECIAL = re.compile(r"<[|｜][\w▁/]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|<sop>|\[gMASK\]|\[/?[A-Z_]{4,}\]")
ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response)>")


def write_tokenizer(tiny, folder, name, family=None):
    """The smoke model's vocabulary, with this template and its control tokens. Returns the family."""
    source = "" if name == "none" else (TEMPLATES / f"{name}.jinja").read_text()
    family = family or next((family for pattern, family in FAMILIES.items() if re.match(pattern, name)), CHATML)
    tokenizer = Tokenizer.from_file(str(tiny / "model/tokenizer.json"))
    tokenizer.add_special_tokens(sorted({*SPECIAL.findall(source), *family.stops, family.bos} - {None}))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in sorted(set(ORDINARY.findall(source)))])
    if family.bos:
        start = (family.bos, tokenizer.token_to_id(family.bos))
        tokenizer.post_processor = processors.TemplateProcessing(f"{family.bos} $A", special_tokens=[start])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": family.bos, "eos_token": family.stops[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": source or None}))
    stops = [tokenizer.token_to_id(stop) for stop in family.stops]
    config = json.loads((tiny / "model/config.json").read_text())
    config |= {"eos_token_id": stops, "vocab_size": tokenizer.get_vocab_size()}
    (folder / "config.json").write_text(json.dumps(config))
    return family


def chat_of(tiny, folder, name, tools=(), thinking=False):
    write_tokenizer(tiny, folder, name)
    return Chat(Model(name=str(folder), thinking=thinking), Toolbox(Turns(tools=list(tools)), Gsm8k()).schemas)


class AnotherDay(datetime):
    @classmethod
    def now(cls, tz=None):
        return cls(2031, 11, 9)


def replay(row, example, task, chat, toolbox):
    """The SFT target as if the model had sampled it."""
    dialogue = Dialogue(example, row["prompt"], task, chat, toolbox)
    turns = row.get("turns", [row["completion"]])
    for tokens, reply in zip(chat.encode(turns[::2]), [*turns[1::2], None], strict=True):
        assert [token in chat.stop_ids for token in tokens] == [False] * (len(tokens) - 1) + [True]
        assert dialogue.hear(tokens, False) == reply
    dialogue.close()
    return dialogue


@pytest.mark.parametrize("name", ["none", *sorted(path.stem for path in TEMPLATES.glob("*.jinja"))])
def test_a_template_teaches_what_the_grader_pays(tiny, tmp_path, monkeypatch, name):
    family = write_tokenizer(tiny, tmp_path, name)
    monkeypatch.setattr(chat_module, "_load", functools.cache(chat_module._load))
    cases = [(Gsm8k(), SUM, []), (Countdown(), PUZZLE, []), (Gsm8k(), SUM, ["calculator", "answer"])]
    if not name.endswith("_training"):  # those differ from their originals only in how they show earlier turns
        cases.append((Countdown(), PUZZLE, ["answer"]))
    for thinking in (False, True):
        for task, example, tools in cases:
            toolbox = Toolbox(Turns(tools=tools), task)
            try:
                chat = Chat(Model(name=str(tmp_path), thinking=thinking), toolbox.schemas)
            except RewardlineError as error:
                assert thinking and "no thinking mode" in str(error)
                break
            row = sft_row(example, task, chat, toolbox)
            prompt = row["prompt"]
            for part in (example.question, example.columns.get("system", ""), *toolbox.tools):
                assert part in prompt
            assert "9f3a7c" not in row["text"] and "\u200b" not in row["completion"]

            dialogue = replay(row, example, task, chat, toolbox)
            assert dialogue.grade().correct and dialogue.grade().well_formed
            calls = [call for turn in dialogue.turns for call in turn.calls]
            assert [(call.name, call.outcome) for call in calls] == [(tool, "ok") for tool in toolbox.tools]
            assert all(call.reply in reply for call, reply in zip(calls, row.get("turns", [])[1::2], strict=True))

            (tokens,) = tokenize([row], chat)
            assert chat.tokenizer.convert_ids_to_tokens(tokens["labels"][-1]) in family.stops
            if family.bos:
                bos = chat.tokenizer.bos_token_id
                assert tokens["input_ids"][0] == bos and tokens["input_ids"].count(bos) == 1

            if example is SUM:
                with monkeypatch.context() as patch:
                    patch.setattr(chat_template_utils, "datetime", AnotherDay)
                    assert chat.render(task.messages(example)) == prompt
            if example is SUM and not tools:
                # A baseline that answers at once, in a prompt without thinking, is not held to an open thought.
                direct = chat.render(task.messages(example, "direct"), thinking=False)
                assert (
                    chat.decode(chat.encode([f"Final Answer: 72{chat.end_of_turn}"])[0], direct) == "Final Answer: 72"
                )
                assert "Try again" in chat.reply("user", ["Try again"])


@pytest.mark.parametrize(
    ("name", "thinking", "prompt_end", "target"),
    [
        ("deepseek_r1_distill", False, "<think>\n\n</think>\n\n", "Step 1: Add.\nFinal Answer: 3<｜end▁of▁sentence｜>"),
        ("olmo3_think", True, "<think>", "Step 1: Add.\n</think>\n\nFinal Answer: 3<|endoftext|>"),
        ("qwen3", True, "assistant\n", "<think>\nStep 1: Add.\n</think>\n\nFinal Answer: 3<|im_end|>"),
        ("gemma4", True, "model\n", "<|channel>thought\nStep 1: Add.\n<channel|>Final Answer: 3<turn|>"),
        ("gptoss", False, "<|channel|>final<|message|>", "Step 1: Add.\nFinal Answer: 3<|return|>"),
        ("cohere2", False, "RESPONSE|>", "Step 1: Add.\nFinal Answer: 3<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("glm4_7", False, "</think>", "Step 1: Add.\nFinal Answer: 3<|user|>"),
    ],
)
def test_a_target_is_in_the_templates_own_form(tiny, tmp_path, name, thinking, prompt_end, target):
    chat = chat_of(tiny, tmp_path, name, thinking=thinking)
    row = sft_row(Example("1 + 2?", "3", "Add."), Gsm8k(), chat, Toolbox(Turns(), Gsm8k()))
    assert row["prompt"].endswith(prompt_end) and row["completion"] == target


@pytest.mark.parametrize(
    ("name", "start", "end"), [("none", "User:", "Assistant:\n"), ("deepseekv3", "<｜begin", "<think>\n")]
)
def test_an_adapter_from_format_1_keeps_its_prompt(tiny, tmp_path, name, start, end):
    write_tokenizer(tiny, tmp_path, name)
    card = Card.load(ROOT / "tests/stored_workspace/adapters/grpo")
    card.save(tmp_path / "copy")
    assert Card.load(tmp_path / "copy").bare_template
    asked = [{"role": "user", "content": "Hello"}]
    then, now = (Chat(Model(name=str(tmp_path)), bare=bare).render(asked) for bare in (card.bare_template, False))
    assert then.startswith(start) and then.endswith(end) and then != now and then in now


def test_each_reply_carries_the_name_of_its_own_tool(tiny, tmp_path):
    chat = chat_of(tiny, tmp_path, "gemma4", ["calculator", "answer"])
    reply = chat.reply("tool", ["24", "right"], ["calculator", "calc_gsm8k_reward"])
    assert re.findall(r"response:(\w+)\W+value\W+(\w+)", reply) == [
        ("calculator", "24"),
        ("calc_gsm8k_reward", "right"),
    ]


def test_a_few_shot_example_keeps_its_working(tiny, tmp_path):
    asked, shown = Countdown().messages(PUZZLE), Countdown().completion(PUZZLE)
    prompt = chat_of(tiny, tmp_path, "qwen3").render([*asked, {"role": "assistant", "content": shown}, *asked])
    assert shown in prompt


def test_a_message_that_the_template_would_drop_is_moved_or_refused(tiny, tmp_path):
    write_tokenizer(tiny, tmp_path, "none")
    only_users = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(only_users)
    chat = Chat(Model(name=str(tmp_path)))
    system, user, assistant = ({"role": role, "content": role} for role in ("system", "user", "assistant"))
    assert chat.render([system, user]) == "<s>system\n\nuser"
    with pytest.raises(RewardlineError, match="would leave out"):
        chat.render([user, assistant, user])


def write_model(tiny, folder, name, family=None):
    """The smoke model's weights, with rows for the new tokens. It cannot write <|im_end|>, like a Qwen base model."""
    write_tokenizer(tiny, folder, name, family)
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    weights = load_file(tiny / "model/model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for key in ("model.embed_tokens.weight", "lm_head.weight"):
        rows, width = weights[key].shape
        weights[key] = torch.cat([weights[key], 0.3 * torch.randn(size - rows, width, generator=generator)])
    weights["lm_head.weight"][1] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def plain_answer(folder, prompt):
    """The last token, and how many `generate` wrote, with nothing of Rewardline's."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=16)[0, inputs.input_ids.shape[1] :]
    return tokenizer.decode(written[-1:]), len(written)


QUICK = {"sft.learning_rate": 1e-2, "sft.batch_size": 1, "sft.warmup_steps": 0, "runtime.precision": "fp32"}
SHORT = Example("1 + 2?", "3")


def test_a_base_model_learns_to_stop_with_its_head_frozen(tiny, tmp_path):
    write_model(tiny, tmp_path / "base", "qwen2_5_base")
    adapter = train("sft", tmp_path / "base", [SHORT] * 20, tmp_path / "sft", settings=QUICK).path
    assert evaluate(adapter, [SHORT], settings={"evaluate.max_new_tokens": 16}).figures["accuracy"] == 1
    export(adapter, exported := tmp_path / "exported")
    last, length = plain_answer(exported, json.loads((exported / "prompt.json").read_text())["text"])
    assert last == "<|endoftext|>" and length < 16
    (exported / "rewardline.json").unlink()
    assert Chat(Model(name=str(exported))).end_of_turn == "<|endoftext|>"


def test_a_whole_saved_model_stops_wherever_its_rollouts_did(tiny, tmp_path):
    write_model(tiny, tmp_path / "base", "gemma", Family("<bos>", ["<eos>"]))
    shutil.copy(tmp_path / "base/config.json", tmp_path / "base/generation_config.json")
    settings = QUICK | {"lora.enabled": False}
    saved = train("sft", tmp_path / "base", [SHORT] * 12, tmp_path / "sft", settings=settings).path
    chat = Chat(Model(name=str(tmp_path / "base")))
    assert plain_answer(saved, chat.render(Gsm8k().messages(SHORT)))[1] < 16
    for folder in (saved, saved / "records/checkpoint-12"):
        stops = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
        assert set(chat.tokenizer.convert_ids_to_tokens(stops)) == {"<eos>", "<end_of_turn>"}
