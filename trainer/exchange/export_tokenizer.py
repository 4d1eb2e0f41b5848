"""The files that AutoTokenizer reads. Raw text gets the ids of training, or nothing loads.

The `none` and `light` profiles fit in a tokenizer.json. The others need a tokenizer class, whose
code goes with the export.
"""

from dataclasses import asdict
from importlib import metadata, resources
from typing import Any

import orjson
import tokenizers
from tokenizers import processors

from beam_pipelines.core import normalizers
from beam_pipelines.core.base.json_files import to_json
from beam_pipelines.core.normalizers import patterns
from beam_pipelines.core.normalizers.light import LightNormalizer
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.tokenizer import JSON_FILE, Tokenizer
from trainer.families import family_of
from trainer.model_folder.pretrained import Pretrained

# These three are as core/normalizers/tokenization_rondine.py has them.
_MODULE = "tokenization_rondine"
_CLASS = "RondineTokenizer"
_PARTS = "rondine_tokenizer.json"

# Python lowers a sigma at the end of a word to ς, and tokenizers does not.
_FINAL_SIGMA = r"\p{Cased}\p{Case_Ignorable}*\KΣ(?!\p{Case_Ignorable}*\p{Cased})"


def carries_code(preprocessing: Preprocessing) -> bool:
    """True if the export carries Python code, and so needs trust_remote_code."""
    return preprocessing.settings.profile not in ("none", "light")


def tokenizer_files(source: Pretrained) -> dict[str, bytes]:
    """Returns the content of each of the export's tokenizer files, by name."""
    preprocessing, settings = source.preprocessing, _tokenizer_config(source)
    tokenizer = _exported_tokenizer(source).to_str()
    if carries_code(preprocessing):
        parts = {
            "normalizer": asdict(preprocessing.settings),
            "lexicon": {name: x.decode() for name, x in preprocessing.lexicon.files.items()},
            "tokenizer": tokenizer,
        }
        files = _normalizer_modules() | {_PARTS: orjson.dumps(parts)}
        settings["tokenizer_class"] = _CLASS
        settings["auto_map"] = {"AutoTokenizer": [None, f"{_MODULE}.{_CLASS}"]}
    else:
        files = {JSON_FILE: tokenizer.encode()}
    return files | {"tokenizer_config.json": to_json(settings)}


def _normalizer_modules() -> dict[str, bytes]:
    """Returns the files of core/normalizers/. The export so runs the code that training ran."""
    modules = {
        file.name: file.read_bytes()
        for file in resources.files(normalizers).iterdir()
        if file.name.endswith(".py") and file.name != "__init__.py"
    }
    return modules | {"patterns.py": _patterns_as_values().encode()}


def _patterns_as_values() -> str:
    """Returns the source of a module that stands in for `patterns`, and needs no ekphrasis."""
    licence = metadata.distribution("ekphrasis").read_text("LICENCE")
    lines = [f'"""The patterns and emoticons of ekphrasis.\n\n{licence}\n"""', ""]
    for name, value in vars(patterns).items():
        if isinstance(value, frozenset):  # It is sorted, so that two exports are the same.
            lines.append(f"{name} = frozenset({sorted(value)!a})")
        elif name.isupper():
            lines.append(f"{name} = {value!a}")
    lines += ["", "", "def token_pattern():", f"    return {patterns.token_pattern()!a}", ""]
    return "\n".join(lines)


def _tokenizer_config(source: Pretrained) -> dict[str, Any]:
    special, pieces = source.preprocessing.tokenizer.special, source.preprocessing.tokenizer.pieces
    roles = {"bos": special.start, "cls": special.start, "eos": special.end, "sep": special.end}
    optional = {"pad": special.padding, "mask": special.mask, "unk": special.unknown}
    roles |= {role: index for role, index in optional.items() if index is not None}
    return {
        # A family's own class would rebuild the tokenizer from that family's assumptions.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": source.max_tokens,
        "model_input_names": family_of(source.config).model_inputs,
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": _splits_special_tokens(source),
        **{f"{role}_token": pieces[index] for role, index in roles.items()},
    }


def _splits_special_tokens(source: Pretrained) -> bool:
    """True if a post that spells a special token is ordinary text, as in training.

    That is so for a classifier. A language model must still be given its mask.
    """
    return bool(source.config.label_columns) and not source.preprocessing.is_plain


def _exported_tokenizer(source: Pretrained) -> tokenizers.Tokenizer:
    """Returns the tokenizer, with the `light` or `none` profile built into its normalizer."""
    tokenizer, settings = source.preprocessing.tokenizer, source.preprocessing.settings
    content = orjson.loads(tokenizer.files[JSON_FILE])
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
        sequence = {"type": "Sequence", "normalizers": steps}
        content["normalizer"] = sequence if len(steps) > 1 else steps[0]
    for token in content["added_tokens"]:
        if token["id"] == tokenizer.special.mask and tokenizer.is_byte_level:
            token["lstrip"] = True  # The space before a mask belongs to the masked word.
    exported = tokenizers.Tokenizer.from_buffer(orjson.dumps(content))
    exported.no_padding()
    exported.no_truncation()
    if _splits_special_tokens(source):
        tokenizer.hide_control_pieces(exported)
    _add_start_and_end(
        exported, tokenizer, *family_of(source.config).adds_start_and_end(source.config)
    )
    return exported


def _match_after_normalizing(content: dict[str, Any], preprocessing: Preprocessing) -> None:
    """Changes a tokenizer.json so that its added tokens are sought in the normalized text.

    Otherwise each side of an added token is normalized apart, and loses the space at its end. A
    token that normalizing changes, such as two spaces, never occurs, so it becomes a mere piece.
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


def _add_start_and_end(
    exported: tokenizers.Tokenizer, tokenizer: Tokenizer, has_start: bool, has_end: bool
) -> None:
    """Makes `exported` put the start and end tokens around a text, as the model's family does.

    One that already does so is left alone, and keeps its own way with pairs.
    """
    ids = {"start": tokenizer.special.start, "end": tokenizer.special.end}
    before = ["start"] if has_start else []
    after = ["end"] if has_end else []
    if exported.encode("").ids == [ids[role] for role in before + after]:
        return
    single = [*before, "$A", *after]
    exported.post_processor = processors.TemplateProcessing(
        single=single,
        pair=[*single, *(f"{part}:1" for part in ["$B", *after])],
        special_tokens=[
            {"id": role, "ids": [index], "tokens": [tokenizer.pieces[index]]}
            for role, index in ids.items()
        ],
    )
