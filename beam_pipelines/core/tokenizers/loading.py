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

_BPE_FILE, _MERGES, _ADDED = "vocab.json", "merges.txt", "added_tokens.json"
_MAIN_FILES = (*TOKENIZER_FILES, _BPE_FILE, "sentencepiece.bpe.model")  # The first one counts.
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SETTINGS_FILES = ("config.json", _TOKENIZER_CONFIG, "special_tokens_map.json")
# All that is needed of a model on the hub, but its weights.
SMALL_FILES = (*_MAIN_FILES, _MERGES, _ADDED, *_SETTINGS_FILES, "preprocessing/*")

_SUFFIXES = (".txt", ".model", ".json")
_ROLES = {
    "padding": ("pad_token",),
    "unknown": ("unk_token",),
    "start": ("cls_token", "bos_token"),
    "end": ("sep_token", "eos_token"),
    "mask": ("mask_token",),
}
# These cut words with code of their own, which their files do not describe.
_OWN_CODE = ("BertweetTokenizer", "PhobertTokenizer", "BertJapaneseTokenizer")


def names_a_file(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def model_files(name: str) -> Folder:
    """The folder itself, or the small files of a model on the hub."""
    return hub.download(name, SMALL_FILES) if hub.is_hub_name(name) else Folder.at(name)


def import_tokenizer(name: str, mask_token: str | None = None) -> Tokenizer:
    """`name` is a file, a folder that holds one, or a hub name."""
    if names_a_file(name):
        parent, slash, file = name.rpartition("/")
        return tokenizer_in(Folder.at(parent or slash or "."), mask_token, file)
    return tokenizer_in(model_files(name), mask_token)


def tokenizer_in(
    folder: Folder, mask_token: str | None = None, file: str | None = None
) -> Tokenizer:
    ours = (f"preprocessing/{JSON_FILE}",)
    main = next(filter(folder.exists, [file] if file else (*ours, *_MAIN_FILES)), None)
    if main is None:
        raise UserError(
            f"There is no tokenizer at {folder.join(file) if file else folder.path}. Name a "
            "tokenizer.json, a vocab.txt, a vocab.json beside its merges.txt, a SentencePiece "
            ".model, a folder that holds one, or a model on the Hugging Face hub."
        )
    try:
        tokenizer = _Files(folder, mask_token).read(main)
        if mask_token and mask_token not in tokenizer.pieces:
            raise UserError(f"it has no piece {mask_token!r}, which --mask_token names.")
    except Exception as error:  # tokenizers raises bare Exceptions.
        raise UserError(f"The tokenizer {folder.join(main)} cannot be used: {error}") from None
    return tokenizer


@dataclass(frozen=True)
class _Files:
    folder: Folder
    mask_token: str | None

    def read(self, main: str) -> Tokenizer:
        if (kind := self.settings.get("tokenizer_class")) in _OWN_CODE:
            raise UserError(f"it needs the code of transformers' {kind}, which Rondine lacks.")
        content, main = self.folder.read(main), main.lower()
        if main.endswith(".model"):
            tokenizer = self._sentencepiece(proto.Model.FromString(content))
        elif main == _BPE_FILE:
            tokenizer = building.from_byte_pairs(
                orjson.loads(content),
                self._lines(self.folder.read(_MERGES)),
                bool(self.settings.get("add_prefix_space")),
                self.named,
            )
        elif main.endswith(".json"):
            return building.from_json(self._with_settings(content), self.named)
        else:
            tokenizer = building.from_wordpiece(
                self._lines(content), self.named, **self._bert_settings(with_defaults=True)
            )
        return building.with_added(tokenizer, self._added_tokens())

    @cached_property
    def settings(self) -> dict[str, Any]:
        return {key: x for name in _SETTINGS_FILES for key, x in self._json(name).items()}

    @cached_property
    def named(self) -> dict[str, str]:
        """The control tokens that the settings spell out, by role."""
        found = {}
        for role, keys in _ROLES.items():
            if token := next(filter(None, map(self.settings.get, keys)), None):
                found[role] = token["content"] if isinstance(token, dict) else token
        return found | ({"mask": self.mask_token} if self.mask_token else {})

    def _sentencepiece(self, model: proto.Model) -> Tokenizer:
        kind = str(self.settings.get("tokenizer_class") or self.settings.get("model_type"))
        kind = kind.lower().replace("-", "").partition("tokenizer")[0]
        if kind in building.FAIRSEQ_LAYOUTS:
            return building.from_fairseq(model, kind, self.named)
        return building.from_sentencepiece(model, self.named)

    def _bert_settings(self, with_defaults: bool) -> dict[str, Any]:
        """By the names of a BertNormalizer. With no tokenizer_config.json, there are none."""
        keys = {"lowercase": "do_lower_case", "handle_chinese_chars": "tokenize_chinese_chars"}
        keys |= {"strip_accents": "strip_accents"}
        found = {ours: self.settings[key] for ours, key in keys.items() if key in self.settings}
        has_defaults = with_defaults and self.folder.exists(_TOKENIZER_CONFIG)
        return {"lowercase": True} | found if has_defaults else found

    def _with_settings(self, content: bytes) -> bytes:
        """Where a tokenizer.json and the settings beside it disagree, the settings hold."""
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
        return self._json(_ADDED) | {each["content"]: int(key) for key, each in listed.items()}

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
