"""Builds a `Tokenizer`, with all its files, from each kind of vocabulary."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

import orjson
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from beam_pipelines.core.normalizers.patterns import PLACEHOLDERS
from beam_pipelines.core.records.schema import SpecialIds
from beam_pipelines.core.tokenizers import sentencepiece_proto as proto
from beam_pipelines.core.tokenizers.tokenizer import (
    JSON_FILE,
    SENTENCEPIECE_FILE,
    WORDPIECE_FILE,
    Tokenizer,
)
from beam_pipelines.errors import UserError

CONTROL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

# The control tokens that a flag or a file spells out, by their roles in SpecialIds.
SpecialTokens: TypeAlias = Mapping[str, str]
# One token as transformers' files describe it: its "content", and perhaps its "id" and more.
AddedTokenEntry: TypeAlias = dict[str, Any]

_MATCHING_KEYS = ("single_word", "lstrip", "rstrip", "normalized")
_NO_SPECIAL_TOKENS: SpecialTokens = MappingProxyType({})
_USUAL_SPELLINGS = {
    "padding": ("[PAD]", "<pad>"),
    "unknown": ("[UNK]", "<unk>"),
    "start": ("[CLS]", "<s>", "[BOS]", "<bos>", "<|endoftext|>"),
    "end": ("[SEP]", "</s>", "[EOS]", "<eos>", "<|endoftext|>"),
    "mask": ("[MASK]", "<mask>"),
}

# fairseq put these tokens in place of so many first pieces of the SentencePiece model, so its ids
# differ from that model's.
FAIRSEQ_LAYOUTS = {
    "xlmroberta": (("<s>", "<pad>", "</s>", "<unk>"), 3),
    "camembert": (("<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>", "<unk>NOTUSED"), 1),
}


def from_json(content: bytes, special_tokens: SpecialTokens = _NO_SPECIAL_TOKENS) -> Tokenizer:
    """Returns the tokenizer of a tokenizer.json, whose content is kept as it is."""
    parsed = tokenizers.Tokenizer.from_buffer(content)
    special = _special_ids(parsed.get_vocab(), special_tokens)
    return Tokenizer({JSON_FILE: content}, special).with_parsed(parsed)


def from_wordpiece(
    pieces: Sequence[str],
    special_tokens: SpecialTokens = _NO_SPECIAL_TOKENS,
    *,
    lowercase: bool | None = None,
    strip_accents: bool | None = None,
    handle_chinese_chars: bool = True,
) -> Tokenizer:
    """Returns BERT's tokenizer. Without `lowercase`, the pieces tell its case and accents."""
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    for index, piece in enumerate(pieces):
        if vocabulary[piece] != index:  # BERT reads the last of two equal lines.
            vocabulary[f"[unused_duplicate_{index}]"] = index
    special = _special_ids(vocabulary, special_tokens)
    if special.unknown is None:
        raise UserError("it has no [UNK] line.")
    if lowercase is None:
        words = [piece for piece in pieces if piece.isalpha()]
        capitalized = sum(word != word.lower() for word in words)
        lowercase = capitalized * 100 < len(words)  # A stray one in a hundred does not count.
        if strip_accents is None:
            strip_accents = lowercase and not any(letter in vocabulary for letter in "àèéüñ")
    tokenizer = tokenizers.Tokenizer(
        models.WordPiece(vocabulary, unk_token=pieces[special.unknown])
    )
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=strip_accents, handle_chinese_chars=handle_chinese_chars
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_tokens([tag for tag in PLACEHOLDERS if tag in vocabulary])
    _add_controls(tokenizer, special)
    files = {JSON_FILE: tokenizer.to_str().encode(), WORDPIECE_FILE: vocab_txt(pieces)}
    return Tokenizer(files, special)


def from_alphabet(characters: Sequence[str]) -> Tokenizer:
    """Returns a tokenizer with one id for each character."""
    vocabulary = {piece: index for index, piece in enumerate([*CONTROL_TOKENS, *characters])}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token="[UNK]"))
    tokenizer.decoder = decoders.Fuse()
    special = _special_ids(vocabulary, _NO_SPECIAL_TOKENS)
    _add_controls(tokenizer, special, strips_spaces=False)
    return Tokenizer({JSON_FILE: tokenizer.to_str().encode()}, special)


