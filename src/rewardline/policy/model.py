"""Loading and saving the model that is trained."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn

from rewardline import layout
from rewardline.card import Card
from rewardline.config.schema import Lora, Model, Runtime
from rewardline.engine import hardware
from rewardline.errors import RewardlineError
from rewardline.policy.chat import Chat

COMPILE_FROM_PARAMETERS = 50_000_000


@dataclass
class Policy:
    model: nn.Module
    chat: Chat
    hardware: hardware.Hardware
    fast: bool
    paths: dict[str, str] = field(default_factory=dict)
    """For `sampling` and `gradient`, once set up: `fast` or `plain`."""

    @property
    def machine(self) -> dict[str, str]:
        """Where and how it runs, for the records. The path is `fast` only if all of it is."""
        path = "fast" if set(self.paths.values()) == {"fast"} else "plain"
        return {"device": self.hardware.name, "precision": self.hardware.precision, "path": path}

    def save(self, folder: Path, card: Card) -> None:
        """Equal weights give equal bytes."""
        if isinstance(self.model, PeftModel):
            config = self.model.peft_config["default"]
            config.target_modules, config.revision = sorted(config.target_modules), card.model.revision
            config.base_model_name_or_path = card.model.name
            self.model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)
        else:
            self.model.save_pretrained(folder)
            self.chat.tokenizer.save_pretrained(folder)
        card.save(folder)


def load_policy(
    base: Model, chat: Chat, runtime: Runtime, weights: Path | None = None, train: Lora | None = None, seed: int = 0
) -> Policy:
    """The base model with `weights`, which may be an adapter or a whole model. `train` makes it trainable."""
    transformers.logging.disable_progress_bar()
    machine = hardware.detect(runtime.device, runtime.precision, memory_gb=runtime.memory_gb)
    is_adapter = weights is not None and (weights / "adapter_config.json").is_file()
    is_whole = weights is not None and not is_adapter
    if train and weights and train.enabled != is_adapter:
        raise RewardlineError(f"lora.enabled must be {str(is_adapter).lower()} to continue from {weights}.")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            weights if is_whole else layout.locate(base.name),
            revision=None if is_whole else base.revision,
            # An update is far below one bf16 step, so weights that are trained stay in float32.
            dtype=torch.float32 if train and not train.enabled else machine.dtype,
        ).to(machine.device)
    except torch.OutOfMemoryError:
        raise RewardlineError("The model does not fit the GPU. Choose a smaller model.name.") from None
    except (OSError, ValueError) as error:
        raise RewardlineError(f"model.name: {base.name} cannot be loaded. {str(error)[:300]}") from None

    if is_adapter:
        model = PeftModel.from_pretrained(model, weights, is_trainable=train is not None)
    elif train and train.enabled:
        model = _add_adapter(model, train, seed)
    elif not train:
        model.requires_grad_(False)

    if runtime.compile and not hardware.has_compiler():
        raise RewardlineError("runtime.compile needs a C++ compiler, and there is none. Install g++.")
    worth_it = model.num_parameters() >= COMPILE_FROM_PARAMETERS and hardware.has_compiler()
    machine = replace(machine, compile=runtime.fast and (worth_it if runtime.compile is None else runtime.compile))
    return Policy(model, chat, machine, runtime.fast)


def _add_adapter(model: nn.Module, lora: Lora, seed: int) -> nn.Module:
    layers = {name for name, module in model.named_modules() if module is not model.get_output_embeddings()}
    for target in [] if isinstance(lora.target_modules, str) else lora.target_modules:
        if not any(name == target or name.endswith(f".{target}") for name in layers):
            raise RewardlineError(f"lora.target_modules: the model has no layer {target} that can be adapted.")
    torch.manual_seed(seed)
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.target_modules, task_type="CAUSAL_LM")
    return get_peft_model(model, config)
