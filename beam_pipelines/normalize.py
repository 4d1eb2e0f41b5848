"""rondine-normalize: runs the pipelines' normalizer as a Unix filter."""

import functools
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from more_itertools import chunked

from beam_pipelines.core.base.console import say
from beam_pipelines.core.options import cli
from beam_pipelines.core.options.flags import NormalizerOptions
from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.posts import (
    MAX_RECORD_CHARACTERS,
    NO_FIELD,
    Fields,
    FormatError,
    ReadSettings,
    is_decoded,
)
from beam_pipelines.errors import UserError

__all__ = ["NormalizeOptions", "normalize"]

_TEXTS_AT_ONCE = 8192


@dataclass(frozen=True, kw_only=True)
class NormalizeOptions(NormalizerOptions):
    """Normalizes standard input to standard output, one line for each line.

    echo 'Che bello #buongiornoitalia' | rondine-normalize
    """

    input: str | None = cli.option(
        "Files that rondine-prepare reads, to take instead: one line for each post.",
        None,
    )
    text_field: str | None = cli.option("The column or key of --input that holds the text.", None)


def normalize(options: NormalizeOptions, texts: Iterable[str]) -> Iterator[str]:
    """Yields each text as a dataset made with these options would hold it."""
    return chain.from_iterable(_normalize_batches(options, chunked(texts, _TEXTS_AT_ONCE)))


def _normalize_batches(
    options: NormalizeOptions, batches: Iterable[list[str]]
) -> Iterator[list[str]]:
    """Yields each batch, normalized for the language of the texts so far if no flag gives one.

    A pipe may give few lines at first, so the language is detected again whenever their number
    has doubled.
    """
    # These are slow to load, and --help does without them.
    from beam_pipelines.core.languages import SAMPLE_POSTS, main_language
    from beam_pipelines.core.options.preprocessing import settle_preprocessing

    plan = settle_preprocessing(options)  # This refuses wrong flags before any text is read.
    normalizer_for = functools.lru_cache(1)(
        lambda language: plan.with_language(language).normalizer_without_corpus()
    )
    ignores_language = options.profile == "light" and not options.lowercase
    detects_language = plan.finds_language and not ignores_language
    language = plan.normalizer.language
    sample: list[str] = []
    size_at_last_detection = 0
    for texts in batches:
        if detects_language and size_at_last_detection < SAMPLE_POSTS:
            sample += texts
            if len(sample) >= 2 * size_at_last_detection:
                language = main_language([(text, None) for text in sample])
                size_at_last_detection = len(sample)
        yield normalizer_for(language).many(texts)


def _run(options: NormalizeOptions) -> None:
    if options.text_field and not options.input:
        raise UserError("--text_field names a column of --input. Standard input is read by line.")
    batches: Iterable[list[str]]
    if options.input:
        batches = chunked(_texts_in_files(options, options.input), _TEXTS_AT_ONCE)
    else:
        batches = _lines_of_stdin(options.encoding)
    for texts in _normalize_batches(options, batches):
        # Some profiles keep a post's line breaks.
        lines = [" ".join(text.splitlines()) for text in texts] if options.input else texts
        sys.stdout.buffer.write("\n".join([*lines, ""]).encode())
        sys.stdout.buffer.flush()


def _texts_in_files(options: NormalizeOptions, path: str) -> Iterator[str]:
    """Yields the text of each post, and at the end says how many records were no posts."""
    from beam_pipelines.core.reading.open_table import open_table  # It loads Arrow.

    settings = ReadSettings(Fields(options.text_field, NO_FIELD, NO_FIELD), options.encoding)
    skipped: Counter[str] = Counter()
    table = open_table(path, settings)
    if columns := table.describe():
        say(columns)
    for row in table.rows():
        if row.reason:
            skipped[row.reason] += 1
        else:
            yield row.text
    if skipped:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in skipped.items())
        say(f"Skipped in {path}: {reasons}.")


def _lines_of_stdin(encoding: str) -> Iterator[list[str]]:
    """Yields the lines as they arrive, since the other end may be a person, or `tail -f`."""
    text = streams.decode(iter(lambda: os.read(0, 1 << 20), b""), encoding)
    try:
        for lines in streams.line_blocks(text):
            if not all(map(is_decoded, lines)):
                raise FormatError(f"not {encoding}; set --encoding")
            if len(lines[0]) > MAX_RECORD_CHARACTERS:
                raise FormatError(f"a line is over {MAX_RECORD_CHARACTERS:,} characters long")
            yield [line.removeprefix("\ufeff").rstrip("\r\n") for line in lines]
    except FormatError as error:
        raise UserError(f"The input: {error}.") from None


def main() -> None:
    cli.run(NormalizeOptions, _run)


if __name__ == "__main__":
    main()
