"""Learns a SentencePiece unigram vocabulary from word counts."""

import io
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from math import log

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece

from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.tokenizers import sentencepiece_proto as proto
from beam_pipelines.core.tokenizers.building import CONTROL_TOKENS, from_sentencepiece
from beam_pipelines.core.tokenizers.by_words import SCORE_STEP
from beam_pipelines.core.tokenizers.term_counts import (
    LONG_NUMBER,
    MIN_POSTS,
    is_shared,
    merge_post_keys,
)
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer
from beam_pipelines.errors import UserError

_THREADS = 2  # The result depends on it, so it never follows the machine.
_UNCOVERED_CHARACTERS = 2e-5  # About 0.01% of tokens become [UNK].
_LONGEST_TRAINING_WORD = 200
_LONGEST_PIECE = 16  # This is SentencePiece's own limit.
_MIN_TRAINING_WORDS = 100_000
_WORDS_PER_PIECE = 8  # A large vocabulary is trained on more words than that.
_SEEDS_PER_PIECE = 5


def learn_tokenizer(
    word_counts: Mapping[str, int],
    vocab_size: int,
    reserved: int,
    placeholders: Sequence[str],
    rare: Mapping[str, Sequence[int]] | None = None,
) -> Tokenizer:
    """Returns a tokenizer of at most `vocab_size` pieces, `reserved` of which are free slots.

    Its ids are those of the control tokens, the reserved slots, the placeholders, and then the
    learnt pieces. Without placeholders the text is taken to be raw: line breaks get pieces, and no
    piece mixes letters with punctuation. `rare` is that of WordCounts: such words teach only the
    pieces that several posts share.
    """
    whole_tokens = [f"▁{tag}" for tag in placeholders] or ["\n", "\r", "\t"]
    words = dict(word_counts)
    for tag in placeholders:
        words.pop(tag, None)
    alphabet = _alphabet(words)
    fixed = len(CONTROL_TOKENS) + reserved + len(whole_tokens)
    if fixed + len(alphabet) > vocab_size:
        raise UserError(
            f"--vocab_size={vocab_size} is too small: {len(alphabet)} distinct characters and "
            f"{fixed} control, reserved and placeholder tokens need at least "
            f"--vocab_size={fixed + len(alphabet)}."
        )
    learnt = _learn_pieces(words, rare or {}, alphabet, vocab_size - fixed, raw=not placeholders)

    model = proto.Model()
    model.trainer_spec.model_type = proto.UNIGRAM
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.remove_extra_whitespaces = False
    for role, name in zip(("pad", "unk", "bos", "eos"), CONTROL_TOKENS, strict=False):
        setattr(model.trainer_spec, f"{role}_piece", name)
        setattr(model.trainer_spec, f"{role}_id", CONTROL_TOKENS.index(name))
    for name in [*CONTROL_TOKENS, *(f"[UNUSED_{slot}]" for slot in range(reserved))]:
        model.pieces.add(piece=name, type=proto.UNKNOWN if name == "[UNK]" else proto.CONTROL)
    for piece in whole_tokens:
        model.pieces.add(piece=piece, score=-SCORE_STEP)
    for piece, score in sorted(learnt.items(), key=lambda item: (-item[1], item[0])):
        model.pieces.add(piece=piece, score=round(score / SCORE_STEP) * SCORE_STEP)
    model.trainer_spec.vocab_size = len(model.pieces)
    return from_sentencepiece(model)


def _alphabet(words: Mapping[str, int]) -> set[str]:
    """Returns the characters that get a piece, which are all but the very rarest."""
    letters = np.frombuffer("".join(words).encode("utf-32-le"), np.uint32)
    frequencies = np.repeat(np.fromiter(words.values(), float), np.fromiter(map(len, words), int))
    counts = np.bincount(letters, frequencies, minlength=1)  # [code points]
    counts[0] = 0  # SentencePiece cannot hold it.
    rarest_first = np.argsort(counts, kind="stable")
    covered = rarest_first[np.cumsum(counts[rarest_first]) > counts.sum() * _UNCOVERED_CHARACTERS]
    return {"▁", *map(chr, covered.tolist())}


