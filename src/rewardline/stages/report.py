"""The `report` stage: metrics for DVC, the verdict, and the page."""

import json

from rewardline import layout
from rewardline.card import Card
from rewardline.errors import RewardlineError
from rewardline.evaluation.verdict import judge
from rewardline.records import evaluations, metrics
from rewardline.report.page import write_report
from rewardline.stages import inputs
from rewardline.stages.context import Context
from rewardline.storage import read_record, write_record, write_text


def run(_context: Context) -> None:
    _check_same_inputs()
    origin = Card.load(layout.ADAPTERS / "grpo").origin
    verdict = judge(layout.EVALUATIONS, origin, layout.RECORDS / "grpo")
    figures = {arm: dict(summary["figures"]) for arm, summary in evaluations.summaries().items()}
    for pair in verdict["pairs"]:
        name = f"vs_{pair['against']}"
        figures[pair["arm"]] |= {name: pair["difference"]} | {
            f"{name}_{key}": pair[key] for key in ("low", "high", "p_value")
        }
    write_text(layout.METRICS, json.dumps(figures, indent=1) + "\n")
    write_record(layout.VERDICT, verdict | {"origin": origin})
    for curve, (stage, file) in metrics.CURVES.items():
        rows = metrics.read(layout.RECORDS / stage / file)
        rows = [row for row in rows if "reward" in row] or rows  # only the first update on a batch has one
        # `dvc plots` fails on a file with no rows, which a skipped SFT would leave.
        write_text(layout.REPORTS / "curves" / f"{curve}.json", json.dumps(rows or [{"step": 0, "loss": None}]))
    write_report(layout.REPORT, verdict, layout.RECORDS / "sft", layout.RECORDS / "grpo", layout.EVALUATIONS)


def _check_same_inputs() -> None:
    """Arms are compared only if the files that the grader reads were the same for all."""
    first: dict[str, str | None] = {}
    for arm in evaluations.summaries():
        for path, content in read_record(layout.settings_file(f"evaluate@{arm}")).get("inputs", {}).items():
            if content == inputs.CHANGED or content != first.setdefault(path, content):
                raise RewardlineError(
                    f"{path} changed while the arms were evaluated, so they cannot be compared. Run again. "
                    "If your own code writes to it, keep it outside the workspace."
                )
