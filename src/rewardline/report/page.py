"""The report: one HTML file that needs no network. Its size does not grow with the run."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from rewardline.records import episodes, evaluations, metrics
from rewardline.rewards import live
from rewardline.storage import read_if_present, write_text

ASSETS = Path(__file__).parent / "assets"
CURVE_POINTS = 600
STEPS_SHOWN, ROLLOUTS_PER_STEP = 40, 64
PROBLEMS_FOLLOWED, CHANGES_SHOWN = 24, 200
TEXT_CHARS = 3000
_ROLLOUT_FIELDS = (
    "completion",
    "extracted",
    "correct",
    "stop_reason",
    "tokens",
    "reward",
    "advantage",
    "log",
    "reward_error",
)


def write_report(path: Path, verdict: dict[str, Any], sft: Path, grpo: Path, results: Path | None) -> None:
    """`sft` and `grpo` hold those stages' records, and `results` the evaluations, if there are any yet."""
    history = read_if_present(grpo / live.FILE)
    edits = [version["first_step"] for version in history.get("versions", [])[1:]]
    summaries = evaluations.summaries(results) if results else {}
    data = {
        "verdict": verdict,
        "arms": [{"name": arm, "answer_format": s["answer_format"], **s["figures"]} for arm, s in summaries.items()],
        "curves": {
            "sft": _curves(sft / metrics.TRAINING),
            "grpo": _curves(grpo / metrics.TRAINING),
            "validation": _curves(grpo / metrics.VALIDATION),
        },
        "edits": edits,
        "refused": history.get("refused", []),
        "changes": _changes(results, [arm for arm in (verdict["baseline"], "sft") if arm in summaries])
        if results
        else [],
        "followed": _followed(grpo / episodes.VALIDATIONS),
        **_groups(grpo / episodes.ROLLOUTS, edits),
    }
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(ASSETS), autoescape=True)
    write_text(path, environment.get_template("report.html").render(data=data, plotly=get_plotlyjs()))


def _curves(path: Path) -> dict[str, dict[str, list[float]]]:
    """Each metric by step. A long run is averaged over stretches of steps."""
    rows = metrics.read(path)
    size = -(-len(rows) // CURVE_POINTS) or 1
    curves: dict[str, dict[str, list[float]]] = {}
    for stretch in (rows[at : at + size] for at in range(0, len(rows), size)):
        for name in sorted({name for row in stretch for name in row} - {"step", "time"}):
            curve = curves.setdefault(name, {"x": [], "y": []})
            curve["x"].append(stretch[-1]["step"])
            curve["y"].append(float(f"{fmean(row[name] for row in stretch if name in row):.5g}"))
    return curves


def _spread(steps: list[int], count: int) -> list[int]:
    return sorted({steps[round(at * (len(steps) - 1) / (count - 1))] for at in range(count)}) if steps else []


def _groups(folder: Path, edits: list[int]) -> dict[str, Any]:
    files = episodes.step_files(folder)
    steps = sorted({*_spread(list(files), STEPS_SHOWN), *(step for step in _spread(edits, 10) if step in files)})
    groups: dict[tuple[int, int], dict[str, Any]] = {}
    for step in steps:
        for at, row in enumerate(episodes.read(files[step])):
            key = (step, row["group"])
            if key not in groups and at >= ROLLOUTS_PER_STEP:
                break
            group = groups.setdefault(key, {"step": step, **_problem(row), "rollouts": []})
            parts = {name.removeprefix("reward/"): value for name, value in row.items() if name.startswith("reward/")}
            turns = json.loads(row["turns"]) if row["turns"] else None
            group["rollouts"].append(
                _short({name: row[name] for name in _ROLLOUT_FIELDS} | {"parts": parts, "turns": turns})
            )
    total = sum(map(episodes.count, files.values()))
    return {
        "groups": list(groups.values()),
        "rollouts_total": total,
        "steps_total": len(files),
        "steps_shown": len(steps),
    }


def _followed(folder: Path) -> list[dict[str, Any]]:
    files = episodes.step_files(folder)
    problems: dict[str, dict[str, Any]] = {}
    for step in _spread(list(files), 12):
        for row in episodes.read(files[step])[:PROBLEMS_FOLLOWED]:
            problems.setdefault(row["example_id"], _problem(row) | {"answers": []})["answers"].append(
                _answer(row, f"step {step}")
            )
    return list(problems.values())


def _changes(results: Path, rivals: list[str]) -> list[dict[str, Any]]:
    after = episodes.read(results / "grpo" / "test.parquet")
    changes = []
    for rival in rivals:
        before = {row["example_id"]: row for row in episodes.read(results / rival / "test.parquet")}
        for kind, is_right in (("fixed", True), ("broken", False)):
            rows = [r for r in after if r["correct"] == is_right != before.get(r["example_id"], r)["correct"]]
            problems = [
                _problem(row) | {"answers": [_answer(before[row["example_id"]], rival), _answer(row, "grpo")]}
                for row in rows[:CHANGES_SHOWN]
            ]
            changes.append({"kind": kind, "against": rival, "count": len(rows), "problems": problems})
    return changes


def _problem(row: dict[str, Any]) -> dict[str, Any]:
    return _short({"question": row["question"], "truth": row["truth"]})


def _answer(row: dict[str, Any], label: str) -> dict[str, Any]:
    fields = {name: row[name] for name in ("completion", "extracted", "correct", "stop_reason", "tokens")}
    return _short(fields | {"label": label, "turns": json.loads(row["turns"]) if row["turns"] else None})


def _short(value: Any) -> Any:
    """Long texts lose their middle: the answer is at the end."""
    if isinstance(value, dict):
        return {key: _short(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_short(inner) for inner in value]
    if isinstance(value, str) and len(value) > TEXT_CHARS:
        return f"{value[: TEXT_CHARS // 2]}\n[… {len(value) - TEXT_CHARS} characters …]\n{value[-TEXT_CHARS // 2 :]}"
    return value
