"""The connection to MLflow: the server in MLFLOW_TRACKING_URI, or the workspace's own SQLite store."""

import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from filelock import FileLock

from rewardline import layout
from rewardline.errors import RewardlineError, UnreachableError
from rewardline.storage import read_if_present, write_record

_ABSOLUTE_PATHS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def is_local() -> bool:
    return not os.environ.get("MLFLOW_TRACKING_URI")


def uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{layout.state('mlflow.db')}"


def redact(text: str) -> str:
    return re.sub(r"(?i)(?<=://)[^/\s]*@|(?<=password=)[^&\s]+", "", text)


@contextmanager
def connected() -> Iterator[Any]:
    """An MlflowClient. Whatever goes wrong becomes a short error without credentials."""
    # By default a call to a server that is down blocks for four minutes. Callers here try again by themselves.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    import mlflow
    import mlflow.store.db.utils

    mlflow.store.db.utils.MAX_RETRY_COUNT = 1  # likewise for a database that is down
    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        layout.state().mkdir(exist_ok=True)
        if is_local():
            _prepare_local(mlflow)
        yield mlflow.MlflowClient(uri(), uri())
    except RewardlineError:
        raise
    except Exception as error:
        raise UnreachableError(redact(f"MLflow at {uri()} did not answer as it should: {error}")[:400]) from None


def experiment_id(client: Any, name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        is_served = uri().startswith(("http", "databricks"))
        return client.create_experiment(name, None if is_served else layout.state("artifacts").as_uri())
    if experiment.lifecycle_stage == "deleted":
        raise RewardlineError(f"The MLflow experiment {name} was deleted. Restore it, or set tracking.experiment.")
    return experiment.experiment_id


def _prepare_local(mlflow: Any) -> None:
    database, stamp, here = layout.state("mlflow.db"), layout.state("mlflow.json"), layout.state("artifacts").as_uri()
    with FileLock(layout.state("mlflow.lock")):  # two processes that create the database at once crash
        before = read_if_present(stamp).get("artifacts")
        if not database.exists():
            # Built beside its place, because a database whose set-up was killed can never be opened again.
            scratch = database.with_name(f"mlflow-{os.getpid()}.new")
            mlflow.MlflowClient(f"sqlite:///{scratch}").search_experiments()
            scratch.rename(database)
            for stale in database.parent.glob("mlflow-*.new*"):
                stale.unlink()
        elif before and before != here:  # the workspace was moved or copied, and MLflow stores absolute paths
            with closing(sqlite3.connect(database)) as connection, connection:
                for table, column in _ABSOLUTE_PATHS.items():
                    connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (before, here))
        if before != here:
            write_record(stamp, {"artifacts": here})
