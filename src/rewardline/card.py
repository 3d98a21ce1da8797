"""`rewardline.json`: what lies beside saved weights, so that they are always prompted as they were trained."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rewardline.config.schema import Model, Prompt, Turns
from rewardline.errors import RewardlineError
from rewardline.storage import content_digest, read_record, write_record
from rewardline.types import digest

FILE = "rewardline.json"


class Card(BaseModel):
    model: Model
    task: str
    prompt: Prompt
    turns: Turns
    trained: bool = True
    """False for the folder that a switched-off stage leaves; it holds no weights."""
    origin: dict[str, Any] = {}
    """How the weights came about: the stage, its start, its step and its reward versions."""

    def save(self, folder: Path) -> None:
        write_record(folder / FILE, self.model_dump(mode="json"))

    @classmethod
    def load(cls, folder: Path) -> "Card":
        if not (folder / FILE).is_file():
            raise RewardlineError(f"{folder} holds no adapter made by Rewardline: it has no {FILE}.")
        return cls.model_validate(read_record(folder / FILE))


def weights_digest(folder: Path) -> str:
    """The same for two folders that answer alike, however each came about."""
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("adapter_config.json")])
    # Registries hold these digests, so a new field of the card must not change them.
    asking = Card.load(folder).model_dump(mode="json", exclude={"origin": True, "prompt": {"spell_out_arithmetic"}})
    return digest([asking, *map(content_digest, files)])
