"""Encodes many texts by encoding each distinct word once, where that gives the same ids."""

import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece
import tokenizers

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.normalizers.words import BatchCache
from beam_pipelines.core.tokenizers import sentencepiece_proto as proto

Encode = Callable[[pa.Array], Sequences]  # From an array of large strings to each one's ids.

# Sums of such scores are exact in float32, so ties fall alike in SentencePiece (float32) and in
# tokenizers (float64), and wherever in a text a word stands.
SCORE_STEP = 1 / 64

_BYTES_PER_SENTENCEPIECE_CALL = 4000  # This is few enough for those sums to stay exact.
_BYTES_PER_BATCH = 4 << 20


def split_at_spaces(texts: pa.Array) -> pa.Array:
    """Returns each text's words, without the spaces. A double space has an empty word."""
    return pc.split_pattern(pc.if_else(pc.equal(texts, ""), None, texts), " ")


def split_before_spaces(texts: pa.Array) -> pa.Array:
    """Returns each text's words, with the white space that leads them. No text is copied."""
    content = Sequences.from_binary(texts, np.uint8)

    def cut_at(bounds: np.ndarray) -> pa.Array:
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(content.values)]
        return pa.Array.from_buffers(pa.large_string(), len(bounds) - 1, buffers)

    is_text_bound = np.zeros(len(content.values) + 1, bool)
    is_text_bound[content.offsets] = True
    bounds = np.flatnonzero(is_text_bound | np.append(content.values == ord(" "), False))
    # A run of white space may be one token, so it stays whole.
    trimmed = pc.binary_length(pc.utf8_rtrim_whitespace(cut_at(bounds))).to_numpy()
    follows_word = np.append(False, trimmed == np.diff(bounds))
    bounds = bounds[follows_word | is_text_bound[bounds]]
    return pa.LargeListArray.from_arrays(np.searchsorted(bounds, content.offsets), cut_at(bounds))


def encoder(
    encode_words: Encode, split: Callable[[pa.Array], pa.Array] = split_at_spaces
) -> Encode:
    """Returns a function that encodes texts by giving `encode_words` their distinct words."""

    def encode(texts: pa.Array) -> Sequences:
        lists = split(texts)
        words = lists.flatten().dictionary_encode()
        ids = encode_words(words.dictionary).take(words.indices.to_numpy())
        return Sequences(ids.values, ids.offsets[lists.offsets.to_numpy()])

    return partial(in_batches, encode, size=_BYTES_PER_BATCH)


def remembering(encode: Encode) -> Encode:
    """Returns a function that gives `encode` only the words that it has not had lately."""

    def as_bytes(words: list[str]) -> list[bytes]:
        ids = encode(pa.array(words, pa.large_string()))
        content = ids.values.astype(np.int32).tobytes()
        return [content[start:end] for start, end in pairwise((4 * ids.offsets).tolist())]

    cache = BatchCache(as_bytes)
    return lambda words: Sequences.from_binary(
        pa.array(cache(words.to_pylist()), pa.large_binary()), np.int32
    )


def in_batches(encode: Encode, texts: pa.Array, size: int) -> Sequences:
    """Encodes about `size` bytes of text at a time, which bounds the memory that it takes."""
    batches = (encode(texts[start:end]) for start, end in pairwise(_batch_bounds(texts, size)))
    return Sequences.concatenate([Sequences.from_lists([]), *batches])


def cuts_before_spaces(tokenizer: tokenizers.Tokenizer) -> bool:
    """True for RoBERTa's and XLM-R's kinds, in which no token joins a word to the next space."""
    added = [token for token in tokenizer.get_added_tokens_decoder().values() if not token.special]
    if any(token.rstrip or re.search(r"\S\s", token.content) for token in added):
        return False
    changes = steps_of(tokenizer.normalizer, "normalizers")
    splits = steps_of(tokenizer.pre_tokenizer, "pretokenizers")
    kinds = [step["type"] for step in splits]
    if kinds == ["ByteLevel"]:
        return splits[0]["use_regex"] and all(step["type"] == "NFC" for step in changes)
    return (
        kinds == ["WhitespaceSplit", "Metaspace"]
        and splits[1]["prepend_scheme"] == "always"
        and all(map(_changes_words_alone, changes))
        and not any(" " in token.content for token in added)  # The normalizer makes new spaces.
    )


def steps_of(component: Any, key: str) -> list[dict[str, Any]]:
    """Returns a normalizer's or pre-tokenizer's JSON as a flat list. `key` names a list of them."""

    def flatten(step: dict[str, Any]) -> list[dict[str, Any]]:
        return [each for part in step[key] for each in flatten(part)] if key in step else [step]

    return [] if component is None else flatten(orjson.loads(component.__getstate__()))


def _changes_words_alone(step: dict[str, Any]) -> bool:
    if step["type"] == "Replace":
        return " " not in step["pattern"].get("String", " ")  # A regex might match anything.
    return step["type"] == "Precompiled"


def encodes_words_independently(content: bytes) -> bool:
    """True if a SentencePiece model reads each word by itself, as those learnt here do."""
    model = proto.Model.FromString(content)
    spec = model.normalizer_spec
    return (
        model.trainer_spec.model_type == proto.UNIGRAM
        and spec.add_dummy_prefix
        and not (spec.precompiled_charsmap or spec.remove_extra_whitespaces)
        and any(entry.piece == "▁" for entry in model.pieces)
        and all(
            "▁" not in entry.piece[1:] and not entry.score % SCORE_STEP for entry in model.pieces
        )
    )


def with_sentencepiece(
    processor: sentencepiece.SentencePieceProcessor, starts_word: np.ndarray, words: pa.Array
) -> Sequences:
    """Encodes hundreds of words as one text and cuts the ids after, since a call is slow."""
    bounds = _batch_bounds(words, _BYTES_PER_SENTENCEPIECE_CALL)
    texts = pc.binary_join(pa.LargeListArray.from_arrays(bounds, words), pa.scalar(" ", words.type))
    # The last space keeps a lone empty word from being an empty text. Its piece is left out.
    lists = [processor.encode(f"{text} ")[:-1] for text in texts.to_pylist()]
    ids = Sequences.from_lists(lists).values
    starts = np.append(np.flatnonzero(starts_word[ids]), len(ids))
    marks = pc.count_substring(words, "▁").to_numpy() + 1  # A ▁ in the text counts as a space.
    return Sequences(ids, starts[np.append(0, marks.cumsum())])


def _batch_bounds(texts: pa.Array, size: int) -> np.ndarray:
    """Returns where to cut the texts into batches of about `size` bytes, counting a space each."""
    batches = np.cumsum(pc.binary_length(texts).to_numpy() + 1) // size
    return np.append(np.flatnonzero(np.diff(batches, prepend=-1)), len(texts))
