import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.beam_pipelines.core.reading.support import json_lines, parquet, read

TEXTS = st.text("aè€😍 '\"\\\n\t", min_size=1, max_size=12).map("x{}".format)


def repairs(text):
    """The same in a table, in JSON and in plain text."""
    csv.writer(table := io.StringIO()).writerows([["id", "text"], [1, text]])
    files = (table.getvalue(), json_lines({"text": text}, {"text": "a"}), f"{text}\n")
    (found,) = {(post.text, post.repair) for post, *_ in map(read, files)}
    return found


@given(TEXTS)
def test_pythons_bytes(text):
    assert repairs(repr(text.encode())) == (text, "python_bytes")


@pytest.mark.parametrize(
    "escaped",
    [
        "<U+0416> <U+0001F60D>",
        "<U+0416> <U+D83D><U+DE0D><U+D83D>",
        "<d0><96> <f0><9f><98><8d>",
        "Ж <f0><U+009F><U+0098><U+008D>",
        "Ж <ed><U+00A0><U+00BD><ed><U+00B8><U+008D>",
        "Ж <ed><a0><bd><ed><b8><8d>",
    ],
)
def test_rs_escapes(escaped):
    assert repairs(escaped) == ("Ж 😍", "r_escapes")


@pytest.mark.parametrize(
    "text",
    [
        r"b'caff\xe8'",
        "b'è'",
        "b'a' e b'c'",
        "<ed> <3 <dd><bb",
        "<e2><80>",
        r"C:\nuovo",
        r"C:\users a|b \u0000",
        "Ã¨ così",
    ],
)
def test_what_only_looks_like_an_escape_stays(text):
    assert repairs(text) == (text, None)


@pytest.mark.parametrize(
    "escaped", [r"tè\u002c 😍", r"t\u00e8, \ud83d\ude0d\ud83d", r"t\\u00E8, \U0001f60d"]
)
def test_unicode_escapes(escaped):
    assert repairs(escaped) == ("tè, 😍", "unicode_escapes")


def test_germevals_line_breaks():
    assert repairs("eins |LBR| zwei|LBR|drei") == ("eins zwei drei", "line_break_marks")


@pytest.mark.parametrize("mark", ["Not Available", "#NAME?", "#VALORE!", "Err:509", "NA", "nan"])
def test_a_mark_for_a_missing_text_is_no_text(mark):
    rows = [{"id": "1", "text": mark}, {"id": "2", "text": f"{mark} oggi"}]
    table = f"id,text\n1,{mark}\n2,{mark} oggi\n"
    for data in (table, json_lines(*rows), parquet(text=[row["text"] for row in rows])):
        found = [(post.text, post.repair) for post in read(data)]
        assert found == [("", "missing_text"), (f"{mark} oggi", None)]


def test_twarcs_line_breaks_only_in_its_tables():
    (post,) = read("id,conversation_id,author_id,text\n1,1,9,a\\nb\n")
    assert (post.text, post.repair) == ("a\nb", "twarc_newlines")
    (post,) = read(json_lines({"conversation_id": 1, "author_id": 9, "text": "a\\nb"}))
    assert (post.text, post.repair) == ("a\\nb", None)


def test_metas_bytes():
    text, name = (each.encode().decode("latin-1") for each in ("Più tè 😍", "Noè"))
    comments = [{"comment": {"author": name, "comment": each}} for each in (text, "già a posto")]
    posts = read(json.dumps([{"timestamp": 1, "data": [comment]} for comment in comments]))
    assert [(post.text, post.author, post.repair) for post in posts] == [
        *(("Più tè 😍", "Noè", "meta_bytes"), ("già a posto", "Noè", None))
    ]


def test_takeouts_segments():
    pieces = '{""text"":""ciao""},{""emoji"":{}},{""text"":""\\n!""}'
    cells = (pieces, f'{{""takeoutSegments"":[{pieces}]}}', "ciao\n!")
    rows = "".join(f'c,2024-03-05,"{cell}"\n' for cell in cells)
    posts = read(f"Comment ID,Comment Create Timestamp,Comment Text\n{rows}", "comments.csv")
    assert [post.text for post in posts] == ["ciao\n!"] * 3
    assert [post.repair for post in posts] == ["takeout_segments", "takeout_segments", None]
