"""Finds what must be removed: banned posts, and every record that holds their text.

A ban is a 64-bit key. It stands for an id, an author, a text, or a text's whole or cut-off
retweets. Two files may give different posts one id, so an id is banned by itself only if it was
asked for. For any other post that is removed, the bans are of that id together with that text, and
of references to the id.
"""

import enum
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hashing import splitmix64
from beam_pipelines.core.cleaning import Cleaner, comparable_texts
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.commits import Shard
from beam_pipelines.core.dataset.post_files import author_keys, id_keys
from beam_pipelines.core.dataset.rebuilding import Drops
from beam_pipelines.core.dedup import retweets
from beam_pipelines.core.dedup.fingerprint import fingerprint, prefix_keys
from beam_pipelines.core.dedup.rule import Verdict

_NO_KEYS = np.zeros(0, np.uint64)
# The words that masking leaves in a reject. The post had an identifier there, or that very word.
_MASK_WORDS = re.compile(r"\bhttp\b"), re.compile(r"\b(?:http|email|phone|iban|number)\b")
_ID_IN_A_RECORD = re.compile(r"[\w:/.-]{6,}")
_REJECT_SCHEMA = pa.schema(
    dict.fromkeys(["id", "text", "reason", "duplicate_of", "author"], pa.string())
    | {"removal_keys": pa.list_(pa.uint64())}
)


class BanKind(enum.IntEnum):
    """The kinds of ban that are derived from another key. Stored bans depend on these values."""

    TEXT = 1
    RETWEET = 2
    CUT_RETWEET = 3
    REFERENCE = 4

    def of(self, keys: np.ndarray) -> np.ndarray:
        """Returns the ban of this kind for each key of a text or an id."""
        return splitmix64(keys + np.uint64(self.value))


@dataclass(frozen=True)
class Bans:
    """An immutable set of ban keys."""

    keys: np.ndarray = field(default_factory=_NO_KEYS.copy)  # Sorted.
    paths: frozenset[str] = frozenset()  # The files that they were read from.

    def with_files(self, folder: Folder, shards: Iterable[Shard]) -> Self:
        """Returns these bans and those of the ban files among `shards`. No file is read twice."""
        new = [each for each in shards if each.kind == "removed" and each.path not in self.paths]
        keys = (post_files.read_parquet(folder, shard)["key"].to_numpy() for shard in new)
        return type(self)(self.with_keys(*keys).keys, self.paths | {each.path for each in new})

    def with_keys(self, *more: np.ndarray) -> Self:
        new = self.new_among(np.concatenate([_NO_KEYS, *more]))
        if not len(new):
            return self
        return type(self)(np.insert(self.keys, np.searchsorted(self.keys, new), new), self.paths)

    def contain(self, keys: np.ndarray) -> np.ndarray:
        """True for each key that is banned."""
        if not len(self.keys):
            return np.zeros(len(keys), bool)
        return self.keys.take(np.searchsorted(self.keys, keys), mode="clip") == keys

    def new_among(self, keys: np.ndarray) -> np.ndarray:
        """Returns the distinct keys that are not banned yet, sorted."""
        return np.unique(keys[~self.contain(keys)])


class _TextBans(NamedTuple):
    """The keys that would ban each text itself, its retweets, and its cut-off retweets."""

    exact: np.ndarray
    retweets: np.ndarray
    cut_retweets: np.ndarray
    is_retweet: np.ndarray

    @classmethod
    def of(cls, comparable: list[str]) -> Self:
        if not comparable:
            return cls(_NO_KEYS, _NO_KEYS, _NO_KEYS, np.zeros(0, bool))
        table = fingerprint(comparable)
        keys, openings = table["key"].to_numpy(), table["opening"].to_numpy()
        is_long = pc.list_value_length(table["shingles"]).to_numpy() > 0
        whole_retweets = BanKind.RETWEET.of(keys)
        return cls(
            exact=BanKind.TEXT.of(keys),
            retweets=whole_retweets,
            cut_retweets=np.where(is_long, BanKind.CUT_RETWEET.of(openings), whole_retweets),
            is_retweet=retweets.are_retweets(comparable),
        )

    def with_ids(self, ids: np.ndarray) -> np.ndarray:
        """Returns the bans of each text together with its post's id."""
        return splitmix64(self.exact + ids)

    def of_retweets(self, chosen: np.ndarray) -> np.ndarray:
        return np.concatenate([self.retweets[chosen], self.cut_retweets[chosen]])


