"""Does BART use its encoder? bart-tiny beside a control that reads another row's posts."""

import difflib
import statistics
import tempfile
from pathlib import Path

from benchmarks import harness
from trainer.models.backend import load_tensorflow

load_tensorflow()

import tensorflow as tf  # noqa: E402

from benchmarks.families import noised_posts, prepared  # noqa: E402
from trainer.model_folder.pretrained import Pretrained  # noqa: E402
from trainer.models.model import load_model  # noqa: E402
from trainer.prediction.generation.bart import BartGenerator  # noqa: E402
from trainer.tasks.denoising import Denoising, NoiseSettings  # noqa: E402
from trainer.training.data.corpus import open_corpus  # noqa: E402
from trainer.training.devices import connect  # noqa: E402
from trainer.training.loop import fit  # noqa: E402
from trainer.training.objective import Batch, RowNoise  # noqa: E402
from trainer.training.options import TrainOptions  # noqa: E402
from trainer.training.plan import plan_pretraining  # noqa: E402
from trainer.training.start import StartFinder  # noqa: E402

_POSTS, _SHOWN = 200, 8


class Control(Denoising):
    def features(self, rows: tf.Tensor, noise: RowNoise, training: bool) -> Batch:
        batch = super().features(rows, noise, training)
        return batch | {name: tf.roll(x, 1, 0) for name, x in batch.items() if "source" in name}


def main() -> None:
    parser = harness.parser(__doc__, "it-*")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the models")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        data = prepared(harness.read_posts(arguments.input, arguments.every), Path(temporary))
        corpus = open_corpus([str(data)])
        sources, targets = (posts[:_POSTS] for posts in noised_posts(data, "eval"))
        for kind in (Denoising, Control):
            folder = (arguments.keep or Path(temporary)) / kind.__name__
            options = TrainOptions(data=[data], model_dir=folder, num_train_steps=arguments.steps)
            start = StartFinder(options, "bart-tiny", corpus.preprocessing).find()
            objective = kind(corpus, start.config, NoiseSettings(0.3, True, None))
            shape = objective.train.rows, corpus.records.max_seq_length
            plan = plan_pretraining(options, connect(options), start, *shape)
            loss = fit(plan, objective).metrics["loss"]

            fill = BartGenerator(
                load_model(Pretrained.from_folder(start.folder)), corpus.preprocessing
            )
            outputs = fill.tokens(sources, beams=1, max_tokens=128)
            alike = statistics.fmean(map(_likeness, outputs, targets))
            print(f"{kind.__name__}: eval loss {loss:.2f}; outputs match originals by {alike:.0%}")
            for posts in list(zip(targets, sources, outputs, strict=True))[:_SHOWN]:
                for name, ids in zip(("original", "noised", "restored"), posts, strict=True):
                    print(f"  {name:9}{corpus.preprocessing.tokenizer.decode(ids)}", flush=True)


def _likeness(output: list[int], original: list[int]) -> float:
    """The share of their tokens that the two have in common, in order, start and end aside."""
    return difflib.SequenceMatcher(None, output[:-1], original[1:-1], autojunk=False).ratio()


if __name__ == "__main__":
    main()
