"""Normalizer, lexicon and tokenizer: what datasets and models share so that ids mean the same."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Self

from beam_pipelines.core.base.files import Folder, checksum_of
from beam_pipelines.core.base.json_files import read_versioned, to_json
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.batch_normalizers import in_batches
from beam_pipelines.core.normalizers.lexicon import LEXICON_FILES, Lexicon
from beam_pipelines.core.normalizers.normalizer import (
    MASK,
    Normalizer,
    NormalizerSettings,
)
from beam_pipelines.core.records.schema import SpecialIds
from beam_pipelines.core.tokenizers.tokenizer import TOKENIZER_FILES, Tokenizer
from beam_pipelines.errors import UserError

FORMAT_VERSION = 2  # Version 1 had no checksums and no `light` profile.
PREPROCESSING_FOLDER = "preprocessing"

PREPROCESSING_SETTINGS = f"{PREPROCESSING_FOLDER}/settings.json"
_RESTORE = "Restore it from a copy, or from a model or dataset that shares it."
_PLAIN = NormalizerSettings("none", "none", lowercase=False)


@dataclass(frozen=True)
class Preprocessing:
    """All that turns raw text into token ids. It is stored in the folder `preprocessing/`."""

    settings: NormalizerSettings
    lexicon: Lexicon
    tokenizer: Tokenizer
    vocab_ceiling: int | None = None  # The tokenizer was learnt or trimmed under this size.
    base_model: str | None = None  # The tokenizer is that of this model on the hub.

    @classmethod
    def plain(cls, tokenizer: Tokenizer) -> Self:
        """Returns one that does not normalize, for records or a model that were made elsewhere."""
        return cls(_PLAIN, Lexicon(), tokenizer)

    @property
    def is_plain(self) -> bool:
        """True if it leaves text as it is, as one made by `plain` does."""
        return self.settings == _PLAIN

    @classmethod
    def read(cls, folder: Folder) -> Self:
        """Reads that of a dataset or model folder, and verifies the checksums of its files."""
        if not folder.exists(PREPROCESSING_SETTINGS):
            raise UserError(
                f"{folder.path} is no dataset or model folder: it lacks {PREPROCESSING_SETTINGS}."
            )
        stored = read_versioned(folder, PREPROCESSING_SETTINGS, FORMAT_VERSION)

        try:
            listed = stored["files"]
            checksums = dict.fromkeys(listed) if stored["format_version"] == 1 else dict(listed)
            special = SpecialIds(**stored["special_ids"])
            settings = NormalizerSettings(**stored["normalizer"])
            ceiling = stored["vocab_ceiling"]
        except (KeyError, TypeError, ValueError):
            raise UserError(
                f"{folder.join(PREPROCESSING_SETTINGS)} is damaged. {_RESTORE}"
            ) from None

        def read(names: Sequence[str]) -> dict[str, bytes]:
            present = (name for name in names if name in checksums)
            return {name: _read_verified(folder, name, checksums[name]) for name in present}

        tokenizer = Tokenizer(read(TOKENIZER_FILES), special)
        lexicon = Lexicon(read(LEXICON_FILES))
        return cls(settings, lexicon, tokenizer, ceiling, stored.get("base_model"))

    @property
    def files(self) -> dict[str, bytes]:
        """The files that `read` needs, by name within the folder. The settings come last."""
        parts = {**self.lexicon.files, **self.tokenizer.files}
        settings = {
            "format_version": FORMAT_VERSION,
            "normalizer": asdict(self.settings),
            "special_ids": asdict(self.tokenizer.special),
            "vocab_ceiling": self.vocab_ceiling,
            "base_model": self.base_model,
            "files": {name: checksum_of(parts[name]) for name in sorted(parts)},
        }
        named = {f"{PREPROCESSING_FOLDER}/{name}": content for name, content in parts.items()}
        return {**named, PREPROCESSING_SETTINGS: to_json(settings)}

    @cached_property
    def normalize(self) -> Normalizer:
        return make_normalizer(self.settings, self.lexicon)

    def encode(self, raw_texts: Sequence[str]) -> Sequences:
        """Returns the ids that training saw for these texts, without start or end tokens."""
        return self.tokenizer.encode(self.normalize.many(raw_texts))

    def encode_with_masks(self, raw_text: str) -> list[int]:
        """Encodes one text as `encode` does, except that each `[MASK]` becomes the mask id."""
        mask = self.tokenizer.special.mask
        if mask is None:
            raise UserError(f"This tokenizer has no mask token, so {MASK} cannot be filled.")
        parts = self.normalize.between_masks(raw_text)
        first, *others = self.tokenizer.encode(self.tokenizer.space_around_masks(parts))
        return [*first.tolist(), *(index for ids in others for index in [mask, *ids.tolist()])]


def make_normalizer(settings: NormalizerSettings, lexicon: Lexicon) -> Normalizer:
    """Returns the normalizer for these settings, with the fastest code that there is for it."""
    return Normalizer(settings, lexicon, in_batches(settings, lexicon))


def may_hold_single_posts(folder: Folder) -> bool:
    """True if the preprocessing has format 1, which stored a word however few posts had it."""
    return bool(
        read_versioned(folder, PREPROCESSING_SETTINGS, FORMAT_VERSION)["format_version"] == 1
    )


def _read_verified(folder: Folder, name: str, checksum: str | None) -> bytes:
    path = f"{PREPROCESSING_FOLDER}/{name}"
    if not folder.exists(path):
        raise UserError(f"{folder.join(path)} is missing. {_RESTORE}")
    content = folder.read(path)
    if checksum not in (None, checksum_of(content)):
        raise UserError(f"{folder.join(path)} is damaged or has been edited. {_RESTORE}")
    return content
