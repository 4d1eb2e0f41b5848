import bz2
import gzip
import io
import lzma
import subprocess
import sys

import pytest
from backports import zstd

from beam_pipelines.core.reading.file_names import is_data_file
from beam_pipelines.core.reading.posts import MAX_RECORD_CHARACTERS, Post, ReadSettings
from beam_pipelines.core.reading.read_posts import (
    check_unreadable,
    has_lines,
    read_posts,
)
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.support import json_lines, read, texts

COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, zstd.compress]


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_every_member_of_a_compressed_file_is_read(compress):
    assert texts(compress(b"uno\ndue\n") + compress(b"tre\n")) == ["uno", "due", "tre"]
    assert texts(compress(b"id;text\n1;uno\n"), "a.csv.gz") == ["uno"]
    assert texts(compress(b"")) == []


@pytest.mark.parametrize("compress", COMPRESSORS)
@pytest.mark.parametrize("lines", [3, 20_000])
def test_a_cut_off_archive_is_an_error_naming_the_file(compress, lines):
    data = compress("".join(f"post {n}\n" for n in range(lines)).encode())
    with pytest.raises(UserError, match=r"day1\.z: .*cut off"):
        read(data[:-6], "day1.z")


def test_a_storage_fault_is_not_blamed_on_the_file():
    class Flaky(io.BytesIO):
        def read(self, size=-1):
            if self.tell():
                raise ConnectionResetError
            return super().read(size)

    with pytest.raises(ConnectionResetError):
        list(read_posts(Flaky(gzip.compress(b"uno")), "a.gz", ReadSettings()))


def test_an_undecodable_line_is_one_reject_that_names_the_flag():
    data = b"uno\ncaff\xe8\ntre\n"
    first, reject, last = read(data)
    assert (first, last) == (Post(1, None, "uno"), Post(3, None, "tre"))
    assert reject[:3] == (2, "unreadable", "caff\ufffd")
    assert "--encoding" in reject.detail
    assert texts(data, encoding="cp1252") == ["uno", "caffè", "tre"]


@pytest.mark.parametrize(
    "data",
    [
        b'{"text":"uno"}\n{"text":"caff\xe8"}\n{"text":"tre"}',
        b'[{"text":"uno"},{"text":"caff\xe8"},{"text":"tre"}]',
        b"citt\xe0,id,text\nx,1,uno\nx,2,caff\xe8\nx,3,tre",
    ],
)
def test_an_undecodable_record_costs_only_itself(data):
    assert texts(data) == ["uno", "<unreadable>", "tre"]


def test_utf16_is_read_when_named_and_named_when_not():
    data = "id\ttext\r\n1\tpiù\r\n".encode("utf-16")
    assert texts(data, encoding="utf-16") == ["più"]
    with pytest.raises(UserError, match="--encoding=utf-16"):
        read(data)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (bytes(range(256)), {}, "binary file"),
        (b"%PDF-1.7\n", {}, "PDF"),
        (b"\xd0\xcf\x11\xe0", {}, "save it as .xlsx"),
        (b"PK\x03\x04\x00", {}, "cut off"),
        (b"PAR1\x15\x04\x15", {}, "cut off"),
        (b"ciao", {"encoding": "utf-9"}, "--encoding=utf-9"),
        (b"ciao", {"encoding": "base64"}, "--encoding=base64"),
        (b"ciao", {"encoding": "utf-16"}, "--encoding"),
    ],
)
def test_whole_file_faults(data, settings, message):
    with pytest.raises(UserError, match=f"^posts: .*{message}"):
        read(data, **settings)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_only_line_ends_end_a_line(end):
    posts = ["a\x85b", "c\u2028d\x0b\x0c", "e\x83\u200bf\x1c."]
    assert texts("\ufeff" + end.join([posts[0], "", " ", *posts[1:], ""])) == posts


def test_a_stray_return_stays_in_its_post():
    assert texts("a\rb\nc\n") == ["a\rb", "c"]


