"""The files that AutoTokenizer reads. Raw text gets the ids of training, or nothing loads.

The `none` and `light` profiles fit in a tokenizer.json. The others go as a class of their own.
"""

from dataclasses import asdict
from typing import Any

import orjson
import tokenizers
from tokenizers import processors

from beam_pipelines.core.base.json_files import to_json
from beam_pipelines.core.normalizers.light import LightNormalizer
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.tokenizer import JSON_FILE, Tokenizer
from trainer.exchange.bundling import bundled
from trainer.families import family_of
from trainer.model_folder.pretrained import Pretrained

_MODULE, _CLASS, _PARTS = "tokenization_rondine", "RondineTokenizer", "rondine_tokenizer.json"
# Python lowers a sigma at the end of a word to ς, and tokenizers does not.
_FINAL_SIGMA = r"\p{Cased}\p{Case_Ignorable}*\KΣ(?!\p{Case_Ignorable}*\p{Cased})"


def needs_own_class(preprocessing: Preprocessing) -> bool:
    return preprocessing.settings.profile not in ("none", "light")


def tokenizer_files(source: Pretrained) -> dict[str, bytes]:
    preprocessing, settings = source.preprocessing, _settings(source)
    tokenizer = _tokenizer(source).to_str()
    if needs_own_class(preprocessing):
        parts = {
            "normalizer": asdict(preprocessing.settings),
            "lexicon": {name: x.decode() for name, x in preprocessing.lexicon.files.items()},
            "tokenizer": tokenizer,
        }
        files = bundled("trainer.exchange.tokenizer_class", _MODULE) | {_PARTS: orjson.dumps(parts)}
        settings["tokenizer_class"] = _CLASS
        settings["auto_map"] = {"AutoTokenizer": [None, f"{_MODULE}.{_CLASS}"]}
    else:
        files = {JSON_FILE: tokenizer.encode()}
    return files | {"tokenizer_config.json": to_json(settings)}


def _settings(source: Pretrained) -> dict[str, Any]:
    special, pieces = source.preprocessing.tokenizer.special, source.preprocessing.tokenizer.pieces
    roles = {"bos": special.start, "cls": special.start, "eos": special.end, "sep": special.end}
    optional = {"pad": special.padding, "mask": special.mask, "unk": special.unknown}
    roles |= {role: index for role, index in optional.items() if index is not None}
    return {
        # A family's own class would rebuild the tokenizer from that family's assumptions.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": source.most_tokens,
        "model_input_names": family_of(source.config).model_inputs,
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": _reads_controls_as_text(source),
        **{f"{role}_token": pieces[index] for role, index in roles.items()},
    }


def _reads_controls_as_text(source: Pretrained) -> bool:
    """As in training, when a post spells one. A language model must still be given its mask."""
    return bool(source.config.label_columns) and not source.preprocessing.is_plain


def _tokenizer(source: Pretrained) -> tokenizers.Tokenizer:
    own, settings = source.preprocessing.tokenizer, source.preprocessing.settings
    content = orjson.loads(own.files[JSON_FILE])
    steps = [content["normalizer"]] if content.get("normalizer") else []
    if settings.profile == "light":
        steps.insert(0, LightNormalizer(settings.lowercase, settings.language).to_json())
        _match_after_normalizing(content, source.preprocessing)
    elif settings.profile == "none" and settings.lowercase:
        steps[:0] = [
            {"type": "Replace", "pattern": {"Regex": _FINAL_SIGMA}, "content": "ς"},
            {"type": "Lowercase"},
        ]
    if steps:
        content["normalizer"] = (
            {"type": "Sequence", "normalizers": steps} if steps[1:] else steps[0]
        )
    for token in content["added_tokens"]:
        if token["id"] == own.special.mask and own.is_byte_level:
            token["lstrip"] = True  # The space before a mask belongs to the masked word.
    tokenizer = tokenizers.Tokenizer.from_buffer(orjson.dumps(content))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if _reads_controls_as_text(source):
        own.hide_controls(tokenizer)
    _frame(tokenizer, own, *family_of(source.config).frame(source.config))
    return tokenizer


def _match_after_normalizing(content: dict[str, Any], preprocessing: Preprocessing) -> None:
    """Otherwise each side of an added token is normalized apart, and loses the space at its end.

    A token that normalizing changes, such as two spaces, never occurs: it becomes a mere piece.
    """
    tokens, vocabulary = content["added_tokens"], content["model"]["vocab"]
    for token in list(tokens):
        text = token["content"]
        token["normalized"] |= preprocessing.tokenizer.is_byte_level
        if isinstance(vocabulary, dict) and preprocessing.tokenizer.is_byte_level:
            vocabulary.setdefault(text, token["id"])  # So that no id moves.
        is_piece = isinstance(vocabulary, dict) and text in vocabulary
        if is_piece and not token["special"] and preprocessing.normalize(text) != text:
            tokens.remove(token)


def _frame(tokenizer: tokenizers.Tokenizer, own: Tokenizer, start: bool, end: bool) -> None:
    """One that already frames a text rightly keeps its own way with pairs."""
    special = own.special
    if tokenizer.encode("").ids == [special.start] * start + [special.end] * end:
        return
    single = [*["start"] * start, "$A", *["end"] * end]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single,
        pair=[*single, *(f"{part}:1" for part in ["$B", *["end"] * end])],
        special_tokens=[
            {"id": role, "ids": [index], "tokens": [own.pieces[index]]}
            for role, index in [("start", special.start), ("end", special.end)]
        ],
    )
