import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import ROOT, Workspace, wait_until

from rewardline.card import Card, weights_digest
from rewardline.evaluation.verdict import judge
from rewardline.records import episodes
from rewardline.report.page import write_report

HOSTILE = '</script><img src=x onerror="window.hit=1"><script>window.hit=1</script>'
STORED = ROOT / "tests/stored_workspace"


@pytest.fixture
def page():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(60_000)
        page.errors, page.fetched = [], []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("request", lambda request: page.fetched.append(request.url))
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        yield page


def test_the_report_works_offline_and_model_text_stays_text(workspace, page):
    records = workspace / "records/grpo"
    path = episodes.step_file(records / "rollouts", 1)
    call = {"name": HOSTILE, "arguments": "{}", "reply": HOSTILE, "outcome": "ok", "reward": -0.05}
    rows = episodes.read(path)
    rows[0] |= {
        "completion": HOSTILE,
        "question": HOSTILE,
        "log": "a log line",
        "turns": json.dumps([{"text": HOSTILE, "calls": [call]}]),
    }
    episodes.write(path, rows)
    history = workspace.json("records/grpo/reward_versions.json")
    history["versions"].append(history["versions"][0] | {"first_step": 5})
    (records / "reward_versions.json").write_text(json.dumps(history))
    verdict = workspace.json("reports/verdict.json")
    write_report(
        report := workspace / "page.html", verdict, workspace / "records/sft", records, workspace / "evaluations"
    )

    page.goto(report.as_uri())
    expect(page.locator("h1")).to_have_text(verdict["sentence"])
    expect(page.locator("#arms-chart .errorbar")).to_have_count(4)
    assert {"reward/accuracy", "reward/format"} <= set(page.locator("#curves .gtitle").all_text_contents())
    assert page.locator("#curves .shapelayer path").count() > 3
    expect(page.locator("#changes option").first).to_contain_text("fixed against")
    expect(page.locator("#followed details")).to_have_count(10)

    page.locator("#rollouts input").fill("onerror")
    page.locator("#rollouts summary").click()
    expect(page.locator("#rollouts .answer")).to_have_count(8)
    for text in (HOSTILE, "advantage", "a log line", "step reward -0.05"):
        expect(page.locator("#rollouts .answer").first).to_contain_text(text)
    page.locator("#rollouts .filter").select_option("a reward failed")
    expect(page.locator("#rollouts details")).to_have_count(0)
    assert page.evaluate("window.hit") is None and not page.errors and page.fetched == [report.as_uri()]


def test_two_runs_compare_in_mlflows_ui(workspace, page):
    workspace.set(evaluate__few_shot=3)
    workspace.dvc("repro")
    ui = workspace.start("rewardline", "ui", "--no-browser", "--mlflow-port", 0, "--prefect-port", 0)
    mlflow, prefect = wait_until(lambda: re.findall(r"http://\S+", ui.output()) or ui.poll())
    runs = workspace.runs()
    ids = json.dumps([run.info.run_id for run in runs])
    page.goto(f'{mlflow}/#/compare-runs?runs={ids}&experiments=["{runs[0].info.experiment_id}"]')
    row = page.locator("tr", has_text=re.compile(r"^evaluate\.few_shot"))
    expect(row).to_contain_text("3", timeout=60_000)
    expect(row).to_contain_text("0")
    expect(page.get_by_text("Comparing 2 Runs").first).to_be_visible()
    page.goto(prefect)
    expect(page).to_have_title(re.compile("Prefect"), timeout=60_000)


def test_a_workspace_stored_in_format_1_still_opens(tmp_path):
    workspace = Workspace(shutil.copytree(STORED, tmp_path / "stored"))
    verdict = judge(workspace / "evaluations", {"start": "sft", "reward_versions": [{}]})
    assert verdict["pairs"] == [pytest.approx(pair) for pair in workspace.json("reports/verdict.json")["pairs"]]
    write_report(
        tmp_path / "page.html",
        verdict,
        workspace / "records/sft",
        workspace / "records/grpo",
        workspace / "evaluations",
    )
    assert "16 rollouts in 4 groups" in workspace.rewardline("rewards", "rescore")

    assert Card.load(workspace / "adapters/grpo").origin["stage"] == "grpo"


def test_a_stored_adapter_keeps_the_digest_that_its_registry_holds():
    assert weights_digest(STORED / "adapters/grpo") == "8c539b74c3b80d38"
