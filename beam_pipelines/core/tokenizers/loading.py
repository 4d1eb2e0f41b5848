"""Opens a ready-made tokenizer, so that it gives the ids that transformers would."""

import math
import re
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

_OWN_FILE = f"preprocessing/{JSON_FILE}"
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
_EXTRA_TOKENS_KEYS = ("additional_special_tokens", "extra_special_tokens")
# CamemBERT's placeholders end so. When transformers saves it, `<unk>NOTUSED` gets an id for which
# the model has no row.
_PLACEHOLDER_SUFFIX = "NOTUSED"

# For each kind of main file, the tokenizer classes of transformers whose ids are made from it here,
# as `class_key` spells them. Others cut words with code that the file does not describe.
_WORDPIECE_CLASSES = {"bert", "convbert", "distilbert", "electra", "mobilebert", "mpnet"}
_BYTE_PAIR_CLASSES = {"bart", "deberta", "gpt2", "longformer", "roberta"}
_SENTENCEPIECE_CLASSES = {*building.FAIRSEQ_LAYOUTS}
_JSON_CLASSES = {
    *_WORDPIECE_CLASSES,
    *_BYTE_PAIR_CLASSES,
    *_SENTENCEPIECE_CLASSES,
    *("albert", "bloom", "debertav2", "gemma", "gptneox", "herbert", "llama", "qwen2", "t5"),
    *("pretrained", "tokenizersbackend"),  # These run any tokenizer.json as it is.
}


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
    candidates = [file] if file else [_OWN_FILE, *_MAIN_FILES]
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
        content = self.folder.read(main_file)
        if main_file == _OWN_FILE:  # The files beside an export's copy are for transformers.
            return building.from_json(content, self.special_tokens)
        main_file = main_file.lower()
        if main_file.endswith(".model"):
            self._check_class(_SENTENCEPIECE_CLASSES)
            tokenizer = self._sentencepiece(proto.Model.FromString(content))
        elif main_file == _BPE_FILE:
            self._check_class(_BYTE_PAIR_CLASSES)
            tokenizer = building.from_byte_pairs(
                orjson.loads(content),
                self._lines(self.folder.read(_MERGES_FILE)),
                bool(self.settings.get("add_prefix_space")),
                self.special_tokens,
            )
        elif main_file.endswith(".json"):
            self._check_class(_JSON_CLASSES)
            tokenizer = building.from_json(self._with_settings(content), self.special_tokens)
        else:
            self._check_class(_WORDPIECE_CLASSES)
            tokenizer = building.from_wordpiece(
                self._lines(content), self.special_tokens, **self._bert_settings(with_defaults=True)
            )
        return building.with_added_tokens(tokenizer, self._added_tokens())

    def _check_class(self, known: set[str]) -> None:
        """Refuses a tokenizer class that is not known to give the ids that are made here."""
        name = self.settings.get("tokenizer_class")
        if not name:  # A type such as `bert` says nothing of a file that its own class cannot read.
            known = known | _WORDPIECE_CLASSES | _BYTE_PAIR_CLASSES | {"modernbert"}
        if self.class_key is None or self.class_key in known:
            return
        needed = name or f"tokenizer for {self.class_key}"
        advice = " Its tokenizer.json would do." if self.class_key in _JSON_CLASSES else ""
        raise UserError(
            f"it needs the code of transformers' {needed}, which Rondine lacks.{advice}"
        )

    @cached_property
    def class_key(self) -> str | None:
        """The tokenizer's class, or else the model's type, as in `xlmroberta`."""
        name = self.settings.get("tokenizer_class") or self.settings.get("model_type")
        if not name:
            return None
        return re.sub(r"[-_]|Tokenizer(Fast)?$", "", str(name)).lower()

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
        if self.class_key in building.FAIRSEQ_LAYOUTS:
            return building.from_fairseq(model, self.class_key, self.special_tokens)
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
        has_placeholders = _PLACEHOLDER_SUFFIX.encode() in content
        if not (any(changes.values()) or has_placeholders or self.class_key == "albert"):
            return content
        values = orjson.loads(content)
        for (step, kind), changed in changes.items():
            if (values.get(step) or {}).get("type") == kind:
                values[step] |= changed
        rows = self.settings.get("vocab_size") or math.inf
        values["added_tokens"] = [
            entry
            for entry in values.get("added_tokens", [])
            if entry["id"] < rows or not entry["content"].endswith(_PLACEHOLDER_SUFFIX)
        ]
        if self.class_key == "albert":
            values["normalizer"] = building.albert_normalizer(
                values.get("normalizer"),
                lowercase=self.settings.get("do_lower_case", True),
                keep_accents=self.settings.get("keep_accents", False),
            )
        return orjson.dumps(values)

    def _added_tokens(self) -> list[building.AddedTokenEntry]:
        """Returns the tokens that the settings add. A later file says more than an earlier one."""
        entries = {
            token: {"content": token, "id": index}
            for token, index in self._json(_ADDED_TOKENS_FILE).items()
        }
        for key in _EXTRA_TOKENS_KEYS:
            extra = self.settings.get(key) or []
            for token in extra.values() if isinstance(extra, dict) else extra:
                entry = token if isinstance(token, dict) else {"content": token}
                text = entry["content"]
                entries[text] = entries.get(text, {}) | {"normalized": False} | entry
        for index, entry in (self.settings.get("added_tokens_decoder") or {}).items():
            entries[entry["content"]] = entry | {"id": int(index)}
        return [entry for text, entry in entries.items() if not text.endswith(_PLACEHOLDER_SUFFIX)]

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
