"""Finds the records that bans cover, and the further bans that follow from taking those out.

Deleting a post bans that post and its retweets, and not its words. Two files may give different
posts one id, so a post that leaves is banned by its id together with its text.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hashing import splitmix64, text_hashes
from beam_pipelines.core.cleaning import Cleaner, comparable_texts
from beam_pipelines.core.dataset import stored_blocks
from beam_pipelines.core.dataset.admission import find_copies
from beam_pipelines.core.dataset.commits import Shard, read_shard
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.key_index import find_rows, probes_of
from beam_pipelines.core.dataset.post_files import id_keys, is_exclusion
from beam_pipelines.core.dataset.rebuilding import Drops
from beam_pipelines.core.dataset.removal.bans import (
    BanKind,
    Bans,
    ban_rows,
    join_bans,
    read_bans,
    version_times,
)
from beam_pipelines.core.dataset.stored_blocks import BlockFiles, Place, StoredBlock
from beam_pipelines.core.dedup import retweets
from beam_pipelines.core.dedup.fingerprint import fingerprint, prefix_keys
from beam_pipelines.core.dedup.rule import Verdict

_NOT_SPELLING = r"<[^ <>]+>|[\s\pP]"  # Placeholders, white space and punctuation.


class PostKeys(NamedTuple):
    """The keys from which the bans of some records are derived. Each array has one a record."""

    ids: np.ndarray
    texts: np.ndarray
    openings: np.ndarray
    # A hash of the text without its spaces, which another lexicon would put in other places.
    spellings: np.ndarray
    is_long: np.ndarray  # True if it is long enough to be recognized when it is cut off.
    is_retweet: np.ndarray
    is_manual_retweet: np.ndarray

    @classmethod
    def of(cls, records: pa.Table, cleaner: Cleaner) -> Self:
        comparable = comparable_texts(cleaner.normalizer, records["text"].to_pylist())
        texts, table = pa.array(comparable, pa.string()), fingerprint(comparable)
        keys = table["key"].to_numpy()
        spelt = pc.replace_substring_regex(pc.utf8_lower(texts), _NOT_SPELLING, "")
        return cls(
            ids=id_keys(records["id"].fill_null("")),
            texts=keys,
            openings=table["opening"].to_numpy(),
            spellings=np.where(pc.equal(spelt, ""), keys, text_hashes(spelt)),
            is_long=pc.list_value_length(table["shingles"]).to_numpy() > 0,
            is_retweet=retweets.are_retweets(texts) | _are_reposts(records),
            is_manual_retweet=retweets.are_manual_retweets(texts),
        )

    @property
    def posts(self) -> np.ndarray:
        """The ban of each id together with its text."""
        return splitmix64(BanKind.SPELLING.of(self.spellings) + self.ids)

    def bans_of_posts(self) -> pa.Table:
        return ban_rows(self.posts, probes_of(self.ids))

    def bans_of_words(self) -> pa.Table:
        keys = BanKind.TEXT.of(self.texts), BanKind.SPELLING.of(self.spellings)
        return ban_rows(np.concatenate(keys), np.tile(probes_of(self.openings), 2))

    def bans_of_retweets(self) -> pa.Table:
        cut = BanKind.CUT_RETWEET.of(self.openings[self.is_long])
        openings = np.concatenate([self.openings, self.openings[self.is_long]])
        return ban_rows(np.concatenate([BanKind.RETWEET.of(self.texts), cut]), probes_of(openings))

    def select(self, chosen: np.ndarray) -> Self:
        return type(self)(*(values[chosen] for values in self))


class Matches(NamedTuple):
    """For each of some records, whether it has been removed, or is an edited post's old text."""

    is_removed: np.ndarray
    is_edited: np.ndarray
    only_quotes: np.ndarray  # True if it is removed for no other reason than the words it quotes.


def ids_in_files(records: pa.Table) -> pa.ChunkedArray:
    """Returns FILE#ID for each record, which names it even if another file uses its id."""
    return pc.binary_join_element_wise(records["source_file"], records["id"], "#")


