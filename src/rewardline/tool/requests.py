"""The keys that each action of `RLTrainingTool` takes."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rewardline.config.schema import Count, Model
from rewardline.tool.reward_types import RewardType

DEFAULT_MODEL = Model().name


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=(), allow_inf_nan=False)


class LoadDataset(_Request):
    format: Literal["sft", "rl"] = "sft"
    split: str = "train"
    max_samples: Count | None = None
    model_name: str = DEFAULT_MODEL
    dataset: str = Field("gsm8k", description="gsm8k, a registered name, a path, or a Hub data set as owner/name.")


class CreateReward(_Request):
    reward_type: RewardType = "accuracy"
    max_length: int = Field(200, ge=0)
    penalty_weight: float = Field(0.001, ge=0)
    step_bonus: float = Field(0.1, ge=0)


class Train(_Request):
    algorithm: Literal["sft", "grpo"] = "sft"
    model_name: str = Field(DEFAULT_MODEL, description="A base model, or an earlier output_dir to go on from.")
    output_dir: str = "./output"
    dataset: str = "gsm8k"
    custom_dataset: Any = None
    custom_reward: Any = Field(None, description="A function, or the name that one is registered under.")
    max_samples: Count | None = None
    num_epochs: float = Field(1, gt=0)
    batch_size: Count = Field(8, description="Examples per update; for GRPO, problems per update.")
    learning_rate: float | None = None
    use_lora: bool = True
    lora_rank: int | None = None
    lora_alpha: int | None = None
    num_generations: int | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    kl_coef: float | None = None
    clip_range: float | None = Field(None, description="Giving it makes two updates per batch, so that it acts.")
    reward_type: RewardType | None = None
    reward_config: dict[str, Any] | None = None
    audit: bool = Field(False, description="Stop if the reward fails its audit, rather than list the faults.")


class Evaluate(_Request):
    model_path: str
    max_samples: Count | None = None
    metrics: list[str] = ["accuracy"]
    k: Count | None = Field(None, description="Samples per problem, for accuracy_at_k and majority_vote.")
    return_details: bool = False
    dataset: str = "gsm8k"
    max_new_tokens: Count = 512


REQUESTS: dict[str, type[_Request]] = {
    "load_dataset": LoadDataset,
    "create_reward": CreateReward,
    "train": Train,
    "evaluate": Evaluate,
}
