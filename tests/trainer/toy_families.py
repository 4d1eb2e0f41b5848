"""A tiny model of each family, trained once for all the tests, and datasets of running text."""

import json
from dataclasses import replace

import numpy as np
import tensorflow as tf

from beam_pipelines.core.dataset.commits import Counts
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.records.packing import continuous_rows
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.core.records.tfrecords import to_tfrecords
from beam_pipelines.core.settings import Settings
from beam_pipelines.core.tokenizers.building import from_alphabet
from tests import datasets
from tests.trainer import toys
from trainer.families import family_of
from trainer.families.config_files import parse_config, read_preset
from trainer.families.family import DECODER, ENCODER
from trainer.families.options import ArchitectureOptions
from trainer.models.layers import Dropout, PackedPast
from trainer.models.model import build_model

PRESETS = {"bert": "bert-tiny", "bart": "bart-tiny", "gpt2": "gpt-nano"}
FLAGS = {
    "layers": 1,
    "heads": 2,
    "width": 32,
    "dropout": 0.05,
    "num_train_steps": 160,
    "save_checkpoints_steps": 140,
    "keep_checkpoints": 2,
    "train_batch_size": 8,
    "learning_rate": 0.01,
    "precision": "float32",
}


def trained(family, dataset, tmp_path_factory):
    """The folder of an unbroken run on the toy posts. Copy it before changing it."""
    folder = tmp_path_factory.getbasetemp() / f"trained-{family}"
    if not folder.exists():
        toys.train(folder, data=dataset, model=PRESETS[family], **FLAGS)
    return folder


def random_model(family, vocab_size=None, labels=(), **sizes):
    """Every weight is large and random, so that a leak or a forgotten bias shows."""
    shape = ArchitectureOptions(
        **{"layers": 2, "heads": 2, "width": 16, "context": 24, "bias": True} | sizes
    )
    preset = "modernbert-tiny" if family == "modernbert" else PRESETS.get(family, "bert-tiny")
    values = json.loads(read_preset(preset)) | {"model_type": family, "local_attention": 4}
    config = parse_config(json.dumps(values).encode(), preset, vocab_size or len(toys.PIECES))
    model = build_model(replace(shape.apply_to_new(config), label_columns=labels))
    random = np.random.default_rng(0)
    spreads = {"table": 1.0, "kernel": 0.3}
    arrays = {
        name: random.normal(0, spreads.get(name.rpartition(".")[2], 0.05), x.shape)
        for name, x in model.arrays().items()
    }
    model.assign({name: x + name.endswith("scale") for name, x in arrays.items()})
    return model


def logits(model, texts, sources=None):
    """For texts packed into one padded row, with no cache. A BART reads `sources` too."""
    return row_logits(model, packed(texts), sources and packed(sources)).numpy()[0, :-1]


def row_logits(model, row, source_row):
    ids, numbers = row
    kind = family_of(model.config).kind
    if kind is ENCODER:
        states = model.states(ids, numbers, Dropout())
    elif kind is DECODER:
        states = model(ids, PackedPast(numbers), Dropout())
    else:
        source = model.encode(*source_row, Dropout())
        states = model.decode(ids, numbers, PackedPast(numbers), source, Dropout())
    return model.token_logits(states)


def packed(texts):
    ids = [token for text in texts for token in text]
    numbers = [number for number, text in enumerate(texts, 1) for _ in text]
    return tf.constant([[*ids, 0]]), tf.constant([[*numbers, 0]])


def write_running_text(folder, train, held_out, length=8):
    """A dataset of characters, with one file for each text of `train`."""
    tokenizer = from_alphabet(sorted(set("".join([*train, held_out]))))
    settings = RecordSettings("continuous", length)
    texts = {f"train/{n}.tfrecord": text for n, text in enumerate(train)}
    records = {}
    for name, text in (texts | {"eval/0.tfrecord": held_out}).items():
        batches = list(map(to_tfrecords, continuous_rows(tokenizer.encode([text])[0], settings)))
        records[name] = b"".join(each.tobytes() for each in batches), sum(map(len, batches))
    stored, counts = Settings(settings, "none", 0.1), Counts(len(texts), len(texts))
    return datasets.start(folder, stored, Preprocessing.plain(tokenizer), records, counts)
