"""Tiny datasets and models, made without Beam. Importing this gives TensorFlow two CPU devices."""

import csv
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from beam_pipelines.core.base.files import read_file
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.dataset.commits import Counts
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.records.packing import masked_rows
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.core.records.tfrecords import to_tfrecords
from beam_pipelines.core.settings import Settings
from beam_pipelines.core.tokenizers.building import from_wordpiece
from tests import datasets
from trainer import train as train_command
from trainer.families.bert import BertConfig
from trainer.models.backend import load_tensorflow

load_tensorflow()
import tensorflow as tf  # noqa: E402

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

ROOT = Path(__file__).parents[2]

# A post takes all its words from one topic, so context tells a model more than frequency does.
TOPICS = [
    ["pasta", "pizza", "pane"],
    ["gol", "palla", "stadio"],
    ["sole", "mare", "spiaggia"],
    ["voto", "legge", "senato"],
    ["treno", "ritardo", "binario"],
    ["libro", "pagina", "autore"],
]
WORDS = [word for topic in TOPICS for word in topic]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[UNUSED_0]", *WORDS, "##ne", "##tto"]
TOKENIZER = from_wordpiece(PIECES)
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "max_position_embeddings": 64,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def config(**changes):
    return BertConfig(**{"vocab_size": len(PIECES), **SIZES, **changes})


def write_config(path, **changes):
    path.write_text(json.dumps(SIZES | changes))
    return str(path)


def posts(count, seed=0, shortest=4, longest=12):
    random = np.random.default_rng(seed)
    return [
        " ".join(random.choice(TOPICS[topic], random.integers(shortest, longest + 1)))
        for topic in random.integers(len(TOPICS), size=count)
    ]


def labelled(count, seed=0, noise=0.0, longest=7):
    """Rows of a table. With `noise`, that share of the topics is drawn anew.

    Longer posts, of so few different words, would mostly be near copies of each other."""
    random, table = np.random.default_rng(seed), []
    for text in posts(count, seed, longest=longest):
        topic = WORDS.index(text.split()[0]) // 3
        named = random.integers(len(TOPICS)) if random.random() < noise else topic
        table.append({"text": text.upper(), "topic": TOPICS[named][0], "food": int(topic == 0)})
    return table


def write_table(path, table):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, table[0])
        writer.writeheader()
        writer.writerows(table)
    return path


def rows(texts, settings, tokenizer=TOKENIZER):
    ids: Sequences = tokenizer.encode(texts)
    batches = list(masked_rows(ids, settings, tokenizer, np.random.default_rng(0)))
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def write_dataset(
    folder, train=None, held_out=None, tokenizer=TOKENIZER, normalizer=None, **settings
):
    settings = RecordSettings(**{"max_seq_length": 32, "max_predictions_per_seq": 5, **settings})
    train = train or posts(600)
    held_out = posts(150, seed=1) if held_out is None else held_out
    texts = {f"train/{n}.tfrecord": train[n::3] for n in range(3)} | {"eval/0.tfrecord": held_out}
    records = {n: to_tfrecords(rows(texts[n], settings, tokenizer)) for n in texts if texts[n]}
    count = len(train) + len(held_out)
    return datasets.start(
        folder,
        Settings(settings, "none", 0.2),
        Preprocessing(normalizer or NormalizerSettings(), Lexicon(), tokenizer),
        {name: (each.tobytes(), len(each)) for name, each in records.items()},
        Counts(count, count),
    )


def train(model_dir, **flags):
    return train_command.train(train_command.TrainOptions(model_dir=model_dir, **flags))


def run(command, *arguments):
    """Runs a command's module in this process, and returns its exit status or message."""
    with mock.patch("sys.argv", ["rondine", *arguments]), pytest.raises(SystemExit) as stopped:
        command.main()
    return stopped.value.code


def start_command(module, env=None, **flags):
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    return subprocess.Popen(
        [sys.executable, "-m", module, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=ROOT,
        env=env,
    )


def metrics(model_dir, split):
    lines = read_file(f"{model_dir}/metrics.jsonl").splitlines()
    return [line for line in map(json.loads, lines) if line["split"] == split]


def losses(model_dir, split="train"):
    return {line["step"]: line["loss"] for line in metrics(model_dir, split)}
