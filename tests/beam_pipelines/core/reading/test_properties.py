"""What the standard library writes comes back, and nothing at all makes a reader crash."""

import csv
import io
import json
from itertools import pairwise
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.reading import platforms, streams
from beam_pipelines.core.reading.formats import json_records
from beam_pipelines.core.reading.posts import Post, ReadSettings
from beam_pipelines.core.reading.raw_blocks import to_blocks
from beam_pipelines.core.reading.read_posts import count_lines, read_message
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.support import json_lines, read, texts

AWKWARD = "ab è😀,;|\t\"'\\{}[]:1\x85\u2028"
LINES = st.text(AWKWARD, max_size=12).map("Un post {}".format)
POSTS = st.lists(st.text(AWKWARD + "\n", max_size=20), min_size=1, max_size=8)
KEYS = st.sampled_from(
    [
        *("text", "id", "id_str", "data", "includes", "tweets", "content", "account", "reblog"),
        *("commit", "record", "did", "lang", "delete", "referenced_tweets", "retweeted_status"),
        *("\ud83d", "author", "user", "created_at", "type", "payload", "post", "facets"),
    ]
) | st.sampled_from(sorted(platforms.KEYS))
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["", "a", "<p>\ud83d"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)
PIECES = st.sampled_from(
    [
        b"text",
        b"id",
        b"1",
        b"a b",
        b'{"text":',
        b"\r\n",
        *(bytes([b]) for b in b'\n\r,;\t"\\[]{}\0\xe8'),
    ]
)


@given(
    st.lists(LINES | st.just(""), min_size=2, max_size=10),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
    st.lists(st.integers(0, 300), max_size=6),
    st.integers(16, 40),
)
def test_any_split_gives_the_records_of_the_whole(lines, end, as_json, cuts, chunk_size):
    if as_json:
        lines = [line and json.dumps({"text": line}, ensure_ascii=False) for line in lines]
    data = ("\ufeff" + end.join(lines)).encode().replace("è".encode(), b"\xe8")
    records, lines_before = [], 0
    with mock.patch.object(streams, "_CHUNK_SIZE", chunk_size):
        for byte_range in pairwise([0, *sorted(cuts), 10_000]):
            found = read(data, byte_range=byte_range)
            records += [r._replace(position=r.position + lines_before) for r in found]
            lines_before += count_lines(io.BytesIO(data), byte_range)
    assert records == read(data)
    assert len(records) == sum(map(bool, lines))
    assert lines_before == len(io.BytesIO(data).readlines())


@given(
    st.lists(LINES | st.sampled_from(["", " "])),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["line", "paragraph", "file"]),
)
def test_texts_with_their_line_breaks_join_to_the_file(lines, end, unit):
    data = end.join(lines)
    assert "".join(texts(data, text_unit=unit, keep_line_breaks=True)) == data


@given(
    POSTS,
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.permutations(["id", "text", "user"]),
)
def test_csv_round_trip(posts, separator, quoting, end, names):
    file = io.StringIO()
    writer = csv.DictWriter(file, names, delimiter=separator, quoting=quoting, lineterminator=end)
    writer.writeheader()
    writer.writerows({"id": n, "text": post, "user": "ada"} for n, post in enumerate(posts))
    assert texts(file.getvalue()) == posts


@given(POSTS, st.sampled_from([None, 2]), st.booleans(), st.integers(1, 40))
def test_json_round_trip_wherever_the_buffer_ends(posts, indent, ascii, buffer_size):
    records = [{"id": n, "x": -1.5e-7, "text": post} for n, post in enumerate(posts, 1)]
    expected = [Post(n, str(n), post) for n, post in enumerate(posts, 1)]
    with (
        mock.patch.object(json_records, "_READ_CHARACTERS", buffer_size),
        mock.patch.object(streams, "_CHUNK_SIZE", buffer_size),
    ):
        assert read(json.dumps(records, indent=indent, ensure_ascii=ascii)) == expected
    assert read(json_lines(*records)) == expected


@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_any_object_reads_alike_as_a_line_and_as_a_message(value):
    from_message = read_message(json.dumps(value).encode(), ReadSettings())
    from_line = read(json_lines({"text": "a"}, value), "a.jsonl")[1:]
    assert from_message
    if getattr(from_message[0], "detail", "") != "it is empty":  # An empty page is no record.
        assert [r[1:] for r in from_line] == [r[1:] for r in from_message]
    assert not any("unexpected shape" in getattr(r, "detail", "") for r in from_message)
    assert list(to_blocks(("message", record) for record in from_message))


@given(
    st.lists(PIECES, max_size=30).map(b"".join),
    st.sampled_from(["a.txt", "a.csv", "a.json"]),
    st.sampled_from([None, "text", "2"]),
)
def test_any_bytes_give_encodable_records_or_a_message(data, name, text_field):
    try:
        records = read(data, name, text_field=text_field)
    except UserError as error:
        assert str(error).encode().startswith(name.encode())
    else:
        assert json.dumps(records, ensure_ascii=False).encode()
        assert [r.position for r in records] == sorted(r.position for r in records)
