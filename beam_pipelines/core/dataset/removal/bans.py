"""Finds what must go: posts that were removed, and every record that holds their text.

A ban is a 64-bit key. It stands for an id, an author, a text, or its whole or cut-off retweets.
Two files may give different posts one id, so only an id that was asked for is banned by itself.
Of any other post that goes, the bans are of that id with that text, and of references to the id.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hashing import mix
from beam_pipelines.core.cleaning import Cleaner, comparable_texts
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.commits import Shard
from beam_pipelines.core.dataset.post_files import author_keys, id_keys
from beam_pipelines.core.dataset.rebuilding import Drops
from beam_pipelines.core.dedup import retweets
from beam_pipelines.core.dedup.fingerprint import fingerprint, keys_of_beginnings
from beam_pipelines.core.dedup.verdicts import Verdict

_NONE = np.zeros(0, np.uint64)
# What masking left in a reject. A post has a placeholder there, or else that very word.
_STAND_INS = re.compile(r"\bhttp\b"), re.compile(r"\b(?:http|email|phone|iban|number)\b")
_ID_IN_A_RECORD = re.compile(r"[\w:/.-]{6,}")
_REJECT = pa.schema(
    dict.fromkeys(["id", "text", "reason", "duplicate_of", "author"], pa.string())
    | {"removal_keys": pa.list_(pa.uint64())}
)


@dataclass(frozen=True)
class Bans:
    keys: np.ndarray = field(default_factory=_NONE.copy)  # Sorted.
    paths: frozenset[str] = frozenset()  # The files that they were read from.

    def with_files(self, folder: Folder, shards: Iterable[Shard]) -> Self:
        new = [each for each in shards if each.kind == "removed" and each.path not in self.paths]
        keys = (post_files.read_parquet(folder, shard)["key"].to_numpy() for shard in new)
        return type(self)(self.with_keys(*keys).keys, self.paths | {each.path for each in new})

    def with_keys(self, *more: np.ndarray) -> Self:
        if not len(new := self.lacking(np.concatenate([_NONE, *more]))):
            return self
        return type(self)(np.insert(self.keys, np.searchsorted(self.keys, new), new), self.paths)

    def hold(self, keys: np.ndarray) -> np.ndarray:
        if not len(self.keys):
            return np.zeros(len(keys), bool)
        return self.keys.take(np.searchsorted(self.keys, keys), mode="clip") == keys

    def lacking(self, keys: np.ndarray) -> np.ndarray:
        return np.unique(keys[~self.hold(keys)])


class _TextBans(NamedTuple):
    """For each text: the ban of itself, of its retweets, and of those that are cut off."""

    own: np.ndarray
    retweets: np.ndarray
    cut_retweets: np.ndarray
    is_retweet: np.ndarray

    @classmethod
    def of(cls, comparable: list[str]) -> Self:
        if not comparable:
            return cls(_NONE, _NONE, _NONE, np.zeros(0, bool))
        table = fingerprint(comparable)
        keys, openings = table["key"].to_numpy(), table["opening"].to_numpy()
        is_long = pc.list_value_length(table["shingles"]).to_numpy() > 0
        cut_retweets = np.where(is_long, mix(openings + np.uint64(3)), _retweets_of(keys))
        own = mix(keys + np.uint64(1))
        return cls(own, _retweets_of(keys), cut_retweets, retweets.are_retweets(comparable))

    def of_retweets(self, chosen: np.ndarray) -> np.ndarray:
        return np.concatenate([self.retweets[chosen], self.cut_retweets[chosen]])


def references_to(ids: np.ndarray) -> np.ndarray:
    """From the keys of ids, the bans of the copies, reposts and damaged records that name them."""
    return mix(ids + np.uint64(4))


@dataclass
class Search:
    """Adds to `drops` what the bans cover, and the further bans that follow from that."""

    folder: Folder
    cleaner: Cleaner
    bans: Bans
    drops: Drops = field(default_factory=Drops)
    # A stored post that has a removed one's words, and is no retweet, is somebody else's and stays.
    # One that arrives later may be the removed post under another id.
    is_arriving: bool = False
    matched: set[int] = field(default_factory=set)  # The bans that named a record.

    def run(self, shards: Sequence[Shard]) -> None:
        """Goes round until no ban is new: a copy of a copy is found in the third round."""
        while len(self.bans.keys):
            found = [self._in_corpus(shard) for shard in shards if shard.kind == "corpus"]
            found += (self._in_rejects(shard) for shard in shards if shard.kind == "rejects")
            if not len(new := self.bans.lacking(np.concatenate([_NONE, *found]))):
                return
            self.ban(new)

    def ban(self, keys: np.ndarray) -> None:
        self.drops.bans = np.concatenate([self.drops.bans, self.bans.lacking(keys)])
        self.bans = self.bans.with_keys(keys)

    def _in_corpus(self, shard: Shard) -> np.ndarray:
        posts = post_files.read_parquet(self.folder, shard)
        goes = self._are_named(posts)
        goes |= self._retweet_what_is_banned(posts["text"].combine_chunks())
        rows = np.flatnonzero(goes | self.is_arriving)
        texts = _TextBans.of(self._comparable(posts["text"].take(rows).to_pylist()))
        ids = id_keys(posts["id"].take(rows).to_pylist())
        with_ids = mix(texts.own + ids)
        goes[rows] |= self.bans.hold(texts.own) | self.bans.hold(with_ids)
        verdicts = dict.fromkeys(np.flatnonzero(goes).tolist(), Verdict("removed", None))
        self.drops.add(shard, posts, verdicts)
        is_original = goes[rows] & ~texts.is_retweet
        found = references_to(ids[goes[rows]]), with_ids[goes[rows]], texts.own[is_original]
        return np.concatenate([*found, texts.of_retweets(is_original)])

    def _in_rejects(self, shard: Shard) -> np.ndarray:
        rejects = pa.Table.from_pylist(post_files.read_rejects(self.folder, shard), _REJECT)
        is_named, is_copy = self._are_named(rejects), rejects["duplicate_of"].is_valid().to_numpy()
        goes, (copies, sources) = is_named.copy(), _keyed(rejects["duplicate_of"], id_keys)
        goes[copies] |= self._refer_to_what_is_banned(sources)
        is_post = ~pc.is_in(rejects["reason"], pa.array(post_files.NO_POSTS)).to_numpy()
        for row in np.flatnonzero(~is_post).tolist():
            names = _ID_IN_A_RECORD.findall(rejects["text"][row].as_py())
            goes[row] |= self._refer_to_what_is_banned(id_keys(names)).any()

        # Copies follow the post that they name. Other rejects have to be compared by their text,
        # but for those of another language, which may be most of a stream.
        is_foreign = pc.equal(rejects["reason"], "language").to_numpy()
        is_foreign = is_foreign & ~retweets.may_quote(rejects["text"].combine_chunks())
        has_text = is_post & pc.not_equal(rejects["text"], "").to_numpy()
        compared = np.flatnonzero(has_text & (goes | ~(is_copy | is_foreign)))
        rows, normalized = self._readings(rejects["text"], compared)
        texts = _TextBans.of(self._comparable(normalized))
        is_quote = self._retweet_what_is_banned(pa.array(normalized, pa.string()))
        goes[rows[self.bans.hold(texts.own) | is_quote]] = True
        self.drops.rejects[shard.path].update(np.flatnonzero(goes).tolist())
        ids = id_keys(rejects["id"].filter(goes).drop_null().to_pylist())
        with_ids = mix(texts.own + id_keys(rejects["id"].take(rows).fill_null("").to_pylist()))
        is_original = is_named[rows] & ~texts.is_retweet
        found = references_to(ids), with_ids[goes[rows]], texts.own[is_original & ~is_copy[rows]]
        return np.concatenate([*found, texts.of_retweets(is_original)])

    def _readings(self, masked: pa.ChunkedArray, rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Rows, some more than once, and the normalized texts that their posts may have had."""
        readings = dict.fromkeys(
            (row, reading)
            for row, text in zip(rows.tolist(), masked.take(rows).to_pylist(), strict=True)
            for reading in (text, *(each.sub("", text) for each in _STAND_INS))
            if reading.strip()
        )
        texts = self.cleaner.normalize([text for _, text in readings])
        return np.array([row for row, _ in readings], np.int64), texts

    def _are_named(self, records: pa.Table) -> np.ndarray:
        """By their id, their author, or the post or author that they retweet."""
        others = blocks.to_sequences(records["removal_keys"].fill_null([]))
        named = np.zeros(len(records), bool)
        named[others.owners[self.bans.hold(references_to(others.values))]] = True
        for owners, keys in (
            _keyed(records["id"], id_keys),
            _keyed(records["author"], author_keys),
            (others.owners, others.values),
        ):
            held = self.bans.hold(keys)
            named[owners[held]] = True
            self.matched.update(keys[held].tolist())
        return named

    def _refer_to_what_is_banned(self, ids: np.ndarray) -> np.ndarray:
        return self.bans.hold(ids) | self.bans.hold(references_to(ids))

    def _retweet_what_is_banned(self, texts: pa.Array) -> np.ndarray:
        """Whole, cut off, or with a comment on either side."""
        rows, found = np.flatnonzero(retweets.may_quote(texts)), np.zeros(len(texts), bool)
        comparable = self._comparable(texts.take(rows).to_pylist())
        places, parts = retweets.quoted_parts(comparable)
        if parts:
            bans, beginnings = _TextBans.of(parts), keys_of_beginnings(parts)
            held = self.bans.hold(bans.cut_retweets) & retweets.are_cut(comparable)[places]
            held |= self.bans.hold(bans.retweets)
            held[beginnings.owners[self.bans.hold(_retweets_of(beginnings.values))]] = True
            found[rows[places[held]]] = True
        return found

    def _comparable(self, texts: list[str]) -> list[str]:
        return comparable_texts(self.cleaner.normalizer, texts) if texts else []


def _retweets_of(keys: np.ndarray) -> np.ndarray:
    return mix(keys + np.uint64(2))


def _keyed(
    names: pa.ChunkedArray, to_keys: Callable[[list[str]], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have a name, and its key."""
    return np.flatnonzero(names.is_valid()), to_keys(names.drop_null().to_pylist())
