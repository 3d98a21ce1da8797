import json
import re
import shutil
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from safetensors.torch import load_file, save_file
from support import Workspace, wait_until
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from rewardline import evaluate
from rewardline.cli.app import app

KEY = "let-me-in"
pytestmark = pytest.mark.xdist_group("shipping")


def test_the_gate_refuses_promotes_and_rolls_back(workspace, monkeypatch):
    def promote(*arguments):
        return CliRunner().invoke(app, ["promote", *arguments], catch_exceptions=False).output

    def champion():
        return workspace.mlflow().get_registered_model("rewardline").aliases.get("champion")

    monkeypatch.chdir(workspace.path)
    first = champion()
    assert first and "already" in promote()
    versions = workspace.mlflow().search_model_versions("name = 'rewardline'")
    assert sorted(version.tags["stage"] for version in versions) == ["grpo", "sft"]
    assert all(
        version.run_id == workspace.runs()[0].info.run_id and version.tags["digest.data"] for version in versions
    )

    shutil.copytree(workspace / "adapters/grpo", workspace / "worse")
    weights = workspace / "worse/adapter_model.safetensors"
    save_file({name: 0.1 * tensor for name, tensor in load_file(weights).items()}, weights)
    refusal = promote("worse")
    assert "Not promoted" in refusal and "worse than the champion" in refusal and champion() == first

    workspace.mlflow().set_registered_model_alias("rewardline", "champion", "3")
    assert "Promoted" in promote() and champion() == first
    assert "The champion is version 3" in promote("--rollback")
    assert "rolled back" in promote() and str(champion()) == "3"
    assert len(workspace.mlflow().search_model_versions("name = 'rewardline'")) == 3

    workspace.set(evaluate__champion=True)
    workspace.dvc("repro")
    assert workspace.json("reports/metrics.json")["grpo"]["vs_champion_low"] > 0


def test_an_export_answers_as_the_adapter_does(workspace, sums, tmp_path, monkeypatch):
    workspace.rewardline("export", tmp_path / "out", "--adapter", "grpo")
    assert "not empty" in workspace.rewardline("export", tmp_path / "out", ok=False)
    model, tokenizer = (kind.from_pretrained(tmp_path / "out") for kind in (AutoModelForCausalLM, AutoTokenizer))
    template = json.loads((tmp_path / "out/prompt.json").read_text())["text"]
    # In float32, as the export is: in bf16 a near tie may fall the other way.
    monkeypatch.chdir(workspace.path)
    settings = {"runtime.precision": "fp32", "evaluate.max_new_tokens": 32}
    for row in evaluate("adapters/grpo", sums["test"], settings=settings).test:
        assert template.replace("{question}", row["question"]) == row["prompt"]
        inputs = tokenizer(row["prompt"], add_special_tokens=False, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=32)[0, inputs.input_ids.shape[1] :]
        assert tokenizer.decode(output, skip_special_tokens=True) == row["completion"]
    assert "base_model" in (tmp_path / "out/README.md").read_text()


@pytest.fixture(scope="module")
def served(finished, tmp_path_factory):
    workspace = finished.copy(tmp_path_factory.mktemp("served") / "space")
    workspace.set(runtime__precision="fp32")
    workspace.env["REWARDLINE_API_KEY"] = KEY
    server = workspace.start("rewardline", "serve", "--port", 0, "--max-prompt-tokens", 256, "--max-new-tokens", 64)
    yield wait_until(lambda: re.search(r"http://\S+", server.output()) or server.poll())[0]
    workspace.stop_started()


@pytest.fixture
def ask(served):
    client = openai.OpenAI(base_url=served, api_key=KEY, max_retries=0)
    assert [model.id for model in client.models.list()] == ["champion"]

    def run(question="Ada has 2 pens and gets 1 more. How many now?", **options):
        return client.chat.completions.create(
            **{"model": "champion", "messages": [{"role": "user", "content": question}], "temperature": 0} | options
        )

    return run


def test_chat_completions(ask):
    reply = ask()
    text = reply.choices[0].message.content
    assert text.startswith("Step 1:") and reply.choices[0].finish_reason == "stop"
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    short = ask(max_tokens=2)
    assert (short.choices[0].finish_reason, short.usage.completion_tokens) == ("length", 2)
    assert ask(stop="1:").choices[0].message.content == text.partition("1:")[0]

    *chunks, last = ask(stream=True, stream_options={"include_usage": True})
    assert (
        len(chunks) > 3
        and "".join(chunk.choices[0].delta.content for chunk in chunks) == text
        and last.usage == reply.usage
    )
    assert (
        "".join(chunk.choices[0].delta.content for chunk in ask(stream=True, stop=["p 1"])) == text.partition("p 1")[0]
    )
    first, again = ([choice.message.content for choice in ask(n=8, temperature=2, seed=1).choices] for _ in "ab")
    assert first == again and len(set(first)) > 1


def test_concurrent_requests_get_their_own_answers(ask):
    questions = [f"Ben has {a} eggs and gets {b} more. How many now?" for a in (1, 2, 3) for b in (1, 2, 3)]
    alone = [ask(question).choices[0].message.content for question in questions]
    with ThreadPoolExecutor(32) as clients:
        assert [reply.choices[0].message.content for reply in clients.map(ask, questions * 10)] == alone * 10
    assert len(set(alone)) > 1


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"question": "~" * 300}, 400, "the limit is 256"),
        ({"question": "~" * (2**20 + 1)}, 413, "1 MB"),
        ({"max_tokens": 65}, 400, "the limit is 64"),
        ({"n": 1000}, 400, "n:"),
        ({"messages": []}, 400, "messages"),
        ({"top_p": 0.5}, 400, "top_p"),
        ({"model": "other"}, 404, "champion"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, "API key"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_get_a_clear_refusal(ask, options, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as error:
        ask(**options)
    assert error.value.status_code == status


def test_malformed_json_and_open_addresses_are_refused(served, tmp_path):
    with pytest.raises(urllib.error.HTTPError, match="400"):
        urllib.request.urlopen(
            urllib.request.Request(f"{served}/chat/completions", b"[" * 9999, {"Authorization": f"Bearer {KEY}"})
        )
    assert served.startswith("http://127.0.0.1:")
    assert "needs an API key" in Workspace(tmp_path).rewardline("serve", "--host", "0.0.0.0", ok=False)
