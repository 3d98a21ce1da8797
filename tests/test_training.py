import json
from collections import Counter
from statistics import fmean

import pytest
import torch
from datasets import Dataset
from models import gradient, grpo_run, relative_gap
from peft import PeftModel
from safetensors.torch import load_file
from support import json_lines
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOTrainer, SFTConfig, SFTTrainer

from rewardline import RewardlineError, evaluate, format_data, train
from rewardline.config.schema import Grpo
from rewardline.records import episodes
from rewardline.training import checkpoints, guards, rejection, sft
from rewardline.training.problems import Problems
from rewardline.training.trl_trainers import PackedGRPOTrainer, PackedSFTTrainer

WEIGHTS = "adapter_model.safetensors"
LOSSES = ["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "vespo", "luspo"]


def compare_with_stock(run, monkeypatch):
    """At each step, TRL's own forward pass and loss on the same batch. Returns the gaps as they are measured."""
    trainer, gaps, seen = run.trainer, [], {}
    prepare, backward = trainer._prepare_inputs, trainer.backward
    ours_logprobs = trainer._get_per_token_logps_and_entropies

    def stock_logprobs(*arguments, **options):
        return GRPOTrainer._get_per_token_logps_and_entropies(trainer, *arguments, **options)

    def checked_logprobs(model, input_ids, mask, keep, **options):
        found = ours_logprobs(model, input_ids, mask, keep, **options)
        if trainer.given_logprobs is None:  # the reference's or the old policy's
            torch.testing.assert_close(found[0], stock_logprobs(model, input_ids, mask, keep)[0], atol=2e-4, rtol=0)
        return found

    def both(inputs, count):
        trainer.capacity = 64  # several passes
        loss = backward(inputs, count)
        ours = gradient(trainer.model)
        with monkeypatch.context() as patch:
            patch.setattr(trainer, "_get_per_token_logps_and_entropies", stock_logprobs)
            (stock := GRPOTrainer._compute_loss(trainer, trainer.model, seen["batch"])).backward()
        wanted = torch.cat([p.grad.flatten() for p in trainer.model.parameters() if p.requires_grad])
        gaps.append(relative_gap(ours, wanted))
        assert float(loss) == pytest.approx(float(stock.detach()), abs=1e-4)
        return loss

    trainer._prepare_inputs = lambda inputs: seen.update(batch=prepare(inputs)) or seen["batch"]
    trainer._get_per_token_logps_and_entropies, trainer.backward = checked_logprobs, both
    return gaps


@pytest.mark.parametrize("kl", [0.0, 0.1])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_gradient_is_trls(warm, sums, tmp_path, monkeypatch, loss, kl):
    level = "sequence" if loss == "luspo" else "token"
    settings = {"grpo__loss": loss, "grpo__kl": kl, "grpo__importance_sampling": level, "grpo__updates_per_batch": 2}
    run = grpo_run(warm, sums["train"], tmp_path, grpo__temperature=0.8, grpo__prompts_per_step=8, **settings)
    gaps = compare_with_stock(run, monkeypatch)
    run.run(tmp_path / "out")
    assert len(gaps) == 4 and max(gaps) < 1e-3
    assert (min(row["trained_share"] for row in run.history) < 1) == (kl == 0), (
        "rows are skipped only where that is exact"
    )


@pytest.mark.parametrize("fast", [True, False])
def test_the_gradient_is_trls_with_one_update_and_rollouts_left_out(warm, sums, tmp_path, monkeypatch, fast):
    def shy(completions, **_):
        return [None if at == 1 else float(len(set(text))) for at, text in enumerate(completions)]

    options = {"runtime__fast": fast, "scoring__max_failed_share": 0.5, "grpo__scale_rewards": "group"}
    run = grpo_run(warm, sums["train"], tmp_path, {"shy": shy}, **options)
    gaps = compare_with_stock(run, monkeypatch)
    run.run(tmp_path / "out")
    assert len(gaps) == 4 and max(gaps) < 1e-3
    rows = episodes.read(episodes.step_file(tmp_path / "rollouts", 1))
    left_out = [row for row in rows if row["reward"] is None]
    assert len(left_out) == run.history[0]["reward_failures"] > 0
    assert all(row["advantage"] == 0 and "None" in row["reward_error"] for row in left_out)


def test_the_sft_update_is_trls(tiny, sums, tmp_path, monkeypatch):
    backward, gaps = PackedSFTTrainer.backward, []

    def both(self, inputs, count):
        self.capacity = 128
        loss = backward(self, inputs, count)
        ours = gradient(self.model)
        (stock := SFTTrainer.compute_loss(self, self.model, dict(inputs))).backward()
        gaps.append(
            relative_gap(ours, torch.cat([p.grad.flatten() for p in self.model.parameters() if p.requires_grad]))
        )
        assert isinstance(self.args, SFTConfig) and float(loss) == pytest.approx(float(stock.detach()), abs=1e-4)
        return loss

    monkeypatch.setattr(PackedSFTTrainer, "backward", both)
    train("sft", tiny / "model", sums["train"][:40], tmp_path, settings={"runtime.precision": "fp32"})
    assert len(gaps) == 3 and max(gaps) < 1e-3


def test_grpo_continues_the_adapter_and_reward_rises(warm, sums, tmp_path):
    settings = {
        "grpo.max_steps": 80,
        "grpo.prompts_per_step": 16,
        "grpo.learning_rate": 1e-3,
        "grpo.max_new_tokens": 24,
    }
    history = train("grpo", warm, sums["train"], tmp_path, settings=settings | {"runtime.precision": "bf16"}).history
    assert fmean(row["reward"] for row in history[-10:]) > fmean(row["reward"] for row in history[:10]) + 0.15
    assert max(row["logprob_gap"] for row in history) < 0.05
    before, after = load_file(warm / WEIGHTS), load_file(tmp_path / WEIGHTS)
    assert before.keys() == after.keys()
    assert all(
        after[name].dtype == torch.float32 and (before[name] != after[name]).float().mean() > 0.99 for name in before
    )
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["target_modules"] == sorted(config["target_modules"])
    assert PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(config["base_model_name_or_path"]), tmp_path)


