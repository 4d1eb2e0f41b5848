"""Text to ids and back, the same way whatever kind of tokenizer is underneath."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece
import tokenizers
from tokenizers import normalizers

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.normalizers.words import CHUNK_CHARACTERS, Memo, split_into_chunks
from beam_pipelines.core.records.schema import SpecialIds
from beam_pipelines.core.tokenizers import sentencepiece_proto as proto

JSON_FILE = "tokenizer.json"
SENTENCEPIECE_FILE = "spiece.model"
WORDPIECE_FILE = "vocab.txt"
TOKENIZER_FILES = (JSON_FILE, SENTENCEPIECE_FILE, WORDPIECE_FILE)

_CAPITALS = "A E I O S T"
_BYTES_BY_TEXT = 500_000  # Libraries spend about 100 bytes a token while they encode.
_BYTES_BY_WORD = 4 << 20

# Sums of such scores are exact in float32, so ties fall alike in SentencePiece (float32) and in
# tokenizers (float64), and wherever in a text a word stands.
SCORE_STEP = 1 / 64

_BYTES_IN_A_CALL = 4000  # Few enough for those sums to stay exact.


@dataclass(frozen=True)
class Tokenizer:
    """`files` always has a tokenizer.json. A spiece.model beside it gives the same ids, faster."""

    files: Mapping[str, bytes]
    special: SpecialIds

    @cached_property
    def pieces(self) -> list[str]:
        """Each id's spelling."""
        spellings = {index: piece for piece, index in self._json.get_vocab().items()}
        return [spellings.get(index, "") for index in range(max(spellings) + 1)]

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @cached_property
    def digest(self) -> str:
        """Equal for two tokenizers whose ids mean the same."""
        return hashlib.sha256("\0".join(self.pieces).encode()).hexdigest()

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        """The ids that stand for text: neither control tokens nor reserved slots."""
        ordinary = np.array([not is_reserved(piece) for piece in self.pieces])
        ordinary[self.special.all] = False
        return np.flatnonzero(ordinary).astype(np.int32)

    @cached_property
    def word_starts(self) -> np.ndarray:
        """By id: does a word begin with this piece?"""
        if isinstance(self._json.model, tokenizers.models.WordPiece):
            return np.array([not piece.startswith("##") for piece in self.pieces])
        marked = np.array([piece.startswith(("▁", "Ġ")) for piece in self.pieces])
        return marked if marked.sum() > 2 else np.ones_like(marked)  # Characters carry no mark.

    @property
    def is_byte_level(self) -> bool:
        """As GPT-2's and RoBERTa's are. A space is then part of the word that follows it."""
        return isinstance(self._json.decoder, tokenizers.decoders.ByteLevel)

    @property
    def keeps_case(self) -> bool:
        """Whether it spells capitals, and otherwise than small letters."""
        upper, lower = (ids.tolist() for ids in self.encode([_CAPITALS, _CAPITALS.lower()]))
        unknown = self.special.unknown
        return upper != lower and upper.count(unknown) <= lower.count(unknown)

    @cached_property
    def sentence_ends(self) -> np.ndarray:
        """By id: does a sentence usually end with this piece?"""
        return np.array([piece.endswith(tuple(".!?…。؟።।")) for piece in self.pieces])

    def encode(self, texts: Sequence[str] | pa.ChunkedArray) -> Sequences:
        """Ids without start or end. Text that spells a control token never gives its id."""
        if isinstance(texts, pa.ChunkedArray):
            parts = texts.combine_chunks().cast(pa.large_string())
        else:
            parts = pa.array(texts, pa.large_string())
        firsts = np.arange(len(parts) + 1)  # Where each text's chunks start.
        if pc.binary_length(parts).to_numpy().max(initial=0) > CHUNK_CHARACTERS:
            cut = pa.array(map(self._chunks, parts.to_pylist()), pa.large_list(parts.type))
            parts, firsts = cut.flatten(), cut.offsets.to_numpy()
        encode, size = self._encode_whole, _BYTES_BY_TEXT
        if self._encode_words:
            encode, size = partial(through_words, self._encode_words), _BYTES_BY_WORD
        batches = pairwise(batch_bounds(parts, size))
        encoded = (encode(parts[start:end]) for start, end in batches)
        whole = Sequences.concatenate([Sequences.from_lists([]), *encoded])
        special = self.special
        if special.unknown is not None:
            whole.values[np.isin(whole.values, special.all, kind="sort")] = special.unknown
        return Sequences(whole.values, whole.offsets[firsts])

    def around_masks(self, parts: Sequence[str]) -> list[str]:
        """The texts between masks, spaced so that they encode as they would in the whole text."""
        if self.word_starts.all():
            return list(parts)
        # The space before a mask belongs to the masked word. Byte-level BPE keeps the one after.
        lead = " " if self.is_byte_level else ""
        first, *others = (part.strip(" ") for part in parts)
        return [first, *(part and lead + part for part in others)]

    def hide_controls(self, copy: tokenizers.Tokenizer) -> None:
        """Unigram finds control pieces in ordinary text. This makes it find the unknown one."""
        if SENTENCEPIECE_FILE in self.files or not isinstance(
            copy.model, tokenizers.models.Unigram
        ):
            return
        if self.special.unknown is not None:
            unknown = copy.id_to_token(self.special.unknown) or ""
            names = (copy.id_to_token(index) or unknown for index in self.special.all)
            steps = [normalizers.Replace(name, unknown) for name in names if name != unknown]
            before = [] if copy.normalizer is None else [copy.normalizer]
            copy.normalizer = normalizers.Sequence([*before, *steps])

    def decode(self, ids: Sequence[int]) -> str:
        return self._json.decode([int(index) for index in ids], skip_special_tokens=False)

    @cached_property
    def _json(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_buffer(self.files[JSON_FILE])
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # That is, as ordinary text.
        self.hide_controls(tokenizer)
        return tokenizer

    @cached_property
    def _sentencepiece(self) -> sentencepiece.SentencePieceProcessor | None:
        model = self.files.get(SENTENCEPIECE_FILE)
        return sentencepiece.SentencePieceProcessor(model_proto=model) if model else None

    def _chunks(self, text: str) -> list[str]:
        first, *others = split_into_chunks(text)
        # SentencePiece puts back the space that a chunk was cut before.
        return [first, *(x.removeprefix(" ") if self._sentencepiece else x for x in others)]

    def _encode_whole(self, texts: pa.Array) -> Sequences:
        if self._sentencepiece:
            lists = self._sentencepiece.encode(texts.to_pylist(), num_threads=1)
        else:
            encodings = self._json.encode_batch_fast(texts.to_pylist(), add_special_tokens=False)
            lists = [each.ids for each in encodings]
        return Sequences.from_lists(lists)

    @cached_property
    def _encode_words(self) -> Callable[[pa.Array], Sequences] | None:
        """None if a word's ids may depend on its neighbours."""
        if processor := self._sentencepiece:
            if not suits(self.files[SENTENCEPIECE_FILE]):
                return None
            is_marked = np.array([piece.startswith("▁") for piece in self.pieces])
            return partial(sentencepiece_ids, processor, is_marked)
        if not isinstance(self._json.model, tokenizers.models.WordPiece):
            return None
        ids = Memo(lambda word: self._json.encode(word, add_special_tokens=False).ids)
        return lambda words: Sequences.from_lists(list(map(ids.__getitem__, words.to_pylist())))


def is_reserved(piece: str) -> bool:
    """Ours are `[UNUSED_0]`, and Google's `[unused0]`."""
    return piece.lower().startswith("[unused") and piece.endswith("]")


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
