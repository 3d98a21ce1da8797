"""Data from a small stand-in for the Hub, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from rewardline.config.schema import Data
from rewardline.errors import UnreachableError
from rewardline.tasks.source import read_source

NAME, OLD, NEW = "team/MySums", "a" * 40, "b" * 40
CARD = "".join(f"- config_name: {subset}\n  data_files: {subset}.jsonl\n" for subset in ("other", "main"))


def files(commit):
    rows = {f"{name}.jsonl": json.dumps({"question": f"{name} {commit}", "answer": 1}) for name in ("other", "main")}
    return rows | {"README.md": f"---\nconfigs:\n{CARD}---\n"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        commit = next((one for one in (OLD, NEW) if one in path), self.server.head)
        listing = [
            {"type": "file", "path": name, "size": len(text), "oid": commit} for name, text in files(commit).items()
        ]
        if self.server.refuses and self.server.refuses in path:
            status, body = 429, ""
        elif "/resolve/" in path:
            body = files(commit).get(path.rpartition("/")[2], "")
            status = 200 if body else 404
        elif "/paths-info/" in path:
            status, body = 200, json.dumps([entry for entry in listing if entry["path"] in asked])
        elif "/tree/" in path:
            status, body = (200, json.dumps(listing)) if path.endswith(commit) else (404, "")
        else:
            status, body = 200, json.dumps({"id": NAME, "sha": commit})
        self.send_response(status)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body.encode()).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body.encode())

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.head, server.refuses = OLD, None
    url = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "huggingface_hub.constants.ENDPOINT": url,
        "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "huggingface_hub.constants.HF_HUB_CACHE": str(tmp_path / "hub"),
        "huggingface_hub.constants.HF_HUB_OFFLINE": False,
        "huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "datasets.config.HF_ENDPOINT": url,
        "datasets.config.HF_HUB_OFFLINE": False,
        "datasets.config.HF_DATASETS_CACHE": tmp_path / "datasets",
        "datasets.config.DOWNLOADED_DATASETS_PATH": tmp_path / "downloads",
        "time.sleep": lambda _: None,  # between the client's retries
    }.items():
        monkeypatch.setattr(name, value)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def question(**settings):
    (example,) = read_source(None, Data(source=NAME, **settings))["train"]
    return example.question


def test_the_revision_that_is_asked_for_is_the_one_that_is_read(hub):
    assert question() == f"main {OLD}"
    hub.head = NEW
    for hub.refuses in ("/resolve/", "/resolve/" + NEW + "/main.jsonl"):
        for revision in (NEW, None):
            with pytest.raises(UnreachableError):
                question(revision=revision)

    hub.refuses = None
    assert question(subset="other") == f"other {NEW}"
    hub.refuses = "/"
    with pytest.raises(UnreachableError):
        question(revision=NEW)  # only another subset of it is cached

    hub.refuses = None
    assert question() == f"main {NEW}"
    hub.refuses = "/"
    assert [question(revision=commit) for commit in (OLD, NEW)] == [f"main {OLD}", f"main {NEW}"]
