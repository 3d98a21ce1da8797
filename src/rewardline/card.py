"""`rewardline.json`: what lies beside saved weights, so that they are always prompted as they were trained."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rewardline import layout
from rewardline.config.schema import Model, Prompt, Turns
from rewardline.digests import model_digest
from rewardline.errors import RewardlineError
from rewardline.storage import content_digest, read_record, write_record
from rewardline.types import digest

FILE = "rewardline.json"


class Card(BaseModel):
    model: Model
    task: str
    prompt: Prompt
    turns: Turns
    base_digest: str | None = None
    """Of a base model in a folder. One from the Hub is fixed by its revision."""
    bare_template: bool = False
    """Trained on the chat template's text alone, as in 0.2: with no BOS added, and no thought closed."""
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
        record = read_record(folder / FILE)
        return cls.model_validate({"bare_template": True} | record)  # 0.2 wrote no such field

    @classmethod
    def load_usable(cls, folder: Path) -> "Card":
        """It names the base model where that lies now, and is refused if the base has changed."""
        card = cls.load(folder)
        if card.base_digest is None:
            return card
        base = find_base(card.model.name, card.base_digest, model_digest)
        if base == Path(layout.locate(card.model.name)):
            return card
        return card.model_copy(update={"model": card.model.model_copy(update={"name": str(base)})})


def find_base(name: str, wanted: str, digest_of: Callable[[Path], str]) -> Path:
    """The folder with this digest: at its path, or, if the workspace has moved, at that path's end within it."""
    named = Path(layout.locate(name))
    moved = [layout.home().joinpath(*named.parts[at:]) for at in range(1, len(named.parts)) if named.is_absolute()]
    for folder in (named, *moved):
        if folder.is_dir() and digest_of(folder) == wanted:
            return folder
    raise RewardlineError(
        f"The base model {name} {'has changed' if named.is_dir() else 'is gone'} since this adapter was trained on it, "
        "and on another base the adapter would answer differently. Put the original back at that path."
    )


def weights_digest(folder: Path) -> str:
    """The same for two folders that answer alike, however each came about."""
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("adapter_config.json")])
    card = Card.load(folder)
    # Registries hold these digests, so a new field of the card must not change those of cards without it.
    left_out: Any = {"origin": True, "bare_template": True, "prompt": {"spell_out_arithmetic"}}
    if card.base_digest is None:
        left_out["base_digest"] = True
    return digest([card.model_dump(mode="json", exclude=left_out), *map(content_digest, files)])
