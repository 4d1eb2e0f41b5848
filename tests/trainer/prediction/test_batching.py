"""Batching for a runner, and the TensorFlow runner."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_pipelines.core.base.sequences import Sequences
from tests.trainer import toys
from trainer.prediction.batching import Batcher, Runner
from trainer.prediction.tensorflow_runner import TensorFlowRunner

SPECIAL = toys.TOKENIZER.special
POSITIONS = 600

text_lengths = st.lists(st.integers(0, 40) | st.integers(0, 700), max_size=90)


def numbered_texts(lengths):
    return [[10 + number] * length for number, length in enumerate(lengths)]


def framed(texts, max_tokens):
    return [[SPECIAL.start, *ids[: min(max_tokens, POSITIONS) - 2], SPECIAL.end] for ids in texts]


@pytest.fixture(scope="module")
def echo():
    traced_shapes = []

    def forward(texts):
        traced_shapes.append(texts.input_ids.shape)
        return texts.input_ids

    return Batcher(TensorFlowRunner(forward), SPECIAL, POSITIONS), traced_shapes


@settings(max_examples=40)
@given(text_lengths, st.integers(3, 700))
def test_any_texts_pass_whole_through_a_few_graphs(echo, lengths, max_tokens):
    batcher, traced_shapes = echo
    texts = numbered_texts(lengths)
    outputs = batcher.token_outputs(Sequences.from_lists(texts), max_tokens)
    found = sorted((index, ids.tolist()) for index, ids in outputs)
    assert found == list(enumerate(framed(texts, max_tokens)))
    assert len(traced_shapes) <= 9


class SummingRunner(Runner):
    """Gives the sum of each slot's ids."""

    def __init__(self, batch_rows):
        self.batch_rows = batch_rows
        self.shapes = set()

    def fixed_batch_rows(self, row_length):
        return self.batch_rows

    def __call__(self, texts):
        self.shapes.add((*texts.input_ids.shape, texts.starts.shape[1]))
        slots = np.arange(texts.starts.shape[1])
        in_slot = texts.sequence_ids[:, None, :] == slots[None, :, None] + 1
        return (in_slot * texts.input_ids[:, None, :]).sum(axis=2, keepdims=True)


@settings(max_examples=40)
@given(text_lengths, st.integers(3, 700), st.sampled_from([None, 1, 6]))
def test_each_text_gets_its_slots_vector_in_the_shape_asked_for(lengths, max_tokens, batch_rows):
    texts, runner = numbered_texts(lengths), SummingRunner(batch_rows)
    batcher = Batcher(runner, SPECIAL, POSITIONS)
    found = [
        pair
        for indices, sums in batcher.slot_outputs(Sequences.from_lists(texts), max_tokens)
        for pair in zip(indices.tolist(), sums[:, 0].tolist(), strict=True)
    ]
    assert sorted(found) == list(enumerate(map(sum, framed(texts, max_tokens))))
    if batch_rows and texts:
        assert [rows for rows, _, _ in runner.shapes] == [batch_rows]


def test_batching_and_the_predictors_can_be_imported_without_tensorflow():
    """Nor do they load the other libraries that would make one --text wait."""
    script = (
        "import sys, trainer.workflows.predicting; "
        "sys.exit(bool({'tensorflow', 'scipy', 'ml_dtypes'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=toys.ROOT).returncode == 0
