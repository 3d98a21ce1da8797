"""What every step gets: where it runs, and a place for what it finds."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import workloads


@dataclass(frozen=True)
class Box:
    folder: Path
    is_gpu: bool
    compile: bool

    @property
    def model(self):
        return self.folder / "model"

    @property
    def data(self):
        return self.folder / "data"

    def size(self, gpu, cpu):
        return gpu if self.is_gpu else cpu

    def words(self, **options):
        """A benchmark's command line for this box."""
        options = {"workload": self.size("gpu", "cpu"), "model": self.model, "data": self.data} | options
        words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        return [*words, "--compile" if self.compile else "--no-compile"]

    def arguments(self, **options):
        return workloads.parser("").parse_args(self.words(**options))

    def runtime(self, memory_gb):
        """The `runtime` settings."""
        return {
            "device": self.size("cuda", "cpu"),
            "precision": "auto",
            "compile": self.compile,
            "memory_gb": memory_gb,
        }


@dataclass
class Findings:
    figures: dict = field(default_factory=dict)
    problems: list = field(default_factory=list)
    tracebacks: list = field(default_factory=list)

    def add(self, **figures):
        self.figures |= {name: _short(value) for name, value in figures.items()}

    def require(self, condition, problem):
        if not condition:
            self.problems.append(problem)

    def result(self):
        lists = {"problems": self.problems, "tracebacks": self.tracebacks}
        return {"passed": not self.problems} | self.figures | {name: some for name, some in lists.items() if some}


def _short(value):
    if not isinstance(value, float):
        return value
    return float(f"{value:.4g}") if math.isfinite(value) else str(value)  # JSON has no NaN
