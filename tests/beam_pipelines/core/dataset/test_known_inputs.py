"""An input is known by its content. No duplicates are dropped here, so a second reading shows."""

import gzip
import json
import os
import random

import google_crc32c
import pytest
from xxhash import xxh3_64_intdigest

from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.input_files import Collection, write, zip_of


def texts(*numbers):
    return [f"questa è la frase numero {number} di un racconto" for number in numbers]


def lines(*numbers):
    return "".join(f"{text}\n" for text in texts(*numbers))


FORMS = {
    "txt": lambda text: f"{text}\n",
    "crlf.txt": lambda text: f"{text}\r\n",
    "jsonl": lambda text: json.dumps({"text": text}, ensure_ascii=False) + "\n",
    "csv": lambda text: f'5,"{text}"\n',
}


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("suffix", FORMS)
def test_a_log_that_grows_and_is_copied_and_rotated_gives_each_post_once(tmp_path, suffix, seed):
    chance, collection, written = random.Random(seed), Collection(), []
    header = b"likes,text\n" * (suffix == "csv")
    log, unwritten = write(tmp_path, {f"log.{suffix}": header}) / f"log.{suffix}", b""

    def append(size):
        nonlocal unwritten
        with open(log, "ab") as file:
            file.write(unwritten[:size])
        unwritten = unwritten[size:]

    for step in range(14):
        action = chance.choice(["grow", "grow", "grow", "copy", "touch", "rotate", "compress"])
        other = tmp_path / f"{step}.{suffix}"
        if action == "grow":
            more = texts(*range(len(written), len(written) + chance.choice([2, 3, 120])))
            written += more
            unwritten += "".join(map(FORMS[suffix], more)).encode()
            append(len(unwritten) - chance.choice([0, 1, 2, 9, 30]))
        elif action == "copy":
            other.write_bytes(log.read_bytes())
        elif action == "touch":
            os.utime(log, (step, step))
        else:
            append(len(unwritten))
            log.rename(other)
            log.write_bytes(header)
            if action == "compress":
                other.write_bytes(gzip.compress(other.read_bytes()))
        if chance.random() < 0.6:
            collection.add(tmp_path)
    append(len(unwritten))
    collection.add(tmp_path)
    assert sorted(collection.posts.values()) == sorted(written)
    assert collection.add(tmp_path.rename(f"{tmp_path}-moved")) == []


def test_one_run_given_copies_reads_the_longest(tmp_path):
    files = {"a.txt": lines(1, 2), "b.gz": gzip.compress(lines(1, 2, 3).encode())}
    write(tmp_path, files | {"c.zip": zip_of({"c.txt": lines(1, 2, 3)})})
    collection = Collection()
    assert collection.add(tmp_path) == texts(1, 2, 3)
    assert dict(collection.skipped) == {
        "a.txt": "a copy: the start of b.gz",
        "c.zip/c.txt": "a copy: b.gz",
    }


def test_files_that_only_begin_alike_are_both_read(tmp_path):
    collection, shared = Collection(), lines(*range(200))
    write(tmp_path, {"a.txt": shared + lines(201), "b.txt": "ciao"})
    collection.add(tmp_path)
    write(tmp_path, {"c.txt": shared + lines(202), "d.txt": "ciao a tutti\n"})
    assert collection.add(tmp_path)[-2:] == [*texts(202), "ciao a tutti"]
    assert collection.posts["b.txt:1"] == "ciao"


def test_files_that_share_a_checksum_are_both_read(tmp_path):
    chance, by_checksum = random.Random(0), {}
    while True:
        content = f"{'a' * 64} {chance.getrandbits(64):016x}\n".encode()
        if (other := by_checksum.setdefault(google_crc32c.value(content), content)) != content:
            break
    assert len(Collection().add(write(tmp_path, {"a.txt": content, "b.txt": other}))) == 2


