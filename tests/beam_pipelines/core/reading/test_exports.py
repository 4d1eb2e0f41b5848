"""Tables as statistics programs, survey tools and listening services save them."""

import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_pipelines.core.reading.name_lists import read_ids
from beam_pipelines.core.reading.open_table import open_table
from beam_pipelines.core.reading.posts import WRONG_ENCODING, InputError
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.support import (
    json_lines,
    labelled,
    micros,
    parquet,
    read,
    texts,
    workbook,
)

POSTS = [f"il post numero {n} di oggi" for n in range(12)]


def lines(header, row, posts=POSTS):
    return "".join([header, *(row.format(n=n, post=post) for n, post in enumerate(posts, 1))])


R_TABLES = {
    "tabs": ('"text"\t"label"\n', '"{n}"\t"{post}"\t"a"\n'),
    "an empty last column": ('"user"\t"text"\t"note"\n', '"{n}"\t"user_{n}"\t"{post}"\t\n'),
    "spaces": ('"id" "text"\n', '"{n}" 10{n} "{post}"\n'),
    "one column": ('"text"\n', '"{n}" "{post}"\n'),
    "no quotes": ("user,text\n", "row{n},user_{n},{post}\n"),
    "beside other prose": ("bio\ttext\n", "{n}\tscrivo di tutto\t{post}\n"),
}


@pytest.mark.parametrize(("header", "row"), R_TABLES.values(), ids=R_TABLES)
def test_rs_header_has_no_name_for_the_row_names(header, row):
    assert texts(lines(header, row), "a.txt") == POSTS
    assert texts(lines(header, row) * 2, "a.txt") == POSTS * 2


@pytest.mark.parametrize("empty", ['""', ""])
@pytest.mark.parametrize("start", ["", '"",'], ids=["write.table", "write.csv"])
@pytest.mark.parametrize("ids", [("", ""), ('"id",', "10{n},")], ids=["no ids", "ids"])
def test_rs_empty_text_column_makes_no_posts_of_names(start, ids, empty):
    names = ["ada", "ugo"] * 5 + ["Ada de Prova"]
    data = lines(f'{start}{ids[0]}"who","text"\n', f'"{{n}}",{ids[1]}"{{post}}",{empty}\n', names)
    assert texts(data, "a.csv") == [""] * len(names)


def test_a_cell_too_many_at_the_end_shifts_nothing():
    assert texts("id,text\n1,ciao,\n2,bene,\n3,no,\n", "a.csv") == ["ciao", "bene", "no"]
    assert texts(lines("n,text\n", "{n},{post},\n"), "a.csv") == POSTS
    assert texts(lines("id,text,user\n", "{n},{post},user_{n},\n"), "a.csv") == POSTS
    assert set(texts(lines("id,text\n", "{n},{post},a\n"), "a.csv")) == {"<unreadable>"}


@pytest.mark.parametrize("header", ["", "id,label,text\n", "Export,March\nid,label,text\n"])
@pytest.mark.parametrize(
    "posts",
    [
        [post + ', e poi, "forse"' * (n % 3) for n, post in enumerate(POSTS)],
        [f"我们明天一起去看第{n}场比赛" + ",好不好" * (n % 3) for n in range(12)],
    ],
    ids=["words", "no spaces"],
)
def test_an_unquoted_last_column_keeps_its_commas(header, posts):
    assert texts(lines(header, "90{n},0,{post}\n", posts), "a.txt") == posts


def test_bare_commas_before_the_last_column_join_nothing():
    posts = [*POSTS[:-1], "uno, due e tre"]
    found = texts(lines("id,text,label\n", "{n},{post},a\n", posts), "a.csv")
    assert found == [*POSTS[:-1], "<unreadable>"]


@pytest.mark.parametrize(("title", "name"), [("Unnamed: 2", "Likes"), ("by me", "User ID")])
def test_titles_that_fill_their_row(title, name):
    titles = f"Saved,Mon 2 March,{title}\nLink,https://example.org/1,\nNo,Comment Text,{name}\n"
    assert texts(lines(titles, "{n},{post},{n}\n"), "a.csv") == POSTS


def test_qualtrics_extra_headers_are_no_posts():
    names, questions = ["ResponseId", "post", "Q1"], ["Response ID", "post", "Com'è, secondo te?"]
    rows = [[f"R_{n}", post, "bello"] for n, post in enumerate(POSTS)]
    ids = [json.dumps({"ImportId": name}) for name in names]
    as_csv = "".join("\t".join(row) + "\n" for row in [names, questions, ids, *rows])
    for data in (as_csv, workbook([names, questions, *rows])):
        found = [(post.text, post.fields) for post in labelled(data, "a", ["Q1"])]
        assert found == [(post, ("bello",)) for post in POSTS]


def in_each_format(**columns):
    columns["user"] = ["ada"] * len(POSTS)
    rows = pa.table(columns).to_pylist()
    as_tsv = "".join("\t".join(row) + "\n" for row in [columns, *(row.values() for row in rows)])
    return as_tsv, json_lines(*rows), parquet(**columns)


