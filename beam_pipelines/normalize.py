"""rondine-normalize: the pipelines' normalizer, as a filter."""

import functools
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TYPE_CHECKING

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.options import cli
from beam_pipelines.core.options.flags import NormalizerOptions
from beam_pipelines.core.reading import read_posts, streams
from beam_pipelines.core.reading.posts import (
    MAX_RECORD_CHARACTERS,
    NO_FIELD,
    Fields,
    FormatError,
    Post,
    ReadSettings,
    is_decoded,
)
from beam_pipelines.errors import UserError

if TYPE_CHECKING:
    from beam_pipelines.core.normalizers.normalizer import Normalizer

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
    """Each text as a dataset made with these options would hold it."""
    return chain.from_iterable(_normalized(options, _batches(texts)))


def _normalized(options: NormalizeOptions, batches: Iterable[list[str]]) -> Iterator[list[str]]:
    """A pipe may give few lines at first, so the language is judged again as their number grows."""
    from beam_pipelines.core.languages import SAMPLE_POSTS, main_language

    normalizer_for = functools.lru_cache(1)(lambda it: _normalizer(replace(options, language=it)))
    language, sample, judged = options.language, list[str](), 0
    needs_none = options.profile == "none" or (options.profile == "light" and not options.lowercase)
    is_given = options.language or options.preprocessing or needs_none
    normalizer_for(language if is_given else "none")  # Wrong flags are refused before any text.
    for texts in batches:
        if not is_given and judged < SAMPLE_POSTS:
            sample += texts
            if len(sample) >= 2 * judged:
                language, judged = main_language([(text, None) for text in sample]), len(sample)
        yield normalizer_for(language).many(texts)


def _normalizer(options: NormalizeOptions) -> "Normalizer":
    from beam_pipelines.core.normalizers.lexicon import Lexicon
    from beam_pipelines.core.normalizers.normalizer import make_normalizer
    from beam_pipelines.core.options.settings import normalizer_settings
    from beam_pipelines.core.preprocessing import Preprocessing

    if options.preprocessing:
        stored = Preprocessing.read(Folder.at(options.preprocessing))
        normalizer_settings(options, stored.settings, options.preprocessing)
        return stored.normalize
    settings = normalizer_settings(options)
    lexicon = Lexicon.build(settings.language, ()) if settings.splits_hashtags else Lexicon()
    return make_normalizer(settings, lexicon)


def _filter(options: NormalizeOptions) -> None:
    if options.text_field and not options.input:
        raise UserError("--text_field names a column of --input. Standard input is read by line.")
    batches = (
        _batches(_posts(options, options.input)) if options.input else _lines(options.encoding)
    )
    for texts in _normalized(options, batches):
        # Some profiles keep a post's line breaks.
        lines = [" ".join(text.splitlines()) for text in texts] if options.input else texts
        sys.stdout.buffer.write("\n".join([*lines, ""]).encode())
        sys.stdout.buffer.flush()


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    rest = iter(texts)
    return iter(lambda: list(islice(rest, _TEXTS_AT_ONCE)), [])


def _posts(options: NormalizeOptions, path: str) -> Iterator[str]:
    from beam_pipelines.core.reading.find_files import describe, find_files

    settings = ReadSettings(Fields(options.text_field, NO_FIELD, NO_FIELD), options.encoding)
    found, skipped = find_files(path), Counter[str]()
    if found.skipped:
        print(describe(found.skipped), file=sys.stderr)
    for file in found.files:
        count, unreadable, cause = 0, 0, ""
        for record in file.posts(settings):
            count += 1
            if isinstance(record, Post):
                yield record.text
            else:
                skipped[record.reason] += 1
                if record.reason in read_posts.UNREADABLE_REASONS:
                    unreadable, cause = unreadable + 1, cause or record.detail
        read_posts.check_unreadable(file.shown, count, unreadable, cause)
    if skipped:
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in skipped.items())
        print(f"Skipped in {path}: {reasons}.", file=sys.stderr)


def _lines(encoding: str) -> Iterator[list[str]]:
    """Never waits to fill a batch, since the other end may be a person, or `tail -f`."""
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
    cli.run(NormalizeOptions, _filter)


if __name__ == "__main__":
    main()
