"""Labelling: roberta-base against transformers, one post at a time, and a whole corpus.

speed    The same distinct posts, from raw text to probabilities, after each side has warmed up.
calls    A loaded bert-tiny classifier answers one post a call.
corpus   rondine-predict labels every post into Parquet, with a classifier of one narrow layer.

The heads are random, which changes no time. `make bench-labelling` downloads and runs all three.
"""

import json
import os
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq

from benchmarks import harness
from trainer.models.backend import load_tensorflow
from trainer.predict import load

BASE, TINY = "FacebookAI/roberta-base", "google/bert_uncased_L-2_H-128_A-2"
_WARM_UP = 110  # Enough posts for every size of batch.


def speed(texts: list[str], work: Path, count: int, peer_batch: int) -> None:
    chosen = random.Random(0).sample(sorted(set(texts)), _WARM_UP + count)
    warm_up, chosen = chosen[:_WARM_UP], chosen[_WARM_UP:]
    (work / "texts.json").write_text(json.dumps([warm_up, chosen]))
    harness.peer("transformers_labelling", "make", BASE, work / "base")
    theirs = harness.peer(
        "transformers_labelling", "label", work / "base", work / "texts.json", peer_batch
    )
    model = load(work / "base")
    model(warm_up)
    wall, cpu = time.monotonic(), time.process_time()
    answers = [list(result.probabilities.values()) for result in model(chosen)]
    ours = {"wall": time.monotonic() - wall, "cpu": time.process_time() - cpu}
    for name, each in {"transformers": theirs, "Rondine": ours}.items():
        by_wall, by_cpu = count / each["wall"], count / each["cpu"]
        print(f"{name:14}{by_wall:7.1f} posts a second, {by_cpu:.1f} a CPU second")
    difference = np.abs(np.subtract(answers, theirs["answers"])).max()
    print(
        f"{theirs['wall'] / ours['wall']:.2f} times as fast, {theirs['cpu'] / ours['cpu']:.2f} by "
        f"CPU time. Probabilities differ by {difference:.0e}."
    )


def calls(texts: list[str], work: Path, count: int) -> None:
    """Every tenth text is up to 20 posts joined, so that all lengths come up."""
    model, dice = load(_classifier(work)), random.Random(0)
    model(["a first call"])
    before, seconds = psutil.Process().memory_info().rss, []
    for number in range(count):
        if number % 10:
            text, began = dice.choice(texts), time.process_time()
            model([text])
            seconds.append(time.process_time() - began)
        else:
            model([" ".join(dice.choices(texts, k=dice.randint(2, 20)))])
    grown = (psutil.Process().memory_info().rss - before) / 1e6
    print(f"One post: {1000 * np.mean(seconds):.1f} CPU ms. {count:,} calls: {grown:+.0f} MB.")


def corpus(posts: Path, work: Path) -> None:
    model, output = _classifier(work, layers=1, width=32, heads=1), work / "labelled.parquet"
    flags = f"--model_dir={model}", f"--input={posts}", f"--output={output}"
    cost = harness.measure(harness.python("trainer.predict", *flags), log=work / "log")
    print(f"{pq.read_metadata(output).num_rows:,} rows: {cost}")


def _classifier(work: Path, **sizes: int) -> Path:
    """With the vocabulary of Google's bert-tiny, and the social normalizer."""
    load_tensorflow()
    from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
    from trainer.exchange.opening import open_pretrained
    from trainer.families.config import LabelColumn
    from trainer.families.options import ArchitectureOptions
    from trainer.model_folder.folder import ModelFolder
    from trainer.models.model import build_model

    source, columns = open_pretrained(TINY), (LabelColumn("label", tuple("abcd")),)
    config = replace(
        ArchitectureOptions(**sizes).apply_to_new(source.config), label_columns=columns
    )
    weights = build_model(config).initial_weights(np.random.default_rng(0))
    social = replace(source.preprocessing, settings=NormalizerSettings("social", "en"))
    source = replace(source, config=config, preprocessing=social, read_weights=lambda: weights)
    ModelFolder.at(str(work / "tiny")).fill(source.as_files())
    return work / "tiny"


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("part", choices=["speed", "calls", "corpus"])
    parser.add_argument("--count", type=int, help="of posts (default: 600), or calls (10,000)")
    parser.add_argument("--peer_batch", type=int, default=16)
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    print(harness.machine())
    with tempfile.TemporaryDirectory() as work:
        if arguments.part == "corpus":
            corpus(arguments.input, Path(work))
            return
        posts = harness.read_posts(arguments.input, arguments.every)
        texts = [post["text"] for post in posts if post["text"].strip()]
        if arguments.part == "speed":
            speed(texts, Path(work), arguments.count or 600, arguments.peer_batch)
        else:
            calls(texts, Path(work), arguments.count or 10_000)


if __name__ == "__main__":
    main()
