"""Every setting of `params.yaml`. `docs/settings.md` is generated from this file."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rewardline.config.rewards import REFERENCE, RewardSpecs, Section, check_ranking
from rewardline.errors import suggest

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1)]
Schedule = Literal["constant", "linear", "cosine"]
Format = Literal["own", "boxed", "free"]
TASKS = ("gsm8k", "countdown")
TOOLS = ("answer", "calculator")


class Model(Section):
    name: Name = "Qwen/Qwen3-0.6B"
    """A model on the Hugging Face Hub, or a folder."""
    revision: Name | None = None
    """A branch, tag or commit on the Hub. Empty follows the main branch."""
    thinking: bool = False
    """The chat template's thinking mode; false closes a thought that it opens. Refused for a template without one."""


class Prompt(Section):
    system: str | None = None
    """The system message. Empty leaves it to the chat template."""
    answer_marker: Literal["Final Answer:", "####"] = "Final Answer:"
    """What the last line of a `gsm8k` answer starts with. verl's rewards expect `####`."""
    spell_out_arithmetic: bool = False
    """In a `gsm8k` task's worked solutions, space the signs and show one operation at a time. Small models need it."""


class Puzzles(Section):
    train: Count = 20000
    """Puzzles for training and validation."""
    test: Count = 1000
    """Puzzles for the test split."""
    numbers: list[Annotated[int, Field(ge=2, le=5)]] = Field(default=[3, 4], min_length=1)
    """How many numbers a puzzle may have."""
    largest: Count = 99
    """The largest number."""
    largest_target: Count = 100
    """The largest target."""
    operators: Annotated[str, Field(pattern=r"^[-+*/]{1,4}$")] = "+-*/"
    """The operators that the generator uses. The grader always accepts all four."""
    largest_first: bool = False
    """List the numbers from the largest down, and make only puzzles that combining them in that order solves."""
    tries: Annotated[int, Field(ge=0, le=8)] = 2
    """The most failed tries that an SFT trace shows before its solution."""
    seed: Seed = 0
    """Seeds the generator. Runs with different top-level seeds see the same puzzles."""


class Data(Section):
    source: Name | None = None
    """A file, a folder of train and test files, or a Hub data set. Empty lets the task make its own."""
    subset: Name | None = None
    """The Hub data set's configuration. Empty takes `main` or the default one."""
    revision: Name | None = None
    """A branch, tag or commit of the Hub data set."""
    columns: dict[Literal["question", "answer", "solution", "nums", "target"], Name] = {}
    """Your column for each of ours, such as `{question: problem}`."""
    max_samples: Count | None = None
    """The most training examples to keep, chosen by a hash. Validation then keeps at most a quarter as many, or 16."""
    validation_samples: Count = 256
    """Examples cut from train for validation; at most a fifth of it."""
    countdown: Puzzles = Puzzles()


class Lora(Section):
    enabled: bool = True
    """False trains every weight."""
    rank: Count = 16
    """The adapter's rank."""
    alpha: Count = 32
    """The update is scaled by alpha / rank."""
    target_modules: Literal["all-linear"] | Annotated[list[Name], Field(min_length=1)] = "all-linear"
    """The layers to adapt, such as `[q_proj, v_proj]`."""


class Sampling(Section):
    samples: Annotated[int, Field(ge=1, le=256)] = 8
    """Answers sampled per problem."""
    keep: Count = 2
    """The most right answers kept per problem, so that easy problems do not crowd out the rest."""
    temperature: Positive = 0.7
    """Of those samples."""
    max_new_tokens: Count = 512
    """Tokens per answer. One that is cut off is not kept."""

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.changed("keep") and self.keep > self.samples:
            raise ValueError("sft.sampling.keep must not be above sft.sampling.samples")
        return self


class Sft(Section):
    enabled: bool = True
    """False starts GRPO from the base model. So does data without worked solutions, unless `source` is `sampled`."""
    source: Literal["reference", "sampled"] = "reference"
    """Train on the data's worked solutions, or on the model's own right answers (rejection sampling)."""
    learning_rate: Positive = 3e-4
    """The peak rate."""
    schedule: Schedule = "linear"
    """How the rate falls after the warm-up."""
    warmup_steps: Whole = 5
    """Steps over which the rate rises from zero; at most half the run."""
    epochs: Positive = 1.0
    """Passes over the examples."""
    batch_size: Count = 16
    """Examples per update, over all processes. Memory does not limit it."""
    max_samples: Count | None = None
    """The most problems to train on."""
    min_accuracy: Share | None = None
    """Stop before GRPO if validation accuracy after SFT is below this."""
    sampling: Sampling = Sampling()

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.changed("sampling") and self.source != "sampled":
            raise ValueError("sft.sampling has no effect without sft.source: sampled")
        return self


class Guards(Section):
    no_signal_steps: Count | None = 30
    """Stop after this many batches in a row in which no group had signal. Empty turns it off."""
    collapse: Share | None = 0.5
    """Stop when validation accuracy loses this share of its best while reward rises. Empty turns it off."""


