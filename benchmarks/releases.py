"""The default model beside that of an earlier commit: CPU time, eval loss and SENTIPOLC dev F1.

The earlier commit prepares the dataset, so both read the same rows and are scored on the same
masks. Both models are fine-tuned by today's code.
"""

import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.finetune import TASKS
from benchmarks.harness import measure, python


def main() -> None:
    parser = harness.parser(__doc__, "it-*")
    parser.add_argument("--commit", default="7b60be3")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments, more = parser.parse_known_args()  # Any other flag goes to both kinds of training.
    task, posts = TASKS["sentipolc"], harness.read_posts(arguments.input, arguments.every)
    labelled = [f"--train_file={task.file('train')}", f"--eval_file={task.file('dev')}"]
    labelled += [f"--label_field={column}" for column in task.columns]
    print(harness.machine())
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        log, data, earlier = folder / "log", folder / "data", folder / "earlier"
        subprocess.run(["git", "clone", "--quiet", harness.ROOT, earlier], check=True)
        subprocess.run(["git", "checkout", "--quiet", arguments.commit], check=True, cwd=earlier)
        paths = f"--input={harness.write_posts(folder / 'posts.jsonl', posts)}", f"--output={data}"
        measure(python("beam_pipelines.prepare", *paths), log=log, cwd=earlier)
        for seed in arguments.seeds:
            for name, code in {arguments.commit: earlier, "now": harness.ROOT}.items():
                model, classifier = (Path(tempfile.mkdtemp(dir=folder)) for _ in range(2))
                flags = [f"--random_seed={seed}", *more]
                train = python("trainer.train", f"--data={data}", f"--model_dir={model}", *flags)
                cost = measure(train, log=log, cwd=code)
                loss = json.loads((model / "metrics.jsonl").read_text().splitlines()[-1])["loss"]
                flags += [f"--init_checkpoint={model}", f"--model_dir={classifier}", *labelled]
                measure(python("trainer.finetune", *flags), log=log)
                columns = json.loads((classifier / "scores.json").read_text())["eval"]["columns"]
                score = task.measure(columns)["mean"]
                print(f"{name}, seed {seed}: {cost}; loss {loss:.3f}; F1 {score:.1%}", flush=True)


if __name__ == "__main__":
    main()
