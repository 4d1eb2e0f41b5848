"""The heads and poolings that Hugging Face folders declare."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from scipy.special import softmax

from beam_pipelines.core.records.packing import PackedTexts
from beam_pipelines.errors import UserError
from tests.trainer import toys
from trainer.convert import ConvertOptions, convert
from trainer.exchange.export import exported_files
from trainer.exchange.opening import open_pretrained
from trainer.model_folder.folder import ModelFolder
from trainer.models.layers import Dropout
from trainer.models.model import load_model
from trainer.predict import load
from trainer.prediction.options import ModelOptions
from trainer.workflows.predicting import load_source

TEXT = "gol palla sole stadio pasta gol"


@pytest.fixture(scope="module")
def exported(classifier, tmp_path_factory):
    """A classifier of one column."""
    source, folder = open_pretrained(classifier.model_dir), tmp_path_factory.mktemp("head") / "m"
    source = source.with_labels(source.config.label_columns[:1])
    ModelFolder.at(str(folder)).fill(exported_files(source))
    return folder


def variant(exported, tmp_path, files=(), **changes):
    folder = shutil.copytree(exported, tmp_path / "variant")
    config = json.loads((folder / "config.json").read_text()) | changes
    del config["label_columns"], config["max_seq_length"]
    for name, content in {"config.json": config, **dict(files)}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def answer(folder, **flags):
    return load_source(open_pretrained(str(folder)), ModelOptions(**flags))([TEXT])[0]


def alone(source, words=None):
    """The model, and the text as a row of its own."""
    ids = np.array([[2, *source.preprocessing.encode([TEXT])[0][:words], 3]], np.int32)
    ends = np.array([[0], [ids.size - 1]], np.int32)[:, None]
    return load_model(source), PackedTexts(ids, np.ones_like(ids), *ends)


def test_a_multi_label_head_gives_a_sigmoid_for_each_label_and_is_converted(exported, tmp_path):
    folder = variant(exported, tmp_path, problem_type="multi_label_classification")
    model, row = alone(open_pretrained(str(exported)))
    sigmoids = 1 / (1 + np.exp(-model.class_logits(row, Dropout()).numpy()[0, 0]))
    convert(ConvertOptions(input=folder, output=tmp_path / "ours"))
    result = answer(tmp_path / "ours")
    assert list(result.label) == list(model.config.label_columns[0].classes)
    assert [x["yes"] for x in result.probabilities.values()] == pytest.approx(sigmoids, abs=1e-5)


def test_a_head_in_another_order_is_kept(exported, tmp_path):
    (column,), order = open_pretrained(str(exported)).config.label_columns, [2, 0, 1, 5, 3, 4]
    folder = variant(
        exported, tmp_path, id2label={n: column.classes[x] for n, x in enumerate(order)}
    )
    tensors = safetensors.numpy.load_file(f"{folder}/model.safetensors")
    tensors |= {name: x[order] for name, x in tensors.items() if name.startswith("classifier.")}
    safetensors.numpy.save_file(tensors, f"{folder}/model.safetensors")
    arrays = open_pretrained(folder).with_labels((replace(column, name="other"),)).read_weights()
    for name, before in open_pretrained(str(exported)).read_weights().items():
        np.testing.assert_array_equal(arrays[name], before)


def test_a_published_regressor_gives_its_logits_as_scores(exported, tmp_path):
    scores = answer(variant(exported, tmp_path, problem_type="regression")).label
    probs = dict(zip(scores, softmax(list(scores.values())), strict=True))
    assert probs == pytest.approx(answer(exported).probabilities, abs=1e-6)


def test_a_head_that_cannot_be_read_is_not_lost_in_silence(exported, tmp_path):
    folder = variant(exported, tmp_path, architectures=["BertForTokenClassification"])
    for job in (answer, lambda x: convert(ConvertOptions(input=x, output=tmp_path / "ours"))):
        with pytest.raises(UserError, match=r"head that is not supported.*Token"):
            job(folder)
    assert "is dropped" in open_pretrained(folder).notes[0]


@pytest.mark.parametrize(
    ("declared", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode": "max"}, lambda x: x.max(axis=0)),
    ],
)
def test_an_embedding_has_the_folders_own_pooling_and_length(exported, tmp_path, declared, pool):
    files = {"1_Pooling/config.json": declared, "sentence_bert_config.json": {"max_seq_length": 5}}
    folder = variant(exported, tmp_path, files, architectures=["BertModel"])
    model, row = alone(open_pretrained(folder), words=3)
    expected = pool(model.token_states(row).numpy()[0])
    convert(ConvertOptions(input=folder, output=tmp_path / "ours"))
    convert(ConvertOptions(input=tmp_path / "ours", output=tmp_path / "back"))
    result = answer(tmp_path / "back", embed=True)
    assert result.embedding == pytest.approx(expected / np.linalg.norm(expected), abs=1e-5)
    assert result.truncated


def test_an_embedding_through_a_further_layer_is_refused(exported, tmp_path):
    files = {"1_Pooling/config.json": {}, "modules.json": [{"type": "models.Dense"}]}
    with pytest.raises(UserError, match="mean and a dense layer, which is not supported"):
        answer(variant(exported, tmp_path, files), embed=True)


@pytest.mark.parametrize(
    ("name", "changes", "card", "profile"),
    [
        ("model", {}, "See https://example.org, or write to @user.", "none"),
        ("twitter-roberta-base-irony", {}, "", "light"),
        ("model", {"_name_or_path": "cardiffnlp/tweet-topic-21-multi"}, "", "light"),
        ("model", {}, "---\nbase_model:\n- cardiffnlp/twitter-xlm-roberta-base\n---", "light"),
        ("model", {}, "t = '@user' if t.startswith('@') else 'http' if is_link else t", "light"),
    ],
)
def test_a_published_tweet_classifier_gets_the_light_profile_unless_a_flag_chooses(
    exported, tmp_path, capsys, name, changes, card, profile
):
    folder = Path(variant(exported, tmp_path, **changes)).rename(tmp_path / name)
    shutil.rmtree(folder / "preprocessing")
    (folder / "tokenizer.json").write_bytes(toys.TOKENIZER.files["tokenizer.json"])
    (folder / "tokenizer_config.json").unlink()
    (folder / "README.md").write_text(card)

    def reads_masks(**flags):
        raw, masked = load(folder, **flags)(["gol @a_b https://t.co/x1", "gol @user http"])
        return raw.probabilities == masked.probabilities

    assert reads_masks() == (profile == "light")
    assert ("light profile" in capsys.readouterr().err) == (profile == "light")
    assert reads_masks(profile="light") and not reads_masks(profile="none")


def test_a_model_that_was_trained_here_keeps_its_profile(classifier):
    with pytest.raises(UserError, match="trained with the social profile"):
        load(classifier.model_dir, profile="light")
