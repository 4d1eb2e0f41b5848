"""Turns clean posts into training records: a train/eval split, token ids, and shuffled shards.

The steps are the methods of `RecordEncoder`, in order. Nothing here writes a file.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.hashing import splitmix64, text_hashes
from beam_pipelines.core.base.sequences import Sequences, ranges
from beam_pipelines.core.records import packing
from beam_pipelines.core.records.tfrecords import to_tfrecords
from beam_pipelines.core.settings import Settings
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer

CHARACTERS_IN_A_SHARD = 6 << 20  # A shard is shuffled in memory.
HASH_RANGE = 2**64  # Split hashes are spread evenly below this.

# A segment is a post, or a part of a long one, that fits in a row. A table of segments has each
# one's token `ids`, the number of its shard as `partition`, and its `order` in that shard.
_PARTITION_ONLY = pa.schema({"partition": pa.int32()})


def no_segments() -> pa.Table:
    """Returns an empty table of segments. It is no constant, since making it imports pandas."""
    return _PARTITION_ONLY.empty_table()


class RecordBatch(NamedTuple):
    """Some rows, serialized."""

    tfrecords: bytes
    row_lengths: np.ndarray  # [rows], the number of tokens that are not padding.
    # In packed rows, the `segment_probes` of their segments, and the row of each.
    segments: tuple[np.ndarray, np.ndarray] | None = None


class RecordShard(NamedTuple):
    """The contents of one TFRecord file. Its batches are made as they are read."""

    split: str  # "train" or "eval".
    number: int
    batches: Iterator[RecordBatch]


@dataclass(frozen=True)
class EncodedPosts:
    """The token ids of a block's posts, ready to become rows."""

    ids: Sequences  # One list for each post.
    changed: dict[str, int]  # How many posts were "split" or "truncated" to fit in a row.
    # Separate posts become segments, which are shuffled with those of other blocks.
    segments: pa.Table = field(default_factory=no_segments)
    # Running text keeps its order, and so becomes shards at once.
    shards: list[RecordShard] = field(default_factory=list)


