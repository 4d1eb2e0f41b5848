"""Files that are unusual, damaged or made to hurt: each is read, or refused in one line."""

import gzip
import io
import json
import zipfile
import zlib

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.reading.posts import ReadSettings
from beam_pipelines.core.reading.read_posts import read_posts
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.support import json_lines, parquet, read, texts, workbook

SHEET = "xl/worksheets/sheet1.xml"
BOOK = workbook([["id", "text"], [1, "ciao"]])


def edited(part, old, new):
    """The workbook with a replacement in one part, or without that part."""
    with (
        zipfile.ZipFile(io.BytesIO(BOOK)) as book,
        zipfile.ZipFile(data := io.BytesIO(), "w") as to,
    ):
        for name in book.namelist():
            content = book.read(name).decode()
            assert name != part or old in content
            if name != part or new is not None:
                to.writestr(name, content.replace(old, new, 1) if name == part else content)
    return data.getvalue()


def with_rows(rows):
    return edited(SHEET, "</sheetData>", f"{rows}</sheetData>")


def test_a_workbooks_looks_do_not_matter():
    book = openpyxl.load_workbook(io.BytesIO(BOOK))
    book.create_chartsheet()
    book.create_sheet().sheet_state = "hidden"
    book.worksheets[-1].append(["nascosto"])
    book.save(with_chart := io.BytesIO())
    for data in (
        with_chart.getvalue(),
        edited("xl/styles.xml", "</fills>", "<fill/></fills>"),
        edited(SHEET, "<sheetPr", '<sheetPr synchVertical="1"'),
        with_rows("".join(f'<row r="{n}"><c r="XFD{n}" s="0"/></row>' for n in range(3, 2003))),
    ):
        assert texts(data) == ["ciao"]


def test_every_kind_of_cell():
    cells = [
        '<c t="inlineStr"><is><r><t>a </t></r><r><t>b</t></r><rPh><t>x</t></rPh></is></c>',
        '<c t="str"><f>A1</f><v>c</v></c>',
        '<c t="b"><v>1</v></c>',
        "<c><v>1.5</v></c>",
    ]
    data = with_rows("".join(f"<row><c><v>2</v></c>{cell}</row>" for cell in cells))
    assert texts(data) == ["ciao", "a b", "c", "true", "1.5"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (with_rows('<row r="2000000000"><c r="A2000000000"><v>1</v></c></row>'), "limit"),
        (edited(SHEET, "", None), "damaged"),
        (with_rows('<row><c t="s"><v>99</v></c></row>'), "damaged"),
        (edited(SHEET, "<worksheet", '<!DOCTYPE a [<!ENTITY b "c">]><worksheet'), "damaged"),
    ],
    ids=range(4),
)
def test_a_bad_workbook_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        read(data)


@given(st.sampled_from([BOOK, parquet(id=[1], text=["ciao"])]), st.data())
def test_a_changed_byte_gives_records_or_one_line(content, data):
    content = bytearray(content)
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        read(bytes(content))
    except UserError as error:
        assert "\n" not in str(error)


def test_parquet_with_two_columns_of_one_name():
    table = pyarrow.table([[1], ["ciao"], [2]], names=["id", "text", "id"])
    pyarrow.parquet.write_table(table, data := io.BytesIO())
    assert [post[1:3] for post in read(data.getvalue())] == [("1", "ciao")]


@pytest.mark.parametrize("depth", [700, 900, 950, 1020])
def test_a_deeply_nested_id_costs_at_most_its_record(depth):
    deep = f'{{"id": {"[" * depth}{"]" * depth}, "text": "a"}}\n'
    assert texts(deep + json_lines({"text": "b"})) in (["a", "b"], ["<unreadable>", "b"])


def test_a_character_reference_of_any_length():
    text = f"a &#{'1' * 5000}; b"
    assert texts(json.dumps({"id": "1", "reblog": None, "content": text})) == [text]


@pytest.mark.parametrize("above", [1, 15, 120, 250])
@pytest.mark.parametrize("title", ["", "Export,\n"])
def test_rows_above_the_header_are_posts(above, title):
    posts = [f"il post numero {n}" for n in range(300)]
    rows = [f"{n},{post}\n" for n, post in enumerate(posts)]
    if title and above > 200:
        title = ""  # No header is in sight, so nothing says that this is no row.
    assert texts("".join([title, *rows[:above], "id,text\n", *rows[above:]]), "a.csv") == posts


def test_rows_of_words_alone_above_the_header():
    rows = [f"utente{n},il post numero {n}\n" for n in range(40)]
    posts = read("".join([*rows[:15], "user,text\n", *rows[15:]]), "a.csv")
    assert [f"{post.author},{post.text}\n" for post in posts] == rows


@pytest.mark.parametrize("count", [30, 9000])
@pytest.mark.parametrize(
    ("start", "record", "end"),
    [
        ("", "post {}", "\n"),
        ("id,text\n", "1,post {}", "\n"),
        ("", '{{"text": "post {}"}}', "\n"),
        ("[", '{{"text": "post {}"', "}"),
    ],
)
def test_a_cut_off_gzip_gives_every_whole_record_before_its_error(count, start, record, end):
    between = "," if start == "[" else ""
    data = gzip.compress(
        (start + between.join(record.format(n) + end for n in range(count))).encode()
    )
    data = data[: len(data) * 3 // 4]
    whole = zlib.decompressobj(31).decompress(data).decode().removeprefix(start).count(end)
    found = []
    with pytest.raises(UserError, match="gzip file is cut off"):
        found.extend(post.text for post in read_posts(io.BytesIO(data), "a.gz", ReadSettings()))
    assert found == [f"post {n}" for n in range(whole)]
    assert found
