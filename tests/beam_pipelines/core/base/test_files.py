"""The file layer's gs:// half, through Google's client, against the loopback bucket."""

import errno
import glob
import io
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.base import files, gcs
from beam_pipelines.core.base.files import Folder
from tests.fake_bucket import error

MIB = 1 << 20


@pytest.fixture
def folder(bucket):
    return Folder.at(bucket)


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(random, "uniform", lambda *_: 0.0)  # The client's pause before a retry.


def test_an_object_reads_as_a_file_does_however_it_is_sought(folder, monkeypatch):
    sizes = {"_SMALLEST_READ": 700, "_LARGEST_READ": 9000, "_BYTES_IN_MEMORY": 10_000}
    for name, value in (sizes | {"_room_on_disk": lambda: 20_000}).items():
        monkeypatch.setattr(gcs, name, value)
    folder.write("a", content := random.Random(0).randbytes(40_000))
    remote, local = files.open_file(folder.join("a")), io.BytesIO(content)

    @given(st.integers(0, 41_000), st.integers(-1, 41_000))
    def check(place, size):
        assert remote.seek(place) == local.seek(place)
        assert (remote.read(size), remote.tell()) == (local.read(size), local.tell())

    check()


def test_rewinding_downloads_nothing_again(folder, bucket_server, monkeypatch):
    monkeypatch.setattr(gcs, "_BYTES_IN_MEMORY", MIB)
    folder.write("a", content := random.Random(0).randbytes(3 * MIB))
    with files.open_file(folder.join("a")) as file:
        for size in (10, 2 * MIB, 100, MIB, 10, -1):
            file.seek(0)
            read = file.read(size)
    assert read == content
    assert bucket_server.downloaded == len(content)


def test_what_is_kept_of_an_object_is_not_taken_for_its_successor(folder):
    for content in (b"first", b"other"):
        folder.write("a", content)
        assert files.open_file(folder.join("a")).read(5) == content


def test_a_range_and_a_sniff_cost_little_more_than_the_range(folder, bucket_server):
    bucket_server.put("fake", "folder/a", bytes(24 * MIB), {})
    with files.open_file(folder.join("a")) as file:
        file.read(65536)
        file.seek(8 * MIB - 1)
        while file.tell() <= 16 * MIB:
            file.read(65536)
    assert bucket_server.downloaded < 1.35 * 8 * MIB
    assert len(bucket_server.requests) < 20


def test_a_checksum_downloads_nothing(folder, bucket_server, tmp_path):
    for each in (folder, Folder(str(tmp_path))):
        each.append("logs/a", b"1234")
        each.append("logs/a", b"56789")
        before = bucket_server.downloaded
        assert files.file_checksum(each.join("logs/a")) == "crc32c:e3069283"  # RFC 3720's check.
        assert bucket_server.downloaded == before


