"""How long rondine-train takes to the eval loss that transformers reaches in 15 minutes.

Both have the same posts, tokenizer, model size, eval masks and cores. The peer first picks its
fastest setting and learning rate in short runs; neither those nor its start-up count against it.
Ours is timed as a whole process with the preset's settings, in ever longer runs until one arrives.
"""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks import harness, race
from benchmarks.bert_task import BertTask
from trainer.models.backend import load_tensorflow

_SHARES_OF_THE_TIME = (0.05, 0.1, 0.2, 0.4, 0.8)


def main() -> None:
    parser = harness.parser(__doc__, "it-*")
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--rates", type=float, nargs="+", default=[5e-4, 1e-3, 2e-3])
    race.add_precision(parser)
    arguments = parser.parse_args()
    seconds = 60 * arguments.minutes
    load_tensorflow()
    with tempfile.TemporaryDirectory() as temporary:
        task = BertTask(harness.read_posts(arguments.input, arguments.every), Path(temporary))
        print(f"bert-mini, {task.vocab_size:,} pieces; {harness.machine()}")
        fastest = race.fastest_flags(partial(task.peer_speed, 0), arguments.precision)
        own_precision = f"--precision={arguments.precision}"

        def peer_loss(rate: float, seconds: float) -> float:
            flags = [*fastest, f"--learning_rate={rate}", f"--seconds={seconds}", "--evaluate"]
            result = task.train_peer(0, *flags)
            print(
                f"transformers {' '.join(fastest)}, rate {rate:g}, {seconds:.0f} s, "
                f"{result['steps']:,} steps: eval loss {result['loss']:.3f}"
            )
            return result["loss"]

        best_rate = min(arguments.rates, key=lambda rate: peer_loss(rate, seconds / 10))
        target = peer_loss(best_rate, seconds)

        rate = task.speed(0, own_precision)
        for share in _SHARES_OF_THE_TIME:
            steps = round(
                rate * seconds * share / (task.config(0)["training"]["train_batch_size"] * 128)
            )
            metrics, cost = task.train(0, own_precision, f"--num_train_steps={steps}")
            print(
                f"Rondine, {cost.wall_seconds:.0f} s ({cost.wall_seconds / seconds:.0%} of the "
                f"time), {steps:,} steps: eval loss {metrics[-1]['loss']:.3f}, against {target:.3f}"
            )
            if metrics[-1]["loss"] <= target:
                break


if __name__ == "__main__":
    main()
