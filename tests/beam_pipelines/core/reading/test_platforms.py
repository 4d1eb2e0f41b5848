import csv
import io
import json

import pytest

from beam_pipelines.core.reading.formats import json_records
from beam_pipelines.core.reading.posts import Post, ReadSettings, Reject
from beam_pipelines.core.reading.read_posts import read_message, read_posts
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.support import (
    json_lines,
    labelled,
    micros,
    parquet,
    read,
    texts,
)

ISO, TWITTER, SECONDS = "2024-03-05T17:30:00.000Z", "Tue Mar 05 17:30:00 +0000 2024", 1709659800
THEN = micros(2024, 3, 5, 17, 30)
DID, KIND = "did:plc:ada", "app.bsky.feed.post"
URI = f"at://{DID}/{KIND}/k"
RECORD = {"$type": KIND, "text": "ciao", "createdAt": ISO, "langs": ["en", "it"]}
COMMIT = {"operation": "create", "collection": KIND, "rkey": "k"}
ACTOR, PUBLIC = "https://m.example/users/ada", "https://www.w3.org/ns/activitystreams#Public"
NOTE = {"id": f"{ACTOR}/statuses/1", "attributedTo": ACTOR, "content": "<p>ciao</p>"}
STATUS = {"id": "1", "content": "<p>ciao</p>", "account": {"id": "9", "acct": "ada"}}
TWEET = {"id_str": "1", "text": "ciao", "user": {"id_str": "9", "screen_name": "ada"}}
WEB_USER = {"user_results": {"result": {"rest_id": "9", "core": {"screen_name": "ada"}}}}
WEB_TWEET = {"core": WEB_USER, "legacy": {"id_str": "1", "full_text": "ci…", "created_at": TWITTER}}
WEB_TWEET["note_tweet"] = {"note_tweet_results": {"result": {"text": "ciao"}}}


def v2_frame(kind, **payload):
    name = f"network.bsky.jetstream.subscribeEvents#{kind}"
    return {"$type": "message", "payload": {"$type": name, "did": DID, **payload}}


def only(payload):
    """Its one record, which is the same in a line, a document and a message."""
    (record,) = read_message(json.dumps(payload).encode(), ReadSettings())
    assert read(json_lines(payload, payload), "a.jsonl")[0] == record
    assert read(json.dumps(payload, indent=1), "a.json") == [record]
    return record


