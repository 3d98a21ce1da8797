"""Rewardline from a notebook or a script, with no workspace, DVC, MLflow or Prefect.

`settings` takes the dotted keys of `params.yaml`, such as `{"grpo.max_steps": 50}`.
"""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rewardline import hub
from rewardline.card import FILE as CARD_FILE
from rewardline.card import Card
from rewardline.config.loading import assign, flatten, validate
from rewardline.config.rewards import NAME
from rewardline.config.schema import Params
from rewardline.digests import model_digest
from rewardline.errors import RewardlineError
from rewardline.records import exposure, metrics
from rewardline.rewards.rubric import Rewards, Rubric
from rewardline.rollout.toolbox import Toolbox
from rewardline.tasks import layouts, splits
from rewardline.tasks.base import Task
from rewardline.tasks.identity import sample_examples
from rewardline.tasks.registry import load_task
from rewardline.tasks.source import read_source
from rewardline.types import Episode, Example, Grade

if TYPE_CHECKING:
    from rewardline.evaluation.arms import Answers
    from rewardline.evaluation.audit import AuditResult

Settings = Mapping[str, Any] | None
RewardSettings = Mapping[str, float | Mapping[str, Any] | Callable[..., Any]]
"""As `rewards` in `params.yaml`. A function may stand where a weight or `function` would."""
_ASKING = ("model.", "prompt.system", "prompt.answer_marker", "turns.", "runtime.", "seed")


@dataclass(frozen=True)
class Trained:
    path: Path
    """A plain PEFT folder, or a whole model. Its `records` folder holds the checkpoints and rollouts."""
    history: list[dict[str, float]]
    """The metrics of each step."""


def load_data(
    source: str | Path | None, task: str | Task = "gsm8k", settings: Settings = None
) -> dict[str, list[Example]]:
    """`train`, `validation` and `test` examples, cleaned as the pipeline does it."""
    params, judge = _resolve(task, {"data.source": source and str(source), **(settings or {})}, ("data.",))
    return splits.make_splits(judge, read_source(judge, params.data), params.data)[0]


def to_examples(rows: Iterable[Mapping[str, Any]], columns: Mapping[str, str] | None = None) -> list[Example]:
    """From rows in any layout that `data.source` takes, such as a `datasets.Dataset`."""
    return layouts.to_examples(((f"Row {number}", dict(row)) for number, row in enumerate(rows, 1)), columns)


def format_data(
    examples: Sequence[Example],
    layout: Literal["sft", "rl"],
    model: str,
    task: str | Task = "gsm8k",
    settings: Settings = None,
) -> list[dict[str, Any]]:
    """Rows in the SFT or the RL layout, with prompts in the model's chat template."""
    from rewardline.policy.chat import Chat
    from rewardline.rollout.demonstrations import rl_row, sft_row

    if layout not in ("sft", "rl"):
        raise RewardlineError(f"The layout is sft or rl, not {layout!r}.")
    params, judge, _ = _resolve_model(model, task, settings, (*_ASKING, "prompt."))
    toolbox = Toolbox(params.turns, judge)
    chat, examples = Chat(params.model, toolbox.schemas), [judge.prepare(example) for example in examples]
    return [sft_row(one, judge, chat, toolbox) if layout == "sft" else rl_row(one, judge, chat) for one in examples]


def build_reward(
    rewards: str | RewardSettings, task: str | Task = "gsm8k", max_tokens: int | None = None
) -> Callable[..., list[float | None]]:
    """A reward function for TRL's `GRPOTrainer`: one built-in reward by name, or a weighted sum.

    It reads the truth from `ground_truth`, `answer`, or `nums` and `target`. Give `max_tokens`, the trainer's
    `max_completion_length`, for completions that reach it to earn nothing, and never more than a finished one.
    """
    judge = _resolve(task, None, ())[1]
    rubric = Rubric(Rewards.from_settings({rewards: 1.0} if isinstance(rewards, str) else rewards))

    def reward(
        completions: list[Any], completion_ids: Any = None, prompts: Any = None, **columns: Any
    ) -> list[float | None]:
        lists = {
            name: cells for name, cells in columns.items() if isinstance(cells, list) and len(cells) == len(completions)
        }
        if completion_ids is None and (max_tokens or any(s.unit == "tokens" for s in rubric.rewards.specs.values())):
            raise RewardlineError("This reward counts tokens, so it needs completion_ids.")
        rows = [
            {"question": "?"} | {name: cells[at] for name, cells in lists.items()} for at in range(len(completions))
        ]
        groups = []
        for at, (example, completion) in enumerate(zip(to_examples(rows), completions, strict=True)):
            text = (
                completion
                if isinstance(completion, str)
                else "\n".join(m["content"] or "" for m in completion if m["role"] == "assistant")
            )
            tokens = list(completion_ids[at]) if completion_ids else []
            cut_off = max_tokens is not None and len(tokens) >= max_tokens
            groups.append(
                [
                    Episode.of_text(
                        example,
                        text,
                        Grade(False) if cut_off else judge.judge(example, text),
                        tokens,
                        cut_off,
                        str(prompts[at]) if prompts else "",
                    )
                ]
            )
        return [score.total for (score,) in rubric.score(groups)]

    reward.__name__ = rewards if isinstance(rewards, str) and NAME.fullmatch(rewards) else "rewardline"
    return reward


