"""The `download` stage: the source's examples, as they are now, in one layout."""

from rewardline import layout
from rewardline.errors import RewardlineError
from rewardline.records.examples import write_examples
from rewardline.stages.context import Context, source_digest
from rewardline.storage import write_record
from rewardline.tasks.source import read_source


def run(context: Context) -> None:
    data = context.params.data
    splits = read_source(context.task(), data.model_copy(update={"source": data.source and layout.locate(data.source)}))
    if source_digest(data.source) != context.record["source"]:
        raise RewardlineError(f"{data.source} changed while it was being read. Run again.")
    for split, examples in splits.items():
        write_examples(layout.RAW / f"{split}.jsonl", examples)
    counts = {split: len(examples) for split, examples in splits.items()}
    write_record(layout.RAW / "source.json", {"revision": data.revision or context.record["source"], "counts": counts})