ADA = ("1", None, "9", "ada")  # Id, language hint, author and handle.
SNIPPET = {"textDisplay": "<b>ciao</b>", "authorDisplayName": "@ada", "publishedAt": ISO}
POSTS = {
    "twitter v1.1": (TWEET | {"created_at": TWITTER}, ADA),
    "twitter v2": (
        {
            "data": [{"id": "1", "text": "ciao", "author_id": "9", "created_at": ISO}],
            "includes": {"users": [{"id": "9", "username": "ada"}]},
        },
        ADA,
    ),
    "x's newer names": (
        {"id": "1", "text": "ci…", "note_post": {"text": "ciao"}, "created_at": ISO},
        ("1", None, None, None),
    ),
    "snscrape": (
        {"id": 1, "rawContent": "ciao", "date": ISO, "user": {"id": 9, "username": "ada"}},
        ADA,
    ),
    "zeeschuimer, x": ({"item_id": "1", "source_platform": "x.com", "data": WEB_TWEET}, ADA),
    "zeeschuimer, tiktok": (
        {
            "item_id": "1",
            "data": {"id": "1", "desc": "ciao", "createTime": SECONDS, "contents": []}
            | {"author": {"id": "9", "uniqueId": "ada"}},
        },
        ADA,
    ),
    "zeeschuimer, instagram": (
        {
            "item_id": "1",
            "data": {"pk": "1", "caption": {"text": "ciao"}, "taken_at": SECONDS}
            | {"user": {"pk": "9", "username": "ada"}},
        },
        ADA,
    ),
    "jetstream v1": (
        {"did": DID, "kind": "commit", "commit": COMMIT | {"record": RECORD}},
        (URI, "en,it", DID, None),
    ),
    "jetstream v2": (v2_frame("commit", **COMMIT, record=RECORD), (URI, "en,it", DID, None)),
    "bluesky view": (
        {"uri": URI, "author": {"did": DID, "handle": "ada.example"}, "record": RECORD},
        (URI, "en,it", DID, "ada.example"),
    ),
    "bluesky records": ({"records": [{"uri": URI, "value": RECORD}]}, (URI, "en,it", DID, None)),
    "bluesky, untyped": (
        {"uri": URI, "record": {"text": "ciao", "createdAt": ISO}},
        (URI, None, DID, None),
    ),
    "a user's own bluesky rows": (
        {"did": DID, "time_us": 1, "uri": URI, "text": "ciao", "createdAt": ISO},
        (URI, None, DID, None),
    ),
    "mastodon": (STATUS | {"created_at": ISO, "visibility": "unlisted"}, ADA),
    "mastodon's stream": (
        {"event": "update", "payload": json.dumps(STATUS | {"created_at": ISO})},
        ADA,
    ),
    "activitypub": (
        {"type": "Create", "actor": ACTOR, "published": ISO}
        | {"object": NOTE | {"to": [], "cc": PUBLIC, "contentMap": {"it": "ciao"}}},
        (NOTE["id"], "it", ACTOR, "ada@m.example"),
    ),
    "reddit comment": (
        {"id": "1", "parent_id": "t3_2", "body": "ciao", "subreddit": "a", "author": "ada"}
        | {"author_fullname": "9", "created_utc": str(SECONDS)},
        ADA,
    ),
    "telegram": (
        {
            "type": "public_supergroup",
            "messages": [
                {"id": 1, "text": [{"type": "bold", "text": "ci"}, "ao"], "from": "ada"}
                | {"from_id": "9", "date": "2024-03-05T18:30:00", "date_unixtime": str(SECONDS)}
            ],
        },
        ADA,
    ),
    "youtube": ({"id": "1", "snippet": SNIPPET | {"authorChannelId": {"value": "9"}}}, ADA),
    "yt-dlp": (
        {"id": "v", "description": "un video", "extractor": "youtube", "webpage_url": "u"}
        | {"comments": [{"id": "1", "text": "ciao", "author": "@ada", "timestamp": SECONDS}]},
        ("1", None, "ada", None),
    ),
    "weibo": (
        {"id": 1, "text": "<a href='x'>ciao</a>", "attitudes_count": 0, "created_at": TWITTER}
        | {"user": {"id": 9, "screen_name": "ada"}},
        ADA,
    ),
    "facebook post": ({"timestamp": SECONDS, "data": [{}, {"post": "ciao"}]}, (None,) * 4),
    "facebook comment": (
        {"comments_v2": [{"timestamp": SECONDS, "data": [{"comment": {"comment": "ciao"}}]}]},
        (None,) * 4,
    ),
    "instagram post": ({"media": [{"creation_timestamp": SECONDS, "title": "ciao"}]}, (None,) * 4),
    "instagram comment": (
        {"string_map_data": {"Commento": {"value": "ciao"}, "Ora": {"timestamp": SECONDS}}},
        (None,) * 4,
    ),
}


@pytest.mark.parametrize(("payload", "expected"), POSTS.values(), ids=POSTS)
def test_each_platform_gives_text_time_and_author(payload, expected):
    id, hint, author, handle = expected
    assert only(payload) == Post(1, id, "ciao", None, THEN, author, handle, language_hint=hint)