def test_full_fine_tuning_with_a_reference_model(tiny, sums, tmp_path):
    full = {"lora.enabled": False}
    sft = train(
        "sft",
        tiny / "model",
        sums["train"],
        tmp_path / "sft",
        settings=full | {"sft.learning_rate": 5e-3, "sft.epochs": 2},
    )
    settings = {
        "grpo.max_steps": 3,
        "grpo.kl": 0.1,
        "grpo.prompts_per_step": 4,
        "grpo.learning_rate": 1e-3,
        "grpo.max_new_tokens": 24,
    }
    grpo = train("grpo", sft.path, sums["train"], tmp_path / "grpo", settings=full | settings)
    assert grpo.history[0]["kl"] < 1e-4 < grpo.history[-1]["kl"]
    assert max(row["logprob_gap"] for row in grpo.history) < 0.05
    assert evaluate(grpo.path, sums["test"], settings={"evaluate.max_new_tokens": 24}).figures["accuracy"] > 0.1


class Crash(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_optimizer_step(self, args, state, control, **_):
        if state.global_step == self.step:
            raise KeyboardInterrupt


@pytest.mark.parametrize("settings", [{}, {"grpo__kl": 0.05, "grpo__updates_per_batch": 2, "grpo__curriculum": True}])
def test_resuming_past_a_torn_checkpoint_and_raising_max_steps_are_exact(warm, sums, tmp_path, settings):
    def start(name, steps):
        options = {"grpo__max_steps": steps, "grpo__validate_every": 4, "runtime__checkpoint_seconds": 0, **settings}
        return grpo_run(warm, sums["train"][:12], tmp_path / name, validation=sums["validation"][:16], **options)

    start("whole", 12).run(tmp_path / "a")
    run = start("broken", 10)
    run.trainer.add_callback(Crash(6))
    with pytest.raises(KeyboardInterrupt):
        run.run(tmp_path / "b")
    older, newest = checkpoints.steps(tmp_path / "broken")
    (tmp_path / f"broken/checkpoint-{newest}/optimizer.pt").write_bytes(b"torn")
    run = start("broken", 10)
    assert run.start == older
    run.run(tmp_path / "b")
    run = start("broken", 12)
    assert run.start == 10
    run.run(tmp_path / "b")

    for name in ("a/" + WEIGHTS, "a/adapter_config.json"):
        assert (tmp_path / name).read_bytes() == (tmp_path / name.replace("a/", "b/")).read_bytes()
    assert (tmp_path / "whole/checkpoint-12" / WEIGHTS).read_bytes() == (
        tmp_path / "broken/checkpoint-12" / WEIGHTS
    ).read_bytes()
    assert [row["step"] for row in json_lines(tmp_path / "broken/metrics.jsonl")] == list(range(1, 13))
    validations = json_lines(tmp_path / "broken/validation.jsonl")
    assert [row["step"] for row in validations] == [0, 4, 8, 12]
    best = max(validations[1:], key=lambda row: (row["accuracy"], row["step"]))
    assert json.loads((tmp_path / "b/rewardline.json").read_text())["origin"]["step"] == best["step"]
    assert not (tmp_path / "b/ref").exists()


def test_a_full_disk_is_named_and_the_last_checkpoint_stays(warm, sums, tmp_path):
    run = grpo_run(warm, sums["train"], tmp_path, runtime__checkpoint_seconds=0)
    (tmp_path / "checkpoint-3").mkdir()
    (tmp_path / "checkpoint-3/optimizer.pt").symlink_to("/dev/full")
    with pytest.raises(RewardlineError, match=r"(?s)disk is full.*goes on from step 2"):
        run.run(tmp_path / "out")
    assert checkpoints.newest_whole(tmp_path) == 2


@pytest.mark.parametrize(("steps", "stopped_at"), [(10, 3), (2, 2)])
def test_constant_rewards_never_pass_for_training(warm, sums, tmp_path, steps, stopped_at):
    constant = {"constant": lambda completions, **_: [0.0] * len(completions)}
    with pytest.raises(RewardlineError, match="No group had signal"):
        grpo_run(warm, sums["train"], tmp_path, constant, grpo__max_steps=steps, grpo__guards__no_signal_steps=3).run(
            tmp_path / "out"
        )
    assert checkpoints.newest_whole(tmp_path) == stopped_at and not (tmp_path / "out").exists()


def test_failing_rewards_stop_at_a_checkpoint_with_the_traceback(warm, sums, tmp_path):
    def late(completions, trainer_state, **_):
        return [len(text) / (trainer_state.global_step < 2) for text in completions]

    with pytest.raises(RewardlineError, match=r"(?s)max_failed_share.*Traceback.*ZeroDivisionError"):
        grpo_run(warm, sums["train"], tmp_path, {"late": late}).run(tmp_path / "out")
    assert checkpoints.newest_whole(tmp_path) == 2


def test_a_gradient_that_is_not_finite_is_never_applied(warm, sums, tmp_path, monkeypatch):
    loss = PackedGRPOTrainer._loss
    monkeypatch.setattr(
        PackedGRPOTrainer, "_loss", lambda self, *a: loss(self, *a) * (torch.nan if self.state.global_step == 2 else 1)
    )
    with pytest.raises(RewardlineError, match="not finite at step 3"):
        grpo_run(warm, sums["train"], tmp_path).run(tmp_path / "out")
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "checkpoint-2" / WEIGHTS).values())


