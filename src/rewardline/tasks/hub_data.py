"""A Hub data set at exactly one commit. When the Hub fails, `datasets` would take whichever copy it cached last."""

from pathlib import Path
from typing import Any

from rewardline import hub
from rewardline.errors import RewardlineError

NOT_CACHED = "it did not answer, and that revision is not in the local cache"


def load(name: str, subset: str | None, commit: str | None) -> Any:
    """Its rows by split."""
    try:
        builder = _cached(name, subset, commit) if commit else None
        builder = builder or _fetched(name, subset, commit)
        return builder.as_dataset()
    except ValueError as error:
        raise RewardlineError(f"Set data.subset for {name}: {error}") from None
    except Exception as error:
        raise hub.failure("dataset", name, error) from None


def _fetched(name: str, subset: str | None, commit: str | None) -> Any:
    import datasets
    from datasets.load import dataset_module_factory
    from datasets.packaged_modules.cache.cache import Cache

    module = dataset_module_factory(name, revision=commit)
    if module.module_path == Cache.__module__:
        raise ConnectionError(NOT_CACHED)
    if subset is None and "main" in [config.name for config in module.builder_configs_parameters.builder_configs]:
        subset = "main"
    builder = datasets.load_dataset_builder(name, subset, revision=commit)
    if isinstance(builder, Cache):  # the Hub failed between the two calls
        raise ConnectionError(NOT_CACHED)
    builder.download_and_prepare()
    return builder


def _cached(name: str, subset: str | None, commit: str) -> Any:
    """`datasets` keeps what it has prepared in NAME/SUBSET/VERSION/COMMIT, and renames it there once it is whole."""
    import datasets
    from datasets.naming import camelcase_to_snakecase
    from datasets.packaged_modules.cache.cache import Cache

    *owner, short = name.split("/")
    short = camelcase_to_snakecase(short)
    root = Path(datasets.config.HF_DATASETS_CACHE, "___".join([*owner, short])).expanduser()
    subset = subset or _usual_subset(name, commit)
    for info in root.glob(f"*/*/{commit}/dataset_info.json"):
        if info.parents[2].name == subset:
            return Cache(
                repo_id=name, dataset_name=short, config_name=subset, version=info.parents[1].name, hash=commit
            )
    return None


def _usual_subset(name: str, commit: str) -> str | None:
    """By the card that was fetched with this commit."""
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard, try_to_load_from_cache

    card = try_to_load_from_cache(name, "README.md", revision=commit, repo_type="dataset")
    if not isinstance(card, str):
        return "default"
    subsets = MetadataConfigs.from_dataset_card_data(DatasetCard.load(card).data)
    if "main" in subsets:
        return "main"
    return subsets.get_default_config_name() if subsets else "default"