def test_a_repost_names_its_original():
    reference = {"id": "2", "text": "RT @ada: ci…"}
    reference["referenced_posts"] = [{"type": "retweeted", "id": "1"}]
    web = {"legacy": {"id_str": "2", "full_text": "RT @ada: ci…"}}
    web["legacy"]["retweeted_status_result"] = {"result": {"tweet": WEB_TWEET}}
    for payload in (
        {"id_str": "2", "text": "RT @ada: ci…", "retweeted_status": TWEET},
        {"data": [reference], "includes": {"posts": [{"id": "1", "text": "ciao"}]}},
        {"id": "2", "content": "", "reblog": STATUS},
        web,
    ):
        post = only(payload)
        assert (post.id, post.text, post.repost_of) == ("2", "RT @ada: ciao", "1")


def account_event(status):
    return {"did": DID, "account": {"did": DID, "active": False, "status": status}}


DELETE = COMMIT | {"operation": "delete"}
PROFILE = {"operation": "update", "collection": "app.bsky.actor.profile", "rkey": "self"}
OPT_OUT = [{"val": "!no-unauthenticated"}]


@pytest.mark.parametrize(
    ("payload", "id", "author"),
    [
        ({"delete": {"status": {"id": 2**60 + 1, "user_id": 9}}}, str(2**60 + 1), None),
        ({"data": {"delete": {"tweet": {"id": "1", "author_id": "9"}}}}, "1", None),
        ({"id": "1", "action": "delete", "reason": "deleted"}, "1", None),
        *(
            ({"id": "1", "action": "delete", "reason": reason}, "1", None)
            for reason in ("protected", "suspended", "deactivated", "bounced")
        ),
        ({"drop": {"status": {"id_str": "1"}}}, "1", None),
        ({"user_suspend": {"id": 9}}, None, "9"),
        ({"data": {"user_protect": {"user": {"id": "9"}}}}, None, "9"),
        (v2_frame("account", **account_event("takendown")), None, DID),
        (v2_frame("commit", **PROFILE, record={"labels": {"values": OPT_OUT}}), None, DID),
        ({"did": DID, "handle": "ada.example", "labels": OPT_OUT}, None, DID),
        ({"uri": URI, "record": RECORD, "author": {"did": DID, "labels": OPT_OUT}}, URI, DID),
        ({"uri": URI, "record": RECORD, "labels": [{"val": "!takedown"}]}, URI, None),
        ({"user_delete": {"id": 9}}, None, "9"),
        ({"data": {"user_delete": {"user": {"id": "9"}}}}, None, "9"),
        ({"did": DID, "kind": "commit", "commit": DELETE}, URI, None),
        (v2_frame("commit", **DELETE), URI, None),
        (account_event("deleted") | {"kind": "account"}, None, DID),
        (v2_frame("account", **account_event("deleted")), None, DID),
        ({"stream": ["public"], "event": "delete", "payload": "1"}, "1", None),
        ({"type": "Delete", "actor": ACTOR, "object": {"id": NOTE["id"]}}, NOTE["id"], None),
        ({"type": "Delete", "actor": ACTOR, "object": ACTOR}, None, ACTOR),
    ],
)
def test_a_notice_names_what_it_deletes(payload, id, author):
    assert only(payload) == Reject(1, "delete_notice", "", "", id, author)