def test_collapse_needs_a_real_fall_and_a_rising_reward():
    def check(accuracy, slope, problems=200, between=None):
        history = [{"step": step, "reward": slope * step} for step in range(1, 21)]
        validations = [
            {"step": 10 * at, "accuracy": one} for at, one in enumerate([0.5, between or accuracy, accuracy])
        ]
        return guards.check_collapse(history, validations, problems, Grpo())

    assert check(0.4, 1) is check(0.1, -1) is check(0.2, 1, problems=10) is check(0.1, 1, between=0.5) is None
    with pytest.raises(RewardlineError, match=r"fell from 50\.0% at step 0 to 10\.0%"):
        check(0.1, 1)


def test_rejection_sampling_trains_on_the_models_own_right_answers(warm, sums, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(sft, "train_sft", lambda policy, examples, *_: seen.append((policy.chat, examples)))
    monkeypatch.setitem(rejection.SAMPLES_PER_FILE, "cpu", 64)
    settings = {"sft.source": "sampled", "sft.max_samples": 20, "sft.sampling.max_new_tokens": 24}
    train("sft", warm, sums["train"], tmp_path, settings=settings | {"sft.sampling.temperature": 1.2})
    rows = [row for file in sorted((tmp_path / "records/samples").iterdir()) for row in episodes.read(file)]
    kept = [row for row in rows if row["kept"]]
    assert len(rows) == 20 * 8 and not all(row["correct"] for row in rows) and all(row["correct"] for row in kept)
    assert {row["example_id"] for row in kept} == {row["example_id"] for row in rows if row["correct"]}
    assert max(Counter(row["example_id"] for row in kept).values()) <= 2
    assert len({(row["example_id"], row["completion"]) for row in kept}) == len(kept)
    ((chat, examples),) = seen
    for example, row in zip(examples, kept, strict=True):
        labelled = [token for token in example["labels"] if token >= 0]
        assert chat.tokenizer.decode(example["input_ids"]).startswith(row["prompt"] + row["completion"])
        assert chat.tokenizer.decode(labelled[:-1]) == row["completion"] and labelled[-1] in chat.stop_ids

    unanswerable = [type(example)(example.question, "99999") for example in sums["train"][:2]]
    with pytest.raises(RewardlineError, match="none of its 16 samples right"):
        train("sft", warm, unanswerable, tmp_path, settings=settings)


def test_small_reward_gaps_stay_small(warm, sums, tmp_path):
    grpo_run(
        warm, sums["train"], tmp_path, {"tiny": lambda completions, **_: [1e-5 * len(set(c)) for c in completions]}
    ).run(tmp_path / "out")
    assert 0 < max(abs(row["advantage"]) for row in episodes.read(episodes.step_file(tmp_path / "rollouts", 1))) < 1e-3


def test_too_little_memory_fails_at_the_start(warm, sums, tmp_path):
    with pytest.raises(RewardlineError, match=r"Lower grpo\.max_new_tokens"):
        grpo_run(warm, sums["train"], tmp_path, runtime__memory_gb=0.01).run(tmp_path / "out")


def test_the_curriculum_prefers_problems_with_signal(sums):
    examples = sums["train"][:200]
    mixed = {example.id for example in examples[:50]}

    def signal_share(curriculum):
        problems, drawn = Problems(examples, Grpo(prompts_per_step=16, group_size=2, curriculum=curriculum), 0), []
        for batch in range(40):
            ids = [example.id for example in problems.draw(batch)]
            problems.observe(
                [one for one in ids for _ in "ab"], [right for one in ids for right in (one in mixed, False)]
            )
            drawn += ids
        return fmean(one in mixed for one in drawn)

    assert signal_share(False) == pytest.approx(0.25, abs=0.02)
    assert signal_share(True) > 0.5


def test_built_in_rewards_work_in_a_stock_trainer(warm, tiny, sums, tmp_path):
    from trl import GRPOConfig

    from rewardline import build_reward

    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny / "model"), warm, is_trainable=True)
    config = GRPOConfig(
        tmp_path,
        max_steps=1,
        per_device_train_batch_size=32,
        max_completion_length=24,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        report_to="none",
    )
    rows = Dataset.from_list(format_data(sums["train"][:8], "rl", str(tiny / "model")))
    (trainer := GRPOTrainer(model, [build_reward("accuracy"), build_reward("format")], config, rows)).train()
    logged = trainer.state.log_history[0]
    assert 0 < logged["rewards/accuracy/mean"] < logged["rewards/format/mean"]
