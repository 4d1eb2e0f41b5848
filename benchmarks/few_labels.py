"""Fine-tunes a small model on a few labels for each class of TweetEval emotion, beside SetFit.

Both get the same rows and no dev file. Finished runs in --work are not repeated. Unknown flags go
to rondine-finetune: try those with --on=dev.
"""

import argparse
import csv
import hashlib
import json
import random
import statistics
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import DATA, PEERS, ROOT

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def labelled_file(split: str) -> Path:
    return DATA / "labelled" / f"tweeteval-emotion-{split}.csv"


def write_sample(path: Path, per_class: int, seed: int) -> None:
    by_class = defaultdict(list)
    with labelled_file("train").open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            by_class[row["label"]].append((row["text"], row["label"]))
    sampler = random.Random(seed)
    rows = [row for label in sorted(by_class) for row in sampler.sample(by_class[label], per_class)]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])


def run(system: str, train: Path, arguments: argparse.Namespace) -> dict[str, float]:
    """Returns the macro F1 of one run, and the cost of its whole process."""
    flags = arguments.flags if system == "Rondine" else []
    settings = json.dumps([arguments.model, arguments.on, flags]).encode()
    folder = train.with_name(f"{train.stem}-{system}-{hashlib.sha256(settings).hexdigest()[:8]}")
    result, test = folder.with_suffix(".json"), labelled_file(arguments.on)
    if not result.exists():
        if system == "Rondine":
            flags = [*flags, f"--train_file={train}", f"--test_file={test}"]
            flags += [f"--init_checkpoint={arguments.model}", f"--model_dir={folder}"]
            command = harness.python("trainer.finetune", *flags)
        else:
            script = Path(__file__).with_name("setfit_few_labels.py")
            parts = (PEERS / "bin" / "python", "-P", script, arguments.model, train, test, folder)
            command = list(map(str, parts))
        cost = harness.measure(command, log=folder.with_suffix(".log"))
        macro_f1 = json.loads((folder / "scores.json").read_text())["test"]["macro_f1"]
        result.write_text(json.dumps({"macro_f1": macro_f1, **asdict(cost)}))
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--per_class", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--systems", nargs="+", default=["Rondine", "SetFit"])
    parser.add_argument("--on", choices=["dev", "test"], default="test")
    parser.add_argument("--work", type=Path, default=ROOT / "out" / "few_labels")
    arguments, arguments.flags = parser.parse_known_args()
    arguments.work.mkdir(parents=True, exist_ok=True)

    print(harness.machine(), flush=True)
    for per_class in arguments.per_class:
        samples = [
            arguments.work.resolve() / f"{per_class}-{seed}.csv"
            for seed in range(arguments.samples)
        ]
        for seed, path in enumerate(samples):
            write_sample(path, per_class, seed)
        for system in arguments.systems:
            results = [run(system, path, arguments) for path in samples]
            scores = [100 * result["macro_f1"] for result in results]
            seconds = statistics.mean(result["cpu_seconds"] for result in results)
            print(
                f"{per_class} labels a class, {system}: macro F1 {statistics.mean(scores):.1f} "
                f"({', '.join(f'{score:.1f}' for score in scores)}), {seconds:.0f} CPU s",
                flush=True,
            )


if __name__ == "__main__":
    main()
