"""What a power cut leaves in files. The schedule's side is in test_unattended.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

from rewardline import layout, processes, storage
from rewardline.errors import RewardlineError
from rewardline.pipeline import dead_runs, graph, leftovers, lock
from rewardline.records import work
from rewardline.tracking.journal import Journal


@pytest.fixture
def repo(tmp_path, monkeypatch):
    from dvc.repo import Repo

    monkeypatch.chdir(tmp_path)
    Repo.init(no_scm=True).close()
    Path("dvc.yaml").write_text("stages:\n  one: {cmd: echo 1 > out, outs: [out]}\n")
    layout.state().mkdir()


def test_a_record_is_on_the_disk_before_it_replaces_the_last(tmp_path, monkeypatch):
    path, seen = tmp_path / "a.json", []
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append((os.fstat(descriptor).st_size, path.exists())))
    storage.write_record(path, {"a": 1})
    assert seen == [(path.stat().st_size, False)]
    storage.write_record(path, {"beat": 1}, durable=False)
    assert len(seen) == 1


@pytest.mark.parametrize("remains", [b"", b"\0" * 99, b'{"format": 1, "sta'])
def test_torn_records_do_not_stop_the_next_run(repo, remains):
    for name in ("owner.json", "runs/1/run.json", "checkpoints/grpo/key/status.json"):
        layout.state(name).parent.mkdir(parents=True, exist_ok=True)
        layout.state(name).write_bytes(remains)
    with lock.running():
        assert lock.holder()["pid"] == os.getpid() and Journal.all() == []
        assert work.status(work.claim("grpo", "other", resume=True)) == "running"
    assert lock.holder() is None


def test_a_process_of_an_earlier_boot_is_dead_whatever_its_id(repo):
    me, path = processes.identify(), layout.state("owner.json")
    storage.write_record(path, me | {"boot": "the one before"})
    assert lock.holder() is None
    storage.write_record(path, unnamed := {name: me[name] for name in ("pid", "started", "host")})
    assert lock.holder() == unnamed
    os.utime(path, (psutil.boot_time() - 60,) * 2)
    assert lock.holder() is None


def test_a_run_on_another_host_is_dead_only_if_its_own_lock_is_free(repo):
    path = layout.state("flow-runs", "run.json")
    path.parent.mkdir()
    with FileLock(held := path.with_suffix(".lock")):
        elsewhere = processes.identify() | {"host": "another", "inode": held.stat().st_ino}
        storage.write_record(path, elsewhere)
        os.link(held, kept := path.with_name("kept"))
        assert dead_runs._ended_marks() == []
    kept.replace(held)  # as a killed process leaves it
    assert dead_runs._ended_marks() == [path]
    storage.write_record(path, elsewhere | {"inode": -1})
    assert dead_runs._ended_marks() == []


def test_dvc_s_lock_is_kept_only_for_the_process_that_took_it(repo, request):
    other = subprocess.Popen([sys.executable, "-c", "input('up\\n')", "repro"], stdin=-1, stdout=-1)
    request.addfinalizer(lambda: other.communicate(b"\n"))
    other.stdout.readline()
    path = Path(".dvc/tmp/rwlock")

    def locked_by(command):
        path.write_text(json.dumps({"write": {str(Path.cwd() / "out"): {"pid": other.pid, "cmd": command}}}))

    locked_by("dvc repro")
    with pytest.raises(RewardlineError, match="is busy"):
        graph.changes("one")
    os.utime(path, (psutil.boot_time() - 60,) * 2)
    assert graph.changes("one")
    locked_by("dvc checkout")
    assert graph.changes("one")
    path.write_text("")
    assert graph.changes("one")


def test_a_torn_dvc_lock_is_set_aside_and_a_merge_conflict_is_not(repo):
    with graph.repository() as opened:
        opened.reproduce("one")
    whole = (path := Path("dvc.lock")).read_text()
    for text in (whole, f"<<<<<<< ours\n{whole}=======\n>>>>>>> theirs\n"):
        path.write_text(text)
        leftovers.set_aside_torn_dvc_lock()
        assert path.read_text() == text
    for length in (whole.index("cmd"), whole.index("md5") + 2, whole.index("size")):
        path.write_text(whole[:length])
        leftovers.set_aside_torn_dvc_lock()
        assert not path.exists() and graph.changes("one")
    path.write_text("\0" * 99)
    leftovers.set_aside_torn_dvc_lock()
    assert not path.exists()
