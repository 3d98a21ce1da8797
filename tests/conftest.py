import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings
from support import Workspace

os.environ["OMP_NUM_THREADS"] = "1"  # tiny models, and tests that run side by side
os.environ["TRITON_INTERPRET"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a card is for `make gpu-check`
for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "DVC_ROOT"):
    os.environ.pop(name, None)
settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")
LONG_FILES = ("test_pipeline.py", "test_gpu_check.py")


def made_once(factory, name, make):
    """A folder that all test processes share."""
    root = factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / name
    with FileLock(f"{folder}.lock"):
        if not Path(f"{folder}.done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            Path(f"{folder}.done").touch()
    return folder


@pytest.fixture(scope="session")
def gsm8k():
    if not os.environ.get("REWARDLINE_GSM8K"):
        pytest.skip("REWARDLINE_GSM8K does not name a folder with GSM8K")
    return Path(os.environ["REWARDLINE_GSM8K"])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The smoke preset's `model` and `data`."""
    from rewardline.pipeline import smoke

    return made_once(
        tmp_path_factory, "tiny", lambda folder: smoke.write_model(folder / "model", smoke.write_data(folder / "data"))
    )


@pytest.fixture(scope="session")
def sums(tiny):
    from rewardline import load_data

    return load_data(tiny / "data")


@pytest.fixture(scope="session")
def warm(tmp_path_factory, tiny, sums):
    """An SFT adapter that is right about half the time, so that groups have signal."""
    from rewardline import train

    settings = {"sft.learning_rate": 1e-2, "sft.epochs": 2, "sft.batch_size": 8}
    return made_once(
        tmp_path_factory,
        "warm",
        lambda folder: train("sft", tiny / "model", sums["train"][:256], folder, settings=settings),
    )


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A smoke workspace after `rewardline run`. Read it, or take a `copy`."""

    def make(folder):
        workspace = Workspace.create(folder)
        Path(f"{folder}.log").write_text(workspace.rewardline("run"))
        workspace.commit()

    return Workspace(made_once(tmp_path_factory, "finished", make))


@pytest.fixture
def workspace(finished, tmp_path):
    copy = finished.copy(tmp_path / "my workspace")
    yield copy
    copy.stop_started()


@pytest.fixture
def fresh(tmp_path):
    return Workspace.create(tmp_path / "fresh")


def pytest_collection_modifyitems(items):
    """The tests that run whole pipelines go first, so that no process is left with a long one at the end."""
    items.sort(key=lambda item: "finished" not in item.fixturenames and item.path.name not in LONG_FILES)
