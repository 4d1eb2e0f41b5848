"""What must hold of BERT, BART and GPT alike."""

import json
import math
import shutil

import numpy as np
import pytest
import safetensors.numpy

from beam_pipelines.errors import UserError
from tests.trainer import toy_families, toys
from trainer.convert import ConvertOptions, convert
from trainer.exchange.opening import open_pretrained
from trainer.families.config_files import parse_config
from trainer.families.options import ArchitectureOptions
from trainer.models.model import load_model
from trainer.predict import PredictOptions, predict
from trainer.training.start import read_config

POSTS = [[2, 7, 4, 9, 3], [2, 12, 3], [2, 20, 21, 4, 8, 8, 3]]
SOURCES = [[2, 4, 3], [2, 12, 13, 14, 4, 3], [2, 20, 4, 3]]


@pytest.fixture(params=toy_families.PRESETS)
def family(request):
    return request.param


@pytest.fixture
def folder(family, dataset, tmp_path_factory):
    return toy_families.trained(family, dataset, tmp_path_factory)


def test_it_learns_more_than_token_frequencies(family, folder):
    last = toys.metrics(folder, "eval")[-1]
    assert last["loss"] < math.log(len(toys.WORDS)) - 0.5
    if family != "bert":
        assert last["perplexity"] == pytest.approx(math.exp(last["loss"]))


@pytest.mark.extended
def test_resuming_is_exact(family, folder, dataset, tmp_path, capsys):
    copy = shutil.copytree(folder, tmp_path / "model")
    shutil.rmtree(copy / "checkpoints/step-00000160")
    toys.train(copy, data=dataset, model=toy_families.PRESETS[family], **toy_families.FLAGS)
    assert "Resuming from step 140." in capsys.readouterr().err
    for split in ("train", "eval"):
        assert toys.losses(copy, split) == pytest.approx(toys.losses(folder, split), abs=1e-5)
    resumed, unbroken = (
        safetensors.numpy.load_file(each / "checkpoints/step-00000160/weights.safetensors")
        for each in (copy, folder)
    )
    for name, array in unbroken.items():
        np.testing.assert_allclose(resumed[name], array, atol=1e-5)


def test_it_comes_back_from_hugging_face_unchanged(folder, tmp_path):
    convert(ConvertOptions(input=folder, output=tmp_path / "there", to="huggingface"))
    convert(ConvertOptions(input=tmp_path / "there", output=tmp_path / "back", to="rondine"))
    before, after = (load_model(open_pretrained(str(each))) for each in (folder, tmp_path / "back"))
    expected = toy_families.logits(before, POSTS, SOURCES)
    np.testing.assert_allclose(toy_families.logits(after, POSTS, SOURCES), expected, atol=1e-5)


def test_texts_on_one_topic_get_near_embeddings(folder, tmp_path):
    (tmp_path / "posts.txt").write_text("pasta pizza pane\npane pasta pizza pasta\ngol palla gol\n")
    results = predict(PredictOptions(model_dir=folder, input=tmp_path / "posts.txt", embed=True))
    food, more_food, sport = (np.array(result.embedding) for result in results)
    assert food @ more_food > food @ sport


@pytest.mark.parametrize("family", ["bert", "bart"])
def test_a_post_that_is_too_long_is_skipped_in_a_file(folder, tmp_path, capsys):
    (tmp_path / "posts.txt").write_text(f"gol [MASK]\n{'pasta pane ' * 600}[MASK]\nsole [MASK]\n")
    results = list(predict(PredictOptions(model_dir=folder, input=tmp_path / "posts.txt")))
    assert [result.skipped for result in results] == [None, "too_long", None]
    assert [result.text for result in results[::2]] == ["gol [MASK]", "sole [MASK]"]
    assert "posts.txt:2: it has 1,203 tokens" in capsys.readouterr().err


def test_flags_set_the_sizes(family):
    bias = {"bias": True} if family == "gpt2" else {}
    shape = ArchitectureOptions(layers=3, heads=6, width=48, context=20, dropout=0.25, **bias)
    config = shape.apply_to_new(read_config(toy_families.PRESETS[family], 50))
    assert ArchitectureOptions.of(config) == shape
    assert (config.width, config.max_length) == (48, 20)
    arrays = toy_families.random_model(family, layers=3, width=48).arrays()
    expands = [x.shape for name, x in arrays.items() if name.endswith("expand.kernel")]
    assert expands == [(48, 192)] * (6 if family == "bart" else 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"width": 30, "heads": 4}, "--width=30 must be a multiple of --heads=4"),
        ({"context": 16}, "32 tokens long, and the model has 16 positions"),
    ],
)
def test_impossible_sizes_are_refused(family, dataset, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        toys.train(tmp_path, data=dataset, model=toy_families.PRESETS[family], **flags)


@pytest.mark.parametrize("flags", [{"layers": 2}, {"context": 2000}])
def test_a_trained_model_keeps_its_sizes(folder, dataset, tmp_path, flags):
    message = f"--{next(iter(flags))}=.*which its weights fix"
    with pytest.raises(UserError, match=message):
        toys.train(folder, data=dataset, **flags)
    with pytest.raises(UserError, match=message):
        toys.train(tmp_path, data=dataset, init_checkpoint=folder, **flags)


def test_another_familys_flag_is_refused(family, folder, dataset, tmp_path):
    flag = {"bert": {"bias": True}, "bart": {"masking": "stored"}, "gpt2": {"infilling_rate": 0}}
    with pytest.raises(UserError, match=f"--{next(iter(flag[family]))} does nothing for a"):
        toys.train(tmp_path, data=dataset, model=toy_families.PRESETS[family], **flag[family])
    flag = {"temperature": 0.5} if family != "gpt2" else {"num_beams": 2}
    with pytest.raises(UserError, match=f"--{next(iter(flag))} does nothing for a"):
        list(predict(PredictOptions(model_dir=folder, text="[MASK]", **flag)))


def test_a_config_need_not_name_its_family(family):
    values = read_config(toy_families.PRESETS[family], 50).to_json()
    del values["model_type"]
    assert parse_config(json.dumps(values).encode(), "my.json").model_type == family


@pytest.mark.parametrize(
    ("preset", "change", "message"),
    [
        ("gpt-nano", {"bias": "false"}, "bias is 'false', and must be true or false"),
        ("gpt-nano", {"n_inner": "wide"}, "n_inner is 'wide'"),
        ("gpt-nano", {"n_head": 3}, "multiple of n_head"),
        ("bart-tiny", {"decoder_start_token_id": 50}, "must be an id of the vocabulary"),
        ("bart-tiny", {"decoder_start_token_id": -1}, "at least 0"),
    ],
)
def test_a_bad_config_is_refused_by_key(preset, change, message):
    with pytest.raises(UserError, match=message):
        parse_config(json.dumps(read_config(preset, 50).to_json() | change).encode(), "my.json")


@pytest.mark.extended
def test_a_modernbert_preset_learns_from_context(dataset, tmp_path):
    outcome = toys.train(tmp_path, data=dataset, model="modernbert-tiny", **toy_families.FLAGS)
    assert outcome.metrics["loss"] < outcome.metrics["frequency_loss"] - 0.5
