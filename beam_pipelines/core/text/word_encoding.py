"""Tokenizes each distinct word once, where the tokenizer gives the same ids that way."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece

from beam_pipelines.core.records.sequences import Sequences
from beam_pipelines.core.text import sentencepiece_proto as proto

# Sums of such scores are exact in float32, so ties fall alike in SentencePiece (float32) and in
# tokenizers (float64), and wherever in a text a word stands.
SCORE_STEP = 1 / 64

_BYTES_IN_A_CALL = 4000  # Few enough for those sums to stay exact.


def batch_bounds(texts: pa.Array, size: int) -> np.ndarray:
    """Where to cut the texts into batches of about so many bytes, with a space after each."""
    batches = np.cumsum(pc.binary_length(texts).to_numpy() + 1) // size
    return np.append(np.flatnonzero(np.diff(batches, prepend=-1)), len(texts))


def through_words(encode: Callable[[pa.Array], Sequences], texts: pa.Array) -> Sequences:
    """`encode` is given the distinct words. An empty one stands between two spaces."""
    split = pc.split_pattern(pc.if_else(pc.equal(texts, ""), None, texts), " ")
    words = split.flatten().dictionary_encode()
    ids = encode(words.dictionary).take(words.indices.to_numpy())
    return Sequences(ids.values, ids.offsets[split.offsets.to_numpy()])


def suits(content: bytes) -> bool:
    """Whether a SentencePiece model reads each word by itself, as those learnt here do."""
    model = proto.Model.FromString(content)
    spec = model.normalizer_spec
    return (
        model.trainer_spec.model_type == proto.UNIGRAM
        and spec.add_dummy_prefix
        and not (spec.precompiled_charsmap or spec.remove_extra_whitespaces)
        and any(each.piece == "▁" for each in model.pieces)
        and all("▁" not in each.piece[1:] and not each.score % SCORE_STEP for each in model.pieces)
    )


def sentencepiece_ids(
    processor: sentencepiece.SentencePieceProcessor, is_marked: np.ndarray, words: pa.Array
) -> Sequences:
    """A call costs more than a word does, so hundreds go as one text, and the ids are cut after."""
    bounds = batch_bounds(words, _BYTES_IN_A_CALL)
    texts = pc.binary_join(pa.LargeListArray.from_arrays(bounds, words), pa.scalar(" ", words.type))
    # The last space keeps a lone empty word from being an empty text. Its piece is left out.
    lists = [processor.encode(f"{text} ")[:-1] for text in texts.to_pylist()]
    ids = Sequences.from_lists(lists).values
    starts = np.append(np.flatnonzero(is_marked[ids]), len(ids))
    marks = pc.count_substring(words, "▁").to_numpy() + 1  # One in the text counts as a space.
    return Sequences(ids, starts[np.append(0, marks.cumsum())])
