"""The first posts of some files as rondine-prepare would read, normalize and tokenize them."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from beam_pipelines.core.languages import languages_of, main_language
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import (
    Normalizer,
    NormalizerSettings,
    make_normalizer,
)
from beam_pipelines.core.options import settings as flag_settings
from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.core.options.preprocessing import Given, build_preprocessing, given_by
from beam_pipelines.core.reading.find_files import describe, look_into
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.listing import list_files
from beam_pipelines.core.reading.posts import NO_FIELD, Fields, Post, ReadSettings, Reject
from beam_pipelines.core.tokenizers.term_counts import WordCounts
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer
from beam_pipelines.errors import UserError

_SHOWN_POSTS, _SHOWN_CHARACTERS = 5, 300
_SAMPLE_FILES, _SAMPLE_POSTS, _SAMPLE_CHARACTERS = 5, 1000, 60_000
_SAMPLE_VOCABULARY = 4000

# A tar is read to its end to list it, and a published tokenizer takes seconds to open.
_looked_into = functools.lru_cache(maxsize=2 * _SAMPLE_FILES)(look_into)
_given_by_the_hub = functools.lru_cache(maxsize=1)(given_by)


class Sample(NamedTuple):
    raw: str
    normalized: str
    pieces: list[str]


@dataclass(frozen=True)
class Preview:
    files: list[str]
    rejects: list[tuple[str, Reject]]  # Each with the name of its file.
    posts: int
    foreign: int  # Of those, in no language that is to be kept.
    samples: list[Sample] = field(default_factory=list)
    is_estimate: bool = False  # The real vocabulary will be learnt from all the posts.


def preview(options: PrepareOptions) -> Preview:
    """The paths in `options` are absolute."""
    given = _given(options)
    normalizer = given.normalizer
    settings = flag_settings.dataset_settings(options, normalizer)
    files = _first_files(options.input)
    reading = flag_settings.read_settings(options, settings)
    by_file = [list(_first_records(file, reading, len(files))) for file in files]
    rejects = [
        (file.name, record)
        for file, records in zip(files, by_file, strict=True)
        for record in records
        if isinstance(record, Reject)
    ]
    in_turn = chain.from_iterable(zip_longest(*by_file))
    posts = [each for each in in_turn if isinstance(each, Post) and each.text.strip()]
    kept = _in_languages(posts, settings.languages)
    found = Preview([file.name for file in files], rejects, len(posts), len(posts) - len(kept))
    if not kept:
        return found

    if given.preprocessing:
        normalize, tokenizer = given.preprocessing.normalize, given.preprocessing.tokenizer
    else:
        if not options.language and normalizer.splits_hashtags:
            tagged = [(each.text, each.language) for each in kept]
            normalizer = replace(normalizer, language=main_language(tagged, settings.languages))
        normalize = _normalizer(normalizer)
        texts = [normalize(each.text) for each in kept]
        tokenizer = _tokenizer(options, normalizer, given.tokenizer, texts)
    samples = []
    for text in (each.text for each in kept[:_SHOWN_POSTS]):
        cut = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"
        [ids] = tokenizer.encode([normalized := normalize(cut)])
        samples.append(Sample(cut, normalized, [_spelling(tokenizer, index) for index in ids]))
    return replace(found, samples=samples, is_estimate=not (given.tokenizer or options.tokenizer))


def column_names(paths: Sequence[Path], encoding: str = "utf-8") -> list[str]:
    """Of the first files together. A column without a name has its number."""
    names = (name for file in _first_files(paths) for name in _columns(file, encoding))
    return list(dict.fromkeys(names))


def _columns(file: InputFile, encoding: str) -> list[str]:
    with file.open() as opened, contextlib.suppress(pa.ArrowException):
        if opened.read(4) == b"PAR1":
            return pq.read_schema(opened).names
    for text in (None, "1", "2", "3"):  # Where the text's is unclear, any column will do.
        settings = ReadSettings(Fields(text, NO_FIELD, NO_FIELD), encoding, whole_rows=True)
        with contextlib.suppress(UserError):
            rows = [each.record for each in islice(file.posts(settings), 20) if each.record]
            names = [name for row in rows for name in row]
            if text and rows and all(map(str.isdecimal, names)):  # Its first row may be a header.
                return [cell for cell in rows[0].values() if str(cell).isalpha()] + names
            return names
    return []


def _first_files(paths: Sequence[str | Path]) -> list[InputFile]:
    def within(path: str) -> Iterator[InputFile]:
        listed, count = list_files(path), 0
        skipped = list(listed.skipped)
        for found in (_looked_into(file, file.path == path) for file in listed.files):
            count, skipped = count + len(found.files), skipped + found.skipped
            yield from found.files
        if not count:
            why = f" {describe(skipped)}" if skipped else ""
            raise UserError(f"{Path(path).name} holds no file of posts.{why}")

    in_turn = chain.from_iterable(zip_longest(*(within(str(path)) for path in paths)))
    return list(islice(filter(None, in_turn), _SAMPLE_FILES))


def _first_records(file: InputFile, reading: ReadSettings, files: int) -> Iterator[Post | Reject]:
    left = _SAMPLE_CHARACTERS // files
    for record in islice(file.posts(reading), _SAMPLE_POSTS // files):
        yield record._replace(text=record.text[:left])
        if (left := left - len(record.text)) <= 0:
            return


def _in_languages(posts: list[Post], wanted: tuple[str, ...]) -> list[Post]:
    if not (wanted and posts):
        return posts
    columns = {"raw": [x.text for x in posts], "language": [x.language for x in posts]}
    columns["reason"] = [None] * len(posts)
    block = pa.table({name: pa.array(cells, pa.string()) for name, cells in columns.items()})
    codes = languages_of(block, wanted).to_pylist()
    return [post for post, code in zip(posts, codes, strict=True) if code in (*wanted, None)]


def _given(options: PrepareOptions) -> Given:
    if Path(options.base_model or "").is_absolute():  # A folder may change.
        return given_by(options, None)
    decisive = ("base_model", "tokenizer", "profile", "language", "vocab_size")
    flags = {flag: getattr(options, flag) for flag in decisive}
    return _given_by_the_hub(PrepareOptions(output="any", **flags), None)


@functools.lru_cache(maxsize=3)
def _normalizer(normalizer: NormalizerSettings) -> Normalizer:
    lexicon = Lexicon.build(normalizer.language, {}) if normalizer.splits_hashtags else Lexicon()
    return make_normalizer(normalizer, lexicon)


def _tokenizer(
    options: PrepareOptions,
    normalizer: NormalizerSettings,
    given: Tokenizer | None,
    texts: list[str],
) -> Tokenizer:
    def count(by_character: bool) -> WordCounts:
        text = " ".join(texts)
        counts = Counter(f"{text}…" if by_character else text.split())
        return WordCounts((term, uses, True) for term, uses in counts.items())

    if not (given or options.tokenizer or options.vocab_size):
        options = replace(options, vocab_size=_SAMPLE_VOCABULARY)
    return build_preprocessing(options, normalizer, Lexicon(), given, count).tokenizer


def _spelling(tokenizer: Tokenizer, index: int) -> str:
    """GPT-2 spells its pieces in stand-ins for bytes: `Ġun` is `▁un`, and `Ã¨` is `è`."""
    piece, text = tokenizer.pieces[index], tokenizer.decode([index])
    is_readable = piece.startswith(("▁", "##")) or piece == text or not text
    return piece if is_readable else text.replace(" ", "▁")
