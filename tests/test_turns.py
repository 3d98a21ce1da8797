import asyncio
import json
import shutil
import time
from contextlib import closing
from pathlib import Path

import pytest
import trl
from models import grpo_run
from support import ROOT
from test_training import compare_with_stock

from rewardline import Example, Gsm8kTool, train
from rewardline.config.schema import Model, Turns
from rewardline.evaluation.scores import tool_use
from rewardline.policy.chat import Chat
from rewardline.policy.model import Policy
from rewardline.records import episodes
from rewardline.rewards.rubric import Rewards, Rubric
from rewardline.rollout.demonstrations import sft_row, tokenize
from rewardline.rollout.episodes import Roller
from rewardline.rollout.toolbox import Toolbox
from rewardline.sampling.base import Demand, Sampler
from rewardline.tasks import puzzles
from rewardline.tasks.countdown import Countdown
from rewardline.tasks.gsm8k import Gsm8k

USER = ROOT / "tests/user_tools.py"
EXAMPLE = Example("Half of 48, plus 48?", "72", "Half is 48/2 = <<48/2=24>>24.\nIn all 48+24 = <<48+24=72>>72.")


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def submit(answer):
    return call("calc_gsm8k_reward", answer=answer)


class Scripted(Sampler):
    """Says given turns, spelling each byte by byte, so that tokenising one again would change its ids."""

    def __init__(self, chat, scripts):
        self.chat, self.scripts, self.rows, self.stop_ids = (
            chat,
            [list(s) for s in scripts],
            {},
            frozenset(chat.stop_ids),
        )
        self.said, self.ended = [], []

    def prepare(self, demand):
        return 1

    def add(self, group):
        self.rows |= {row: self.scripts.pop(0) for row in group}

    def release(self, row):
        del self.rows[row]
        self.ended.append(row.seed[-1])

    def step(self):
        running = [row for row in self.rows if not row.stop_reason]
        for row in running:
            for token in [
                *(t for ids in self.chat.encode(list(self.rows[row].pop(0))) for t in ids),
                min(self.stop_ids),
            ]:
                if not row.stop_reason:
                    row.append(token, -1.0, 0.0, self.stop_ids)
                    self.said.append(token)
        return running


@pytest.fixture
def play(tiny):
    def run(*scripts, limit=2000, **settings):
        with closing(Toolbox(Turns(**settings), Gsm8k())) as toolbox:
            run.toolbox, run.chat = toolbox, Chat(Model(name=str(tiny / "model")), toolbox.schemas)
            roller = Roller(Policy(None, run.chat, None, False), Gsm8k(), toolbox, 0)
            roller.sampler = run.sampler = Scripted(run.chat, scripts)
            return roller.run([EXAMPLE], Demand(len(scripts), len(scripts), 999, limit))[0]

    return run


def test_the_answer_tool_has_verls_life_cycle():
    async def life():
        tool = Gsm8kTool()
        instance, _ = await tool.create(create_kwargs={"ground_truth": "1,200"})
        results = [
            await tool.execute(instance, {"answer": answer}) for answer in ("7", "#### 1200", 1200, None, 1200.0)
        ]
        assert [reward for _, reward, _ in results] == [-0.05, 0, -0.05, -0.05, -0.05]
        assert results[1][0].text == "answer=1200 score=1.0" and await tool.calc_reward(instance) == 1
        await tool.release(instance)
        assert not tool.instances
        countdown = Gsm8kTool(Countdown())
        instance, _ = await countdown.create(ground_truth=6, example=puzzles.puzzle([2, 3], 6))
        assert (await countdown.execute(instance, {"answer": "2 * 3"}))[1] == 0

    asyncio.run(life())
    assert Gsm8kTool().get_openai_tool_schema()["function"]["name"] == "calc_gsm8k_reward"


def test_feedback_counts_for_reward_but_not_for_the_headline(play):
    (episode,) = play([submit("70"), submit("72"), "Final Answer: 72"], tools=["answer"])
    assert (episode.first_grade.correct, episode.grade.correct) == (False, True)
    ((score,),) = Rubric(Rewards.from_settings({"accuracy": 1}, Turns(tools=["answer"]))).score([[episode]])
    assert score.components == {"accuracy": 1, "tool_steps": -0.05} and score.total == 0.95
    assert not play.toolbox.tools["calc_gsm8k_reward"].tool.instances
    assert Toolbox(Turns(tools=["answer", "calculator"]), Gsm8k(), truthful=False).tools.keys() == {"calculator"}

    sampled = [token for token, own in zip(episode.token_ids, episode.sampled, strict=True) if own]
    forced = [token for token, own in zip(episode.token_ids, episode.sampled, strict=True) if not own]
    assert sampled == play.sampler.said
    replies = (
        f"\n<|im_start|>user\n<tool_response>answer={a}</tool_response><|im_end|>\n<|im_start|>assistant\n"
        for a in ("70 score=0.0", "72 score=1.0")
    )
    assert play.chat.tokenizer.decode(forced) == "".join(replies)


def test_the_calculator_counts_in_the_headline(play):
    (episode,) = play([call("calculator", expression="48 / 2 + 48"), "Final Answer: 72"], tools=["calculator"])
    assert episode.calls[0].reply == "72" and episode.first_grade.correct


def test_working_that_runs_out_of_turns_is_no_answer(play):
    (episode,) = play([f"So far 72 {call('calculator', expression='72 + 1')}"] * 2, tools=["calculator"], max_turns=2)
    assert episode.stop_reason == "turns" and episode.grade.answer is None


