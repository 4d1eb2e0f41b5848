"""Initializations that do better than random weights, so that a short run learns more.

None of them changes an architecture. All are plain NumPy, and return new or changed arrays.
"""

import math

import numpy as np

from beam_pipelines.core.records.schema import SpecialIds
from trainer.families.bart import BartConfig
from trainer.families.bert import BertConfig
from trainer.families.weights import Arrays

# The widest model that gets `bigram_embeddings`. Wider ones are trained for long, and are untried.
MAX_BIGRAM_WIDTH = 256

# About how far the attention score of the wanted token stands above the other tokens'.
_NEIGHBOUR_MARGIN = 5.0
_COPY_MARGIN = 8.0
_COPY_GAIN = 3.0  # The token that is fetched must outweigh the one that was just written.

_EMBEDDING_STD = 0.05  # Random ones have 0.02. At 0.1, a model of width 256 learns little.
# This much of the random table is added, so that tokens with the same neighbours still differ.
_EMBEDDING_NOISE = 0.25


def scale_residual_projections(arrays: Arrays, layers: int) -> Arrays:
    """Scales down the kernels that write to the residual stream, as GPT-2 does.

    Each layer adds two terms to that stream, whose variance must not grow with the depth.
    """
    for name, array in arrays.items():
        if name.endswith(("attention.output.kernel", "contract.kernel")):
            array /= math.sqrt(2 * layers)
    return arrays