@pytest.mark.parametrize(
    "payload",
    [
        {"status_withheld": {"id": 1, "user_id": 9}},
        {"data": {"withheld": {"tweet": {"id": "1"}}}},
        {"data": {"user_unprotect": {"user": {"id": "9"}}}},
        {"scrub_geo": {"user_id": 9, "up_to_status_id": 1}},
        {"delete": {"favorite": {"tweet_id": 1, "user_id": 9}}},
        {"id": "9", "action": "delete", "reason": "scrub_geo"},
        {"did": DID, "kind": "commit", "commit": DELETE | {"collection": "app.bsky.feed.like"}},
        *(
            v2_frame("account", **account_event(status))
            for status in ("deactivated", "suspended", "desynchronized", "throttled")
        ),
        v2_frame("commit", **PROFILE, record={"labels": {"values": [{"val": "bot"}]}}),
        v2_frame("info", name="OutdatedCursor", message="moved up"),
        {"$type": "error", "error": "ConsumerTooSlow", "message": "too slow"},
        {"type": "Undo", "actor": ACTOR, "object": {"type": "Like", "object": NOTE["id"]}},
        {"@context": "x", "type": "Person", "id": ACTOR, "summary": "<p>bici</p>"},
        {"@context": "x", "type": "OrderedCollection", "orderedItems": [NOTE["id"]]},
        {"notifications_v2": [{"timestamp": SECONDS, "text": "Hai un invito"}]},
        {"relationships_following": [{"title": "", "string_list_data": [{"value": "ugo"}]}]},
        {"id": "1", "subreddit": "a", "body": "[removed]"},
    ],
)
def test_other_notices_and_parts_of_exports_are_no_posts_and_delete_nothing(payload):
    reject = only(payload)
    assert reject.reason in ("not_a_post", "delete_notice")
    assert (reject.id, reject.author) == (None, None)


CHAT = {"participants": [{"name": "Ada"}], "messages": [{"sender_name": "Ada", "content": "ciao"}]}


@pytest.mark.parametrize(
    "payload",
    [
        TWEET | {"user": {"protected": True}},
        {"id": 1, "text": "ciao", "user": {"protected": True}},
        {
            "data": {"id": "1", "text": "ciao", "author_id": "9"},
            "includes": {"users": [{"id": "9", "protected": True}]},
        },
        {"id": "1", "text": "ciao", "dm_conversation_id": "1-2"},
        STATUS | {"visibility": "private"},
        STATUS | {"visibility": "direct"},
        {"type": "Create", "actor": ACTOR, "object": NOTE | {"to": [f"{ACTOR}/followers"]}},
        {"type": "Create", "actor": ACTOR, "to": ["https://m.example/users/ugo"], "object": NOTE},
        {"$type": "chat.bsky.convo.defs#messageView", "text": "ciao"},
        {"type": "personal_chat", "messages": [{"id": 1, "text": "ciao"}]},
        {"guild": {}, "channel": {"type": "DirectTextChat"}, "messages": [{"content": "ciao"}]},
        {"kind": "t4", "data": {"body": "ciao"}},
        CHAT | {"thread_path": "inbox/ugo_1"},
        CHAT,
        {"threadName": "Ugo", "participants": ["Ada", "Ugo"], "messages": [{"text": "ciao"}]},
        {"id": "9abc", "userId": "9", "text": "ciao", "visibility": "followers"},
        {"id": "9abc", "userId": "9", "text": "ciao", "visibility": "specified"},
        {"From": "ugo", "Content": "ciao", "IsSender": False},
        TWEET | {"retweeted_status": TWEET | {"user": {"protected": True}}},
    ],
)
def test_what_is_not_public_leaves_no_text(payload):
    assert only(payload) == Reject(1, "not_public", "")


def test_tables_say_what_is_not_public_too():
    assert texts("id,text,author.protected\n1,a,True\n2,b,False\n") == ["<not_public>", "b"]
    assert texts("id,content,visibility\n1,a,direct\n2,<p>b</p>,public\n") == ["<not_public>", "b"]
    assert texts("id,text,protected\n1,a,True\n") == ["a"]  # As likely a label.


def test_metas_download_is_known_by_its_folders():
    assert texts(json.dumps(CHAT), "x/messages/inbox/ugo_1/message_1.json") == ["<not_public>"]
    folder = "x/your_facebook_activity"
    posts = [{"timestamp": 1, "data": [{"post": "ciao"}]}, {"timestamp": 2, "title": "Ada ha…"}]
    assert texts(json.dumps(posts), f"{folder}/posts/your_posts_1.json") == ["ciao", "<not_a_post>"]
    assert texts(json.dumps(posts[:1]), f"{folder}/posts/trash.json") == ["<not_public>"]
    for name, data in (("searches.json", '[{"text": "tosse"}]'), ("no-data.txt", "No data")):
        (reject,) = read(data, f"{folder}/other/{name}")
        assert (reject.reason, reject.text) == ("not_a_post", "")


