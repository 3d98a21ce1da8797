"""How far a stage is and how long it has left: printed, and kept where `rewardline status` reads it."""

import logging
import time
from collections import deque
from pathlib import Path

from rewardline.storage import write_record

PRINT_SECONDS = 10
log = logging.getLogger(__name__)


class Progress:
    file: Path | None = None
    """Set by a stage that runs in a workspace."""

    def __init__(self, name: str, total: int, done: int = 0) -> None:
        self.name, self.total = name, total
        self.marks = deque([(time.monotonic(), done)], 200)
        self.printed = self.written = 0.0

    def update(self, done: int, detail: str = "") -> None:
        now, finished = time.monotonic(), done >= self.total
        if (now - self.written < 1 and not finished) or done <= self.marks[-1][1]:
            return
        self.written = now
        self.marks.append((now, done))
        since, before = self.marks[len(self.marks) > 2]  # the first stretch includes starting up
        left = (self.total - done) * (now - since) / (done - before)
        if self.file:
            record = {"name": self.name, "done": done, "total": self.total, "ends": time.time() + left}
            write_record(self.file, record, durable=False)
        if now - self.printed >= PRINT_SECONDS or finished:
            self.printed = now
            parts = [f"{self.name} {done}/{self.total}", detail, "" if finished else f"{duration(left)} left"]
            log.info("  ".join(filter(None, parts)))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"
