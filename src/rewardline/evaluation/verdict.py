"""Did training help, and may this adapter ship?"""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any

from rewardline import layout
from rewardline.evaluation.statistics import Paired, paired
from rewardline.records import episodes, evaluations

NAMES = {
    "direct": "the base model asked directly",
    "cot": "the base model thinking step by step",
    "few_shot": "the base model with examples",
    "sft": "SFT",
    "grpo_base": "GRPO from the base model",
    "grpo": "GRPO",
    "champion": "the champion",
}


def best_on_validation(summaries: Mapping[str, Any], arms: tuple[str, ...]) -> str:
    """Of equals, the later in `arms`."""
    present = [arm for arm in reversed(arms) if arm in summaries]
    return max(present, key=lambda arm: summaries[arm]["figures"]["validation_accuracy"])


def judge(folder: Path, origin: Mapping[str, Any], records: Path | None = None) -> dict[str, Any]:
    """Every pair of arms on the test problems, and the verdict in words. `origin` and `records` are GRPO's."""
    summaries = evaluations.summaries(folder)
    outcomes = {arm: evaluations.outcomes(folder / arm, "test") for arm in summaries}
    order = sorted(summaries, key=lambda arm: arm == "grpo")
    pairs = {(new, old): paired(outcomes[new], outcomes[old]) for old, new in combinations(order, 2)}
    baseline = best_on_validation(summaries, layout.BASELINES)
    accuracy = {arm: summary["figures"]["accuracy"] for arm, summary in summaries.items()}
    main = pairs["grpo", baseline]
    against_baseline = (
        f"GRPO solves {accuracy['grpo']:.1%} of {main.problems} test problems against "
        f"{accuracy[baseline]:.1%} for the best baseline, {NAMES[baseline]}, a difference of {main}."
    )
    opening = {1: "Training helped", 0: "Training made no clear difference", -1: "Training did harm"}[main.direction]
    to_sft = pairs["grpo", "sft"] if origin["start"] == "sft" and "sft" in summaries else None
    if to_sft and to_sft.direction == 0 and main.direction > 0:
        opening += ", though GRPO added nothing clear to SFT"
    sentence = f"{opening}: {against_baseline}"
    if to_sft and to_sft.direction < 0:
        fall = f"SFT's {accuracy['sft']:.1%} to {accuracy['grpo']:.1%}, a difference of {to_sft}"
        sentence = f"GRPO did harm: it made its start worse, taking {fall}. {against_baseline}"
    elif records and (to_start := _against_step_zero(records, origin)) and to_start.direction < 0:
        sentence = f"GRPO did harm: on validation it made its start worse by {to_start}. {against_baseline}"
    notes = [
        f"GRPO is {describe(pairs['grpo', arm])} {NAMES[arm]} ({accuracy[arm]:.1%}): {pairs['grpo', arm]}."
        for arm in ("sft", "grpo_base", "champion")
        if arm in summaries
    ]
    notes.append(_start_note(origin))
    if (cut := summaries[baseline]["figures"]["truncated"]) > 0.1:
        notes.append(
            f"{cut:.0%} of that baseline's answers were cut off at evaluate.max_new_tokens and count as wrong."
        )
    for name in origin.get("constant_rewards", []):
        notes.append(f"The reward {name} never varied among a group's finished answers, so it told none apart.")
    if (reward_versions := len(origin["reward_versions"])) > 1:
        notes.append(f"This run was steered: {reward_versions} versions of the rewards shaped it.")
    differences = [{"arm": new, "against": old, **asdict(pair)} for (new, old), pair in pairs.items()]
    return {"sentence": sentence, "notes": notes, "baseline": baseline, "pairs": differences}


def _against_step_zero(records: Path, origin: Mapping[str, Any]) -> Paired | None:
    """Only on validation does the base model get GRPO's own prompt. The step was chosen there, which favours it."""
    files = [episodes.step_file(records / episodes.VALIDATIONS, step) for step in (origin.get("step", 0), 0)]
    if origin["start"] != "base" or not all(file.exists() for file in files):
        return None
    chosen, start = (evaluations.outcomes(file.parent, file.stem) for file in files)
    return paired(chosen, start)


def _start_note(origin: Mapping[str, Any]) -> str:
    note = f"GRPO started from {'SFT' if origin['start'] == 'sft' else 'the base model'}."
    if "base" in (accuracy := origin.get("start_accuracy", {})):
        note += f" On validation, SFT solved {accuracy['sft']:.1%} and the base model {accuracy['base']:.1%}."
    return note


def describe(pair: Paired) -> str:
    return {1: "better than", 0: "not clearly different from", -1: "worse than"}[pair.direction]
