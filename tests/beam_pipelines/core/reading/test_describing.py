import pytest

from beam_pipelines.core.reading.open_table import open_table
from beam_pipelines.core.reading.posts import NO_FIELD, Fields, ReadSettings
from tests.beam_pipelines.core.reading.input_files import write
from tests.beam_pipelines.core.reading.support import json_lines, parquet, workbook

ROW = {"Tweet": "ciao a tutti", "date": "2024-03-05", "quando": "2024-03-06", "tema": "a"}
SAME_ROW = {
    "a.csv": f"{','.join(ROW)}\n{','.join(ROW.values())}\n",
    "a.jsonl": json_lines(ROW),
    "a.xlsx": workbook([list(ROW), list(ROW.values())]),
    "a.parquet": parquet(**{name: [cell] for name, cell in ROW.items()}),
}


@pytest.fixture
def table_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def table_of(files, fields=None):
        write(tmp_path, files)
        return open_table(".", ReadSettings(fields or Fields()))

    return table_of


@pytest.mark.parametrize("name", SAME_ROW)
def test_each_format_names_what_it_took_and_what_it_lacks(table_of, name):
    table = table_of({name: SAME_ROW[name]})
    assert (
        table.describe() == f"{name}: text from 'Tweet', time from 'date'; found no id or author."
    )
    assert table.describe(["tema"]) == f"{name}: text from 'Tweet', label from 'tema'; found no id."
    flagged = table_of({}, Fields(time="quando", author=NO_FIELD))
    assert flagged.describe() == f"{name}: text from 'Tweet', time from 'quando'; found no id."


@pytest.mark.parametrize(
    ("content", "start"),
    [
        ("ciao a tutti\n", "text from each line; found no id, time or author."),
        ("1\tciao a te\n2\ta dopo amici\n3\tva bene così\n", "text from column 2; found no id"),
        ("id,text\n1.2E+18,ciao\n", "text from 'text', id from 'id' (whose first rows hold none)"),
        ('{"id_str": "1", "text": "ciao"}', "text and id from the format's own fields; found no"),
        ("subreddit,title,selftext\na,b,c\n", "text from 'title' and 'selftext'; found no id"),
    ],
)
def test_files_without_plain_columns(table_of, content, start):
    assert table_of({"a": content}).describe().startswith(f"a: {start}")


def test_files_that_are_alike_share_a_line_and_a_bad_one_has_none(table_of):
    files = {"a.csv": "text\nuno\n", "b.csv": "text\ndue\n", "c.csv": "body\ntre\n", "d": "%PDF-"}
    assert table_of(files, Fields(None, NO_FIELD, NO_FIELD)).describe().splitlines() == [
        "a.csv and 1 more: text from 'text'; found no id.",
        "c.csv: text from 'body'; found no id.",
    ]


def test_only_some_of_many_files_are_opened(table_of):
    table = table_of({f"{n}.txt": f"il post {n}\n" for n in range(45)})
    assert table.describe().endswith("That is from a sample of 15 files. All 45 are read.")
