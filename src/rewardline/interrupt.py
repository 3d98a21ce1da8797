"""SIGTERM and Ctrl-C as an exception, held back while state is half changed."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_held = False
_pending = False


class Interrupted(KeyboardInterrupt):
    pass


def install() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGTERM:  # respect nohup
            signal.signal(number, _on_signal)


@contextmanager
def held(hold: bool = True) -> Iterator[None]:
    """Hold interruptions back, or with `hold=False` let them through again."""
    global _held
    before, _held = _held, hold
    try:
        _raise_if_due()
        yield
    finally:
        _held = before
    _raise_if_due()


def _on_signal(_number: int, _frame: object) -> None:
    global _pending
    _pending = True
    # The signal often comes twice, from the terminal and from the parent; the second must not break the clean-up.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    _raise_if_due()


def _raise_if_due() -> None:
    if _pending and not _held:
        raise Interrupted
