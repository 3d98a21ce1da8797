"""Users' functions, run in other processes so that one that hangs or crashes costs only its own result.

The standard pools can neither end one call nor start without importing the user's main script again.
"""

import faulthandler
import os
import queue
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Literal, NamedTuple

import cloudpickle

from rewardline import privacy, processes

START_SECONDS = 120.0
MOST_LOG_BYTES = 4000
READ_BYTES = 4 * MOST_LOG_BYTES
HANG_REPORT = b"Timeout ("


class Result(NamedTuple):
    value: Any
    printed: str
    failure: Literal["raised", "timeout", "crashed"] | None = None
    error: str = ""


class WorkerPool:
    """Each worker calls `make` once, then serves calls to the function that it returned. Thread-safe."""

    def __init__(self, make: Callable[[], Callable[..., Any]], size: int | None, timeout: float) -> None:
        self.size = size or min(8, os.cpu_count() or 1)
        self.workers = [_Worker(make, timeout) for _ in range(self.size)]
        self.idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self.workers:
            self.idle.put(worker)

    def call(self, *arguments: Any) -> Result:
        worker = self.idle.get()
        try:
            return worker.call(arguments)
        finally:
            self.idle.put(worker)

    def close(self) -> None:
        for worker in self.workers:
            worker.is_closed = True
            worker.stop()


class _Worker:
    def __init__(self, make: Callable[[], Callable[..., Any]], timeout: float) -> None:
        self.make, self.timeout = make, timeout
        self.process: subprocess.Popen[bytes] | None = None
        self.is_closed = False

    def call(self, arguments: tuple[Any, ...]) -> Result:
        if self.is_closed:
            return Result(None, "", "crashed", "The run is ending.")
        if self.process is None and (started := self._start()).failure:
            self.stop()
            return started
        return self._ask(arguments, self.timeout)

    def stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
            process.wait()

    def _start(self) -> Result:
        self.connection, theirs = Pipe()
        self.output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "rewardline.workers", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self.output,
                stderr=self.output,
                pass_fds=[theirs.fileno()],
                process_group=0,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"},
            )
        return self._ask(self.make, START_SECONDS)

    def _ask(self, message: Any, timeout: float) -> Result:
        self.output.truncate(0)
        self.output.seek(0)  # the worker shares this position, and would pad the file up to it
        try:
            self.connection.send_bytes(cloudpickle.dumps((message, timeout)))
            if self.connection.poll(timeout + 2):
                value, error = self.connection.recv()
                return Result(value, self._printed(), "raised" if error else None, _stored(error))
            hung = True
        except (EOFError, OSError):
            hung = HANG_REPORT in self._tail()
        self.stop()
        if hung:
            return Result(None, self._printed(), "timeout", f"No result within {timeout:g} s.\n{self._printed()}")
        return Result(None, self._printed(), "crashed", f"Its process died.\n{self._printed()}")

    def _tail(self) -> bytes:
        size = os.fstat(self.output.fileno()).st_size
        return os.pread(self.output.fileno(), READ_BYTES, max(0, size - READ_BYTES))

    def _printed(self) -> str:
        return _stored(self._tail().decode(errors="replace"))


def _stored(text: str) -> str:
    """Cut only after redacting, since part of a secret would no longer be recognised."""
    return privacy.redact(text).encode(errors="replace")[-MOST_LOG_BYTES:].decode(errors="ignore")


def _serve(connection: Connection) -> None:
    faulthandler.enable()
    processes.when_any_ends([processes.identify_parent()], lambda: os.killpg(0, signal.SIGKILL))
    function = None
    with suppress(EOFError, OSError):
        while True:
            message, timeout = cloudpickle.loads(connection.recv_bytes())
            # This timer runs outside the interpreter: it ends even `9**9**9`, and says where it hung.
            faulthandler.dump_traceback_later(timeout, exit=True)
            try:
                if function is None:
                    function, reply = message(), (None, "")
                else:
                    reply = (function(*message), "")
            except BaseException:
                reply = (None, traceback.format_exc(-4)[-READ_BYTES:])
            faulthandler.cancel_dump_traceback_later()
            connection.send(reply)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
