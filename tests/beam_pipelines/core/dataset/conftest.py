import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.removal import remove


@pytest.fixture
def folder(tmp_path):
    return Folder(str(tmp_path / "data"))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(remove, "PATIENCE_SECONDS", 0)
