"""Times every feature in each way that users call it, on a small and a large input.

A `python` time is that of a whole script. A `page` time runs from the form's submission to the end
of its job, without a browser. Three more ways are for ratios: `peer` is `datasets.map` with a fast
tokenizer, `one_core` is the command on one core, and `earlier` is that of another checkout.
"""

import argparse
import csv
import itertools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import Cost
from benchmarks.scale import varied
from benchmarks.wide_inputs import SHAPES, WRITERS, Posts
from trainer.web import submissions
from trainer.web.commands import build_command
from trainer.web.folders import AllowedFolders
from trainer.web.state import AppState

WAYS = ("command", "python", "page", "peer", "one_core", "earlier")
_BASE_MODEL, _SMALL_MODEL = "FacebookAI/xlm-roberta-base", "google/bert_uncased_L-2_H-128_A-2"
_POSTS_FOR_A_STEP = 1000


@dataclass(frozen=True)
class Feature:
    """A flag's value may name one of the inputs, or an earlier feature for its output."""

    module: str
    flags: dict[str, Any]
    output_flag: str | None = "output"
    page: Callable[..., Any] | None = None
    blanks: dict[str, Any] = field(default_factory=dict)  # The form's other fields.
    call: str = "{name}(options)"  # How a script uses it.
    verb: tuple[str, ...] = ()