def match(records: pa.Table, bans: Bans, cleaner: Cleaner, is_arriving: bool) -> Matches:
    """Compares records with bans.

    A stored post that has banned words and is no retweet is somebody else's, and stays. One that
    `is_arriving` may be the removed post under another id.
    """
    keys, places = PostKeys.of(records, cleaner), records["place"].to_numpy()
    is_removed = bans.contain(keys.posts)
    is_removed |= bans.contain(splitmix64(BanKind.TEXT.of(keys.texts) + keys.ids))  # Format 2's.
    names = stored_blocks.name_keys(records)
    for rows, named in (*names, stored_blocks.rows_and_id_keys(ids_in_files(records))):
        is_removed[rows[bans.contain(named)]] = True
    referring, referred = stored_blocks.rows_and_removal_keys(records)
    is_removed[referring[bans.contain(BanKind.REFERENCE.of(referred))]] = True

    has_banned_words = bans.contain(BanKind.TEXT.of(keys.texts))
    has_banned_words |= bans.contain(BanKind.SPELLING.of(keys.spellings))
    has_banned_words &= pc.not_equal(records["text"], "").to_numpy()
    is_removed |= has_banned_words & (is_arriving | (places != Place.CORPUS))

    # A repost names its original. Any other retweet is taken to be of the post that it repeats.
    copies, originals = stored_blocks.rows_and_id_keys(records["duplicate_of"])
    is_typed = (keys.is_retweet | keys.is_manual_retweet) & ~_are_reposts(records)
    follows = bans.contain(BanKind.RETWEETED_COPY.of(originals)) & is_typed[copies]
    quotes = _quote_banned_texts(records, bans, cleaner)
    quotes[copies[follows]] = True

    is_edited = bans.supersede(BanKind.VERSION.of(keys.ids), version_times(records["edited_at"]))
    reposted_at = version_times(records["created_at"])[referring]
    is_earlier = bans.supersede(BanKind.VERSION.of(referred), reposted_at)
    is_damaged = (places == Place.REJECTS) & pc.equal(records["text"], "").to_numpy()
    is_edited[referring[is_earlier & (_are_reposts(records) | is_damaged)[referring]]] = True
    only_quotes = quotes & ~is_removed & ~is_edited
    is_removed |= quotes
    return Matches(is_removed, is_edited & ~is_removed, only_quotes)


def implied_bans(records: pa.Table, is_edited: np.ndarray, cleaner: Cleaner) -> pa.Table:
    """Returns the bans that follow when these records leave. An edited post's id stays in use."""
    keys, has_id = PostKeys.of(records, cleaner), records["id"].is_valid().to_numpy()
    removed = keys.select(has_id & ~is_edited)
    originals = keys.select(~keys.is_retweet & pc.not_equal(records["text"], "").to_numpy())
    # Its copies may credit somebody just as it does, and are then no retweets of it.
    plain_originals = originals.ids[~originals.is_manual_retweet]
    return join_bans(
        [
            removed.bans_of_posts(),
            BanKind.REFERENCE.rows(removed.ids),
            BanKind.ORPHAN.rows(keys.ids[is_edited]),
            BanKind.RETWEETED_COPY.rows(plain_originals),
            originals.bans_of_retweets(),
        ]
    )


