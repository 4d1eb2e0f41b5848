"""What Rondine writes, it reads back as the same texts and ids."""

import csv
import re
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_pipelines.core.reading.name_lists import read_ids
from beam_pipelines.core.reading.open_table import open_table
from beam_pipelines.core.reading.posts import Fields, ReadSettings
from beam_pipelines.core.reading.write_table import write_table
from tests.beam_pipelines.core.reading.support import json_lines, parquet, texts

SUFFIXES = [".csv", ".jsonl", ".parquet"]
LONG_ID = "1294030472427835001"
AWKWARD = [
    *("@ada ciao", "'@ada ciao'", "''=1", "=1+1", "-1", "+39 333", " =A1", "'tis", "TRUE", "text"),
    *(
        "007",
        "1/2",
        "50%",
        "1e5",
        "12:30",
        "mar12",
        "1.10",
        LONG_ID,
        "NA",
        "#NAME?",
        "Not Available",
    ),
    *(r"\u00e8", "<U+00E8>", "b'a'", "a |LBR| b", '"', '\\"', "a,b;c\td", "a\n\nb", " è 😍 "),
]
TEXTS = st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=3).map("".join)
IDS = st.sampled_from([LONG_ID, "007", "1e5", "12/3", "-5", "@a", "at://a/b"]) | st.integers(0).map(
    str
)
# Each makes the record of an id and a text, as some source has it.
SHAPES = [
    lambda id, text: {"text": text},
    lambda id, text: {"tweet_id": id, "text": text, "post_text": "the post that it answers"},
    lambda id, text: {"id_str": id, "text": "cut…", "extended_tweet": {"full_text": text}},
    lambda id, text: {"id": id, "subreddit": "a", "title": "Titolo", "selftext": text},
    lambda id, text: {"id": id, "subreddit": "a", "body": text},
    lambda id, text: {"comment_id": id, "post_id": "9", "comment": text},
    lambda id, text: {"id": id, "content": f"<p>{text}</p>", "reblog": None},
]


def label(table, output):
    """Writes the table with the columns that rondine-predict adds, but for the answers."""
    names = ["truncated", "skipped", *filter(None, [table.id_column_to_add(str(output))])]
    added = [f"predicted_{name}" if name in table.schema.names else name for name in names]
    schema = pa.schema([*table.schema, *(pa.field(name, pa.string()) for name in added)])
    batches = (
        [*batch.cells.columns, *[batch.rows["reason"]] * 2, batch.rows["id"]][: len(schema)]
        for batch in table.batches()
    )
    write_table(str(output), schema, (pa.table(columns, schema=schema) for columns in batches))
    return output


def write_sheet(posts, output):
    rows = [{"id": id, "text": text, "chance": 0.5, "label": ""} for id, text in posts]
    sheet = pa.Table.from_pylist(rows)
    write_table(str(output), sheet.schema, [sheet])
    return output


def posts_in(path):
    return [(row.id, row.text) for row in open_table(str(path)).rows() if row.text]


