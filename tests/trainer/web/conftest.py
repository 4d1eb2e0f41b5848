import pytest

from tests.trainer.web import stand_ins
from trainer.web.folders import AllowedFolders
from trainer.web.state import AppState


@pytest.fixture
def folders(tmp_path):
    """The page may use work/ and lent/. Beside them is secret.txt."""
    (tmp_path / "lent").mkdir()
    (tmp_path / "secret.txt").write_text("not for the page\n")
    return AllowedFolders.open(str(tmp_path / "work"), [str(tmp_path / "lent")])


@pytest.fixture
def app(folders):
    """The work folder holds a file, two datasets and a model of each kind, all stand-ins."""
    (folders.uploads / "posts.csv").write_text("text,label\nciao a tutti,yes\nbuona notte,no\n")
    stand_ins.dataset(folders.workdir / "data/book", "continuous")
    stand_ins.dataset(folders.workdir / "data/posts", "packed")
    for name in ("bert-tiny", "gpt-nano"):
        stand_ins.model(folders.workdir / "models" / name, name)
    stand_ins.fine_tuned_bart(folders.workdir / "models/bart-tiny")
    app = AppState(folders)
    yield app
    for job in app.jobs.active():
        app.jobs.stop(job)
    app.model_process.stop_request()
    app.model_process.unload()
