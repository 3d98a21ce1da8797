"""Kill the smoke pipeline at random moments, in random ways, and compare its adapters with an unbroken run's."""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import Workspace, json_lines, wait_until

WAYS = {
    "SIGKILL": lambda run, _: run.kill(),
    "SIGTERM": lambda run, _: run.terminate(),
    "Ctrl-C": lambda run, _: os.killpg(run.pid, signal.SIGINT),
    "SIGKILL to every process": lambda _, workspace: [process.kill() for process in workspace.processes()],
}


def make(folder):
    workspace = Workspace.create(folder)
    workspace.set(
        sft__epochs=5.0,
        sft__learning_rate=3e-3,
        grpo__max_steps=200,
        grpo__validate_every=50,
        runtime__checkpoint_seconds=0.5,
    )
    workspace.set(grpo__guards__no_signal_steps=None)
    return workspace


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, root = random.Random(args.seed), Path(tempfile.mkdtemp())
    unbroken, broken = make(root / "unbroken"), make(root / "broken")
    unbroken.dvc("repro")
    for number in range(1, args.kills + 1):
        command, way = rng.choice([("dvc", "repro"), ("rewardline", "run")]), rng.choice(list(WAYS))
        run = broken.start(*command)
        time.sleep(rng.uniform(0.5, 12 if command[0] == "dvc" else 16))
        if run.poll() is not None:
            assert run.returncode == 0, run.output()
            print(number, "the run had finished")
            continue
        stages = [
            line for line in run.output().splitlines() if line.startswith("Running stage") or line.endswith(": running")
        ]
        family = broken.processes()
        WAYS[way](run, broken)
        killed = time.monotonic()
        run.wait(10)
        wait_until(lambda: not broken.processes(), 10)
        print(number, " ".join(command), way, stages[-1:], f"gone in {time.monotonic() - killed:.1f} s", flush=True)
        broken.wait_until_empty(family)
    broken.rewardline("run")
    (record,) = broken.runs()
    logged = sorted(point.step for point in broken.mlflow().get_metric_history(record.info.run_id, "grpo/reward"))
    stored = [row["step"] for row in json_lines(broken / "records/grpo/metrics.jsonl")]
    assert logged == stored == list(range(1, 201)) and record.info.status == "FINISHED"
    assert all(broken.weights(stage) == unbroken.weights(stage) for stage in ("sft", "grpo"))
    print("One MLflow run, no step twice, and both adapters byte for byte the unbroken run's.")
