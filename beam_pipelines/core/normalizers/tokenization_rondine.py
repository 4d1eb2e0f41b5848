"""A tokenizer for transformers that first normalizes text, as the model's training texts were.

It runs in an export, beside copies of the other modules of this folder. Rondine never imports it.
"""

import json
import os
from typing import Any

import tokenizers
import transformers

from .lexicon import Lexicon
from .normalizer import MASK, Normalizer, NormalizerSettings

# It is not called tokenizer.json, which transformers would fall back on without trust_remote_code.
_FILE = "rondine_tokenizer.json"

if int(transformers.__version__.partition(".")[0]) < 5:
    raise ImportError("This tokenizer needs transformers 5 or later.")


class RondineTokenizer(transformers.PreTrainedTokenizerFast):
    """Reads one file, which holds the normalizer's settings, the lexicon and a tokenizer.json."""

    vocab_files_names = {"parts_file": _FILE}  # noqa: RUF012

    def __init__(self, parts_file: str, **settings: Any) -> None:
        with open(parts_file, encoding="utf-8") as file:
            self._parts = json.load(file)
        self._normalize: Normalizer | None = None
        backend = tokenizers.Tokenizer.from_str(self._parts.pop("tokenizer"))
        super().__init__(**settings | {"tokenizer_object": backend})

    def normalized(self, text: Any) -> Any:
        """Normalizes a text, or each text in a list or a pair. A mask stays as it is."""
        mask = None if self.split_special_tokens else self.special_tokens_map.get("mask_token")

        def is_plain(each: Any) -> bool:
            return isinstance(each, str) and not (mask and mask in each)

        if not isinstance(text, str):
            if text and all(map(is_plain, text)):  # A batch is far quicker.
                return type(text)(self._normalizer.many(text))
            return text and type(text)(map(self.normalized, text))
        if is_plain(text):
            return self._normalizer(text)
        parts = self._normalizer.between_masks(text.replace(str(mask), MASK))
        return f" {mask} ".join(parts).strip()

    @property
    def _normalizer(self) -> Normalizer:
        if self._normalize is None:
            settings = NormalizerSettings(**self._parts["normalizer"])
            files = {name: lines.encode() for name, lines in self._parts["lexicon"].items()}
            self._normalize = Normalizer(settings, Lexicon(files))
        return self._normalize

    def _encode_plus(self, text: Any, text_pair: Any = None, **flags: Any) -> Any:
        """Every way of encoding comes through here."""
        return super()._encode_plus(self.normalized(text), self.normalized(text_pair), **flags)

    def _save_pretrained(
        self, save_directory: str, file_names: tuple[str, ...], **_: Any
    ) -> tuple[str, ...]:
        path = os.path.join(save_directory, _FILE)
        with open(path, "w", encoding="utf-8") as file:
            json.dump(self._parts | {"tokenizer": self.backend_tokenizer.to_str()}, file)
        return (*file_names, path)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the normalizer, which cannot be pickled and is soon made again."""
        return vars(self) | {"_normalize": None}