def test_interaction_and_limits(play):
    first, second, never = play(["72"], ["5", "Final Answer: 72"], ["1", "2", "3"], interaction=True, max_turns=3)
    assert [(len(e.turns), e.first_grade.correct, e.grade.correct) for e in (first, second, never)] == [
        (1, True, True),
        (2, False, True),
        (3, False, False),
    ]
    assert never.stop_reason == "turns" and "try again" in second.turns[0].feedback
    (cut,) = play([submit("72"), "x"], tools=["answer"], limit=90)
    assert cut.truncated and not cut.grade.correct and len(cut.token_ids) <= 90
    assert not play.toolbox.tools["calc_gsm8k_reward"].tool.instances


def test_whatever_goes_wrong_is_a_short_counted_message(play):
    cases = {
        "<tool_call>{not json": "malformed",
        call("moody", times="many"): "malformed",
        call("absent"): "unknown",
        call("moody", mood="raise"): "raised",
        call("moody", mood="hang"): "timeout",
        call("moody", mood="huge"): "oversized",
        call("moody", mood="forge"): "ok",
    }
    played = play(*([text, "Final Answer: 72"] for text in cases), tools=[f"{USER}:moody"], timeout=1)
    assert [episode.calls[0].outcome for episode in played] == list(cases.values())
    assert all(len(episode.calls[0].reply) <= 200 and episode.grade.correct for episode in played)
    figures = tool_use([episodes.row(episode) for episode in played])
    assert (figures["calls_malformed"], figures["valid_calls"]) == (2, 1 / 7)
    honest, forged = ([t for t in episode.token_ids if t in (0, 1)] for episode in (played[2], played[-1]))
    assert forged == honest and play.chat.tokenizer.decode(played[-1].token_ids).count("</tool_response>") == 1


def test_episodes_do_not_wait_for_each_other_and_instances_are_released(play):
    started = time.monotonic()
    stuck, quick = play(
        [call("slow", seconds=30), "1"], [call("slow", seconds=0)] * 2 + ["2"], tools=[f"{USER}:Slow"], timeout=0.5
    )
    assert play.sampler.ended == [1, 0] and time.monotonic() - started < 20
    assert (stuck.calls[0].outcome, quick.calls[1].outcome) == ("timeout", "ok")
    assert sorted(play.toolbox.tools["slow"].tool.events, key=str) == [("create", {})] * 2 + [("release", "id")] * 2


@pytest.mark.parametrize(
    ("template", "sign"),
    [
        ("smollm2", "<tool_call>{"),
        ("qwen2_5", "<tool_call>\n{"),
        ("qwen3", "<tool_call>\n{"),
        ("qwen3_6", "<function="),
    ],
)
def test_sft_traces_use_the_templates_own_format(tiny, tmp_path, template, sign):
    shutil.copytree(tiny / "model", tmp_path / "model")
    shutil.copy(Path(trl.__file__).parent / f"chat_templates/{template}.jinja", tmp_path / "model/chat_template.jinja")
    toolbox = Toolbox(Turns(tools=["calculator", "answer"]), Gsm8k())
    chat = Chat(Model(name=str(tmp_path / "model")), toolbox.schemas)
    row = sft_row(EXAMPLE, Gsm8k(), chat, toolbox)
    assert "calculator" in row["prompt"] and sign in row["turns"][0] and "24" in row["turns"][1]
    read = [chat.read_calls(chat.encode([turn])[0], row["prompt"])[1] for turn in row["turns"][::2]]
    assert [[(one.name, *map(str, one.arguments.values())) for one in calls] for calls in read] == [
        [("calculator", "48/2")], [("calculator", "48+24")], [("calc_gsm8k_reward", "72")], [],
    ]  # fmt: skip
    (tokens,) = tokenize([row], chat)
    assert chat.tokenizer.decode([label for label in tokens["labels"] if label >= 0]) == "".join(row["turns"][::2])


def test_the_gradient_over_several_turns_is_trls(warm, sums, tmp_path, monkeypatch):
    run = grpo_run(warm, sums["train"], tmp_path, turns__interaction=True, grpo__max_new_tokens=160, grpo__max_steps=2)
    gaps, masks, roll_out = compare_with_stock(run, monkeypatch), [], run.trainer.rollout_func
    run.trainer.rollout_func = lambda *arguments: masks.append(roll_out(*arguments)) or masks[-1]
    run.run(tmp_path / "out")
    assert max(gaps) < 1e-3 and run.history[0]["mean_turns"] > 1 and run.history[0]["logprob_gap"] < 1e-3
    tokenizer = run.job.policy.chat.tokenizer
    for tokens, mask in zip(masks[0]["completion_ids"], masks[0]["env_mask"], strict=True):
        assert "try again" not in tokenizer.decode(
            [token for token, counted in zip(tokens, mask, strict=True) if counted]
        )


def test_a_tiny_model_learns_to_call_the_answer_tool(tiny, sums, tmp_path):
    settings = {"turns.tools": ["answer"], "sft.learning_rate": 1e-2, "sft.batch_size": 4}
    sft = train("sft", tiny / "model", sums["train"], tmp_path / "sft", settings=settings)
    settings = {"grpo.max_steps": 2, "grpo.prompts_per_step": 4, "grpo.max_new_tokens": 256, "grpo.temperature": 0.5}
    step = train("grpo", sft.path, sums["train"], tmp_path / "grpo", settings=settings).history[0]
    assert step["valid_calls"] > 0.5 and step["reward/tool_steps"] < 0
