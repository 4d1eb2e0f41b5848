"""Files as they really arrive: slowly, in parts, twice, or broken."""

import gzip
import os
import shutil
import sys
import time
import zlib

import pyarrow.parquet as pq
import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.inputs.known_inputs import KnownInputs
from beam_pipelines.core.reading import input_file
from beam_pipelines.core.reading import read_posts as reading
from beam_pipelines.streaming.sources import source, watcher
from tests.beam_pipelines.core.reading.input_files import tar_of, zip_of
from tests.beam_pipelines.streaming.support import commits, kept, lines, post, rejects, total_read


def held(site):
    """Each post's text by its id, as the dataset now stands."""
    shards = Dataset.read(Folder(str(site.output))).shards("corpus")
    rows = [row for shard in shards for row in pq.read_table(site.output / shard.path).to_pylist()]
    assert len({row["id"] for row in rows}) == len(rows)
    return {row["id"]: row["text"] for row in rows}


def text(*numbers):
    return "".join(post(number) + "\n" for number in numbers)


def test_any_format_in_any_subfolder(site):
    (site.inbox / "2024").mkdir()
    (site.inbox / ".staging").mkdir()
    site.put("2024/a.csv", f"id;testo\n1;{post(1)}\n")
    site.put("b.jsonl.gz", gzip.compress(lines(2).encode()))
    site.put(os.fsdecode(b"caff\xe8.txt"), post(3))
    site.put("empty.txt", "")
    for ignored in ("c.jsonl.part", "README.md", ".staging/d.jsonl"):
        site.put(ignored, lines(4))
    site.serve(3)
    assert sorted(kept(site.output)) == ["1", "2", "caff\\udce8.txt:1"]
    consumed = [entry for commit in commits(site.output) for entry in commit["consumed"]]
    assert {each["path"]: each["skipped"] for each in consumed if "skipped" in each} == {
        "c.jsonl.part": "unfinished",
        "README.md": "a note",
        ".staging/": "hidden",
    }
    assert str(site.inbox) not in str(commits(site.output))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who is writing")
def test_a_file_that_is_open_for_writing_waits(site, monkeypatch, capsys):
    monkeypatch.setattr(watcher, "_PATIENCE_SECONDS", 0)
    content = lines(1, 2)
    with site.serving() as until:
        with open(site.inbox / "slow.jsonl", "w") as file:
            file.write(content[:-30])
            file.flush()
            site.put("other.jsonl", lines(3))
            until(1)
            assert kept(site.output) == ["3"]
            file.write(content[-30:])
        until(3)
    assert (kept(site.output), rejects(site.output)) == (["3", "1", "2"], [])
    assert capsys.readouterr().err.count("slow.jsonl is still being written") == 1


def test_a_file_that_keeps_changing_waits(site):
    with site.serving(settle_seconds=1.5) as until:
        for character in lines(1):
            with open(site.inbox / "slow.jsonl", "a") as file:
                file.write(character)
            time.sleep(0.005)
        until(1)
    assert (kept(site.output), rejects(site.output)) == (["1"], [])


@pytest.mark.parametrize(
    ("before", "after", "ids"),
    [
        (lines(1, 2), lines(1, 2, 3), "123"),
        (lines(1, 2), lines(3, 4, 5), "12345"),
        (lines(1, 2, 3), lines(4), "1234"),
        (lines(1), lines(2), "12"),
        (lines(1, 2)[:-30], lines(1, 2, 3), "123"),
    ],
    ids=["grown", "replaced", "shorter", "one record", "completed"],
)
def test_a_changed_file_gives_only_what_is_new(site, before, after, ids):
    site.put("a.jsonl", before)
    site.serve(len(before.splitlines()), dedup="none")
    site.put("a.jsonl", after)
    site.serve(len(ids) + len(rejects(site.output)))
    assert kept(site.output) == list(ids)


def test_a_touched_file_gives_nothing(site):
    site.put("a.jsonl", lines(1, 2))
    site.serve(2, dedup="none")
    os.utime(site.inbox / "a.jsonl", (1, 1))
    site.put("b.jsonl", lines(3))
    site.serve(3)
    assert kept(site.output) == ["1", "2", "3"]


def test_a_large_file_goes_on_where_its_last_commit_ended(site, monkeypatch):
    monkeypatch.setattr(source, "RECORDS_IN_A_BATCH", 4)
    site.put("a.jsonl.gz", gzip.compress(lines(*range(10)).encode()))
    site.serve(10, dedup="none")
    assert [each["counts"]["read"] for each in commits(site.output)] == [0, 4, 4, 2]
    for path in sorted(site.output.glob("commits/*"))[1:]:
        path.unlink()
    site.serve(10)
    assert kept(site.output) == [str(number) for number in range(10)]


