"""Whole runs, through the function behind rondine-train."""

import gc
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.tokenizers.building import from_wordpiece
from beam_pipelines.errors import UserError
from tests.fake_bucket import error
from tests.trainer import toys
from trainer.model_folder import lease
from trainer.model_folder.checkpoints import WEIGHTS
from trainer.model_folder.folder import ModelFolder
from trainer.training import loop
from trainer.training.data.corpus import open_corpus
from trainer.training.reporting import ChiefReporter


def steps_kept(folder):
    return [each.state.step for each in ModelFolder.at(str(folder)).checkpoints.listed()[0]]


def test_the_model_learns_more_than_token_frequencies(trained):
    last = toys.metrics(trained, "eval")[-1]
    assert last["step"] == 200
    assert last["frequency_loss"] == pytest.approx(np.log(len(toys.WORDS)), abs=0.05)
    assert last["loss"] < last["frequency_loss"] - 0.7
    assert list(toys.losses(trained)) == list(range(5, 201, 5))
    assert json.loads((trained / "config.json").read_text())["format_version"] == 1


@pytest.mark.extended
def test_a_model_that_does_worse_than_guessing_says_so(trained, flags, tmp_path, capsys):
    toys.train(trained, **flags)
    assert "worse than guessing" not in capsys.readouterr().err
    toys.train(tmp_path, **flags | {"num_train_steps": 1, "learning_rate": 1.0})
    assert "worse than guessing" in capsys.readouterr().err


def test_a_finished_run_leaves_none_of_its_graphs_in_memory(flags, tmp_path):
    def steps_in_memory():
        graphs = [each for each in gc.get_objects() if issubclass(type(each), tf.Graph)]
        return {
            id(each) for each in graphs if getattr(each, "name", "").endswith(("step", "steps"))
        }

    before = steps_in_memory()
    toys.train(tmp_path, **flags | {"num_train_steps": 1})
    assert steps_in_memory() <= before


def test_tensorboard_has_the_same_losses(trained):
    board = EventAccumulator(str(trained / "logs/eval")).Reload()
    shown = {event.step: event.value for event in board.Scalars("loss")}
    assert shown == pytest.approx(toys.losses(trained, "eval"))


def test_resuming_is_exact_and_passes_over_half_written_checkpoints(
    trained, flags, tmp_path, capsys
):
    folder = shutil.copytree(trained, tmp_path / "model")
    (folder / "checkpoints/step-00000200/state.json").unlink()
    os.truncate(folder / "checkpoints/step-00000150/optimizer.safetensors", 100)
    toys.train(folder, **flags)
    printed = capsys.readouterr().err
    assert "Resuming from step 100." in printed
    assert printed.count("passed over") == 2
    assert "step-00000150/optimizer.safetensors is cut off" in printed
    for split in ("train", "eval"):
        assert len(toys.metrics(folder, split)) == len(toys.metrics(trained, split))
        assert toys.losses(folder, split) == pytest.approx(toys.losses(trained, split), abs=1e-5)


def test_sigterm_saves_and_the_run_resumes_in_a_bucket(trained, flags, bucket, monkeypatch):
    def advance(self, steps, done=[]):  # noqa: B006
        done.append(steps)
        if sum(done) == 62:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(ChiefReporter, "advance", advance)
    folder = f"{bucket}/model"
    outcome = toys.train(folder, **flags)
    assert (outcome.step, outcome.stopped_by, steps_kept(folder)) == (62, signal.SIGTERM, [50, 62])
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    toys.train(folder, **flags, steps_per_call=4)
    assert steps_kept(folder) == steps_kept(trained)
    assert toys.losses(folder, "eval") == pytest.approx(toys.losses(trained, "eval"), abs=1e-5)