def from_sentencepiece(
    model: proto.Model, special_tokens: SpecialTokens = _NO_SPECIAL_TOKENS
) -> Tokenizer:
    """Returns the tokenizer of a SentencePiece model, with a tokenizer.json of the same ids.

    Control tokens that `model` lacks are added to it, after its last piece.
    """
    known = {piece.piece for piece in model.pieces}
    for role, spellings in _USUAL_SPELLINGS.items():
        if known.isdisjoint(spellings) and special_tokens.get(role) not in known:
            model.pieces.add(piece=spellings[0], type=proto.CONTROL)
    vocabulary = {piece.piece: index for index, piece in enumerate(model.pieces)}
    special = _special_ids(vocabulary, special_tokens)

    spec = model.normalizer_spec
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend("▁"))
    tokenizer = tokenizers.Tokenizer(_json_model(model, vocabulary))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    if not any("▁" in piece[1:] for piece in vocabulary):
        tokenizer.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=int(spec.add_dummy_prefix)),
        ]
    )
    _add_controls(tokenizer, special)
    files = {
        JSON_FILE: tokenizer.to_str().encode(),
        SENTENCEPIECE_FILE: model.SerializeToString(),
        WORDPIECE_FILE: vocab_txt([_as_wordpiece(piece) for piece in model.pieces]),
    }
    return Tokenizer(files, special)


def from_byte_pairs(
    vocabulary: dict[str, int],
    merges: Sequence[str],
    add_prefix_space: bool,
    special_tokens: SpecialTokens,
) -> Tokenizer:
    """Returns GPT-2's or RoBERTa's byte-level BPE, from vocab.json and the lines of merges.txt."""
    marks_starts = any(piece.startswith("Ġ") and len(piece) > 1 for piece in vocabulary)
    if not marks_starts or any(piece.endswith("</w>") for piece in vocabulary):
        raise UserError("it is not a byte-level vocabulary. Its tokenizer.json would do.")
    lines = [line.partition(" ") for line in merges if line and not line.startswith("#version")]
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [(a, b) for a, _, b in lines]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return _finish_like_roberta(tokenizer, special_tokens)


def from_fairseq(model: proto.Model, layout: str, special_tokens: SpecialTokens) -> Tokenizer:
    """Returns the tokenizer of a SentencePiece model under one of the FAIRSEQ_LAYOUTS."""
    first, replaced = FAIRSEQ_LAYOUTS[layout]
    learnt = [(entry.piece, entry.score) for entry in model.pieces[replaced:]]
    scores = [*((piece, 0.0) for piece in first), *learnt, ("<mask>", 0.0)]
    tokenizer = tokenizers.Tokenizer(models.Unigram(scores, first.index("<unk>"), False))
    if table := model.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(table)
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(words)
    tokenizer.decoder = decoders.Metaspace()
    return _finish_like_roberta(tokenizer, special_tokens)


def with_added_tokens(tokenizer: Tokenizer, listed: Sequence[AddedTokenEntry]) -> Tokenizer:
    """Returns the tokenizer with the `listed` tokens too. One without an id gets the next.

    Only the control tokens stay special, since text never gives a special token's id. So a post's
    `<user>` is one token, as it is in transformers.
    """
    content = orjson.loads(tokenizer.files[JSON_FILE])
    entries, controls = content.get("added_tokens", []), set(tokenizer.special.all)
    present = {entry["content"] for entry in entries}
    new = [entry for entry in listed if entry["content"] not in present]
    if not new and all(entry["id"] in controls or not entry["special"] for entry in entries):
        return tokenizer
    for entry in entries:
        entry["special"] &= entry["id"] in controls
    extended = tokenizers.Tokenizer.from_buffer(orjson.dumps(content))
    for entry in sorted(new, key=lambda entry: entry.get("id", math.inf)):
        matching = {key: entry[key] for key in _MATCHING_KEYS if key in entry}
        extended.add_tokens([AddedToken(entry["content"], **matching)])
        if "id" in entry and extended.token_to_id(entry["content"]) != entry["id"]:
            raise UserError("its added tokens do not follow on from its last piece.")
    return Tokenizer({JSON_FILE: extended.to_str().encode()}, tokenizer.special)


