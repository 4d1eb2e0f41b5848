"""Every file under an input is read, or named with the reason."""

import errno
import os

import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.post_files import DATA_FOLDERS
from beam_pipelines.core.reading.find_files import describe_skipped, find_files
from beam_pipelines.core.reading.listing import DATASET_FOLDERS, SkippedFile
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.input_files import Collection, posts_in, write, zip_of

POST = '{"text": "una frase"}\n'
DATASET = {"manifest.json": "{}", "schema.pbtxt": "", "rejects/0a-00000.jsonl": POST}


def below(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def sorted_out(pattern, **more):
    found = find_files(str(pattern), **more)
    return [file.name for file in found.files], dict(found.skipped)


def test_posts_are_read_and_the_rest_is_named(tmp_path):
    read = {"posts.js": f"[{POST}]", "readme_tweets.jsonl": POST, "sub/a.txt": "", "~feb.jsonl": ""}
    write(tmp_path, read | {"README.md": "", "app.js": "var a;", ".git/x/y": "", "~$a.xlsx": ""})
    (tmp_path / "dangling.txt").symlink_to("gone")
    (tmp_path / "sub/circle").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert sorted_out(tmp_path) == (
        list(read),
        {
            "README.md": "a note",
            "app.js": "a script or settings",
            ".git/": "hidden",
            "~$a.xlsx": "a backup or lock",
            "dangling.txt": "a link to nothing",
            "sub/circle/": "a link to a folder that is read",
            "pipe": "not a plain file",
        },
    )
    assert sorted_out(tmp_path / "README.md") == (["README.md"], {})


@pytest.mark.parametrize("pattern", ["", "**/*.txt", "*/*.txt"])
def test_an_unreadable_folder_is_an_error(tmp_path, monkeypatch, pattern):
    write(tmp_path, {"open/a.txt": "", "locked/b.txt": ""})
    listdir = os.listdir

    def refusing(path):  # Permissions do not bind root.
        if path.endswith("locked/"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return listdir(path)

    monkeypatch.setattr(os, "listdir", refusing)
    with pytest.raises(UserError, match="locked/: Permission denied"):
        find_files(f"{tmp_path}/{pattern}")
    assert sorted_out(tmp_path / "o*/*.txt")[0] == ["open/a.txt"]


@pytest.mark.parametrize("pattern", ["", "/**/*.jsonl", "/*"])
@pytest.mark.parametrize("where", ["disk", "bucket"])
def test_datasets_and_models_are_passed_over(tmp_path, request, where, pattern):
    model = {"config.json": "{}", "preprocessing/settings.json": "{}", "metrics.jsonl": POST}
    files = {"a/b.jsonl": POST, **below("a/data", DATASET), **below("model", model)}
    root = str(tmp_path / "tw[1]") if where == "disk" else "gs://fake/tw"
    if where == "bucket":
        request.getfixturevalue("bucket")
    for name, content in files.items():
        Folder(root).write(name, content.encode())
    passed = {"a/data/": "a dataset", "model/": "a model"}
    assert sorted_out(root + pattern) == (["a/b.jsonl"], passed)


def test_where_input_is_output_only_the_datasets_own_files_are_passed_over(tmp_path):
    write(tmp_path, {"report-feb.jsonl": POST, "_work/x/raw.json": "", "corpus/0a.parquet": ""})
    assert sorted_out(tmp_path, output=str(tmp_path))[0] == ["report-feb.jsonl"]
    write(tmp_path, DATASET | {"report.html": ""})
    assert sorted_out(tmp_path)[0] == ["report-feb.jsonl"]
    assert sorted_out(tmp_path / "corpus")[0] == ["0a.parquet"]


def test_an_input_with_nothing_to_read_says_what_it_holds(tmp_path):
    write(tmp_path, {f"{n}.jpg": "" for n in range(5)})
    with pytest.raises(UserError, match=r"Passed over 5: 0.jpg, 1.jpg, 2.jpg and 2 more \(media\)"):
        find_files(str(tmp_path))
    with pytest.raises(UserError, match=r"matches no file\.$"):
        find_files(str(tmp_path / "no/*.csv"))
    assert describe_skipped([SkippedFile("a\x1b[2J", "hidden")]).isprintable()
    copies = [SkippedFile("b", "a copy: a"), SkippedFile("d", "a copy: c")]
    assert describe_skipped(copies) == "Passed over 2: b, d (a copy)."


def test_every_data_folder_of_a_dataset_is_known():
    assert sorted(DATASET_FOLDERS) == sorted(DATA_FOLDERS)


def test_in_a_bucket_a_moved_file_is_known_without_its_download(bucket, bucket_server):
    folder, collection = Folder("gs://fake/in"), Collection()
    content = "".join(f"frase {n} {'x' * 990}\n" for n in range(3000)).encode()
    folder.write("a.txt", content)
    before = bucket_server.downloaded
    assert len(collection.add(folder.path)) == 3000
    assert bucket_server.downloaded - before < 1.2 * len(content)
    folder.move("a.txt", "b.txt")
    before = bucket_server.downloaded
    assert collection.add(folder.path) == []
    assert bucket_server.downloaded - before < 0.3 * len(content)
    folder.write("b.txt", content + b"e poi\n")
    assert collection.add(folder.path) == ["e poi"]
    folder.write("c.zip", zip_of({"c.txt": "in uno zip"}))
    assert [post.text for _, post in posts_in("gs://fake/in/c.zip")] == ["in uno zip"]
