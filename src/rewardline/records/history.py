"""The workspace's memory of which problems it has held out, and which it has trained on.

It is an output of `format`, so a clone gets it with `dvc pull`. DVC deletes that before the stage runs and may swap it
for an older one, so the state folder keeps the union of all.
"""

from rewardline import layout
from rewardline.records.examples import read_examples
from rewardline.storage import read_if_present, write_record
from rewardline.tasks.identity import fingerprint
from rewardline.tasks.splits import History

FILE = "history.json"


def load() -> History:
    return History().add(read_if_present(layout.state(FILE)))


def save(history: History) -> None:
    for path in (layout.SPLITS / FILE, layout.state(FILE)):
        write_record(path, history.record())


def keep() -> None:
    """Add what the workspace's present splits know."""
    known = read_if_present(layout.SPLITS / FILE)
    if not known:
        known = {path.stem: map(fingerprint, read_examples(path)) for path in layout.SPLITS.glob("*.jsonl")}
    history = load().add(known)
    if history != load():
        write_record(layout.state(FILE), history.record())
