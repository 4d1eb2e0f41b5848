"""Distils a fine-tuned base model with the default flags, and scores and times the student.

scores   The teacher, the student, the same small model on the labels alone, and TF-IDF.
speed    Raw text in and a table out: the student, and its teacher in transformers and in ONNX
         Runtime with int8. The student's is a whole command; the peers have warmed up.

Finished steps in --work are not repeated, and it shares them with benchmarks.finetune. Unknown
flags go to rondine-distill: try those with --on=dev.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.finetune import TASKS, Task, finetune, run
from benchmarks.harness import DATA, ROOT
from trainer.training.options import DEFAULT_STUDENT

POSTS = {"emotion": "en-tweeteval.jsonl.gz", "sentipolc": "it-*"}

_WARM_UP, _FOR_A_PEER, _FOR_THE_STUDENT, _PEER_BATCH = 50, 500, 100_000, 16


def scores(arguments: argparse.Namespace, task: Task, teacher: Path, student: Path) -> None:
    flags = [f"--preprocessing={teacher}", f"--model={DEFAULT_STUDENT}"]
    files = {"eval": "dev"} | _files(arguments)
    flags += [f"--{role}_file={task.file(split)}" for role, split in files.items()]
    flags += [f"--train_file={task.file('train')}", *(f"--label_field={x}" for x in task.columns)]
    alone, _ = run(arguments.work, "trainer.finetune", "model_dir", *flags)
    own, control = (json.loads((x / "scores.json").read_text()) for x in (student, alone))
    for role, split in _files(arguments).items():
        by_model = {
            "teacher": own["teacher"][role]["columns"],
            "student": own[role]["columns"],
            "labels alone": control[role]["columns"],
            "TF-IDF": {name: x["baseline"] for name, x in control[role]["columns"].items()},
        }
        found = {name: [*task.measure(x).values()][-1] for name, x in by_model.items()}
        shown = ", ".join(f"{name} {100 * value:.1f}" for name, value in found.items())
        kept = found["student"] / found["teacher"]
        print(f"{split}, {own[role]['rows']:,} rows: {shown}. The student keeps {kept:.1%}.")
    rates = own["teacher"]["posts_a_second"]
    print(
        f"Agreement on held-out posts: {own['teacher']['held_out']['agreement']:.1%}. Posts a "
        f"second: {rates['student']:,.0f} against {rates['teacher']:.1f}, "
        f"{rates['student'] / rates['teacher']:.0f} times."
    )


def speed(posts: Path, teacher: Path, student: Path, work: Path) -> None:
    texts = sorted({post["text"] for post in harness.read_posts(posts) if post["text"].strip()})
    texts = random.Random(0).sample(texts, min(len(texts), _FOR_THE_STUDENT))
    exported, log = work / "teacher", work / "log"
    flags = [f"--input={teacher}", f"--output={exported}", "--to=huggingface"]
    harness.measure(harness.python("trainer.convert", *flags), log=log)
    exported = min(exported.rglob("model.safetensors")).parent  # Each column's is the whole model.
    file = harness.write_posts(work / "posts.jsonl", ({"text": text} for text in texts))
    flags = [f"--model_dir={student}", f"--input={file}", f"--output={work / 'labelled.parquet'}"]
    cost = harness.measure(harness.python("trainer.predict", *flags), log=log)
    ours = len(texts) / cost.wall_seconds
    print(f"The student, {len(texts):,} posts: {ours:,.0f} a second ({cost})", flush=True)

    (work / "texts.json").write_text(json.dumps([texts[-_WARM_UP:], texts[:_FOR_A_PEER]]))
    answers = []
    for job, name in {"label": "transformers", "label_in_int8": "ONNX Runtime, int8"}.items():
        done = harness.peer(
            "transformers_labelling", job, exported, work / "texts.json", _PEER_BATCH
        )
        rate = len(done["answers"]) / done["wall"]
        print(f"The teacher in {name}: {rate:.1f} a second. The student: {ours / rate:.0f} times.")
        answers.append([each.index(max(each)) for each in done["answers"]])
    same = sum(a == b for a, b in zip(*answers, strict=True)) / len(answers[0])
    print(f"In int8 the teacher keeps {same:.1%} of its labels.")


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
    flags = [f"--test_file={task.file('test')}", "--random_seed=12345"]
    teacher = (arguments.teacher or finetune(work, task, task.model, *flags)[0]).resolve()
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
            speed(posts, teacher, student, Path(scratch))


if __name__ == "__main__":
    main()
