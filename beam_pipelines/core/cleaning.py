"""Normalizes and filters a raw block, and fingerprints what is left."""

import functools
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core import filters
from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.base.processes import cached_until_release
from beam_pipelines.core.dedup import retweets, rule
from beam_pipelines.core.dedup.fingerprint import fingerprint, keys_and_openings
from beam_pipelines.core.languages import languages_of
from beam_pipelines.core.lexicons import read_lexicon
from beam_pipelines.core.normalizers.identifiers import mask_identifiers
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import (
    Normalizer,
    NormalizerSettings,
)
from beam_pipelines.core.preprocessing import PREPROCESSING_FOLDER as PREPROCESSING
from beam_pipelines.core.preprocessing import Preprocessing, make_normalizer
from beam_pipelines.core.reading import raw_blocks
from beam_pipelines.core.settings import Settings
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer

_LIGHT_LINK = re.compile(r"http(?![A-Za-z:])")


@dataclass(frozen=True)
class Cleaner:
    """Holds what a worker needs to clean a block.

    It is small enough to pickle, since the lexicon and the tokenizer are loaded from files.
    """

    normalizer: NormalizerSettings
    preprocessing: Folder  # The folder that holds preprocessing/.
    settings: Settings
    version: str = ""  # Workers cache what they load, so this must change when the files do.
    has_tokenizer: bool = True  # False while the tokenizer is yet to be learnt.
    has_lexicon: bool = True

    @property
    def tokenizer(self) -> Tokenizer:
        return _load_tokenizer(self.preprocessing, self.version)

    def normalize(self, raws: list[str]) -> list[str]:
        folder = self.preprocessing if self.has_lexicon else None
        return _load_normalizer(self.normalizer, folder, self.version).many(raws)

    def clean(self, block: pa.Table, lines_before: int = 0, is_test_set: bool = False) -> pa.Table:
        """Turns a raw block into a clean one, which has the columns `text` and `duplicate_of`.

        A post that is filtered out stays in the block, with a `reason`. `lines_before` is the
        number of lines of the file that precede the part from which the block was read.
        """
        block = with_ids(block, lines_before)
        # Foreign posts may be most of a stream, so they are dropped before anything is normalized.
        block = filter_by_language(block, self.settings, is_test_set)
        texts = self._normalize_kept(block)
        block = self._filter_by_text(block, texts, is_test_set)
        block = block.append_column("text", pa.array(texts, pa.string()))
        return block.append_column("duplicate_of", pa.nulls(len(block), pa.string()))

    def fingerprints(self, block: pa.Table, is_test_set: bool = False) -> pa.Table:
        """Returns the ranked fingerprints of a block's kept posts, for deduplication.

        Each has its post's `id`, and its `row` in the block. The block is a clean one, or stored
        posts in that shape.
        """
        posts = blocks.kept_records(block)
        texts = posts["text"].to_pylist()
        comparable = comparable_texts(self.normalizer, texts)
        table = fingerprint(comparable, _texts_with_digits(self.normalizer, texts))
        priorities = rule.Priority.EXCLUDED if is_test_set else _copy_priorities(posts, comparable)
        table = rule.with_ranks(
            table, priorities, text_hashes(posts["text"]), posts["created_at"], _tie_breakers(posts)
        )
        table = table.add_column(0, "id", posts["id"])
        return table.append_column("row", pa.array(np.flatnonzero(blocks.is_kept(block))))

    def copy_keys(self, block: pa.Table) -> pa.Table:
        """Returns only `key`, `opening` and `row` of `fingerprints`, for the split and index."""
        rows = np.flatnonzero(blocks.is_kept(block))
        texts = block["text"].take(rows).combine_chunks()
        if not self.normalizer.placeholders:
            texts = comparable_texts(self.normalizer, texts.to_pylist())
        return keys_and_openings(texts).append_column("row", pa.array(rows))

    def _normalize_kept(self, block: pa.Table) -> list[str]:
        """Returns a normalized text for each record, which is empty for the dropped ones."""
        return self.normalize(pc.if_else(blocks.is_kept(block), block["raw"], "").to_pylist())

    def _filter_by_text(self, block: pa.Table, texts: list[str], is_test_set: bool) -> pa.Table:
        counts_tokens = self.has_tokenizer and filters.drops_long_texts(self.settings)
        posts = filters.NormalizedPosts(
            block,
            texts,
            make_comparable=functools.partial(comparable_texts, self.normalizer),
            tokenizer=self.tokenizer if counts_tokens else None,
        )
        text_filters = filters.FOR_TEST_SETS if is_test_set else filters.FOR_POSTS
        for reason, text_filter in text_filters.items():
            is_dropped = text_filter(posts, self.settings)
            if is_dropped is not None:
                block = blocks.drop(block, is_dropped, reason)
        return block


