"""What the report says of a dataset's contents: its words, its copied posts, and what it dropped.

These are read from a bounded part of the dataset's files whenever the report is written. Nothing of
them is stored, so a post that has been removed leaves no trace.
"""

import contextlib
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import regex

from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.commits import DamagedError, Shard
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.report.statistics import (
    QUOTED_CHARACTERS,
    Clusters,
    value_keys,
)
from beam_pipelines.core.normalizers.identifiers import mask_identifiers
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.reading.columns import METADATA_NAMES, plain_name

ContentT = TypeVar("ContentT")

# The report is written again after each removal, so it reads only so much of each kind of file.
_MOST_FILES = 40
_MOST_BYTES = {"corpus": 8 << 20, "copies": 16 << 20, "rejects": 32 << 20}
_MOST_POSTS = 20_000
_CHARACTERS_READ = 2000

_FEWEST_AUTHORS = 3  # What fewer authors have written is not shown, as it is not learnt either.
_TERMS_SHOWN = 30
_COPIED_POSTS_SHOWN = 10
_EXAMPLES_OF_A_REASON = 3
_EVERYDAY_WORDS = 250  # So many of a language's commonest words say nothing about a topic.
_MASKS = frozenset({"rt", "via", "http", "email", "phone", "iban", "number"})
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]{1,39}+(?!\w)")
_HASHTAG = regex.compile(r"<hashtag> ([^<]{1,100}) </hashtag>|(?<!\w)[#＃](\d*\p{L}\w{0,99})")
_PLACEHOLDER = regex.compile(r"</?\w+>|@\w+|&\w+;")


class CopiedPost(NamedTuple):
    """A post with its copies."""

    id: str
    text: str
    posts: int
    authors: int  # It is 0 where they are not known.
    is_exact: bool  # False if there may be more authors, in files that were not read.


class Example(NamedTuple):
    """A record that was dropped."""

    place: str
    text: str  # It is empty unless the record is a public post.
    detail: str