def test_two_copies_that_grow_apart_lose_nothing(tmp_path):
    collection = Collection()
    collection.add(write(tmp_path, {"a.txt": lines(1, 2)}))
    write(tmp_path, {"a.txt": lines(1, 2, 3), "b.txt": lines(1, 2, 4)})
    assert collection.add(tmp_path) == texts(3, 4)
    assert list(collection.posts)[2:] == ["a.txt:3", "b.txt:3"]


def test_files_of_one_name_get_different_ids(tmp_path):
    write(tmp_path, {"jan/p.txt": lines(1), "feb/p.txt": lines(2), "mar/p.txt": lines(3)})
    collection = Collection()
    for path in ("jan/p.txt", "feb", ""):
        collection.add(tmp_path / path)
    assert list(collection.posts) == ["p.txt:1", "p.txt~2:1", "mar/p.txt:1"]


def test_a_file_replaced_with_its_size_and_time_is_new(tmp_path):
    collection = Collection()
    for number in (1, 2):
        os.utime(write(tmp_path, {"new": lines(number)}) / "new", (5, 5))
        assert collection.add((tmp_path / "new").rename(tmp_path / "a.txt")) == texts(number)


def test_an_array_that_is_written_anew_gives_only_its_new_items(tmp_path):
    collection = Collection()
    for count in (2, 4):
        write(tmp_path, {"a.json": json.dumps([{"text": each} for each in texts(*range(count))])})
        assert collection.add(tmp_path) == texts(count - 2, count - 1)


def test_a_paragraph_that_goes_on_replaces_its_start(tmp_path):
    collection = Collection()
    for content in ("uno\n\ndue\n", "uno\n\ndue\ntre\n\nfine\n"):
        collection.add(write(tmp_path, {"a.txt": content}), text_unit="paragraph")
    assert list(collection.posts.values()) == ["uno", "due\ntre", "fine"]


@pytest.mark.parametrize("suffix", FORMS)
def test_another_encoding_adds_no_post_twice_and_loses_none(tmp_path, suffix):
    def save(name, *posts):
        content = "likes,text\n" * (suffix == "csv") + "".join(map(FORMS[suffix], posts))
        return write(tmp_path, {name: content.encode("cp1252")}) / name

    collection, posts = Collection(), ["uno due", "però sì", "tre quattro", "così è", "fine qui"]
    assert collection.add(save(f"a.{suffix}", *posts[:3])) == ["uno due", "tre quattro"]
    assert collection.add(moved := save(f"b.{suffix}", *posts[:3])) == []
    assert collection.add(moved, encoding="windows-1252") == ["però sì"]
    for encoding in ("cp1252", "utf-8", "latin-1"):
        assert collection.add(moved, encoding=encoding) == []
    assert collection.add(save(f"b.{suffix}", *posts)) == ["fine qui"]
    assert collection.add(moved, encoding="cp1252") == ["così è"]


def released(path, **more):
    return {"path": str(path), "size": path.stat().st_size, "modified": path.stat().st_mtime} | more


def test_a_file_that_the_first_release_prepared(tmp_path):
    path = write(tmp_path, {"a.txt": lines(1, 2)}) / "a.txt"
    entry = released(path)
    assert Collection([entry]).add(path) == []
    collection = Collection([entry])
    assert collection.add(path.rename(tmp_path / "b.txt")) == []
    os.utime(tmp_path / "b.txt", (1, 1))
    assert collection.add(tmp_path) == []
    collection.add(write(tmp_path, {"feb/a.txt": lines(5)}) / "feb")
    assert list(collection.posts) == ["a.txt~2:1"]
    path.write_text(lines(1, 2, 3))
    with pytest.raises(UserError, match="added again"):
        Collection([entry]).add(path)


def test_a_file_that_the_first_release_streamed_goes_on(tmp_path):
    path = write(tmp_path, {"a.txt": lines(1, 2)}) / "a.txt"
    first = xxh3_64_intdigest(texts(1)[0].encode(), 0)
    digests = [f"{first:x}", f"{xxh3_64_intdigest(texts(2)[0].encode(), first):x}"]
    collection = Collection([released(path, records=2, digests=digests)])
    path.write_text(lines(1, 2, 3))
    assert collection.add(path) == texts(3)
    assert collection.add(path) == []
