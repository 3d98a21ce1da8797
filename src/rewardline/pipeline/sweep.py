"""A grid of settings and seeds as DVC experiments. They share whatever stages their settings leave alone."""

import json
import logging
import math
import subprocess
import time
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from rewardline import layout, processes
from rewardline.config.assignments import parse_grid
from rewardline.errors import RewardlineError
from rewardline.pipeline import edits, leftovers, lock, workspace

MOST_RUNS = 1000
log = logging.getLogger(__name__)


@dataclass
class Cell:
    settings: dict[str, Any]
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    """The GRPO arm's, by experiment."""
    failed: list[str] = field(default_factory=list)

    def values(self, name: str) -> list[float]:
        return [figures[name] for figures in self.figures.values()]


def sweep(grid: list[str], seeds: list[int]) -> list[Cell]:
    """The cells, best on validation first. Seeds are GRPO's, so every experiment can start from one SFT adapter."""
    axes = parse_grid(grid)
    if math.prod(map(len, axes.values())) * len(seeds or [0]) > MOST_RUNS:
        raise RewardlineError(f"This sweep has more than the limit of {MOST_RUNS} runs.")
    cells = [Cell(dict(zip(axes, values, strict=True))) for values in product(*axes.values())]
    runs = [(cell, cell.settings | seed) for cell in cells for seed in [{"grpo.seed": seed} for seed in seeds] or [{}]]
    for _, settings in runs:
        edits.checked(settings)
    prefix = time.strftime("sweep-%m%d-%H%M%S")
    with lock.running():
        leftovers.set_aside_torn_dvc_lock()
        for number, (cell, settings) in enumerate(runs, 1):
            name = f"{prefix}-{number}"
            log.info("Experiment %d of %d, %s: %s", number, len(runs), name, json.dumps(settings))
            if figures := _run(name, settings):
                cell.figures[name] = figures
            else:
                cell.failed.append(name)
    return sorted(cells, key=lambda cell: -fmean(cell.values("validation_accuracy") or [-1]))


def rows(cells: list[Cell]) -> list[list[str]]:
    def spread(values: list[float]) -> str:
        return f"{fmean(values):.1%}" + (f" ± {stdev(values):.1%}" if len(values) > 1 else "") if values else ""

    table = [[*cells[0].settings, "validation", "test", "experiments"]]
    for cell in cells:
        names = " ".join([*cell.figures, *(f"{name} (failed)" for name in cell.failed)])
        accuracies = [spread(cell.values(name)) for name in ("validation_accuracy", "accuracy")]
        table.append([*map(json.dumps, cell.settings.values()), *accuracies, names])
    return table


def _run(name: str, settings: dict[str, Any]) -> dict[str, float] | None:
    """In a temporary copy, so that the workspace stays as it is."""
    env = workspace.identity(Path())
    child = processes.start_module(
        "rewardline.pipeline.experiment", name, json.dumps(settings), env=env, stdout=subprocess.DEVNULL
    )
    try:
        if child.wait():
            return None
    finally:
        processes.stop(child)
    import dvc.api

    return json.loads(dvc.api.read(str(layout.METRICS), rev=name))["grpo"]