@pytest.mark.parametrize(
    "posts",
    [
        ["ciao, come va", "bene, grazie", "ok, a dopo"],
        ["text, call, whatever", "uno, due, tre", "io, tu, lei"],
        ['"Citazione" di oggi, bella', 'ha detto "no', "e poi,niente"],
        ["costa 1,20 euro", "sono 2,5 chili di pane", "era il 3,4 per cento"],
        ["uno\tdue", "solo testo", "altro testo qui"],
        ["\trientro uno", "\trientro due", "\trientro tre"],
        ["[VIDEO] guarda qui", "[FOTO] e qui"],
        ["[1]", "[2] nota"],
        ['["così"] disse', "poi basta"],
        ["{sospiro} lunedì", "{altro}"],
        ['{"umore": "nero"} oggi', "domani meglio"],
        ['{"a": 1}', "era un test", "scusate"],
        ["Ultime notizie | Roma", "Meteo di oggi | Milano", "Sport | Torino"],
        ["BZh ciao", "PAR1"],
    ],
)
def test_posts_that_look_like_a_format_are_plain_text(posts):
    assert texts("\n".join(posts) + "\n", "posts.txt") == posts


def test_paragraphs_and_whole_files():
    data = "\r\nuno\r\ndue\r\n \r\n\r\ntre\r\n"
    assert read(data, text_unit="paragraph") == [Post(2, None, "uno\ndue"), Post(6, None, "tre")]
    assert texts(data, text_unit="file") == ["uno\ndue\n \n\ntre"]
    assert texts(data, keep_line_breaks=True) == ["\r\nuno\r\n", "due\r\n \r\n\r\n", "tre\r\n"]


@pytest.mark.extended
@pytest.mark.parametrize(
    "shape",
    [
        "uno\n%s\ntre",
        'id,text\n1,uno\n2,"%s"\n3,tre',
        '{"text":"uno"}\n{"text":"%s"}\n{"text":"tre"}',
    ],
)
def test_a_record_past_the_limit_is_one_short_reject(shape):
    first, reject, last = read(shape % ("a" * (MAX_RECORD_CHARACTERS + 200_000)))
    assert (first.text, reject.reason, last.text) == ("uno", "too_large", "tre")
    assert len(reject.text) <= 1000
    assert last.position == first.position + 2


@pytest.mark.parametrize("start", [b"", b"[", b"id,text\n"])
def test_the_first_post_comes_before_the_file_is_read(start):
    record = {b"": b"un post\n", b"[": b'{"text":"un post"},', b"id,text\n": b"1,un post\n"}[start]
    file = io.BytesIO(start + record * 500_000)
    assert next(read_posts(file, "posts", ReadSettings())).text == "un post"
    assert file.tell() < 500_000


@pytest.mark.parametrize(
    ("data", "settings", "expected"),
    [
        (b"uno\ndue\n", {}, True),
        (b"uno\ndue\n", {"encoding": "cp1252"}, True),
        (json_lines({"text": "a"}, {"text": "b"}).encode(), {"text_unit": "file"}, True),
        (b"uno\ndue\n", {"text_unit": "paragraph"}, False),
        (b"uno\ndue\n", {"keep_line_breaks": True}, False),
        (b"uno\rdue\r", {}, False),
        ("uno\ndue\n".encode("utf-16"), {"encoding": "utf-16"}, False),
        (gzip.compress(b"uno\ndue\n", mtime=0), {}, True),
        (b"id,text\n1,uno\n", {}, False),
    ],
)
def test_has_lines(data, settings, expected):
    assert has_lines(io.BytesIO(data), "posts", ReadSettings(**settings)) is expected


def test_a_file_fails_past_both_ten_records_and_one_percent():
    check_unreadable("a.txt", read=10, unreadable=10, detail="x")
    check_unreadable("a.txt", read=1100, unreadable=11, detail="x")
    with pytest.raises(UserError, match=r"a\.txt: 11 of 1,099 .*not valid utf-8"):
        check_unreadable("a.txt", read=1099, unreadable=11, detail="not valid utf-8")


def test_which_files_of_a_folder_are_data():
    data = "a.csv x/b.JSONL.gz #NoTav.txt part-00000 _chat.txt data/tweets.js data/tweets-part1.js"
    others = (
        ".DS_Store ~$a.xlsx a.csv~ README.md x/readme LICENSE SHA256SUMS a.md5 a.JPG _SUCCESS "
        "a.jsonl.gz.part a.tmp data/like.js data/tweet-headers.js data/deleted-tweets.js "
        "x/.git/HEAD .cache/a.txt #a.txt#"
    )
    assert [name for name in f"{data} {others}".split() if is_data_file(name)] == data.split()


def test_importing_the_readers_loads_no_large_library():
    code = "import sys, beam_pipelines.core.reading.read_posts; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"openpyxl", "pyarrow", "numpy"} & set(loaded)
