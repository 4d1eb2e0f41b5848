import contextlib
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from beam_pipelines.errors import UserError
from trainer.web.folders import AllowedFolders
from trainer.web.input_files import store_upload
from trainer.web.state import AppState, PageSettings

reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
PARTS = ["..", ".", "", "~", "data", "work", "lent", "secret.txt", "rondine-ui", "*", "\0", "-x"]
paths = st.lists(st.sampled_from(PARTS), max_size=5).map("/".join)


@pytest.mark.parametrize(
    "name", ["../x", "..", ".", "a/b", "/x", "a\\b", "-x", "a*", "a\0", "x" * 61]
)
def test_a_name_is_one_plain_word(folders, name):
    with pytest.raises(UserError, match="cannot be a name"):
        folders.new_folder("models", name, "")


@reusing_fixtures
@given(name=paths | st.text(), suggestion=paths | st.text())
def test_a_new_folder_is_always_directly_in_its_parent(folders, name, suggestion):
    assert folders.new_folder("models", "", suggestion).parent == folders.workdir / "models"
    with contextlib.suppress(UserError):
        assert folders.new_folder("models", name, "x").parent == folders.workdir / "models"


def test_what_exists_is_never_given_out_again(app):
    assert app.folders.new_folder("data", " ", "posts").name == "posts-2"
    with pytest.raises(UserError, match="data/posts already exists"):
        app.folders.new_folder("data", "posts", "")


@pytest.mark.parametrize(
    "path",
    ["../secret.txt", "{top}/secret.txt", "uploads/../../secret.txt", "../work2", "rondine-ui"],
)
def test_a_path_outside_is_refused(folders, tmp_path, path):
    (tmp_path / "work2").mkdir()
    with pytest.raises(UserError, match="outside the folders"):
        folders.checked_input(path.format(top=tmp_path))


@pytest.mark.parametrize(
    "path", ["*/../../secret.txt*", ".*/secret.txt", "gs://bucket/x", "a" * 300]
)
def test_globs_and_addresses_never_reach_a_command(folders, path):
    with pytest.raises(UserError):
        folders.checked_input(path)


def test_links_are_followed_before_they_are_judged(app, tmp_path):
    (app.folders.uploads / "link.txt").symlink_to(tmp_path / "secret.txt")
    (app.folders.workdir / "elsewhere").symlink_to(tmp_path)
    for path in ("uploads/link.txt", "uploads", "elsewhere/secret.txt"):
        with pytest.raises(UserError, match="outside the folders"):
            app.folders.checked_input(path)
    with pytest.raises(UserError, match="outside the folders"):
        app.folders.new_folder("elsewhere", "model", "")
    assert app.catalog.paths("file") == ["uploads/posts.csv"]


@reusing_fixtures
@given(path=paths)
def test_a_command_finds_an_accepted_path_inside(folders, tmp_path, path):
    (folders.workdir / "~").mkdir(exist_ok=True)
    with contextlib.suppress(UserError), contextlib.chdir(folders.workdir):
        opened = os.path.realpath(os.path.expanduser(folders.checked_input(path)))
        assert os.path.relpath(opened, tmp_path).split("/")[0] in ("work", "lent")


def test_the_catalog_offers_lent_folders_and_the_newest_first(app, tmp_path):
    (lent := tmp_path / "lent/more.jsonl").write_text("{}\n")
    (tmp_path / "lent/photo.jpg").write_text("")
    os.utime(lent, (0, 0))
    os.utime(app.folders.workdir / "data/posts/manifest.json", (0, 0))
    for state in app.folders.workdir.glob("models/bart-tiny/checkpoints/*/state.json"):
        state.unlink()
    assert app.catalog.paths("file") == ["uploads/posts.csv", str(lent)]
    assert app.catalog.paths("dataset") == ["data/book", "data/posts"]
    assert sorted(app.catalog.paths("model")) == ["models/bert-tiny", "models/gpt-nano"]


def test_an_upload_never_replaces_another(folders, tmp_path):
    def upload(name, content):
        (received := folders.private / "tmp" / name).write_text(content)
        return store_upload(folders, received, "input")

    assert upload("my [posts].csv.gz", "a") == "uploads/my-posts.csv.gz"
    assert upload("my [posts].csv.gz", "b") == "uploads/my-posts-2.csv.gz"
    assert upload("my [posts].csv.gz", "a") == "uploads/my-posts.csv.gz"
    assert sorted(file.read_text() for file in folders.uploads.iterdir()) == ["a", "b"]
    with pytest.raises(UserError, match="was not uploaded"):
        store_upload(folders, tmp_path / "secret.txt", "input")


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        (
            "Export v1.2 of all the posts about the regional elections, final (2).csv",
            "Export-v1.2-of-all-the-posts-about-the-regional.csv",
        ),
        ("a" * 200 + ".tar.gz", "a" * 50 + ".tar.gz"),
        ("posts 2024.03.01.jsonl.zst", "posts-2024.03.01.jsonl.zst"),
        ("caffe\u0300.txt", "caffè.txt"),
    ],
)
def test_an_upload_keeps_a_readable_name(folders, name, kept):
    (received := folders.private / "tmp" / name).write_text("a post")
    assert store_upload(folders, received, "input") == f"uploads/{kept}"


def test_settings_are_kept_while_their_folders_are_allowed(app, tmp_path):
    chosen = PageSettings("sets", str(tmp_path / "lent/models"), "cpu", "float32")
    app.save_settings(chosen)
    for wrong in ({"model_folder": ".."}, {"data_folder": "uploads/posts.csv/x"}, {"device": "x"}):
        with pytest.raises(UserError):
            app.save_settings(PageSettings(**wrong))
    assert AppState(app.folders).settings == chosen
    restarted = AppState(AllowedFolders(app.folders.workdir))
    assert restarted.settings == PageSettings("sets", "models", "cpu", "float32")
    [warning] = restarted.warnings
    assert warning.startswith("--model_folder in Settings is models for now.")
    assert "outside the folders" in warning
