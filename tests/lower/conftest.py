import pytest

from tests.scheduler.conftest import dawn, plant, store  # noqa: F401


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
