"""The OpenAI chat completions API over the engine."""

import asyncio
import hmac
import json
import secrets
import socket
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from jinja2 import TemplateError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rewardline.network import SameOriginOnly
from rewardline.sampling.base import Continuation
from rewardline.serving.engine import Choice, Engine
from rewardline.serving.protocol import ChatRequest

MOST_BODY_BYTES = 2**20
MOST_OPEN_CHOICES = 1024
Piece = tuple[int, str, str | None]


def serve(engine: Engine, name: str, listener: socket.socket, key: str | None) -> None:
    app = create_app(engine, name, key)
    server = uvicorn.Server(uvicorn.Config(app if key else SameOriginOnly(app), log_level="warning"))
    host, port = listener.getsockname()[:2]
    print(f"Serving the model {name!r} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
    # The engine keeps this thread: torch's workers and its compiled graphs belong to the thread that first ran them.
    threading.Thread(target=server.run, args=[[listener]], daemon=True).start()
    engine.run()


def create_app(engine: Engine, name: str, key: str | None) -> FastAPI:
    async def authorise(request: Request) -> None:
        if key and not hmac.compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong.")

    app = FastAPI(openapi_url=None, dependencies=[Depends(authorise)])
    described = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "rewardline"}

    @app.exception_handler(HTTPException)
    async def refuse(_request: Request, error: HTTPException) -> JSONResponse:
        kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
        return JSONResponse({"error": {"message": error.detail, "type": kind, "code": None}}, error.status_code)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [described]}

    @app.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> dict[str, Any]:
        if wanted != name:
            raise HTTPException(404, f"This server has one model, {name!r}.")
        return described

    @app.post("/v1/chat/completions", response_model=None)
    async def complete(request: Request) -> StreamingResponse | dict[str, Any]:
        asked = await _read(request)
        await model(asked.model)
        prompt, rows = await asyncio.to_thread(_rows, engine, asked)
        if len(engine.open) + engine.inbox.qsize() + len(rows) > MOST_OPEN_CHOICES:
            raise HTTPException(429, f"More than {MOST_OPEN_CHOICES} answers are being written. Try again shortly.")
        stops = [asked.stop] if isinstance(asked.stop, str) else asked.stop or []
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        pieces = _pieces(engine, prompt, rows, stops)
        if asked.stream:
            with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
            return StreamingResponse(_events(pieces, head, rows, with_usage), media_type="text/event-stream")
        choices: list[dict[str, Any]] = [
            {"index": at, "message": {"role": "assistant", "content": ""}} for at in range(len(rows))
        ]
        async with aclosing(pieces):
            async for at, text, reason in pieces:
                if reason == "error":
                    raise HTTPException(500, "Sampling failed; see the server's log.")
                if await request.is_disconnected():
                    break
                choices[at]["message"]["content"] += text
                choices[at]["finish_reason"] = reason
        return head | {"object": "chat.completion", "choices": choices, "usage": _usage(rows)}

    return app


async def _read(request: Request) -> ChatRequest:
    body = bytearray()
    try:
        async for chunk in request.stream():
            if len(body := body + chunk) > MOST_BODY_BYTES:
                raise HTTPException(413, "The request is larger than the limit of 1 MB.")
        return ChatRequest.model_validate_json(body)
    except ClientDisconnect:
        raise HTTPException(400, "The client left before its request was complete.") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"] if "[" not in str(part))[:100] or "The body"
        raise HTTPException(400, f"{place}: {first['msg'].removeprefix('Value error, ')}") from None


def _rows(engine: Engine, asked: ChatRequest) -> tuple[str, list[Continuation]]:
    demand = engine.demand
    limit = min(filter(None, [asked.max_completion_tokens, asked.max_tokens]), default=demand.new_tokens)
    if limit > demand.new_tokens:
        raise HTTPException(400, f"max_tokens: the limit is {demand.new_tokens}.")
    try:
        prompt = engine.render([message.plain() for message in asked.messages])
    except TemplateError as error:
        raise HTTPException(400, f"messages: the chat template refuses them: {error}") from None
    except KeyError as error:
        raise HTTPException(400, f"The task's prompt needs the column {error}; serve with --raw.") from None
    (tokens,) = engine.chat.encode([prompt])
    if len(tokens) > demand.prompt_tokens:
        raise HTTPException(400, f"messages: the prompt has {len(tokens)} tokens; the limit is {demand.prompt_tokens}.")
    seed = secrets.randbits(64) if asked.seed is None else asked.seed % 2**64
    temperature = 1.0 if asked.temperature is None else asked.temperature * (asked.temperature > 1e-5)
    return prompt, [Continuation(tokens, limit, temperature, (seed, at)) for at in range(asked.n or 1)]


async def _pieces(
    engine: Engine, prompt: str, rows: list[Continuation], stops: list[str]
) -> AsyncGenerator[Piece, None]:
    loop, pieces = asyncio.get_running_loop(), asyncio.Queue[Piece]()

    def emit(at: int, text: str, reason: str | None) -> None:
        with suppress(RuntimeError):  # the server has shut down
            loop.call_soon_threadsafe(pieces.put_nowait, (at, text, reason))

    choices = [Choice(row, prompt, stops, partial(emit, at)) for at, row in enumerate(rows)]
    for choice in choices:
        engine.inbox.put(choice)
    try:
        left = len(choices)
        while left:
            yield (piece := await pieces.get())
            left -= piece[2] is not None
    finally:  # a client that has left frees its rows
        for choice in choices:
            choice.cancelled = True


async def _events(
    pieces: AsyncGenerator[Piece, None], head: dict[str, Any], rows: list[Continuation], with_usage: bool
) -> AsyncIterator[str]:
    def event(**fields: Any) -> str:
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | fields)}\n\n"

    for at in range(len(rows)):
        yield event(choices=[{"index": at, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}])
    async with aclosing(pieces):
        async for at, text, reason in pieces:
            if reason == "error":
                yield event(error={"message": "Sampling failed; see the server's log.", "type": "server_error"})
                return
            yield event(choices=[{"index": at, "delta": {"content": text}, "finish_reason": reason}])
    if with_usage:
        yield event(choices=[], usage=_usage(rows))
    yield "data: [DONE]\n\n"


def _usage(rows: list[Continuation]) -> dict[str, int]:
    prompt, completion = len(rows[0].prompt), sum(sum(row.sampled) for row in rows)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
