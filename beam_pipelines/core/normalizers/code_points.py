"""Many words as one array of code points, for NumPy to work on."""

from collections.abc import Sequence

import numpy as np

GAP = ord("\n")


def spell(words: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Code points with a gap after each word; each word's length; and the place of its gap."""
    letters = np.frombuffer("\n".join([*words, ""]).encode("utf-32-le"), "<u4")
    ends = np.flatnonzero(letters == GAP)
    return letters, np.diff(ends, prepend=-1) - 1, ends


def unspell(letters: np.ndarray) -> list[str]:
    return letters.tobytes().decode("utf-32-le").split("\n")[:-1]
