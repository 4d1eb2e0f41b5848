"""Private messages leave no text, whichever export holds them and however they are damaged."""

import io
import json

import pytest

from beam_pipelines.core.reading.posts import Post, ReadSettings
from beam_pipelines.core.reading.read_posts import read_message, read_posts
from tests.beam_pipelines.core.reading.support import json_lines, parquet, read, texts
from tests.beam_pipelines.core.reading.test_platforms import COMMIT, DID, RECORD

SECRET = "segreto"
MESSAGE_HEADERS = [
    "id,permalink,thread_id,date,ip,from,to,subject,body",
    "message_id,created_at,username,channel_url,subreddit,conversation_type,message",
    "CONVERSATION ID,FROM,SENDER PROFILE URL,TO,DATE,CONTENT",
    "id,dm_conversation_id,text",
    "sender_name,timestamp_ms,content",
]


@pytest.mark.parametrize("header", MESSAGE_HEADERS)
def test_a_table_of_messages(header):
    names = header.split(",")
    cells = ["1"] * (len(names) - 1) + [SECRET]
    row = ",".join(cells)
    whole = f"{header}\n{row}\n{row}\n".encode()
    assert texts(whole, "messages.csv") == ["<not_public>"] * 2
    assert texts(json_lines(*[dict(zip(names, cells, strict=True))] * 2)) == ["<not_public>"] * 2
    columns = {name: [cell] for name, cell in zip(names, cells, strict=True)}
    assert texts(parquet(**columns)) == ["<not_public>"]
    for broken in (f"{row},e poi".encode(), row.encode() + b"\xe8", f'"{row}'.encode()):
        *_, reject = read(whole + broken, "messages.csv")
        assert (reject.reason, reject.text) == ("unreadable", "")


def test_a_broken_row_that_may_be_private():
    records = read(f"id,text,visibility\n1,a,public\n2,b,public\n3,{SECRET}, poi,direct\n", "a.csv")
    assert [record.text for record in records] == ["a", "b", ""]


DISCORD_ROW = {"ID": 1, "Timestamp": "2024-03-05 17:30:00", "Contents": SECRET, "Attachments": ""}
DISCORD_FILES = {
    "messages.json": json.dumps([DISCORD_ROW]),
    "messages.csv": f"{','.join(DISCORD_ROW)}\n1,2024-03-05 17:30:00,{SECRET},\n",
}


@pytest.mark.parametrize("name", DISCORD_FILES)
@pytest.mark.parametrize(
    ("channel", "is_public"),
    [
        ({"id": "7", "type": "DM", "recipients": ["1", "2"]}, False),
        ({"id": "7", "type": "GROUP_DM"}, False),
        ({"id": "7", "type": 1}, False),
        ({"id": "7", "type": "PRIVATE_THREAD", "guild": {"id": "8"}}, False),
        (None, False),
        ({"id": "7", "type": "GUILD_TEXT", "guild": {"id": "8"}}, True),
        ({"id": "7", "type": 0}, True),
    ],
)
def test_discords_package(name, channel, is_public):
    siblings = {"channel.json": json.dumps(channel).encode()} if channel else {}
    file = io.BytesIO(DISCORD_FILES[name].encode())
    (record,) = read_posts(file, f"messages/c7/{name}", ReadSettings(), read_sibling=siblings.get)
    if is_public:
        assert record.text == SECRET
    else:
        assert (record.reason, record.text) == ("not_public", "")


def test_discords_other_files():
    assert texts(DISCORD_FILES["messages.csv"], "Messages (1).CSV") == ["<not_public>"]
    for name, content in (
        ("messages/c7/channel.json", {"id": "7", "type": "DM", "recipients": ["1", "2"]}),
        ("messages/index.json", {"7": "Direct Message with ugo"}),
    ):
        (reject,) = read(json.dumps(content), name)
        assert (reject.reason, reject.text) == ("not_a_post", "")
    table = f"AuthorID,Author,Content\n9,ada,{SECRET}\n"
    assert texts(table, "Direct Messages - Private - ugo [7].csv") == ["<not_public>"]
    assert texts(table, "Orto - generale [7].csv") == texts(table, "messages.csv") == [SECRET]


@pytest.mark.parametrize(
    "payload",
    [
        {"direct_message": {"id": 1, "text": SECRET}},
        {"event_type": "MessageCreate", "id": "1", "text": SECRET, "dm_conversation_id": "1-2"},
        {"id_str": "1", "text": SECRET, "user": {"protected": True}},
        {"data": {"author_id": "9", "text": SECRET}, "includes": {"users": [{"protected": True}]}},
        {"id": "1", "spoiler_text": "", "content": SECRET, "visibility": "direct"},
        {"event": "update", "payload": json.dumps({"visibility": "direct", "content": SECRET})},
        {"$type": "chat.bsky.convo.defs#messageView", "text": SECRET},
        {"id": "1", "text": SECRET + " :}", "dm_conversation_id": "1-2"},
        {"content": SECRET, "photos": [{"uri": "a"}], "sender_name": "Ada", "timestamp_ms": 1},
        {"participants": [], "messages": [{"sender_name": "Ada", "content": SECRET}]},
    ],
)
def test_a_private_record_that_is_cut_anywhere_or_in_another_encoding(payload):
    whole, others = json.dumps(payload).encode(), json_lines(*[{"text": "ciao"}] * 2).encode()
    undecodable = whole.replace(SECRET.encode(), SECRET.encode() + b"\xe8")
    for broken in (undecodable, *(whole[:end] for end in range(1, len(whole)))):
        records = read_message(broken, ReadSettings()) + read(others + broken, "a.jsonl")[2:]
        assert [type(record) is Post for record in records] == [False, False]
        assert SECRET not in repr(records)


def test_an_export_of_no_known_shape_that_holds_chats():
    chats = {"a": 1, "ugo": [{"From": "ugo", "Content": SECRET, "IsSender": False}]}
    (reject,) = read_message(json.dumps(chats).encode(), ReadSettings())
    assert (reject.reason, reject.text) == ("not_a_post", "")


def test_a_broken_message_keeps_its_text_only_if_it_is_whole():
    def kept(message):
        (reject,) = read_message(message.encode(), ReadSettings())
        return reject.text

    frame = json.dumps({"did": DID, "commit": COMMIT | {"record": RECORD}})
    assert kept(frame[: frame.index("langs")]) == kept(f'{SECRET}"}}') == ""
    for whole in ('{"text": "un "bel" film"}', "{'text': 'ciao'}", "ciao"):
        assert kept(whole) == whole