class Grpo(Section):
    start: Literal["best", "sft", "base"] = "best"
    """`best` starts from SFT, unless the base model solves more validation problems."""
    max_steps: Count = 200
    """Optimizer updates."""
    learning_rate: Positive = 3e-5
    """The peak rate. Full fine-tuning wants about 1e-6."""
    schedule: Schedule = "constant"
    """With `constant`, raising `max_steps` continues a finished run."""
    warmup_steps: Whole = 0
    """Steps over which the rate rises from zero."""
    prompts_per_step: Count = 32
    """Problems per batch, over all processes. Memory does not limit it."""
    group_size: Annotated[int, Field(ge=2, le=256)] = 8
    """Completions per problem."""
    max_new_tokens: Count = 512
    """Tokens per episode, tool replies included. A completion cut off here never outranks a finished one."""
    temperature: Positive = 1.0
    """Of sampling and of the loss."""
    kl: Annotated[float, Field(ge=0)] = 0.0
    """The weight of the KL term against the policy that GRPO starts from."""
    loss: Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "vespo", "luspo"] = "dapo"
    """TRL's loss variant."""
    importance_sampling: Literal["token", "sequence"] = "token"
    """Where the probability ratio is taken. `luspo` needs `sequence`."""
    updates_per_batch: Count = 1
    """Updates on each sampled batch. Clipping acts from the second on."""
    clip_low: Positive = 0.2
    """The ratio is clipped at 1 minus this."""
    clip_high: Positive = 0.2
    """The ratio is clipped at 1 plus this."""
    scale_rewards: Literal["none", "group", "batch"] = "none"
    """Divide advantages by a deviation. `group` makes the smallest gap in reward as strong as the largest."""
    curriculum: bool = False
    """Draw problems by their measured pass rate, so that fewer groups carry no signal."""
    validate_every: Count = 20
    """Steps between validations. The best validated step becomes the adapter."""
    seed: Seed | None = None
    """Seeds GRPO alone, so that several seeds share one SFT adapter. Empty uses `seed`."""
    replay: Name | None = None
    """A `reward_versions.json` to follow step by step, in place of `rewards`."""
    guards: Guards = Guards()

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.max_steps % self.updates_per_batch or self.validate_every % self.updates_per_batch:
            raise ValueError("grpo.max_steps and grpo.validate_every must be multiples of grpo.updates_per_batch")
        for name in self.changed("clip_low", "clip_high"):
            if self.updates_per_batch == 1:
                raise ValueError(f"grpo.{name} has no effect with one update per batch; raise grpo.updates_per_batch")
            if self.loss in ("sapo", "vespo") or (self.loss, name) == ("cispo", "clip_low"):
                raise ValueError(f"grpo.{name} has no effect with grpo.loss: {self.loss}")
        needed = {"luspo": "sequence", "vespo": "token"}.get(self.loss, self.importance_sampling)
        if self.importance_sampling != needed:
            raise ValueError(f"grpo.loss: {self.loss} needs grpo.importance_sampling: {needed}")
        if self.warmup_steps >= self.max_steps:
            raise ValueError("grpo.warmup_steps must be below grpo.max_steps")
        return self


class Scoring(Section):
    timeout: Positive = 10.0
    """Seconds that one call of your reward function may take."""
    workers: Count | None = None
    """Processes per reward function. Empty means one per core, up to 8."""
    max_failed_share: Share = 0.25
    """Stop when rewards fail for more than this share of the rollouts of the last five batches."""


class Audit(Section):
    enabled: bool = True
    """Audit the rewards before GRPO."""
    allow: list[Name] = []
    """Exploits, by their name in the audit's table, that do not stop the run."""


class Turns(Section):
    tools: list[Name] = []
    """`answer`, `calculator`, or your function or class as `tools.py:name`."""
    interaction: bool = False
    """Answer a wrong attempt with a request to try again."""
    max_turns: Annotated[int, Field(ge=2, le=64)] = 4
    """The model's turns per episode."""
    timeout: Positive = 10.0
    """Seconds that one call of a tool may take."""
    max_reply_chars: Annotated[int, Field(ge=100)] = 1000
    """A longer reply is replaced by an error message."""

    @property
    def enabled(self) -> bool:
        return bool(self.tools or self.interaction)

    @model_validator(mode="after")
    def _possible(self) -> Self:
        for tool in self.tools:
            if tool not in TOOLS and not REFERENCE.fullmatch(tool):
                raise ValueError(f"{tool!r} is neither a built-in tool nor `file.py:name`. {suggest(tool, TOOLS)}")
        for name in [] if self.enabled else self.changed("max_turns", "timeout", "max_reply_chars"):
            raise ValueError(f"turns.{name} has no effect without turns.tools or turns.interaction")
        return self


