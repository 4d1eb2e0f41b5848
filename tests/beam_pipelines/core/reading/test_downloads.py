"""How often planning and reading download an input's bytes."""

import gzip
import random

import pytest

from beam_pipelines.core.base import gcs
from beam_pipelines.core.dataset.inputs.known_inputs import KnownInputs
from beam_pipelines.core.reading.find_files import find_files
from beam_pipelines.core.reading.posts import ReadSettings


@pytest.mark.parametrize(
    ("suffix", "lines", "by_a_worker"),
    [("", 10, False), ("", 200, True), (".gz", 400, True), (".gz", 30_000, True)],
)
def test_each_byte_is_downloaded_about_once(
    bucket, bucket_server, monkeypatch, suffix, lines, by_a_worker
):
    monkeypatch.setattr(gcs, "_BYTES_IN_MEMORY", 100_000)
    size, noise = 0, random.Random(0)
    for number in range(3):
        posts = (f'{{"text": "{noise.randbytes(25).hex()}"}}\n' for _ in range(lines))
        content = (gzip.compress if suffix else bytes)("".join(posts).encode())
        bucket_server.put("fake", f"folder/{number}.jsonl{suffix}", content, {})
        size += len(content)
    readings, _, _ = KnownInputs(ReadSettings()).plan_all(find_files(bucket).files)
    assert len(bucket_server.requests) == 2 + 3  # Finding the folder, and one for each file.
    assert bucket_server.downloaded <= 3 * gcs.START_BYTES
    if by_a_worker:  # It has nothing of what the launcher saw.
        gcs._start_of.cache_clear()
    assert [len(list(reading.records())) for reading in readings] == [lines] * 3
    assert size <= bucket_server.downloaded <= 1.5 * size