def audit_rewards(rewards: RewardSettings, examples: Sequence[Example], task: str | Task = "gsm8k") -> "AuditResult":
    """Score gold solutions beside known exploits. `faults` is empty if none pays."""
    from rewardline.evaluation.audit import audit

    judge = _resolve(task, None, ())[1]
    with closing(Rubric(Rewards.from_settings(rewards))) as rubric:
        return audit(rubric, judge, [judge.prepare(example) for example in examples])


def train(
    algorithm: Literal["sft", "grpo"],
    model: str | Path,
    examples: Sequence[Example],
    output: str | Path,
    rewards: RewardSettings | None = None,
    validation: Sequence[Example] = (),
    task: str | Task = "gsm8k",
    settings: Settings = None,
) -> Trained:
    """Train a model, or go on from an earlier `output`. With `validation`, GRPO keeps its best step."""
    if algorithm not in ("sft", "grpo"):
        raise RewardlineError(f"The algorithm is sft or grpo, not {algorithm!r}.")
    if not examples:
        raise RewardlineError("There are no examples to train on.")
    if algorithm == "sft" and (rewards or validation):
        raise RewardlineError("SFT uses neither rewards nor validation.")
    own = ("sft.", "prompt.") if algorithm == "sft" else ("grpo.", "scoring.", "audit.", "evaluate.max_new_tokens")
    params, judge, start = _resolve_model(model, task, settings, (*_ASKING, "lora.", *own), rewards)
    from rewardline.policy.chat import Chat
    from rewardline.policy.model import load_policy

    output, seed = Path(output), params.grpo_seed
    is_ours = (output / CARD_FILE).exists() or (output / "records" / metrics.TRAINING).exists()
    if output.exists() and any(output.iterdir()) and not is_ours:
        raise RewardlineError(f"{output} holds other files. Choose an empty folder.")
    if start and start.resolve() == output.resolve():
        raise RewardlineError("The output folder must not be the one that training starts from.")
    origin = {"stage": algorithm, "start": "adapter" if start else "base"}
    base = Path(params.model.name)
    card = Card(model=params.model, task=params.task, prompt=params.prompt, turns=params.turns, origin=origin)
    card.bare_template = _is_bare(start)
    card.base_digest = model_digest(base) if base.is_dir() else None
    examples, validation = ([judge.prepare(example) for example in some] for some in (examples, validation))
    with closing(Toolbox(params.turns, judge)) as toolbox:
        chat = Chat(params.model, toolbox.schemas, card.bare_template)
        policy = load_policy(params.model, chat, params.runtime, start, params.lora, seed)
        if start and params.lora.enabled:
            _check_same_adapter(policy.model.peft_config["default"], flatten(settings or {}))
        shutil.rmtree(folder := output / "records", ignore_errors=True)
        metrics.write(folder / metrics.TRAINING, [])
        if algorithm == "sft":
            from rewardline.rollout.demonstrations import sft_row, tokenize
            from rewardline.training.rejection import own_answers
            from rewardline.training.sft import train_sft

            if params.sft.source == "sampled":
                tokenized = own_answers(policy, judge, toolbox, examples, params, folder)
            else:
                rows = [
                    sft_row(one, judge, policy.chat, toolbox)
                    for one in sample_examples(examples, params.sft.max_samples)
                ]
                tokenized = tokenize(rows, policy.chat)
            train_sft(policy, tokenized, params, card, folder)
            policy.save(folder / "final", card)
        else:
            from rewardline.training.grpo import GrpoJob, GrpoRun
            from rewardline.training.rewarding import audited_rubric

            chosen = Rewards.from_settings(rewards or {"accuracy": 1.0}, params.turns)
            with closing(audited_rubric(chosen, params, judge, examples, policy.chat.encode, folder)) as rubric:
                job = GrpoJob(params, policy, judge, toolbox, examples, validation, rubric, card, folder)
                GrpoRun(job).run(folder / "final")
    exposure.record(folder / "final", start or base, examples, validation)
    _move_weights(folder / "final", output)
    return Trained(output, metrics.read(folder / metrics.TRAINING))


