"""Reads a dataset folder as another program would: by its documented files, with TensorFlow."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import sentencepiece
import tensorflow as tf


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write_jsonl(path, texts, prefix="p"):
    return write_lines(
        path, (json.dumps({"id": f"{prefix}{n}", "text": t}) for n, t in enumerate(texts))
    )


def read_features(paths):
    rows = defaultdict(list)
    for record in tf.data.TFRecordDataset(list(map(str, paths))).as_numpy_iterator():
        for name, feature in tf.train.Example.FromString(record).features.feature.items():
            rows[name].append(list(getattr(feature, feature.WhichOneof("kind")).value))
    return rows


class Outputs:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.manifest = json.loads((self.folder / "manifest.json").read_text())
        paths = sorted(self.folder.glob("commits/*.json"))
        parts = [self.manifest, *(json.loads(path.read_text()) for path in paths)]
        # A start replaces all that precedes it, and a kill may leave it beside its manifest.
        parts = parts[max((n for n, part in enumerate(parts) if "settings" in part), default=0) :]
        replaced = {number for part in parts for number in part.get("replaces", ())}
        standing = [part for part in parts if part.get("number") not in replaced]
        amendments = [each for part in parts for each in part.get("amendments", ())]
        standing += [each for each in amendments if each["increment"] not in replaced]
        removed = {path for each in amendments for path in each["removes"]}
        listed = (shard for part in standing for shard in part["shards"])
        self.shards = [shard for shard in listed if shard["path"] not in removed]

    def paths(self, kind):
        listed = [self.folder / s["path"] for s in self.shards if s["path"].startswith(f"{kind}/")]
        # A kill right after a commit leaves its files under the hidden names of docs/log.md.
        hidden = [path.with_name(f".{path.name}.pending") for path in listed]
        return [old if old.exists() else new for old, new in zip(hidden, listed, strict=True)]

    @property
    def corpus(self):
        return [row for path in self.paths("corpus") for row in pq.read_table(path).to_pylist()]

    @property
    def texts(self):
        return sorted(row["text"] for row in self.corpus)

    @property
    def rejects(self):
        lines = (line for path in self.paths("rejects") for line in path.read_bytes().splitlines())
        return list(map(json.loads, lines))

    @property
    def record_bytes(self):
        return [path.read_bytes() for kind in ("train", "eval") for path in self.paths(kind)]

    def encode(self, text):
        model = str(self.folder / "preprocessing" / "spiece.model")
        return sentencepiece.SentencePieceProcessor(model).encode(text)

    def posts(self, kind):
        """The ids of each post in packed rows, unmasked and without start or end."""
        rows = {name: np.array(values) for name, values in read_features(self.paths(kind)).items()}
        if not rows:
            return []
        row, slot = np.nonzero(rows["masked_lm_weights"])
        ids = rows["input_ids"]
        ids[row, rows["masked_lm_positions"][row, slot]] = rows["masked_lm_ids"][row, slot]
        return [
            each[numbers == number][1:-1].tolist()
            for each, numbers in zip(ids, rows["sequence_ids"], strict=True)
            for number in range(1, numbers.max() + 1)
        ]

    def unlisted(self):
        kinds = ("train", "eval", "corpus", "rejects", "fingerprints", "_work")
        present = {path for kind in kinds for path in self.folder.glob(f"{kind}/*")}
        return present - {self.folder / shard["path"] for shard in self.shards}
