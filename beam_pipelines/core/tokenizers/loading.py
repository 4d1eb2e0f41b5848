"""Opens a ready-made tokenizer, so that it gives the ids that transformers would."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import orjson

from beam_pipelines.core.base import hub
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.tokenizers import building
from beam_pipelines.core.tokenizers import sentencepiece_proto as proto
from beam_pipelines.core.tokenizers.tokenizer import JSON_FILE, TOKENIZER_FILES, Tokenizer
from beam_pipelines.errors import UserError

_BPE_FILE = "vocab.json"
_MERGES_FILE = "merges.txt"
_ADDED_TOKENS_FILE = "added_tokens.json"
# Each of these holds a vocabulary. The first that a folder has is the one that is read.
_MAIN_FILES = (*TOKENIZER_FILES, _BPE_FILE, "sentencepiece.bpe.model")
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SETTINGS_FILES = ("config.json", _TOKENIZER_CONFIG, "special_tokens_map.json")
# These are all that is needed of a model on the hub, except for its weights.
SMALL_FILES = (*_MAIN_FILES, _MERGES_FILE, _ADDED_TOKENS_FILE, *_SETTINGS_FILES, "preprocessing/*")

_SUFFIXES = (".txt", ".model", ".json")
_KEYS_BY_ROLE = {
    "padding": ("pad_token",),
    "unknown": ("unk_token",),
    "start": ("cls_token", "bos_token"),
    "end": ("sep_token", "eos_token"),
    "mask": ("mask_token",),
}
# These cut words with code of their own, which their files do not describe.
_CLASSES_WITH_CUSTOM_CODE = ("BertweetTokenizer", "PhobertTokenizer", "BertJapaneseTokenizer")


def names_a_file(name: str) -> bool:
    """True if `name` ends as a tokenizer's file does, and so is no folder or hub name."""
    return name.lower().endswith(_SUFFIXES)


def open_model_files(name: str) -> Folder:
    """Returns the folder called `name`, or one with the small files of that model on the hub."""
    return hub.download(name, SMALL_FILES) if hub.is_hub_name(name) else Folder.at(name)


def load_tokenizer(name: str, mask_token: str | None = None) -> Tokenizer:
    """Opens the tokenizer in a file, in a folder, or of a model on the hub."""
    if names_a_file(name):
        parent, slash, file = name.rpartition("/")
        return load_tokenizer_in(Folder.at(parent or slash or "."), mask_token, file)
    return load_tokenizer_in(open_model_files(name), mask_token)


def load_tokenizer_in(
    folder: Folder, mask_token: str | None = None, file: str | None = None
) -> Tokenizer:
    """Opens the tokenizer in `folder`: that in `file`, or else the first of the usual files."""
    candidates = [file] if file else [f"preprocessing/{JSON_FILE}", *_MAIN_FILES]
    main_file = next(filter(folder.exists, candidates), None)
    if main_file is None:
        raise UserError(
            f"There is no tokenizer at {folder.join(file) if file else folder.path}. Name a "
            "tokenizer.json, a vocab.txt, a vocab.json beside its merges.txt, a SentencePiece "
            ".model, a folder that holds one, or a model on the Hugging Face hub."
        )
    try:
        tokenizer = _TokenizerReader(folder, mask_token).read(main_file)
        if mask_token and mask_token not in tokenizer.pieces:
            raise UserError(f"it has no piece {mask_token!r}, which --mask_token names.")
    except Exception as error:  # tokenizers raises bare Exceptions.
        raise UserError(f"The tokenizer {folder.join(main_file)} cannot be used: {error}") from None
    return tokenizer


@dataclass(frozen=True)
class _TokenizerReader:
    """Reads a vocabulary file, and applies the settings that transformers keeps beside it."""

    folder: Folder
    mask_token: str | None

    def read(self, main_file: str) -> Tokenizer:
        kind = self.settings.get("tokenizer_class")
        if kind in _CLASSES_WITH_CUSTOM_CODE:
            raise UserError(f"it needs the code of transformers' {kind}, which Rondine lacks.")
        content, main_file = self.folder.read(main_file), main_file.lower()
        if main_file.endswith(".model"):
            tokenizer = self._sentencepiece(proto.Model.FromString(content))
        elif main_file == _BPE_FILE:
            tokenizer = building.from_byte_pairs(
                orjson.loads(content),
                self._lines(self.folder.read(_MERGES_FILE)),
                bool(self.settings.get("add_prefix_space")),
                self.special_tokens,
            )
        elif main_file.endswith(".json"):
            return building.from_json(self._with_settings(content), self.special_tokens)
        else:
            tokenizer = building.from_wordpiece(
                self._lines(content), self.special_tokens, **self._bert_settings(with_defaults=True)
            )
        return building.with_added_tokens(tokenizer, self._added_tokens())

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings files, merged. A later file overrides an earlier one."""
        return {key: x for name in _SETTINGS_FILES for key, x in self._json(name).items()}

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The control tokens that the settings spell out, by role."""
        tokens = {}
        for role, keys in _KEYS_BY_ROLE.items():
            if token := next(filter(None, map(self.settings.get, keys)), None):
                tokens[role] = token["content"] if isinstance(token, dict) else token
        if self.mask_token:
            tokens["mask"] = self.mask_token
        return tokens

    def _sentencepiece(self, model: proto.Model) -> Tokenizer:
        kind = str(self.settings.get("tokenizer_class") or self.settings.get("model_type"))
        kind = kind.lower().replace("-", "").partition("tokenizer")[0]
        if kind in building.FAIRSEQ_LAYOUTS:
            return building.from_fairseq(model, kind, self.special_tokens)
        return building.from_sentencepiece(model, self.special_tokens)

    def _bert_settings(self, with_defaults: bool) -> dict[str, Any]:
        """Returns a BertNormalizer's arguments. Defaults need a tokenizer_config.json."""
        keys = {
            "lowercase": "do_lower_case",
            "handle_chinese_chars": "tokenize_chinese_chars",
            "strip_accents": "strip_accents",
        }
        arguments = {name: self.settings[key] for name, key in keys.items() if key in self.settings}
        if with_defaults and self.folder.exists(_TOKENIZER_CONFIG):
            return {"lowercase": True} | arguments
        return arguments

    def _with_settings(self, content: bytes) -> bytes:
        """Returns a tokenizer.json in which the settings beside it hold wherever they disagree."""
        changes = {
            ("normalizer", "BertNormalizer"): self._bert_settings(with_defaults=False),
            ("pre_tokenizer", "ByteLevel"): {
                key: bool(x) for key, x in self.settings.items() if key == "add_prefix_space"
            },
        }
        if not any(changes.values()):
            return content
        values = orjson.loads(content)
        for (step, kind), changed in changes.items():
            if (values.get(step) or {}).get("type") == kind:
                values[step] |= changed
        return orjson.dumps(values)

    def _added_tokens(self) -> dict[str, int]:
        listed = self.settings.get("added_tokens_decoder") or {}
        return self._json(_ADDED_TOKENS_FILE) | {
            token["content"]: int(key) for key, token in listed.items()
        }

    def _json(self, name: str) -> dict[str, Any]:
        if not self.folder.exists(name):
            return {}
        try:
            return dict(orjson.loads(self.folder.read(name).decode("utf-8-sig")))
        except (ValueError, TypeError):
            raise UserError(f"the {name} beside it does not hold a JSON object.") from None

    @staticmethod
    def _lines(content: bytes) -> list[str]:
        lines = content.decode("utf-8-sig").rstrip("\r\n").split("\n")
        return [line.strip(" \t\r") for line in lines]
