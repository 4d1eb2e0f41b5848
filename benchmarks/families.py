"""GPT and BART training, and GPT generation, beside transformers on PyTorch, on all cores."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.bert_task import speed
from trainer.engine.startup import load_tensorflow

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
    parser.add_argument("--compile", action="store_true", help="let the peer use torch.compile too")
    arguments = parser.parse_args()
    load_tensorflow()
    print(harness.machine())
    with tempfile.TemporaryDirectory() as temporary:
        if arguments.only != "generation":
            data = prepared(harness.read_posts(arguments.input, arguments.every), Path(temporary))
            _compare_training(data, Path(temporary), arguments.steps, arguments.compile)
        if arguments.only != "training":
            _compare_generation(Path(temporary))


def prepared(posts: list[dict], folder: Path) -> Path:
    path, data = harness.write_posts(folder / "posts.jsonl", posts), folder / "dataset"
    flags = [f"--input={path}", f"--output={data}", "--vocab_size=8000"]
    harness.measure(harness.python("beam_pipelines.prepare", *flags), log=folder / "log")
    return data


def _compare_training(data: Path, folder: Path, steps: int, compiled: bool) -> None:
    ours, tasks = {}, {}
    for name, sizes in _MODELS.items():
        flags = [f"--data={data}", f"--model_dir={folder / name}", f"--train_batch_size={_ROWS}"]
        flags += [f"--num_train_steps={steps}", "--max_eval_rows=1"]
        harness.measure(harness.python("trainer.train", *flags, *sizes), log=folder / "log")
        lines = (folder / name / "metrics.jsonl").read_text().splitlines()
        ours[name] = {"auto": speed(list(map(json.loads, lines)))}
        config = json.loads((folder / name / "config.json").read_text())
        tasks[name] = {"config": config, "steps": steps // 2, "compile": compiled}
        tasks[name]["precisions"] = harness.training_precisions()
    sources, targets = noised_posts(data, "train")  # The peer is given its noise ready-made.
    size = round(_ROWS * _LENGTH / statistics.fmean(map(len, targets)))
    tasks["BART"] |= {"sources": sources, "targets": targets, "posts_in_a_batch": size}
    tasks["GPT"] |= {"texts": targets, "shape": [_ROWS, _LENGTH]}
    for name, rates in _peer(folder, tasks).items():
        _report(f"{name} training", ours[name], rates)


def noised_posts(data: Path, split: str) -> tuple[list[list[int]], list[list[int]]]:
    """The first posts of a split, as BART reads them and as it should write them."""
    import tensorflow as tf

    from trainer.engine.corpus import open_corpus
    from trainer.engine.objective import RowNoise
    from trainer.engine.start import read_config
    from trainer.objectives.denoising import Denoising, NoiseSettings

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
    from trainer.inference.generate import Generation, Generator
    from trainer.inference.sampling import Sampling
    from trainer.interop.opening import open_pretrained

    common = {"model": _GENERATOR, "prompt": _PROMPT, "tokens": _GENERATED_TOKENS}
    # Unlike training, generating in an emulated bfloat16 ends soon enough to be measured.
    common["precisions"] = precisions = ("float32", "bfloat16")
    tasks: dict[str, dict] = {f"Generation, {n} sample(s)": common | {"samples": n} for n in (1, 8)}
    source = open_pretrained(_GENERATOR)
    model = source.build()[0]

    def rate(samples: int, precision: str) -> float:
        settings = Generation(Sampling(top_k=50), _GENERATED_TOKENS, precision=precision)
        generator, rates = Generator(model, source.preprocessing, settings), []
        for _ in range(3):  # The first includes tracing, and the best one counts, as for the peer.
            randoms = list(map(np.random.default_rng, range(samples)))
            started = time.perf_counter()
            steps = list(generator.tokens(generator.encode(_PROMPT), randoms))
            rates.append(len(steps) * samples / (time.perf_counter() - started))
        return max(rates)

    ours = {
        name: {precision: rate(task["samples"], precision) for precision in precisions}
        for name, task in tasks.items()
    }
    for name, rates in _peer(folder, tasks).items():
        _report(name, ours[name], rates)


def _peer(folder: Path, tasks: dict[str, dict]) -> dict[str, dict[str, float]]:
    (folder / "tasks.json").write_text(json.dumps(tasks))
    return harness.peer("transformers_families", folder / "tasks.json")


def _report(name: str, ours: dict[str, float], theirs: dict[str, float]) -> None:
    def listed(rates: dict[str, float]) -> str:
        return ", ".join(f"{rate:,.0f} ({setting})" for setting, rate in rates.items())

    ratio = max(ours.values()) / max(theirs.values())
    print(f"{name}, tokens a second: Rondine {listed(ours)}; transformers {listed(theirs)}.")
    print(f"  Ratio of the best: {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
