"""Defaults that follow the device and the data, and what a resumed run keeps."""

from dataclasses import replace

import pytest
import tensorflow as tf

from beam_pipelines.errors import UserError
from tests.trainer import toys
from tests.trainer.training.plans import PLAIN, resumed_with, start_from
from trainer.families.config import LabelColumn, TrainingDefaults
from trainer.training.devices import Devices
from trainer.training.options import FinetuneOptions, TrainOptions
from trainer.training.plan import plan_distilling, plan_finetuning, plan_pretraining
from trainer.training.start import Start, read_config

CPU = Devices(tf.distribute.OneDeviceStrategy("/CPU:0"))
GPU = replace(CPU, kind="GPU")
BASE = toys.config(
    vocab_size=32_000,
    hidden_size=768,
    num_hidden_layers=12,
    intermediate_size=3072,
    started_from="base",
)


def pretraining(start, rows, devices=CPU, row_length=128, **flags):
    options = TrainOptions(data="d", model_dir="m", **flags)
    return plan_pretraining(options, devices, start, rows, row_length)


def rows_read(plan):
    return plan.schedule.num_train_steps * plan.schedule.train_batch_size


@pytest.mark.parametrize(
    ("rows", "devices", "expected"),
    [(100, CPU, 6400), (140_000, CPU, 140_000), (10**6, CPU, 156_256), (10**6, GPU, 10**6)],
)
def test_a_new_model_reads_its_corpus_up_to_a_budget(rows, devices, expected):
    plan = pretraining(Start(None, read_config("modernbert-mini", 100), PLAIN), rows, devices)
    assert rows_read(plan) == expected
    assert bool(plan.token_budget) == (expected < rows)


@pytest.mark.parametrize(("rows", "steps"), [(16, 200), (800, 350), (4000, 1000), (16_000, 2000)])
def test_a_student_with_few_posts_makes_more_passes(rows, steps):
    options = TrainOptions(data="d", model_dir="m", train_batch_size=16)
    plan = plan_distilling(options, CPU, Start(None, toys.config(), PLAIN), rows)
    assert plan.schedule.num_train_steps == steps


def test_a_config_file_keeps_its_own_length():
    start = Start(None, toys.config(training=TrainingDefaults(num_train_steps=7)), PLAIN)
    assert pretraining(start, 10**6, model="own.json").schedule.num_train_steps == 7


@pytest.mark.parametrize("row_length", [64, 128, 512])
def test_continuing_on_a_cpu_has_a_budget_of_tokens(row_length):
    plan = pretraining(start_from(BASE), 10**6, row_length=row_length)
    assert rows_read(plan) * row_length == pytest.approx(1e6, rel=0.02)
    assert plan.schedule.train_batch_size * row_length == 2048
    assert plan.max_eval_rows < rows_read(plan) / 50
    assert (plan.adapter_rank, plan.freeze_layers) == (16, 0)


def test_the_budget_yields_to_a_flag_a_gpu_and_a_small_corpus():
    assert rows_read(pretraining(start_from(BASE), 64_000, num_train_epochs=1)) == 64_000
    assert rows_read(pretraining(start_from(BASE), 64_000, GPU)) == 3 * 64_000
    assert rows_read(pretraining(start_from(BASE), 640)) == 3 * 640


@pytest.mark.parametrize("texts", [20, 48, 200, 500])
def test_a_base_model_gets_200_updates_however_few_its_labels(texts):
    start = start_from(replace(BASE, label_columns=(LabelColumn("label", ("a", "b")),)))
    options = FinetuneOptions(train_file=["t"], model_dir="m")
    plan = plan_finetuning(options, CPU, start, rows=texts // 4, texts=texts)
    assert 200 <= plan.schedule.num_train_steps < 300
    assert plan.schedule.num_train_steps == 3 * plan.save_checkpoints_steps


@pytest.mark.parametrize(
    ("pieces", "origin", "frozen"),
    [(250_000, "small", 0), (30_000, "small", None), (250_000, None, None)],
)
def test_only_a_published_multilingual_model_keeps_its_embeddings(pieces, origin, frozen):
    start = start_from(toys.config(vocab_size=pieces, started_from=origin))
    options = FinetuneOptions(train_file=["t"], model_dir="m")
    plan = plan_finetuning(options, CPU, start, rows=100, texts=400)
    assert (plan.adapter_rank, plan.freeze_layers) == (0, frozen)


def test_a_run_from_before_adapters_resumes_as_it_began():
    stored = {"num_train_steps": 400, "train_batch_size": 4, "learning_rate": 2e-5}
    config = replace(BASE, training=TrainingDefaults(**stored))
    settings = stored | {"freeze_layers": None}
    classifier = resumed_with(replace(config, label_columns=(LabelColumn("x", ()),)), settings)
    options = FinetuneOptions(model_dir="m", train_file="t.csv")
    for plan in (
        plan_finetuning(options, CPU, classifier, rows=400, texts=1600),
        pretraining(resumed_with(config, settings), 10**6),
    ):
        assert plan.settings.items() >= settings.items()
        assert (plan.adapter_rank, plan.max_eval_rows) == (0, None)
    with pytest.raises(UserError, match="--adapter_rank=0, which cannot change"):
        pretraining(resumed_with(config, settings), 100, adapter_rank=16)


def test_random_weights_take_no_adapters():
    with pytest.raises(UserError, match="needs trained weights"):
        pretraining(Start(None, BASE, PLAIN), 100, adapter_rank=4)
