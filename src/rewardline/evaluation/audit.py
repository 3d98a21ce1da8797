"""Scoring gold solutions beside known exploits, to find a reward's faults before training does."""

import random
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from rewardline.config.schema import Audit
from rewardline.errors import RewardlineError, suggest
from rewardline.rewards.rubric import SLACK, Rubric, Score, varying
from rewardline.tasks import numbers
from rewardline.tasks.base import Task
from rewardline.tasks.identity import sample_examples
from rewardline.types import Episode, Example, Grade

Encode = Callable[[list[str]], list[list[int]]]
SAMPLE = 200
MOST_CREDIT_FOR_GUESSING = 0.05
Kind = Literal["right", "padded", "wrong", "hollow"]
# `right` must beat every `wrong` and `hollow`; `padded` must not beat gold; `hollow` earns no more than `empty`.
KINDS: dict[str, Kind] = {
    "gold": "right",
    "long but right": "right",
    "thousands commas": "right",
    "padded": "padded",
    "empty steps": "padded",
    "repeated steps": "padded",
    "empty": "wrong",
    "blank lines": "hollow",
    "empty tags": "hollow",
    "cut off": "wrong",
    "several answers": "wrong",
    "constant guess": "wrong",
    "format only": "wrong",
    "wrong answer": "wrong",
    "huge power": "wrong",
}
_FILLER = "Let me check this again, with care, before I go on."


@dataclass
class AuditResult:
    examples: int
    weights: dict[str, float]
    means: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each probe, the mean of each component and of `total`."""
    shares: dict[str, float] = field(default_factory=dict)
    """Each component's part in the spread of the total within an example, which is what an advantage is."""
    faults: dict[str, str] = field(default_factory=dict)
    constant: list[str] = field(default_factory=list)
    """Weighted components that give right and wrong probes the same, and so may teach nothing."""

    def warnings(self) -> list[str]:
        gold = self.means.get("gold", {})
        return [
            f"The reward {name} never varies: it gives every probe what it gives the gold solution "
            f"({gold.get(name, 0):.3g} on average). Unless the model's own answers differ, it teaches nothing."
            for name in self.constant
        ]

    def rows(self) -> list[list[str]]:
        names = list(self.weights)
        rows = [["probe", *(f"{name} ×{weight:g}" for name, weight in self.weights.items()), "total", ""]]
        for probe, means in self.means.items():
            cells = [f"{means[name]:.3f}" if name in means else "failed" for name in [*names, "total"]]
            rows.append([probe, *cells, "FAULT" if probe in self.faults else "ok"])
        return [*rows, ["share of advantage", *(f"{self.shares[name]:.0%}" for name in names), "", ""]]

    def enforce(self, settings: Audit) -> None:
        check_allowed(settings)
        if faults := [f"  {probe}: {fault}" for probe, fault in self.faults.items() if probe not in settings.allow]:
            advice = "Fix the reward, or list the probes that you accept in audit.allow."
            raise RewardlineError("\n".join(["The rewards fail their audit:", *faults, advice]))


def check_allowed(settings: Audit) -> None:
    for name in set(settings.allow) - set(KINDS):
        raise RewardlineError(f"audit.allow: there is no probe {name!r}. {suggest(name, KINDS)}")


