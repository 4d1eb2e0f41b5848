import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_pipelines.core.reading.name_lists import read_authors, read_ids
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.input_files import zip_of

A, B = "1300000000000000001", "1300000000000000002"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ids.txt", f"{A}\n{B}\n"),
        ("ids.txt", f"\ufeff{A} \r\n\r\n{B}"),
        ("ids.txt", f"Tweet ID\n{A}\n{B}\n"),
        ("ids.txt", f"https://x.com/ada/status/{A}?s=20\n{B}\n"),
        ("ids.csv", f"{A}\n{B}\n"),
        ("ids.csv", f'id\n"{A}"\n"{B}"\n'),
        ("ids.csv", f"date;Tweet_ID;why\n01/02/2024;{A};asked\n;;\n03/04/2024;{B};asked\n"),
        ("ids.csv", f"Deleted in May\n\nuser,id,text\nada,{A},ciao\nbo,{B},\n"),
        ("ids.tsv", f"id\ttext\n{A}\tciao, a tutti\n{B}\tciao\n"),
        ("ids.jsonl", f'{{"id": {A}}}\n{{"id": "{B}"}}\n'),
        ("ids.json", f'["{A}", "{B}"]'),
    ],
)
def test_ids_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_text(content, newline="")
    assert read_ids(str(tmp_path / name)) == [A, B]


def test_parquet_and_workbooks(tmp_path):
    pq.write_table(
        pa.table({"id": [int(A), int(B)], "user": ["ada", "bo"]}), tmp_path / "a.parquet"
    )
    book = openpyxl.Workbook()
    for row in (("id", "Screen name"), (A, "ada"), (B, "bo")):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    for path in map(str, tmp_path.iterdir()):
        assert (read_ids(path), read_authors(path)) == ([A, B], ["ada", "bo"])


@pytest.mark.parametrize("lines", [["posts.txt:3", "a, b.txt:4"], ["at://did:plc:a/post/1"], ["7"]])
def test_any_id_can_be_listed(tmp_path, lines):
    (tmp_path / "ids.txt").write_text("\n".join(lines))
    assert read_ids(str(tmp_path / "ids.txt")) == lines


@pytest.mark.parametrize("content", ["@ada\nuser\n", "author\n@ada\nuser\n"])
def test_authors(tmp_path, content):
    (tmp_path / "authors.txt").write_text(content)
    assert read_authors(str(tmp_path / "authors.txt")) == ["@ada", "user"]


def test_links_stand_for_what_they_lead_to(tmp_path):
    accounts = ["https://x.com/ada?s=21", "twitter.com/ada/", "https://bsky.app/profile/ada"]
    accounts += ["https://www.reddit.com/user/ada/", "u/ada", "https://example.org/users/ada"]
    (tmp_path / "authors.txt").write_text("\n".join(accounts))
    assert read_authors(str(tmp_path / "authors.txt")) == [*["ada"] * 5, accounts[-1]]
    posts = [f"x.com/i/web/status/{A}", "https://bsky.app/profile/did:plc:a/post/3k1"]
    (tmp_path / "ids.txt").write_text("\n".join(posts))
    assert read_ids(str(tmp_path / "ids.txt")) == [A, "at://did:plc:a/app.bsky.feed.post/3k1"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ids.csv", "", "one id a line"),
        ("ids.csv", f"numero,motivo\n{A},chiesto\n", "a column called id"),
        ("ids.txt", f"{A},{B}\n", "one id a line"),
        ("ids.csv", "id,why\n1.3E+18,asked\n", "a spreadsheet has rounded"),
        ("ids.jsonl", f'{{"id": {A}}}\n{{"id": 13\n', "record 2"),
    ],
)
def test_a_doubtful_list_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_ids(str(tmp_path / name))


def test_a_list_may_be_several_files_in_an_archive(tmp_path):
    members = {"a.csv": f"why,tweet_id\nasked,{A}\n", "b.txt": f"{B}\n"}
    (tmp_path / "ids.zip").write_bytes(zip_of(members))
    assert read_ids(str(tmp_path / "ids.zip")) == [A, B]


def test_an_id_with_its_file_and_a_link_with_a_handle(tmp_path):
    with_files = ["a.csv#7", "2024/b.jsonl~2#k1", "c,d.csv#7"]
    link = "https://bsky.app/profile/ada.example/post/3k-a.b?ref=x"
    (tmp_path / "ids.txt").write_text("\n".join([*with_files, link]))
    address = "at://ada.example/app.bsky.feed.post/3k-a.b"
    assert read_ids(str(tmp_path / "ids.txt")) == [*with_files, address]
