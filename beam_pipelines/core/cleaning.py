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
from beam_pipelines.core.dedup.fingerprint import fingerprint, keys_of
from beam_pipelines.core.languages import languages_of
from beam_pipelines.core.normalizers.identifiers import mask_identifiers
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import (
    Normalizer,
    NormalizerSettings,
    make_normalizer,
)
from beam_pipelines.core.preprocessing import FOLDER as PREPROCESSING
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.settings import Settings
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer

_LIGHT_LINK = re.compile(r"http(?![A-Za-z:])")


@dataclass(frozen=True)
class Cleaner:
    """Everything a worker needs to clean a block. Lexicon and tokenizer reach it as files."""

    normalizer: NormalizerSettings
    preprocessing: Folder  # It holds preprocessing/.
    settings: Settings
    version: str = ""  # Workers keep what they load, so this changes when the folder does.
    has_tokenizer: bool = True  # Else it is yet to be learnt.

    @property
    def tokenizer(self) -> Tokenizer:
        return _tokenizer(self.preprocessing, self.version)

    def normalize(self, raws: list[str]) -> list[str]:
        return _normalizer(self.normalizer, self.preprocessing, self.version).many(raws)

    def clean(self, block: pa.Table, lines_before: int = 0, is_test_set: bool = False) -> pa.Table:
        """Adds `text` and `duplicate_of`, fills in ids, and gives reasons to what is filtered."""
        block = blocks.with_column(block, "position", pc.add(block["position"], lines_before))
        is_notice = pc.equal(block["reason"], "delete_notice").fill_null(False)
        ids = pc.if_else(is_notice, block["id"], pc.coalesce(block["id"], _places(block)))
        block = blocks.with_column(block, "id", ids)
        wanted = () if is_test_set else self.settings.languages
        block = blocks.with_column(block, "language", languages_of(block, wanted))

        posts = filters.Posts(
            block,
            self.normalize,
            functools.partial(comparable_texts, self.normalizer),
            lambda: self.tokenizer if self.has_tokenizer else None,
        )
        for reason, test in (filters.FOR_TEST_SETS if is_test_set else filters.FOR_POSTS).items():
            if (goes := test(posts, self.settings)) is not None:
                posts.block = blocks.drop(posts.block, goes, reason)
        block = posts.block.append_column("text", pa.array(posts.texts, pa.string()))
        return block.append_column("duplicate_of", pa.nulls(len(block), pa.string()))

    def fingerprints(self, block: pa.Table, is_test_set: bool = False) -> pa.Table:
        """Of a clean block's kept posts, or of stored ones: ranked, with `id` and `row`."""
        posts = blocks.kept(block)
        texts = posts["text"].to_pylist()
        comparable = comparable_texts(self.normalizer, texts)
        table = fingerprint(comparable, _with_digits(self.normalizer, texts))
        standings = rule.EXCLUDED if is_test_set else _standings(posts, comparable)
        table = rule.ranked(
            table, standings, text_hashes(posts["text"]), posts["created_at"], _ties(posts)
        )
        table = table.add_column(0, "id", posts["id"])
        return table.append_column("row", pa.array(np.flatnonzero(blocks.is_kept(block))))

    def keys(self, block: pa.Table) -> pa.Table:
        """As much of `fingerprints` as the split needs, where no posts are compared."""
        rows = np.flatnonzero(blocks.is_kept(block))
        texts = block["text"].take(rows).combine_chunks()
        if not self.normalizer.placeholders:
            texts = comparable_texts(self.normalizer, texts.to_pylist())
        return pa.table({"key": keys_of(texts), "row": rows})


def fingerprints_of(normalizer: NormalizerSettings, texts: list[str]) -> pa.Table:
    """For normalized texts alone, with no rank."""
    return fingerprint(comparable_texts(normalizer, texts), _with_digits(normalizer, texts))


def comparable_texts(normalizer: NormalizerSettings, texts: list[str]) -> list[str]:
    """Text that was left alone is still compared by its words."""
    if normalizer.profile == "light":
        texts = [_LIGHT_LINK.sub(" <url> ", text) for text in texts]
    elif normalizer.profile != "none":
        return texts
    return _normalizer(NormalizerSettings(language=normalizer.language), None, "").many(texts)


def _with_digits(normalizer: NormalizerSettings, texts: list[str]) -> list[str] | None:
    """Numbers count where they stay in the text, but not those in a link or a handle."""
    if normalizer.profile == "none":
        return list(map(mask_identifiers, texts))
    return texts if normalizer.profile == "light" else None


def _standings(posts: pa.Table, comparable: list[str]) -> np.ndarray:
    texts = pa.array(comparable, pa.string())
    is_retweet = retweets.are_retweets(texts)
    if "repost_of" in posts.column_names:
        is_retweet = is_retweet | posts["repost_of"].is_valid().to_numpy()
    others = np.where(retweets.give_credit(texts), rule.HAND_TYPED, rule.ORIGINAL)
    return np.where(is_retweet, rule.RETWEET, others)


def _ties(posts: pa.Table) -> pa.ChunkedArray:
    """Of equal posts, the lowest id stays. One made from a post's place would follow the order."""
    if "raw" not in posts.column_names:
        return posts["id"]
    ids = pc.if_else(pc.equal(posts["id"], _places(posts)), "", posts["id"])
    lengths = pc.ascii_lpad(pc.binary_length(ids).cast(pa.string()), 4, "0")  # So 9 is before 10.
    rest = posts["author"], posts["language"], pc.binary_join(posts["fields"], "\t")
    return pc.binary_join_element_wise(lengths, ids, *rest, "\t", null_handling="replace")


def _places(block: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(block["file"], block["position"].cast(pa.string()), ":")


@cached_until_release
def _normalizer(settings: NormalizerSettings, folder: Folder | None, version: str) -> Normalizer:
    return make_normalizer(settings, Lexicon.read(folder / PREPROCESSING) if folder else Lexicon())


@cached_until_release
def _tokenizer(folder: Folder, version: str) -> Tokenizer:
    return Preprocessing.read(folder).tokenizer
