"""What a finished run tells its user."""

import json

from rewardline import layout, privacy
from rewardline.storage import read_if_present, read_record
from rewardline.tracking import store
from rewardline.tracking.journal import Journal


def arm_rows() -> list[list[str]]:
    rows = [["arm", "accuracy", "95% interval", "strict", "tokens", "cut off"]]
    for arm, one in json.loads(layout.METRICS.read_text()).items():
        interval = f"{one['accuracy_low']:.1%} to {one['accuracy_high']:.1%}"
        shares = [f"{one[name]:.1%}" for name in ("accuracy", "strict_accuracy", "truncated")]
        rows.append([arm, shares[0], interval, shares[1], f"{one['mean_length']:.0f}", shares[2]])
    return rows


def verdict_lines() -> list[str]:
    verdict = read_record(layout.VERDICT)
    return [verdict["sentence"], *verdict["notes"]]


def mlflow_run_id() -> str | None:
    journal = Journal.of_results()
    return read_if_present(journal.receipt).get("run_id") if journal else None


def places() -> list[str]:
    run_id = mlflow_run_id()
    run, address = f"run {run_id}" if run_id else "not sent yet", privacy.without_logins(store.uri())
    return [
        f"Report:   {layout.REPORT.resolve()}",
        f"Adapters: {layout.ADAPTERS.resolve()}",
        f"MLflow:   {run} in {address} (`rewardline ui`)",
    ]
