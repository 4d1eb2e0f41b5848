"""BERT training beside transformers on PyTorch: real tokens a second, on all cores.

Also the share of this machine's matrix-product peak, and the input pipeline alone.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import harness, race
from benchmarks.bert_task import BertTask
from trainer.models.backend import load_tensorflow

_LENGTH, _PREDICTIONS = 128, 20  # In a row.


def main() -> None:
    parser = harness.parser(__doc__, "it-*")
    race.add_precision(parser)
    parser.add_argument("--quick", action="store_true", help="one turn, without dropout")
    arguments = parser.parse_args()
    precision = arguments.precision
    load_tensorflow()
    with tempfile.TemporaryDirectory() as temporary:
        task = BertTask(harness.read_posts(arguments.input, arguments.every), Path(temporary))
        print(f"bert-mini, {task.vocab_size:,} pieces; {harness.machine()}")
        for dropout in (0,) if arguments.quick else (0, 0.1):
            print(f"Dropout {dropout}")
            sides = partial(task.speed, dropout), partial(task.peer_speed, dropout)
            ours = race.race(*sides, precision, arguments.quick)
            work, peak = ours * _operations_for_a_token(task.config(dropout)), _peak(precision)
            print(f"  {work / peak:.0%} of the {precision} peak, {peak / 1e9:.0f} GFLOP/s")
        print(f"Input pipeline, fresh masks: {_input_rate(task):,.0f} rows a CPU second")


def _operations_for_a_token(config: dict) -> float:
    """Those of the matrix products that the step really does, forward and backward."""
    width, predicted = config["hidden_size"], _PREDICTIONS / _LENGTH
    keys_and_values = 2 * width * width
    rest = 2 * width * (width + config["intermediate_size"] + _LENGTH)
    # Past its keys and values, the last layer works on the predicted tokens alone.
    layers = config["num_hidden_layers"]
    body = layers * keys_and_values + (layers - 1 + predicted) * rest
    return 6 * (body + predicted * width * (width + config["vocab_size"]))


def _peak(dtype: str, size: int = 2048) -> float:
    import tensorflow as tf

    square = tf.cast(tf.random.normal([size, size]), dtype)
    times = []
    for _ in range(6):
        started = time.perf_counter()
        tf.matmul(square, square).numpy()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def _input_rate(task: BertTask, batch_size: int = 256, batches: int = 400) -> float:
    from trainer.tasks.masked_lm import MaskedLm
    from trainer.training.data.batches import train_batches
    from trainer.training.data.corpus import open_corpus
    from trainer.training.devices import connect
    from trainer.training.options import RunOptions
    from trainer.training.start import read_config

    options = RunOptions(model_dir="unused", device="cpu")
    corpus = open_corpus([str(task.dataset)], None, (), None, None)
    objective = MaskedLm(corpus, read_config("bert-mini", task.vocab_size))
    stream = train_batches(objective, connect(options), options, batch_size, 0)
    next(stream)
    started = time.process_time()
    for _ in range(batches):
        next(stream)
    return batch_size * batches / (time.process_time() - started)


if __name__ == "__main__":
    main()