@dataclass(frozen=True)
class RecordEncoder:
    """Encodes the posts of one increment. It keeps no state, so workers can share the work."""

    settings: Settings
    tokenizer: Tokenizer
    # A post whose split hash is lower goes to eval. By default it follows from `eval_fraction`.
    eval_below: int | None = None
    train_shards: int = 1
    eval_shards: int = 1  # As partitions, these are numbered after the training shards.

    @property
    def _is_running_text(self) -> bool:
        return self.settings.records.layout == "continuous"

    def tokenize(self, block: pa.Table) -> tuple[pa.Table, Sequences | None]:
        """Drops the posts that have no tokens, and returns the block and its kept posts' ids.

        Running text has no ids yet, since it is tokenized after it has been split.
        """
        if self._is_running_text:
            return block, None
        rows = np.flatnonzero(blocks.is_kept(block))
        ids = self.tokenizer.encode(block["text"].take(rows))
        is_empty = np.zeros(len(block), bool)
        is_empty[rows] = ids.lengths == 0
        return blocks.drop(block, is_empty, "empty"), ids.take(np.flatnonzero(ids.lengths))

    def split(
        self, posts: pa.Table, fingerprints: pa.Table | None, train_characters: int
    ) -> pa.Table:
        """Adds the column `split`, which is "train" or "eval", to a block's kept posts.

        In running text, the first `train_characters` are for training and the rest is held out.
        The cut may fall inside a post, so such posts also get `eval_from`.
        """
        settings = self.settings
        if self._is_running_text:
            lengths = text_lengths(posts)
            if settings.eval_after:
                eval_from = np.where(is_after_eval_date(posts, settings), 0, lengths)
            else:
                eval_from = eval_starts(lengths, train_characters)
            posts = posts.append_column("eval_from", pa.array(eval_from))
            is_eval = eval_from == 0
        elif settings.eval_after:
            is_eval = is_after_eval_date(posts, settings)
        else:
            threshold = self.eval_below or int(settings.eval_fraction * HASH_RANGE)
            is_eval = split_hashes(fingerprints, settings) < threshold
        return posts.append_column("split", pc.if_else(is_eval, "eval", "train"))

    def encode(
        self, number: int, posts: pa.Table, ids: Sequences | None = None, with_records: bool = True
    ) -> EncodedPosts:
        """Lays out the posts of block `number`, which have been split, for their shards.

        They are tokenized unless their `ids` are given. Without records, they are only counted.
        """
        records = self.settings.records
        if self._is_running_text:
            ids, streams = self._token_streams(posts)
            shards = [
                RecordShard(split, number, _serialize(packing.continuous_rows(stream, records)))
                for split, stream in streams.items()
                if with_records and len(stream)
            ]
            return EncodedPosts(ids, changed={}, shards=shards)
        if ids is None:
            ids = self.tokenizer.encode(posts["text"])
        change = "split" if records.long_text == "split" else "truncated"
        changed = {change: int((ids.lengths > packing.room_for_text(records)).sum())}
        segments = self._segments(posts, ids) if with_records else no_segments()
        return EncodedPosts(ids, changed, segments)

    def shard(self, partition: int, segments: pa.Table) -> RecordShard:
        """Shuffles, packs and masks all the segments of one partition.

        The rows depend only on which segments there are, and not on the order they arrived in.
        """
        records = self.settings.records
        order = segments["order"].to_numpy()
        texts = Sequences.from_binary(segments["ids"].combine_chunks().take(np.argsort(order)))
        random = np.random.default_rng([records.random_seed, int(order.min())])
        is_eval = partition >= self.train_shards
        repeats = 1 if is_eval else records.dupe_factor
        batches = _serialize(
            batch
            for _ in range(repeats)
            for batch in packing.masked_rows(texts, records, self.tokenizer, random)
        )
        if is_eval:
            return RecordShard("eval", partition - self.train_shards, batches)
        return RecordShard("train", partition, batches)

    def pack_again(self, segments: Sequences) -> Iterator[RecordBatch]:
        """Packs and masks the segments that are left of rows from which others were removed."""
        records = self.settings.records
        random = np.random.default_rng([records.random_seed, int(segments.values.sum())])
        return _serialize(packing.masked_rows(segments, records, self.tokenizer, random))

    def _segments(self, posts: pa.Table, ids: Sequences) -> pa.Table:
        """Cuts posts into segments, each with a shard and an order that follow from its text."""
        segments, post_indices = self._fit_to_rows(ids)
        hashes = text_hashes(posts["text"], self.settings.records.random_seed)[post_indices]
        index_in_post = np.arange(len(post_indices)) - blocks.run_starts(post_indices)
        order = splitmix64(hashes + index_in_post.view(np.uint64))
        is_eval = pc.equal(posts["split"], "eval").to_numpy()[post_indices]
        partitions = np.where(
            is_eval, self.train_shards + order % self.eval_shards, order % self.train_shards
        )
        return pa.table(
            {"order": order, "ids": segments.to_binary(), "partition": partitions.astype(np.int32)}
        )

    def _fit_to_rows(self, ids: Sequences) -> tuple[Sequences, np.ndarray]:
        """Splits or truncates long posts. Returns the segments, and each one's post index."""
        room = packing.room_for_text(self.settings.records)
        if self.settings.records.long_text != "split":
            lengths = np.minimum(ids.lengths, room)
            values = ids.values[ranges(ids.offsets[:-1], lengths)]
            return Sequences.from_lengths(values, lengths), np.arange(len(ids))
        cuts = [
            ids.offsets[index] + packing.cuts_to_fit(ids[index], room, self.tokenizer)
            for index in np.flatnonzero(ids.lengths > room).tolist()
        ]
        offsets = np.sort(np.concatenate([ids.offsets, *cuts]))
        post_indices = np.searchsorted(ids.offsets, offsets[:-1], side="right") - 1
        return Sequences(ids.values, offsets), post_indices

    def _token_streams(self, posts: pa.Table) -> tuple[Sequences, dict[str, np.ndarray]]:
        """Tokenizes running text. Returns ids for counting, and each split's ids in text order."""
        texts = posts["text"].to_pylist()
        cuts = list(zip(texts, posts["eval_from"].to_pylist(), strict=True))
        train = self.tokenizer.encode([text[:cut] for text, cut in cuts])
        held_out = self.tokenizer.encode([text[cut:] for text, cut in cuts])

        # The lines of one file run on. Anything else is a text of its own, and gets an end token.
        files = [post_id.rpartition(":")[0] for post_id in posts["id"].to_pylist()]
        next_files = [*files[1:], *files[-1:]]
        ends_text = np.array(
            [
                text[-1] != "\n" or file != next_file
                for text, file, next_file in zip(texts, files, next_files, strict=True)
            ]
        )
        ends_in_eval = held_out.lengths > 0
        streams = {
            "train": self._with_end_tokens(train, ends_text & ~ends_in_eval),
            "eval": self._with_end_tokens(held_out, ends_text & ends_in_eval),
        }
        values = np.concatenate([train.values, held_out.values])
        return Sequences.from_lengths(values, train.lengths + held_out.lengths), streams

    def _with_end_tokens(self, ids: Sequences, ends_text: np.ndarray) -> np.ndarray:
        return np.insert(ids.values, ids.offsets[1:][ends_text], self.tokenizer.special.end)