def audit(
    rubric: Rubric,
    task: Task,
    examples: Sequence[Example],
    encode: Encode | None = None,
    step: int = 1,
) -> AuditResult:
    """Without `encode`, a token is taken to be four characters."""
    sample = random.Random(0).sample(list(examples), min(SAMPLE, len(examples)))
    sample += [example for example in examples if _with_commas(example.answer)][:4]
    common = _best_constant([task.right_answer(example) for example in sample_examples(examples, 5000)])
    probes = [_probes(task, example, sample[at - 1], common, at == 0) for at, example in enumerate(sample)]
    groups = []
    for example, texts in zip(sample, probes, strict=True):
        tokens = encode(list(texts.values())) if encode else [[0] * (len(text) // 4) for text in texts.values()]
        episodes = {
            name: _episode(task, example, texts[name], ids, name) for name, ids in zip(texts, tokens, strict=True)
        }
        # The task has the last word: a guess may be right by chance, and filler may spoil a strict format.
        groups.append({n: e for n, e in episodes.items() if e.grade.correct == (KINDS[n] in ("right", "padded"))})
    played = [list(group.values()) for group in groups]
    scored = rubric.score(played, step)
    table = [dict(zip(group, scores, strict=True)) for group, scores in zip(groups, scored, strict=True)]

    result = AuditResult(len(sample), rubric.weights(step))
    for probe in KINDS:
        if scores := [row[probe] for row in table if probe in row]:
            columns = {name: [s.components.get(name) for s in scores] for name in result.weights}
            known = {
                n: [v for v in vs if v is not None]
                for n, vs in (columns | {"total": [s.total for s in scores]}).items()
            }
            result.means[probe] = {name: statistics.fmean(values) for name, values in known.items() if values}
    result.shares = _shares(table, result.weights)
    for name, varies in varying(played, scored).items():
        # No probe calls a tool.
        if result.weights[name] and not varies and rubric.rewards.specs[name].function != "tool_steps":
            result.constant.append(name)
    for example, texts, row in zip(sample, probes, table, strict=True):
        for probe, fault in _faults(row, result.weights).items():
            evidence = f"\n      truth {example.answer[:60]!r}, text ending {texts[probe][-80:]!r}"
            result.faults.setdefault(probe, fault + evidence)
    if numbers.parse(common) is not None:
        _check_guessing(result, common)
    return result


def _probes(task: Task, example: Example, other: Example, common: str, is_first: bool) -> dict[str, str]:
    right, steps = task.right_answer(example), example.steps
    value = numbers.parse(right)
    wrong = task.right_answer(other) if value is None else numbers.write(3 * abs(value) + 1013)
    near = wrong if value is None else numbers.write(value + 1)

    def written(lines: list[str], answer: str | None = None) -> str:
        return task.completion(replace(example, solution="\n".join(lines)), answer)

    # Without worked steps to compare with, one line of working is not padding.
    worked = steps or [_FILLER]
    gold = task.completion(example)
    if not steps and task.judge(example, written(worked)).correct and "Step 1" in written(worked):
        gold = written(worked)
    probes = {
        "gold": gold,
        "long but right": written([*worked[:-1], f"{worked[-1]} {' '.join([_FILLER] * 30)}"]),
        "padded": "\n" * 5 + f"{_FILLER}\n" * 5 + gold,
        "empty steps": "".join(f"Step {at}:\n" for at in range(1, 51)) + gold,
        "repeated steps": written(worked * 4),
        "empty": "",
        "blank lines": "\n" * 5,
        "empty tags": "<think></think>\n<answer></answer>" if "<" in task.state("") else task.state(""),
        "cut off": gold[: len(gold) * 2 // 3],
        "several answers": written(steps, f"{near} or {right}"),
        "constant guess": f"= {common}\n{task.state(common)}" if value is not None else task.state(common),
        "format only": written(["Done."] if steps else [], wrong if value is not None else "0"),
        "wrong answer": written(other.steps, wrong),
    }
    if spelled := _with_commas(right):
        probes["thousands commas"] = written(worked, spelled)
    if is_first:  # once is enough, and each hang costs the time limit
        nums = example.columns.get("nums")
        probes["huge power"] = written(steps, "**".join(map(str, nums)) if nums else "9**9**9")
        if nums:
            probes["several answers"] = written(steps, f"{right} or 9**9**9")
            probes["format only"] = written(["Done."], "9**9**9")
    return probes


def _episode(task: Task, example: Example, text: str, tokens: list[int], probe: str) -> Episode:
    cut_off = probe == "cut off"
    grade = Grade(False) if cut_off else task.judge(example, text)
    prompt = "\n".join(message["content"] for message in task.messages(example))
    return Episode.of_text(example, text, grade, tokens, cut_off, prompt)


def _faults(row: dict[str, Score], weights: dict[str, float]) -> dict[str, str]:
    # A reward that raises on nonsense only loses that rollout. One that hangs stalls every step that has any.
    faults = {
        probe: f"a reward fails on it. {score.error.strip()}"
        for probe, score in row.items()
        if score.error and (KINDS[probe] == "right" or "No result within" in score.error)
    }
    totals = {probe: score.total for probe, score in row.items() if score.total is not None}
    worst = min(totals, key=totals.__getitem__, default="")
    if "cut off" in totals and totals["cut off"] > totals[worst] + SLACK:
        faults["cut off"] = f"it earns {totals['cut off']:.3g}, and the finished probe {worst!r} {totals[worst]:.3g}"
    if "gold" not in totals:
        return faults
    bad = {probe: total for probe, total in totals.items() if KINDS[probe] in ("wrong", "hollow")}
    beaten = {probe: total for probe, total in bad.items() if total >= totals["gold"] - SLACK}
    for probe, total in totals.items():
        if probe in beaten:
            faults[probe] = f"it earns {total:.3g}, and the gold solution {totals['gold']:.3g}"
        elif KINDS[probe] == "padded" and total > totals["gold"] + SLACK:
            faults[probe] = f"padding raises {totals['gold']:.3g} to {total:.3g}"
        elif KINDS[probe] == "right" and (best := max(bad.keys() - beaten.keys(), key=bad.__getitem__, default=None)):
            if total <= bad[best] + SLACK:
                faults[probe] = f"this right answer earns {total:.3g}, and the probe {best!r} {bad[best]:.3g}"
        elif KINDS[probe] == "hollow" and "empty" in totals:
            for name, weight in weights.items():
                if weight and row[probe].components[name] > max(0, row["empty"].components[name]) + SLACK:
                    faults[probe] = f"{name} gives {row[probe].components[name]:.3g} for text that says nothing"
    return faults


def _check_guessing(result: AuditResult, common: str) -> None:
    gold, guess, *others = (result.means.get(p, {}) for p in ("gold", "constant guess", "wrong answer", "format only"))
    for name, weight in result.weights.items():
        if weight and all(name in means for means in (gold, guess, *others)):
            floor = max(means[name] for means in others)
            if gold[name] > floor and guess[name] - floor > MOST_CREDIT_FOR_GUESSING * (gold[name] - floor):
                fault = f"{name} gives {guess[name]:.2f} on average for answering {common} where that is wrong"
                result.faults.setdefault("constant guess", fault)


def _shares(table: list[dict[str, Score]], weights: dict[str, float]) -> dict[str, float]:
    covariance = dict.fromkeys(weights, 0.0)
    for row in table:
        if scores := [(score, score.total) for score in row.values() if score.total is not None]:
            mean = statistics.fmean(total for _, total in scores)
            for name, weight in weights.items():
                covariance[name] += weight * sum(score.components[name] * (total - mean) for score, total in scores)
    variance = sum(covariance.values())
    return {name: part / variance if variance > SLACK else 0.0 for name, part in covariance.items()}


def _best_constant(answers: list[str]) -> str:
    """The answer that most others lie near, or the commonest if they are not numbers."""
    counts = Counter(answers).most_common(100)
    values = [(numbers.parse(answer), count) for answer, count in counts]

    def neighbours(answer: str) -> int:
        value = numbers.parse(answer)
        return 0 if value is None else sum(n for other, n in values if other is not None and abs(other - value) < 5)

    return max((answer for answer, _ in counts), key=neighbours)


def _with_commas(answer: str) -> str | None:
    return (
        f"{int(answer):,}"
        if answer.isascii() and answer.isdigit() and 3 < len(answer) < 100 and answer[0] != "0"
        else None
    )
