"""No message may raise: it would come back, and stop the stream for ever."""

import json

import pyarrow as pa
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from beam_pipelines.core.dataset.increment_files import IncrementWriter
from beam_pipelines.core.dataset.post_files import RunFiles
from beam_pipelines.core.reading.raw_blocks import to_blocks
from beam_pipelines.core.reading.read_posts import read_message
from tests.beam_pipelines.streaming.support import start

_TEXT = st.text(st.characters() | st.sampled_from("\ud83d\x00#@ \n"), max_size=12)
_KEYS = st.sampled_from(
    [
        *("id", "text", "lang", "data", "includes", "tweets", "user", "retweeted_status"),
        *("full_text", "extended_tweet", "referenced_tweets", "commit", "record", "did", "kind"),
        *("content", "account", "reblog", "delete"),
    ]
)
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=4),
    max_leaves=8,
)
_POST = st.fixed_dictionaries({"text": _TEXT}, optional={"id": _JSON, "lang": _JSON})
_MESSAGE = st.binary(max_size=20) | (_JSON | _POST).map(lambda value: json.dumps(value).encode())


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(st.lists(_MESSAGE, min_size=1, max_size=12))
@example([b"", b"[" * 100_000, b'{"id": "\\ud83d", "text": "a\\ud83d", "lang": "\\udc00"}'])
def test_every_message_is_kept_or_rejected(site, messages):
    _, target = start(site)
    read = [read_message(data, target.reading) for data in messages]
    assert all(read)
    records = [("message", record) for each in read for record in each]
    raw = pa.concat_tables(to_blocks(records))
    block, output = target.cleaner.clean(raw), RunFiles(target.cleaner.preprocessing, "0123abcd")
    writer = IncrementWriter(target.cleaner, output, target.author_key)
    increment = writer.write_single_block(block, target.cleaner.fingerprints(block))
    rows = (shard.rows for shard in increment.shards if shard.kind in ("corpus", "rejects"))
    assert sum(rows) == increment.counts.read == len(records)
