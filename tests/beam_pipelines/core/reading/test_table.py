import csv
import datetime
import gzip
import io
import json
import pickle
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_pipelines.core.reading.find_files import find_files
from beam_pipelines.core.reading.open_table import open_table
from beam_pipelines.core.reading.posts import NO_SUCH_COLUMN, Fields, InputError, ReadSettings
from beam_pipelines.core.reading.raw_blocks import post_ids, to_blocks
from beam_pipelines.core.reading.write_table import check_table_output, write_table
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.input_files import zip_of
from tests.beam_pipelines.core.reading.support import json_lines, parquet, workbook

ROWS = [
    {"id": "007", "text": "ciao a tutti", "label": "a"},
    {"id": "008", "text": "buona sera", "label": "b"},
]
CSV = "id,text,label\n007,ciao a tutti,a\n008,buona sera,b\n"
FILES = {
    "a.csv": CSV.encode(),
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.zip": zip_of({"in/a.csv": CSV.encode()}),
    "a.jsonl": json_lines(*ROWS).encode(),
    "a.xlsx": workbook([["Notes"]], [list(ROWS[0]), *(list(row.values()) for row in ROWS)]),
    "a.parquet": parquet(**pa.Table.from_pylist(ROWS).to_pydict()),
}


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(folder / name)


def copied(source, output, max_rows=2):
    table = open_table(str(source))
    write_table(str(output), table.schema, (batch.cells for batch in table.batches(max_rows)))
    return output


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_table(tmp_path, name):
    table = open_table(saved(tmp_path, name, FILES[name]))
    assert (table.columns, table.row_count) == (["id", "text", "label"], 2)
    (batch,) = table.batches()
    assert batch.cells.to_pylist() == ROWS
    assert batch.rows["id"].to_pylist() == ["007", "008"]
    posts = [(row.text, row.values) for row in table.rows(["label", "1"]) if not row.reason]
    assert posts == [("ciao a tutti", ("a", "007")), ("buona sera", ("b", "008"))]


def test_a_post_has_the_id_that_prepare_gives_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in/sub").mkdir(parents=True)
    saved(tmp_path, "in/sub/t.csv", "id,text\n,uno\n9,due\n")
    (file,) = find_files("in").files
    (block,) = to_blocks((file.name, record) for record in file.posts(ReadSettings()))
    rows = list(open_table("in").rows())
    assert [row.id for row in rows] == post_ids(block).to_pylist() == ["sub/t.csv:2", "9"]
    assert {row.file for row in rows} == {"in/sub/t.csv"}


@pytest.mark.parametrize(
    ("name", "content", "names", "possible_names"),
    [
        ("a.csv", "n,it,en\n1,ciao a te,hello to you\n2,a dopo,see you\n", "n it en", ""),
        ("a.csv", "chi,cosa\nanna,ciao a tutti voi\nluca,che brutta giornata\n", "1 2", "chi cosa"),
        ("a.jsonl", json_lines({"it": "ciao"} | {"en": "hi"}, {"it": "a", "n": 1}), "it en n", ""),
        ("a.parquet", parquet(it=["ciao"], en=["hi"]), "it en", ""),
        ("a.xlsx", workbook([["n", "it", "en"], [1, "a b", "c d"], [2, "e", "f"]]), "n it en", ""),
    ],
)
def test_columns_are_known_where_the_text_is_unclear(
    tmp_path, name, content, names, possible_names
):
    table = open_table(saved(tmp_path, name, content))
    assert table.header() == (tuple(names.split()), False, tuple(possible_names.split()))
    with pytest.raises(UserError) as refusal:
        list(table.rows())
    assert refusal.value.flag == "text_field"


def test_a_separator_at_the_end_of_each_line_adds_no_column(tmp_path):
    table = open_table(saved(tmp_path, "a.csv", "id,text,\n1,ciao a tutti,\n2,buona sera,\n"))
    assert table.columns == table.schema.names == ["id", "text"]


