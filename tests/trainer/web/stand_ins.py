"""Dataset and model folders with the small files that the page reads, and no records or weights."""

import json

from beam_pipelines.core.dataset.commits import Counts
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.core.settings import Settings
from beam_pipelines.core.tokenizers.building import from_alphabet
from tests import datasets
from trainer.families.config_files import read_preset
from trainer.model_folder.checkpoints import WEIGHTS, Details, State
from trainer.model_folder.folder import ModelFolder
from trainer.web.jobs import Job

CLASSIFIER = {"label_columns": [{"name": "label", "classes": ["no", "yes"]}]}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(
            content if type(content) is bytes else json.dumps(content).encode()
        )


def dataset(folder, layout):
    settings = Settings(RecordSettings(layout), "near", 0.05)
    preprocessing = Preprocessing.plain(from_alphabet("abc"))
    datasets.start(folder, settings, preprocessing, counts=Counts(3, 2, {"duplicate": 1}))


def model(folder, preset, **keys):
    config = json.loads(read_preset(preset)) | {"vocab_size": 8} | keys
    write(folder, {"config.json": config, **_preprocessing()})
    checkpoint(folder, step=1)


def fine_tuned_bart(folder):
    model(folder, "bart-tiny")
    checkpoint(folder, step=2, details=Details(train_file="pairs.csv"))


def checkpoint(folder, **state):
    ModelFolder(str(folder)).save(State(**state), {WEIGHTS: {}}, keep=9)


def metrics(steps, split):
    """Returns lines of metrics.jsonl in which the loss is 1/step."""
    line = {"split": split, "accuracy": 0.5, "tokens_per_second": 9, "steps_left": 0}
    lines = ({"step": step, "loss": 1 / (step or 1), **line} for step in steps)
    return "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in lines).encode()


def past_job(jobs, kind, folder, state="done"):
    """Stores a job, which a server that starts after this finds."""
    command = [f"rondine-{kind}", f"--output={folder}"]
    job = Job(kind, folder.rpartition("/")[2], folder, [command], state=state)
    jobs._save(job)
    return job


def _preprocessing():
    return Preprocessing.plain(from_alphabet("abc")).files
