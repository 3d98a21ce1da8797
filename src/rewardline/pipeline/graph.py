"""DVC's view of the workspace. As a program, it reproduces one stage."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from graphlib import TopologicalSorter
from typing import Any

from rewardline import console, processes
from rewardline.errors import RewardlineError
from rewardline.pipeline import leftovers


@contextmanager
def repository() -> Iterator[Any]:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.ERROR)
    try:
        with Repo() as repo:
            leftovers.release_dvc_locks(repo)
            yield repo
    except DvcException as error:
        causes = [error, error.__cause__] if error.__cause__ else [error]
        raise RewardlineError("DVC: " + ": ".join(map(str, causes))) from None


def stages() -> dict[str, list[str]]:
    """The stages of `dvc.yaml` in running order, each with those that it reads from."""
    with repository() as repo:
        graph = repo.index.graph
        listed = list(repo.stage.collect("dvc.yaml"))
        needs = {stage.addressing: [s.addressing for s in graph.successors(stage) if s in listed] for stage in listed}
    sorter, order = TopologicalSorter(needs), []
    ready: list[str] = []
    sorter.prepare()
    while sorter.is_active():  # of those that are ready, the first in the file
        ready = sorted([*ready, *sorter.get_ready()], key=list(needs).index)
        order.append(ready.pop(0))
        sorter.done(order[-1])
    return {name: needs[name] for name in order}


def changes(*names: str) -> dict[str, list[Any]]:
    """Why each of these stages is out of date, as `dvc status` puts it."""
    with repository() as repo:
        return repo.status(targets=list(names))


def restore(name: str) -> None:
    """DVC deletes a stage's outputs before it runs. After a failure, put the last good ones back."""
    with repository() as repo:
        repo.checkout(targets=[name], force=True, allow_missing=True)


def commit_outputs(name: str) -> None:
    """Record a stage's outputs as they are now. Unlike `dvc commit`, this leaves the record of its inputs alone."""
    with repository() as repo, repo.lock:
        stage = repo.stage.get_target(name)
        if stage.changed_outs():
            stage.save_outs()
            stage.commit()
            stage.dump(update_pipeline=False)


def push() -> int | None:
    """How many files went to the default remote; None if there is none."""
    with repository() as repo:
        return repo.push() if repo.config["core"].get("remote") else None


if __name__ == "__main__":
    # Stay until the stage has ended, so that whatever ignores the request to stop can still be killed.
    signal.signal(signal.SIGTERM, lambda *_: None)
    processes.tether()
    with console.reporting(), repository() as repo:
        from dvc.exceptions import ReproductionError
        from dvc.stage.exceptions import StageCmdFailedError

        try:
            repo.reproduce(sys.argv[1], single_item=True)
        except ReproductionError as error:
            if not isinstance(error.__cause__, StageCmdFailedError):
                raise
            sys.exit(1)  # the stage has said why
