import subprocess
import sys

import pytest

from beam_pipelines.stages import ranking


@pytest.mark.extended
def test_tensorflow_transform_keeps_the_commonest_terms_in_order(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(ranking, "MAX_TERMS", 4)
    counts = [[["a roma", 3], ["raro", 1], ["è", 5]], [], [["#LaScuola", 9], ["b", 3], ["a", 2]]]
    with ranking.TermRanker() as ranker:
        assert list(ranker.rank(counts)) == [("#LaScuola", 9), ("è", 5), ("b", 3), ("a roma", 3)]
    assert not list(tmp_path.iterdir())


def test_a_ranker_that_was_started_for_nothing_is_ended():
    with ranking.TermRanker() as ranker:
        process = ranker.start()._process
    assert process.returncode == -9


def test_it_can_start_before_beam_is_imported():
    check = "import sys, beam_pipelines.prepare; sys.exit('apache_beam' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
