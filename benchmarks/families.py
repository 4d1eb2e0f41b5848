"""GPT and BART training, and GPT generation, beside transformers on PyTorch, on all cores."""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import harness, race
from benchmarks.bert_task import speed
from trainer.models.backend import load_tensorflow

_ROWS, _LENGTH = 16, 128
_MODELS = {  # Each about the size of bert-mini.
    "GPT": ["--model=gpt2", "--layers=4", "--heads=4", "--width=256", "--dropout=0"],
    "BART": ["--model=bart-base", "--layers=2", "--heads=4", "--width=256", "--dropout=0"],
}
_PEER_ROWS = 1024
_GENERATOR, _PROMPT, _GENERATED_TOKENS = "distilbert/distilgpt2", "The weather in Rome", 64


def main() -> None:
    parser = harness.parser(__doc__, "it-*")
    parser.add_argument("--only", choices=["training", "generation"])
    parser.add_argument("--steps", type=int, default=40, help="of each training run")
    race.add_precision(parser)
    parser.add_argument("--quick", action="store_true", help="one turn of GPT training")
    arguments = parser.parse_args()
    load_tensorflow()
    print(harness.machine())
    with tempfile.TemporaryDirectory() as temporary:
        if arguments.only != "generation":
            data = prepared(harness.read_posts(arguments.input, arguments.every), Path(temporary))
            for name in ["GPT"] if arguments.quick else _MODELS:
                _compare_training(name, data, arguments)
        if arguments.only != "training" and not arguments.quick:
            _compare_generation(Path(temporary))


def prepared(posts: list[dict], folder: Path) -> Path:
    path, data = harness.write_posts(folder / "posts.jsonl", posts), folder / "dataset"
    flags = [f"--input={path}", f"--output={data}", "--vocab_size=8000"]
    harness.measure(harness.python("beam_pipelines.prepare", *flags), log=folder / "log")
    return data


def _compare_training(name: str, data: Path, arguments: argparse.Namespace) -> None:
    model, steps = data.with_name(name), arguments.steps
    flags = [f"--data={data}", f"--model_dir={model}", f"--train_batch_size={_ROWS}"]
    flags += ["--max_eval_rows=1", *_MODELS[name]]

    def run(length: int, *more: str) -> list[dict]:
        shutil.rmtree(model, ignore_errors=True)
        command = harness.python("trainer.train", *flags, f"--num_train_steps={length}", *more)
        harness.measure(command, log=data.with_name("log"))
        return list(map(json.loads, (model / "metrics.jsonl").read_text().splitlines()))

    run(1)  # It writes the config that the peer is given.
    sources, targets = noised_posts(data, "train")  # The peer is given its noise ready-made.
    task = {"config": json.loads((model / "config.json").read_text()), "steps": steps}
    if name == "GPT":
        task |= {"texts": targets, "shape": [_ROWS, _LENGTH]}
    else:
        size = round(_ROWS * _LENGTH / statistics.fmean(map(len, targets)))
        task |= {"sources": sources, "targets": targets, "posts_in_a_batch": size}
    print(f"{name} training")
    peer = partial(_peer, data.parent, task)
    race.race(lambda flag: speed(run(steps, flag)), peer, arguments.precision, arguments.quick)


def noised_posts(data: Path, split: str) -> tuple[list[list[int]], list[list[int]]]:
    """The first posts of a split, as BART reads them and as it should write them."""
    import tensorflow as tf

    from trainer.tasks.denoising import Denoising, NoiseSettings
    from trainer.training.data.corpus import open_corpus
    from trainer.training.objective import RowNoise
    from trainer.training.start import read_config

    corpus = open_corpus([str(data)])
    config = read_config("bart-tiny", corpus.preprocessing.tokenizer.vocab_size)
    objective = Denoising(corpus, config, NoiseSettings(0.3, True, None))
    rows = next(iter(getattr(objective, split).once().batch(_PEER_ROWS)))
    batch = objective.features(rows, RowNoise(0, tf.constant(0, tf.int64), len(rows)), True)

    def posts(ids: str, numbers: str) -> list[list[int]]:
        pairs = zip(batch[ids].numpy(), batch[numbers].numpy(), strict=True)
        return [row[own == n + 1].tolist() for row, own in pairs for n in range(own.max())]

    return posts("source_ids", "source_sequence_ids"), posts("labels", "sequence_ids")


def _compare_generation(folder: Path) -> None:
    from trainer.exchange.opening import open_pretrained
    from trainer.models.model import load_model
    from trainer.prediction.generation.decoding import Sampling
    from trainer.prediction.generation.gpt import GenerationSettings, GptGenerator

    source = open_pretrained(_GENERATOR)
    model = load_model(source)

    def rate(samples: int, precision: str) -> float:
        settings = GenerationSettings(Sampling(top_k=50), _GENERATED_TOKENS, precision=precision)
        generator, rates = GptGenerator(model, source.preprocessing, settings), []
        for _ in range(3):  # The first includes tracing, and the best one counts, as for the peer.
            randoms = list(map(np.random.default_rng, range(samples)))
            started = time.perf_counter()
            steps = list(generator.tokens(generator.encode(_PROMPT), randoms))
            rates.append(len(steps) * samples / (time.perf_counter() - started))
        return max(rates)

    task = {"model": _GENERATOR, "prompt": _PROMPT, "tokens": _GENERATED_TOKENS}
    for samples in (1, 8):
        print(f"Generation, {samples} sample(s)")
        rates = []
        # Unlike training, generating in an emulated bfloat16 ends soon enough to be measured.
        for precision in ("float32", "bfloat16"):
            ours = rate(samples, precision)
            theirs = _peer(folder, task | {"samples": samples}, f"--precision={precision}")
            print(f"  {precision}: Rondine {ours:,.0f} tokens a second, transformers {theirs:,.0f}")
            rates.append((ours, theirs))
        ours, theirs = map(max, zip(*rates, strict=True))
        print(f"  Ratio of the best: {ours / theirs:.2f}", flush=True)


def _peer(folder: Path, task: dict, *flags: str) -> float:
    (path := folder / "task.json").write_text(json.dumps(task))
    return harness.peer("transformers_families", path, *flags)["tokens_per_second"]


if __name__ == "__main__":
    main()