def reference_bans(ids: np.ndarray) -> np.ndarray:
    """Returns the bans of the copies, reposts and damaged records that name these ids."""
    return BanKind.REFERENCE.of(ids)


@dataclass
class BanSearch:
    """Adds to `drops` the records that the bans cover, and the further bans that those imply."""

    folder: Folder
    cleaner: Cleaner
    bans: Bans
    drops: Drops = field(default_factory=Drops)
    # True for posts that are not committed yet. A stored post that has a removed one's text, and is
    # no retweet, is somebody else's and stays. A new one may be the removed post under another id.
    is_arriving: bool = False
    matched: set[int] = field(default_factory=set)  # The bans that named a record.

    def run(self, shards: Sequence[Shard]) -> None:
        """Searches the files until no new ban turns up.

        A copy of a copy is found in the third pass.
        """
        while len(self.bans.keys):
            implied = [self._search_corpus(shard) for shard in shards if shard.kind == "corpus"]
            implied += (self._search_rejects(shard) for shard in shards if shard.kind == "rejects")
            new = self.bans.new_among(np.concatenate([_NO_KEYS, *implied]))
            if not len(new):
                return
            self.ban(new)

    def ban(self, keys: np.ndarray) -> None:
        self.drops.bans = np.concatenate([self.drops.bans, self.bans.new_among(keys)])
        self.bans = self.bans.with_keys(keys)

    def _search_corpus(self, shard: Shard) -> np.ndarray:
        """Drops the banned posts of a corpus file, and returns the bans that they imply."""
        posts = post_files.read_parquet(self.folder, shard)
        is_banned = self._have_banned_names(posts)
        is_banned |= self._retweet_banned_texts(posts["text"].combine_chunks())
        rows = np.flatnonzero(is_banned | self.is_arriving)
        texts = _TextBans.of(self._comparable(posts["text"].take(rows).to_pylist()))
        ids = id_keys(posts["id"].take(rows).to_pylist())
        with_ids = texts.with_ids(ids)
        is_banned[rows] |= self.bans.contain(texts.exact) | self.bans.contain(with_ids)
        verdicts = dict.fromkeys(np.flatnonzero(is_banned).tolist(), Verdict("removed", None))
        self.drops.add(shard, posts, verdicts)
        is_original = is_banned[rows] & ~texts.is_retweet
        implied = (
            reference_bans(ids[is_banned[rows]]),
            with_ids[is_banned[rows]],
            texts.exact[is_original],
        )
        return np.concatenate([*implied, texts.of_retweets(is_original)])

    def _search_rejects(self, shard: Shard) -> np.ndarray:
        """Marks the banned rejects of a file for blanking, and returns the bans that they imply."""
        rejects = pa.Table.from_pylist(post_files.read_rejects(self.folder, shard), _REJECT_SCHEMA)
        is_named = self._have_banned_names(rejects)
        is_banned = is_named.copy()
        is_copy = rejects["duplicate_of"].is_valid().to_numpy()
        copies, originals = _rows_and_keys(rejects["duplicate_of"], id_keys)
        is_banned[copies] |= self._refer_to_banned_ids(originals)
        is_post = ~pc.is_in(rejects["reason"], pa.array(post_files.UNPARSED_REASONS)).to_numpy()
        for row in np.flatnonzero(~is_post).tolist():
            names = _ID_IN_A_RECORD.findall(rejects["text"][row].as_py())
            is_banned[row] |= self._refer_to_banned_ids(id_keys(names)).any()

        # Copies follow the post that they name. Other rejects have to be compared by their text,
        # except for those in another language, which may be most of a stream.
        is_foreign = pc.equal(rejects["reason"], "language").to_numpy()
        is_foreign = is_foreign & ~retweets.may_quote(rejects["text"].combine_chunks())
        has_text = is_post & pc.not_equal(rejects["text"], "").to_numpy()
        compared = np.flatnonzero(has_text & (is_banned | ~(is_copy | is_foreign)))
        rows, normalized = self._candidate_texts(rejects["text"], compared)
        texts = _TextBans.of(self._comparable(normalized))
        is_quote = self._retweet_banned_texts(pa.array(normalized, pa.string()))
        is_banned[rows[self.bans.contain(texts.exact) | is_quote]] = True
        self.drops.rejects[shard.path].update(np.flatnonzero(is_banned).tolist())
        ids = id_keys(rejects["id"].filter(is_banned).drop_null().to_pylist())
        with_ids = texts.with_ids(id_keys(rejects["id"].take(rows).fill_null("").to_pylist()))
        is_original = is_named[rows] & ~texts.is_retweet
        implied = (
            reference_bans(ids),
            with_ids[is_banned[rows]],
            texts.exact[is_original & ~is_copy[rows]],
        )
        return np.concatenate([*implied, texts.of_retweets(is_original)])

    def _candidate_texts(
        self, masked: pa.ChunkedArray, rows: np.ndarray
    ) -> tuple[np.ndarray, list[str]]:
        """Undoes the masking of these rows in each possible way, and normalizes the results.

        Returns the row of each candidate, and its text. A row may have several.
        """
        candidates = dict.fromkeys(
            (row, candidate)
            for row, text in zip(rows.tolist(), masked.take(rows).to_pylist(), strict=True)
            for candidate in (text, *(pattern.sub("", text) for pattern in _MASK_WORDS))
            if candidate.strip()
        )
        texts = self.cleaner.normalize([text for _, text in candidates])
        return np.array([row for row, _ in candidates], np.int64), texts

    def _have_banned_names(self, records: pa.Table) -> np.ndarray:
        """True for each record whose id or author, or whose original's id or author, is banned."""
        removal_keys = blocks.to_sequences(records["removal_keys"].fill_null([]))
        named = np.zeros(len(records), bool)
        named[removal_keys.owners[self.bans.contain(reference_bans(removal_keys.values))]] = True
        for rows, keys in (
            _rows_and_keys(records["id"], id_keys),
            _rows_and_keys(records["author"], author_keys),
            (removal_keys.owners, removal_keys.values),
        ):
            is_banned = self.bans.contain(keys)
            named[rows[is_banned]] = True
            self.matched.update(keys[is_banned].tolist())
        return named

    def _refer_to_banned_ids(self, ids: np.ndarray) -> np.ndarray:
        return self.bans.contain(ids) | self.bans.contain(reference_bans(ids))

    def _retweet_banned_texts(self, texts: pa.Array) -> np.ndarray:
        """True for each text that retweets a banned one: whole, cut off, or with a comment."""
        is_retweet = np.zeros(len(texts), bool)
        rows = np.flatnonzero(retweets.may_quote(texts))
        comparable = self._comparable(texts.take(rows).to_pylist())
        part_rows, parts = retweets.quoted_parts(comparable)
        if parts:
            bans = _TextBans.of(parts)
            is_cut = retweets.are_cut(comparable)[part_rows]
            is_banned = self.bans.contain(bans.retweets)
            is_banned |= self.bans.contain(bans.cut_retweets) & is_cut
            # A comment may follow the quoted text, so each prefix of a part is tried too.
            prefixes = prefix_keys(parts)
            is_prefix_banned = self.bans.contain(BanKind.RETWEET.of(prefixes.values))
            is_banned[prefixes.owners[is_prefix_banned]] = True
            is_retweet[rows[part_rows[is_banned]]] = True
        return is_retweet

    def _comparable(self, texts: list[str]) -> list[str]:
        return comparable_texts(self.cleaner.normalizer, texts) if texts else []


def _rows_and_keys(
    names: pa.ChunkedArray, to_keys: Callable[[list[str]], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows whose name is not null, and the keys of those names."""
    return np.flatnonzero(names.is_valid()), to_keys(names.drop_null().to_pylist())