def albert_normalizer(
    stored: dict[str, Any] | None, lowercase: bool, keep_accents: bool
) -> dict[str, Any]:
    """Returns the normalizer of a tokenizer.json as transformers' AlbertTokenizer rebuilds it."""
    steps: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": quote}, "content": '"'} for quote in ("``", "''")
    ]
    if not keep_accents:
        steps += [{"type": "NFKD"}, {"type": "StripAccents"}]
    if lowercase:
        steps.append({"type": "Lowercase"})
    stored_steps = stored.get("normalizers", [stored]) if stored else []
    steps += [step for step in stored_steps if step["type"] == "Precompiled"]
    # White space only parts words.
    steps += [
        {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "},
        {"type": "Strip", "strip_left": True, "strip_right": True},
    ]
    return {"type": "Sequence", "normalizers": steps}


def _json_model(model: proto.Model, vocabulary: dict[str, int]) -> models.Model:
    """Returns a SentencePiece unigram or BPE model as the tokenizers library's own."""
    unknown = next(piece.piece for piece in model.pieces if piece.type == proto.UNKNOWN)
    byte_fallback = model.trainer_spec.byte_fallback
    if model.trainer_spec.model_type == proto.UNIGRAM:
        # SentencePiece never matches a control piece; here the lowest score comes nearest to that.
        lowest = min(piece.score for piece in model.pieces)
        matchable = (proto.NORMAL, proto.USER_DEFINED)
        scores = [
            (entry.piece, entry.score if entry.type in matchable else lowest)
            for entry in model.pieces
        ]
        return models.Unigram(scores, vocabulary[unknown], byte_fallback)
    merges = [
        (piece.piece[:cut], piece.piece[cut:])
        for piece in sorted(model.pieces, key=lambda piece: -piece.score)
        for cut in range(1, len(piece.piece) if piece.type == proto.NORMAL else 0)
        if piece.piece[:cut] in vocabulary and piece.piece[cut:] in vocabulary
    ]
    return models.BPE(
        vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=byte_fallback
    )


def _as_wordpiece(piece: Any) -> str:
    """Returns the line of vocab.txt for a SentencePiece piece: `▁a` gives `a`, `a` gives `##a`."""
    text = piece.piece
    if piece.type not in (proto.NORMAL, proto.USER_DEFINED) or text == "▁":
        return text
    # White space is spelt out, so the file has one line for each id however its lines are split.
    text = "".join(f"<U+{ord(c):04X}>" if c.isspace() or c < " " else c for c in text)
    return text[1:] if text.startswith("▁") else f"##{text}"


def _special_ids(vocabulary: dict[str, int], special_tokens: SpecialTokens) -> SpecialIds:
    """Finds each control token by the spelling that is given, or else by its usual ones."""
    ids = {
        role: next((vocabulary[name] for name in spellings if name in vocabulary), None)
        for role, spellings in _USUAL_SPELLINGS.items()
    }
    ids |= {
        role: vocabulary[token] for role, token in special_tokens.items() if token in vocabulary
    }
    start, end, padding = ids["start"], ids["end"], ids["padding"]
    if end is None:
        raise UserError(f"it has no end token, such as {' or '.join(_USUAL_SPELLINGS['end'][:2])}.")
    return SpecialIds(
        padding=end if padding is None else padding,
        start=end if start is None else start,
        end=end,
        mask=ids["mask"],
        unknown=ids["unknown"],
    )


def _add_controls(
    tokenizer: tokenizers.Tokenizer, special: SpecialIds, strips_spaces: bool = True
) -> None:
    """Makes other programs read `[MASK]` as one token, and add the start and end tokens."""
    names = {index: tokenizer.id_to_token(index) or "" for index in special.all}
    tokenizer.add_special_tokens(
        [AddedToken(name, lstrip=strips_spaces, rstrip=strips_spaces) for name in names.values()]
    )
    tokenizer.post_processor = processors.BertProcessing(
        (names[special.end], special.end), (names[special.start], special.start)
    )


def vocab_txt(pieces: Sequence[str]) -> bytes:
    """Returns the content of a vocab.txt, which has a line for each id."""
    return "".join(f"{piece}\n" for piece in pieces).encode()


def _finish_like_roberta(
    tokenizer: tokenizers.Tokenizer, special_tokens: SpecialTokens
) -> Tokenizer:
    special = _special_ids(tokenizer.get_vocab(), special_tokens)
    _add_controls(tokenizer, special, strips_spaces=False)
    end = (tokenizer.id_to_token(special.end) or "", special.end)
    start = (tokenizer.id_to_token(special.start) or "", special.start)
    tokenizer.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=False)
    return Tokenizer({JSON_FILE: tokenizer.to_str().encode()}, special)
