"""Secrets and git-ignored text stay out of what is stored."""

import json
import subprocess
from contextlib import closing

import pytest

from rewardline import Example, RewardlineError, privacy
from rewardline.config.schema import Turns
from rewardline.rewards.rubric import Rewards, Rubric
from rewardline.rollout.toolbox import Toolbox
from rewardline.tasks.gsm8k import Gsm8k
from rewardline.types import Episode, Grade
from rewardline.workers import MOST_LOG_BYTES

KEY, PASSWORD = "k3y/of+the=judge", "correct horse battery"
EXAMPLE = Example("How many?", "72")


@pytest.fixture
def repository(tmp_path, monkeypatch):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / ".gitignore").write_text("keys.py\norders.json\n")
    (tmp_path / "keys.py").write_text(f"WORD = {PASSWORD!r}\ndef fail():\n    raise ValueError('a private remark')\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    return tmp_path


def scores(repository, body, texts=("72",)):
    code = (
        "import os, urllib.parse, keys\ndef mine(prompt, completion, example):\n    key = os.environ['JUDGE_API_KEY']\n"
    )
    (repository / "mine.py").write_text(f"{code}    {body}\n    return 1.0\n")
    with closing(Rubric(Rewards.from_settings({"mine.py:mine": 1.0}))) as rubric:
        return rubric.score([[Episode.of_text(EXAMPLE, text, Grade(True), []) for text in texts]])[0]


def test_an_ignored_module_is_stored_as_a_digest_that_follows_its_edits(repository):
    (repository / "mine.py").write_text("import keys\ndef mine(completions, **_):\n    return [0]\n")
    before = Rewards.from_settings({"mine.py:mine": 1.0})
    assert PASSWORD not in json.dumps(before.record()) and "import keys" in before.record()["code"]["mine.py"]
    assert Rewards.from_record(before.record()).code == before.code
    stored = before.digest
    (repository / "keys.py").write_text("WORD = 'another'\n")
    assert Rewards.from_settings({"mine.py:mine": 1.0}).digest != stored


@pytest.mark.parametrize(
    "body",
    [
        "print('using', key, keys.WORD)",
        "raise OSError('403 for https://judge.example/?k=' + urllib.parse.quote_plus(key))",
        "return 'x' * 70 + key",
        f"print(key + 'x' * {MOST_LOG_BYTES - 12})",
        "keys.fail()",
    ],
)
def test_what_a_reward_prints_or_raises_is_redacted(repository, body):
    (score,) = scores(repository, body)
    stored = score.log + score.error
    assert "hidden]" in stored
    assert not [part for part in (KEY[:7], KEY[-7:], "k3y", PASSWORD, "private remark") if part in stored]


def test_each_call_keeps_only_its_own_prints(repository):
    logs = [score.log for score in scores(repository, "print('saw', completion)", [str(n) for n in range(40)])]
    assert logs == [f"saw {n}\n" for n in range(40)]


def test_a_tools_reply_loses_secrets_but_not_the_data_that_it_looked_up(repository):
    (repository / "orders.json").write_text('{\n"key": "a1b2c3d4e5f6a7b8c9d0e1f2"\n}')
    privacy.note_user_file("orders.json")
    (repository / "tools.py").write_text(
        "import os\ndef look() -> str:\n    return open('orders.json').read() + os.environ['JUDGE_API_KEY']\n"
    )
    with closing(Toolbox(Turns(tools=["tools.py:look"]), Gsm8k())) as toolbox:
        assert toolbox.call("look", {}, EXAMPLE, {}).reply == (repository / "orders.json").read_text() + "[hidden]"


@pytest.mark.parametrize(
    "settings",
    [
        {"user": {"api_key": "abc123"}},
        {"user": {"judge": {"apiKey": "abc123"}}},
        {"user": {"servers": [{"password": 123456}]}},
        {"user": {"token": "0f9e8d7c6b5a4321"}},
        {"user": {"database": "postgresql://ada:hunter2@db/orders"}},
        {"prompt": {"system": f"Your key is {KEY}."}},
    ],
    ids=str,
)
def test_a_secret_in_the_settings_is_refused_without_repeating_it(repository, settings):
    with pytest.raises(RewardlineError, match=r"^(user|prompt)[.\w]+ holds a secret") as error:
        privacy.refuse_secrets(settings)
    assert not any(map(str.isdigit, str(error.value)))


def test_settings_that_only_sound_secret_pass(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "rewardline")
    user = {"max_tokens": 500, "eos_token": "</s>", "sort_key": "question", "api_key": "OPENAI_API_KEY", "auth": False}
    user |= {"tokenizer": "org/model-135m", "url": "https://example.org/a?b=c", "password": None}
    assert privacy.refuse_secrets({"user": user, "tracking": {"experiment": "rewardline"}}) is None
