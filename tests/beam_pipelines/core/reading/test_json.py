import json

import pytest

from beam_pipelines.core.reading.posts import (
    UNCLEAR_TEXT_COLUMN,
    WRONG_ENCODING,
    Post,
    ReadSettings,
    Reject,
    text_to_digest,
)
from beam_pipelines.core.reading.read_posts import read_message
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.support import json_lines, labelled, read, texts

FULL = "il testo intero, fino alla fine"
RETWEET = f"RT @ada: {FULL}"
CUT = "RT @ada: il testo…"
V1 = {"id": 1, "id_str": "1", "text": "il testo…", "extended_tweet": {"full_text": FULL}}
V2_RETWEET = {"id": "2", "text": CUT, "referenced_tweets": [{"type": "retweeted", "id": "1"}]}
STATUS = {
    "id": "7",
    "account": {"username": "ada"},
    "language": "it",
    "content": '<p>a &lt;3 <a href="x">#<span>b</span></a><br />c</p><p>d &amp; e</p>',
}
SKEET = {"collection": "app.bsky.feed.post", "rkey": "k", "record": {"text": FULL, "langs": ["it"]}}

PAYLOADS = [
    (V1 | {"lang": "it"}, ("1", FULL, "it")),
    (
        {"id_str": "2", "text": CUT, "retweeted_status": V1 | {"user": {"screen_name": "ada"}}},
        ("2", RETWEET, None),
    ),
    ({"tweet": {"id_str": "1", "full_text": "a &amp; b"}}, ("1", "a &amp; b", None)),
    (
        {"data": [V2_RETWEET], "includes": {"tweets": [{"id": "1", "text": FULL}]}},
        ("2", RETWEET, None),
    ),
    ({"data": V2_RETWEET, "matching_rules": []}, ("2", CUT, None)),
    (
        V2_RETWEET | {"referenced_tweets": [{"type": "retweeted", "id": "1", "text": FULL}]},
        ("2", RETWEET, None),
    ),
    (
        {"id": "2", "text": "mio", "referenced_tweets": [{"type": "quoted", "text": FULL}]},
        ("2", "mio", None),
    ),
    ({"id": "1", "text": "il testo…", "note_tweet": {"text": FULL}}, ("1", FULL, None)),
    ({"id": 1, "rawContent": FULL, "renderedContent": "x"}, ("1", FULL, None)),
    ({"id": 2, "content": CUT, "retweetedTweet": {"content": FULL}}, ("2", RETWEET, None)),
    ({"id": 1, "content": "a <b> c", "user": {}}, ("1", "a <b> c", None)),
    ({"did": "d", "kind": "commit", "commit": SKEET}, ("at://d/app.bsky.feed.post/k", FULL, "it")),
    (STATUS, ("7", "a <3 #b\nc\n\nd & e", "it")),
    ({"id": "8", "content": "", "reblog": STATUS}, ("8", "RT @ada: a <3 #b\nc\n\nd & e", "it")),
    ({"Tweet ID": 9007199254740993, "Tweet Text": FULL}, ("9007199254740993", FULL, None)),
    ({"id": 1, "tweets": 5, "text": FULL}, ("1", FULL, None)),
    ({"id": 1, "full_text": "", "text": FULL}, ("1", FULL, None)),
    ({"id": 1, "text": None}, ("1", "", None)),
    ({"id": 1, "text": "tagliato \ud83d"}, ("1", "tagliato ", None)),
    ({"id": 1, "text": FULL, "score": float("nan")}, ("1", FULL, None)),
]


@pytest.mark.parametrize(("payload", "expected"), PAYLOADS)
def test_a_payload_gives_the_same_post_in_every_container(payload, expected):
    posts = read(json_lines(payload, payload))
    found = [(*post[:3], post.language or post.language_hint) for post in posts]
    assert found == [(1, *expected), (2, *expected)]
    assert read(json.dumps([payload, payload])) == posts
    assert read(json.dumps(payload, indent=1) * 2) == posts
    assert read("window.YTD.tweets.part0 = " + json.dumps([payload, payload], indent=2)) == posts
    assert read_message(json.dumps(payload).encode(), ReadSettings()) == posts[:1]


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        ({"delete": {"status": {"id": 1}}}, "delete_notice"),
        (
            {"did": "d", "commit": {"operation": "delete", "collection": "app.bsky.feed.post"}},
            "delete_notice",
        ),
        ({"limit": {"track": 5}}, "not_a_post"),
        ({"did": "d", "kind": "identity"}, "not_a_post"),
        ({"meta": {"result_count": 0}}, "not_a_post"),
        ({"data": [{"tweet_count": 3}]}, "not_a_post"),
    ],
)
def test_notices_have_their_own_reason(payload, reason):
    assert texts(json_lines(payload, payload)) == [f"<{reason}>"] * 2


