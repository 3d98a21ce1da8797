"""Where a model's files lie. Given a folder rather than a name, transformers and PEFT never call the Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants

from rewardline import hub, layout
from rewardline.config.schema import Model
from rewardline.errors import RewardlineError


def model_folder(model: Model, weights: bool = True) -> Path:
    """A Hub model is fetched first if need be; without `weights`, only its small files."""
    folder = Path(layout.locate(model.name))
    if folder.exists():
        return folder
    if not hub.is_hub_name(model.name):
        raise RewardlineError(f"model.name: {model.name} cannot be loaded. There is no such folder.")
    return hub.fetch_model(model.name, model.revision, weights)


@contextmanager
def offline() -> Iterator[None]:
    """Any call to the Hub fails at once."""
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def unloadable(model: Model, error: Exception) -> RewardlineError:
    return RewardlineError(f"model.name: {model.name} cannot be loaded. {str(error).strip()[:300]}")
