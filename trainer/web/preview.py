"""Previews how rondine-prepare would read, normalize and tokenize the first posts of files."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

from more_itertools import interleave_longest

from beam_pipelines.core.base import blocks
from beam_pipelines.core.cleaning import filter_by_language
from beam_pipelines.core.languages import main_language
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import Normalizer, NormalizerSettings
from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.core.options.preprocessing import (
    PreprocessingPlan,
    TokenizerFlags,
    settle_preprocessing,
)
from beam_pipelines.core.options.settings import dataset_settings, read_settings
from beam_pipelines.core.reading.find_files import describe_skipped, expand_file, split_own_flags
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.listing import list_files
from beam_pipelines.core.reading.open_table import open_table
from beam_pipelines.core.reading.posts import NO_FILES, Post, ReadSettings, Reject
from beam_pipelines.core.reading.raw_blocks import to_blocks
from beam_pipelines.core.settings import Settings
from beam_pipelines.core.tokenizers.term_counts import WordCounts
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer
from beam_pipelines.errors import UserError

# The preview reads a sample of this size, and learns a vocabulary from it if one is needed.
_SAMPLE_FILES = 5
_SAMPLE_POSTS = 1000
_SAMPLE_CHARACTERS = 60_000
_SAMPLE_VOCAB_SIZE = 4000

# It shows this much of the sample.
_SHOWN_POSTS = 5
_SHOWN_CHARACTERS = 300

# A tar is read to its end to list it, and a published tokenizer takes seconds to open.
_look_into_cached = functools.lru_cache(maxsize=2 * _SAMPLE_FILES)(expand_file)
_settle_preprocessing_cached = functools.lru_cache(maxsize=1)(settle_preprocessing)


class PreviewRow(NamedTuple):
    raw: str
    normalized: str
    pieces: list[str]


@dataclass(frozen=True)
class Preview:
    """What was found in the sample. templates/preview.html shows it."""

    files: list[str]
    rejects: list[tuple[str, Reject]]  # Each is paired with the name of its file.
    post_count: int
    foreign_count: int  # This many of the posts are in none of the languages to keep.
    rows: list[PreviewRow] = field(default_factory=list)
    is_estimate: bool = False  # True if the real vocabulary will be learnt from all the posts.


def preview(options: PrepareOptions) -> Preview:
    """Returns the preview for a command's options, whose paths must be absolute."""
    plan = _preprocessing_plan(options)
    settings = dataset_settings(options, plan.normalizer)
    files = _first_files(options.input)
    records = _read_sample(files, read_settings(options, settings))
    posts = [
        record
        for record in interleave_longest(*records)
        if isinstance(record, Post) and record.text.strip()
    ]
    kept = _in_wanted_languages(posts, settings)
    counted = Preview(
        files=[file.name for file in files],
        rejects=[
            (file.name, record)
            for file, of_file in zip(files, records, strict=True)
            for record in of_file
            if isinstance(record, Reject)
        ],
        post_count=len(posts),
        foreign_count=len(posts) - len(kept),
    )
    if not kept:
        return counted

    if plan.finds_language and plan.learns_lexicon:
        tagged = [(post.text, post.language) for post in kept]
        plan = plan.with_language(main_language(tagged, settings.languages))
    if plan.reused:
        normalize, tokenizer = plan.reused.normalize, plan.reused.tokenizer
    else:
        normalize = _normalizer_without_corpus(plan.normalizer)
        tokenizer = _build_tokenizer(plan, [normalize(post.text) for post in kept])
    rows = [_preview_row(post.text, normalize, tokenizer) for post in kept[:_SHOWN_POSTS]]
    return replace(counted, rows=rows, is_estimate=_learns_vocabulary(plan))


def column_names(paths: Sequence[Path], encoding: str = "utf-8") -> list[str]:
    """Returns the columns of the files that a preview reads. One without a name has its number.

    Where the first row may or may not be a header, its cells are offered too.
    """
    names = []
    for file in _first_files(paths):
        with contextlib.suppress(UserError):  # The preview, or the job, says why.
            header = open_table([file], ReadSettings(encoding=encoding)).header()
            names += [*header.possible_names, *header.names]
    return list(dict.fromkeys(names))


def _first_files(paths: Sequence[str | Path]) -> list[InputFile]:
    """Returns a few files of posts, taken from each of the paths in turn."""
    files = interleave_longest(*(_files_in(str(path)) for path in paths))
    return list(islice(files, _SAMPLE_FILES))


