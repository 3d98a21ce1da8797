"""Clients that leave `serve` early. The engine is a stand-in that writes until it is told to stop."""

import json
import logging
import queue
import socket
import struct
import threading
import time
from types import SimpleNamespace

import pytest
import uvicorn
from support import wait_until

from rewardline.network import SameOriginOnly, listen
from rewardline.sampling.base import Demand
from rewardline.serving.server import create_app


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_may_leave_at_any_point(stream, caplog):
    engine = SimpleNamespace(demand=Demand(1, 1, 9, 9), open={}, inbox=queue.SimpleQueue(), render=str)
    engine.chat = SimpleNamespace(encode=lambda _: [[1]])
    server = uvicorn.Server(uvicorn.Config(SameOriginOnly(create_app(engine, "m", None)), log_config=None))
    listener = listen("127.0.0.1", 0, "The test")
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "?"}], "stream": stream})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n"
    whole = f"{head}Content-Length: {len(body)}\r\n\r\n{body}"
    wait_until(lambda: server.started)
    for sent in (head, whole.removesuffix(body), whole[:-9], f"{head}Transfer-Encoding: chunked\r\n\r\n9\r\n{{", whole):
        for abruptly in (0, 1):
            with socket.create_connection(listener.getsockname()) as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", abruptly, 0))
                client.sendall(sent.encode())
                choice = engine.inbox.get(timeout=30) if sent == whole else None
                time.sleep(0.02)
            if choice:
                wait_until(lambda: choice.emit("more", None) or choice.cancelled, 10)  # noqa: B023
    server.should_exit = True
    thread.join(10)
    assert not thread.is_alive()
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == []
