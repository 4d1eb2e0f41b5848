import json

import pytest

from beam_pipelines.core.reading.posts import Post, Reject
from beam_pipelines.core.reading.raw_blocks import to_blocks
from tests.beam_pipelines.core.reading.support import json_lines, micros, parquet, read
from tests.beam_pipelines.core.reading.test_platforms import (
    COMMIT,
    DID,
    ISO,
    NOTE,
    POSTS,
    RECORD,
    SECONDS,
    SNIPPET,
    STATUS,
    THEN,
    TWEET,
    WEB_TWEET,
    only,
    v2_frame,
)

LATER_ISO, LATER = "2024-03-05T17:31:00.000Z", micros(2024, 3, 5, 17, 31)
UPDATE = COMMIT | {"operation": "update", "record": RECORD}
REDDIT = {"id": "k1abcde", "body": "ciao", "subreddit": "a", "created_utc": SECONDS}
TELEGRAM = {"id": 1, "text": "ciao", "edited_unixtime": str(SECONDS + 60)}


@pytest.mark.parametrize(
    "payload",
    [
        {"did": DID, "time_us": LATER, "kind": "commit", "commit": UPDATE},
        v2_frame("commit", **UPDATE, time=LATER_ISO),
        STATUS | {"edited_at": LATER_ISO},
        {"event": "status.update", "payload": json.dumps(STATUS | {"edited_at": LATER_ISO})},
        {"type": "Create", "object": NOTE | {"updated": LATER_ISO}},
        {"type": "Update", "published": LATER_ISO, "object": NOTE},
        {"id": "1", "snippet": SNIPPET | {"updatedAt": LATER_ISO}},
        REDDIT | {"edited": SECONDS + 60.0},
        {"id": "1", "content": "ciao", "timestampEdited": LATER_ISO},
        {"chats": {"list": [{"id": 7, "type": "public_supergroup", "messages": [TELEGRAM]}]}},
    ],
)
def test_an_edit_has_its_time(payload):
    assert only(payload).edited_at == LATER


@pytest.mark.parametrize(
    "payload",
    [
        {"did": DID, "kind": "commit", "commit": UPDATE},
        {"event": "status.update", "payload": json.dumps(STATUS | {"created_at": ISO})},
        {"type": "Update", "object": NOTE | {"published": ISO}},
        REDDIT | {"edited": True},
    ],
)
def test_an_edit_with_no_time_still_comes_after_its_post(payload):
    assert only(payload).edited_at == THEN + 1


@pytest.mark.parametrize(
    "payload",
    [
        *(payload for payload, _ in POSTS.values()),
        {"id": "1", "snippet": SNIPPET | {"updatedAt": ISO}},
        REDDIT | {"edited": False},
        TWEET | {"edit_history_tweet_ids": ["1"]},
        # These ids may name other posts in other files, which must not be replaced.
        REDDIT | {"id": "1", "edited": True},
        {"id": "1", "text": "ciao", "edited_at": LATER_ISO},
        {"type": "public_supergroup", "messages": [TELEGRAM]},
    ],
)
def test_other_posts_replace_nothing(payload):
    post = only(payload)
    assert (post.edited_at, post.replaces) == (None, None)


def tweets_with_versions(ids):
    listed = {"edit_tweet_ids": ids}
    return [
        {"id": "1", "text": "ciao", "edit_history_tweet_ids": ids},
        TWEET | {"edit_history": listed},
        TWEET | {"ext_edit_control": {"edit": {"edit_control_initial": listed}}},
        WEB_TWEET | {"edit_control": {"edit_control_initial": listed}},
        {"tweet": TWEET | {"edit_info": {"initial": {"editTweetIds": ids}}}},
        {"tweet": TWEET | {"edit_info": {"edit": {"editControlInitial": {"editTweetIds": ids}}}}},
    ]


def test_an_edited_tweet_retires_its_earlier_ids():
    for payload in tweets_with_versions(["8", "9", "1"]):
        post = only(payload)
        assert (post.id, post.replaces, bool(post.edited_at)) == ("1", ("8", "9"), True)
    (block,) = to_blocks([("f", post), ("f", Post(2, "2", "ciao"))])
    assert block["replaces"].to_pylist() == [["8", "9"], None]
    assert block["edited_at"].is_valid().to_pylist() == [True, False]
    for payload in tweets_with_versions(["1", "2"]):
        assert only(payload) == Reject(1, "delete_notice", "", id="1")
    event = {"data": {"tweet_edit": {"tweet": {"id": "3"}, "edit_tweet_ids": ["1", "2", "3"]}}}
    assert read(json_lines(event, event))[:2] == [
        Reject(1, "delete_notice", "", id=n) for n in "12"
    ]


def test_tables_tell_of_edits():
    csv = (
        'id,text,edit_history_tweet_ids\n1,a,"[""1"",""2""]"\n2,b,"[""1"",""2""]"\n3,c,"[""3""]"\n'
    )
    histories = [["1", "2"], ["1", "2"], ["3"]]
    for table in (csv, parquet(id=[*"123"], text=[*"abc"], edit_history_tweet_ids=histories)):
        old, new, other = read(table)
        assert (old.reason, old.id, new.replaces) == ("delete_notice", "1", ("1",))
        assert other.edited_at is None
    for table in (
        f"id,body,subreddit,created_utc,edited\nk1abcd,a,x,1,False\nk2abcd,b,x,1,{SECONDS + 60}\n",
        f"id,content,spoiler_text,edited_at\n1,a,,\n2,b,,{LATER_ISO}\n",
        "text,spoiler_text,date,edited_at\na,,25/02/2024,\nb,,05/03/2024,05/03/2024 17:31\n",
    ):
        assert [post.edited_at for post in read(table, "a.csv")] == [None, LATER]
