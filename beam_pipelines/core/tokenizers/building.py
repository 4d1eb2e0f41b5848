"""Writes the files of a `Tokenizer` from a SentencePiece model, a WordPiece list or an alphabet."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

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

Named: TypeAlias = Mapping[str, str]  # By role, the control tokens that a flag or a file names.

_UNNAMED: Named = MappingProxyType({})
_SPELLINGS = {
    "padding": ("[PAD]", "<pad>"),
    "unknown": ("[UNK]", "<unk>"),
    "start": ("[CLS]", "<s>", "[BOS]", "<bos>", "<|endoftext|>"),
    "end": ("[SEP]", "</s>", "[EOS]", "<eos>", "<|endoftext|>"),
    "mask": ("[MASK]", "<mask>"),
}

# fairseq put these in place of the first few pieces of the SentencePiece model, so its ids differ.
FAIRSEQ_LAYOUTS = {
    "xlmroberta": (("<s>", "<pad>", "</s>", "<unk>"), 3),
    "camembert": (("<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>", "<unk>NOTUSED"), 1),
}


def from_json(content: bytes, named: Named = _UNNAMED) -> Tokenizer:
    vocabulary = tokenizers.Tokenizer.from_buffer(content).get_vocab()
    return Tokenizer({JSON_FILE: content}, special_ids(vocabulary, named))


def from_wordpiece(
    pieces: Sequence[str],
    named: Named = _UNNAMED,
    *,
    lowercase: bool | None = None,
    strip_accents: bool | None = None,
    handle_chinese_chars: bool = True,
) -> Tokenizer:
    """BERT's tokenizer. Unless `lowercase` is given, case and accents are read off the entries."""
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    for index, piece in enumerate(pieces):
        if vocabulary[piece] != index:  # BERT reads the last of two equal lines.
            vocabulary[f"[unused_duplicate_{index}]"] = index
    special = special_ids(vocabulary, named)
    if special.unknown is None:
        raise UserError("it has no [UNK] line.")
    if lowercase is None:
        words = [piece for piece in pieces if piece.isalpha()]
        lowercase = sum(word != word.lower() for word in words) * 100 < len(words)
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
    files = {JSON_FILE: with_controls(tokenizer, special), WORDPIECE_FILE: _lines(pieces)}
    return Tokenizer(files, special)


def from_alphabet(characters: Sequence[str]) -> Tokenizer:
    vocabulary = {piece: index for index, piece in enumerate([*CONTROL_TOKENS, *characters])}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token="[UNK]"))
    tokenizer.decoder = decoders.Fuse()
    special = special_ids(vocabulary, _UNNAMED)
    return Tokenizer({JSON_FILE: with_controls(tokenizer, special, spaced=False)}, special)


def from_sentencepiece(model: proto.Model, named: Named = _UNNAMED) -> Tokenizer:
    """Control tokens that the model lacks are added after its last piece."""
    known = {piece.piece for piece in model.pieces}
    for role, spellings in _SPELLINGS.items():
        if known.isdisjoint(spellings) and named.get(role) not in known:
            model.pieces.add(piece=spellings[0], type=proto.CONTROL)
    vocabulary = {piece.piece: index for index, piece in enumerate(model.pieces)}
    special = special_ids(vocabulary, named)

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
    files = {
        JSON_FILE: with_controls(tokenizer, special),
        SENTENCEPIECE_FILE: model.SerializeToString(),
        WORDPIECE_FILE: _lines([_as_wordpiece(piece) for piece in model.pieces]),
    }
    return Tokenizer(files, special)