def test_an_expected_name_marks_the_header(tmp_path):
    table = open_table(saved(tmp_path, "a.csv", "Source,Target\nciao,hello\ngatto,cat\n"))
    assert table.columns == ["1", "2"]
    header = table.header("source")
    assert header.has("source") and header.has("2") and not header.has("3")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("text", "label", "flag"), [(None, "topic", "label_field"), ("body", "label", "text_field")]
)
def test_a_missing_column_names_its_flag(tmp_path, name, text, label, flag):
    table = open_table(saved(tmp_path, name, FILES[name]), ReadSettings(Fields(text)))
    with pytest.raises(InputError) as refusal:
        list(table.rows([label]))
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.code, error.flag, str(error)) == (NO_SUCH_COLUMN, flag, str(refusal.value))
    member = "in/a.csv: " if name == "a.zip" else ""
    assert error.message_within(str(tmp_path / name)).startswith(f"{member}no column is called")


def test_mixed_and_nested_values_stay_as_they_are_where_the_format_allows(tmp_path):
    rows = [
        {"text": "a", "n": 1, "any": "1", "big": 10**30},
        {"text": "b", "n": 0.5, "any": {"k": [1]}, "big": None},
        {"text": "c", "n": None, "any": 1, "big": 2},
    ]
    source = saved(tmp_path, "a.jsonl", json_lines(*rows))
    compact = [json.dumps(row, separators=(",", ":")) for row in rows]
    assert copied(source, tmp_path / "b.jsonl").read_text().splitlines() == compact
    assert pq.read_table(copied(source, tmp_path / "b.parquet")).to_pydict() == {
        "text": ["a", "b", "c"],
        "n": [1.0, 0.5, None],
        "any": ["1", '{"k":[1]}', "1"],
        "big": [str(10**30), None, "2"],
    }


def test_parquet_keeps_its_types_across_batches_and_beside_other_files(tmp_path):
    count = 1100
    table = pa.table(
        {
            "text": pa.array(map(str, range(count)), pa.large_string()),
            "kind": pa.array(["x", "y"] * (count // 2)).dictionary_encode(),
            "at": [datetime.datetime(2024, 5, 1)] * count,
            "paid": [Decimal("1.10")] * count,
        }
    )
    (folder := tmp_path / "in").mkdir()
    pq.write_table(table, folder / "a.parquet")
    assert pq.read_table(copied(folder, tmp_path / "b.parquet", 300)) == table
    saved(folder, "b.csv", "text,at\nciao,today\n")
    pq.write_table(table[:1], folder / "c.parquet")
    *_, before, from_csv, last = pq.read_table(
        copied(folder, tmp_path / "b.parquet", 300)
    ).to_pylist()
    assert (before["text"], before["at"], last["text"]) == ("1099", "2024-05-01T00:00:00", "0")
    assert from_csv == {"text": "ciao", "kind": None, "at": "today", "paid": None}


def test_what_is_no_post_keeps_its_row(tmp_path):
    lines = '{"text": "b\'ciao\'"}\n{"delete": {"status": {"id_str": "7"}}}\n{"text": "a" b}'
    (batch,) = open_table(saved(tmp_path, "a.jsonl", lines)).batches()
    assert batch.rows["reason"].to_pylist() == [None, "delete_notice", "unreadable"]
    assert batch.rows["id"].to_pylist() == ["a.jsonl:1", "a.jsonl:2", "a.jsonl:3"]
    assert batch.cells["post_text"].to_pylist() == ["ciao", None, None]
    assert batch.cells["raw_record"].to_pylist() == [None, "", '{"text": "a" b}']


def test_a_formula_stays_text_in_a_csv_file(tmp_path):
    source = saved(tmp_path, "a.csv", "text,=n\n=1+1,-1\n@ada,+a\n")
    content = copied(source, tmp_path / "b.csv").read_bytes()
    assert list(csv.reader(io.StringIO(content.decode()))) == [
        ["\ufefftext", "'=n"],
        ["'=1+1", "-1"],
        ["'@ada", "'+a"],
    ]


def test_neither_an_input_nor_an_earlier_table_is_spoilt(tmp_path):
    table, output = open_table(saved(tmp_path, "a.csv", CSV)), saved(tmp_path, "b.csv", "earlier")
    with pytest.raises(UserError, match="is a file of --input"):
        check_table_output(str(tmp_path / "a.csv"), table.files)

    def interrupted():
        yield next(table.batches(1)).cells
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_table(output, table.schema, interrupted())
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "a.csv": CSV,
        "b.csv": "earlier",
    }
