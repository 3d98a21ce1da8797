import json

import pytest
from datasets import Dataset
from support import json_lines

from rewardline import RewardlineError, RLTrainingTool, format_math_dataset, train
from rewardline.records import episodes


@pytest.fixture
def ask(tiny):
    tool = RLTrainingTool()
    tool.register_dataset("sums", Dataset.from_list(json_lines(tiny / "data/train.jsonl")))

    def run(action, **keys):
        return json.loads(tool.run({"action": action, **keys}))

    run.tool = tool
    return run


def test_loading_and_formatting(ask, tiny, monkeypatch):
    monkeypatch.setenv("REWARDLINE_GSM8K", str(tiny / "data"))
    loaded = ask("load_dataset", format="rl", split="test", max_samples=5, model_name=str(tiny / "model"))
    assert loaded == {
        "status": "success",
        "format": "rl",
        "split": "test",
        "dataset_size": 5,
        "sample_keys": ["question", "prompt", "ground_truth", "full_answer"],
    }
    raw = Dataset.from_list([{"question": "Six dozen?", "answer": "6 * 12 = <<6*12=72>>72\n#### 72"}])
    assert (
        format_math_dataset(raw, "sft", str(tiny / "model"))[0]["completion"]
        == "Step 1: 6 * 12 = 72\nFinal Answer: 72<|im_end|>"
    )
    assert {"action", "lora_rank", "return_details"} <= {parameter["name"] for parameter in ask.tool.get_parameters()}
    assert ask("create_reward", reward_type="length_penalty", max_length=50)["max_length"] == 50


def test_training_honours_its_keys(ask, tiny, tmp_path):
    sft = ask(
        "train",
        algorithm="sft",
        model_name=str(tiny / "model"),
        dataset="sums",
        output_dir=str(tmp_path / "sft"),
        max_samples=256,
        num_epochs=2,
        batch_size=8,
        learning_rate=1e-2,
        lora_rank=12,
        lora_alpha=24,
    )
    assert (sft["status"], sft["dataset_size"]) == ("success", 256) and sft["final_loss"] < 1
    config = json.loads((tmp_path / "sft/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (12, 24)

    ask.tool.register_reward_function("sums", lambda completions, **_: [float(len(set(text))) for text in completions])
    keys = {
        "algorithm": "grpo",
        "model_name": sft["model_path"],
        "dataset": "sums",
        "max_samples": 8,
        "batch_size": 4,
        "num_generations": 3,
        "max_new_tokens": 20,
    }
    grpo = ask("train", **keys, output_dir=str(tmp_path / "grpo"), kl_coef=0.1, clip_range=0.1, temperature=0.9)
    assert grpo["average_reward"] > 5 and grpo["audit_faults"], grpo
    rollouts = episodes.read(episodes.step_file(tmp_path / "grpo/records/rollouts", 1))
    assert len(rollouts) == 12 and max(row["tokens"] for row in rollouts) <= 20
    assert ["kl" in row for row in json_lines(tmp_path / "grpo/records/metrics.jsonl")] == [True] * 4
    components = [
        {"type": "accuracy", "weight": 1.0},
        {"type": "length_penalty", "weight": 0.5, "target_length": 10},
        {"type": "step", "step_bonus": 0.2},
    ]
    assert (
        ask(
            "train",
            **keys,
            output_dir=str(tmp_path / "mix"),
            reward_type="combined",
            reward_config={"components": components},
        )["status"]
        == "success"
    )
    assert "cannot change" in ask("train", **keys, output_dir=str(tmp_path / "rank"), lora_rank=4)["message"]

    result = ask(
        "evaluate",
        model_path=grpo["model_path"],
        dataset="sums",
        max_samples=10,
        metrics=["accuracy_at_k", "average_length"],
        k=4,
        return_details=True,
        max_new_tokens=20,
    )
    assert result["num_samples"] == len(result["details"]) == 10 and result["accuracy_at_k"] > 0
    assert result["accuracy"] == pytest.approx(1 - len(result["errors"]) / 10)


@pytest.mark.parametrize(
    ("action", "keys", "message"),
    [
        ("fly", {}, "action must be one of"),
        ("train", {"lora_r": 4}, "Did you mean lora_rank"),
        ("train", {"dataset": "sum"}, "Did you mean sums"),
        ("train", {"dataset": "sums", "kl_coef": 0.1}, "no effect on SFT"),
        ("train", {"dataset": "sums", "algorithm": "grpo", "custom_reward": "absent"}, "No reward is registered"),
        ("train", {"batch_size": "many"}, "batch_size"),
        ("create_reward", {"reward_type": "accuracy", "step_bonus": 0.2}, "no effect"),
        ("evaluate", {"model_path": "x", "metrics": ["acuracy"]}, "Did you mean accuracy"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(ask, action, keys, message):
    result = ask(action, **keys)
    assert result["status"] == "error" and message in result["message"]


def test_the_api_refuses_settings_it_would_ignore_and_folders_it_would_spoil(tiny, sums, tmp_path):
    with pytest.raises(RewardlineError, match=r"grpo\.kl has no effect"):
        train("sft", tiny / "model", sums["train"], tmp_path, settings={"grpo.kl": 0.1})
    (tmp_path / "records").mkdir()
    (tmp_path / "records/mine.txt").touch()
    with pytest.raises(RewardlineError, match="holds other files"):
        train("sft", tiny / "model", sums["train"], tmp_path)