def test_a_bad_line_costs_only_itself_even_the_first():
    data = 'xt": "a"}\n{"text": "b"}\n\n{"other": 1}\n\ufeff{"text": "c"}\n{"text": "d'
    assert texts(data, "a.json") == ["<unreadable>", "b", "<not_a_post>", "c", "<unreadable>"]
    assert [record.position for record in read(data, "a.json")] == [1, 2, 4, 5, 6]


def test_text_field_names_a_key_or_a_path():
    data = json_lines(*[{"text": "a", "Titolo": "b", "doc": {"corpo": "c"}}] * 2)
    assert texts(data, text_field="titolo") == ["b", "b"]
    assert texts(data, text_field="doc.corpo") == ["c", "c"]


@pytest.mark.parametrize("field", ["text", "colonna", "2"])
def test_a_text_field_meant_for_other_files_leaves_platform_payloads_whole(field):
    data = json_lines(V1, {"did": "d", "kind": "identity"})
    assert texts(data, text_field=field) == [FULL, "<not_a_post>"]


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (json_lines(*[{"text": "a"}] * 2), {"text_field": "txt"}, "'txt'.*1 'text'"),
        (json_lines(*[{"body": "a", "content": "b"}] * 2), {}, "1 'body', 2 'content'"),
        ('[{"a": "x", "b": "y"}]', {}, "--text_field.*1 'a', 2 'b'"),
        ('{"id": {"0": 1}, "text": {"0": "a"}}', {}, "one object for each post"),
        ('[{"text": "a"},\n{"text": "b', {}, "line 2: .*cut off"),
        ('[{"text": "a"}', {}, "cut off"),
        ('[{"text": "a"},\n{"text" "b"},\n{"text": "c"}, {}]', {}, "line 2: not JSON"),
        ("[" * 100_000, {}, "nested"),
    ],
    ids=range(8),
)
def test_whole_file_faults(data, settings, message):
    with pytest.raises(UserError, match=f"^a.json: .*{message}"):
        read(data, "a.json", **settings)


def test_nesting_is_read_to_500_levels_and_refused_far_past_them():
    lines = [f'{{"text": "a", "x": {"[" * depth}{"]" * depth}}}\n' for depth in (500, 100_000)]
    post, reject = read("".join(lines))
    assert (post.text, reject.reason) == ("a", "unreadable")
    assert "1,000 levels" in reject.detail


def test_arrays_of_strings_and_wrapped_lists():
    assert texts('["a", "b"]') == ["a", "b"]
    wrapped = read('{"count": 2, "tweets": [{"text": "a"}, {"text": "b"}]}')
    assert wrapped == [Post(1, None, "a"), Post(2, None, "b")]
    assert texts(json_lines(*[{"message": "ok", "data": [{"text": "a"}]}] * 2)) == ["a", "a"]
    assert texts('{"text": "a"}\n{"text": "b"}\n{"text": "c"},\n') == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"ciao", "unreadable"),
        (b"", "unreadable"),
        (b'{"text": "\xe8"}', "unreadable"),
        (b"[]", "not_a_post"),
        (b"42", "not_a_post"),
        (b'{"text": "%s"}' % (b"a" * 8_000_000), "too_large"),
    ],
    ids=range(6),
)
def test_a_bad_message_is_one_reject(data, reason):
    (reject,) = read_message(data, ReadSettings())
    assert reject.reason == reason
    assert len(reject.text) <= 1000


def test_rows_carry_other_keys_as_strings():
    data = json_lines({"text": "a", "Label": 1, "m": {"ok": True}}, {"text": "b"}).encode()
    row, unlabelled = labelled(data, "a", ["label", "m.ok"])
    assert row == Post(1, None, "a", fields=("1", "true"))
    assert unlabelled == Post(2, None, "b", fields=("", ""))
    with pytest.raises(UserError, match=r"'classe'.*2 'Label'"):
        labelled(data, "a", ["classe"])


def test_a_post_with_a_list_of_its_own_is_no_page():
    labelled = {"text": "uno", "results": [{"label": "pos"}]}
    answered = {"tweet_id": 5, "text": "due", "data": [{"text": "risposta"}]}
    assert texts(json_lines(labelled, answered)) == ["uno", "due"]


def test_a_reject_says_which_flag_would_mend_it():
    (wrong_bytes,) = read_message(b'{"text": "per\xf2"}', ReadSettings())
    assert (wrong_bytes.code, wrong_bytes.flag) == (WRONG_ENCODING, "encoding")
    (two_texts,) = read_message(b'{"content": "a", "body": "b"}', ReadSettings())
    assert (two_texts.code, two_texts.flag) == (UNCLEAR_TEXT_COLUMN, "text_field")


def test_what_datasets_digest_of_a_record_without_text_never_changes():
    notice = Reject(3, "delete_notice", "", id="7", code="any")
    assert text_to_digest(notice) == "('delete_notice', '', '', '7', None, None)"
    assert text_to_digest(Post(3, "7", "")) == f"('7', ''{', None' * 8})"
