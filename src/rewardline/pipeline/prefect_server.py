"""The workspace's own Prefect server. Prefect's temporary one would outlive a killed run and answer any web page."""

import asyncio
import json
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from filelock import FileLock

from rewardline import console, layout, processes
from rewardline.errors import RewardlineError
from rewardline.network import SameOriginOnly, answers, listen
from rewardline.privacy import redact
from rewardline.storage import read_if_present, write_record

START_SECONDS = 180


@contextmanager
def prefect_api(lasting: bool = False, port: int = 0) -> Iterator[str]:
    """Point Prefect at PREFECT_API_URL, at the server that already serves this workspace, or at a new one.

    Only a `lasting` server has the scheduler and the UI, and is offered to other commands. Import Prefect afterwards.
    """
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if url := os.environ.get("PREFECT_API_URL"):
        from prefect import get_client

        with get_client(sync_client=True) as client:
            if error := client.api_healthcheck():
                raise RewardlineError(redact(f"PREFECT_API_URL does not answer ({error}). Start it, or unset it."))
        with nullcontext() if lasting else _watched():
            yield url
        return
    home = layout.state("prefect")
    home.mkdir(parents=True, exist_ok=True)
    os.environ["PREFECT_HOME"] = str(home)
    known, server = read_if_present(home / "server.json"), None
    try:
        if lasting and processes.is_alive_as_stored(known, home / "server.json"):
            url = known["url"]
        else:
            # A run has a server of its own even then, so that closing `rewardline ui` cannot end it.
            with listen("127.0.0.1", port, "Prefect") as listener, (home / "server.log").open("a") as output:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
                server = processes.start_module(
                    "rewardline.pipeline.prefect_server",
                    str(listener.fileno()),
                    "lasting" if lasting else "brief",
                    pass_fds=[listener.fileno()],
                    stdout=output,
                    stderr=subprocess.STDOUT,
                )
        os.environ["PREFECT_API_URL"] = url
        from prefect import flow  # noqa: F401  (a second of imports, while the server starts)

        if server:
            # The socket already listens, so this waits for as long as the server takes to start.
            if not answers(f"{url}/health", START_SECONDS):
                raise RewardlineError(f"The Prefect server did not start. See {home / 'server.log'}.")
            if lasting:
                import psutil

                write_record(home / "server.json", processes.identify(psutil.Process(server.pid)) | {"url": url})
        yield url
    finally:
        os.environ.pop("PREFECT_API_URL", None)
        if server:
            _flush()
            processes.stop(server)


@contextmanager
def _watched() -> Iterator[None]:
    """An outside server stays up when this process is killed, so another process stands by to tell it."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    watcher = processes.start_module("rewardline.pipeline.dead_runs", json.dumps(processes.identify()), env={}, **quiet)
    try:
        yield
    finally:
        processes.stop(watcher)


def _flush() -> None:
    """Task states and logs travel in the background, and would be lost with the server."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    with suppress(Exception):
        APILogWorker.drain_all(timeout=2)
        EventsWorker.drain_all(timeout=2)
        time.sleep(0.3)


def _serve(descriptor: int, lasting: bool) -> None:
    os.environ |= {
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(layout.state("prefect", "ui")),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    }
    import uvicorn
    from prefect.server.api.server import create_app

    _create_database()
    logging.getLogger("prefect").setLevel(logging.WARNING)
    config = uvicorn.Config(
        SameOriginOnly(create_app(ephemeral=not lasting)), log_level="warning", timeout_graceful_shutdown=1
    )
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


def _create_database() -> None:
    """One process at a time, and anew if the last attempt was killed: half a migration cannot be continued."""
    from prefect.server.database import provide_database_interface

    home = layout.state("prefect")
    with FileLock(home / "create.lock"):
        if not (home / "prefect.db").exists() or (home / "creating").exists():
            (home / "creating").touch()
            for stale in home.glob("prefect.db*"):
                stale.unlink()
            asyncio.run(provide_database_interface().create_db())
            (home / "creating").unlink()


if __name__ == "__main__":
    processes.tether()
    console.collect_rarely()
    _serve(int(sys.argv[1]), sys.argv[2] == "lasting")
