import gzip
import json

import numpy as np

from beam_pipelines.core.dataset.report.statistics import Statistics

STORED = {
    "lengths": [0, 2, 1],
    "fills": [],
    "uses": [3, 0, 1],
    "days": {"2024-05-01": 3},
    "days_by_value": {"party\t1f\t2024-05-01": 3},
    "languages": {"it": 3},
    "authors": {},
    "repairs": {},
    "clusters": {"7": [2, "ciao"]},
    "samples": [[2**64 - 1, "Ciao!", "ciao !", "7"]],
}


def test_stored_statistics_are_read_summed_and_written_in_the_same_form():
    statistics = Statistics.from_bytes(gzip.compress(json.dumps(STORED).encode()))
    assert statistics.fills.dtype == statistics.uses.dtype == np.int64
    assert json.loads(gzip.decompress(statistics.to_bytes())) == STORED

    more = Statistics(lengths=np.array([0, 1]), samples=[(5, "A", "a", "8")])
    total = Statistics.total([statistics, more])
    assert total.lengths.tolist() == [0, 3, 1]
    assert [sample[3] for sample in total.samples] == ["8", "7"]