def attend_to_neighbours(arrays: Arrays, config: BertConfig) -> Arrays:
    """Changes a BERT's random weights so that its first layer attends to each token's neighbours.

    From random weights, a transformer spends much of a short run as a bag of words, until it finds
    out what positions mean. Here positions are sinusoids, on which a shift is a rotation. So a head
    whose keys are its queries, rotated, attends at a fixed distance: -1, +1, -2, +2 and so on.
    """
    width, heads = config.hidden_size, config.num_attention_heads
    head_width = width // heads
    # Frequencies are in radians a position. Heads read the high ones, which tell neighbours apart.
    high = np.geomspace(3, 0.3, head_width // 2)
    low = np.geomspace(0.3, 0.001, (width + 1) // 2 - len(high))
    table = _sinusoids(config.max_position_embeddings, np.concatenate([high, low]))
    amplitude = 2 * config.initializer_range
    arrays["bert.positions.table"] = amplitude * table[:, :width].astype(np.float32)

    query, key = np.zeros((2, width, width), np.float32)
    for head in range(heads):
        distance = head // 2 + 1
        offset = distance if head % 2 else -distance
        columns = slice(head * head_width, (head + 1) * head_width)
        query[:, columns], key[:, columns] = _shift_kernels(high, offset, width, head_width)
    # Half of a normalized embedding is its position, and scores are divided by √(head width).
    gain = np.float32(np.sqrt(2 * _NEIGHBOUR_MARGIN / np.sqrt(head_width)))
    arrays["bert.layers.0.attention.query.kernel"] += gain * query
    arrays["bert.layers.0.attention.key.kernel"] += gain * key
    return arrays


def copy_the_input(arrays: Arrays, config: BartConfig, random: np.random.Generator) -> Arrays:
    """Changes a BART's random weights so that it starts out by copying its input.

    Most of denoising is copying. That takes two attention layers that work together, an induction
    circuit, which random weights need thousands of steps to find. So the first encoder layer adds
    to each token a rotated image of the one before it. The first cross-attention looks for the
    image of the token that was just written, and fetches the token that carries it.
    """
    width = config.d_model
    encoder_head_width = width // config.encoder_attention_heads
    frequencies = np.geomspace(3, 0.02, min(width // 4, encoder_head_width) // 2)
    # Positions take the first columns of a state, and tokens the rest.
    position_width = 2 * len(frequencies)
    token_width = width - position_width
    token_basis = np.eye(width)[:, position_width:]  # [width, token width]
    image_basis = token_basis @ _orthonormal(token_width, token_width, random)

    tokens = random.standard_normal((config.vocab_size, width), np.float32) * token_width**-0.5
    tokens[:, :position_width] = 0
    positions = np.zeros((len(arrays["encoder_entry.positions.table"]), width))
    positions[:, :position_width] = _sinusoids(len(positions), frequencies)
    # This makes a column of the positions as strong as a column of the tokens.
    positions *= config.embedding_scale * np.sqrt(2 / token_width)
    replaced = {
        "tokens.table": tokens,
        "encoder_entry.positions.table": positions,
        "decoder_entry.positions.table": positions,
    }

    query, key = _previous_token_kernels(frequencies, width, config.encoder_attention_heads)
    # Each decoder head compares tokens with images in a random subspace of its own.
    heads = config.decoder_attention_heads
    subspaces = np.hstack([_orthonormal(token_width, width // heads, random) for _ in range(heads)])
    subspaces *= np.sqrt(_COPY_MARGIN * np.sqrt(2 * heads / width))
    amplified_tokens = np.sqrt(_COPY_GAIN) * token_basis @ token_basis.T
    added = {
        "encoder_layers.0.attention.query.kernel": query,
        "encoder_layers.0.attention.key.kernel": key,
        "encoder_layers.0.attention.value.kernel": token_basis @ token_basis.T,
        "encoder_layers.0.attention.output.kernel": token_basis @ image_basis.T,
        "decoder_layers.0.cross_attention.query.kernel": token_basis @ subspaces,
        "decoder_layers.0.cross_attention.key.kernel": image_basis @ subspaces,
        "decoder_layers.0.cross_attention.value.kernel": amplified_tokens,
        "decoder_layers.0.cross_attention.output.kernel": amplified_tokens,
    }
    replaced |= {name: arrays[name] + array for name, array in added.items()}
    return arrays | {name: array.astype(np.float32) for name, array in replaced.items()}


def bigram_embeddings(
    rows: np.ndarray, special: SpecialIds, random_table: np.ndarray
) -> np.ndarray:
    """Returns token embeddings, [vocabulary, width], from the bigrams in unmasked `rows` of ids.

    Tokens that stand among the same neighbours lie close. Counting finds in seconds what a short
    run from random embeddings spends most of its steps on. A token that is not seen stays random.
    """
    # These are slow to load, and every model imports this module.
    from scipy import sparse
    from sklearn.utils.extmath import randomized_svd

    width = random_table.shape[1]
    left, right = rows[:, :-1].ravel(), rows[:, 1:].ravel()
    in_a_post = (right != special.padding) & (right != special.start)
    seen, bigrams = np.unique(np.stack([left[in_a_post], right[in_a_post]]), return_inverse=True)
    ones = np.ones(in_a_post.sum())
    followers = sparse.csr_array((ones, bigrams.reshape(2, -1)), shape=(len(seen), len(seen)))
    counts = sparse.hstack([followers, followers.T]).tocoo()  # [seen, right and left neighbours]

    # Take the root of each neighbour's probability, with a little more stress on the rarer ones.
    token_counts = counts.sum(axis=1)
    neighbour_probs = counts.sum(axis=0) / counts.sum()
    counts.data = np.sqrt(counts.data / (token_counts[counts.row] + 2))
    counts.data /= (neighbour_probs[counts.col] + 1e-4) ** 0.125
    vectors, singular_values, _ = randomized_svd(counts.tocsr(), width, n_iter=1, random_state=0)
    vectors = vectors * np.sqrt(singular_values)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6
    vectors -= vectors.mean(axis=0)
    # Without a rotation, most of the variance would be in the first units, which hold positions.
    vectors = vectors @ _orthonormal(len(singular_values), width, np.random.default_rng(0))

    table = random_table.copy()
    scale = _EMBEDDING_STD / (vectors.std() or math.inf)
    table[seen] = vectors * scale + _EMBEDDING_NOISE * table[seen]
    return table


def _sinusoids(positions: int, frequencies: np.ndarray) -> np.ndarray:
    """Returns a row for each position, with a sine and a cosine column for each frequency."""
    angles = np.outer(np.arange(positions), frequencies)
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(positions, -1)


def _shift_kernels(
    frequencies: np.ndarray, offset: int, width: int, head_width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the query and key kernels, [width, head width], of a head that attends at `offset`.

    The first columns of the states must hold `_sinusoids` of these frequencies.
    """
    query, key = np.zeros((2, width, head_width))
    sines = 2 * np.arange(len(frequencies))
    cosines = sines + 1
    cos, sin = np.cos(offset * frequencies), np.sin(offset * frequencies)
    query[sines, sines] = query[cosines, cosines] = 1
    key[sines, sines] = key[cosines, cosines] = cos
    key[sines, cosines] = sin
    key[cosines, sines] = -sin
    return query, key


def _previous_token_kernels(
    frequencies: np.ndarray, width: int, heads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns query and key kernels, [width, width], with which all heads attend one token back."""
    head_width = width // heads
    query, key = _shift_kernels(frequencies, -1, width, head_width)
    # Before the gain, this is how far that token's score stands above the next best position's.
    margin = max(2 * np.sum(1 - np.cos(frequencies)), 1) / np.sqrt(head_width)
    gain = np.sqrt(_COPY_MARGIN / margin)
    return gain * np.tile(query, heads), gain * np.tile(key, heads)


def _orthonormal(rows: int, columns: int, random: np.random.Generator) -> np.ndarray:
    """Returns a random matrix whose rows or columns, whichever are fewer, are orthonormal."""
    side = max(rows, columns)
    return np.linalg.qr(random.standard_normal((side, side)))[0][:rows, :columns]
