"""Running one stage of `dvc.yaml`: the lock, the journal, and ending with whoever started it."""

import gc
import importlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from rewardline import console, interrupt, layout, processes
from rewardline.errors import RewardlineError, UnreachableError, suggest
from rewardline.pipeline import configure, last_good, lock
from rewardline.records import history, work
from rewardline.records.progress import Progress
from rewardline.stages import inputs
from rewardline.stages.context import Context
from rewardline.storage import write_record
from rewardline.tracking import sync
from rewardline.tracking.journal import FAILED, KILLED, RUNNING, Journal

ON_MODEL = (*layout.TRAINED, *(f"evaluate@{arm}" for arm in layout.ARMS))
STAGES = ("configure", "download", "format", *ON_MODEL, "report", "track")
log = logging.getLogger(__name__)


def failure_file() -> Path:
    """DVC hides a stage's exit code, so the flow reads here why it failed."""
    return layout.state("failure.json")


def run_stage(name: str) -> None:
    if name not in STAGES:
        raise RewardlineError(f"There is no stage {name}. {suggest(name, STAGES)}")
    with lock.staging() as owner:
        interrupt.install()
        processes.when_any_ends([processes.identify(one) for one in lock.lineage(owner["pid"])], processes.stop_self)
        layout.state("progress.json").unlink(missing_ok=True)
        try:
            if name == "configure":
                last_good.keep()
                history.keep()
                configure.configure()
            elif name == "track":
                _track(owner)
            else:
                _run(name, owner)
        except Exception as error:
            with suppress(OSError):
                write_record(
                    failure_file(), {"error": console.explain(error), "retry": isinstance(error, UnreachableError)}
                )
            raise


def execute(context: Context, journal: Journal | None) -> None:
    """The stage's own work. Only the process that has the journal reports."""
    if journal:
        Progress.file = layout.state("progress.json")
        context.announce = lambda folder: journal.update(live=journal.read()["live"] | {context.name: folder.name})
    module = _module(context.name)
    gc.freeze()  # each full collection would otherwise walk all that was imported, for 0.4 s
    try:
        with inputs.recording(context.name, context.record, int(os.environ.get("RANK", 0))):
            module.run(context)
    finally:
        gc.unfreeze()  # or Triton reports its objects as leaked when the process ends


def close_running(status: str, error: str | None = None) -> None:
    for journal in Journal.all():
        if journal.read()["status"] == RUNNING:
            journal.update(status=status, error=error)
    sync.sync_pending()


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"rewardline.stages.{name.partition('@')[0]}")


def _run(name: str, owner: dict[str, Any]) -> None:
    context = Context.load(name)
    with _journalled(name, owner) as journal:
        module = _module(name)
        if context.record.get("code") not in (None, configure.code_digest(name)):
            raise RewardlineError("Rewardline's code changed after this run was configured. Run again.")
        runtime = context.params.runtime
        if hasattr(module, "is_off") and module.is_off(context):
            module.skip(context)
        elif name in ON_MODEL and runtime.processes * runtime.hosts > 1:
            from rewardline.pipeline import parallel

            parallel.lead(name, runtime, journal)
        else:
            execute(context, journal)


@contextmanager
def _journalled(name: str, owner: dict[str, Any]) -> Iterator[Journal]:
    declared = {name: inputs.declared(name)} if name in layout.TRAINED else {}
    journal = Journal.open(owner, declared)
    before = journal.read()
    journal.update(status=RUNNING, stage=name, owner=owner, error=None, declared=before.get("declared", {}) | declared)
    if before["status"] != RUNNING or before.get("owner") != owner:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        follower = {"DVC_ROOT": str(layout.home())}
        processes.start_module(
            "rewardline.tracking.follower", str(journal.folder), env=follower, cwd=layout.home(), **quiet
        )
    try:
        yield journal
    except KeyboardInterrupt:
        last_good.put_back(name)
        journal.update(status=KILLED)
        print(f"{name} was stopped. The same command goes on from here.", file=sys.stderr)
        raise
    except Exception as error:
        last_good.put_back(name)
        with suppress(OSError):
            close_running(FAILED, console.explain(error))
        raise


def _track(owner: dict[str, Any]) -> None:
    ran = any(
        record["status"] == RUNNING and record.get("owner") == owner for record in map(Journal.read, Journal.all())
    )
    if ran or not Journal.of_results():
        Journal.open(owner).finish()
    work.deliver()
    close_running(KILLED)  # no other run can be alive beside this one
    Journal.note_whole_run()