def view(key):
    return {"post": {"uri": f"at://{DID}/{KIND}/{key}", "record": RECORD | {"text": key}}}


def test_a_thread_gives_its_parents_and_replies():
    gone = {"$type": "app.bsky.feed.defs#notFoundPost"}
    thread = view("c") | {"parent": view("b") | {"parent": view("a")}}
    thread["replies"] = [view("d") | {"replies": [view("e")]}, gone]
    assert sorted(texts(json.dumps({"thread": thread}))) == ["<not_a_post>", *"abcde"]

    def comment(id):
        return {"id": id, "snippet": {"textOriginal": f"*{id}*", "textDisplay": f"<b>{id}</b>"}}

    item = {"id": "t", "snippet": {"topLevelComment": comment("a")}}
    item["replies"] = {"comments": [comment("b")]}
    assert [p[1:3] for p in read(json.dumps({"items": [item]}))] == [("a", "*a*"), ("b", "*b*")]

    def listing(*things):
        return {"kind": "Listing", "data": {"children": list(things)}}

    reply = {"kind": "t1", "data": {"body": "b", "replies": ""}}
    top = {"kind": "t1", "data": {"body": "a", "replies": listing(reply)}}
    assert texts(json.dumps([listing(top)])) == ["a", "b"]


def test_facets_end_links_and_handles():
    def with_facet(text, part, **feature):
        start = text.encode().index(part.encode())
        index = {"byteStart": start, "byteEnd": start + len(part.encode())}
        facets = [{"index": index, "features": [feature]}]
        return only({"uri": URI, "record": RECORD | {"text": text, "facets": facets}}).text

    link = "https://example.org/città"
    quoted = "https://example.org/citt%C3%A0"
    assert with_facet("è 😍 example.org/ci...!", "example.org/ci...", uri=link) == f"è 😍 {quoted}!"
    assert with_facet("見てexample.org/ciです", "example.org/ci", uri=link) == f"見て{quoted} です"
    assert with_facet("leggi qui", "qui", uri=link) == f"leggi qui {quoted}"
    assert with_facet("è @ada.b-c.org.Poi", "@ada.b-c.org", did=DID) == "è @ada.Poi"
    assert with_facet("è #orto", "#orto", tag="orto") == "è #orto"


def test_a_submission_is_its_title_and_body():
    bodies = ["", "Il corpo"]
    expected = ["Titolo", "Titolo\n\nIl corpo"]
    rows = [{"id": "a", "title": "Titolo", "selftext": b, "author": "[deleted]"} for b in bodies]
    assert [post[2:6] for post in read(json_lines(*rows))] == [(t, *[None] * 3) for t in expected]
    assert texts("id,title,selftext\n" + "".join(f"a,Titolo,{b}\n" for b in bodies)) == expected
    assert texts("title,body,num_comments\nTitolo,Il corpo,3\n") == expected[1:2]
    assert texts("title,body,subreddit,parent_id\nTitolo,Un commento,a,t3_b\n") == ["Un commento"]
    assert texts(json_lines({"subreddit": "a", "title": "Titolo"})) == ["Titolo"]
    assert texts(json_lines(*rows), text_field="title") == ["Titolo"] * 2


SUBMISSION = {"id": "1abcde", "title": "Titolo", "selftext": "Il corpo", "created_utc": SECONDS}


