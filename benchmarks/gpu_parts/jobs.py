"""Running steps in processes of their own under a time limit, so that a crash or a hang hides nothing else."""

import faulthandler
import importlib
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from gpu_parts.box import Findings

GRACE_SECONDS = 3
LOG_TAIL = 8000


class Job(NamedTuple):
    """Functions of the module `part`, called in turn in one process. They also get `variant`, if there is one."""

    part: str
    steps: tuple[str, ...]
    variant: str = ""

    def name(self, step):
        return "/".join(filter(None, (self.part, self.variant, step)))


class Runner:
    def __init__(self, box, seconds, started, file=None):
        self.box, self.longest, self.deadline, self.file = box, 0.6 * seconds, started + seconds, file
        self.results = {}
        if file:
            file.write_text("")

    def run(self, jobs, together=False):
        for some in [jobs] if together else [[job] for job in jobs]:
            seconds = min(self.longest, self.deadline - time.monotonic() - GRACE_SECONDS)
            if seconds <= 0:
                for job in some:
                    self.give_up(job.name(step) for step in job.steps)
                continue
            with ExitStack() as stack:
                running = [stack.enter_context(closing(_Process(job, self, seconds))) for job in some]
                while running := [process for process in running if process.poll()]:
                    time.sleep(0.05)

    def give_up(self, names, problem="Not run: no time was left. Raise --minutes."):
        for name in names:
            self.record(name, Findings(problems=[problem]).result())

    def record(self, name, result):
        self.results[name] = result
        self.store({"step": name} | result)
        figures = [f"{key}={value}" for key, value in result.items() if key != "passed" and not isinstance(value, list)]
        print("pass" if result["passed"] else "FAIL", name, *figures)
        for kernel in result.get("kernels", []):
            print(f"{kernel['ms']:10.1f} ms {kernel['calls']:7d} x {kernel['name']}")
        for text in (*result.get("problems", []), *result.get("tracebacks", [])):
            print(text)
        sys.stdout.flush()

    def store(self, line):
        if self.file:
            with self.file.open("a") as file:
                file.write(json.dumps(line) + "\n")


class _Process:
    def __init__(self, job, runner, seconds):
        self.runner, self.seconds, self.started = runner, seconds, time.monotonic()
        self.waiting = [job.name(step) for step in job.steps]
        self.log = runner.box.folder / f"{job.part}-{job.variant}.log"
        self.log.touch()
        context = multiprocessing.get_context("spawn" if runner.box.is_gpu else "fork")
        self.results, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_work, args=(job, runner.box, theirs, self.log, seconds))
        with theirs:
            self.process.start()

    def poll(self):
        """Record what has come in. Returns whether more may come."""
        is_alive, spent = self.process.is_alive(), time.monotonic() - self.started
        with suppress(EOFError):
            while self.waiting and self.results.poll():
                result = self.results.recv()
                self.runner.record(self.waiting.pop(0), result)
        if self.waiting and is_alive and spent < self.seconds + GRACE_SECONDS:
            return True
        self.close()
        if self.waiting:
            problem = f"Its process died with exit code {self.process.exitcode}."
            if spent >= self.seconds:
                problem = f"Its process ran past its limit of {self.seconds:.0f} s."
            printed = self.log.read_text(errors="replace")[-LOG_TAIL:]
            self.runner.record(self.waiting[0], Findings(problems=[problem], tracebacks=[printed]).result())
            self.runner.give_up(self.waiting[1:], "Not run: its process had ended.")
        return False

    def close(self):
        if not self.results.closed:
            self.results.close()
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # with the compiler's workers
            self.process.kill()
            self.process.join()


def _work(job, box, results, log, seconds):
    os.setsid()
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    faulthandler.enable(2)
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)  # says where it hung
    for step in job.steps:
        findings, started = Findings(), time.monotonic()
        try:
            work = getattr(importlib.import_module(f"gpu_parts.{job.part}"), step)
            work(box, findings, *filter(None, [job.variant]))
        except Exception as error:
            findings.problems.append(f"{type(error).__name__}: {str(error).strip()[:300]}")
            findings.tracebacks.append(traceback.format_exc())
        findings.add(seconds=time.monotonic() - started)
        results.send(findings.result())