def cells_in(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def save_as_a_spreadsheet_does(path):
    """Rewrites each cell that a spreadsheet would compute, and changes the file's dialect."""

    def saved(cell):
        if re.fullmatch(r"\d+(e\d)?", cell):
            return f"{float(cell):.5E}" if float(cell) >= 1e11 else f"{float(cell):.0f}"
        return "#NAME?" if cell[:1] in ("=", "@") else re.sub(r"^\d+/\d+$", "02-Jan", cell)

    rows = [[saved(cell) for cell in row] for row in cells_in(path)]
    with open(path, "w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)


def check_reads_back(output, posts):
    assert posts_in(output) == posts
    if output.suffix == ".csv":
        save_as_a_spreadsheet_does(output)
        assert posts_in(output) == posts


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(SHAPES), IDS, TEXTS), min_size=1, max_size=5))
def test_a_labelled_table_gives_the_posts_that_were_labelled(suffix, records):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        source.write_text(json_lines(*(shape(id, text) for shape, id, text in records)))
        once = label(open_table(str(source)), Path(folder, f"once{suffix}"))
        twice = label(open_table(str(once)), Path(folder, "twice.csv"))
        for output in (once, twice):
            check_reads_back(output, posts_in(source))


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=40)
@given(st.lists(st.tuples(IDS, TEXTS), min_size=1, max_size=5))
def test_a_sheet_gives_its_posts(suffix, posts):
    with tempfile.TemporaryDirectory() as folder:
        check_reads_back(write_sheet(posts, Path(folder, f"sheet{suffix}")), posts)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_labelled_table_of_unlike_files_gives_each_posts_time(tmp_path, suffix):
    commit = {"operation": "create", "collection": "app.bsky.feed.post", "rkey": "k"}
    event = {"did": "did:plc:ada", "time_us": 1_772_359_200_000_000, "kind": "commit"}
    contents = {
        "a.jsonl": json_lines({"id": "1", "text": "uno", "created_at": "2026-01-10T10:00:00Z"}),
        "b.csv": "Date,Time,Tweet\n13/02/2026,17:30,due\n",
        "c.csv": "timestamp,body\n1774000000,tre\n",
        "d.jsonl": json_lines(event | {"commit": commit | {"record": {"text": "quattro"}}}),
    }
    (folder := tmp_path / "in").mkdir()
    for name, content in contents.items():
        (folder / name).write_text(content)

    def times_in(path):
        files = open_table(str(path)).files
        return [post.created_at for file in files for post in file.posts(ReadSettings())]

    times = times_in(folder)
    assert len({*times} - {None}) == len(contents)
    assert times_in(label(open_table(str(folder)), tmp_path / f"a{suffix}")) == times


def test_programs_find_the_inputs_long_ids_as_they_were(tmp_path):
    (source := tmp_path / "in.csv").write_text(f"tweet_id,text\n{LONG_ID},ciao\n")
    assert cells_in(label(open_table(str(source)), tmp_path / "a.csv")) == [
        ["tweet_id", "text", "truncated", "skipped", "post_id"],
        [LONG_ID, "ciao", "", "", f"'{LONG_ID}"],
    ]
    assert open_table(str(source)).id_column_to_add("a.parquet") is None
    save_as_a_spreadsheet_does(tmp_path / "a.csv")
    assert read_ids(str(tmp_path / "a.csv")) == [LONG_ID]


def test_a_text_that_a_flag_named_is_read_again_without_it(tmp_path):
    (source := tmp_path / "in.parquet").write_bytes(parquet(text=["a", "b"], it=["uno", "b'due'"]))
    output = label(open_table(str(source), ReadSettings(Fields("it"))), tmp_path / "a.parquet")
    assert posts_in(output) == [("in.parquet:1", "uno"), ("in.parquet:2", "due")]


def test_guards_come_off_a_table_whose_other_columns_were_deleted():
    assert texts("text,label\n'@a uno,x\n'@b due,y\n'=3,x\n", "a.csv") == ["@a uno", "@b due", "=3"]


@pytest.mark.parametrize("posts", [["'@ada' ha detto"], ["'@ada' ha detto", "@bea sì"] * 3])
def test_another_tables_apostrophes_are_its_own(posts):
    assert texts("id,text\n" + "".join(f"1,{post}\n" for post in posts), "a.csv") == posts


def test_the_last_releases_table_has_post_text_only_where_the_text_was_cut():
    table = "text,post_text,label,truncated,skipped\nuno…,uno due,a,false,\n'@ada tre,,b,false,\n"
    assert texts(table, "a.csv") == ["uno due", "@ada tre"]


def test_a_sheet_that_repeats_its_ids_leaves_the_first_bare(tmp_path):
    row = {"id": LONG_ID, "text": "ciao", "chance": 0.5, "label": "", "post_id": LONG_ID}
    sheet = pa.Table.from_pylist([row])
    write_table(str(output := tmp_path / "a.csv"), sheet.schema, [sheet])
    assert cells_in(output)[1] == [LONG_ID, "ciao", "0.5", "", f"'{LONG_ID}"]
    check_reads_back(output, [(LONG_ID, "ciao")])
