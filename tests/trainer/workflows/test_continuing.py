"""Starting from a published model."""

import json
import pickle
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.trimming import original_ids, trim_vocabulary
from beam_pipelines.errors import UserError
from tests.trainer import toy_families, toys
from tests.trainer.training.plans import start_from
from trainer.exchange.export import exported_files
from trainer.exchange.opening import open_pretrained
from trainer.families.config import LabelColumn
from trainer.finetune import FinetuneOptions, finetune
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.models.model import load_model
from trainer.training.devices import connect
from trainer.training.plan import plan_finetuning
from trainer.training.start import Start


@pytest.fixture
def published(tmp_path):
    """A RoBERTa, as another program would have saved it."""
    model = toy_families.random_model("roberta", layers=1, context=32)
    source = Pretrained("", model.config, Preprocessing.plain(toys.TOKENIZER), model.arrays)
    (folder := tmp_path / "some-roberta").mkdir()
    for name, content in exported_files(source).items():
        if "/" not in name:
            (folder / name).write_bytes(content)
    return folder


def test_a_trimmed_model_scores_its_pieces_as_the_whole_one_does(published):
    whole = open_pretrained(str(published))
    small = trim_vocabulary(toys.TOKENIZER, {"mare": 2, "golne": 1, "libro": 1}, 12)
    cut = whole.with_preprocessing(replace(whole.preprocessing, tokenizer=small))
    rows, ids = original_ids(small, toys.TOKENIZER), small.encode(["libro golne mare"])[0]
    assert cut.config.vocab_size == len(rows) == 9
    expected = toy_families.logits(load_model(whole), [rows[ids].tolist()])[:, rows]
    np.testing.assert_allclose(
        toy_families.logits(load_model(cut), [ids.tolist()]), expected, atol=1e-5
    )


def test_the_default_run_suits_the_data_and_is_recorded(published, dataset, tmp_path):
    toys.train(tmp_path / "m", data=dataset, init_checkpoint=published, precision="float32")
    folder = ModelFolder.at(str(tmp_path / "m"))
    steps, run = list(toys.losses(tmp_path / "m", "eval")), folder.config.training
    assert steps[0] == 0
    assert 8 <= len(steps) <= 12
    assert steps[-1] == run.num_train_steps
    assert 2.9 < run.num_train_steps * run.train_batch_size / (600 * 10 / 32) < 3.6  # Epochs.
    assert folder.config.started_from == "some-roberta"


def test_fine_tuning_alone_gets_the_light_profile_and_records_its_run(published, tmp_path):
    table = toys.write_table(tmp_path / "train.csv", toys.labelled(60))
    flags = {"train_file": table, "label_field": ["topic"], "init_checkpoint": published}
    finetune(
        FinetuneOptions(model_dir=tmp_path / "m", num_train_steps=2, learning_rate=0.003, **flags)
    )
    stored = json.loads((tmp_path / "m/config.json").read_text())["training"]
    assert (stored["learning_rate"], stored["num_train_steps"]) == (0.003, 2)
    normalize = open_pretrained(str(tmp_path / "m")).preprocessing.normalize
    assert normalize("Gol @ada  https://example.org") == "Gol @user http"

    toys.write_table(table, [x | {"text": f"{x['text']}, 10:30!"} for x in toys.labelled(60)])
    with pytest.raises(UserError, match=r"has no piece for \d+% of these texts' tokens"):
        finetune(FinetuneOptions(model_dir=tmp_path / "other", **flags))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_would_call_something_is_refused_unrun(published, tmp_path, zipped):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    content, path = pickle.dumps({"weight": MakesAFile()}, 2), published / "pytorch_model.bin"
    (published / "model.safetensors").unlink()
    path.write_bytes(content)
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", content)
    with pytest.raises(
        UserError, match=r"holds more than weights: loading it would run _?io\.open"
    ):
        open_pretrained(str(published)).read_weights()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "flags", "expected"),
    [
        ({}, {}, (300, 4, 3e-4, 16, 0)),
        ({"num_hidden_layers": 12}, {}, (300, 4, 3e-4, 16, 3)),
        ({}, {"freeze_layers": -1}, (300, 4, 3e-4, 16, None)),
        ({}, {"adapter_rank": 0}, (400, 4, 2e-5, 0, None)),
        ({"vocab_size": 250_000}, {"adapter_rank": 0}, (400, 4, 2e-5, 0, 0)),
        ({"started_from": None}, {}, (300, 8, 5e-5, 0, None)),
        ({"hidden_size": 128}, {}, (300, 8, 7e-4, 0, None)),
    ],
)
def test_a_published_base_model_is_fine_tuned_with_adapters(changes, flags, expected):
    base = {"hidden_size": 768, "started_from": "base", "label_columns": (LabelColumn("x", ()),)}
    start = start_from(toys.config(**base | changes))
    options = FinetuneOptions(model_dir="m", train_file="t.csv", **flags)
    plan = plan_finetuning(options, connect(options), start, rows=400, texts=1600)
    run = plan.schedule
    found = (run.num_train_steps, run.train_batch_size, run.learning_rate)
    assert (*found, plan.adapter_rank, plan.freeze_layers) == expected


@pytest.mark.parametrize(
    ("texts", "flags", "steps", "between_scores"),
    [
        (3200, {}, 300, 100),
        (960, {}, 270, 90),
        (160, {}, 75, 25),
        (160, {"num_train_epochs": 3}, 15, 5),
        (160, {"num_train_steps": 12}, 12, 5),
    ],
)
def test_a_small_table_gets_more_epochs(texts, flags, steps, between_scores):
    start = Start(None, toys.config(), Preprocessing.plain(toys.TOKENIZER))
    options = FinetuneOptions(model_dir="m", train_file="t.csv", **flags)
    plan = plan_finetuning(options, connect(options), start, rows=texts // 4, texts=texts)
    assert (plan.schedule.num_train_steps, plan.save_checkpoints_steps) == (steps, between_scores)
