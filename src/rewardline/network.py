"""Listening for our servers, and keeping web pages away from those on loopback."""

import ipaddress
import socket
import urllib.request
from typing import Any
from urllib.parse import urlsplit

from rewardline.errors import RewardlineError


def listen(host: str, port: int, name: str) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise RewardlineError(f"{name} cannot listen on {host}, port {port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms for an acknowledgement
    return listener


def answers(url: str, seconds: float) -> bool:
    """Whether a server that we started answers in this time. It is asked directly, whatever proxy is set."""
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=seconds).close()
    except OSError:
        return False
    return True


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class SameOriginOnly:
    """ASGI middleware. A page of another origin shows in `Origin`; one that points its own name here, in `Host`."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        headers = {name: value.decode("latin-1") for name, value in scope.get("headers", [])}
        host = headers.get(b"host", "")
        try:
            allowed = is_loopback(urlsplit(f"//{host}").hostname or "")
        except ValueError:
            allowed = False
        if scope["type"] == "lifespan" or (allowed and headers.get(b"origin", f"http://{host}") == f"http://{host}"):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            body = b'{"error": {"message": "Requests from other origins or host names are refused."}}'
            await send(
                {"type": "http.response.start", "status": 403, "headers": [(b"content-type", b"application/json")]}
            )
            await send({"type": "http.response.body", "body": body})
