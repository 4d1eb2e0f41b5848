import json
from datetime import UTC, datetime, timedelta, timezone
from email.utils import format_datetime

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.reading.posts import Fields, Post, Reject
from beam_pipelines.core.reading.raw_blocks import RAW_SCHEMA, to_blocks
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.support import (
    json_lines,
    labelled,
    micros,
    parquet,
    read,
    workbook,
)

THEN = micros(2024, 3, 25, 17, 30)


def dated(*dates, name="created_at"):
    return f"text;{name}\n" + "".join(f"ciao;{date}\n" for date in dates)


def times(data, name="a.csv", time=None, **settings):
    return [post.created_at for post in read(data, name, fields=Fields(time=time), **settings)]


@pytest.mark.parametrize(
    "spelling",
    [
        *("2024-03-25T17:30:00.000Z", "2024-03-25 18:30:00+01:00", "2024-03-25 17:30:00 UTC"),
        *("Mon Mar 25 17:30:00 +0000 2024", "Mon Mar 25 10:30:00 PDT 2024", "2024/3/25 17:30"),
        *("1711387800", "1711387800.0", "1711387800000", "1711387800000000000", "20240325173000"),
        *("45376.7291666667", "45376,7291666667", "25/03/2024 17:30", "3/25/24 5:30 PM"),
        *("25.03.2024 17.30", "25-Mar-24 17:30", "March 25th, 2024 at 5:30 pm"),
        *("lunedì 25 marzo 2024, 17:30", "2024年03月25日 17:30", "Mar 25, 2024 · 5:30 PM UTC"),
        "Mon Mar 25 2024 18:30:00 GMT+0100 (Central European Standard Time)",
    ],
)
def test_times_as_people_have_them(spelling):
    assert times(dated(spelling)) == [THEN]
    assert times(json_lines({"text": "a", "date": spelling}), "a.jsonl") == [THEN]


@given(
    st.datetimes(datetime(1991, 1, 1), datetime(2068, 1, 1)),
    st.integers(-48, 48),
    st.sampled_from(["%a %b %d %H:%M:%S %z %Y", "%d %B %Y, %I:%M:%S %p %z", "%Y-%m-%d %X %z", ""]),
)
def test_what_the_standard_library_writes_comes_back(time, quarters, pattern):
    time = time.replace(microsecond=0, tzinfo=timezone(timedelta(minutes=15 * quarters)))
    spelling = time.strftime(pattern) if pattern else format_datetime(time)
    assert times(dated(spelling)) == [int(time.timestamp()) * 10**6]


def test_typed_times_and_a_date_beside_a_time():
    then = datetime(2024, 3, 25, 17, 30)
    assert times(workbook([["text", "Date"], ["a", then]])) == [THEN]
    sheet = [["text", "Date", "Time"], ["a", then.date(), then.time()]]
    assert times(workbook(sheet)) == times("text,date,time\na,25/03/2024,17:30\n") == [THEN]
    column = pyarrow.array([THEN * 1000 + 1], pyarrow.timestamp("ns", "Europe/Rome"))
    assert times(parquet(text=["a"], created_at=column)) == [THEN]


def test_the_file_decides_between_day_and_month():
    early = ["01/02/2024"] * 9000  # Well past any sample, and any buffer.
    february, january = micros(2024, 2, 1), micros(2024, 1, 2)
    assert times(dated(*early, "13/02/2024")) == [february] * 9000 + [micros(2024, 2, 13)]
    for table in (
        workbook([["text", "date"], ["a", "01/02/2024"], ["b", "02/13/2024"]]),
        parquet(text=["a"] * 3, date=["01/02/2024", "01/02/2024", "02/13/2024"]),
    ):
        assert (times(table)[0], times(table)[-1]) == (january, micros(2024, 2, 13))
    lines = json_lines(*({"text": "a", "date": date} for date in ("02/13/2024", "01/02/2024")))
    assert times(lines, "a.jsonl", byte_range=(5, 500)) == [january]
    assert times(dated("01.02.2024")) == [february]


def test_dates_in_doubt_are_refused_with_the_ways_out():
    data = dated("01/02/2024", "03/03/2024")
    with pytest.raises(UserError, match=r"a\.csv: .*01/02/2024 is ambiguous.*--time_field=:dmy"):
        times(data)
    assert times(data, time=":dmy")[0] == micros(2024, 2, 1)
    assert times(data, time="created_at:mdy")[0] == micros(2024, 1, 2)
    assert times(data, time="none") == [None, None]
    assert len(labelled(data.encode(), "a.csv", ["2"])) == 2
    with pytest.raises(UserError, match="02/13/2024 has day and month in another order"):
        times(dated("13/02/2024", "02/13/2024"))