def _learn_pieces(
    words: Mapping[str, int],
    rare: Mapping[str, Sequence[int]],
    alphabet: set[str],
    size: int,
    raw: bool,
) -> dict[str, float]:
    """Returns at most `size` pieces with their log probabilities, the whole alphabet among them."""
    plain = alphabet - {"▁", "▅"}  # SentencePiece has its own use for these.
    usable = [w for w in words if len(w) <= _LONGEST_TRAINING_WORD and plain.issuperset(w)]
    frequencies = np.fromiter(map(words.__getitem__, usable), np.int64, len(usable))
    limit = max(_MIN_TRAINING_WORDS, _WORDS_PER_PIECE * size)
    best = np.lexsort((text_hashes(usable), -frequencies))[:limit]
    counts = dict(
        zip(map(usable.__getitem__, best.tolist()), frequencies[best].tolist(), strict=True)
    )
    seeds = _seed_pieces(counts, rare, size) if counts else []
    scores = _prune_with_sentencepiece(counts, seeds, size, raw) if seeds else {}
    # Its pruning drops many words of one sign, such as 😭, which would then take two tokens.
    total = sum(counts.values())
    scores = {f"▁{word}": log(n / total) for word, n in counts.items() if len(word) == 1} | scores
    floor = min(scores.values(), default=-10.0)
    letters = {character: scores.get(character, floor) for character in alphabet}
    # In vocab.txt, `▁##a` would read as the `a` that continues a word, and `▁[SEP]` as a control.
    longer = [piece for piece in scores if len(piece) > 1 and not piece.startswith(("▁##", "▁["))]
    longer.sort(key=lambda piece: (-scores[piece], piece))
    return letters | {piece: scores[piece] for piece in longer[: size - len(letters)]}


def _prune_with_sentencepiece(
    counts: Mapping[str, int], seeds: Sequence[tuple[str, int]], size: int, raw: bool
) -> dict[str, float]:
    """Returns the seeds that SentencePiece keeps, with their scores. It adds only characters."""
    written = io.BytesIO()
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.writelines(f"{piece}\t{score}\n" for piece, score in seeds)
        file.flush()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(f"{word}\t{count}" for word, count in counts.items()),
            input_format="tsv",
            seed_sentencepieces_file=file.name,
            model_writer=written,
            vocab_size=size + 1,  # Its own <unk> is not kept.
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            split_by_unicode_script=raw,
            split_by_number=raw,
            bos_id=-1,
            eos_id=-1,
            num_threads=_THREADS,
            minloglevel=2,
        )
    pieces = proto.Model.FromString(written.getvalue()).pieces
    return {piece.piece: piece.score for piece in pieces if piece.type == proto.NORMAL}


def _seed_pieces(
    counts: Mapping[str, int], rare: Mapping[str, Sequence[int]], size: int
) -> list[tuple[str, int]]:
    """Returns as candidates the shared beginnings, endings and short middles that cover most text.

    Left to itself, SentencePiece seeds from substrings that distinct words share. It then misses
    common whole words, and the same text takes about a quarter more tokens.
    """
    words = pa.array([f"▁{word}" for word in counts])
    shared_keys = range(1, MIN_POSTS + 1)  # Any distinct keys will do for a shared word.
    keys = chain.from_iterable(rare.get(word, shared_keys) for word in counts)
    post_keys = np.fromiter(keys, np.uint32).reshape(-1, MIN_POSTS)
    score = partial(_shared_pieces, words, np.fromiter(counts.values(), float), post_keys)
    # A group has the starts, and the shortest and longest length, of some pieces. The first few
    # are endings and middles, and the rest beginnings. No piece is in two, so each counts alone.
    inside = range(1, pc.max(pc.utf8_length(words)).as_py())
    groups = [(inside, 5, _LONGEST_PIECE), (inside, 4, 4), (inside, 3, 3), (inside, 2, 2)]
    groups += [(range(1), length, length) for length in range(2, _LONGEST_PIECE + 1)]
    with ThreadPoolExecutor(_THREADS) as threads:
        table = pa.concat_tables(threads.map(lambda group: score(*group), groups))
    best = table.sort_by([("covered", "descending"), ("piece", "ascending")])
    best = best[: _SEEDS_PER_PIECE * size]
    return list(zip(best["piece"].to_pylist(), best["covered"].to_pylist(), strict=True))


def _shared_pieces(
    words: pa.Array,
    counts: np.ndarray,
    post_keys: np.ndarray,
    starts: range,
    shortest: int,
    longest: int,
) -> pa.Table:
    """Returns each `piece` cut at `starts` that several posts share, and how much it `covered`."""
    lengths = pc.utf8_length(words).to_numpy()
    sources = [np.flatnonzero(lengths >= start + shortest) for start in starts]
    cuts = [
        pc.utf8_slice_codeunits(words.take(source), start, start + longest)
        for start, source in zip(starts, sources, strict=True)
    ]
    encoded, source = pa.concat_arrays(cuts).dictionary_encode(), np.concatenate(sources)
    pieces, piece_ids = encoded.dictionary, encoded.indices.to_numpy()
    shared = is_shared(merge_post_keys(piece_ids, post_keys[source], len(pieces)))
    frequencies = np.bincount(piece_ids, counts[source]).astype(np.int64)
    table = pa.table({"piece": pieces, "covered": frequencies * pc.utf8_length(pieces).to_numpy()})
    return table.filter(shared).filter(~pc.match_substring_regex(pc.field("piece"), LONG_NUMBER))
