"""The Hub, played by sockets on loopback: one that stays silent, and one that serves a model."""

import hashlib
import json
import shutil
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from test_architectures import quick_collections  # noqa: F401
from transformers import AutoModelForCausalLM, GenerationConfig

from rewardline import Example, evaluate, hub, train
from rewardline.config.schema import Model
from rewardline.errors import RewardlineError, UnreachableError
from rewardline.policy.chat import Chat

NAME, COMMIT = "someone/tiny", "a" * 40
EXAMPLES = [Example("1 + 2?", "3"), Example("2 + 2?", "4")]


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    """What HF_ENDPOINT and HF_HUB_CACHE set, for a client that is already imported."""

    def point(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 2)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    return point


@pytest.fixture
def silent():
    """The kernel accepts connections for it, and nothing ever answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


def was_called(listener):
    with suppress(BlockingIOError):
        listener.accept()[0].close()
        return True
    return False


@pytest.fixture
def server(tiny, tmp_path, point_at):
    """Serves the smoke model in shards. A file in `refused` gets that status and error code."""
    folder = tmp_path / "served"
    model = AutoModelForCausalLM.from_pretrained(tiny / "model")
    model.generation_config = GenerationConfig(eos_token_id=list(range(1, 256)))  # so that random rollouts end
    model.save_pretrained(folder, max_shard_size="300KB")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny / "model" / name, folder)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            name = path.rpartition("/")[2]
            status, code = server.refused.get(name, (200, ""))
            if "/tree/" in path:
                files = [
                    {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0"} for f in folder.iterdir()
                ]
                body = json.dumps(files).encode()
            elif "/resolve/" in path:
                body = (folder / name).read_bytes()
            else:
                body = json.dumps({"id": NAME, "sha": COMMIT}).encode()
            self.send_response(status)
            headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}
            for header, value in (headers | {"X-Repo-Commit": COMMIT, "X-Error-Code": code}).items():
                self.send_header(header, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.refused, server.folder = {}, folder
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_at(server.server_port)
        yield server
        server.shutdown()


@pytest.mark.parametrize("lora", [True, False])
def test_a_fetched_model_trains_without_a_call(server, silent, point_at, tmp_path, lora):
    hub.fetch_model(NAME, COMMIT)
    point_at(silent.getsockname()[1])
    hub.fetch_model(NAME, COMMIT)
    assert Chat(Model(name=NAME)).end_of_turn == "<|im_end|>"
    settings = {"model.revision": COMMIT, "lora.enabled": lora, "runtime.precision": "fp32", "runtime.fast": False}
    sft = train("sft", NAME, EXAMPLES, tmp_path / "sft", settings=settings)
    settings |= {"grpo.kl": 0.1, "grpo.max_steps": 1, "grpo.prompts_per_step": 2, "grpo.max_new_tokens": 2}
    settings |= {"audit.enabled": False, "evaluate.max_new_tokens": 2}
    rewards = {"odd": lambda completions, completion_ids, **_: [ids[0] % 2 for ids in completion_ids]}
    grpo = train("grpo", sft.path if lora else NAME, EXAMPLES, tmp_path / "grpo", rewards, EXAMPLES, settings=settings)
    assert len(evaluate(grpo.path, EXAMPLES, settings={"evaluate.max_new_tokens": 2}).test) == 2
    assert not was_called(silent)
    if lora:
        assert json.loads((grpo.path / "adapter_config.json").read_text())["base_model_name_or_path"] == NAME


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("lost", ["model-00002-*", "tokenizer_config.json", "tokenizer.json", "config.json"])
def test_a_half_fetched_model_is_completed(server, lost, listed):
    folder = hub.fetch_model(NAME, None)
    (file,) = folder.glob(lost)
    file.resolve().unlink()
    file.unlink()
    if not listed:
        shutil.rmtree(folder.parents[1] / "trees")
    assert hub.fetch_model(NAME, None) == folder and file.read_bytes() == (server.folder / file.name).read_bytes()


def test_formatting_fetches_no_weights(server):
    Chat(Model(name=NAME))
    assert not list(hub.fetch_model(NAME, None, weights=False).glob("*.safetensors"))


def test_a_known_revision_does_not_wait_for_a_silent_hub(server, silent, point_at, monkeypatch):
    hub.fetch_model(NAME, None)
    point_at(silent.getsockname()[1])
    assert hub.TIMEOUT_SECONDS_IF_KNOWN <= 2
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS_IF_KNOWN", 0.1)
    started = time.monotonic()
    assert hub.resolve("model", NAME, None) == COMMIT
    assert hub.resolve("dataset", "someone/data", None, "b" * 40) == "b" * 40
    assert time.monotonic() - started < 2 and was_called(silent)
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.1)
    with pytest.raises(UnreachableError):
        hub.resolve("model", "someone/else", None)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("refused", ["tiny", "config.json", "model.safetensors.index.json"])
def test_a_gated_model_names_the_licence_and_is_not_retried(server, status, refused):
    server.refused[refused] = (status, "GatedRepo")
    for ask in (lambda: hub.fetch_model(NAME, None), lambda: Chat(Model(name=NAME))):
        with pytest.raises(RewardlineError, match=r"Accept its licence.*HF_TOKEN") as raised:
            ask()
        assert not isinstance(raised.value, UnreachableError)
        shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)
