"""Labelling: a race with the best CPU runtimes, one post at a time, and a whole corpus.

speed    A fine-tuned base model labels its task's test file, from raw text to a Parquet table in
         memory. Each side has warmed up on the dev file, and gives its rate and its macro F1.
calls    A loaded bert-tiny classifier answers one post a call.
corpus   rondine-predict labels every post into Parquet, with a classifier of one narrow layer.

Without --classifier, speed fine-tunes one, or finds it in the --work of benchmarks.finetune.
"""

import csv
import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.metrics import f1_score

from benchmarks import harness
from benchmarks.finetune import TASKS, Task, finetune
from trainer.models.backend import cpu_has_bfloat16, load_tensorflow
from trainer.predict import load

TINY = "google/bert_uncased_L-2_H-128_A-2"
ONNX_INT8 = "ONNX Runtime, int8"

_WARM_UP = 200
_PEER_BATCH = 32


def race(task: Task, classifier: Path, student: Path | None, work: Path, count: int | None) -> None:
    """Prints a line for each side. Of several label columns, the first is scored."""
    rows = {}
    for split in ("dev", "test"):
        with task.file(split).open(newline="", encoding="utf-8") as file:
            rows[split] = list(csv.DictReader(file))
    warm_up, texts = ([row["text"] for row in rows[split]] for split in ("dev", "test"))
    warm_up, texts = warm_up[:_WARM_UP], texts[:count]
    truth = [row[task.columns[0]] for row in rows["test"]][:count]
    (work / "texts.json").write_text(json.dumps([warm_up, texts]))
    flags = [f"--input={classifier}", f"--output={work / 'exported'}", "--to=huggingface"]
    harness.measure(harness.python("trainer.convert", *flags), log=work / "log")
    exported = work / "exported" / (task.columns[0] if len(task.columns) > 1 else "")

    def ours(model: Path, cores: int | None = None, **flags: object) -> dict:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_rondine, model, flags, cores, warm_up, texts).result()

    def peer(job: str, *arguments: str) -> dict:
        files = (exported, work / "texts.json", _PEER_BATCH)
        return harness.peer("transformers_labelling", job, *files, *arguments)

    fastest = "bfloat16" if cpu_has_bfloat16() else "float32"
    sides = {
        "Rondine, float32": lambda: ours(classifier, precision="float32"),
        ONNX_INT8: lambda: peer("in_onnx_runtime"),
        f"transformers, {fastest}": lambda: peer("in_transformers", fastest),
        "stock OpenVINO": lambda: peer("in_openvino"),
        "Rondine": lambda: ours(classifier),
        "Rondine, on one core": lambda: ours(classifier, cores=1),
        "Rondine, int8": lambda: ours(classifier, precision="int8"),
    }
    if student:
        together = {"teacher": str(classifier)}
        sides["student and teacher"] = lambda: ours(student, **together)
        sides["the same, int8"] = lambda: ours(student, precision="int8", **together)

    print(f"{len(texts):,} posts{'':14}a second  a CPU second  macro F1  float32's labels")
    done = {}
    for name, run in sides.items():
        done[name] = each = run()
        same = np.mean(np.equal(each["labels"], done["Rondine, float32"]["labels"]))
        print(
            f"{name:24}{len(texts) / each['wall']:9.1f}{len(texts) / each['cpu']:14.1f}"
            f"{100 * f1_score(truth, each['labels'], average='macro'):10.1f}{same:18.1%}",
            flush=True,
        )
    for name in list(sides)[4:]:
        by_wall, by_cpu = (done[ONNX_INT8][clock] / done[name][clock] for clock in ("wall", "cpu"))
        print(f"{name}: {by_wall:.2f} times {ONNX_INT8}, and {by_cpu:.2f} by CPU time.")
    scaling = done["Rondine, on one core"]["wall"] / done["Rondine"]["wall"]
    print(f"All cores give {scaling:.2f} times one.")


def _rondine(
    folder: Path, flags: dict, cores: int | None, warm_up: list[str], texts: list[str]
) -> dict:
    """Times one side. It needs a process of its own, so that no thread has other cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    model = load(folder, **flags)
    model(warm_up)
    wall, cpu = time.monotonic(), time.process_time()
    columns = model.predictor.columns(model.predict(texts))
    table = pa.table([texts, *columns], ["text", *model.predictor.schema.names])
    pq.write_table(table, pa.BufferOutputStream())
    times = {"wall": time.monotonic() - wall, "cpu": time.process_time() - cpu}
    return times | {"labels": columns[0].fill_null("").to_pylist()}


def teacher_for(task: Task, work: Path) -> Path:
    """Fine-tunes the task's base model with the default flags, unless `work` has that already."""
    work.mkdir(parents=True, exist_ok=True)
    flags = [f"--test_file={task.file('test')}", "--random_seed=12345"]
    return finetune(work.resolve(), task, task.model, *flags)[0]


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
    parser.add_argument("--count", type=int, help="of posts (default: all), or calls (10,000)")
    parser.add_argument("--task", choices=TASKS, default="emotion")
    parser.add_argument("--classifier", type=Path, help="one that was fine-tuned on the task")
    parser.add_argument("--student", type=Path, help="one that was distilled from it")
    parser.add_argument("--work", type=Path, default=harness.ROOT / "out" / "finetune")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    print(harness.machine())
    with tempfile.TemporaryDirectory() as work:
        if arguments.part == "speed":
            task = TASKS[arguments.task]
            classifier = arguments.classifier or teacher_for(task, arguments.work)
            race(task, classifier.resolve(), arguments.student, Path(work), arguments.count)
        elif arguments.part == "corpus":
            corpus(arguments.input, Path(work))
        else:
            posts = harness.read_posts(arguments.input, arguments.every)
            texts = [post["text"] for post in posts if post["text"].strip()]
            calls(texts, Path(work), arguments.count or 10_000)


if __name__ == "__main__":
    main()