class Evaluate(Section):
    max_samples: Count | None = None
    """The most test problems, and validation problems, that an arm answers."""
    max_new_tokens: Count = 512
    """Tokens per answer: the same for every arm, and for GRPO's validation."""
    samples: Whole = 0
    """Sampled answers per test problem, for pass@k and the majority vote. Accuracy is always greedy."""
    temperature: Positive = 0.7
    """Of those samples."""
    baseline_formats: list[Format] = Field(default=["own", "boxed", "free"], min_length=1)
    """Answer formats that each baseline tries on validation; it keeps its best."""
    few_shot: Whole = 0
    """Above 0, adds the arm `few_shot` with this many worked examples."""
    champion: bool = False
    """Adds the registry's champion as an arm."""
    grpo_base: bool = False
    """Adds the arm `grpo_base`: a second GRPO run with the same settings, from the base model."""

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.changed("temperature") and not self.samples:
            raise ValueError("evaluate.temperature has no effect without evaluate.samples")
        return self


class Runtime(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one, and stops if an NVIDIA card cannot be used."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """`auto` takes bf16 where the hardware does it fast."""
    fast: bool = True
    """False always takes the plain path: `generate` and the model's own forward pass."""
    compile: bool | None = None
    """Use `torch.compile`. Empty does so from 50 million parameters on, given a C++ compiler."""
    memory_gb: Positive | None = None
    """A cap on each process's memory, on the GPU if there is one. Empty takes what is free."""
    processes: Count = 1
    """Data-parallel processes on each host; one per GPU."""
    hosts: Count = 1
    """Hosts that share the work. The others run `rewardline join`."""
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 60.0
    """Time between checkpoints."""


class Tracking(Section):
    experiment: Name = "rewardline"
    """The MLflow experiment."""
    registered_model: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """The name in MLflow's registry. Empty takes the experiment's, with a suffix if another workspace has that."""


class Params(Section):
    seed: Seed = 0
    """Seeds the adapter, the order of examples and sampling."""
    task: Name = "gsm8k"
    """`gsm8k` (any question with a number or a short text as its answer), `countdown`, or `task.py:MyTask`."""
    model: Model = Model()
    prompt: Prompt = Prompt()
    data: Data = Data()
    lora: Lora = Lora()
    sft: Sft = Sft()
    grpo: Grpo = Grpo()
    rewards: RewardSpecs = Field(default={"accuracy": 1.0}, validate_default=True)
    """Each reward's weight, or its settings. See [rewards](rewards.md)."""
    scoring: Scoring = Scoring()
    audit: Audit = Audit()
    turns: Turns = Turns()
    evaluate: Evaluate = Evaluate()
    runtime: Runtime = Runtime()
    tracking: Tracking = Tracking()
    user: dict[str, Any] = {}
    """Anything that your own stages read. Rewardline only records it, so a secret here is refused."""

    @field_validator("task")
    @classmethod
    def _task(cls, value: str) -> str:
        if value not in TASKS and not REFERENCE.fullmatch(value):
            raise ValueError(f"{value!r} is neither a built-in task nor `file.py:Class`. {suggest(value, TASKS)}")
        return value

    @property
    def grpo_seed(self) -> int:
        return self.seed if self.grpo.seed is None else self.grpo.seed

    @property
    def registered_model(self) -> str:
        return self.tracking.registered_model or re.sub(r"[^\w.-]+", "-", self.tracking.experiment)

    @model_validator(mode="after")
    def _possible(self) -> Self:
        world = self.runtime.processes * self.runtime.hosts
        generated = self.task == "countdown" and self.data.source is None
        builtins = {spec.function for spec in self.rewards.values()}
        countdown, data = self.task == "countdown", self.data
        from_base = self.grpo.start == "base" or not self.sft.enabled
        for impossible, message in [
            (data.changed("countdown") and not generated, "data.countdown needs task: countdown and no data.source"),
            (data.source is None and data.changed("columns"), "data.columns needs a data.source"),
            ("equation" in builtins and self.task == "gsm8k", "the equation reward needs task: countdown"),
            (countdown and "step" in builtins, "the step reward needs task: gsm8k"),
            (countdown and self.prompt.changed("answer_marker"), "prompt.answer_marker needs task: gsm8k"),
            (countdown and self.prompt.spell_out_arithmetic, "prompt.spell_out_arithmetic needs task: gsm8k"),
            ("tool_steps" in builtins and not self.turns.tools, "the tool_steps reward needs turns.tools"),
            (self.sft.min_accuracy is not None and not self.sft.enabled, "sft.min_accuracy needs sft.enabled: true"),
            (self.grpo.start == "sft" and not self.sft.enabled, "grpo.start: sft needs sft.enabled: true"),
            (self.evaluate.grpo_base and from_base, "evaluate.grpo_base would repeat grpo, which starts from base"),
            (not self.lora.enabled and self.lora.changed("target_modules"), "lora.target_modules needs lora.enabled"),
            (self.grpo.prompts_per_step % world, f"grpo.prompts_per_step must be a multiple of the {world} processes"),
            (self.sft.batch_size % world, f"sft.batch_size must be a multiple of the {world} processes"),
            (self.runtime.compile and not self.runtime.fast, "runtime.compile needs runtime.fast: true"),
        ]:
            if impossible:
                raise ValueError(message)
        check_ranking(self.rewards)
        return self
