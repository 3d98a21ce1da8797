"""Noticing a fall back to a slower path, which the product survives and this check must not."""

import gc
import logging
import sys
import traceback
from contextlib import contextmanager

import torch
import workloads
from torch._dynamo import utils as dynamo

from rewardline.rollout import fast_path


def graphs():
    return dynamo.counters["stats"]["unique_graphs"]


@contextmanager
def peak_memory(findings):
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        yield
    finally:
        findings.add(peak_gb=workloads.peak_gb())


@contextmanager
def fast_path_only(findings, compile):
    """Also records the peak of memory, and what the compiler did."""
    listener, before, compile_s = _Listener(findings), graphs(), _compile_seconds()
    dynamo.clear_compilation_metrics()
    dynamo.counters["graph_break"].clear()
    fast_path.log.setLevel(logging.INFO)
    fast_path.log.addHandler(listener)
    try:
        with peak_memory(findings), torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
            yield
    finally:
        fast_path.log.removeHandler(listener)
        again = sum(bool(one.is_forward and one.cache_size) for one in dynamo.get_compilation_metrics())
        findings.add(compile_s=_compile_seconds() - compile_s, graphs=graphs() - before, recompilations=again)
    findings.require(listener.has_heard, "The fast path was never set up.")
    findings.require(graphs() or not compile, "Nothing was compiled.")
    for reason in dynamo.counters["graph_break"]:
        findings.problems.append(f"The compiler left part of a graph uncompiled: {reason[:300]}")


def _compile_seconds():
    return float(dynamo.calculate_time_spent()["total_wall_time"])


class _Listener(logging.Handler):
    """The fast path announces itself, and warns of every step down."""

    def __init__(self, findings):
        super().__init__()
        self.findings, self.has_heard = findings, False

    def emit(self, record):
        self.has_heard = True
        if record.levelno >= logging.WARNING:
            self.findings.problems.append(record.getMessage())
            if sys.exception():
                self.findings.tracebacks.append(traceback.format_exc())