def _files_in(pattern: str) -> Iterator[InputFile]:
    """Yields the same files as `find_files`, but opens only as many as are asked for."""
    path, own_flags = split_own_flags(pattern)
    listed = list_files(path)
    skipped = list(listed.skipped)
    has_files = False
    for file in listed.files:
        contents = _look_into_cached(file, is_named=file.path == path)
        skipped += contents.skipped
        has_files = has_files or bool(contents.files)
        yield from (replace(each, own_flags=own_flags) for each in contents.files)
    if not has_files:
        why = f" {describe_skipped(skipped)}" if skipped else ""
        raise UserError(f"{Path(path).name} holds no file of posts.{why}", code=NO_FILES)


def _read_sample(files: list[InputFile], settings: ReadSettings) -> list[list[Post | Reject]]:
    """Returns the first records of each file. The files get equal shares of the sample."""
    records_by_file = []
    for file in files:
        records: list[Post | Reject] = []
        characters_left = _SAMPLE_CHARACTERS // len(files)
        for record in islice(file.posts(settings), _SAMPLE_POSTS // len(files)):
            records.append(record._replace(text=record.text[:characters_left]))
            characters_left -= len(record.text)
            if characters_left <= 0:
                break
        records_by_file.append(records)
    return records_by_file


def _in_wanted_languages(posts: list[Post], settings: Settings) -> list[Post]:
    """Returns the posts that pass the language filter."""
    if not (settings.languages and posts):
        return posts
    [block] = to_blocks(("", post) for post in posts)  # The sample is smaller than a block.
    return list(compress(posts, blocks.is_kept(filter_by_language(block, settings))))


def _preprocessing_plan(options: PrepareOptions) -> PreprocessingPlan:
    """Returns the command's plan. It is cached unless it comes from a folder, which may change."""
    if Path(options.base_model or "").is_absolute():
        return settle_preprocessing(options)
    # With only these flags as the key, choosing another file does not open the tokenizer again.
    key_flags = ("base_model", "tokenizer", "profile", "language", "vocab_size")
    key = PrepareOptions(output="any", **{flag: getattr(options, flag) for flag in key_flags})
    return replace(_settle_preprocessing_cached(key), flags=TokenizerFlags.from_options(options))


@functools.lru_cache(maxsize=3)
def _normalizer_without_corpus(settings: NormalizerSettings) -> Normalizer:
    """It is cached, because a language's word list is slow to load."""
    options = PrepareOptions(output="any", **vars(settings))
    return settle_preprocessing(options).normalizer_without_corpus()


def _learns_vocabulary(plan: PreprocessingPlan) -> bool:
    """True if the tokenizer is neither ready-made nor one of characters."""
    return not (plan.tokenizer or plan.flags.tokenizer)


def _build_tokenizer(plan: PreprocessingPlan, texts: list[str]) -> Tokenizer:
    """Learns or fits the plan's tokenizer, with the normalized sample as its corpus."""

    def count(by_character: bool) -> WordCounts:
        text = " ".join(texts)
        counts = Counter(f"{text}…" if by_character else text.split())  # A cut post ends in "…".
        # The sample is too small to leave out rare words, so all are marked as shared by posts.
        return WordCounts((term, uses, True) for term, uses in counts.items())

    if _learns_vocabulary(plan) and not plan.flags.vocab_size:
        plan = replace(plan, flags=replace(plan.flags, vocab_size=_SAMPLE_VOCAB_SIZE))
    return plan.build(Lexicon(), count).tokenizer


def _preview_row(text: str, normalize: Normalizer, tokenizer: Tokenizer) -> PreviewRow:
    raw = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"
    normalized = normalize(raw)
    [ids] = tokenizer.encode([normalized])
    return PreviewRow(raw, normalized, [_readable_piece(tokenizer, token_id) for token_id in ids])


def _readable_piece(tokenizer: Tokenizer, token_id: int) -> str:
    """Returns a token for people to read. GPT-2's `Ġun` becomes `▁un`, and its `Ã¨` becomes `è`."""
    piece, text = tokenizer.pieces[token_id], tokenizer.decode([token_id])
    is_readable = piece.startswith(("▁", "##")) or piece == text or not text
    return piece if is_readable else text.replace(" ", "▁")