def with_ids(block: pa.Table, lines_before: int) -> pa.Table:
    """Counts a raw block's positions from the start of their file, and gives each post an id."""
    block = blocks.with_column(block, "position", pc.add(block["position"], lines_before))
    return blocks.with_column(block, "id", raw_blocks.post_ids(block))


def filter_by_language(block: pa.Table, settings: Settings, is_test_set: bool = False) -> pa.Table:
    """Fills in each raw post's language, and drops the foreign posts, except in a test set."""
    wanted = () if is_test_set else settings.languages
    block = blocks.with_column(block, "language", languages_of(block, wanted))
    is_foreign = None if is_test_set else filters.is_foreign(block, settings)
    return block if is_foreign is None else blocks.drop(block, is_foreign, "language")


def fingerprints_of(normalizer: NormalizerSettings, texts: list[str]) -> pa.Table:
    """Returns the fingerprints of normalized texts, without ids or ranks."""
    return fingerprint(comparable_texts(normalizer, texts), _texts_with_digits(normalizer, texts))


def comparable_texts(normalizer: NormalizerSettings, texts: list[str]) -> list[str]:
    """Returns normalized texts in the form in which they are compared.

    The profiles `light` and `none` leave a text almost as it is. Such texts go through the `social`
    normalizer here, so that they too are compared by their words.
    """
    if normalizer.profile == "light":
        texts = [_LIGHT_LINK.sub(" <url> ", text) for text in texts]
    elif normalizer.profile != "none":
        return texts
    return _load_normalizer(NormalizerSettings(language=normalizer.language), None, "").many(texts)


def _texts_with_digits(normalizer: NormalizerSettings, texts: list[str]) -> list[str] | None:
    """Returns the texts whose numbers tell posts apart, or None if numbers have been replaced.

    Digits in a link or a handle do not count.
    """
    if normalizer.profile == "none":
        return list(map(mask_identifiers, texts))
    return texts if normalizer.profile == "light" else None


def _copy_priorities(posts: pa.Table, comparable: list[str]) -> np.ndarray:
    """Returns whether each post is an original, a hand-typed retweet or a retweet.

    Among copies, the original is the one that is kept.
    """
    texts = pa.array(comparable, pa.string())
    is_retweet = retweets.are_retweets(texts)
    if "repost_of" in posts.column_names:
        is_retweet = is_retweet | posts["repost_of"].is_valid().to_numpy()
    else:  # These are stored posts.
        is_retweet = is_retweet | posts["is_repost"].fill_null(False).to_numpy()
    others = np.where(
        retweets.are_manual_retweets(texts), rule.Priority.MANUAL_RETWEET, rule.Priority.ORIGINAL
    )
    return np.where(is_retweet, rule.Priority.RETWEET, others)


def _tie_breakers(posts: pa.Table) -> pa.ChunkedArray:
    """Returns a sort key that decides among otherwise equal posts, so that the lowest id stays.

    An id that was made from a post's position is left out, since it depends on the input's order.
    """
    if "raw" not in posts.column_names:
        return posts["id"]
    ids = pc.if_else(pc.equal(posts["id"], raw_blocks.position_ids(posts)), "", posts["id"])
    # The id's length comes first, so that 9 sorts before 10.
    lengths = pc.ascii_lpad(pc.binary_length(ids).cast(pa.string()), 4, "0")
    metadata = posts["author"], posts["language"], pc.binary_join(posts["fields"], "\t")
    return pc.binary_join_element_wise(lengths, ids, *metadata, "\t", null_handling="replace")


@cached_until_release
def _load_normalizer(
    settings: NormalizerSettings, folder: Folder | None, version: str
) -> Normalizer:
    """Loads a normalizer once for each worker. `version` only serves as part of the cache's key."""
    return make_normalizer(settings, read_lexicon(folder / PREPROCESSING) if folder else Lexicon())


@cached_until_release
def _load_tokenizer(folder: Folder, version: str) -> Tokenizer:
    return Preprocessing.read(folder).tokenizer
