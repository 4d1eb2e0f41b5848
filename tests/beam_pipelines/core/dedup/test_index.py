import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.dedup import index
from beam_pipelines.core.dedup.fingerprint import BANDS


@given(st.integers(0, 2**32), st.integers(1, 30), st.lists(st.integers(0, 20), max_size=4))
def test_a_scan_finds_the_oldest_and_newest_post_with_each_band(seed, count, sizes):
    rng = np.random.default_rng(seed)
    values = rng.integers(2**32, size=400, dtype=np.uint32)
    bands = rng.choice(values, (count, BANDS))
    entries = np.empty(sum(sizes), index.BANDS_ENTRY)
    entries["number"] = np.arange(1, len(entries) + 1)
    entries["bands"] = rng.choice(values, (len(entries), BANDS))
    scan = [chunk.tobytes() for chunk in np.split(entries, np.cumsum(sizes, dtype=int))]

    expected = set()
    for (row, _), band in np.ndenumerate(bands):
        numbers = entries["number"][(entries["bands"] == band).any(axis=1)].tolist()
        expected.update((row, number) for number in numbers[:1] + numbers[-1:])
    pairs = index.scan_for_candidates(bands, [scan])
    assert list(zip(*pairs, strict=True)) == sorted(expected)