@pytest.mark.parametrize(
    "change",
    [
        {"_meta": {"was_deleted_later": True, "removal_type": "deleted"}},
        {"_meta.was_deleted_later": True},
        {"removed_by_category": "moderator"},
        {"title": "[ Removed by moderator ]"},
        {"selftext": "[deleted]"},
        {"selftext": "[removed]"},
        {"selftext": "[ Removed by Reddit on account of violating the [content policy](/help). ]"},
    ],
)
def test_a_reddit_post_that_is_gone_is_a_notice(change):
    row = SUBMISSION | change
    notice = Reject(1, "delete_notice", "", id="1abcde")
    assert only(row) == notice
    assert read(parquet(**{name: [value] for name, value in row.items()})) == [notice]
    csv.writer(table := io.StringIO()).writerows([row, row.values()])
    assert read(table.getvalue(), "a.csv") == [notice._replace(position=2)]


def test_a_dump_of_comments_is_reddits_without_its_subreddit():
    comment = {"id": "1abcde", "body": "[deleted]", "author": "a", "created_utc": SECONDS}
    assert only(comment) == Reject(1, "delete_notice", "", id="1abcde")


def test_a_reddit_notice_names_no_id_that_another_post_may_have():
    gone = SUBMISSION | {"selftext": "[removed]"}
    for id in ("7", "1234567", "c1abcd"):
        assert only(gone | {"id": id}).id is None
    (notice,) = read("post_id,body,subreddit,created_utc\n1abcde,[removed],a,1\n", "a.csv")
    assert (notice.reason, notice.id) == ("delete_notice", None)


@pytest.mark.parametrize(
    "change",
    [
        {"_meta": {"retrieved_2nd_on": SECONDS}, "removed_by_category": None},
        {"_meta": {"was_initially_deleted": True}, "removed_by_category": "automod_filtered"},
        {"selftext": "[removed] è la risposta, dice [lui]"},
    ],
)
def test_a_reddit_post_that_is_there_stays(change):
    assert only(SUBMISSION | change).text.startswith("Titolo\n\n")


def test_a_label_that_was_taken_back_hides_nothing():
    author = {"did": DID, "labels": [{"val": "!no-unauthenticated", "neg": True}]}
    assert only({"uri": URI, "record": RECORD, "author": author}).text == "ciao"


def test_only_an_apps_setting_is_a_language_hint():
    def tags(record):
        return record.language, record.language_hint

    assert tags(only(TWEET | {"lang": "it"})) == ("it", None)
    assert tags(only(STATUS | {"language": "it"})) == (None, "it")
    for header, expected in (
        ("lang,a,b", ("it", None)),
        ("langs,a,b", (None, "it")),
        ("language,uri,cid", (None, "it")),
        ("language,spoiler_text,b", (None, "it")),
    ):
        assert tags(*read(f"text,{header}\nciao,it,x,y\n", "a.csv")) == expected


def test_a_telegram_mention_by_name_leaves_no_name():
    parts = ["grazie ", {"type": "mention_name", "text": "Ada Prova", "user_id": 7}]
    chat = {"type": "public_supergroup", "messages": [{"id": 1, "text": parts}]}
    assert texts(json.dumps(chat)) == ["grazie @user"]


def test_a_telegram_account_keeps_its_chats_apart():
    messages = [{"id": 1, "text": "ciao"}, {"id": 2, "type": "service", "actor": "Ada"}]
    kinds = ["public_channel", "public_supergroup", "private_group"]
    chats = [{"id": n, "type": kind, "messages": messages} for n, kind in enumerate(kinds, 7)]
    records = read(json.dumps({"about": "x", "chats": {"list": chats}}, indent=1))
    assert [getattr(record, "reason", record.id) for record in records] == [
        *("7/1", "not_a_post", "8/1", "not_a_post", "not_public", "not_public")
    ]


