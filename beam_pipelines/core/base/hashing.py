"""Hashes that are the same on every machine and in every release."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest


def text_hashes(texts: Sequence[str] | pa.Array | pa.ChunkedArray, seed: int = 0) -> np.ndarray:
    """Returns [texts] uint64: the XXH3 hash of each text's UTF-8 bytes."""
    if isinstance(texts, pa.Array | pa.ChunkedArray):
        encoded = pc.cast(texts, pa.large_binary()).to_pylist()
    else:
        encoded = map(str.encode, texts)
    return np.fromiter(map(xxh3_64_intdigest, encoded, repeat(seed)), np.uint64, len(texts))


def splitmix64(values: np.ndarray) -> np.ndarray:
    """Returns a well-spread uint64 for each uint64. This is the SplitMix64 finalizer."""
    values = values ^ (values >> 30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> 27
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> 31
    return values
