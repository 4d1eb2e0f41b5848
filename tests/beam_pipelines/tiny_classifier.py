"""A compiled classifier that is made without TensorFlow, and whose answers are known exactly.

Each character of the raw text adds its weight to the logit of "loud". So nearly every text has a
probability of its own, and a normalized text has another than its raw one.
"""

import math
import tempfile

import numpy as np
import pyarrow.parquet as pq
import pytest

from beam_pipelines.core.base.files import Folder, file_checksum
from beam_pipelines.core.classifier import graph
from beam_pipelines.core.classifier.answers import LabelColumn
from beam_pipelines.core.classifier.compiled import Description, write_classifier
from beam_pipelines.core.dataset.commits import CLASSIFIER
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.building import from_alphabet

COLUMNS = ["id", "label", "probability_calm", "probability_loud"]


def _weight(piece):
    return (ord(piece) % 7 - 3.001) / 64 if len(piece) == 1 and piece.isalpha() else 0


def answer(raw):
    """The row of labels/ that a post with this ASCII text must have, but for its id."""
    loud = 1 / (1 + math.exp(-sum(map(_weight, raw))))
    return {
        "label": "loud" if loud > 0.5 else "calm",
        "probability_calm": pytest.approx(1 - loud, abs=1e-5),
        "probability_loud": pytest.approx(loud, abs=1e-5),
    }


def write(path, identity="tiny", kind="class"):
    """Writes it where a labelled dataset keeps its own, which `--classifier` takes as a model."""
    openvino = graph.import_openvino()
    ops, tokenizer = openvino.opset13, from_alphabet([chr(code) for code in range(32, 127)])
    weights = np.array([[0, _weight(piece)] for piece in tokenizer.pieces], np.float32)
    ids = ops.parameter([-1, -1], np.int32)
    logits = ops.reduce_sum(ops.gather(weights, ids, 0), 1)
    with tempfile.TemporaryDirectory() as temporary:
        stored = Folder(temporary)
        openvino.save_model(openvino.Model(logits, [ids]), stored.join(graph.OPERATIONS), False)
        checksums = {name: file_checksum(stored.join(name)) for name in stored.names("")}
        graph.Manifest(checksums, width=1, close_margin=0).write(stored)
        columns = (LabelColumn("label", ("calm", "loud"), kind),)
        description = Description("tiny", identity, columns, max_tokens=1000)
        folder = Folder(str(path)) / CLASSIFIER
        write_classifier(folder, description, stored, Preprocessing.plain(tokenizer))
    return str(path)


def assert_labelled(folder, raw_texts):
    """Read as folders, labels/ has one row for each post and copy, with its raw text's answer."""

    def rows(name):
        return pq.read_table(folder / name).to_pylist() if any(folder.glob(f"{name}/[!.]*")) else []

    stored = sorted(row["id"] for row in rows("corpus") + rows("copies"))
    labels = sorted(rows("labels"), key=lambda row: row["id"])
    assert labels == [{"id": id} | answer(raw_texts[id]) for id in stored]
    return stored