def segment_probes(segments: Sequences) -> np.ndarray:
    """Returns a quick uint32 hash of each segment's tokens, by which an index finds its row."""
    mixed = segments.values.astype(np.uint32) * np.uint32(0x9E3779B1)
    mixed ^= mixed >> 15
    sums = np.concatenate([np.zeros(1, np.uint32), np.cumsum(mixed, dtype=np.uint32)])
    return np.diff(sums[segments.offsets])


def split_hashes(fingerprints: pa.Table, settings: Settings) -> np.ndarray:
    """Returns the hash that decides each post's split.

    It follows from the copy key, so exact copies fall on the same side in every increment.
    """
    return splitmix64(fingerprints["key"].to_numpy() ^ np.uint64(settings.records.random_seed))


def is_after_eval_date(posts: pa.Table, settings: Settings) -> np.ndarray:
    """True for each post from --eval_after on. It is false where either time is missing."""
    start = pa.scalar(settings.eval_after, pa.string()).cast(posts["created_at"].type)
    return pc.greater_equal(posts["created_at"], start).fill_null(False).to_numpy()


def eval_starts(lengths: np.ndarray, train_characters: int) -> np.ndarray:
    """Returns the character of each post at which the held-out end of a running text begins."""
    characters_before = lengths.cumsum() - lengths
    return (train_characters - characters_before).clip(0, lengths)


def text_lengths(posts: pa.Table) -> np.ndarray:
    """Returns the length of each post's text, in characters."""
    return pc.utf8_length(posts["text"]).to_numpy().astype(np.int64)


def fingerprints_of_kept(block: pa.Table, fingerprints: pa.Table) -> pa.Table:
    """Leaves out the fingerprints of posts that were dropped after they were fingerprinted."""
    return fingerprints.filter(blocks.is_kept(block)[fingerprints["row"].to_numpy()])


def _serialize(batches: Iterable[packing.Features]) -> Iterator[RecordBatch]:
    for batch in batches:
        is_token = batch.get("input_mask", np.ones_like(batch["input_ids"], bool))
        segments = None
        if "sequence_ids" in batch:
            texts, rows = packing.unpack(batch)
            segments = segment_probes(texts), rows
        row_lengths = is_token.sum(axis=1, dtype=np.int32)
        yield RecordBatch(to_tfrecords(batch).tobytes(), row_lengths, segments)
