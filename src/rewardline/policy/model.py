"""Loading and saving the model that is trained."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import transformers
from peft import PeftModel
from safetensors import SafetensorError
from torch import nn

from rewardline.card import Card
from rewardline.config.schema import Lora, Model, Runtime
from rewardline.engine import hardware
from rewardline.errors import RewardlineError
from rewardline.policy.adapters import add_adapter, load_adapter
from rewardline.policy.chat import Chat
from rewardline.policy.files import model_folder, offline, unloadable
from rewardline.policy.fitness import check_reloadable, check_trainable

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
    if train and weights and train.enabled != is_adapter:
        raise RewardlineError(f"lora.enabled must be {str(is_adapter).lower()} to continue from {weights}.")
    folder = weights if weights and not is_adapter else model_folder(base)
    # An update is far below one bf16 step, so weights that are trained stay in float32.
    dtype = torch.float32 if train and not train.enabled else machine.dtype
    try:
        with offline():  # transformers looks there for some architectures' kernels
            model = _load(base, folder, dtype).to(machine.device)
            _stop_as_in_rollouts(model, chat)
            if weights and is_adapter:
                model = load_adapter(model, weights, trainable=train is not None)
            elif train and train.enabled:
                model = add_adapter(model, train, seed)
            elif train:
                check_reloadable(model, base.name)
            else:
                model.requires_grad_(False)
            if train or weights is None:
                check_trainable(model, chat, machine, base.name)
    except torch.OutOfMemoryError:
        raise RewardlineError("The model does not fit the GPU. Choose a smaller model.name.") from None

    if runtime.compile and not hardware.has_compiler():
        raise RewardlineError("runtime.compile needs a C++ compiler, and there is none. Install g++.")
    worth_it = model.num_parameters() >= COMPILE_FROM_PARAMETERS and hardware.has_compiler()
    machine = replace(machine, compile=runtime.fast and (worth_it if runtime.compile is None else runtime.compile))
    return Policy(model, chat, machine, runtime.fast)


def _load(base: Model, folder: Path, dtype: torch.dtype) -> nn.Module:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise unloadable(base, error) from None
    if model.config.model_type == "rwkv":
        model.config.rescale_every = 0  # for fp16's sake it would divide its weights in place, and be saved so
    return model


def _stop_as_in_rollouts(model: nn.Module, chat: Chat) -> None:
    """Plain `generate` on a saved model knows only the stop tokens of its generation configuration."""
    config = getattr(model, "generation_config", None) or transformers.GenerationConfig()
    try:
        config.validate(strict=True)
    except ValueError:  # it loads with a warning, but could not be saved
        config = transformers.GenerationConfig()
    config.eos_token_id = sorted(chat.stop_ids)
    model.generation_config = config