@dataclass(frozen=True)
class Contents:
    """Reads a dataset's files for the report, each at most once."""

    dataset: Dataset
    normalizer: NormalizerSettings

    @cached_property
    def sample(self) -> pa.Table:
        """Posts from all over the corpus. In a small one they are all its posts."""
        corpus = self._corpus
        return corpus[:: math.ceil(len(corpus) / _MOST_POSTS)] if len(corpus) else corpus

    def words(self, languages: Iterable[str]) -> list[tuple[str, int]]:
        """Returns the commonest words but for everyday ones, and the sample's posts with each."""
        everyday = _MASKS.union(*map(_everyday_words, {*languages, self.normalizer.language, "en"}))
        texts = (_PLACEHOLDER.sub(" ", _HASHTAG.sub(" ", text)) for text in self._texts)
        return self._commonest([set(_WORD.findall(text)) - everyday for text in texts])

    def hashtags(self) -> list[tuple[str, int]]:
        """Returns the commonest hashtags, with spaces where they were split, and their posts."""
        return self._commonest([set(map("".join, _HASHTAG.findall(text))) for text in self._texts])

    def value_names(self, column: str) -> dict[str, str]:
        """Returns the values of a kept column that may be shown, by their `value_keys`."""
        if plain_name(column.removeprefix("raw_")) in METADATA_NAMES:
            return {}
        voices = pc.coalesce(self._corpus["author"], self._corpus["text"])
        posts = pa.table({"value": self._corpus[column].fill_null(""), "voice": voices})
        counts = posts.group_by("value").aggregate([("voice", "count_distinct")])
        values = counts.filter(pc.field("voice_count_distinct") >= _FEWEST_AUTHORS)["value"]
        names = (mask_identifiers(value[:_CHARACTERS_READ])[:80] for value in values.to_pylist())
        return dict(zip(value_keys(values), names, strict=True))

    def most_copied(self, clusters: Clusters) -> list[CopiedPost]:
        largest = heapq.nlargest(_COPIED_POSTS_SHOWN, clusters, key=lambda id: clusters[id][0])
        read = partial(
            post_files.read_parquet, self.dataset.folder, columns=["duplicate_of", "author"]
        )
        tables = [self._corpus.select(["id", "author"])]
        tables += self._read("copies", read) if largest else ()
        authors = defaultdict(list)
        for table in tables:
            rows = table.filter(pc.is_in(table.column(0), pa.array(largest, pa.string())))
            for id, author in zip(*rows.to_pydict().values(), strict=True):
                authors[id].append(author)
        return [
            CopiedPost(
                id,
                text=clusters[id][1],
                posts=clusters[id][0] + 1,
                authors=len(set(authors[id]) - {None}),
                is_exact=len(authors[id]) > clusters[id][0] and all(authors[id]),
            )
            for id in largest
        ]

    def examples(self) -> dict[str, list[Example]]:
        """Returns a few dropped records for each reason."""
        wanted = {
            reason: min(count, _EXAMPLES_OF_A_REASON)
            for reason, count in self.dataset.counts.dropped.items()
        }
        found: dict[str, list[Example]] = {reason: [] for reason in wanted}
        for lines in self._read("rejects", self.dataset.read_shard):
            for reason, count in wanted.items():
                rejects = _rejects_with(reason, lines, count - len(found[reason]))
                found[reason] += map(_example, rejects)
            if all(len(found[reason]) == count for reason, count in wanted.items()):
                break
        return found

    def _read(self, kind: str, read: Callable[[Shard], ContentT]) -> Iterator[ContentT]:
        """Yields what some files of one kind hold. They are spread evenly over the dataset."""
        shards = self.dataset.shards(kind)
        size = sum(shard.size for shard in shards)
        # A block's train and eval files alternate, so an odd step takes some of both.
        step = math.ceil(max(len(shards) / _MOST_FILES, size / _MOST_BYTES[kind])) | 1
        for shard in shards[::step]:
            with contextlib.suppress(DamagedError):  # A lost file only leaves the report poorer.
                yield read(shard)

    @cached_property
    def _corpus(self) -> pa.Table:
        folder, settings = self.dataset.folder, self.dataset.settings
        tables = self._read("corpus", lambda shard: post_files.read_corpus(folder, shard, settings))
        return pa.concat_tables([post_files.corpus_schema(settings).empty_table(), *tables])

    @cached_property
    def _texts(self) -> list[str]:
        texts = pc.utf8_slice_codeunits(self.sample["text"], 0, _CHARACTERS_READ).to_pylist()
        if self.normalizer.profile == "none":
            texts = list(map(mask_identifiers, texts))
        return list(map(str.lower, texts))

    def _commonest(self, terms: Sequence[set[str]]) -> list[tuple[str, int]]:
        """Ranks terms that several authors have used. `terms` has those of each sampled post."""
        authors = self.sample["author"].to_pylist()
        if len(set(authors)) < _FEWEST_AUTHORS:  # In one's own archive, three posts are enough.
            authors = [None] * len(authors)
        counts = Counter(term for of_post in terms for term in of_post)
        ranked = sorted(counts, key=lambda term: (-counts[term], term))[: 10 * _TERMS_SHOWN]
        texts, voices = defaultdict(set), defaultdict(set)
        candidates = set(ranked)
        for of_post, text, author in zip(terms, self._texts, authors, strict=True):
            for term in of_post & candidates:
                texts[term].add(text)
                voices[term].add(author or text)
        shared = (t for t in ranked if min(len(texts[t]), len(voices[t])) >= _FEWEST_AUTHORS)
        return [(term, counts[term]) for term in shared][:_TERMS_SHOWN]


def _everyday_words(language: str) -> set[str]:
    import wordfreq  # It is slow to import.

    if language not in wordfreq.available_languages("small"):
        return set()
    return set(_WORD.findall(" ".join(wordfreq.top_n_list(language, _EVERYDAY_WORDS, "small"))))


def _rejects_with(reason: str, lines: bytes, count: int) -> Iterator[post_files.Reject]:
    """Yields the first rejects of a file that have this reason, and parses no others."""
    mark, end = b'"reason":' + orjson.dumps(reason), 0
    for _ in range(count):
        if (at := lines.find(mark, end)) < 0:
            return
        start, end = lines.rfind(b"\n", 0, at) + 1, lines.find(b"\n", at)
        yield orjson.loads(lines[start:end])


def _example(reject: post_files.Reject) -> Example:
    place = ":".join(str(reject[name]) for name in ("file", "position") if name in reject)
    # A record that could not be parsed may hold anything, so only its place and fault are given.
    if reject["reason"] in post_files.UNPARSED_REASONS:
        return Example(place, "", mask_identifiers(reject.get("detail", "")))
    return Example(place, reject["text"][:QUOTED_CHARACTERS], "")
