import json
import os
import shutil
from pathlib import Path

import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset import commits, compaction, leftovers, log
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.reading.posts import Reject
from beam_pipelines.dataset import VerifyOptions, verify
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.dataset import support


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = Folder(str(tmp_path_factory.mktemp("original")))
    support.start(folder, range(20))
    notice = Reject(1, "delete_notice", "", id="somebody")
    support.stream(support.opened(folder), [1, 20], [21, notice], [22])
    return folder.path


@pytest.fixture
def data(original, folder):
    return Path(shutil.copytree(original, folder.path))


def faults_of(data):
    try:
        return "\n".join(verify(VerifyOptions(data=data)))
    except UserError as error:
        return str(error)


def test_any_flipped_byte_or_deleted_file_is_named(data, folder):
    assert faults_of(data) == ""
    names = set(folder.files_below()) - {"report.html", ".huggingface.yaml"}
    kinds = {"corpus", "train", "eval", "rejects", "fingerprints", "removed", "statistics"}
    assert {name.partition("/")[0] for name in names} > kinds | {"preprocessing", "commits"}
    for name in names:
        content = folder.read(name)
        # In the log every byte matters, its white space and its checksum too.
        places = 40 if name.startswith(("commits", "manifest")) else 2
        for place in {*range(0, len(content), len(content) // places + 1), len(content) - 1} - {-1}:
            flipped = content[:place] + bytes([content[place] ^ 3]) + content[place + 1 :]
            (data / name).write_bytes(flipped)
            assert name in faults_of(data), place
        (data / name).unlink()
        assert name in faults_of(data)
        (data / name).write_bytes(content)


def test_stray_data_files_are_named_and_other_files_are_not(data, folder):
    strays = ["copies/mine.csv", "corpus/mine.parquet", "train/0123456789abcdef-00000.tfrecord"]
    for name in [*strays, "corpus/.DS_Store", "corpus/_SUCCESS", "train/notes.txt", "notes.txt"]:
        folder.write(name, b"mine")
    named = [line.partition(" is a stray file")[0] for line in faults_of(data).splitlines()]
    assert named == list(map(folder.join, strays))


def test_a_commit_that_was_not_published_is_named_until_a_writer_comes(data, folder, monkeypatch):
    monkeypatch.setattr(leftovers, "PUBLISHING_SECONDS", 0)
    writer = support.opened(folder)
    with support.Interruptions().installed() as interruptions:
        interruptions.run(lambda: support.stream(writer, [30]), kill_at="commit+1")
    assert faults_of(data).startswith(f"{data}/corpus does not show commit 4,")
    compaction.compact(support.opened(folder))
    assert faults_of(data) == ""


def test_counts_that_the_files_do_not_bear_out_are_named(data):
    path = data / "commits/000000003.json"
    content = commits.parse_checksummed_json("", path.read_bytes())
    del content["checksum"]
    path.write_bytes(commits.to_checksummed_json(content | {"counts": {"read": 2, "kept": 2}}))
    assert "Commit 3 counts 2 read, 2 kept" in faults_of(data)


@pytest.mark.parametrize(
    "name", ["commits/000000001.json", "train/*", "preprocessing/tokenizer.json"]
)
def test_a_writer_makes_the_cheap_checks(data, folder, name):
    path = next(data.glob(name))
    path.unlink()
    with pytest.raises(UserError, match=f"{path.name} is (a )?missing"):
        support.opened(folder)


def test_a_newer_format_is_refused_by_name(data, folder):
    content = json.loads((data / "manifest.json").read_text())
    (data / "manifest.json").write_text(json.dumps(content | {"format_version": 4}))
    with pytest.raises(UserError, match=r"manifest\.json has format version 4.*Upgrade"):
        Dataset.read(folder)


def test_a_listed_path_cannot_lead_out_of_the_folder(data, folder):
    content = commits.parse_checksummed_json("", folder.read("manifest.json"))
    del content["checksum"]
    content["shards"][0]["path"] = "corpus/../../thesis.tex"
    folder.write("manifest.json", commits.to_checksummed_json(content))
    with pytest.raises(UserError, match=r"manifest\.json is damaged"):
        Dataset.read(folder)


def test_a_long_log_is_read_from_its_checkpoint(data, folder, monkeypatch):
    monkeypatch.setattr(log, "COMMITS_BETWEEN_CHECKPOINTS", 3)
    support.stream(support.opened(folder), *([number] for number in range(30, 37)))
    assert os.listdir(data / "commits/checkpoints") == ["000000009.json"]
    replayed, opened, read = Dataset.read(folder, faults=[]), [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda self, name: opened.append(name) or read(self, name))
    assert Dataset.read(folder) == replayed
    assert len(opened) == 3  # The manifest, the checkpoint and the tenth commit.

    (data / "commits/checkpoints/000000009.json").write_text("{")
    assert Dataset.read(folder) == replayed
    assert "checkpoints/000000009.json" in faults_of(data)
    (data / "commits/000000002.json").unlink()
    with pytest.raises(UserError, match=r"000000002\.json is a missing commit"):
        Dataset.read(folder)