@dataclass
class BanSearch:
    """Adds to `drops` the records that the bans cover, and notes the bans that those imply."""

    folder: Folder
    cleaner: Cleaner
    bans: Bans
    drops: Drops = field(default_factory=Drops)
    is_arriving: bool = False  # True for posts that are not committed yet.
    stored: Sequence[Shard] = ()  # For such posts, the files that the dataset has.
    new_bans: pa.Table = field(default_factory=lambda: join_bans([]))
    matched: set[int] = field(default_factory=set)  # The keys of the names of what was found.
    # The records that a round has found to quote banned words and to name an account, by block.
    _quoting: dict[str, pa.Table] = field(default_factory=dict)

    def run(self, blocks: Sequence[BlockFiles], among: pa.Table | None = None) -> None:
        """Searches the blocks until no further ban turns up.

        The search begins with the records that the index lists for the bans in `among`, or else
        with all. Their retweets are found in a second round, and reposts of those in a third.
        """
        followed = Bans()
        while len(self.bans) and (among is None or len(among)):
            found = list(self._search_all(blocks, among))
            implied = join_bans(found)
            among = implied.filter(~followed.contain(implied["key"].to_numpy()))
            followed = followed.with_rows(among)
            self.ban(among)

    def find_excluded(self, shards: Sequence[Shard]) -> None:
        """Drops the posts and copies that match a test set among the files. It reads them all."""
        found, test_sets = Drops(), list(filter(is_exclusion, shards))
        find_copies(self.folder, self.cleaner, shards, test_sets, found, with_copies=True)
        ids = []
        for files in BlockFiles.among(shards):
            if rows := sorted(found.of(files.stem)):
                self.drops.add(files.stem, dict.fromkeys(rows, Verdict("excluded", None)))
                block = files.read(self.folder, self.cleaner.settings)
                ids += block.records(self.cleaner, np.array(rows))["id"].to_pylist()
        self.ban(BanKind.REFERENCE.rows(id_keys(ids)))

    def ban(self, rows: pa.Table) -> None:
        new = join_bans([rows.filter(~self.bans.contain(rows["key"].to_numpy()))])
        self.new_bans, self.bans = join_bans([self.new_bans, new]), self.bans.with_rows(new)

    def _search_all(
        self, blocks: Sequence[BlockFiles], among: pa.Table | None
    ) -> Iterator[pa.Table]:
        probes = None if among is None else np.unique(among["probe"].drop_null().to_numpy())
        for files in blocks:
            rows, index = None, files.of_kind("index")
            if probes is not None and index:
                rows = find_rows(read_shard(self.folder, index), probes)
            if rows is None or len(rows):
                yield self._search(files.stem, files.read(self.folder, self.cleaner.settings), rows)
        if self._quoting:
            yield from self._search_quoting(blocks)

    def _search_quoting(self, blocks: Sequence[BlockFiles]) -> Iterator[pa.Table]:
        """Drops the retweets of banned words, unless the account that one names still has them."""
        quoting, self._quoting = self._quoting, {}
        all_blocks = [*blocks, *BlockFiles.among(self.stored)]
        authors = self._authors_of_same_words(pa.concat_tables(quoting.values()), all_blocks)
        for stem, records in quoting.items():
            texts = PostKeys.of(records, self.cleaner).texts.tolist()
            retweeters = records["author"].to_pylist()
            leaves = np.ones(len(records), bool)
            indices, names = stored_blocks.rows_and_removal_keys(records)
            for index, name in zip(indices.tolist(), names.tolist(), strict=True):
                # One of the names is the retweeter's own.
                if authors[name, texts[index]] - {retweeters[index]}:
                    leaves[index] = False
            leaving = records.filter(leaves)
            self.drops.add(
                stem, dict.fromkeys(leaving["row"].to_pylist(), Verdict("removed", None))
            )
            yield implied_bans(leaving, np.zeros(len(leaving), bool), self.cleaner)

    def _authors_of_same_words(
        self, quoting: pa.Table, blocks: Sequence[BlockFiles]
    ) -> defaultdict[tuple[int, int], set[str]]:
        """Finds the posts that stay and that these may retweet.

        It returns their authors, by the key of each of a post's names and that of its text.
        """
        openings = np.unique(probes_of(PostKeys.of(quoting, self.cleaner).openings))
        names = np.unique(probes_of(stored_blocks.rows_and_removal_keys(quoting)[1]))
        authors = defaultdict(set)
        for files in blocks:
            shard = files.of_kind("index")
            index = read_shard(self.folder, shard) if shard else b""
            rows = np.intersect1d(find_rows(index, openings), find_rows(index, names))
            if not len(rows):
                continue
            posts = files.read(self.folder, self.cleaner.settings).records(self.cleaner, rows)
            matches = match(posts, self.bans, self.cleaner, self.is_arriving)
            keys, hashed = PostKeys.of(posts, self.cleaner), posts["author"].to_pylist()
            stays = ~(matches.is_removed | matches.is_edited | keys.is_retweet)
            stays &= ~keys.is_manual_retweet
            for indices, name_keys in stored_blocks.name_keys(posts):
                for at, name in zip(indices.tolist(), name_keys.tolist(), strict=True):
                    if stays[at]:
                        authors[name, int(keys.texts[at])].add(hashed[at])
        return authors

    def _search(self, stem: str, block: StoredBlock, rows: np.ndarray | None) -> pa.Table:
        """Drops the banned records among a block's rows, and returns the bans that they imply."""
        records = block.records(self.cleaner, rows, all_texts=rows is not None)
        matches = match(records, self.bans, self.cleaner, self.is_arriving)
        rows = records["row"].to_numpy()
        names_accounts = pc.list_value_length(records["removal_keys"]).fill_null(0).to_numpy() > 0
        is_undecided = matches.only_quotes & names_accounts
        if is_undecided.any():
            self._quoting[stem] = records.filter(is_undecided)
        removed, edited = (
            np.unique(rows[matches.is_removed & ~is_undecided]),
            np.unique(rows[matches.is_edited]),
        )
        self.drops.add(stem, dict.fromkeys(removed.tolist(), Verdict("removed", None)))
        self.drops.add(stem, dict.fromkeys(edited.tolist(), Verdict("edited", None)))

        copies, originals = stored_blocks.rows_and_id_keys(records["duplicate_of"])
        is_orphan = self.bans.have_taken(originals)
        is_orphan &= records["place"].to_numpy()[copies] == Place.COPIES
        self.drops.orphans[stem].update(rows[copies[is_orphan]].tolist())

        if not (len(removed) or len(edited)):
            return join_bans([])
        leaving = block.records(self.cleaner, np.union1d(removed, edited), all_texts=True)
        for _, keys in stored_blocks.name_keys(leaving):
            self.matched.update(keys.tolist())
        return implied_bans(leaving, ~np.isin(leaving["row"].to_numpy(), removed), self.cleaner)


