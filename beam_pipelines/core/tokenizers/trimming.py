"""Fits a published vocabulary to a corpus: trims unused pieces, and fills reserved slots."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import orjson
import tokenizers

from beam_pipelines.core.tokenizers.building import vocab_txt
from beam_pipelines.core.tokenizers.tokenizer import (
    JSON_FILE,
    WORDPIECE_FILE,
    Tokenizer,
    is_reserved,
)
from beam_pipelines.errors import UserError

NEW_TOKEN = -1  # This is the original id of a token that has filled a reserved slot.

_MIN_COUNT_OF_NEW_TOKEN = 5  # A rarer token would not be trained.
_SHARE_OF_FIRST_WORDS = 1 / 16  # About so many words stand at the start of a post.
_BYTE_PIECE = re.compile("<0x...", re.DOTALL)  # SentencePiece falls back on pieces such as <0xE2>.


def trim_vocabulary(
    tokenizer: Tokenizer, word_counts: Mapping[str, int], max_pieces: int
) -> Tokenizer:
    """Returns the tokenizer with at most `max_pieces` pieces, those that the corpus uses most.

    Nothing is added and the order stays, so each piece can take its own row of the model's weights,
    and the model shrinks too. A word whose pieces all stay is cut as before. Up to half of the
    pieces are characters that the corpus lacks, for other text.
    """
    content, pieces = orjson.loads(tokenizer.files[JSON_FILE]), tokenizer.pieces
    prefix = content["model"].get("continuing_subword_prefix") or ""
    ids = {piece: index for index, piece in enumerate(pieces)}
    parts: dict[int, list[int]] = {}  # BPE can make a piece only from its parts.
    for first, second, whole in _merges(content["model"]):
        parts.setdefault(ids[whole], []).extend([ids[first], ids[second]])

    letters = [i for i, piece in enumerate(pieces) if len(piece.removeprefix(prefix) or piece) == 1]
    piece_counts = _piece_counts(tokenizer, word_counts)
    used = np.argsort(-piece_counts, kind="stable")[: np.count_nonzero(piece_counts)].tolist()
    used_characters = set("".join(pieces[index] for index in used))
    kept = {*tokenizer.special.all, *_added_tokens(content).values()}
    kept |= {i for i in letters if tokenizer.is_byte_level or pieces[i][-1] in used_characters}
    kept |= {i for i, piece in enumerate(pieces) if _BYTE_PIECE.fullmatch(piece)}
    if len(kept) > max_pieces:
        raise UserError(
            f"--vocab_size={max_pieces} cannot spell these posts. Give at least {len(kept)}."
        )

    def keep(wanted: Iterable[int], limit: int) -> None:
        """Keeps each wanted piece, with all its parts, if they fit within `limit` pieces."""
        for index in wanted:
            needed, waiting = set(), [index]
            while waiting:
                part = waiting.pop()
                if part not in kept and part not in needed:
                    needed.add(part)
                    waiting += parts.get(part, [])
            if len(kept) + len(needed) <= limit:
                kept.update(needed)

    keep(letters, max_pieces // 2)
    keep([*used, *letters], max_pieces)
    return _keep_only(tokenizer, content, sorted(kept))


def free_slots(tokenizer: Tokenizer) -> list[int]:
    """Returns the ids of the reserved slots that can be filled.

    Only WordPiece's can be, without changing how other text is cut.
    """
    if not tokenizer.is_wordpiece:
        return []
    return [index for index, piece in enumerate(tokenizer.pieces) if is_reserved(piece)]


def fill_free_slots(
    tokenizer: Tokenizer,
    placeholders: Sequence[str],
    word_counts: Mapping[str, int],
    max_pieces: int,
) -> Tokenizer:
    """Fills up to `max_pieces` slots with placeholders, and then with the commonest unknown signs.

    No other id changes.
    """
    signs = [
        word
        for word, count in sorted(word_counts.items(), key=lambda item: (-item[1], item[0]))
        if count >= _MIN_COUNT_OF_NEW_TOKEN and not any(map(str.isalnum, word))
    ]
    encoded = zip(signs, tokenizer.encode(signs), strict=True)
    unknown = [sign for sign, ids in encoded if tokenizer.special.unknown in ids]
    known = set(tokenizer.pieces)
    wanted = [token for token in [*placeholders, *unknown] if token not in known][:max_pieces]
    added = dict(zip(free_slots(tokenizer), wanted, strict=False))

    pieces = [added.get(index, piece) for index, piece in enumerate(tokenizer.pieces)]
    content = orjson.loads(tokenizer.files[JSON_FILE])
    content["model"]["vocab"] = {piece: index for index, piece in enumerate(pieces)}
    content["added_tokens"] = [
        entry for entry in content["added_tokens"] if entry["id"] not in added
    ]
    changed = tokenizers.Tokenizer.from_buffer(orjson.dumps(content))
    # They are matched before BERT's own normalizer and splitter can take them apart.
    changed.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in added.values()])
    files = {JSON_FILE: changed.to_str().encode(), WORDPIECE_FILE: vocab_txt(pieces)}
    return Tokenizer(files, tokenizer.special)


def original_ids(tokenizer: Tokenizer, original: Tokenizer) -> np.ndarray | None:
    """Returns, for each id, the same piece's id in `original`, or NEW in a filled slot.

    Returns None if `tokenizer` was not made from `original` by filling and trimming.
    """
    if tokenizer.vocab_size == original.vocab_size:
        pairs = list(enumerate(zip(tokenizer.pieces, original.pieces, strict=True)))
        if all(new == old or is_reserved(old) for _, (new, old) in pairs):
            return np.array([index if new == old else NEW_TOKEN for index, (new, old) in pairs])
        return None
    known = {piece: index for index, piece in enumerate(original.pieces)}
    ids = np.array([known.get(piece, NEW_TOKEN) for piece in tokenizer.pieces])
    new = {tokenizer.pieces[index] for index in np.flatnonzero(ids == NEW_TOKEN)}
    is_filled = len(new) <= sum(map(is_reserved, original.pieces))
    is_filled &= new <= _added_tokens(orjson.loads(tokenizer.files[JSON_FILE])).keys()
    is_trimmed = len(ids) < original.vocab_size and (np.diff(ids[ids != NEW_TOKEN]) > 0).all()
    return ids if is_filled and is_trimmed else None


def _piece_counts(tokenizer: Tokenizer, word_counts: Mapping[str, int]) -> np.ndarray:
    """Returns how often each id would occur in the corpus."""
    # Byte-level BPE cuts a word differently at the start of a post, where no space leads it.
    shares = {" ": 1.0, "": _SHARE_OF_FIRST_WORDS} if tokenizer.is_byte_level else {"": 1.0}
    counts, piece_counts = np.array(list(word_counts.values())), np.zeros(tokenizer.vocab_size)
    for lead, share in shares.items():
        ids = tokenizer.encode([lead + word for word in word_counts])
        piece_counts += np.bincount(
            ids.values, share * np.repeat(counts, ids.lengths), len(piece_counts)
        )
    return piece_counts


def _added_tokens(content: dict[str, Any]) -> dict[str, int]:
    tokens = content["added_tokens"]
    return {entry["content"]: entry["id"] for entry in tokens if not is_reserved(entry["content"])}


def _merges(model: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Returns the two parts of each BPE merge, and the piece that they make."""
    prefix = model.get("continuing_subword_prefix") or ""
    pairs = (x.split(" ") if isinstance(x, str) else x for x in model.get("merges", []))
    return [(first, second, first + second.removeprefix(prefix)) for first, second in pairs]


