"""Adapters in MLflow's model registry, and the `champion` alias."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from rewardline import layout
from rewardline.card import Card, weights_digest
from rewardline.errors import RewardlineError
from rewardline.tracking import store

CHAMPION = "champion"
HISTORY = "rewardline.former_champions"
ROLLED_BACK = "rewardline.rolled_back"
DIGEST = "rewardline.digest"


class Registry:
    def __init__(self, experiment: str, name: str) -> None:
        self.experiment, self.name = experiment, name

    def register(self, folder: Path, run_id: str | None, lineage: dict[str, Any]) -> str:
        """The version that holds this adapter. Equal adapters share one."""
        digest, card = weights_digest(folder), Card.load(folder)
        with store.connected() as client:
            if self._model(client) is None:
                client.create_registered_model(self.name)
            if known := client.search_model_versions(f"name = '{self.name}' and tags.`{DIGEST}` = '{digest}'"):
                return str(known[0].version)
            facts: dict[str, Any] = {
                "base_model": card.model.name,
                "base_revision": card.model.revision,
                "task": card.task,
            }
            facts |= card.origin | lineage | {"steered": len(card.origin.get("reward_versions", [])) > 1}
            tags = {
                name: value if isinstance(value, str) else json.dumps(value)[:5000] for name, value in facts.items()
            }
            experiment = store.experiment_id(client, self.experiment)
            model = client.create_logged_model(experiment, card.origin.get("stage", "adapter"), source_run_id=run_id)
            client.log_model_artifacts(model.model_id, str(folder))
            client.finalize_logged_model(model.model_id, "READY")
            # Given a model without a run, MLflow looks it up in its default store rather than in this one.
            version = client.create_model_version(
                self.name, model.artifact_location, run_id, tags | {DIGEST: digest}, model_id=run_id and model.model_id
            )
            return str(version.version)

    def champion(self) -> str | None:
        with store.connected() as client:
            version = getattr(self._model(client), "aliases", {}).get(CHAMPION)
            return version and str(version)

    def fetch(self, version: str) -> Path:
        """A local folder with this version's weights."""
        with store.connected() as client:
            found = self._version(client, version)
            folder = layout.state("models", Path(found.tags[DIGEST]).name)
            if not folder.exists():
                from mlflow.artifacts import download_artifacts

                folder.parent.mkdir(exist_ok=True)
                with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                    fetched = Path(
                        download_artifacts(found.source, dst_path=f"{scratch}/weights", tracking_uri=store.uri())
                    )
                    if weights_digest(fetched) != folder.name:
                        raise RewardlineError(f"Version {version} of {self.name} is damaged in MLflow's store.")
                    shutil.move(fetched, folder)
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
        """Returns the version that lost the alias, and the one that has it again, if there was one."""
        current = self.champion()
        if current is None:
            raise RewardlineError(f"{self.name} has no champion to roll back.")
        with store.connected() as client:
            *history, former = [None, *(version for version in self._history(client) if version != current)]
            client.set_model_version_tag(self.name, current, ROLLED_BACK, "true")
            if former:
                client.set_registered_model_alias(self.name, CHAMPION, former)
            else:
                client.delete_registered_model_alias(self.name, CHAMPION)
            client.set_registered_model_tag(self.name, HISTORY, json.dumps(history[1:]))
        return current, former

    def _model(self, client: Any) -> Any:
        found = client.search_registered_models(f"name = '{self.name}'")
        return client.get_registered_model(self.name) if found else None

    def _version(self, client: Any, version: str) -> Any:
        found = [one for one in client.search_model_versions(f"name = '{self.name}'") if str(one.version) == version]
        if not found or DIGEST not in found[0].tags:
            raise RewardlineError(f"{self.name} has no version {version} that Rewardline registered.")
        return found[0]

    def _history(self, client: Any) -> list[str]:
        return json.loads(self._model(client).tags.get(HISTORY, "[]"))