SPARSE = ["SALDI SOLO OGGI", *[""] * 11]


@pytest.mark.parametrize(
    "decoy",
    [{"Image Text": SPARSE}, {"post": [f"https://example.org/{n}" for n in range(12)]}],
    ids=["mostly empty", "links"],
)
def test_a_rare_name_gives_way_to_the_column_of_the_posts(decoy):
    bios = [f"scrivo dal {n} di tutto" for n in range(12)]
    for data in in_each_format(user_bio=bios, scritto=POSTS, **decoy):
        assert texts(data) == POSTS


@pytest.mark.parametrize(
    "columns",
    [
        {"content": ["photo", "video"] * 6, "scritto": POSTS},
        {"text": SPARSE, "scritto": POSTS},
        {"Image Text": SPARSE, "scritto": POSTS, "titolo": POSTS},
    ],
    ids=["kinds of post", "a usual name", "two others"],
)
def test_a_name_at_odds_with_the_cells_is_refused(columns):
    for data in in_each_format(**columns):
        with pytest.raises(UserError, match=r"cannot tell which column.*2 'scritto'"):
            read(data)
        assert texts(data, text_field="scritto") == POSTS


@pytest.mark.parametrize("posts", [[POSTS[0]] * 12, [f"ciao{n}" for n in range(12)]])
def test_short_or_repeated_posts_stay_the_text(posts):
    for data in in_each_format(text=posts, description=POSTS):
        assert texts(data) == posts


def test_text_wins_over_the_keys_of_its_source():
    data = json_lines({"text": "uno"}, {"text": "Titolo\n\ndue", "body": "due"})
    assert texts(data) == ["uno", "Titolo\n\ndue"]
    with pytest.raises(UserError, match="cannot tell which column"):
        read(json_lines(*({"text": None, "body": post} for post in POSTS)))


@pytest.mark.parametrize(
    ("time", "author"), [("Post Created", "post_owner.id"), ("created_at_utc", "Influencer")]
)
def test_services_names_for_the_time_and_the_author(time, author):
    (post,) = read(
        f"Page Created,{time},{author},Message\n2012-01-01,2024-03-05,77,ciao\n", "a.csv"
    )
    assert (post.created_at, post.author) == (micros(2024, 3, 5), "77")


@pytest.mark.parametrize("cell", ['"=""{}"""', '="{}"', '"""{}"""', "'{}"])
def test_an_id_that_was_kept_from_rounding_is_its_digits(tmp_path, cell):
    id = str(2**60)
    (path := tmp_path / "a.csv").write_text(f"id,text\n{cell.format(id)},ciao\n")
    assert [row.id for row in open_table(str(path)).rows()] == read_ids(str(path)) == [id]


@pytest.mark.parametrize(
    ("start", "name"),
    [
        (b"$FL2@(#) SPSS DATA FILE", "SPSS"),
        (b"<stata_dta><header>", "Stata"),
        (b"\x72\x02\x01\x00\x03\x00", "Stata"),
        (gzip.compress(b"X\n\0\0\0\3\0\4", mtime=0), "R data"),
        (gzip.compress(b"RDX3\nX\n", mtime=0), "R data"),
    ],
)
def test_a_statistics_programs_own_file_is_refused_by_name(start, name):
    with pytest.raises(UserError, match=f"an? {name} file; save it"):
        read(start)


def test_hugging_faces_class_numbers_are_read_as_their_names():
    classes = {"_type": "ClassLabel", "names": ["no", "sì"]}
    features = {"label": classes, "tags": {"_type": "Sequence", "feature": classes}}
    table = pa.table({"text": ["a", "b"], "label": [1, -1], "tags": [[0, 1], []], "n": [1, -1]})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), data := io.BytesIO())
    posts = labelled(data.getvalue(), "a", ["label", "tags", "n"])
    assert [post.fields for post in posts] == [("sì", '["no","sì"]', "1"), ("", "[]", "-1")]


def test_a_table_with_a_few_rows_in_another_encoding_is_refused(tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes(lines("id,text\n", "{n},{post}\n", [*POSTS * 20, "così"]).encode("cp1252"))
    for read_through in (lambda table: list(table.rows()), lambda table: table.row_count):
        with pytest.raises(InputError, match=r"record 242 is not valid.*--encoding") as refusal:
            read_through(open_table(str(path)))
        assert (refusal.value.code, refusal.value.flag) == (WRONG_ENCODING, "encoding")


def test_a_line_that_is_cut_inside_a_character_is_in_no_other_encoding(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes('{"text": "a"}\n{"text": "b 😍'.encode()[:-1])
    assert [row.reason for row in open_table(str(path)).rows()] == [None, "unreadable"]


def test_a_table_of_very_many_columns():
    numbers = "," + ",".join(map(str, range(20_000))) + "\n"
    data = lines("text" + numbers.replace(",", ",c"), "{post}" + numbers, POSTS[:2])
    assert texts(data, "a.csv") == POSTS[:2]
