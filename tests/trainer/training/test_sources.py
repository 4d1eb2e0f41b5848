from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from trainer.training.backend_errors import in_one_line
from trainer.training.data.sources import InMemory, Mixture, RecordFiles


def write_files(folder, label, sizes):
    paths = [str(folder / f"{label}{number}") for number in range(len(sizes))]
    for number, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        with tf.io.TFRecordWriter(path) as writer:
            for row in range(size):
                writer.write(f"{label}{number}.{row}".encode())
    return RecordFiles(paths, sizes)


def take(source, count, start=0, seed=0):
    rows = next(iter(source.forever(seed, start, shuffle_buffer=16).batch(count)))
    return tf.nest.flatten(rows)[0].numpy().tolist()


@pytest.fixture(params=["files", "memory"])
def source(request, tmp_path):
    if request.param == "files":
        return write_files(tmp_path, "a", [1, 9, 4, 7, 2, 5, 8, 3, 6, 5])
    return InMemory({"row": np.arange(50)})


def test_an_epoch_holds_every_row_once_in_an_order_of_its_own(source):
    rows = take(source, 100)
    assert len(set(rows[:50])) == 50
    assert sorted(rows[:50]) == sorted(rows[50:])
    assert rows[:50] != rows[50:]
    assert rows != take(source, 100, seed=1)


def test_the_stream_can_be_entered_anywhere(source):
    rows = take(source, 200)
    for start in (1, 37, 50, 123):
        assert take(source, 60, start) == rows[start : start + 60]


def test_entering_after_a_trillion_rows_replays_nothing(source):
    assert take(source, 20, 10**12 + 5) == take(source, 25, 10**12)[5:]


def test_a_mixture_follows_its_weights_and_each_source_repeats_by_itself(tmp_path):
    sources = [write_files(tmp_path, "a", [10]), write_files(tmp_path, "b", [100, 100])]
    mixture = Mixture(sources, [3, 1])
    rows = take(mixture, 400)
    seen = Counter(rows)
    assert [seen[f"a0.{row}".encode()] for row in range(10)] == [30] * 10
    assert [count for row, count in seen.items() if row.startswith(b"b")] == [1] * 100
    assert take(mixture, 100, start=203) == rows[203:303]
    assert take(mixture, 20, 10**12 + 1) == take(mixture, 30, 10**12 - 9)[10:]


def test_a_failure_within_a_graph_is_told_without_its_stack(tmp_path):
    rows = iter(RecordFiles([f"{tmp_path}/gone"], [1]).once())
    with pytest.raises(tf.errors.NotFoundError) as failure:
        tf.function(lambda: next(rows), autograph=False)()
    assert in_one_line(failure.value) == f"{tmp_path}/gone; No such file or directory"