def _json_model(model: proto.Model, vocabulary: dict[str, int]) -> models.Model:
    unknown = next(piece.piece for piece in model.pieces if piece.type == proto.UNKNOWN)
    byte_fallback = model.trainer_spec.byte_fallback
    if model.trainer_spec.model_type == proto.UNIGRAM:
        # SentencePiece never matches a control piece; here the lowest score comes nearest to that.
        lowest = min(piece.score for piece in model.pieces)
        spelt = (proto.NORMAL, proto.USER_DEFINED)
        scores = [
            (each.piece, each.score if each.type in spelt else lowest) for each in model.pieces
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
    text = piece.piece
    if piece.type not in (proto.NORMAL, proto.USER_DEFINED) or text == "▁":
        return text
    # Spelt out, so that the file has one line for each id however its reader splits lines.
    text = "".join(f"<U+{ord(c):04X}>" if c.isspace() or c < " " else c for c in text)
    return text[1:] if text.startswith("▁") else f"##{text}"


def special_ids(vocabulary: dict[str, int], named: Named) -> SpecialIds:
    ids = {
        role: next((vocabulary[name] for name in spellings if name in vocabulary), None)
        for role, spellings in _SPELLINGS.items()
    }
    ids |= {role: vocabulary[token] for role, token in named.items() if token in vocabulary}
    start, end, padding = ids["start"], ids["end"], ids["padding"]
    if end is None:
        raise UserError(f"it has no end token, such as {' or '.join(_SPELLINGS['end'][:2])}.")
    return SpecialIds(
        padding=end if padding is None else padding,
        start=end if start is None else start,
        end=end,
        mask=ids["mask"],
        unknown=ids["unknown"],
    )


def with_controls(
    tokenizer: tokenizers.Tokenizer, special: SpecialIds, spaced: bool = True
) -> bytes:
    """Serializes it so that other programs read `[MASK]` as one token and add start and end."""
    names = {index: tokenizer.id_to_token(index) or "" for index in special.all}
    tokenizer.add_special_tokens(
        [AddedToken(name, lstrip=spaced, rstrip=spaced) for name in names.values()]
    )
    tokenizer.post_processor = processors.BertProcessing(
        (names[special.end], special.end), (names[special.start], special.start)
    )
    return tokenizer.to_str().encode()


def _lines(pieces: Sequence[str]) -> bytes:
    return "".join(f"{piece}\n" for piece in pieces).encode()


def from_byte_pairs(
    vocabulary: dict[str, int], merges: Sequence[str], add_prefix_space: bool, named: Named
) -> Tokenizer:
    """GPT-2's and RoBERTa's, from vocab.json and the lines of merges.txt."""
    lines = [line.partition(" ") for line in merges if line and not line.startswith("#version")]
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [(a, b) for a, _, b in lines]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return _finished(tokenizer, named)


def from_fairseq(model: proto.Model, layout: str, named: Named) -> Tokenizer:
    first, replaced = FAIRSEQ_LAYOUTS[layout]
    own = [(each.piece, each.score) for each in model.pieces[replaced:]]
    scores = [*((piece, 0.0) for piece in first), *own, ("<mask>", 0.0)]
    tokenizer = tokenizers.Tokenizer(models.Unigram(scores, first.index("<unk>"), False))
    if table := model.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(table)
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(words)
    tokenizer.decoder = decoders.Metaspace()
    return _finished(tokenizer, named)


def with_added(tokenizer: Tokenizer, added: Mapping[str, int]) -> Tokenizer:
    """With the tokens that were added after its last piece, at the ids given."""
    new = sorted((index, token) for token, index in added.items() if index >= tokenizer.vocab_size)
    if not new:
        return tokenizer
    grown = tokenizers.Tokenizer.from_buffer(tokenizer.files[JSON_FILE])
    grown.add_tokens([token for _, token in new])
    if any(grown.token_to_id(token) != index for index, token in new):
        raise UserError("its added tokens do not follow on from its last piece.")
    return Tokenizer({JSON_FILE: grown.to_str().encode()}, tokenizer.special)


def _finished(tokenizer: tokenizers.Tokenizer, named: Named) -> Tokenizer:
    special = special_ids(tokenizer.get_vocab(), named)
    with_controls(tokenizer, special, spaced=False)
    end, start = ((tokenizer.id_to_token(x) or "", x) for x in (special.end, special.start))
    tokenizer.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=False)
    return Tokenizer({JSON_FILE: tokenizer.to_str().encode()}, special)
