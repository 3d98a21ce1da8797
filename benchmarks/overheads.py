"""Start-up, an unchanged pipeline, grading, and a large report. Run it in a finished workspace."""

import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import workloads


def best_of(count, work):
    seconds = []
    for _ in range(count):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def command(*words):
    return best_of(3, lambda: subprocess.run(words, check=True, capture_output=True))


def large_report(rollouts):
    """This run's rollouts, repeated over as many steps as it takes."""
    from playwright.sync_api import sync_playwright

    from rewardline.records import episodes, metrics
    from rewardline.report.page import write_report

    folder = Path(shutil.copytree("records/grpo", Path(tempfile.mkdtemp(), "grpo")))
    files, rows = (
        list(episodes.step_files(Path("records/grpo/rollouts")).values()),
        metrics.read(folder / metrics.TRAINING),
    )
    steps = range(1, -(-rollouts // episodes.count(files[0])) + 1)
    for step in steps:
        shutil.copy(files[step % len(files)], episodes.step_file(folder / episodes.ROLLOUTS, step))
    metrics.write(folder / metrics.TRAINING, [rows[step % len(rows)] | {"step": step} for step in steps])
    page, verdict = folder / "report.html", json.loads(Path("reports/verdict.json").read_text())
    seconds = best_of(1, lambda: write_report(page, verdict, Path("records/sft"), folder, Path("evaluations")))
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        tab = browser.new_page()
        opening = best_of(1, lambda: tab.goto(page.as_uri()))
    size = page.stat().st_size / 2**20
    shutil.rmtree(folder)
    return {"report_write_s": seconds, "report_open_s": opening, "report_mb": size}


if __name__ == "__main__":
    from rewardline.tasks.gsm8k import Gsm8k

    task, examples = Gsm8k(), workloads.gsm8k(workloads.parser(__doc__).parse_args(), "train")
    solutions = [(example, task.completion(example)) for example in examples]
    results = {
        "help_s": command("rewardline", "--help"),
        "unchanged_repro_s": command("dvc", "repro"),
        "unchanged_run_s": command("rewardline", "run"),
        "gradings_per_s": len(solutions) / best_of(3, lambda: [task.grade(*pair) for pair in solutions]),
    }
    workloads.report(results | large_report(500_000))
