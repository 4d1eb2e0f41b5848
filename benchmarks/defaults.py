"""The defaults beside their neighbours: short bert-mini runs that each change one flag.

Every run sees as many rows, on one core, and runs go side by side if there are more cores.
"""

import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks import harness
from benchmarks.bert_task import BertTask, speed

_BATCH_SIZE = 8  # The preset's.
# Flags for prepare, flags for train, and the rows in an update.
_RUNS = [
    ("", "", 8),
    ("", "--masked_lm_prob=0.15", 8),
    ("", "--learning_rate=1e-3", 8),
    ("", "--learning_rate=2e-3", 8),
    ("", "", 16),
    # With whole words hidden, the loss of a word means the same whatever its pieces are.
    *((f"--whole_word_mask --vocab_size={size}", "", 8) for size in (8000, 16_000, 32_000)),
    ("", "--precision=float32", 8),
    ("", "--xla", 8),
    ("", "--random_seed=1", 8),
]


def main() -> None:
    parser = harness.parser(__doc__, "it-*")
    parser.add_argument("--steps", type=int, default=400, help=f"of {_BATCH_SIZE} rows")
    arguments = parser.parse_args()
    posts = harness.read_posts(arguments.input, arguments.every)
    print(f"bert-mini, {arguments.steps * _BATCH_SIZE:,} rows; {harness.machine()}")
    cores = os.sched_getaffinity(0)
    free_cores: multiprocessing.SimpleQueue[int] = multiprocessing.SimpleQueue()
    for core in cores:
        free_cores.put(core)
    with (
        tempfile.TemporaryDirectory() as temporary,
        ProcessPoolExecutor(len(cores), initializer=_take_core, initargs=(free_cores,)) as pool,
    ):
        tasks = {
            flags: BertTask(posts, Path(tempfile.mkdtemp(dir=temporary)), *flags.split())
            for flags in dict.fromkeys(flags for flags, _, _ in _RUNS)
        }
        lines = []
        for prepare_flags, flags, batch_size in _RUNS:
            if batch_size != _BATCH_SIZE:
                flags = f"--train_batch_size={batch_size}"
            steps = arguments.steps * _BATCH_SIZE // batch_size
            name = prepare_flags or flags or "The defaults"
            lines.append(pool.submit(_compare, name, tasks[prepare_flags], flags, steps))
        for line in lines:
            print(line.result(), flush=True)


def _take_core(free_cores: "multiprocessing.SimpleQueue[int]") -> None:
    os.sched_setaffinity(0, [free_cores.get()])


def _compare(name: str, task: BertTask, flags: str, steps: int) -> str:
    metrics, _ = task.train(0, f"--num_train_steps={steps}", *flags.split())
    loss, pieces = metrics[-1]["loss"], _pieces_in_a_word(task.dataset)
    return (
        f"{name:<38}{speed(metrics):6,.0f} tokens a second; eval loss {loss:.3f} a piece, "
        f"{loss * pieces:.3f} a word of {pieces:.2f} pieces"
    )


def _pieces_in_a_word(dataset: Path) -> float:
    texts = pq.read_table(dataset / "corpus")["text"].to_pylist()
    shards = json.loads((dataset / "manifest.json").read_text())["shards"]
    pieces = sum(shard["tokens"] for shard in shards) - 2 * len(texts)  # Less [CLS] and [SEP].
    return pieces / sum(len(text.split()) for text in texts)


if __name__ == "__main__":
    main()