@pytest.mark.parametrize(
    ("table", "id"),
    [
        ("post_id,comment_id,comment_text\np,own,ciao", "own"),
        ("tweet_id,comment_id,text\np,own,ciao", "own"),
        ("tweet_id,reply_id,reply_text\np,own,ciao", "own"),
        ("post_id,comment_id,post_text\nown,c,ciao", "own"),
        ("id,video_id,text\nown,p,ciao", "own"),
        ("post_id,comment_text\np,ciao", None),
        ("video_id,video_description,comments\nown,ciao,3", "own"),
        ("video_id,description,likes\nown,ciao,3", "own"),
        ("aweme_id,cid,text\np,own,ciao", "own"),
        ("微博id,微博正文,点赞数\nown,ciao,3", "own"),
        ("微博id,评论id,评论内容\np,own,ciao", "own"),
    ],
)
def test_a_rows_id_is_not_its_parents(table, id):
    assert read(table, "a.csv") == [Post(2, id, "ciao")]


def archive_file(part, items):
    return f"window.YTD.{part}.part0 = {json.dumps(items, indent=2)}".encode()


def test_an_x_archive_joins_long_posts_and_keeps_messages_out():
    whole = "pane & olio, https://example.org e poi tutto il resto"
    tweets = [
        {"id_str": "1", "full_text": "@ugo pane &amp; olio, https://t.co/a e po… https://t.co/b"},
        {"id_str": "2", "full_text": "pane"},
    ]
    notes = [
        {"noteTweet": {"noteTweetId": id, "createdAt": ISO, "core": {"text": text}}}
        for id, text in (("7", whole), ("8", "senza tweet"))
    ]
    messages = [{"messageCreate": {"text": "segreto"}}] * 2
    files = {
        "tweets.js": archive_file("tweets", [{"tweet": tweet} for tweet in tweets]),
        "note-tweet.js": archive_file("note_tweet", notes),
        "community-tweet.js": archive_file("community_tweet", [{"tweet": TWEET}]),
        "account.js": archive_file("account", [{"account": {"accountId": "9", "username": "ada"}}]),
        "direct-messages.js": archive_file(
            "direct_messages", [{"dmConversation": {"messages": messages}}]
        ),
        "like.js": archive_file("like", [{"like": {"fullText": "di un altro"}}]),
    }
    records = [
        record
        for name, content in files.items()
        for record in read_posts(io.BytesIO(content), name, ReadSettings(), read_sibling=files.get)
    ]
    assert [(r.id, r.text, r.author) for r in records if isinstance(r, Post)] == [
        *(("1", f"@ugo {whole}", "9"), ("2", "pane", "9")),
        *(("8", "senza tweet", "9"), ("1", "ciao", "9")),
    ]
    rejects = [(r.reason, r.text) for r in records if isinstance(r, Reject)]
    assert sorted(rejects) == [("not_a_post", "")] * 3 + [("not_public", "")] * 2
    assert texts('window.__THAR_CONFIG = {\n"userInfo": {}}') == ["<not_a_post>"]
    assert texts(files["note-tweet.js"]) == [whole, "senza tweet"]


def test_lines_that_a_tool_has_added_to():
    twint = "1234567 2024-03-05 18:30:00 CET <ada> ciao, <a> tutti\n"
    assert read(twint) == [Post(1, "1234567", "ciao, <a> tutti", None, THEN, "ada")]
    fasttext = b"__label__pos bene, dai\n__label__a __label__b male\n"
    rows = labelled(fasttext, "a.txt", ["label"])
    assert [(post.text, *post.fields) for post in rows] == [
        ("bene, dai", "pos"),
        ("male", "a,b"),
    ]
    post, notice = read(
        f":)\nevent: update\ndata: {json.dumps(STATUS)}\n\nevent: delete\ndata: 1\n"
    )
    assert (post.text, notice.reason, notice.id) == ("ciao", "delete_notice", post.id)


