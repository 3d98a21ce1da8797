"""A stage on several processes, on one host or on several that share the workspace.

They meet through files in the state folder, so on one host nothing listens beyond loopback.
"""

import logging
import os
import shutil
import sys
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from rewardline import console, interrupt, layout, processes
from rewardline.config.schema import Runtime
from rewardline.errors import RewardlineError
from rewardline.pipeline.stage import execute
from rewardline.stages.context import Context
from rewardline.storage import read_if_present, read_record, write_record
from rewardline.tracking.journal import Journal

JOIN_SECONDS = 600
SILENCE_SECONDS = 30
log = logging.getLogger(__name__)


def lead(stage: str, runtime: Runtime, journal: Journal) -> None:
    shutil.rmtree(layout.state("jobs"), ignore_errors=True)
    job = layout.state("jobs", uuid.uuid4().hex)
    facts = {"stage": stage, "folder": os.path.relpath(Path.cwd(), layout.home()), "journal": journal.folder.name}
    write_record(job / "job.json", facts | {"processes": runtime.processes, "hosts": runtime.hosts})
    if runtime.hosts > 1:
        log.info("%s waits for `rewardline join N` on hosts 1 to %d.", stage, runtime.hosts - 1)
    _serve(job, 0)


def join(host: int) -> None:
    """Take part in each stage that the first host starts, until stopped."""
    log.info("Host %d waits for stages in %s.", host, layout.home())
    while True:
        for job in (path.parent for path in layout.state("jobs").glob("*/job.json")):
            facts = read_if_present(job / "job.json")
            if facts and not (job / f"host-{host}.json").exists() and not (job / "failure.json").exists():
                if host >= facts["hosts"]:
                    raise RewardlineError(f"runtime.hosts is {facts['hosts']}, so there is no host {host}.")
                try:
                    _serve(job, host)
                except (RewardlineError, FileNotFoundError) as error:
                    log.warning("%s ended early: %s", facts["stage"], error)
        time.sleep(0.3)


def _serve(job: Path, host: int) -> None:
    """Run this host's processes until all end, one fails, or another host falls silent."""
    facts = read_record(job / "job.json")
    count, hosts = facts["processes"], facts["hosts"]
    env = {"WORLD_SIZE": str(count * hosts), "LOCAL_WORLD_SIZE": str(count), "DVC_ROOT": str(layout.home())}
    env["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or str(max(1, (os.cpu_count() or 1) // count))
    if hosts == 1 and sys.platform == "linux":
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    places = [{"RANK": str(host * count + local), "LOCAL_RANK": str(local)} for local in range(count)]
    children = [
        processes.start_module(
            "rewardline.pipeline.parallel", str(job), env=env | at, cwd=layout.home() / facts["folder"]
        )
        for at in places
    ]
    heard: dict[int, tuple[Any, float]] = dict.fromkeys(set(range(hosts)) - {host}, ({}, time.monotonic()))
    try:
        while any(codes := [child.poll() for child in children]) or None in codes:
            write_record(job / f"host-{host}.json", {"beat": time.time()}, durable=False)
            failure = read_if_present(job / "failure.json").get("error")
            if failure or any(codes):
                raise RewardlineError(failure or f"A process on host {host} died; the exit codes are {codes}.")
            for other, (last, at) in heard.items():
                if (beat := read_if_present(job / f"host-{other}.json")) != last:
                    heard[other] = (beat, time.monotonic())
                elif not beat.get("done") and time.monotonic() - at > (SILENCE_SECONDS if beat else JOIN_SECONDS):
                    raise RewardlineError(f"Host {other} {'fell silent' if beat else 'never joined'}.")
            time.sleep(0.2)
        with suppress(FileNotFoundError):
            write_record(job / f"host-{host}.json", {"done": True})
    except BaseException as error:
        _fail(job, str(error) or f"Host {host} was stopped.")
        raise
    finally:
        processes.stop(*children)


def _fail(job: Path, reason: str) -> None:
    if job.exists() and not (job / "failure.json").exists():
        write_record(job / "failure.json", {"error": reason})


def _work(job: Path) -> None:
    import torch.distributed as dist
    from accelerate import PartialState

    from rewardline.engine import hardware, ranks

    facts = read_record(job / "job.json")
    context = Context.load(facts["stage"])
    is_gpu = hardware.detect(context.params.runtime.device).is_gpu
    # Ranks wait for each other through validation and compilation; a dead one is noticed by `_serve`, not by this.
    meeting = {"store": dist.FileStore(str(job / "store"), ranks.count()), "timeout": timedelta(hours=6)}
    dist.init_process_group("nccl" if is_gpu else "gloo", world_size=ranks.count(), rank=ranks.index(), **meeting)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # Accelerate wants them, though the group exists
    PartialState(cpu=not is_gpu)
    if ranks.index():
        logging.getLogger("rewardline").setLevel(logging.ERROR)
    execute(context, None if ranks.index() else Journal(layout.state("runs", facts["journal"])))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    processes.tether()
    interrupt.install()
    with console.reporting():
        try:
            _work(Path(sys.argv[1]))
        except RewardlineError as error:
            _fail(Path(sys.argv[1]), str(error))
            sys.exit(1)