def test_a_nan_loss_stops_the_run_and_spares_the_checkpoints(trained, flags, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    wild = {"num_train_steps": 300, "learning_rate": 1e30, "steps_per_call": 5}
    with pytest.raises(UserError, match=r"(?s)NaN at step 202.*step 200 is intact"):
        toys.train(folder, **flags | wild)
    assert steps_kept(folder) == steps_kept(trained)


def test_evaluation_alone_changes_nothing(trained, dataset):
    before = {path: path.stat().st_mtime_ns for path in trained.rglob("*")}
    outcome = toys.train(trained, data=dataset, eval_only=True)
    assert outcome.metrics["loss"] == pytest.approx(min(toys.losses(trained, "eval").values()))
    assert {path: path.stat().st_mtime_ns for path in trained.rglob("*")} == before


def test_a_dataset_with_nothing_held_out_is_evaluated_whole(dataset, tmp_path):
    dev = toys.write_dataset(tmp_path, toys.posts(20), held_out=[])
    assert open_corpus([dataset], eval_data=[dev]).eval.rows == open_corpus([dev]).train.rows


def test_a_new_run_can_start_from_a_model_and_mix_datasets(trained, dataset, tmp_path):
    other = toys.write_dataset(tmp_path / "other", toys.posts(30, seed=5), held_out=[])
    mixed = {"data": [dataset, other], "data_weights": "1,2", "masking": "stored"}
    outcome = toys.train(tmp_path / "next", **mixed, init_checkpoint=trained, num_train_steps=2)
    best = min(toys.losses(trained, "eval").values())
    assert (outcome.step, outcome.metrics["loss"]) == (2, pytest.approx(best, abs=0.05))
    with pytest.raises(UserError, match=f"started from {trained}, and not from other"):
        toys.train(tmp_path / "next", **mixed, init_checkpoint="other")


@pytest.mark.extended
def test_a_single_one_word_post_never_gives_a_nan(dropout_model, tmp_path, capsys):
    data = toys.write_dataset(tmp_path / "data", ["pane"], held_out=[])
    toys.train(
        tmp_path / "model", data=data, model=dropout_model, num_train_steps=3, num_warmup_steps=9
    )
    assert "warm-up is longer than the run" in capsys.readouterr().err
    for split in ("train", "eval"):
        assert 0 < toys.losses(tmp_path / "model", split)[3] < 10


@pytest.mark.parametrize("root", ["local", "bucket"])
def test_a_second_trainer_is_refused_while_the_first_runs(
    root, flags, tmp_path, bucket, monkeypatch
):
    folder = str(tmp_path / "model") if root == "local" else bucket
    tokenizer = from_wordpiece([*toys.PIECES[:-1], "##ccio"])
    other = toys.write_dataset(tmp_path / "other", tokenizer=tokenizer)

    def start_another(*_):
        with pytest.raises(UserError, match="Another Rondine process is writing"):
            toys.train(folder, **flags | {"data": other})
        raise InterruptedError

    monkeypatch.setattr(lease, "_SECONDS_BETWEEN_RENEWALS", 0.05)
    monkeypatch.setattr(lease, "_MISSED_RENEWALS_TO_EXPIRE", 1000)
    monkeypatch.setattr(loop._Run, "loop", start_another)
    with pytest.raises(InterruptedError):
        toys.train(folder, **flags)
    assert ModelFolder.at(folder).preprocessing.tokenizer.pieces == toys.TOKENIZER.pieces


def test_a_trainer_that_another_overtook_as_it_started_is_refused(
    trained, flags, tmp_path, monkeypatch
):
    def overtaken(*arguments, fit=loop.fit):
        shutil.copytree(trained, tmp_path / "model")
        return fit(*arguments)

    monkeypatch.setattr(loop, "fit", overtaken)
    with pytest.raises(UserError, match="Another trainer has just written"):
        toys.train(tmp_path / "model", **flags)


def test_a_folder_that_cannot_be_written_is_named_before_any_training(flags, bucket, bucket_server):
    refusal = error(403, "No storage.objects.create access.")
    bucket_server.meddle = lambda method, _, serve: serve() if method == "GET" else refusal
    with pytest.raises(PermissionError, match=f"No storage.objects.create access.*{bucket}"):
        toys.train(bucket, **flags)


def test_resuming_with_another_normalizer_is_refused(trained, flags, tmp_path):
    cased = toys.write_dataset(tmp_path, normalizer=NormalizerSettings(lowercase=False))
    with pytest.raises(UserError, match="another normalizer: its lowercase is True, not False"):
        toys.train(trained, **flags | {"data": cased})


def test_a_model_without_its_optimizer_is_usable_and_is_not_overwritten(trained, flags, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "m", ignore=shutil.ignore_patterns("optimizer*"))
    assert (
        ModelFolder.at(str(folder)).best_checkpoint().state
        == ModelFolder.at(str(trained)).best_checkpoint().state
    )
    with pytest.raises(UserError, match=r"(?s)cannot resume.*--init_checkpoint"):
        toys.train(folder, **flags)
    assert steps_kept(folder) == steps_kept(trained)


def test_a_folder_that_is_anothers_or_cannot_exist_is_refused(flags, tmp_path):
    (tmp_path / "checkpoints/step-5000").mkdir(parents=True)
    with pytest.raises(UserError, match="holds checkpoints but is not a model folder"):
        toys.train(tmp_path, **flags)
    with pytest.raises(OSError, match="name too long"):
        toys.train(tmp_path / ("x" * 300), **flags)


def test_another_model_or_tokenizer_is_refused_by_name(trained, flags, tmp_path):
    wider = toys.write_config(tmp_path / "wider.json", hidden_size=32)
    with pytest.raises(UserError, match="hidden_size is 16, not 32"):
        toys.train(trained, **flags | {"model": wider})
    tokenizer = from_wordpiece([*toys.PIECES[:-1], "##ccio"])
    other = toys.write_dataset(tmp_path / "other", tokenizer=tokenizer)
    with pytest.raises(UserError, match="another tokenizer"):
        toys.train(trained, **flags | {"data": other})
    with pytest.raises(UserError, match=r"(?s)another tokenizer.*--base_model"):
        toys.train(tmp_path / "new", data=other, init_checkpoint=trained)
    with pytest.raises(UserError, match="another tokenizer"):
        toys.train(tmp_path / "new", data=[flags["data"], other])


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({"vocab_size": 30522}, {}, "vocab_size 30522, but the tokenizer has 26"),
        ({"max_position_embeddings": 16}, {}, "32 tokens long, and the model has 16"),
        ({}, {"model": "bert-huge"}, "preset .*bert-mini"),
        ({}, {"model": "missing.json"}, "missing.json"),
        ({}, {"data": "no/such/data"}, "matches no/such/data"),
        ({}, {"data_weights": "1,2"}, "one for each --data"),
        ({}, {"gradient_accumulation_steps": 3}, "--train_batch_size=16 must be a multiple of 3"),
        ({}, {"num_train_epochs": 2}, "not both"),
        ({}, {"eval_only": True}, "not a model folder"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(config, change, message, flags, tmp_path):
    model = toys.write_config(tmp_path / "config.json", **config)
    with pytest.raises(UserError, match=message):
        toys.train(tmp_path / "model", **flags | {"model": model} | change)
    assert not (tmp_path / "model").exists()


def test_a_dataset_is_not_overwritten_by_a_model(flags):
    with pytest.raises(UserError, match="Name a new --model_dir"):
        toys.train(flags["data"], **flags)


def test_a_cut_off_record_file_is_named(flags, tmp_path):
    data = shutil.copytree(flags["data"], tmp_path / "data")
    os.truncate(data / "train/1.tfrecord", 500)
    with pytest.raises(UserError, match=r"train/1\.tfrecord is damaged: 500 bytes"):
        toys.train(tmp_path / "model", **flags | {"data": str(data)})


def test_foreign_records_are_checked_against_their_tokenizer(flags, tmp_path):
    vocabulary = tmp_path / "vocab.txt"
    vocabulary.write_text("\n".join(toys.PIECES[:12]))
    records = flags | {"data": f"{flags['data']}/train/*"}
    with pytest.raises(UserError, match="give their vocabulary as --tokenizer"):
        toys.train(tmp_path / "model", **records)
    with pytest.raises(UserError, match="not made with this tokenizer"):
        toys.train(tmp_path / "model", **records, tokenizer=vocabulary)
    with pytest.raises(UserError, match=r"vocab\.txt is cut off, compressed or not a TFRecord"):
        toys.train(tmp_path / "model", data=str(vocabulary), tokenizer=vocabulary)


def test_a_folder_from_a_later_release_is_refused(trained, tmp_path):
    config = json.loads(Path(trained, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade Rondine"):
        ModelFolder.at(str(tmp_path)).best_checkpoint()


def test_adapters_leave_the_rest_alone_and_resume_exactly(trained, flags, tmp_path):
    run = flags | {"init_checkpoint": trained, "adapter_rank": 2, "precision": "bfloat16"}
    run |= {"num_train_steps": 10, "save_checkpoints_steps": 5, "freeze_layers": 0}
    toys.train(whole := tmp_path / "whole", **run)
    after = ModelFolder.at(str(whole)).checkpoint_to_resume().read(WEIGHTS)
    before = ModelFolder.at(str(trained)).best_checkpoint().read(WEIGHTS)
    assert after.keys() == before.keys()
    changed = {name for name in after if not np.array_equal(before[name], after[name])}
    in_layers = [name for name in after if name.startswith("bert.layers.")]
    assert {name for name in changed if name.startswith("bert.")} == {
        name for name in in_layers if name.endswith("kernel")
    }

    shutil.copytree(whole, resumed := tmp_path / "resumed", ignore=shutil.ignore_patterns("*10"))
    toys.train(resumed, **run | {"adapter_rank": None, "keep_checkpoints": None})
    assert toys.losses(resumed) == pytest.approx(toys.losses(whole), abs=1e-6)
    assert set(steps_kept(resumed)) == {
        10,
        ModelFolder.at(str(resumed)).best_checkpoint().state.step,
    }
