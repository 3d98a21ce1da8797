"""What reaches the terminal."""

import errno
import gc
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rewardline import privacy
from rewardline.errors import RewardlineError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model's or a file's text must not steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def table(rows: Sequence[Sequence[object]]) -> str:
    from tabulate import tabulate

    header, *body = [[printable(str(cell)) for cell in row] for row in rows]
    return tabulate(body, header, disable_numparse=True)


def explain(error: BaseException) -> str:
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(error):
        return "The disk is full. Free some space and run the same command again; it goes on from its last checkpoint."
    is_plain = isinstance(error, RewardlineError | OSError)
    return privacy.redact(str(error) if is_plain else f"{type(error).__name__}: {error}")


def collect_rarely() -> None:
    """Half the time of importing torch and TRL goes to garbage collection."""
    gc.set_threshold(200_000)


@contextmanager
def reporting() -> Iterator[None]:
    """Show progress, and end with a message and an exit code where the user can do something about an error."""
    collect_rarely()
    handler, log = logging.StreamHandler(sys.stderr), logging.getLogger("rewardline")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        yield
    except BrokenPipeError:
        sys.exit(141)
    except (RewardlineError, OSError) as error:
        print(f"Error: {printable(explain(error))}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
    except KeyboardInterrupt:
        sys.exit(130)