OPERATIONS = {
    "write": lambda folder: folder.write("b", b"x"),
    "write a large file": lambda folder: folder.write("b", bytes(9 * MIB)),
    "write a new file": lambda folder: folder.write_new("b", b"x"),
    "read": lambda folder: folder.read("a"),
    "open": lambda folder: files.open_file(folder.join("a")).read(),
    "ask": lambda folder: folder.size("a"),
    "list": lambda folder: folder.names(""),
    "match": lambda folder: files.match(folder.join("*")),
    "move": lambda folder: folder.move("a", "b"),
    "delete": lambda folder: folder.delete(["a"]),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_refusal_comes_whole_and_names_its_path(folder, bucket_server, operation):
    words = "vm@project.example does not have storage.objects.create access. Permission denied."
    bucket_server.meddle = lambda *_: error(403, words)
    with pytest.raises(PermissionError) as refusal:
        OPERATIONS[operation](folder)
    assert refusal.value.strerror == words
    assert refusal.value.filename.startswith(folder.path)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_passing_faults_are_retried_and_rights_on_objects_suffice(
    folder, bucket_server, operation, no_waiting
):
    folder.write("a", b"content")
    turns = iter([503, 429, None] * 9)
    bucket_server.meddle = lambda _, __, serve: (
        error(n, "Later.") if (n := next(turns)) else serve()
    )
    OPERATIONS[operation](folder)
    assert len(bucket_server.requests) >= 4
    assert not [path for _, path in bucket_server.requests if path.endswith("/b/fake")]


def test_a_policys_refusal_is_not_taken_for_a_name_that_is_taken(folder, bucket_server):
    words = "Request violates an OrgPolicy constraint."
    bucket_server.meddle = lambda *_: error(412, words, "orgPolicyConstraintFailed")
    with pytest.raises(PermissionError, match=words):
        folder.write_new("commit", b"x")
    assert len(bucket_server.requests) == 1


def test_a_large_file_goes_up_in_chunks_that_a_slow_line_sends_in_time(folder, bucket_server):
    folder.write("a", content := bytes(20 * MIB))
    assert [method for method, _ in bucket_server.requests].count("PUT") == 3
    assert folder.read("a") == content


def test_exactly_one_writer_wins_on_a_disk_without_hard_links(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def wins(name, writer):
        together.wait()
        try:
            folder.write_new(name, b"%d" % writer)
        except FileExistsError:
            return False
        return True

    monkeypatch.setattr(os, "link", link)
    folder, together = Folder(str(tmp_path)), threading.Barrier(4, timeout=60)
    with folder.lock(), ThreadPoolExecutor(4) as pool:
        for name in "abcdefgh":
            results = list(pool.map(wins, [name] * 4, range(4)))
            assert results.count(True) == 1 and int(folder.read(name)) == results.index(True)
    assert folder.names("") == list("abcdefgh")


def test_a_write_whose_answer_is_lost_still_wins_and_a_rival_still_loses(
    folder, bucket_server, no_waiting
):
    lost = [error(503, "Later.")]

    def lose_the_first_answer(method, path, serve):
        answer = serve()
        return lost.pop() if lost else answer

    bucket_server.meddle = lose_the_first_answer
    folder.write_new("commit", b"same")
    with pytest.raises(FileExistsError):
        folder.write_new("commit", b"same")


def test_deleting_runs_side_by_side_with_one_request_each(folder, bucket_server):
    together = threading.Barrier(20, timeout=60)

    def wait_for_the_others(method, path, serve):
        together.wait()
        return serve()

    bucket_server.meddle = wait_for_the_others
    for _ in range(3):
        folder.delete(map(str, range(20)))
    assert (len(bucket_server.requests), bucket_server.connections) == (60, 20)


def test_threads_share_one_client(bucket):
    with ThreadPoolExecutor(8) as pool:
        clients = list(pool.map(lambda _: gcs._bucket("fake").client, range(8)))
    assert len(set(clients)) == 1


@pytest.mark.parametrize("root", ["gs://fake", "gs://fake/", "gs://fake/*.txt"])
def test_a_buckets_root_is_a_folder(bucket, root):
    Folder.at("gs://fake/").write("a.txt", b"x")
    assert [file.path for file in files.match(root)] == ["gs://fake/a.txt"]


def test_a_summers_time_of_change_is_the_same_in_every_zone(folder, bucket_server):
    folder.write("a", b"x")
    bucket_server.objects["fake", "folder/a"][1]["updated"] = "2024-07-01T00:00:00.000Z"
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
            time.tzset()
            assert files.info(folder.join("a")).modified == 1_719_792_000
    finally:
        time.tzset()


def test_purging_takes_drafts_and_emptied_folders_and_nothing_else(tmp_path):
    folder = Folder(str(tmp_path))
    for name in ("a[1]/b/.x.0123abcd.partial", "a[1]/b/x", "c/x", "c/.y.0123abcd.partial"):
        folder.write(name, b"")
    folder.purge(["a[1]/b/x", "c/x"])
    assert [*folder.names(""), *folder.names("c")] == ["c", "c/.y.0123abcd.partial"]


TREE = ["a.txt", "b.csv", "ab/a.txt", "ab/c/a.txt", "ab/c/d/b.csv", "b/ab/x", "c/a", "c/c/c/a.txt"]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = Folder(str(tmp_path_factory.mktemp("tree")))
    for name in [*TREE, ".h/a.txt", "ab/.a.txt", "c/.h/a"]:
        folder.write(name, b"")
    return folder


def by_the_standard_library(root, pattern, **options):
    """Returns the files that Python's glob matches, and those below the folders that it matches."""
    tops = map(Path, glob.glob(f"{root}/{pattern}", recursive=True, **options))
    return sorted({str(x) for top in tops for x in [top, *top.rglob("*")] if x.is_file()})


COMPONENTS = st.sampled_from(["*", "**", "a*", "?", "[ab]*", "*.txt", "c", "ab", ".*", "[!c]"])


@given(st.lists(COMPONENTS, max_size=3), st.sampled_from(["*", "a*", "*.txt", "c"]))
def test_a_glob_matches_what_the_standard_library_does(tree, folders, last):
    pattern = "/".join([*folders, last])
    matched = [file.path for file in files.match(tree.join(pattern))]
    assert matched == by_the_standard_library(tree.path, pattern)
    matched = map(tree.join, filter(files.Glob.parse(pattern).matches, tree.files_below()))
    assert list(matched) == by_the_standard_library(tree.path, pattern, include_hidden=True)


@pytest.mark.parametrize("pattern", ["*.txt", "**/a.txt", "a*", "*/c/**", "[bc]/*/x", "ab", "z*"])
def test_a_glob_matches_the_same_files_on_a_disk_and_in_a_bucket(
    folder, tmp_path, monkeypatch, pattern
):
    for name in TREE:
        folder.write(name, b"")
        Folder(str(tmp_path)).write(name, b"")
    monkeypatch.chdir(tmp_path)
    local = [folder.join(file.path) for file in files.match(pattern)]
    assert [file.path for file in files.match(folder.join(pattern))] == local
    assert bool(local) == (pattern != "z*")


def test_a_glob_ends_in_a_circle_of_links(tmp_path):
    Folder(str(tmp_path)).write("a/x.txt", b"")
    (tmp_path / "a/back").symlink_to(tmp_path)
    assert [file.path for file in files.match(f"{tmp_path}/**/*.txt")] == [f"{tmp_path}/a/x.txt"]
