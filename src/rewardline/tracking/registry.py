"""Adapters in MLflow's model registry, and the `champion` alias."""

import json
import shutil
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from rewardline import layout
from rewardline.card import Card, weights_digest
from rewardline.errors import RewardlineError
from rewardline.tasks import carried
from rewardline.tracking import migration, ownership, store

CHAMPION = "champion"
HISTORY = "rewardline.former_champions"
ROLLED_BACK = "rewardline.rolled_back"
DIGEST = "rewardline.digest"


class Registry:
    def __init__(self, experiment: str, name: str, is_default: bool = False) -> None:
        """A default name gives way to one of the workspace's own, if another workspace has taken it."""
        self.experiment, self.wanted, self.is_default = experiment, name, is_default

    @cached_property
    def name(self) -> str:
        if not self.is_default or store.is_private_registry():
            return self.wanted
        with store.connected() as client:
            if ownership.is_known() and _model(client, self._own_name()):
                return self._own_name()
            version = self._champion_or_newest(client)
        return self.wanted if version is None or ownership.is_ours(version) else self._own_name()

    def version_of(self, digest: str) -> str | None:
        with store.connected() as client:
            known = client.search_model_versions(f"name = '{self.name}' and tags.`{DIGEST}` = '{digest}'")
            return str(known[0].version) if known else None

    def register(self, folder: Path, run_id: str | None, lineage: dict[str, Any]) -> str:
        """The version that holds this adapter. Equal adapters share one."""
        digest, card = weights_digest(folder), Card.load(folder)
        if known := self.version_of(digest):
            return known
        facts: dict[str, Any] = {"base_model": card.model.name, "base_revision": card.model.revision, "task": card.task}
        facts |= {"base_digest": card.base_digest or card.model.revision, DIGEST: digest} | ownership.tags()
        facts |= card.origin | lineage | {"steered": len(card.origin.get("reward_versions", [])) > 1}
        tags = {name: value if isinstance(value, str) else json.dumps(value)[:5000] for name, value in facts.items()}
        with store.connected() as client:
            if _model(client, self.name) is None:
                client.create_registered_model(self.name)
            experiment = store.experiment_id(client, self.experiment)
            # MLflow takes a model's id only with a run, and a server takes files only with one of the two.
            run_id = run_id or _run_for_folder(client, experiment)
            model = client.create_logged_model(experiment, card.origin.get("stage", "adapter"), source_run_id=run_id)
            client.log_model_artifacts(model.model_id, str(folder))
            client.finalize_logged_model(model.model_id, "READY")
            links = {"run_id": run_id, "model_id": model.model_id}
            version = client.create_model_version(self.name, model.artifact_location, tags=tags, **links)
            return str(version.version)

    def champion(self) -> str | None:
        with store.connected() as client:
            return _champion(client, self.name)

    def fetch(self, version: str) -> Path:
        """A local folder with this version's weights."""
        with store.connected() as client:
            found = self._version(client, version)
            folder = layout.state("models", Path(found.tags[DIGEST]).name)
            if not folder.exists():
                self._download(found, folder)
            if not (folder / carried.FILE).exists():
                migration.complete(folder, client, found.run_id)
            return folder

    def was_rolled_back(self, version: str) -> bool:
        with store.connected() as client:
            return ROLLED_BACK in self._version(client, version).tags

    def note_decision(self, version: str, decision: str) -> None:
        with store.connected() as client:
            client.set_model_version_tag(self.name, version, "rewardline.gate", decision)

    def crown(self, version: str) -> None:
        former = self.champion()
        with store.connected() as client:
            history = self._history(client) + ([former] if former else [])
            client.set_registered_model_tag(self.name, HISTORY, json.dumps(history[-200:]))
            client.set_registered_model_alias(self.name, CHAMPION, version)

    def roll_back(self) -> tuple[str, str | None]:
        """Returns the version that lost the alias, and the one that has it again, if one is left."""
        current = self.champion()
        if current is None:
            raise RewardlineError(f"{self.name} has no champion to roll back.")
        with store.connected() as client:
            history, former = [version for version in self._history(client) if version != current], None
            while history and former is None:  # one that was deleted since is passed over
                version = history.pop()
                former = version if store.if_present(client.get_model_version, self.name, version) else None
            client.set_model_version_tag(self.name, current, ROLLED_BACK, "true")
            if former:
                client.set_registered_model_alias(self.name, CHAMPION, former)
            else:
                client.delete_registered_model_alias(self.name, CHAMPION)
            client.set_registered_model_tag(self.name, HISTORY, json.dumps(history))
        return current, former

    def _own_name(self) -> str:
        return f"{self.wanted}-{ownership.workspace_id()}"

    def _champion_or_newest(self, client: Any) -> Any:
        if champion := _champion(client, self.wanted):
            return client.get_model_version(self.wanted, champion)
        newest = client.search_model_versions(f"name = '{self.wanted}'", 1, ["version_number DESC"])
        return newest[0] if newest else None

    def _download(self, version: Any, folder: Path) -> None:
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            fetched = store.download(version.source, Path(scratch, "weights"))
            if weights_digest(fetched) != folder.name:
                raise RewardlineError(f"Version {version.version} of {self.name} is damaged in MLflow's store.")
            shutil.move(fetched, folder)

    def _version(self, client: Any, version: str) -> Any:
        found = store.if_present(client.get_model_version, self.name, version)
        if found is None or DIGEST not in found.tags:
            raise RewardlineError(f"{self.name} has no version {version} that Rewardline registered.")
        return found

    def _history(self, client: Any) -> list[str]:
        return json.loads(_model(client, self.name).tags.get(HISTORY, "[]"))


def _model(client: Any, name: str) -> Any:
    return store.if_present(client.get_registered_model, name)


def _champion(client: Any, name: str) -> str | None:
    version = getattr(_model(client, name), "aliases", {}).get(CHAMPION)
    return str(version) if version else None


def _run_for_folder(client: Any, experiment: str) -> str:
    run_id = client.create_run(experiment, run_name="registered from a folder").info.run_id
    client.set_terminated(run_id)
    return run_id
