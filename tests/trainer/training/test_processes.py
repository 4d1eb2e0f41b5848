"""The commands as separate processes: killed, joined into a cluster, fed by Google's script."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import pytest

from beam_pipelines.core.options import cli
from tests.trainer import corpora, toys
from trainer.train import TrainOptions


@contextlib.contextmanager
def running(module="trainer.train", **flags):
    with toys.start_command(module, **flags) as process:
        try:
            yield process
        finally:
            process.kill()


def cluster_of_two(**flags):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]}

    def worker(index):
        task = {"cluster": cluster, "task": {"type": "worker", "index": index}}
        return running(env=os.environ | {"TF_CONFIG": json.dumps(task)}, **flags)

    return worker


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def finish(process, status=0):
    _, printed = process.communicate(timeout=300)
    assert process.returncode == status, printed
    return printed


@pytest.mark.parametrize("module", ["train", "finetune", "distill", "predict", "convert"])
def test_help_does_not_wait_for_tensorflow(module):
    command = [sys.executable, "-X", "importtime", "-m", f"trainer.{module}", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=toys.ROOT)
    assert f"rondine-{module} --" in done.stdout
    assert "tensorflow" not in done.stderr


def test_reading_a_table_to_label_does_not_load_tensorflow_before_it_is_set_up():
    script = "import sys, trainer.prediction.labelling; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=toys.ROOT).returncode == 0


def test_the_alberto_recipe_is_the_published_one():
    options = cli.parse(TrainOptions, ["--flagfile=alberto-train", "--data=d", "--model_dir=m"])
    assert (options.model, options.train_batch_size) == ("bert-base", 128)
    assert (options.learning_rate, options.num_train_steps) == (2e-5, 1_000_000)


@pytest.mark.extended
def test_after_kill_9_the_losses_equal_an_unbroken_runs(trained, flags, tmp_path):
    with running(model_dir=tmp_path, **flags) as process:
        wait_for(tmp_path / "checkpoints/step-00000100", process)  # While it is being written.
    assert not (tmp_path / "checkpoints/step-00000200").exists()
    with running(model_dir=tmp_path, **flags) as process:
        printed = finish(process)
    assert printed.startswith("Training BERT"), "TensorFlow's notices are hidden"
    assert "Resuming from step" in printed
    for split in ("train", "eval"):
        assert toys.losses(tmp_path, split) == pytest.approx(toys.losses(trained, split), abs=1e-5)


@pytest.mark.extended
def test_two_workers_train_as_one_and_stop_together(flags, tmp_path):
    model = toys.write_config(tmp_path / "no-dropout.json")
    flags = flags | {"model": model, "save_checkpoints_steps": 20, "schedule": "constant"}
    flags |= {"num_warmup_steps": 0, "learning_rate": 0.001, "keep_checkpoints": 1000}
    flags |= {"precision": "float32"}  # In bfloat16, half a batch rounds differently.
    toys.train(tmp_path / "one", **flags | {"num_train_steps": 20})

    worker = cluster_of_two(model_dir=tmp_path / "two", **flags | {"num_train_steps": 10**6})
    with worker(0) as chief, worker(1) as other:
        wait_for(tmp_path / "two/checkpoints/step-00000020/state.json", chief)
        other.terminate()
        printed = finish(chief, status=143)
        assert finish(other, status=143) == ""
    assert "2 CPUs (MultiWorkerMirroredStrategy" in printed
    assert "Stopped and saved" in printed
    for split in ("train", "eval"):
        one, two = toys.losses(tmp_path / "one", split), toys.losses(tmp_path / "two", split)
        assert {step: two[step] for step in one} == pytest.approx(one, abs=1e-5)


@pytest.mark.extended
def test_two_workers_distil_and_stop_and_one_goes_on(classifier, dropout_model, tmp_path):
    posts = corpora.write_posts(tmp_path / "posts", train=toys.posts(500, longest=7))
    flags = {"teacher": classifier.model_dir, "data": posts, "model": dropout_model}
    flags |= {"model_dir": tmp_path / "student", "train_batch_size": 4, "learning_rate": 0.004}
    flags |= {"num_warmup_steps": 0, "save_checkpoints_steps": 100}
    worker = cluster_of_two(module="trainer.distill", num_train_steps=10**6, **flags)
    with worker(0) as chief, worker(1) as other:
        wait_for(tmp_path / "student/checkpoints/step-00000100/state.json", chief)
        chief.terminate()
        assert "The teacher labels" in finish(chief, status=143)
        assert finish(other, status=143) == ""
    steps = max(toys.losses(tmp_path / "student")) + 100
    with running("trainer.distill", num_train_steps=steps, **flags) as process:
        printed = finish(process)
    assert "Resuming from step" in printed
    assert "The teacher labels" not in printed
    scores = json.loads((tmp_path / "student/scores.json").read_text())
    assert scores["teacher"]["held_out"]["agreement"] > 0.7


@pytest.mark.extended
def test_records_from_googles_script_train(flags, tmp_path):
    pytest.importorskip("bert", reason="needs bert-tensorflow")
    vocabulary, text = tmp_path / "vocab.txt", tmp_path / "posts.txt"
    vocabulary.write_text("\n".join(toys.PIECES) + "\n")
    text.write_text("\n\n".join(f"{post}\n{post}" for post in toys.posts(500, 0, 10, 14)))
    script = [sys.executable, "-m", "bert.create_pretraining_data", f"--input_file={text}"]
    script += [f"--output_file={tmp_path}/0.tfrecord,{tmp_path}/1.tfrecord", "--dupe_factor=2"]
    script += [f"--vocab_file={vocabulary}", "--max_seq_length=32", "--max_predictions_per_seq=5"]
    subprocess.run(script, check=True, capture_output=True)

    records = {"data": f"{tmp_path}/0*.tfrecord", "eval_data": f"{tmp_path}/1*.tfrecord"}
    flags = flags | records | {"num_train_steps": 400, "save_checkpoints_steps": 400}
    metrics = toys.train(tmp_path / "model", **flags, tokenizer=vocabulary).metrics
    assert metrics["masked_lm_loss"] < metrics["frequency_loss"] - 0.5
    assert metrics["loss"] > metrics["masked_lm_loss"]  # The rest is the next-sentence loss.
