"""Fits a published vocabulary to a corpus: trims unused pieces, and fills reserved slots."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import orjson
import tokenizers

from beam_pipelines.core.tokenizers.tokenizer import (
    JSON_FILE,
    WORDPIECE_FILE,
    Tokenizer,
    is_reserved,
)
from beam_pipelines.errors import UserError

NEW = -1  # In `original_ids`.

_FEWEST_USES = 5  # A rarer token would not be trained.


# Shrinks a published vocabulary to the pieces that a corpus uses, and so the model with it.
#
# Nothing is added and the order stays, so each piece can take its own row of the model's weights. A
# word whose pieces all stay is cut as before.


def trimmed(tokenizer: Tokenizer, word_counts: Mapping[str, int], most: int) -> Tokenizer:
    """At most `most` pieces. Up to half are characters that the corpus lacks, for other text."""
    content, pieces = orjson.loads(tokenizer.files[JSON_FILE]), tokenizer.pieces
    prefix = content["model"].get("continuing_subword_prefix") or ""
    ids = {piece: index for index, piece in enumerate(pieces)}
    parts: dict[int, list[int]] = {}  # BPE can make a piece only from its parts.
    for first, second, whole in _merges(content["model"]):
        parts.setdefault(ids[whole], []).extend([ids[first], ids[second]])

    letters = [i for i, piece in enumerate(pieces) if len(piece.removeprefix(prefix) or piece) == 1]
    uses = _uses(tokenizer, word_counts)
    used = np.argsort(-uses, kind="stable")[: np.count_nonzero(uses)].tolist()
    spelt = set("".join(pieces[index] for index in used))
    kept = {*tokenizer.special.all, *_added(content).values()}
    kept |= {i for i in letters if tokenizer.is_byte_level or pieces[i][-1] in spelt}
    kept |= {i for i, piece in enumerate(pieces) if len(piece) == 6 and piece.startswith("<0x")}
    if len(kept) > most:
        raise UserError(f"--vocab_size={most} cannot spell these posts. Give at least {len(kept)}.")

    def keep(wanted: Iterable[int], limit: int) -> None:
        for index in wanted:
            needed, waiting = set(), [index]
            while waiting:
                if (each := waiting.pop()) not in kept and each not in needed:
                    needed.add(each)
                    waiting += parts.get(each, [])
            if len(kept) + len(needed) <= limit:
                kept.update(needed)

    keep(letters, most // 2)
    keep([*used, *letters], most)
    return _only(tokenizer, content, sorted(kept))


def original_ids(tokenizer: Tokenizer, original: Tokenizer) -> np.ndarray | None:
    """By id, the same piece's id in `original`, or NEW where it has filled a reserved slot. None
    if `tokenizer` was not made from `original` by filling and trimming."""
    if tokenizer.vocab_size == original.vocab_size:
        pairs = list(enumerate(zip(tokenizer.pieces, original.pieces, strict=True)))
        if all(new == old or is_reserved(old) for _, (new, old) in pairs):
            return np.array([index if new == old else NEW for index, (new, old) in pairs])
        return None
    known = {piece: index for index, piece in enumerate(original.pieces)}
    ids = np.array([known.get(piece, NEW) for piece in tokenizer.pieces])
    new = {tokenizer.pieces[index] for index in np.flatnonzero(ids == NEW)}
    is_filled = len(new) <= sum(map(is_reserved, original.pieces))
    is_filled &= new <= _added(orjson.loads(tokenizer.files[JSON_FILE])).keys()
    is_trimmed = len(ids) < original.vocab_size and (np.diff(ids[ids != NEW]) > 0).all()
    return ids if is_filled and is_trimmed else None


def _uses(tokenizer: Tokenizer, word_counts: Mapping[str, int]) -> np.ndarray:
    # Byte-level BPE cuts a word otherwise at the start of a post, where about one in 16 stands.
    places = {" ": 1.0, "": 1 / 16} if tokenizer.is_byte_level else {"": 1.0}
    counts, uses = np.array(list(word_counts.values())), np.zeros(tokenizer.vocab_size)
    for lead, share in places.items():
        ids = tokenizer.encode([lead + word for word in word_counts])
        uses += np.bincount(ids.values, share * np.repeat(counts, ids.lengths), len(uses))
    return uses


def _added(content: dict[str, Any]) -> dict[str, int]:
    tokens = content["added_tokens"]
    return {each["content"]: each["id"] for each in tokens if not is_reserved(each["content"])}


def _merges(model: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each pair, and the piece that it makes."""
    prefix = model.get("continuing_subword_prefix") or ""
    pairs = (x.split(" ") if isinstance(x, str) else x for x in model.get("merges", []))
    return [(first, second, first + second.removeprefix(prefix)) for first, second in pairs]


