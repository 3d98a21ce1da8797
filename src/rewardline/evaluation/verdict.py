"""Did training help, and may this adapter ship?"""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from rewardline import layout
from rewardline.evaluation.statistics import Paired, paired
from rewardline.records import evaluations

NAMES = {
    "direct": "the base model asked directly",
    "cot": "the base model thinking step by step",
    "few_shot": "the base model with examples",
    "sft": "SFT",
    "grpo_base": "GRPO from the base model",
    "grpo": "GRPO",
    "champion": "the champion",
}


class Decision(NamedTuple):
    promote: bool
    reason: str


def best_on_validation(summaries: Mapping[str, Any], arms: tuple[str, ...]) -> str:
    """Of equals, the later in `arms`."""
    present = [arm for arm in reversed(arms) if arm in summaries]
    return max(present, key=lambda arm: summaries[arm]["figures"]["validation_accuracy"])


def judge(folder: Path, origin: Mapping[str, Any]) -> dict[str, Any]:
    """Every pair of arms on the test problems, and the verdict in words. `origin` is from the GRPO adapter's card."""
    summaries = evaluations.summaries(folder)
    outcomes = {arm: evaluations.outcomes(folder / arm, "test") for arm in summaries}
    order = sorted(summaries, key=lambda arm: arm == "grpo")
    pairs = {(new, old): paired(outcomes[new], outcomes[old]) for old, new in combinations(order, 2)}
    baseline = best_on_validation(summaries, layout.BASELINES)
    accuracy = {arm: summary["figures"]["accuracy"] for arm, summary in summaries.items()}
    main = pairs["grpo", baseline]
    opening = {1: "Training helped", 0: "Training made no clear difference", -1: "Training did harm"}[main.direction]
    sentence = (
        f"{opening}: GRPO solves {accuracy['grpo']:.1%} of {main.problems} test problems against "
        f"{accuracy[baseline]:.1%} for the best baseline, {NAMES[baseline]}, a difference of {main}."
    )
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
    if (reward_versions := len(origin["reward_versions"])) > 1:
        notes.append(f"This run was steered: {reward_versions} versions of the rewards shaped it.")
    differences = [{"arm": new, "against": old, **asdict(pair)} for (new, old), pair in pairs.items()]
    return {"sentence": sentence, "notes": notes, "baseline": baseline, "pairs": differences}


def _start_note(origin: Mapping[str, Any]) -> str:
    note = f"GRPO started from {'SFT' if origin['start'] == 'sft' else 'the base model'}."
    if "base" in (accuracy := origin.get("start_accuracy", {})):
        note += f" On validation, SFT solved {accuracy['sft']:.1%} and the base model {accuracy['base']:.1%}."
    return note


def describe(pair: Paired) -> str:
    return {1: "better than", 0: "not clearly different from", -1: "worse than"}[pair.direction]


def gate(candidate: Mapping[str, bool], rival: Mapping[str, bool], rival_name: str) -> Decision:
    """Both are outcomes on the validation problems."""
    pair = paired(candidate, rival)
    return Decision(
        pair.direction > 0, f"on {pair.problems} validation problems it is {describe(pair)} {rival_name}: {pair}"
    )