def _keep_only(tokenizer: Tokenizer, content: dict[str, Any], kept: list[int]) -> Tokenizer:
    """Returns the tokenizer with only the `kept` ids, renumbered. It changes `content`."""
    model, ids = content["model"], {old: new for new, old in enumerate(kept)}
    if isinstance(model["vocab"], list):  # A unigram model lists [piece, score].
        model["vocab"] = [entry for old, entry in enumerate(model["vocab"]) if old in ids]
        model["unk_id"] = ids.get(model["unk_id"])
    else:
        model["vocab"] = {piece: ids[old] for piece, old in model["vocab"].items() if old in ids}
    if "merges" in model:
        model["merges"] = [x[:2] for x in _merges(model) if all(p in model["vocab"] for p in x)]
    added = [entry for entry in content["added_tokens"] if entry["id"] in ids]
    content["added_tokens"] = [entry | {"id": ids[entry["id"]]} for entry in added]
    content |= {"padding": None, "post_processor": None}  # They hold ids too.

    special = replace(
        tokenizer.special,
        **{role: ids[old] for role, old in vars(tokenizer.special).items() if old is not None},
    )
    small = tokenizers.Tokenizer.from_buffer(orjson.dumps(content))
    end = (tokenizer.pieces[tokenizer.special.end], special.end)
    start = (tokenizer.pieces[tokenizer.special.start], special.start)
    small.post_processor = tokenizers.processors.BertProcessing(end, start)
    return Tokenizer({JSON_FILE: small.to_str().encode()}, special)
