import gzip
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.trainer import toys
from trainer.finetune import FinetuneOptions, finetune


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return toys.write_dataset(tmp_path_factory.mktemp("dataset"))


@pytest.fixture(scope="session")
def dropout_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "toy.json"
    return toys.write_config(path, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)


@pytest.fixture(scope="session")
def flags(dataset, dropout_model):
    """The options of `trained`, less its folder. Dropout and fresh masks are on."""
    return {
        "data": dataset,
        "model": dropout_model,
        "num_train_steps": 200,
        "train_batch_size": 16,
        "learning_rate": 0.01,
        "save_checkpoints_steps": 50,
        "keep_checkpoints": 3,
        "log_steps": 5,
    }


@pytest.fixture(scope="session")
def trained(tmp_path_factory, flags):
    """The folder of an unbroken run. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("trained")
    toys.train(folder, **flags)
    return folder


@pytest.fixture(scope="session")
def classifier(tmp_path_factory, trained):
    """The options with which `trained` was fine-tuned on two label columns."""
    folder = tmp_path_factory.mktemp("classifier")
    options = FinetuneOptions(
        init_checkpoint=trained,
        model_dir=folder / "model",
        train_file=toys.write_table(folder / "train.csv", toys.labelled(400)),
        eval_file=toys.write_table(folder / "dev.csv", toys.labelled(101, seed=1, noise=0.1)),
        label_field=["topic", "food"],
        learning_rate=0.01,
        num_train_epochs=4,
        train_batch_size=12,
        max_seq_length=20,
    )
    finetune(options)
    return options


@pytest.fixture(scope="session")
def transformers(peer_python, tmp_path_factory):
    """Calls a function of transformers_oracle.py, in an environment that lacks Rondine."""
    home = tmp_path_factory.mktemp("transformers")
    command = [peer_python, "-I", Path(__file__).with_name("transformers_oracle.py")]

    def ask(job, **arguments):
        print(json.dumps({"job": job, **arguments}, default=str), file=peer.stdin, flush=True)
        answer = json.loads(next(line for line in peer.stdout if line.startswith("{")))
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["value"]

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | {"HF_MODULES_CACHE": str(home)}
    with subprocess.Popen(command, cwd=home, env=env, **pipes) as peer:
        yield ask


@pytest.fixture(scope="session")
def real_posts(shared_data):
    """10,000, from every file."""
    lines = []
    for path in sorted((shared_data / "tweets").glob("*.jsonl.gz")):
        with gzip.open(path) as file:
            lines += file.readlines()
    chosen = np.random.default_rng(0).choice(len(lines), 10_000, replace=False)
    return [json.loads(lines[index])["text"] for index in chosen]
