"""The connection to MLflow: the server in MLFLOW_TRACKING_URI, or the workspace's own SQLite store."""

import logging
import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from filelock import FileLock

from rewardline import layout, privacy
from rewardline.errors import RewardlineError, UnreachableError
from rewardline.storage import read_if_present, write_record

_ABSOLUTE_PATHS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
    ("model_versions", "source"),
]
_OUR_ARTIFACTS = re.compile(r"file://.*/\.rewardline/artifacts(?=/)")
# Another try would get the same answer.
_REFUSALS = {
    "INVALID_PARAMETER_VALUE",
    "RESOURCE_DOES_NOT_EXIST",
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
    "BAD_REQUEST",
}


def is_local() -> bool:
    return not os.environ.get("MLFLOW_TRACKING_URI")


def uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{layout.state('mlflow.db')}"


def registry_uri() -> str:
    return os.environ.get("MLFLOW_REGISTRY_URI") or uri()


def is_private_registry() -> bool:
    """No other workspace uses it."""
    return is_local() and registry_uri() == uri()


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
        yield mlflow.MlflowClient(uri(), registry_uri())
    except RewardlineError:
        raise
    except Exception as error:
        is_final = is_private_registry() or getattr(error, "error_code", None) in _REFUSALS
        place = " and ".join(dict.fromkeys([uri(), registry_uri()]))
        message = privacy.redact(f"MLflow at {place} did not answer as it should: {error}")[:400]
        raise (RewardlineError if is_final else UnreachableError)(message) from None


def if_present(get: Callable[..., Any], *arguments: str) -> Any:
    """What one of the client's getters finds, or None."""
    from mlflow.exceptions import MlflowException

    try:
        return get(*arguments)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def every_page(search: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
    page = search(*arguments, **options)
    found = list(page)
    while page.token:
        page = search(*arguments, page_token=page.token, **options)
        found += page
    return found


def download(address: str, folder: Path) -> Path:
    from mlflow.artifacts import download_artifacts

    return Path(download_artifacts(_as_moved(address), dst_path=str(folder), tracking_uri=uri()))


def download_if_present(address: str, folder: Path) -> None:
    """A folder of artifacts, which arrives inside `folder` under its own name."""
    from mlflow.artifacts import list_artifacts

    if list_artifacts(_as_moved(address), tracking_uri=uri()):
        download(address, folder)


def _as_moved(address: str) -> str:
    """MLflow stores absolute paths. Files that were in a workspace's state folder have moved with it."""
    here = _OUR_ARTIFACTS.sub(lambda _: layout.state("artifacts").as_uri(), address)
    return here if here != address and Path(url2pathname(urlsplit(here).path)).exists() else address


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
                for table, column in _ABSOLUTE_PATHS:
                    connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (before, here))
        if before != here:
            write_record(stamp, {"artifacts": here})
