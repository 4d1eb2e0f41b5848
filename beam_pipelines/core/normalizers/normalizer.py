"""Runs the chosen normalization profile, in time and memory that are linear in the text."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal

from .lexicon import Lexicon
from .light import LightNormalizer
from .patterns import PLACEHOLDERS, TAG_BY_EMOTICON
from .words import MAX_WORD_LENGTH, break_overlong_words, split_into_chunks

Profile = Literal["social", "light", "alberto", "none"]
NormalizeBatch = Callable[[Sequence[str]], list[str]]

MASK = "[MASK]"

_CHARACTERS_PER_BATCH = 1 << 20
_HASHTAG_WITH_MASK = re.compile(r"[#＃](\w*(?:\[MASK\]\w*)+)")


@dataclass(frozen=True)
class NormalizerSettings:
    """How a text is normalized. These are stored with every dataset and model."""

    profile: Profile = "social"
    language: str = "it"
    lowercase: bool = True

    @property
    def splits_hashtags(self) -> bool:
        """True for the profiles that need a lexicon."""
        return self.profile in ("social", "alberto")

    @property
    def placeholders(self) -> tuple[str, ...]:
        """The tags that this profile writes, each of which should be one token."""
        if self.profile == "alberto":
            return (*PLACEHOLDERS, *sorted(set(TAG_BY_EMOTICON.values())))
        return PLACEHOLDERS if self.profile == "social" else ()


class Normalizer:
    """Normalizes raw text. Call it on one text, or give `many` a few thousand, which is faster.

    `implementation` stands in for the profile's own code, and must give the same results. Rondine
    itself makes normalizers with `core.preprocessing.make_normalizer`, which passes a faster one.
    """

    def __init__(
        self,
        settings: NormalizerSettings,
        lexicon: Lexicon,
        implementation: NormalizeBatch | None = None,
    ) -> None:
        self._settings = settings
        self._normalize = implementation or _implementation(settings, lexicon)

    def __call__(self, text: str) -> str:
        return self.many([text])[0]

    def many(self, texts: Sequence[str]) -> list[str]:
        if self._settings.profile in ("light", "none"):  # These take linear time on any text.
            return self._normalize(texts)
        if max(map(len, texts), default=0) <= MAX_WORD_LENGTH:
            return self._normalize(texts)
        chunks = [list(split_into_chunks(break_overlong_words(text))) for text in texts]
        done = chain.from_iterable(map(self._normalize, _batches(chain.from_iterable(chunks))))
        return [" ".join(filter(None, islice(done, len(each)))) for each in chunks]

    def between_masks(self, text: str) -> list[str]:
        """Returns the normalized parts of a raw text that lie around each `[MASK]`."""
        if not self._settings.splits_hashtags:
            return self.many(text.split(MASK))
        parts = [""]
        for index, piece in enumerate(_HASHTAG_WITH_MASK.split(text)):
            is_hashtag = index % 2 == 1
            if is_hashtag:
                first, *others = self._hashtag_with_masks(piece).split(MASK)
            else:
                first, *others = self.many(piece.split(MASK))
            parts[-1] += f" {first}"
            parts += others
        return [" ".join(part.split()) for part in parts]

    def _hashtag_with_masks(self, body: str) -> str:
        """Splits the text around the masks as any hashtag is split, within one pair of tags."""
        hashtags = self.many([f"#{part}" if part else "" for part in body.split(MASK)])
        words = (x.removeprefix("<hashtag>").removesuffix("</hashtag>") for x in hashtags)
        return f"<hashtag> {MASK.join(words)} </hashtag>"


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Groups texts into batches that are long enough to be quick, but take little memory."""
    batch, characters = [], 0
    for text in texts:
        batch.append(text)
        characters += len(text)
        if characters > _CHARACTERS_PER_BATCH:
            yield batch
            batch, characters = [], 0
    yield batch


def _implementation(settings: NormalizerSettings, lexicon: Lexicon) -> NormalizeBatch:
    if settings.profile == "none":
        return lambda texts: list(map(str.lower if settings.lowercase else str, texts))
    if settings.profile == "light":
        return LightNormalizer(settings.lowercase, settings.language)
    # The other two compile large patterns as they are imported.
    if settings.profile == "alberto":
        from .alberto import AlbertoNormalizer

        return AlbertoNormalizer(lexicon)
    from .social import SocialNormalizer

    return SocialNormalizer(lexicon, settings.lowercase, settings.language)
