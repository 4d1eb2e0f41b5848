"""Distils a fine-tuned base model with the default flags, and scores and times the student.

scores   The teacher, the student with it and alone, the same small model on the labels alone, and
         TF-IDF on those labels.
speed    The student's whole command, on many posts and on one, and then the race of
         benchmarks.labelling with the student in front.

Finished steps in --work are not repeated, and it shares them with benchmarks.finetune. Unknown
flags go to rondine-distill: try those with --on=dev.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.finetune import TASKS, Task, run
from benchmarks.harness import DATA, ROOT
from benchmarks.labelling import race, teacher_for
from trainer.training.options import DEFAULT_STUDENT

POSTS = {"emotion": "en-tweeteval.jsonl.gz", "sentipolc": "it-*"}

_FOR_THE_STUDENT = 100_000


def scores(arguments: argparse.Namespace, task: Task, teacher: Path, student: Path) -> None:
    flags = [f"--preprocessing={teacher}", f"--model={DEFAULT_STUDENT}"]
    files = {"eval": "dev"} | _files(arguments)
    flags += [f"--{role}_file={task.file(split)}" for role, split in files.items()]
    flags += [f"--train_file={task.file('train')}", *(f"--label_field={x}" for x in task.columns)]
    unaided, _ = run(arguments.work, "trainer.finetune", "model_dir", *flags)
    own, control = (json.loads((x / "scores.json").read_text()) for x in (student, unaided))
    for role, split in _files(arguments).items():
        by_model = {
            "teacher": own["teacher"][role]["columns"],
            "together": own["teacher"][role]["together"]["columns"],
            "student": own[role]["columns"],
            "labels alone": control[role]["columns"],
            "TF-IDF": {name: x["baseline"] for name, x in control[role]["columns"].items()},
        }
        found = {name: [*task.measure(x).values()][-1] for name, x in by_model.items()}
        shown = ", ".join(f"{name} {100 * value:.1f}" for name, value in found.items())
        alone, together = (found[name] / found["teacher"] for name in ("student", "together"))
        handed_on = own["teacher"][role]["together"]["handed_on"]
        print(f"{split}, {own[role]['rows']:,} rows: {shown}.")
        print(f"The student keeps {alone:.1%}, and {together:.1%} by handing on {handed_on:.0%}.")
    rates = own["teacher"]["posts_a_second"]
    print(
        f"Agreement on held-out posts: {own['teacher']['held_out']['agreement']:.1%}. Posts a "
        f"second: {rates['student']:,.0f} against {rates['teacher']:.1f}, "
        f"{rates['student'] / rates['teacher']:.0f} times."
    )


def speed(posts: Path, student: Path, work: Path) -> None:
    texts = sorted({post["text"] for post in harness.read_posts(posts) if post["text"].strip()})
    texts = random.Random(0).sample(texts, min(len(texts), _FOR_THE_STUDENT))
    file = harness.write_posts(work / "posts.jsonl", ({"text": text} for text in texts))
    command = harness.python("trainer.predict", f"--model_dir={student}")
    one_text = [*command, f"--text={texts[0]}"]
    harness.measure(one_text, log=work / "log")  # A model's first run compiles it.
    flags = [f"--input={file}", f"--output={work / 'labelled.parquet'}"]
    cost = harness.measure([*command, *flags], log=work / "log")
    by_wall, by_cpu = len(texts) / cost.wall_seconds, len(texts) / cost.cpu_seconds
    print(f"The student, {len(texts):,} posts: {by_wall:,.0f} a second, {by_cpu:,.0f} a CPU second")
    began = time.monotonic()
    subprocess.run(one_text, capture_output=True, check=True, cwd=ROOT)
    print(f"One text: {time.monotonic() - began:.2f} s", flush=True)


def _files(arguments: argparse.Namespace) -> dict[str, str]:
    return {"test": "test"} if arguments.on == "test" else {"eval": "dev"}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--task", choices=POSTS, required=True)
    parser.add_argument("--only", choices=["scores", "speed"])
    parser.add_argument("--teacher", type=Path, help="instead of fine-tuning the task's own")
    parser.add_argument("--on", choices=["dev", "test"], default="test")
    parser.add_argument("--work", type=Path, default=ROOT / "out" / "finetune")
    arguments, unknown = parser.parse_known_args()
    work = arguments.work = arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    task, posts = TASKS[arguments.task], DATA / "tweets" / POSTS[arguments.task]

    print(harness.machine(), flush=True)
    teacher = (arguments.teacher or teacher_for(task, work)).resolve()
    flags = [f"--input={posts}", f"--base_model={teacher}", "--overwrite"]
    flags += [f"--exclude={task.file(split)}" for split in ("dev", "test")]
    data, _ = run(work, "beam_pipelines.prepare", "output", *flags)
    flags = [f"--teacher={teacher}", f"--data={data}", *unknown]
    flags += [f"--{role}_file={task.file(split)}" for role, split in _files(arguments).items()]
    student, cost = run(work, "trainer.distill", "model_dir", *flags)
    print(f"Distilling: {cost}", flush=True)
    if arguments.only != "speed":
        scores(arguments, task, teacher, student)
    if arguments.only != "scores":
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            speed(posts, student, Path(scratch))
            race(task, teacher, student, Path(scratch), count=None)


if __name__ == "__main__":
    main()
