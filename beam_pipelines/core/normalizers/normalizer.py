"""Chooses a normalization profile, and keeps its time and memory in step with the text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.light import LightNormalizer
from beam_pipelines.core.normalizers.patterns import PLACEHOLDERS
from beam_pipelines.core.normalizers.words import LONGEST_WORD, break_overlong_words, chunks

Profile = Literal["social", "light", "alberto", "none"]


MASK = "[MASK]"

_HASHTAG_WITH_MASK = re.compile(r"[#＃](\w*(?:\[MASK\]\w*)+)")


@dataclass(frozen=True)
class NormalizerSettings:
    profile: Profile = "social"
    language: str = "it"
    lowercase: bool = True

    @property
    def splits_hashtags(self) -> bool:
        """Only such a profile needs a lexicon."""
        return self.profile in ("social", "alberto")

    @property
    def placeholders(self) -> tuple[str, ...]:
        """The tags that this profile writes, each of which should be one token."""
        if self.profile == "alberto":
            from beam_pipelines.core.normalizers.alberto import EMOTICON_TAGS

            return PLACEHOLDERS + EMOTICON_TAGS
        return PLACEHOLDERS if self.profile == "social" else ()


@dataclass(frozen=True)
class Normalizer:
    """Call it on one text, or give `many` a few thousand, which is faster."""

    many: Callable[[Sequence[str]], list[str]]

    def __call__(self, text: str) -> str:
        return self.many([text])[0]


def make_normalizer(settings: NormalizerSettings, lexicon: Lexicon) -> Normalizer:
    profile: Callable[[Sequence[str]], list[str]]
    if settings.profile == "none":
        return Normalizer(lambda texts: list(map(str.lower if settings.lowercase else str, texts)))
    if settings.profile == "light":
        return Normalizer(LightNormalizer(settings.lowercase, settings.language))
    # Imported here because each compiles large patterns.
    if settings.profile == "alberto":
        from beam_pipelines.core.normalizers.alberto import AlbertoNormalizer

        profile = AlbertoNormalizer(lexicon)
    else:
        from beam_pipelines.core.normalizers.social import SocialNormalizer

        profile = SocialNormalizer(lexicon, settings.lowercase, settings.language)

    def bounded(texts: Sequence[str]) -> list[str]:
        normalized = profile([text if len(text) <= LONGEST_WORD else "" for text in texts])
        for index, text in enumerate(texts):
            if len(text) > LONGEST_WORD:
                parts = (profile([chunk])[0] for chunk in chunks(break_overlong_words(text)))
                normalized[index] = " ".join(filter(None, parts))
        return normalized

    return Normalizer(bounded)


def normalized_between_masks(
    raw_text: str, settings: NormalizerSettings, normalize: Normalizer
) -> list[str]:
    if not settings.splits_hashtags:
        return normalize.many(raw_text.split(MASK))
    parts = [""]
    for number, piece in enumerate(_HASHTAG_WITH_MASK.split(raw_text)):
        if number % 2:  # Its words are split as those of any hashtag, between one pair of tags.
            tags = normalize.many([x and f"#{x}" for x in piece.split(MASK)])
            words = (x.removeprefix("<hashtag>").removesuffix("</hashtag>") for x in tags)
            first, *others = f"<hashtag> {MASK.join(words)} </hashtag>".split(MASK)
        else:
            first, *others = normalize.many(piece.split(MASK))
        parts[-1:] = [f"{parts[-1]} {first}", *others]
    return [" ".join(part.split()) for part in parts]
