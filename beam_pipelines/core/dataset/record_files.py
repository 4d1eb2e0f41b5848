"""Writes an increment's files: corpus and rejects from a block, and records from the corpus."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.hashing import mix, text_hashes
from beam_pipelines.core.base.sequences import Sequences, ranges
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.commits import Counts, Shard, write_shard
from beam_pipelines.core.dataset.post_files import Output, Reject
from beam_pipelines.core.dataset.report.statistics import Statistics
from beam_pipelines.core.dedup import fingerprint
from beam_pipelines.core.records import packing
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.core.records.tfrecords import to_tfrecords
from beam_pipelines.core.settings import Settings

CHARACTERS_IN_A_SHARD = 6 << 20  # A shard is mixed in memory.

_PARTS = pa.schema({"partition": pa.int32()})


@dataclass(frozen=True)
class Written:
    """What one step added to the dataset. Counts travel as data, never as Beam metrics."""

    shards: list[Shard] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)
    statistics: Statistics = field(default_factory=Statistics)
    unwritten: int = 0  # Texts sent to shards, less those written. The sum over a run must be 0.

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        shards = (shard for part in parts for shard in part.shards)
        return cls(
            sorted(shards, key=lambda shard: shard.path),
            Counts.total(part.counts for part in parts),
            Statistics.total(part.statistics for part in parts),
            sum(part.unwritten for part in parts),
        )

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(
            [Shard(**shard) for shard in content["shards"]],
            Counts(**content["counts"]),
            Statistics.from_json(content["statistics"]),
            content["unwritten"],
        )

    def finished(self, output: Output) -> tuple[Shard, ...]:
        """Writes the statistics, and gives every file."""
        return (*self.shards, output.write("statistics", 0, self.statistics.to_bytes(), 0))


def split_hashes(fingerprints: pa.Table, settings: Settings) -> np.ndarray:
    """They follow from the copy key, so exact copies fall on one side wherever they are."""
    return mix(fingerprints["key"].to_numpy() ^ np.uint64(settings.records.random_seed))


def is_after_eval_date(posts: pa.Table, settings: Settings) -> np.ndarray:
    start = pa.scalar(settings.eval_after, pa.string()).cast(posts["created_at"].type)
    return pc.greater_equal(posts["created_at"], start).fill_null(False).to_numpy()


def fingerprints_of_kept(block: pa.Table, fingerprints: pa.Table) -> pa.Table:
    return fingerprints.filter(blocks.is_kept(block)[fingerprints["row"].to_numpy()])


@dataclass(frozen=True)
class RecordWriter:
    """Everything a worker needs to write an increment. The tokenizer reaches it as files."""

    cleaner: Cleaner
    output: Output
    author_key: AuthorKey | None = None
    eval_below: int | None = None  # A post whose split hash is lower goes to eval.
    train_shards: int = 1
    eval_shards: int = 1
    first_shard: int = 0
    has_other_copy: bool = True  # The records come from files, and not from messages.

    @property
    def _settings(self) -> RecordSettings:
        return self.cleaner.settings.records

    def write_alone(self, block: pa.Table, fingerprints: pa.Table) -> Written:
        """Every file of a judged block that is an increment by itself."""
        characters = pc.sum(pc.utf8_length(blocks.kept(block)["text"]), min_count=0).as_py()
        for_training = round(characters * (1 - self.cleaner.settings.eval_fraction))
        written, parts = self.write_block(0, block, fingerprints, for_training)
        return Written.total([written, *self.write_shards(parts)])

    def write_block(
        self, number: int, block: pa.Table, fingerprints: pa.Table | None, train_characters: int
    ) -> tuple[Written, pa.Table]:
        """Writes a judged block's posts. Also gives them as ids, each with its shard.

        In running text, `train_characters` of the block come before the held-out end.
        """
        settings, ids = self.cleaner.settings, None
        block = post_files.with_hashed_names(block, self.author_key)
        if self._settings.layout != "continuous":
            block, ids = self._encoded(block)
        posts = blocks.kept(block)
        held = None if fingerprints is None else fingerprints_of_kept(block, fingerprints)
        if self._settings.layout == "continuous":
            lengths = pc.utf8_length(posts["text"]).to_numpy().astype(np.int64)
            cuts = (train_characters - lengths.cumsum() + lengths).clip(0, lengths)
            if settings.eval_after:
                cuts = np.where(is_after_eval_date(posts, settings), 0, lengths)
            posts, is_eval = posts.append_column("eval_from", pa.array(cuts)), cuts == 0
        elif settings.eval_after:
            is_eval = is_after_eval_date(posts, settings)
        else:
            usual = int(settings.eval_fraction * 2**64)
            is_eval = split_hashes(held, settings) < (self.eval_below or usual)
        corpus = post_files.to_corpus(posts, is_eval, settings)
        written, parts = self.write_corpus(number, corpus, held, ids)
        dropped = post_files.to_rejects(block, self.has_other_copy, self.author_key)
        rejects = self.write_rejects(number, dropped)
        named = post_files.named_by_notices(block)
        bans = [self.output.write_bans(number, named)] if len(named) else []
        rest = Written(bans, statistics=Statistics.of_raw_posts(posts))
        return Written.total([written, rejects, rest]), parts

    def write_corpus(
        self,
        number: int,
        corpus: pa.Table,
        fingerprints: pa.Table | None,
        ids: Sequences | None = None,
        with_records: bool = True,
    ) -> tuple[Written, pa.Table]:
        """Writes posts and what follows from them. Also gives the parts for `write_shard`."""
        if not len(corpus):
            return Written(), _PARTS.empty_table()
        shards, texts = self.output.write_corpus(number, corpus), corpus["text"]
        if self.cleaner.settings.dedup != "none":
            stored = fingerprint.to_store(fingerprints)
            shards.append(self.output.write_table("fingerprints", number, stored))
        records, parts, changed = [], _PARTS.empty_table(), {}
        if self._settings.layout == "continuous":
            ids, streams = self._running_text(corpus, texts.to_pylist())
            for kind, stream in streams.items():
                if with_records and len(stream):
                    rows = packing.continuous_rows(stream, self._settings)
                    records.append(self._write(kind, number, rows))
        else:
            ids = self.cleaner.tokenizer.encode(texts) if ids is None else ids
            change = "split" if self._settings.long_text == "split" else "truncated"
            changed = {change: int((ids.lengths > packing.room_for_text(self._settings)).sum())}
            if with_records:
                parts = self._parts(ids, texts, pc.equal(corpus["split"], "eval").to_numpy())
        counts = Counts(len(corpus), len(corpus), {}, changed)
        written = Written(shards, counts, Statistics.of_corpus(corpus, ids), len(parts))
        return Written.total([written, *records]), parts

    def write_rejects(self, number: int, rejects: Sequence[Reject]) -> Written:
        if not rejects:
            return Written()
        counts = Counts(len(rejects), 0, Counter(reject["reason"] for reject in rejects))
        shard = self.output.write_rejects(number, rejects)
        return Written([shard], counts, Statistics.of_rejects(rejects))

    def write_shards(self, parts: pa.Table) -> Iterator[Written]:
        for number in parts["partition"].unique().to_pylist():
            yield self.write_shard(number, parts.filter(pc.field("partition") == number))

    def write_shard(self, number: int, table: pa.Table) -> Written:
        """Writes one shard. Its rows depend on which posts it has, not on how they arrived."""
        order, settings = table["order"].to_numpy(), self._settings
        posts = Sequences.from_binary(table["ids"].combine_chunks().take(np.argsort(order)))
        random = np.random.default_rng([settings.random_seed, int(order.min())])
        is_eval = number >= self.train_shards
        batches = (
            batch
            for _ in range(1 if is_eval else settings.dupe_factor)
            for batch in packing.masked_rows(posts, settings, self.cleaner.tokenizer, random)
        )
        kind, number = ("eval", number - self.train_shards) if is_eval else ("train", number)
        written = self._write(kind, self.first_shard + number, batches)
        return replace(written, unwritten=-len(posts))

    def _encoded(self, block: pa.Table) -> tuple[pa.Table, Sequences]:
        """Drops the posts of which the tokenizer leaves nothing, and gives the others' ids."""
        rows = np.flatnonzero(blocks.is_kept(block))
        ids = self.cleaner.tokenizer.encode(block["text"].take(rows))
        is_empty = np.zeros(len(block), bool)
        is_empty[rows] = ids.lengths == 0
        return blocks.drop(block, is_empty, "empty"), ids.take(np.flatnonzero(ids.lengths))

    def _parts(self, posts: Sequences, texts: pa.ChunkedArray, is_eval: np.ndarray) -> pa.Table:
        parts, owners = self._fit(posts, packing.room_for_text(self._settings))
        hashes = text_hashes(texts, self._settings.random_seed)[owners]
        order = mix(hashes + (np.arange(len(owners)) - blocks.run_starts(owners)).view("u8"))
        shards = np.where(
            is_eval[owners], self.train_shards + order % self.eval_shards, order % self.train_shards
        )
        return pa.table(
            {"order": order, "ids": parts.to_binary(), "partition": shards.astype("i4")}
        )

    def _running_text(
        self, corpus: pa.Table, texts: list[str]
    ) -> tuple[Sequences, dict[str, np.ndarray]]:
        """Each post's ids for counting, and the ids of train and of eval in order."""
        tokenizer, cuts = self.cleaner.tokenizer, corpus["eval_from"].to_pylist()
        train = tokenizer.encode([text[:cut] for text, cut in zip(texts, cuts, strict=True)])
        held = tokenizer.encode([text[cut:] for text, cut in zip(texts, cuts, strict=True)])
        # The lines of one file run on. Anything else is a text of its own, and gets an end token.
        files = [each.rpartition(":")[0] for each in corpus["id"].to_pylist()]
        follows = [*files[1:], *files[-1:]]
        ends = np.array(
            [text[-1] != "\n" or a != b for text, a, b in zip(texts, files, follows, strict=True)]
        )
        streams = {
            kind: np.insert(part.values, part.offsets[1:][closed], tokenizer.special.end)
            for kind, part, closed in (
                ("train", train, ends & (held.lengths == 0)),
                ("eval", held, ends & (held.lengths > 0)),
            )
        }
        values = np.concatenate([train.values, held.values])
        return Sequences.from_lengths(values, train.lengths + held.lengths), streams

    def _fit(self, posts: Sequences, room: int) -> tuple[Sequences, np.ndarray]:
        """Parts that fit a row, and for each the post that it comes from."""
        if self._settings.long_text != "split":
            lengths = np.minimum(posts.lengths, room)
            values = posts.values[ranges(posts.offsets[:-1], lengths)]
            return Sequences.from_lengths(values, lengths), np.arange(len(posts))
        cuts = [
            posts.offsets[index] + packing.cuts_to_fit(posts[index], room, self.cleaner.tokenizer)
            for index in np.flatnonzero(posts.lengths > room).tolist()
        ]
        offsets = np.sort(np.concatenate([posts.offsets, *cuts]))
        owners = np.searchsorted(posts.offsets, offsets[:-1], side="right") - 1
        return Sequences(posts.values, offsets), owners

    def _write(self, kind: str, number: int, batches: Iterable[packing.Features]) -> Written:
        fills = np.zeros(self._settings.max_seq_length + 1, np.int64)

        def parts() -> Iterator[tuple[bytes, int, int]]:
            for batch in batches:
                ids = batch["input_ids"]
                used = batch.get("input_mask", np.ones_like(ids, bool)).sum(axis=1, dtype=np.int32)
                fills[:] += np.bincount(used, minlength=len(fills))
                yield to_tfrecords(batch).tobytes(), len(ids), int(used.sum())

        shard = write_shard(self.output.folder, self.output.name(kind, number), parts())
        return Written([shard], statistics=Statistics(fills=fills))