def _only(tokenizer: Tokenizer, content: dict[str, Any], kept: list[int]) -> Tokenizer:
    model, ids = content["model"], {old: new for new, old in enumerate(kept)}
    if isinstance(model["vocab"], list):  # Unigram's [piece, score].
        model["vocab"] = [each for old, each in enumerate(model["vocab"]) if old in ids]
        model["unk_id"] = ids.get(model["unk_id"])
    else:
        model["vocab"] = {piece: ids[old] for piece, old in model["vocab"].items() if old in ids}
    if "merges" in model:
        model["merges"] = [x[:2] for x in _merges(model) if all(p in model["vocab"] for p in x)]
    added = [each for each in content["added_tokens"] if each["id"] in ids]
    content["added_tokens"] = [each | {"id": ids[each["id"]]} for each in added]
    content |= {"padding": None, "post_processor": None}  # They hold ids too.

    special = replace(
        tokenizer.special,
        **{k: ids[x] for k, x in vars(tokenizer.special).items() if x is not None},
    )
    small = tokenizers.Tokenizer.from_buffer(orjson.dumps(content))
    end, start = ((tokenizer.pieces[kept[index]], index) for index in (special.end, special.start))
    small.post_processor = tokenizers.processors.BertProcessing(end, start)
    return Tokenizer({JSON_FILE: small.to_str().encode()}, special)


def free_slots(tokenizer: Tokenizer) -> list[int]:
    """Only WordPiece's can be filled without changing how other text is cut."""
    if orjson.loads(tokenizer.files[JSON_FILE])["model"].get("continuing_subword_prefix") != "##":
        return []
    return [index for index, piece in enumerate(tokenizer.pieces) if is_reserved(piece)]


def with_new_tokens(
    tokenizer: Tokenizer, placeholders: Sequence[str], word_counts: Mapping[str, int], most: int
) -> Tokenizer:
    """Adds up to `most`: placeholders, then the commonest unknown signs. No other id changes."""
    signs = [
        word
        for word, count in sorted(word_counts.items(), key=lambda item: (-item[1], item[0]))
        if count >= _FEWEST_USES and not any(map(str.isalnum, word))
    ]
    encoded = zip(signs, tokenizer.encode(signs), strict=True)
    unknown = [sign for sign, ids in encoded if tokenizer.special.unknown in ids]
    known = set(tokenizer.pieces)
    wanted = [token for token in [*placeholders, *unknown] if token not in known][:most]
    added = dict(zip(free_slots(tokenizer), wanted, strict=False))

    pieces = [added.get(index, piece) for index, piece in enumerate(tokenizer.pieces)]
    content = orjson.loads(tokenizer.files[JSON_FILE])
    content["model"]["vocab"] = {piece: index for index, piece in enumerate(pieces)}
    content["added_tokens"] = [each for each in content["added_tokens"] if each["id"] not in added]
    changed = tokenizers.Tokenizer.from_buffer(orjson.dumps(content))
    # Matched before BERT's own normalizer and splitter can take them apart.
    changed.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in added.values()])
    lines = "".join(f"{piece}\n" for piece in pieces)
    files = {JSON_FILE: changed.to_str().encode(), WORDPIECE_FILE: lines.encode()}
    return Tokenizer(files, tokenizer.special)
