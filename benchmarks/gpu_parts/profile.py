"""Where the device's time goes in a run's last step."""

import json
import time
from collections import Counter

import torch
from torch.profiler import ProfilerActivity
from transformers import TrainerCallback

from gpu_parts import watch

COSTLIEST = 20


class StepProfile(TrainerCallback):
    def __init__(self, box):
        self.box, self.trace = box, box.folder / "trace.json"
        self.profiler = torch.profiler.profile(activities=[box.size(ProfilerActivity.CUDA, ProfilerActivity.CPU)])

    def on_step_end(self, _args, state, _control, **_):
        if self.box.is_gpu:
            torch.cuda.synchronize()
        if state.global_step == 1:
            self.first_graphs = watch.graphs()
        if state.global_step == state.max_steps - 1:
            self.profiler.start()
            self.started = time.perf_counter()
        if state.global_step == state.max_steps:
            self.seconds = time.perf_counter() - self.started
            self.profiler.stop()
            self.warm_graphs = watch.graphs() - self.first_graphs

    def figures(self):
        # The profiler's own tables would first build a Python object for each of some 100,000 launches.
        self.profiler.export_chrome_trace(str(self.trace))
        kinds = self.box.size(("kernel", "gpu_memcpy", "gpu_memset"), ("cpu_op",))
        events = json.loads(self.trace.read_text(errors="replace"), strict=False)["traceEvents"]
        events = [event for event in events if event.get("cat") in kinds]
        microseconds, calls = Counter(), Counter(event["name"] for event in events)
        for event in events:
            microseconds[event["name"]] += event["dur"]
        kernels = [
            {"name": name[:80], "ms": round(total / 1e3, 1), "calls": calls[name]}
            for name, total in microseconds.most_common(COSTLIEST)
        ]
        busy = _covered(events) / 1e6
        return {"profiled_s": self.seconds, "busy_s": busy, "idle_share": 1 - busy / self.seconds, "kernels": kernels}


def _covered(events):
    """The time in which at least one of them ran."""
    total = reached = 0.0
    for start, end in sorted((event["ts"], event["ts"] + event["dur"]) for event in events):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