def test_an_unreadable_file_is_one_reject_until_the_flags_are_mended(site, capsys):
    site.put("faq.csv", f"n,domanda,risposta\n1,{post(1)},{post(2)}\n2,{post(3)},{post(4)}\n")
    site.serve(1)
    assert "--text_field" in capsys.readouterr().err
    site.put("b.jsonl", lines(5))
    site.serve(2)
    (reject,) = rejects(site.output)
    assert (reject["reason"], reject["file"]) == ("unreadable", "faq.csv")
    site.serve(4, text_field="risposta")
    assert len(kept(site.output)) == 3


def test_a_read_that_fails_half_way_is_resumed(site, monkeypatch):
    read_posts, failures = reading.read_posts, [OSError("the disk hiccups")]

    def failing_once(file, name, settings, *others):
        for record in read_posts(file, name, settings, *others):
            # The look at a new file's columns is not yet its reading.
            if record.id == "2" and failures and not settings.on_columns:
                raise failures.pop()
            yield record

    monkeypatch.setattr(reading, "read_posts", failing_once)
    site.put("a.jsonl", lines(1, 2, 3))
    site.put("b.jsonl", lines(4))
    site.serve(4, dedup="none")
    assert kept(site.output) == ["1", "4", "2", "3"]
    assert total_read(site.output) == 4


def test_a_file_is_known_wherever_it_goes(site):
    site.put("log.txt", text(1, 2))
    with site.serving(dedup="none") as until:
        until(2)
        site.put("copy.txt", text(1, 2))
        (site.inbox / "link.txt").symlink_to("copy.txt")
        site.put("log.txt.1.gz", gzip.compress(text(1, 2, 3).encode()))
        site.put("log.txt", text(4))
        until(4)
    site.inbox = site.inbox.rename(site.inbox.with_name("renamed"))
    site.put("z.txt", text(5))
    site.serve(5, input=str(site.inbox))
    ids = ["log.txt:1", "log.txt:2", "log.txt:3", "log.txt~2:1", "z.txt:1"]
    assert held(site) == dict(zip(ids, map(post, range(1, 6)), strict=True))


@pytest.mark.parametrize("dedup", ["none", "near"])
@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("a.txt", text(1, 2), ["a.txt:1", "a.txt:2"]),
        ("a.csv", f"id,text\n7,{post(1)}\n8,{post(2)}\n", ["7", "8"]),
    ],
    ids=["text", "table"],
)
def test_a_half_written_line_ends_as_the_whole_line_only(site, name, content, ids, dedup):
    site.put(name, content[:-4])
    with site.serving(dedup=dedup) as until:
        until(2)
        assert len(held(site)) == 2  # It may as well be a finished file.
        site.put(name, content)
        until(3)
    assert held(site) == dict(zip(ids, [post(1), post(2)], strict=True))
    assert Dataset.read(Folder(str(site.output))).counts.dropped == {"half_written": 1}


def test_a_line_completed_before_its_half_is_committed(site, monkeypatch):
    add = source.Batch.add

    def completing(batch, name, record):
        add(batch, name, record)
        if record.text == post(2)[:-3]:
            site.put("a.txt", text(1, 2))

    monkeypatch.setattr(source.Batch, "add", completing)
    site.put("a.txt", text(1, 2)[:-4])
    site.serve(3, dedup="none", commit_seconds=1)
    assert held(site) == {"a.txt:1": post(1), "a.txt:2": post(2)}


def test_one_more_line_costs_the_same_however_long_the_file_is(site, monkeypatch):
    blank = (" " * 9999 + "\n") * 2400
    site.put("a.jsonl", lines(*range(1500)) + blank)
    site.serve(1500, dedup="none")
    readinto, sizes = input_file._Start.readinto, []

    def counting(file, buffer):
        sizes.append(readinto(file, buffer))
        return sizes[-1]

    monkeypatch.setattr(input_file._Start, "readinto", counting)
    with open(site.inbox / "a.jsonl", "a") as file:
        file.write(lines(1500))
    site.serve(1501)
    assert 0 < sum(sizes) < 2_000_000
    shutil.copy(site.inbox / "a.jsonl", site.inbox / "b.jsonl")  # The checksum was extended.
    site.put("c.jsonl", lines(1501))
    site.serve(1502)