def evaluate(
    model: str | Path, examples: Sequence[Example], task: str | Task = "gsm8k", settings: Settings = None
) -> "Answers":
    """Greedy answers and their `figures`, from a trained folder or from a base model thinking step by step."""
    from rewardline.evaluation.arms import Arm
    from rewardline.policy.chat import Chat
    from rewardline.policy.model import load_policy
    from rewardline.rollout.episodes import Roller

    if not examples:
        raise RewardlineError("There are no examples to evaluate on.")
    params, judge, weights = _resolve_model(model, task, settings, (*_ASKING, "evaluate."))
    examples = [judge.prepare(example) for example in sample_examples(examples, params.evaluate.max_samples)]
    with closing(Toolbox(params.turns, judge)) as toolbox:
        policy = load_policy(
            params.model, Chat(params.model, toolbox.schemas, _is_bare(weights)), params.runtime, weights
        )
        arm = Arm(
            str(model),
            Roller.alone(policy, judge, toolbox),
            params.evaluate.max_new_tokens,
            "trained" if weights else "cot",
        )
        return arm.evaluate(examples, [], params.evaluate, params.seed)


def _is_bare(weights: Path | None) -> bool:
    return weights is not None and Card.load(weights).bare_template


def _check_same_adapter(config: Any, settings: Mapping[str, Any]) -> None:
    for key, had in {"lora.rank": config.r, "lora.alpha": config.lora_alpha, "lora.target_modules": None}.items():
        if settings.get(key, had) != had:
            raise RewardlineError(f"{key} cannot change when training goes on from an adapter.")


def _move_weights(source: Path, output: Path) -> None:
    """Earlier weights give way only once training has ended, and all of them do: they may be of another kind."""
    for old in [*output.glob("*.safetensors*"), *output.glob("adapter_config.json")]:
        old.unlink()
    for file in list(source.iterdir()):
        file.replace(output / file.name)
    source.rmdir()


_PIPELINE_ONLY = (
    "model.name", "sft.enabled", "sft.min_accuracy", "grpo.start", "grpo.replay", "evaluate.few_shot",
    "evaluate.champion", "evaluate.grpo_base", "runtime.processes", "runtime.hosts",
)  # fmt: skip


def _resolve(
    task: str | Task,
    settings: Settings,
    allowed: tuple[str, ...],
    base: Settings = None,
    rewards: RewardSettings | None = None,
) -> tuple[Params, Task]:
    name = task if isinstance(task, str) else f"{type(task).__module__}:{type(task).__name__}"
    document: dict[str, Any] = {"task": name, **(base or {})}
    given = flatten(settings or {})
    for key, value in given.items():
        assign(document, key, value)
    if rewards:
        document["rewards"] = Rewards.from_settings(rewards).specs
    params = validate(document)
    if unused := [key for key in given if not key.startswith(allowed) or key in _PIPELINE_ONLY]:
        raise RewardlineError(f"{unused[0]} has no effect in this call.")
    if isinstance(task, str):
        return params, load_task(task, params.prompt)
    for field, value in params.prompt:
        if f"prompt.{field}" in given and value != getattr(task.prompt, field):
            raise RewardlineError(f"prompt.{field} has no effect on a Task object. Set it in the object's `prompt`.")
    return params, task


def _resolve_model(
    model: str | Path,
    task: str | Task,
    settings: Settings,
    allowed: tuple[str, ...],
    rewards: RewardSettings | None = None,
) -> tuple[Params, Task, Path | None]:
    """A trained folder brings the settings that it was trained with."""
    folder = Path(model)
    if (folder / CARD_FILE).is_file():
        card = Card.load_usable(folder)
        base = card.model_dump(mode="json", include={"model", "prompt", "turns"})
        if isinstance(task, str) and task != card.task:
            raise RewardlineError(f"{folder} was trained on the task {card.task}; pass that as `task`.")
        return *_resolve(task, settings, allowed, base, rewards), folder
    if folder.exists():
        return *_resolve(task, settings, allowed, {"model": {"name": str(folder.resolve())}}, rewards), None
    pinned = flatten(settings or {})
    pinned["model.revision"] = hub.resolve("model", str(model), pinned.get("model.revision"))
    return *_resolve(task, pinned, allowed, {"model": {"name": str(model)}}, rewards), None
