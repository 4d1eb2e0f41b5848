"""Clean posts to record shards, with no dataset, read back by TFX's decoder."""

import pyarrow as pa

from beam_pipelines.core.encoding import RecordEncoder
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.core.settings import Settings
from tests.beam_pipelines.core.dataset.support import preprocessing, text, texts_in_records

TOKENIZER = preprocessing().tokenizer


def test_each_post_reaches_one_shard_of_its_split_in_whatever_order_it_arrives():
    settings = Settings(RecordSettings("packed", 128), "none", 0.3)
    encoder = RecordEncoder(settings, TOKENIZER, train_shards=3, eval_shards=2)
    posts = pa.table({"text": [text(number) for number in range(60)]})
    keys = pa.table({"key": pa.array(range(60), pa.uint64())})
    posts = encoder.split(posts, keys, train_characters=0)
    segments = encoder.encode(0, posts).segments

    names, decoded = [], []
    for partition in range(5):
        own = segments.filter(segments["partition"].to_numpy() == partition)
        shard, backwards = (encoder.shard(partition, table) for table in (own, own[::-1]))
        content = b"".join(batch.tfrecords for batch in shard.batches)
        assert content == b"".join(batch.tfrecords for batch in backwards.batches)
        names.append((shard.split, shard.number))
        decoded += [(each, shard.split) for each in texts_in_records(content, TOKENIZER)]
    assert names == [("train", 0), ("train", 1), ("train", 2), ("eval", 0), ("eval", 1)]
    assert sorted(decoded) == sorted((row["text"], row["split"]) for row in posts.to_pylist())


def test_running_text_is_split_at_one_character():
    encoder = RecordEncoder(Settings(RecordSettings("continuous"), "none", 0.5), TOKENIZER)
    posts = encoder.split(pa.table({"text": ["abcd", "efgh", "ij"]}), None, train_characters=6)
    assert posts["eval_from"].to_pylist() == [4, 2, 0]
    assert posts["split"].to_pylist() == ["train", "train", "eval"]