def test_a_cut_off_gzip_gives_all_that_is_readable_and_the_rest_later(site):
    packed = gzip.compress(lines(*range(600)).encode())
    cut = packed[: len(packed) // 2]
    readable = zlib.decompressobj(31).decompress(cut).count(b"\n")
    site.put("a.jsonl.gz", cut)
    site.serve(readable + 1, dedup="none")
    assert len(held(site)) == readable
    site.put("a.jsonl.gz", packed)
    site.serve(601)
    assert held(site).keys() == set(map(str, range(600)))


def test_another_encoding_adds_only_what_the_first_could_not_read(site):
    site.put("a.txt", f"{post(1)}\n{post(2)} però\n{post(3)}\n".encode("cp1252"))
    site.serve(3, dedup="none")
    site.serve(4, encoding="cp1252")
    assert held(site) == {"a.txt:1": post(1), "a.txt:2": f"{post(2)} però", "a.txt:3": post(3)}


def test_archives_are_read_as_folders(site):
    site.put("a.zip", zip_of({"x/p.txt": text(1), "__MACOSX/x/._p.txt": "junk"}))
    site.put("b.tgz", tar_of({"p.txt": text(1), "q.txt": text(2)}))
    site.serve(2, dedup="none")
    assert held(site) == {"a.zip/x/p.txt:1": post(1), "b.tgz/q.txt:1": post(2)}


def test_no_bad_file_stops_the_stream_at_any_restart(site, monkeypatch):
    read_posts = reading.read_posts

    def surprised(file, name, *arguments):
        if name.endswith("odd.txt"):
            raise NotImplementedError("a library's surprise")
        return read_posts(file, name, *arguments)

    monkeypatch.setattr(reading, "read_posts", surprised)
    bad = {
        "odd.txt": text(9),
        "out.zip": zip_of({"../p.txt": text(9)}),
        "cut.tgz": tar_of({"p.txt": text(*range(10, 99))})[:-99],
        "cut.xlsx": zip_of({"xl/workbook.xml": "<"})[:-9],
        "cut.parquet": b"PAR1\x15\x00\x01",
        "deep.jsonl": '{"text": "a", "id": ' + "[" * 1020 + "]" * 1020 + "}\n",
    }
    for name, content in bad.items():
        site.put(name, content)
    (site.inbox / "nowhere.txt").symlink_to("gone")
    os.mkfifo(site.inbox / "pipe.txt")
    for number in (1, 2):
        site.put(f"z{number}.jsonl", lines(number))
        site.serve(len(bad) + number)
    assert kept(site.output) == ["1", "2"]
    assert sorted(reject["file"] for reject in rejects(site.output)) == sorted(bad)
    assert str(site.inbox) not in str([rejects(site.output), commits(site.output)])


@pytest.mark.parametrize(
    "flags",
    [pytest.param({"horizon_hours": 0.0001}, marks=pytest.mark.extended), {"dedup": "none"}],
    ids=["past the horizon", "without dedup"],
)
@pytest.mark.parametrize(("name", "write"), [("a.jsonl", lines), ("a.txt", text)])
def test_a_file_that_is_edited_in_place_gives_each_post_once(site, name, write, flags):
    versions = [
        (1, 2, 3),
        (1, 2, 3, 4, 5),
        (1, 2, 3, 5, 6),  # It still begins with all of its first version.
        (1, 3, 5, 6, 7),
        (8, 3, 5, 7),
        (8, 3, 5, 7, 9),
    ]
    with site.serving(**flags) as until:
        for numbers in versions:
            time.sleep(3600 * flags.get("horizon_hours", 0))
            site.put(name, write(*numbers))
            until(max(numbers))
    assert len(set(held(site).values())) == len(held(site)) == total_read(site.output) == 9


def test_an_edited_file_whose_reading_is_interrupted(site, monkeypatch):
    site.put("a.txt", text(1, 2, 3, 4))
    site.serve(4, dedup="none")
    site.put("a.txt", text(5, 6, 2, 3, 4, 7))
    monkeypatch.setattr(source, "RECORDS_IN_A_BATCH", 1)
    # A file is planned again whenever another writer may have read from it.
    monkeypatch.setattr(KnownInputs, "catch_up", always(KnownInputs.catch_up))
    site.serve(7, dedup="none")
    assert len(set(held(site).values())) == len(held(site)) == 7


def always(method):
    return lambda *arguments: method(*arguments) or True


def test_new_posts_at_an_old_path_are_not_taken_for_the_old_ones(site):
    site.put("a.txt", text(1, 2, 3, 4))
    site.put("b.jsonl", lines(11, 12))
    site.serve(6, dedup="none")
    site.put("a.txt", text(5, 2, 6, 7))
    site.put("b.jsonl", lines((11, post(13)), (12, post(14))))
    site.serve(12, dedup="none")


def test_a_copy_in_an_edited_file_is_not_read_again(site):
    site.put("a.txt", text(1, 2, 2, 3))
    site.serve(4)
    site.put("a.txt", text(2, 2, 3, 4))
    site.serve(5)
    assert len(held(site)) == 4
    assert len(pq.read_table(site.output / "copies")) == 1
