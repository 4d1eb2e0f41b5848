"""One dataset and one BERT, ready for rondine-train and for the peer to train on."""

import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import harness

PRESET = harness.ROOT / "configs" / "models" / "bert-mini.json"
ROWS = 16  # In a batch, where the two sides race.

_NO_LABEL = -100  # As PyTorch spells it.


class BertTask:
    def __init__(self, posts: list[dict[str, str]], folder: Path, *flags: str) -> None:
        self.folder, self.dataset, self._log = folder, folder / "dataset", folder / "log"
        path = harness.write_posts(folder / "posts.jsonl", posts)
        paths = [f"--input={path}", f"--output={self.dataset}"]
        harness.measure(harness.python("beam_pipelines.prepare", *paths, *flags), log=self._log)
        self.vocab_size = json.loads((self.dataset / "manifest.json").read_text())["vocab_size"]

    def config(self, dropout: float) -> dict:
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        return json.loads(PRESET.read_text()) | rates | {"vocab_size": self.vocab_size}

    def train(self, dropout: float, *flags: str) -> tuple[list[dict], harness.Cost]:
        """Runs rondine-train, and gives the lines of its metrics.jsonl."""
        run = Path(tempfile.mkdtemp(dir=self.folder))
        model, config = run / "model", run / "config.json"
        config.write_text(json.dumps(self.config(dropout)))
        paths = [f"--data={self.dataset}", f"--model={config}", f"--model_dir={model}"]
        cost = harness.measure(harness.python("trainer.train", *paths, *flags), log=self._log)
        return list(map(json.loads, (model / "metrics.jsonl").read_text().splitlines())), cost

    def speed(self, dropout: float, *flags: str) -> float:
        """At the peer's work: its share of masks, and as many tokens in a batch."""
        work = [f"--train_batch_size={ROWS}", "--masked_lm_prob=0.15", "--num_train_steps=60"]
        return speed(self.train(dropout, *work, "--max_eval_rows=16", *flags)[0])

    def peer_speed(self, dropout: float, *flags: str) -> float:
        return self.train_peer(dropout, "--seconds=20", *flags)["tokens_per_second"]

    def train_peer(self, dropout: float, *flags: str) -> dict:
        """On the same posts, with as many real tokens in a batch, and the same eval masks."""
        config = self.config(dropout)
        del config["training"]
        train = [np.where(y < 0, x, y).tolist() for x, y in _posts(self.dataset / "train")]
        task = {
            "config": config,
            "tokenizer": str(self.dataset / "preprocessing" / "tokenizer.json"),
            "posts_in_a_batch": round(ROWS * 128 / statistics.fmean(map(len, train))),
            "train": train,
            "eval": [[x.tolist(), y.tolist()] for x, y in _posts(self.dataset / "eval")],
        }
        (path := self.folder / "task.json").write_text(json.dumps(task))
        return harness.peer("transformers_bert", path, *flags)


def speed(metrics: list[dict]) -> float:
    """Real tokens a second, leaving out the first line, which includes tracing the step."""
    rates = [line["tokens_per_second"] for line in metrics if line["split"] == "train"]
    return statistics.harmonic_mean(rates[1:])


def _posts(folder: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each post of packed records: its masked ids, and the labels of those that are targets."""
    import tensorflow as tf

    for record in tf.data.TFRecordDataset(sorted(map(str, folder.iterdir()))).as_numpy_iterator():
        features = tf.train.Example.FromString(record).features.feature
        ids, posts, places, targets = (
            np.array(features[name].int64_list.value)
            for name in ("input_ids", "sequence_ids", "masked_lm_positions", "masked_lm_ids")
        )
        labels = np.full_like(ids, _NO_LABEL)
        labels[places[places > 0]] = targets[places > 0]
        for post in range(1, posts.max() + 1):
            yield ids[posts == post], labels[posts == post]
