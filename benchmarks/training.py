"""BERT training beside transformers on PyTorch: real tokens a second, on all cores.

Also the share of this machine's matrix-product peak, and the input pipeline alone.
"""

import tempfile
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.bert_task import BertTask, speed
from trainer.engine.startup import load_tensorflow

_LENGTH, _PREDICTIONS = 128, 20  # In a row.


def main() -> None:
    parser = harness.parser(__doc__, "it-*")
    parser.add_argument("--seconds", type=float, default=20, help="of each of the peer's runs")
    arguments = parser.parse_args()
    precisions = harness.training_precisions()
    load_tensorflow()
    with tempfile.TemporaryDirectory() as temporary:
        task = BertTask(harness.read_posts(arguments.input, arguments.every), Path(temporary))
        peak, dtype = max((_matmul_peak(dtype), dtype) for dtype in precisions)
        print(f"bert-mini, {task.vocab_size:,} pieces; {harness.machine()}")
        print(f"Matrix-product peak: {peak / 1e9:.0f} GFLOP/s, in {dtype}")
        for dropout in (0, 0.1):
            ours = speed(task.train(dropout, "--num_train_steps=100", "--max_eval_rows=16")[0])
            peers = {
                precision: task.train_peer(
                    dropout, f"--seconds={arguments.seconds}", f"--precision={precision}"
                )["tokens_per_second"]
                for precision in precisions
            }
            share = ours * _operations_for_a_token(task.config(dropout)) / peak
            print(
                f"Dropout {dropout}: Rondine {ours:,.0f} tokens a second ({share:.0%} of peak); "
                + "; ".join(f"transformers in {name} {rate:,.0f}" for name, rate in peers.items())
                + f". Ratio: {ours / max(peers.values()):.2f}"
            )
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


def _matmul_peak(dtype: str, size: int = 2048) -> float:
    import tensorflow as tf

    square = tf.cast(tf.random.normal([size, size]), dtype)
    times = []
    for _ in range(6):
        started = time.perf_counter()
        tf.matmul(square, square).numpy()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def _input_rate(task: BertTask, batch_size: int = 256, batches: int = 400) -> float:
    from trainer.engine.corpus import open_corpus
    from trainer.engine.devices import connect
    from trainer.engine.inputs import train_batches
    from trainer.engine.options import RunOptions
    from trainer.engine.start import read_config
    from trainer.objectives.masked_lm import MaskedLm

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
