"""Finished runs, read back from MLflow."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rewardline import layout
from rewardline.errors import RewardlineError, suggest
from rewardline.storage import read_record
from rewardline.tracking import store


@dataclass
class Run:
    id: str
    name: str
    params: dict[str, str]
    tags: dict[str, str]
    evaluations: Path
    grader: dict[str, Any]
    """All that went into grading its answers."""


def fetch_run(experiment: str, wanted: str, folder: Path) -> Run:
    """By name, by the start of its id, or as `latest` or `previous`. Its evaluations are downloaded into `folder`."""
    with store.connected() as client:
        experiments = [store.experiment_id(client, experiment)]
        runs = store.every_page(client.search_runs, experiments, "status = 'FINISHED'", order_by=["end_time DESC"])
        runs = [run for run in runs if "rewardline.run" in run.data.tags]
        at = {"latest": 0, "previous": 1}.get(wanted)
        found = [
            run
            for run in runs
            if run.info.run_name == wanted or (len(wanted) > 3 and run.info.run_id.startswith(wanted))
        ]
        found = runs[at : at + 1] if at is not None else found
        if not found and re.fullmatch("[0-9a-f]{32}", wanted):
            everywhere = [one.experiment_id for one in store.every_page(client.search_experiments)]
            found = client.search_runs(everywhere, f"attributes.run_id = '{wanted}' and status = 'FINISHED'")
        if len(found) != 1:
            hint = "Give its id." if found else suggest(wanted, [run.info.run_name for run in runs])
            raise RewardlineError(
                f"{len(found) or 'No'} finished runs of the experiment {experiment} match {wanted}. {hint}"
            )
        run = found[0]
        folder.mkdir(parents=True, exist_ok=True)
        path = store.download(f"{run.info.artifact_uri}/{layout.EVALUATIONS}", folder)
        settings = store.download(f"{run.info.artifact_uri}/{layout.settings_file('evaluate@grpo')}", folder)
        record = read_record(settings)
        grader = {name: record.get(name) for name in ("code", "user_code", "packages", "inputs")}
        grader["task"] = record["settings"]["task"]
        return Run(run.info.run_id, run.info.run_name, run.data.params, run.data.tags, path, grader)