def find_due(dataset: Dataset, cleaner: Cleaner, bans: Bans) -> BanSearch:
    """Finds the records whose removal is due, given all the dataset's `bans`. It writes nothing."""
    folder, shards = dataset.folder, dataset.data_files
    search = BanSearch(folder, cleaner, bans)
    if "excluded" in dataset.due:
        search.find_excluded(shards)
    unsettled = (each for each in dataset.increments if each.arrived > dataset.settled)
    due = [read_bans(folder, shard) for each in unsettled for shard in each.of_kind("removed")]
    search.run(BlockFiles.among(shards), among=join_bans([*due, search.new_bans]))
    return search


def _are_reposts(records: pa.Table) -> np.ndarray:
    return records["is_repost"].fill_null(False).to_numpy()


def _quote_banned_texts(records: pa.Table, bans: Bans, cleaner: Cleaner) -> np.ndarray:
    """True for each record that retweets a banned text: whole, cut off, or with a comment."""
    is_retweet = np.zeros(len(records), bool)
    quoting, parts, is_cut = stored_blocks.quoted_texts(records, cleaner)
    if not parts:
        return is_retweet
    table = fingerprint(parts)
    is_long = pc.list_value_length(table["shingles"]).to_numpy() > 0
    is_banned = bans.contain(BanKind.RETWEET.of(table["key"].to_numpy()))
    is_banned |= (
        bans.contain(BanKind.CUT_RETWEET.of(table["opening"].to_numpy())) & is_cut & is_long
    )
    # A comment may follow the quoted text, so each prefix of a part is tried too.
    prefixes = prefix_keys(parts)
    is_banned[prefixes.owners[bans.contain(BanKind.RETWEET.of(prefixes.values))]] = True
    is_retweet[quoting[is_banned]] = True
    return is_retweet
