"""Logits and token ids against PyTorch transformers, both ways."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from beam_pipelines.core.tokenizers.loading import load_tokenizer
from beam_pipelines.core.tokenizers.trimming import trim_vocabulary
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.tokenizers.published import write_tokenizer
from tests.posts import SAMPLE
from tests.trainer import toys
from tests.trainer.exchange.tf1_checkpoint import write_tf1
from tests.trainer.hub_models import IS_LARGE, TINY, downloaded
from trainer.convert import ConvertOptions, convert
from trainer.exchange.export import exported_files
from trainer.exchange.export_tokenizer import tokenizer_files
from trainer.exchange.opening import open_pretrained
from trainer.model_folder.folder import ModelFolder
from trainer.models.layers import Dropout
from trainer.models.model import load_model

pytestmark = pytest.mark.extended

PUBLISHED = [TINY, *(["google-bert/bert-base-uncased"] if IS_LARGE else [])]
# With the files of the tokenizer that each had before there was a tokenizer.json.
BASE_MODELS = {
    "FacebookAI/roberta-base": ["vocab.json", "merges.txt"],
    "FacebookAI/xlm-roberta-base": ["sentencepiece.bpe.model"],
    "distilbert/distilbert-base-uncased": ["vocab.txt"],
    "answerdotai/ModernBERT-base": ["tokenizer.json"],
}
MASKED = "AutoModelForMaskedLM"


@pytest.fixture(scope="module")
def oracle(transformers, tmp_path_factory):
    output = tmp_path_factory.mktemp("oracle") / "arrays.npz"

    def ask(model, texts, kind=MASKED, scored=4):
        ids = transformers(
            "read", model=model, kind=kind, texts=texts, scored=scored, output=output
        )
        return {"ids": ids} | dict(np.load(output))

    return ask


@pytest.fixture
def posts(real_posts):
    return real_posts


def assert_same_ids(source, texts, theirs):
    special = source.preprocessing.tokenizer.special
    ours = [
        [special.start, *ids.tolist(), special.end] for ids in source.preprocessing.encode(texts)
    ]
    assert [text for text, a, b in zip(texts, ours, theirs["ids"], strict=True) if a != b] == []


def assert_same_logits(source, theirs, limit=1e-4):
    model = load_model(source)
    ids, mask = (tf.constant(theirs[name], tf.int32) for name in ("input_ids", "attention_mask"))
    states = model.states(ids, mask, Dropout())
    real = theirs["attention_mask"] > 0
    difference = np.abs(model.token_logits(states).numpy() - theirs["logits"])[real].max()
    print(f"{source.name}: logits differ by at most {difference:.1e}")
    assert difference < limit < theirs["logits"].std()


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_gives_the_same_ids_and_logits(name, oracle, posts, tmp_path):
    folder = downloaded(name)
    theirs = oracle(folder, posts)
    convert(ConvertOptions(input=name, output=tmp_path / "model"))
    source = open_pretrained(str(tmp_path / "model"))
    assert_same_ids(source, posts, theirs)
    assert_same_logits(source, theirs)

    write_tf1(safetensors.numpy.load_file(folder / "model.safetensors"), f"{tmp_path}/bert.ckpt")
    shutil.copy(folder / "config.json", tmp_path / "bert_config.json")
    shutil.copy(folder / "vocab.txt", tmp_path)
    assert_same_logits(open_pretrained(f"{tmp_path}/bert.ckpt"), theirs)


@pytest.mark.parametrize("start", ["nothing", "published"])
def test_a_model_trained_here_gives_the_same_there(start, oracle, posts, tmp_path):
    file, data, model = tmp_path / "posts.jsonl", tmp_path / "data", tmp_path / "model"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in posts))
    prepare = [sys.executable, "-m", "beam_pipelines.prepare", f"--input={file}", "--language=en"]
    if start == "published":
        downloaded(TINY)
        prepare, flags = [*prepare, f"--tokenizer={TINY}"], {"init_checkpoint": TINY}
    else:
        prepare, flags = [*prepare, "--vocab_size=4000"], {"model": "bert-tiny"}
    subprocess.run([*prepare, f"--output={data}"], check=True, cwd=toys.ROOT)
    toys.train(model, data=data, **flags, num_train_steps=5, train_batch_size=4, max_eval_rows=4)
    convert(ConvertOptions(input=model, output=tmp_path / "exported"))

    source = open_pretrained(str(model))
    theirs = oracle(tmp_path / "exported", posts)
    assert_same_ids(source, posts, theirs)
    assert_same_logits(source, theirs)
    assert len(source.preprocessing.encode(["@ada https://example.org 😂"]).values) <= 4


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "camembert"])
def test_a_folder_in_the_older_shape_reads_as_it_does_there(family, transformers, oracle, tmp_path):
    size = load_tokenizer(write_tokenizer(tmp_path, family)).vocab_size
    config = toys.SIZES | {"model_type": family, "vocab_size": size, "max_position_embeddings": 130}
    transformers("make", model=tmp_path, kind=MASKED, config=config)
    theirs = oracle(tmp_path, SAMPLE)
    pickled = tmp_path / "pytorch_model.bin"
    transformers("pickle", model=tmp_path, kind=MASKED, output=pickled, zipped=family != "roberta")
    (tmp_path / "model.safetensors").unlink()
    source = open_pretrained(str(tmp_path))
    assert_same_ids(source, SAMPLE, theirs)
    assert_same_logits(source, theirs)

    os.truncate(pickled, pickled.stat().st_size - 30)
    with pytest.raises(UserError, match=r"pytorch_model\.bin is damaged"):
        source.read_weights()


def assert_tokenizer_agrees(folder, transformers):
    texts = [*SAMPLE[:50], "<user> Perché  è ``così'' <user>, a.b <url>x", " Ciao\t<URL> "]
    theirs = [ids[1:-1] for ids in transformers("ids", model=folder, texts=texts)]
    assert [ids.tolist() for ids in load_tokenizer(str(folder)).encode(texts)] == theirs


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_further_special_tokens_are_whole_as_they_are_there(family, transformers, tmp_path):
    old, new = write_tokenizer(tmp_path / "old", family), tmp_path / "new"
    settings = {"additional_special_tokens": ["<user>", "<url>"], "do_lower_case": False}
    (tmp_path / "old/tokenizer_config.json").write_text(json.dumps(settings))
    transformers("save_tokenizer", model=old, output=new)
    assert_tokenizer_agrees(old, transformers)
    assert_tokenizer_agrees(new, transformers)


@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False}, {"keep_accents": True}])
def test_an_albert_tokenizer_follows_its_settings(settings, transformers, tmp_path):
    old, new = write_tokenizer(tmp_path / "old", "albert"), tmp_path / "new"
    transformers("save_tokenizer", model=old, output=new)
    config = new / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    assert_tokenizer_agrees(new, transformers)


def test_a_camembert_that_transformers_saved_again_loads(transformers, oracle, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    tokenizer = load_tokenizer(write_tokenizer(old, "camembert"))
    (old / "tokenizer.json").write_bytes(  # The published file has this piece twice.
        tokenizer.files["tokenizer.json"].replace(b"<unk>NOTUSED", b"<unk>")
    )
    transformers("save_tokenizer", model=old, output=new)
    assert "<unk>NOTUSED" in (new / "tokenizer.json").read_text()
    config = {"model_type": "camembert", "vocab_size": tokenizer.vocab_size}
    config |= toys.SIZES | {"max_position_embeddings": 130}
    transformers("make", model=new, kind=MASKED, config=config)
    source, theirs = open_pretrained(str(new)), oracle(new, SAMPLE)
    assert_same_ids(source, SAMPLE, theirs)
    assert_same_logits(source, theirs)


def test_a_model_folder_records_the_revision_that_it_came_from(tmp_path):
    pinned = f"{TINY}@{downloaded(TINY).name}"
    convert(ConvertOptions(input=f"{TINY}@main", output=tmp_path))
    assert json.loads((tmp_path / "config.json").read_text())["started_from"] == pinned
    assert open_pretrained(pinned).config.started_from == pinned
    with pytest.raises(UserError, match="could not be fetched"):
        open_pretrained(f"{TINY}@v9")


if IS_LARGE:

    @pytest.mark.parametrize("name", BASE_MODELS)
    def test_a_base_model_agrees_in_every_shape(name, transformers, oracle, posts, tmp_path):
        folder = downloaded(name)
        theirs, source = oracle(folder, posts), open_pretrained(name)
        exact = tmp_path / "exact.npy"
        rounding = transformers(
            "exact_logits", model=folder, kind=MASKED, texts=posts[:4], output=exact
        )
        print(f"{name}: transformers differs from its own float64 by {rounding:.1e}")
        assert_same_ids(source, posts, theirs)

        (old := tmp_path / "older").mkdir()
        for file in ("config.json", "tokenizer_config.json", *BASE_MODELS[name]):
            shutil.copy(folder / file, old)
        transformers("pickle", model=folder, kind=MASKED, output=old / "pytorch_model.bin")
        older = open_pretrained(str(old))
        assert_same_ids(older, posts, theirs)

        ModelFolder.at(str(exported := tmp_path / "exported")).fill(exported_files(older))
        again = oracle(exported, posts)
        assert again["ids"] == theirs["ids"]
        np.testing.assert_allclose(again["logits"], theirs["logits"], atol=1e-6)

        counts = Counter(" ".join(posts[::2]).split())
        small = trim_vocabulary(source.preprocessing.tokenizer, counts, 20_000)
        light = source.with_light_profile().preprocessing
        for each in (light, replace(light, tokenizer=small)):
            fitted = source.with_preprocessing(each)
            for file, content in tokenizer_files(fitted).items():
                (tmp_path / file).write_bytes(content)
            assert_same_ids(
                fitted, posts, {"ids": transformers("ids", model=tmp_path, texts=posts)}
            )
        try:  # Last, so that a model that misses the limit has had every other check.
            # No float32 can be asked to come much nearer to float64 than transformers' own does.
            limit = max(1e-4, 2 * rounding)
            for each in (source, older):
                assert_same_logits(each, theirs | {"logits": np.load(exact)}, limit)
        finally:
            shutil.rmtree(tmp_path)
