"""A zip or a tar is the folder that it holds."""

import gzip
import io
import json
import stat
import subprocess
import sys
import tarfile
import zipfile

import openpyxl
import pytest
from backports import zstd

from beam_pipelines.core.reading import archives
from beam_pipelines.core.reading.find_files import find_files
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.input_files import posts_in, tar_of, write, zip_of

PACKERS = {
    "zip": zip_of,
    "tar": lambda files: tar_of(files, ""),
    "tar.gz": tar_of,
    "tar.xz": lambda files: tar_of(files, "xz"),
    "tar.zst": lambda files: zstd.compress(tar_of(files, "")),
}
LONG = "una storia che continua " * 15 + "e finisce qui"
WHEN = "Mon Mar 04 10:00:00 +0000 2024"
STREAMS = "https://www.w3.org/ns/activitystreams"


def script(part, *items):
    return f"window.YTD.{part}.part0 = {json.dumps(items, indent=1)}"


def tweet(id, text):
    return {"tweet": {"id_str": id, "full_text": text, "created_at": WHEN}}


def toot(number, text, to):
    note = {"id": f"https://m.example/{number}", "type": "Note", "content": text, "to": [to]}
    return {"type": "Create", "actor": "https://m.example/users/a", "object": note}


def collection(*items):
    return json.dumps({"@context": STREAMS, "type": "OrderedCollection", "orderedItems": items})


X_ARCHIVE = {
    "Your archive.html": "<html>",
    "assets/js/main.js.LICENSE.txt": "Some licence",
    "data/README.txt": "About",
    "data/account.js": script("account", {"account": {"accountId": "5", "username": "a"}}),
    "data/community-tweet.js": script("community_tweet", tweet("3", "in comunità")),
    "data/like.js": script("like", {"like": {"tweetId": "9", "fullText": "di un altro"}}),
    "data/note-tweet.js": script(
        "note_tweet", {"noteTweet": {"noteTweetId": "8", "core": {"text": LONG}}}
    ),
    "data/tweets.js": script("tweets", tweet("1", "breve"), tweet("2", LONG[:270] + "…")),
    "data/tweets_media/1.jpg": b"\xff\xd8",
    "__MACOSX/data/._tweets.js": b"\0\5",
}
MASTODON = {
    "actor.json": json.dumps({"@context": STREAMS, "type": "Person", "summary": "chi sono"}),
    "likes.json": collection("https://m.example/9"),
    "outbox.json": collection(toot(1, "<p>a tutti</p>", f"{STREAMS}#Public"), toot(2, "a te", "b")),
}


@pytest.fixture(params=["folder", *PACKERS])
def pack(request, tmp_path):
    def pack(files):
        if request.param == "folder":
            return write(tmp_path, files)
        return write(tmp_path, {"export": PACKERS[request.param](files)}) / "export"

    return pack


def test_the_archive_of_x(pack):
    assert [(name, p.id, p.text, p.author) for name, p in posts_in(pack(X_ARCHIVE))] == [
        ("data/community-tweet.js", "3", "in comunità", "5"),
        ("data/tweets.js", "1", "breve", "5"),
        ("data/tweets.js", "2", LONG, "5"),
    ]


def test_the_archive_of_mastodon(pack):
    assert [(name, p.text) for name, p in posts_in(pack(MASTODON))] == [("outbox.json", "a tutti")]


def test_it_may_hold_any_format_and_other_archives(tmp_path):
    book = openpyxl.Workbook()
    for row in ("text", "in un foglio"):
        book.active.append([row])
    book.save(sheet := io.BytesIO())
    inner = tar_of({"./c.txt.gz": gzip.compress(b"dentro")}, links=[("latest", "c.txt.gz")])
    write(tmp_path, {"a.xlsx": sheet.getvalue()})
    write(tmp_path, {"b.zip": zip_of({"/": "", "d\\a.xlsx": sheet.getvalue(), "in.tgz": inner})})
    assert [(name, post.text) for name, post in posts_in(tmp_path)] == [
        ("a.xlsx", "in un foglio"),
        ("b.zip/d/a.xlsx", "in un foglio"),
        ("b.zip/in.tgz/c.txt.gz", "dentro"),
    ]
    assert find_files(str(tmp_path)).skipped == [("b.zip/in.tgz/latest", "not a plain file")]


@pytest.mark.parametrize("kind", PACKERS)
def test_a_cut_off_or_damaged_archive_is_refused(tmp_path, kind):
    whole = PACKERS[kind]({f"{n}.txt": f"frase {n * 7919}\n" * 30 for n in range(40)})
    middle = len(whole) // 2048 * 1024 if kind == "tar" else len(whole) // 3
    for content in (whole[:middle], whole[:middle] + b"?" * 99 + whole[middle + 99 :]):
        with pytest.raises(UserError, match="cut off or damaged"):
            posts_in(write(tmp_path, {"a": content}) / "a")


def test_members_are_counted_through_all_levels(tmp_path, monkeypatch):
    monkeypatch.setattr(archives.Budget, "of", lambda size: archives.Budget(10**9, 5))
    inner = tar_of({"a.txt": "a", "b.txt": "b"})
    with pytest.raises(UserError, match="holds over"):
        posts_in(write(tmp_path, {"a.zip": zip_of({"1.tgz": inner, "2.tgz": inner})}))


UNDER_A_CAP = """
import resource, sys
from beam_pipelines.core.reading.find_files import find_files
from beam_pipelines.errors import UserError
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (100 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for path in sys.argv[1:]:
    try:
        print(find_files(path))
    except UserError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is read from /proc")
def test_hostile_archives_are_refused_under_a_memory_cap(tmp_path):
    deep = zip_of({"a.txt": "a"})
    for _ in range(50):
        deep = zip_of({"a.zip": deep})
    zeros = gzip.compress(bytes(10_000_000))

    def header(kind, size):
        info = tarfile.TarInfo("a.txt")
        info.type, info.size = kind, size
        return gzip.compress(info.tobuf(tarfile.GNU_FORMAT))

    link = zipfile.ZipInfo("a.txt")
    link.external_attr = stat.S_IFLNK << 16
    hostile = {
        "deep": (deep, "lies in 3 others"),
        "huge-zip": (zip_of({"a.txt": bytes(101_000_000)}), "expands to over"),
        "huge-tar": (header(tarfile.REGTYPE, 10**10) + zeros * 1000, "expands to over"),
        "huge-inside": (zip_of({"a.txt.gz": zeros * 1000}), "expands to over"),
        "long-name": (header(tarfile.GNUTYPE_LONGNAME, 10**9) + zeros * 100, "header of over"),
        "long-index": (zip_of({f"{n}{'a' * 60_000}": "" for n in range(300)}), "list of files"),
        "bzip2": (zip_of({"a.txt": "a"}, zipfile.ZIP_BZIP2), "method"),
        "up": (zip_of({"a/../../out.txt": "a"}), "leads out"),
        "windows": (zip_of({"C:\\out.txt": "a"}), "leads out"),
        "absolute": (tar_of({str(tmp_path / "out.txt"): "a"}), "leads out"),
        "tar-link": (tar_of({}, links=[("a.txt", "../out.txt")]), "leads out"),
        "zip-link": (zip_of({link: str(tmp_path / "out.txt")}), "leads out"),
    }
    folder = write(tmp_path / "in", {name: content for name, (content, _) in hostile.items()})
    command = [sys.executable, "-c", UNDER_A_CAP, *(str(folder / name) for name in hostile)]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for line, (name, (_, cause)) in zip(said.splitlines(), hostile.items(), strict=True):
        assert line.startswith(str(folder / name)) and cause in line
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
