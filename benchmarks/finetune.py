"""Fine-tunes a published model with the default flags, and scores an official test file.

One task a run. Its dev file is the --eval_file, and its test file is scored once. Finished
steps in --work are not repeated. Unknown flags go to rondine-finetune: try those with --on=dev.
"""

import argparse
import hashlib
import json
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.preprocessing import Preprocessing
from benchmarks import harness
from benchmarks.harness import DATA, ROOT
from trainer.models.backend import cpu_has_bfloat16

ROBERTA, XLM_R = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"
TRIMMED_VOCABULARY = 32_000
TEXTS_IN_A_BATCH, UNTIMED_STEPS, TIMED_STEPS = 16, 10, 30  # In the race with transformers.
ADAPTER_RANK = 16

Scores = dict[str, float]


@dataclass(frozen=True)
class Task:
    stem: str
    model: str
    columns: Sequence[str]
    measure: Callable[[dict], Scores]  # The official one, from the columns of a scores.json.
    published: str

    def file(self, split: str) -> Path:
        return DATA / "labelled" / f"{self.stem}-{split}.csv"


def _sentipolc(columns: dict) -> Scores:
    parts = {"subjectivity": ["subj"], "polarity": ["opos", "oneg"], "irony": ["iro"]}
    scores = {k: statistics.mean(columns[x]["macro_f1"] for x in own) for k, own in parts.items()}
    return scores | {"mean": statistics.mean(scores.values())}


def _macro_f1(columns: dict) -> Scores:
    return {"macro F1": columns["label"]["macro_f1"]}


def _ironic_f1(columns: dict) -> Scores:
    return {"F1 of irony": columns["label"]["classes"]["irony"]["f1"]}


TASKS = {
    "sentipolc": Task(
        "sentipolc16",
        XLM_R,
        ["subj", "opos", "oneg", "iro"],
        _sentipolc,
        "a mean of 65.0 for the best entries of 2016, and 70.7 for AlBERTo",
    ),
    "emotion": Task("tweeteval-emotion", ROBERTA, ["label"], _macro_f1, "76.1 for roberta-base"),
    "irony": Task(
        "tweeteval-irony",
        ROBERTA,
        ["label"],
        _ironic_f1,
        "70 to 72 for roberta-base on like measures, though the leaderboard has 59.7",
    ),
    "offensive": Task(
        "tweeteval-offensive", ROBERTA, ["label"], _macro_f1, "79.5 for roberta-base"
    ),
}


def run(work: Path, module: str, output_flag: str, *flags: str) -> tuple[Path, str]:
    """The folder that the command wrote, and what that cost. Other flags get another folder."""
    key = hashlib.sha256("\0".join(flags).encode()).hexdigest()[:8]
    folder = work / f"{module.rpartition('.')[2]}-{key}"
    log, done = folder.with_suffix(".log"), folder.with_suffix(".done")
    if not done.exists():
        resumed = ", after an interrupted start" if folder.exists() else ""
        cost = harness.measure(harness.python(module, f"--{output_flag}={folder}", *flags), log=log)
        done.write_text(f"{cost.cpu_seconds / 60:.1f} CPU min ({cost}){resumed}")
    return folder, done.read_text()


def finetune(work: Path, task: Task, model: str, *flags: str) -> tuple[Path, str]:
    files = [f"--train_file={task.file('train')}", f"--eval_file={task.file('dev')}"]
    labels = [f"--label_field={column}" for column in task.columns]
    start = f"--init_checkpoint={model}"
    return run(work, "trainer.finetune", "model_dir", start, *files, *labels, *flags)


def score(arguments: argparse.Namespace, task: Task, model: str, title: str) -> None:
    test = [f"--test_file={task.file('test')}"] if arguments.on == "test" else []
    for seed in arguments.seeds:
        flags = [*test, f"--random_seed={seed}", *arguments.flags]
        folder, cost = finetune(arguments.work, task, model, *flags)
        stored = json.loads((folder / "scores.json").read_text())
        print(f"{title}, seed {seed}, step {stored['step']:,}: {cost}")
        for role, name in {"eval": "dev", "test": "test"}.items():
            if role in stored:
                scores = task.measure(stored[role]["columns"])
                shown = ", ".join(f"{key} {100 * value:.1f}" for key, value in scores.items())
                print(f"  {name}, {stored[role]['rows']:,} rows: {shown}", flush=True)


