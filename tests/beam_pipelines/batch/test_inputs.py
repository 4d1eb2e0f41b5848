"""What prepare makes of its inputs, from the flags to the commit."""

import gzip

import pytest
from backports import zstd

from beam_pipelines.core.reading import raw_blocks, unpacking
from beam_pipelines.errors import UserError
from beam_pipelines.stages import read
from tests.beam_pipelines.core.reading.input_files import write, zip_of
from tests.posts import made_up


def as_text(posts):
    return "".join(f"{post}\n" for post in posts)


@pytest.mark.extended
@pytest.mark.parametrize(
    "compress", [gzip.compress, pytest.param(zstd.compress, marks=pytest.mark.extended)]
)
def test_a_large_compressed_file_is_read_in_ranges(run, tmp_path, monkeypatch, compress):
    monkeypatch.setattr(raw_blocks, "MAX_BLOCK_RECORDS", 50)
    posts, path = made_up(130, shortest=12), tmp_path / "posts.txt.z"
    path.write_bytes(compress(as_text(posts[:120]).encode()))
    whole = run(path, output="whole", dedup="none")

    monkeypatch.setattr(read, "MAX_BLOCK_RECORDS", 50)
    monkeypatch.setattr(read, "_TASK_BYTES", 500)
    monkeypatch.setattr(unpacking, "_PIECE_BYTES", 777)
    ranges, records = [], read.FileReader.records
    monkeypatch.setattr(
        read.FileReader, "records", lambda self, part: ranges.append(part) or records(self, part)
    )
    split = run(path, dedup="none")
    assert len(set(ranges)) == 3
    assert split.corpus == whole.corpus
    assert len(split.paths("corpus")) == len(whole.paths("corpus"))
    assert split.record_bytes == whole.record_bytes

    path.write_bytes(compress(as_text(posts).encode()))
    assert sorted(run(path, append=True).texts) == sorted(posts)

    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="cut off or damaged"):
        run(path, output="cut")


@pytest.mark.extended
def test_a_split_file_goes_on_from_its_half_written_line(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(read, "_TASK_BYTES", 1500)
    posts, folder = made_up(130, shortest=12), tmp_path / "in"
    half = as_text(posts[:60])[:-4]
    write(folder, {"log.txt": half, "same.txt": half, "x/photo.jpg": ""})
    dataset = run(folder, dedup="none")
    assert "x/photo.jpg (media); same.txt (a copy)" in capsys.readouterr().err
    assert [(each["path"], each.get("skipped")) for each in dataset.manifest["consumed"]] == [
        ("log.txt", None),
        ("same.txt", "a copy: log.txt"),
        ("x/photo.jpg", "media"),
    ]

    folder = write(folder, {"log.txt": as_text(posts[:120])}).rename(tmp_path / "moved")
    run(folder, append=True)
    (folder / "log.txt").unlink()
    write(folder, {"log.1.gz": gzip.compress(as_text(posts[:125]).encode())})
    dataset = run(write(folder, {"b.zip": zip_of({"p.txt": as_text(posts[125:])})}), append=True)
    ids = [f"log.txt:{n}" for n in range(1, 126)] + [f"b.zip/p.txt:{n}" for n in range(1, 6)]
    assert sorted((row["id"], row["text"]) for row in dataset.corpus) == sorted(
        zip(ids, posts, strict=True)
    )
    assert [(each["id"], each["reason"]) for each in dataset.rejects] == [
        ("log.txt:60", "half_written")
    ]
    stored = [path.read_bytes() for path in dataset.folder.rglob("*") if path.is_file()]
    assert not any(bytes(tmp_path) in content for content in stored)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.zip", zip_of({"../a.txt": "uno"})), ("a.parquet", b"PAR1\x15\x00\x01")],
    ids=["found out when listed", "found out when read"],
)
def test_a_bad_file_is_one_line(run, tmp_path, name, content):
    with pytest.raises(UserError, match=rf"\A[^\n]*in/{name}: [^\n]*\Z"):
        run(write(tmp_path / "in", {name: content, "b.txt": "due"}))


def test_input_may_be_output_and_a_second_append_has_nothing_to_do(run, tmp_path):
    folder = write(tmp_path / "data", {"report-feb.txt": "uno due\nperò\ntre\n".encode("cp1252")})
    run(folder, dedup="none")
    flags = {"append": True, "encoding": "cp1252"}
    test_set = write(tmp_path, {"test.txt": "altro\n"}) / "test.txt"
    assert run(folder, exclude=[test_set], **flags).texts == ["però", "tre", "uno due"]
    commits = sorted(folder.glob("commits/*"))
    run(folder, exclude=[test_set.rename(tmp_path / "moved.txt")], **flags)
    assert sorted(folder.glob("commits/*")) == commits
    with pytest.raises(UserError, match="--new_tokens cannot go with --append"):
        run(folder, append=True, new_tokens=7)
