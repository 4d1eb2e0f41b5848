"""First weights that know more than random ones, so that a short run learns more."""

import math

import numpy as np

from beam_pipelines.core.records.schema import SpecialIds
from trainer.families.bart import BartConfig
from trainer.model_folder.weights import Arrays

_NEIGHBOUR_SHARPNESS = 5.0  # About how far the neighbour's score stands above the others'.

WIDEST = 256  # Wider models are trained for long, and were not tried.

# Against 0.02 for random ones. At 0.1 a model of width 256 learns little.
_SPREAD = 0.05
_NOISE = 0.25  # Of the random table, so that tokens with the same neighbours still differ.


# First weights with which attention heads already look at a token's neighbours.
#
# From random weights, a transformer spends much of a short run as a bag of words, until it finds
# out what positions mean. Here positions are sinusoids, on which a shift is a rotation; a head
# whose keys are its queries rotated attends at a fixed distance. The architecture does not change.


class NeighbourStart:
    def __init__(self, width: int, heads: int) -> None:
        self._width, self._heads = width, heads
        self._head_width = width // heads
        # Heads read the fast waves, which tell adjacent places apart. Radians a position.
        self._fast = np.geomspace(3, 0.3, self._head_width // 2)
        self._slow = np.geomspace(0.3, 0.001, (width + 1) // 2 - len(self._fast))

    def positions(self, count: int) -> np.ndarray:
        """[count, width]: a sine and a cosine column for each wave."""
        angles = np.outer(np.arange(count), np.concatenate([self._fast, self._slow]))
        table = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(count, -1)
        return table[:, : self._width].astype(np.float32)

    def query_and_key(self) -> tuple[np.ndarray, np.ndarray]:
        """Two [width, width] kernels. Heads attend at distances -1, +1, -2, +2, …"""
        query, key = np.zeros((2, self._width, self._width), np.float32)
        sines = 2 * np.arange(len(self._fast))
        for head in range(self._heads):
            distance = (head // 2 + 1) * (1 if head % 2 else -1)
            cos, sin = np.cos(distance * self._fast), np.sin(distance * self._fast)
            own = head * self._head_width + sines
            query[sines, own] = query[sines + 1, own + 1] = 1
            key[sines, own] = key[sines + 1, own + 1] = cos
            key[sines, own + 1], key[sines + 1, own] = sin, -sin
        # Half of a normalized embedding is its position, and scores are divided by √(head width).
        gain = np.float32(np.sqrt(2 * _NEIGHBOUR_SHARPNESS / np.sqrt(self._head_width)))
        return gain * query, gain * key


# First weights with which a BART already copies its input.
#
# Most of denoising is copying, which takes two attention layers working together, and random
# weights need thousands of steps to find that. So the first encoder layer starts by adding to each
# token a rotated image of the one before it, and the first cross-attention by looking for the image
# of the token just written, and fetching the token that carries it. The architecture does not
# change.


_COPY_SHARPNESS = 8.0  # About how far the right token's score stands above the others'.
_COPY_GAIN = 3.0  # The fetched token must outweigh the one just written.


def copying_start(arrays: Arrays, config: BartConfig, random: np.random.Generator) -> Arrays:
    """`arrays` are random weights, which it builds on."""
    width = config.d_model
    waves = np.geomspace(3, 0.02, min(width // 4, width // config.encoder_attention_heads) // 2)
    # Positions take the first columns, a sine and a cosine for each wave, and tokens the rest.
    tokens = np.eye(width)[:, 2 * len(waves) :]  # [width, token columns]
    size = tokens.shape[1]
    images = tokens @ _orthonormal(size, size, random)

    table = random.standard_normal((config.vocab_size, width), np.float32) * size**-0.5
    table[:, : 2 * len(waves)] = 0
    angles = np.outer(np.arange(len(arrays["encoder_entry.positions.table"])), waves)
    positions = np.zeros((len(angles), width))
    positions[:, : 2 * len(waves)] = np.dstack([np.sin(angles), np.cos(angles)]).reshape(
        len(angles), -1
    )
    positions *= config.embedding_scale * np.sqrt(2 / size)  # As strong, by column, as tokens.
    replaced = {
        "tokens.table": table,
        "encoder_entry.positions.table": positions,
        "decoder_entry.positions.table": positions,
    }

    back_query, back_key = _one_place_back(waves, width, config.encoder_attention_heads)
    heads = config.decoder_attention_heads
    views = np.hstack([_orthonormal(size, width // heads, random) for _ in range(heads)])
    views *= np.sqrt(_COPY_SHARPNESS * np.sqrt(2 * heads / width))
    added = {
        "encoder_layers.0.attention.query.kernel": back_query,
        "encoder_layers.0.attention.key.kernel": back_key,
        "encoder_layers.0.attention.value.kernel": tokens @ tokens.T,
        "encoder_layers.0.attention.output.kernel": tokens @ images.T,
        "decoder_layers.0.cross_attention.query.kernel": tokens @ views,
        "decoder_layers.0.cross_attention.key.kernel": images @ views,
        "decoder_layers.0.cross_attention.value.kernel": np.sqrt(_COPY_GAIN) * tokens @ tokens.T,
        "decoder_layers.0.cross_attention.output.kernel": np.sqrt(_COPY_GAIN) * tokens @ tokens.T,
    }
    replaced |= {name: arrays[name] + array for name, array in added.items()}
    return arrays | {name: array.astype(np.float32) for name, array in replaced.items()}


def _one_place_back(waves: np.ndarray, width: int, heads: int) -> tuple[np.ndarray, np.ndarray]:
    """Query and key kernels. On sinusoids, a shift by one place is a rotation."""
    query, key = np.zeros((2, width, width // heads))
    sines, cos, sin = 2 * np.arange(len(waves)), np.cos(waves), np.sin(waves)
    query[sines, sines] = query[sines + 1, sines + 1] = 1
    key[sines, sines] = key[sines + 1, sines + 1] = cos
    key[sines, sines + 1], key[sines + 1, sines] = -sin, sin
    lead = max(2 * np.sum(1 - cos), 1) / np.sqrt(width // heads)  # Over the next best place.
    gain = np.sqrt(_COPY_SHARPNESS / lead)
    return gain * np.tile(query, heads), gain * np.tile(key, heads)


def _orthonormal(rows: int, columns: int, random: np.random.Generator) -> np.ndarray:
    side = max(rows, columns)
    return np.linalg.qr(random.standard_normal((side, side)))[0][:rows, :columns]


# First embeddings, in which tokens that stand among the same neighbours already lie close.
#
# Counting finds in seconds what a short run from random embeddings spends most of its steps on.


def first_embeddings(rows: np.ndarray, special: SpecialIds, random_table: np.ndarray) -> np.ndarray:
    """From clean `rows` of ids, [vocabulary, width]. A token that they lack stays random."""
    # These take a second to load, and every model imports this module.
    from scipy import sparse
    from sklearn.utils.extmath import randomized_svd

    width = random_table.shape[1]
    before, after = rows[:, :-1].ravel(), rows[:, 1:].ravel()
    inside = (after != special.padding) & (after != special.start)
    seen, pairs = np.unique(np.stack([before[inside], after[inside]]), return_inverse=True)
    followers = sparse.csr_array((np.ones(inside.sum()), pairs.reshape(2, -1)), [len(seen)] * 2)
    counts = sparse.hstack([followers, followers.T]).tocoo()  # [seen, right and left neighbours]

    # Roots of each token's shares, with a little more stress on the rarer neighbours.
    uses, popularity = counts.sum(axis=1), counts.sum(axis=0) / counts.sum()
    counts.data = np.sqrt(counts.data / (uses[counts.row] + 2))
    counts.data /= (popularity[counts.col] + 1e-4) ** 0.125
    axes, weights, _ = randomized_svd(counts.tocsr(), width, n_iter=1, random_state=0)
    vectors = axes * np.sqrt(weights)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6
    vectors -= vectors.mean(axis=0)
    # Turned, or the first few units, which also hold the positions, would take most of it.
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((width, width))).Q
    vectors = vectors @ turn[: len(weights)]

    table = random_table.copy()
    table[seen] = vectors * (_SPREAD / (vectors.std() or math.inf)) + _NOISE * table[seen]
    return table