def _features(size: int) -> dict[str, Feature]:
    prepare, steps = "beam_pipelines.prepare", max(2, size // _POSTS_FOR_A_STEP)
    return {
        "normalize": Feature(
            "beam_pipelines.normalize",
            {"input": "posts.jsonl"},
            output_flag=None,
            call="list(normalize(options, (json.loads(x)['text'] for x in open(options.input))))",
        ),
        "prepare": Feature(prepare, {"input": "posts.jsonl"}, page=submissions.prepare_job),
        "base_model": Feature(
            prepare, {"input": "posts.jsonl", "base_model": _BASE_MODEL, "vocab_size": 32_000}
        ),
        **{name: Feature(prepare, {"input": name}, call="") for name in SHAPES},
        "stream": Feature(
            "beam_pipelines.stream",
            {
                "input": "inbox",
                "preprocessing": "prepare",
                "settle_seconds": 0,
                "commit_seconds": 1,
            },
        ),
        "verify": Feature("beam_pipelines.dataset", {"data": "prepare"}, None, verb=("verify",)),
        "train": Feature(
            "trainer.train",
            {"data": "prepare", "model": "modernbert-mini", "num_train_steps": steps},
            "model_dir",
            submissions.train_job,
        ),
        "finetune": Feature(
            "trainer.finetune",
            {"init_checkpoint": _SMALL_MODEL, "train_file": "train.csv", "label_field": "label"},
            "model_dir",
            submissions.finetune_job,
        ),
        "for_student": Feature(
            prepare, {"input": "posts.jsonl", "base_model": "finetune"}, call=""
        ),
        "distill": Feature(
            "trainer.distill",
            {"teacher": "finetune", "data": "for_student", "max_posts": max(100, size // 50)},
            "model_dir",
            submissions.distill_job,
        ),
        "predict.csv": Feature(
            "trainer.predict",
            {"model_dir": "finetune", "input": "posts.parquet"},
            page=submissions.label_job,
            blanks={"format": "csv"},
        ),
        "sample.csv": Feature(
            "trainer.sample", {"input": "predict.csv", "size": 100}, page=submissions.sample_job
        ),
        "estimate.csv": Feature(
            "trainer.estimate",
            {"input": "predict.csv", "labels": "sample.csv"},
            page=submissions.estimate_job,
        ),
        "convert": Feature(
            "trainer.convert",
            {"input": "finetune", "to": "huggingface"},
            page=lambda app, values: submissions.export_job(app, {"model_dir": values["input"]}),
        ),
    }


@dataclass(frozen=True)
class _Bench:
    """Runs the features on one size of input, in one folder."""

    folder: Path
    posts: Posts
    earlier: Path | None

    def time(self, name: str, way: str) -> Cost | None:
        """Returns None if the feature is not called in that way."""
        feature, log = _features(len(self.posts))[name], self.folder / "log"
        flags = {flag: self._resolved(value) for flag, value in feature.flags.items()}
        if way == "page":
            return self._on_the_page(feature, flags) if feature.page else None
        output = self.folder / "outputs" / way / name
        output.parent.mkdir(parents=True, exist_ok=True)
        if feature.output_flag:
            flags[feature.output_flag] = output
        arguments = build_command("", flags)[1:]
        command = harness.python(feature.module, *feature.verb, *arguments)
        if way == "python":
            command = _script(feature, arguments) if feature.call else []
        elif way == "peer":
            peer = harness.peer_command("datasets_map", flags.get("input"), _BASE_MODEL, output)
            command = peer if name == "base_model" else []
        elif way == "one_core":
            command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), *command]
        if not command:
            return None
        return harness.measure(
            command,
            log=log,
            cwd=self.earlier if way == "earlier" and self.earlier else harness.ROOT,
            until=lambda: name == "stream" and _committed(output) >= len(self.posts),
        )

    def _resolved(self, value: Any) -> Any:
        """Returns the path of the input or output that `value` names, having made it if need be."""
        if value in WRITERS:
            path = self.folder / value
            if not path.exists():
                WRITERS[value](path, self.posts)
            return str(path)
        if value in _features(0):
            path = self.folder / "outputs" / "command" / value
            if not path.exists():
                self.time(value, "command")
            if value == "sample.csv":
                _fill_sheet(path)
            return str(path)
        return value

    def _on_the_page(self, feature: Feature, flags: dict[str, Any]) -> Cost:
        app = AppState(AllowedFolders.open(str(self.folder / "page"), [str(self.folder)]))

        def submit() -> None:
            job = app.start_job("any", feature.page, flags | feature.blanks)
            app.jobs.wait()
            if job.state != "done":
                sys.exit(app.jobs.log(job))

        return harness.measure_call(submit)


def _script(feature: Feature, arguments: list[str]) -> list[str]:
    name = (*feature.verb, feature.module.partition(".")[2])[0]
    lines = [
        "import json, sys",
        "from beam_pipelines.core.options.cli import parse",
        f"from {feature.module} import {name}, {name.title()}Options",
        f"options = parse({name.title()}Options, sys.argv[1:])",
        feature.call.format(name=name),
    ]
    return [sys.executable, "-c", "\n".join(lines), *arguments]


def _committed(dataset: Path) -> int:
    commits = (json.loads(path.read_bytes()) for path in dataset.glob("commits/[0-9]*.json"))
    return sum(commit.get("counts", {}).get("read", 0) for commit in commits)


def _fill_sheet(path: Path) -> None:
    rows = list(csv.DictReader(path.open(encoding="utf-8-sig", newline="")))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(x | {"label": "long" if len(x["text"]) > 100 else "short"} for x in rows)


def _resized(posts: Posts, size: int) -> Posts:
    """Returns so many posts, from all over the corpus or from copies of it in other alphabets."""
    if size <= len(posts):
        return [posts[number * len(posts) // size] for number in range(size)]
    copies = ((copy, post) for copy in itertools.count() for post in posts)
    return [
        {"id": f"{copy}-{post['id']}", "text": varied(post["text"], copy)}
        for copy, post in itertools.islice(copies, size)
    ]


def _print_start_up(log: Path) -> None:
    for module in dict.fromkeys(feature.module for feature in _features(0).values()):
        print(f"{module} --help: {harness.measure(harness.python(module, '--help'), log=log)}")
    page = harness.python("trainer.ui", "--port=0", f"--workdir={log.parent / 'page'}")
    cost = harness.measure(page, log=log, until=lambda: "http://127.0.0.1" in log.read_text())
    print(f"The page, until it listens: {cost}")


def _arguments() -> argparse.Namespace:
    parser, names = harness.parser(__doc__), ["start-up", *_features(0)]
    parser.add_argument("--sizes", type=int, nargs="+", default=[300, 100_000], help="in posts")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="FEATURE")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS[:4])
    parser.add_argument("--earlier", type=Path, help="a checkout, for the way of that name")
    arguments = parser.parse_args()
    if "earlier" in arguments.ways and not arguments.earlier:
        parser.error("The way `earlier` needs --earlier.")
    return arguments


def main() -> None:
    arguments = _arguments()
    posts = harness.read_posts(arguments.input, arguments.every)
    print(harness.machine())
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["RONDINE_CACHE"] = f"{temporary}/cache"
        if "start-up" in arguments.only:
            _print_start_up(Path(temporary, "log"))
        for size in arguments.sizes:
            bench = _Bench(Path(temporary, str(size)), _resized(posts, size), arguments.earlier)
            bench.folder.mkdir()
            for name in filter(arguments.only.__contains__, _features(size)):
                for way in arguments.ways:
                    # Each way starts with no compiled model and no index.
                    shutil.rmtree(os.environ["RONDINE_CACHE"], ignore_errors=True)
                    if cost := bench.time(name, way):
                        print(f"{size:>9,} posts  {name:<16}{way:<9}{cost}", flush=True)


if __name__ == "__main__":
    main()
