import shutil

import pytest

from dawn_dist.artifacts.store import Store
from dawn_dist.scheduler import driver, run_options
from dawn_dist.scheduler.executors import InProcess
from tests.inspect.net import SOURCE, TARGETS
from tests.scheduler.conftest import dawn, plant  # noqa: F401


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    (folder / "net.py").write_text(SOURCE)
    order = run_options.make([f"{folder}/net.py"], targets=TARGETS, name="first")
    run = driver.drive(Store.create(str(folder / "store")), order, run_options.read(order), InProcess())
    assert all(job.status.is_success for job in run.snapshot.jobs)
    (folder / "net.py").unlink()
    return folder / "store"


@pytest.fixture
def store(compiled, tmp_path, monkeypatch):
    """A copy of a store whose model is no longer anywhere else."""
    monkeypatch.chdir(tmp_path)
    return Store.open(str(shutil.copytree(compiled, tmp_path / "store")))
