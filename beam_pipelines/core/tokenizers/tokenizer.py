"""Text to ids and back, the same way whatever kind of tokenizer is underneath."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece
import tokenizers
from tokenizers import normalizers

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.normalizers.words import CHUNK_CHARACTERS, split_into_chunks
from beam_pipelines.core.records.schema import SpecialIds
from beam_pipelines.core.tokenizers import by_words, unigram

JSON_FILE = "tokenizer.json"
SENTENCEPIECE_FILE = "spiece.model"
WORDPIECE_FILE = "vocab.txt"
TOKENIZER_FILES = (JSON_FILE, SENTENCEPIECE_FILE, WORDPIECE_FILE)

_CAPITALS = "A E I O S T"  # These test whether a tokenizer keeps letter case.
_FEW_WORDS = 2000  # So many are encoded sooner than a quicker way is set up.
_BATCH_BYTES = 500_000  # Libraries use about 100 bytes a token as they encode.


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer, held as its files and parsed on first use.

    `files` always has a tokenizer.json. A spiece.model beside it gives the same ids, faster.
    """

    files: Mapping[str, bytes]
    special: SpecialIds

    def with_parsed(self, parsed: tokenizers.Tokenizer) -> Self:
        """Takes over its tokenizer.json as the caller parsed it. A large one takes a second."""
        vars(self)["_backend"] = self._configured(parsed)
        return self

    @cached_property
    def pieces(self) -> list[str]:
        """Each id's spelling."""
        spellings = {index: piece for piece, index in self._backend.get_vocab().items()}
        return [spellings.get(index, "") for index in range(max(spellings) + 1)]

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @cached_property
    def digest(self) -> str:
        """A hash that is equal for two tokenizers whose ids mean the same."""
        return hashlib.sha256("\0".join(self.pieces).encode()).hexdigest()

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        """The ids that stand for text: neither control tokens nor reserved slots."""
        ordinary = np.array([not is_reserved(piece) for piece in self.pieces])
        ordinary[self.special.all] = False
        return np.flatnonzero(ordinary).astype(np.int32)

    @cached_property
    def word_starts(self) -> np.ndarray:
        """[vocab_size] bool: True for the pieces with which a word begins."""
        if isinstance(self._backend.model, tokenizers.models.WordPiece):
            return np.array([not piece.startswith("##") for piece in self.pieces])
        marked = np.array([piece.startswith(("▁", "Ġ")) for piece in self.pieces])
        return marked if marked.sum() > 2 else np.ones_like(marked)  # Characters carry no mark.

    @property
    def is_wordpiece(self) -> bool:
        """True for BERT's kind, in which a piece that continues a word is marked."""
        return getattr(self._backend.model, "continuing_subword_prefix", None) == "##"

    @property
    def is_byte_level(self) -> bool:
        """True for GPT-2's and RoBERTa's kind, in which a space is part of the word after it."""
        return isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)

    @property
    def keeps_case(self) -> bool:
        """True if it can spell capitals, and gives them other ids than small letters."""
        upper, lower = (ids.tolist() for ids in self.encode([_CAPITALS, _CAPITALS.lower()]))
        unknown = self.special.unknown
        return upper != lower and upper.count(unknown) <= lower.count(unknown)

    @cached_property
    def sentence_ends(self) -> np.ndarray:
        """[vocab_size] bool: True for the pieces with which a sentence usually ends."""
        return np.array([piece.endswith(tuple(".!?…。؟።।")) for piece in self.pieces])

    def encode(self, texts: Sequence[str] | pa.ChunkedArray) -> Sequences:
        """Returns each text's ids, without start or end tokens.

        Text that spells a control token never gives that token's id.
        """
        if isinstance(texts, pa.ChunkedArray):
            parts = texts.combine_chunks().cast(pa.large_string())
        else:
            parts = pa.array(texts, pa.large_string())
        first_chunks = np.arange(len(parts) + 1)  # This says where each text's chunks start.
        if pc.binary_length(parts).to_numpy().max(initial=0) > CHUNK_CHARACTERS:
            cut = pa.array(map(self._chunks, parts.to_pylist()), pa.large_list(parts.type))
            parts, first_chunks = cut.flatten(), cut.offsets.to_numpy()
        whole = (self._encode_by_words or self._encode_texts)(parts)
        special = self.special
        if special.unknown is not None:
            whole.values[np.isin(whole.values, special.all, kind="sort")] = special.unknown
        return Sequences(whole.values, whole.offsets[first_chunks])

    def space_around_masks(self, parts: Sequence[str]) -> list[str]:
        """Returns the texts between masks, spaced so that they encode as in the whole text."""
        if self.word_starts.all():
            return list(parts)
        # The space before a mask belongs to the masked word. Byte-level BPE keeps the one after.
        lead = " " if self.is_byte_level else ""
        first, *others = (part.strip(" ") for part in parts)
        return [first, *(lead + part if part else "" for part in others)]

    def hide_control_pieces(self, backend: tokenizers.Tokenizer) -> None:
        """Changes a `backend` made from these files so that text never gives a control token's id.

        A unigram model finds control pieces in ordinary text, so they become the unknown one first.
        """
        is_unigram = isinstance(backend.model, tokenizers.models.Unigram)
        if not is_unigram or SENTENCEPIECE_FILE in self.files or self.special.unknown is None:
            return
        unknown = backend.id_to_token(self.special.unknown) or ""
        names = (backend.id_to_token(index) or unknown for index in self.special.all)
        steps = [normalizers.Replace(name, unknown) for name in names if name != unknown]
        before = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([*before, *steps])

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([int(index) for index in ids], skip_special_tokens=False)

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        return self._configured(tokenizers.Tokenizer.from_buffer(self.files[JSON_FILE]))

    def _configured(self, tokenizer: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # It then reads them as ordinary text.
        self.hide_control_pieces(tokenizer)
        return tokenizer

    @cached_property
    def _sentencepiece(self) -> sentencepiece.SentencePieceProcessor | None:
        model = self.files.get(SENTENCEPIECE_FILE)
        return sentencepiece.SentencePieceProcessor(model_proto=model) if model else None

    def _chunks(self, text: str) -> list[str]:
        first, *others = split_into_chunks(text)
        # SentencePiece puts back the space that a chunk was cut before.
        return [first, *(x.removeprefix(" ") if self._sentencepiece else x for x in others)]

    def _encode_texts(self, texts: pa.Array) -> Sequences:
        return by_words.in_batches(self._encode_batch, texts, _BATCH_BYTES)

    def _encode_batch(self, texts: pa.Array) -> Sequences:
        if self._sentencepiece:
            lists = self._sentencepiece.encode(texts.to_pylist(), num_threads=1)
        else:
            encodings = self._backend.encode_batch_fast(texts.to_pylist(), add_special_tokens=False)
            lists = [encoding.ids for encoding in encodings]
        return Sequences.from_lists(lists)

    @cached_property
    def _encode_by_words(self) -> by_words.Encode | None:
        """A quicker way to the same ids. None if a word's ids may depend on its neighbours."""
        if processor := self._sentencepiece:
            if not by_words.encodes_words_independently(self.files[SENTENCEPIECE_FILE]):
                return None
            starts_word = np.array([piece.startswith("▁") for piece in self.pieces])
            return by_words.encoder(partial(by_words.with_sentencepiece, processor, starts_word))
        if isinstance(self._backend.model, tokenizers.models.WordPiece):
            return by_words.encoder(by_words.remembering(self._encode_texts))
        if by_words.cuts_before_spaces(self._backend):
            return by_words.encoder(self._encode_words, by_words.split_before_spaces)
        return None

    def _encode_words(self, words: pa.Array) -> Sequences:
        return (self._encode_many_words if len(words) > _FEW_WORDS else self._encode_texts)(words)

    @cached_property
    def _encode_many_words(self) -> by_words.Encode:
        content = orjson.loads(self.files[JSON_FILE])
        if unigram.suits(content):
            return unigram.UnigramEncoder(self._backend, content["model"], self._encode_texts)
        return by_words.remembering(self._encode_texts)


def is_reserved(piece: str) -> bool:
    """True for a free slot of a vocabulary: our `[UNUSED_0]`, or Google's `[unused0]`."""
    return piece.lower().startswith("[unused") and piece.endswith("]")