@pytest.mark.parametrize(
    "start",
    [
        *["05/03/24, 17:30 - ", "[05.03.24, 17:30:01] ", "3/5/24, 5:30\u202fPM - "],
        *["5/3/24, 5:30 p. m. - ", "05.03.24, 5:30 nachm. - ", "05/03/2024 5:30 da tarde - "],
        *["2024/3/5 下午5:30 - ", "2024. 3. 5. 오후 5:30 - ", "[17:30, 5/3/2024] "],
        "\u200f٥\u200f/٣\u200f/٢٠٢٤، ٥:٣٠ م - ",
    ],
)
def test_a_whatsapp_chat_is_refused_by_name(start):
    with pytest.raises(UserError, match="WhatsApp chat"):
        read(f"{start}Ada ha creato il gruppo\n{start}Ada: ciao, a tutti\ne buona sera\n", "a.txt")


def test_dated_headlines_are_no_chat():
    lines = ["05/03/24 17:30 Ultima ora - Roma: piove", "05/03/24 17:45 Meteo - Bari: sole"]
    assert texts("\n".join(lines), "a.txt") == lines


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("is_account", [False, True])
def test_a_telegram_export_is_read_a_message_at_a_time(monkeypatch, indent, is_account):
    monkeypatch.setattr(json_records, "MAX_RECORD_CHARACTERS", 100_000)
    posts = [f"il post {n} " * 20 for n in range(1500)]
    messages = [{"id": n, "type": "message", "text": post} for n, post in enumerate(posts)]
    export = {"name": 'La "voce"', "type": "public_channel", "id": 7, "messages": messages}
    if is_account:
        chat = {"type": "personal_chat", "id": 8, "messages": messages[:1]}
        export = {"about": "Your Telegram data", "chats": {"about": "", "list": [export, chat]}}
    data = json.dumps(export, indent=indent)
    assert texts(data, "result.json") == posts + ["<not_public>"] * is_account
    with pytest.raises(UserError, match="cut off"):
        read(data[:-2], "result.json")


def test_a_damaged_message_of_a_private_telegram_chat_leaves_no_text():
    chat = {"type": "personal_chat", "id": 8, "messages": [{"id": 1, "text": "così"}]}
    (reject,) = read(json.dumps(chat, indent=1, ensure_ascii=False).encode("cp1252"))
    assert (reject.reason, reject.text) == ("unreadable", "")


def test_instagrams_partial_items_are_posts_without_a_time():
    item = {"pk": "1", "code": "Ab", "media_type": 2, "user": {"pk": "9"}}
    items = [item | {"caption": {"text": "ciao"}}, item]
    posts = read(json_lines(*({"source_platform": "instagram.com", "data": i} for i in items)))
    assert posts == [Post(1, "1", "ciao", author="9"), Post(2, "1", "", author="9")]


LINK = '<a href="https://example.org/1"><span class="invisible">https://</span>example.org</a>'


@pytest.mark.parametrize(
    "content",
    [
        f'<p class="quote-inline">RE: {LINK}</p><p>ciao</p>',
        f'<p>ciao<span class="quote-inline"><br><br>RE: {LINK}</span></p>',
        f'<p>ciao</p><p class="quote-inline"><span class="quote-inline">RE: {LINK}</span></p>',
    ],
)
def test_mastodons_link_to_a_quoted_post_is_no_text(content):
    assert texts(json_lines({"id": "1", "content": content, "reblog": None})) == ["ciao"]


def test_discords_notices_are_no_posts():
    messages = [("GuildMemberJoin", "Joined the server."), ("Reply", "ciao")]
    export = {"guild": {}, "messages": [{"type": kind, "content": text} for kind, text in messages]}
    rows = "".join(f"9,{text},,\n" for _, text in messages)
    for data in (json.dumps(export), f"AuthorID,Content,Attachments,Reactions\n{rows}"):
        assert texts(data) == ["<not_a_post>", "ciao"]


def test_a_long_weibo_post_is_whole():
    status = {"mblogid": "a", "user": {"id": 9}, "text_raw": "今天…", "text": "今天…"}
    assert texts(json_lines(status | {"longText": {"longTextContent": "今天<br />很好"}})) == [
        "今天\n很好"
    ]
