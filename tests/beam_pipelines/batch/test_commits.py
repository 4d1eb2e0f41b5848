"""Appending, overwriting, and being killed at any point."""

import itertools
import re
import shutil
from pathlib import Path

import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.increment_files import IncrementWriter, WriteResult
from beam_pipelines.errors import UserError
from beam_pipelines.runners.launcher import Launcher
from tests.beam_pipelines.batch.outputs import Outputs, write_jsonl, write_lines
from tests.posts import made_up


class Killed(BaseException):
    """Like SIGKILL, nothing catches it to tidy up."""


def untagged(name):
    """An overwrite that is done again has a new tag and a new number."""
    return re.sub(r"[0-9a-f]{16}|\d{9}", "", str(name))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_append_compares_with_all_that_is_held_and_rewrites_nothing(run, tmp_path):
    old, new, test = made_up(20, shortest=12), made_up(20, seed=1), made_up(1, seed=2)
    exclude = [write_lines(tmp_path / "test.txt", test)]
    (tmp_path / "in").mkdir()
    write_jsonl(tmp_path / "in" / "monday.jsonl", old, "mon")
    before = contents(run(tmp_path / "in", max_seq_length=96, exclude=exclude).folder)

    write_jsonl(
        tmp_path / "in" / "tuesday.jsonl", [old[3], f"{old[4]} davvero", *test, *new], "tue"
    )
    dataset = run(tmp_path / "in", append=True, preprocessing=None, profile="social")
    assert [(r["id"], r["reason"], r["duplicate_of"]) for r in dataset.rejects] == [
        ("tue0", "duplicate", "mon3"),
        ("tue1", "near_duplicate", "mon4"),
        ("tue2", "excluded", "test.txt:1"),
    ]
    assert dataset.texts == sorted(old + new)
    after = contents(dataset.folder)
    del before[Path("report.html")]  # It is of the whole dataset.
    assert before.items() <= after.items()
    assert contents(run(tmp_path / "in", append=True).folder) == after


def test_the_same_run_twice_at_once_is_refused(run, tmp_path, monkeypatch):
    path, launch = write_lines(tmp_path / "in.txt", made_up(5)), Launcher.run

    def launch_beside_another(self, name, build):
        with pytest.raises(UserError, match="Another Rondine"):
            run(path)
        launch(self, name, build)

    monkeypatch.setattr(Launcher, "run", launch_beside_another)
    assert len(run(path).corpus) == 5


def test_finished_stages_are_not_done_again(run, tmp_path, monkeypatch):
    path, started, launch = write_lines(tmp_path / "in.txt", made_up(30)), [], Launcher.run

    def launch_or_die(self, name, build):
        started.append(name)
        if started == ["read", "clean", "dedup"]:
            raise Killed
        launch(self, name, build)

    monkeypatch.setattr(Launcher, "run", launch_or_die)
    with pytest.raises(Killed):
        run(path)
    assert not (tmp_path / "data" / "manifest.json").exists()
    assert len(run(path).corpus) == 30
    assert started[3:] == ["dedup", "records"]


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["new", "overwrite", "append"])
def test_killed_before_any_write_or_deletion(run, tmp_path, monkeypatch, mode):
    """Each try gets one change further than the last, and must leave a whole dataset or none."""
    old, new = made_up(20), made_up(20, seed=1)
    flags, folder = {"new": {}}.get(mode, {mode: True}), tmp_path / "data"
    if mode != "new":
        run(write_lines(tmp_path / "old.txt", old))
        shutil.copytree(folder, tmp_path / "unbroken")
    path = write_lines(tmp_path / "new.txt", new)
    expected = run(path, output="unbroken", **flags)

    survived = set()

    def or_die(change):
        def guarded(store, *arguments, **options):
            what = (getattr(each, "__qualname__", str(each)) for each in arguments[:1])
            step = untagged((change.__name__, store.path, *what))
            # Shuffle files have new names each time.
            if step not in survived and "shuffle" not in step:
                survived.add(step)
                raise Killed
            return change(store, *arguments, **options)

        return guarded

    for name in ("create", "delete", "delete_all"):
        monkeypatch.setattr(Folder, name, or_die(getattr(Folder, name)))
    for tries in itertools.count():
        try:
            dataset = run(path, **flags)
            break
        except (Killed, RuntimeError) as error:
            assert "Killed" in repr(error)  # Beam wraps what a transform raises.
            assert tries < 80
            if mode == "append" or (folder / "manifest.json").exists():
                assert Outputs(folder).texts in (sorted(old), expected.texts)
    assert tries > 20
    assert dataset.record_bytes == expected.record_bytes
    names = [sorted(map(untagged, contents(each))) for each in (folder, expected.folder)]
    assert names[0] == names[1]


def test_another_tools_manifest_does_not_allow_overwriting(run, tmp_path):
    (tmp_path / "data" / "preprocessing").mkdir(parents=True)
    write_lines(tmp_path / "data" / "manifest.json", ["{}"])
    script = write_lines(tmp_path / "data" / "preprocessing" / "clean.py", ["pass"])
    with pytest.raises(UserError, match="is no dataset"):
        run(write_lines(tmp_path / "in.txt", made_up(5)), overwrite=True)
    assert script.exists()


def test_an_append_reads_as_the_first_run_did_and_adds_nothing_twice(run, tmp_path):
    first = write_lines(tmp_path / "a.txt", ["uno", "due", "", "tre"])
    run(first, text_unit="paragraph", dedup="none")
    dataset = run(write_lines(tmp_path / "b.txt", ["sei", "sette"]), append=True)
    assert dataset.texts == ["sei sette", "tre", "uno due"]
    write_lines(first, ["uno", "due", "", "tre", "", "quattro"])
    assert run(first, append=True).texts == ["quattro", "sei sette", "tre", "uno due"]


@pytest.mark.extended
def test_a_test_set_can_be_added_alone_and_be_laid_out_otherwise(run, tmp_path):
    posts = made_up(4)
    first = write_lines(tmp_path / "a.csv", ["n,domanda,risposta", f"1,{posts[0]},{posts[0]}"])
    run(first, layout="continuous", text_field="domanda")
    lines = write_lines(tmp_path / "test.txt", [posts[1], "altro"])
    table = write_lines(tmp_path / "test.csv", ["n,domanda,risposta", f"1,{posts[2]},{posts[0]}"])
    run(first, append=True, exclude=[lines, table], text_field="domanda")
    dataset = run(write_jsonl(tmp_path / "b.jsonl", posts[1:]), append=True)
    assert dataset.texts == sorted([posts[0], posts[3]])


def test_linked_folders_are_read_once(run, tmp_path):
    for name in ("in", "real"):
        (tmp_path / name).mkdir()
        write_lines(tmp_path / name / f"#{name}.txt", [name])
    (tmp_path / "in" / "link").symlink_to(tmp_path / "real")
    (tmp_path / "real" / "back").symlink_to(tmp_path / "in")
    assert run(tmp_path / "in", dedup="none").texts == ["in", "real"]


def test_nothing_is_committed_if_the_runner_loses_a_shard(run, tmp_path, monkeypatch):
    path = write_lines(tmp_path / "in.txt", made_up(30))
    with monkeypatch.context() as patch:
        patch.setattr(IncrementWriter, "write_shard", lambda *_: WriteResult.total([]))
        with pytest.raises(OSError, match="lost 30 texts"):
            run(path)
    assert not (tmp_path / "data" / "manifest.json").exists()
    dataset = run(path)
    assert len(dataset.posts("train") + dataset.posts("eval")) == 30