def test_a_column_that_is_no_time_fails_only_when_it_was_named():
    values = ["ieri", "45376", "12.5", "17:30", "1.71E+09", "99/99/2024", "2024", ""]
    assert times(dated(*values, name="time")) == [None] * len(values)
    with pytest.raises(UserError, match="--time_field=time holds 'ieri'"):
        times(dated(*values, name="time"), time="time")
    assert times(dated("n/a", "2024-03-25 17:30", name="quando"), time="quando") == [None, THEN]


def test_authors_by_usual_names_or_by_flag():
    data = "text,User Name,user_id,firma\na,@ada,9,x\nb,ugo,1.6E+18,y\nc,,,\n"
    assert [post[5:7] for post in read(data)] == [("9", "ada"), ("ugo", None), (None, None)]
    assert [post.author for post in read(data, fields=Fields(author="firma"))] == ["x", "y", None]
    nested = json_lines({"text": "a", "by": {"who": "ada", "at": 1711387800}})
    (post,) = read(nested, fields=Fields(time="by.at", author="by.who"))
    assert (post.created_at, post.author) == (THEN, "ada")
    comments = (
        "post_date,author,comment_date,comment_author,comment_text\n,x,2024-03-25 17:30,ada,a"
    )
    assert read(comments, "a.csv")[0][4:6] == (THEN, "ada")


TABLES = {
    "csv": "text,Likes\nCiao,3\n",
    "xlsx": workbook([["text", "Likes"], ["Ciao", 3]]),
    "parquet": parquet(text=["Ciao"], Likes=[3]),
    "json": json_lines({"text": "Ciao", "Likes": 3}),
    "tweet": json_lines({"id_str": "1", "text": "Ci…", "full_text": "Ciao", "Likes": 3}),
}


@pytest.mark.parametrize("kind", TABLES)
def test_kept_fields(kind):
    (post,) = read(TABLES[kind], fields=Fields(keep=("likes", "text")))
    assert (post.text, post.fields) == ("Ciao", ("3", "Ciao"))
    unknown = [Fields(keep=("x",)), Fields(time="x"), Fields(author="x")]
    for fields in unknown[: 1 if kind == "tweet" else 3]:  # A tweet has its own time and author.
        with pytest.raises(UserError, match=r"no column is called 'x'.*'Likes'"):
            read(TABLES[kind], fields=fields)


def test_a_kept_key_may_be_rare_and_plain_text_has_only_its_text():
    rare = json_lines(*[{"text": "a"}] * 1200, {"text": "b", "geo": {"x": [1]}})
    kept = [post.fields for post in read(rare, fields=Fields(keep=("geo",)))]
    assert kept == [("",)] * 1200 + [('{"x":[1]}',)]
    assert read("Ciao\n", fields=Fields(keep=("text",)))[0].fields == ("Ciao",)
    with pytest.raises(UserError, match="no column 'likes'"):
        read("Ciao\n", fields=Fields(keep=("likes",)))


def test_whole_rows():
    (post,) = read("text,,a,a\nciao,1,2,3\n", "a.csv", whole_rows=True)
    assert post.record == {"text": "ciao", "2": "1", "a": "2", "a_4": "3"}
    objects = [{"text": "a", "n": 2**70}, {"n": 1}]
    assert [each.record for each in read(json.dumps(objects), whole_rows=True)] == objects
    for data, name in (('text\na\n""\nb\n', "a.csv"), ("\na\n\nb\n\n", "a.txt")):
        assert [post.text for post in read(data, name, whole_rows=True)] == ["a", "", "b"]


def test_a_block_holds_every_field():
    post = Post(1, "1", "ciao", "it", THEN, "9", "ada", "0", ("x",), "r_escapes")
    (block,) = to_blocks([("f", post), ("f", Reject(2, "delete_notice", "", "why", None, "9"))])
    empty = dict.fromkeys(RAW_SCHEMA.names) | {"file": "f", "author": "9"}
    assert block.to_pylist() == [
        empty
        | {"id": "1", "position": 1, "raw": "ciao", "language": "it", "detail": "r_escapes"}
        | {"created_at": datetime(2024, 3, 25, 17, 30, tzinfo=UTC), "handle": "ada"}
        | {"repost_of": "0", "fields": ["x"]},
        empty | {"position": 2, "raw": "", "reason": "delete_notice", "detail": "why"},
    ]