def score_after_continuing(arguments: argparse.Namespace) -> None:
    """The README's recipe: SENTIPOLC after continuing on Italian posts, less the scored ones."""
    task, work = TASKS["sentipolc"], arguments.work
    model = arguments.model or task.model
    flags = [f"--input={arguments.posts}", f"--base_model={model}", "--overwrite"]
    flags += [f"--vocab_size={TRIMMED_VOCABULARY}"]
    flags += [f"--exclude={task.file(split)}" for split in ("dev", "test")]
    data, cost = run(work, "beam_pipelines.prepare", "output", *flags)
    print(f"Preparing: {cost}", flush=True)
    flags = [f"--data={data}", f"--init_checkpoint={model}", *arguments.train_flags.split()]
    continued, cost = run(work, "trainer.train", "model_dir", *flags)
    losses = {line["step"]: line["loss"] for line in _metrics(continued, "eval")}
    before = losses.pop(0)
    print(f"Continuing for {max(losses):,} steps: {cost}")
    print(f"  held-out masked-LM loss: {before:.3f} before, {min(losses.values()):.3f} after")
    score(arguments, task, str(continued), "sentipolc, after continuing")


def race(arguments: argparse.Namespace) -> None:
    """Tokens a second on TweetEval emotion, with the same ids and as many texts in a batch."""
    task = TASKS["emotion"]
    model, steps = arguments.model or task.model, UNTIMED_STEPS + TIMED_STEPS
    flags = [f"--train_batch_size={TEXTS_IN_A_BATCH}", f"--num_train_steps={steps}"]
    flags += [f"--log_steps={UNTIMED_STEPS}", f"--save_checkpoints_steps={steps}"]
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:  # Never an earlier timing.
        folder, cost = finetune(Path(scratch), task, model, *flags, *arguments.flags)
        rates = [line["tokens_per_second"] for line in _metrics(folder, "train")[1:]]
        ours = statistics.harmonic_mean(rates)
        print(f"Rondine: {ours:,.0f} tokens a second. The whole command: {cost}", flush=True)

        preprocessing = Preprocessing.read(Folder.at(str(folder)))
        special = preprocessing.tokenizer.special
        texts = [post["text"] for post in harness.read_posts(task.file("train"))]
        ids = [[special.start, *x.tolist(), special.end] for x in preprocessing.encode(texts)]
        job = {"model": model, "ids": ids, "padding": special.padding, "batch": TEXTS_IN_A_BATCH}
        job |= {"untimed_steps": UNTIMED_STEPS, "timed_steps": TIMED_STEPS}
        (path := Path(scratch, "job.json")).write_text(json.dumps(job))
        precision = "bfloat16" if cpu_has_bfloat16() else "float32"
        for rank, trained in {0: "all weights", ADAPTER_RANK: "adapters"}.items():
            peer = harness.peer("transformers_finetune", path, precision, str(rank))
            theirs = peer["tokens_per_second"]
            print(
                f"transformers in {precision}, with {trained}: {theirs:,.0f}. "
                f"Rondine is {ours / theirs:.2f} times as fast.",
                flush=True,
            )


def _metrics(folder: Path, split: str) -> list[dict]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--task", choices=[*TASKS, "continued", "speed"], required=True)
    parser.add_argument("--model", help="instead of the task's own")
    parser.add_argument("--on", choices=["dev", "test"], default="test")
    parser.add_argument("--seeds", type=int, nargs="+", default=[12345])
    parser.add_argument("--work", type=Path, default=ROOT / "out" / "finetune")
    parser.add_argument("--posts", default=DATA / "tweets" / "it-*", help="to continue on")
    parser.add_argument("--train_flags", default="", help="for rondine-train, with spaces between")
    arguments, unknown = parser.parse_known_args()
    arguments.flags, arguments.work = unknown, arguments.work.resolve()
    arguments.work.mkdir(parents=True, exist_ok=True)

    print(harness.machine(), flush=True)
    if arguments.task == "speed":
        race(arguments)
    elif arguments.task == "continued":
        score_after_continuing(arguments)
    else:
        task = TASKS[arguments.task]
        model = arguments.model or task.model
        score(arguments, task, model, f"{arguments.task} from {model}")
        print(f"Published on the test file: {task.published}.")


if __name__ == "__main__":
    main()
