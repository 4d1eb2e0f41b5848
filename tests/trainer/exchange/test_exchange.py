"""Export and import, as far as they can be checked without PyTorch."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from beam_pipelines.core.tokenizers.building import from_wordpiece
from beam_pipelines.errors import UserError
from tests.trainer import toys
from tests.trainer.exchange.tf1_checkpoint import write_tf1
from trainer import convert as command
from trainer.convert import ConvertOptions, convert
from trainer.exchange.opening import open_pretrained
from trainer.model_folder.checkpoints import WEIGHTS
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.predict import PredictOptions, predict


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    assert toys.run(command, f"--input={trained}", f"--output={folder}") == 0
    return folder


@pytest.fixture
def foreign(exported, tmp_path):
    """As another program would have saved it."""
    ours = shutil.ignore_patterns("preprocessing", "*rondine*", "tokenizer_config.json")
    folder = shutil.copytree(exported, tmp_path / "hf", ignore=ours)
    shutil.copy(exported / "preprocessing/tokenizer.json", folder)
    return folder


def answer(folder, text):
    return next(predict(PredictOptions(model_dir=folder, text=text)))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(path)), path)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def without(prefix):
    return lambda tensors: {name: x for name, x in tensors.items() if not name.startswith(prefix)}


def test_there_and_back_changes_no_answer(trained, bucket):
    text, there, back = "GOL [MASK] stadio", f"{bucket}/there", f"{bucket}/back"
    assert convert(ConvertOptions(input=trained, output=there)) == "huggingface"
    assert convert(ConvertOptions(input=there, output=back)) == "rondine"
    assert answer(trained, text) == answer(there, text) == answer(back, text)
    assert ModelFolder.at(back).config == ModelFolder.at(str(trained)).config


def test_each_column_of_a_classifier_goes_there_and_back(classifier, tmp_path):
    text = "GOL " + "stadio " * 16 + "pane " * 20
    convert(ConvertOptions(input=classifier.model_dir, output=tmp_path / "there"))
    for column, odds in answer(classifier.model_dir, text).probabilities.items():
        convert(ConvertOptions(input=tmp_path / "there" / column, output=tmp_path / column))
        assert answer(tmp_path / column, text).probabilities == pytest.approx(odds, abs=1e-6)
    with pytest.raises(UserError, match=r"holds several models\. Name one: .*food, .*topic"):
        answer(tmp_path / "there", text)


def write_googles_files(folder, tensors):
    write_tf1(tensors, f"{folder}/model.ckpt-1000")
    (folder / "bert_config.json").write_text(json.dumps(toys.SIZES | {"vocab_size": 26}))
    (folder / "vocab.txt").write_text("\n".join(toys.PIECES))


CONVERT_AND_LIST_MODULES = """
import sys
from trainer.convert import ConvertOptions, convert
from trainer.exchange.opening import open_pretrained

output, *sources = sys.argv[1:]
for number, source in enumerate(sources):
    assert "bert.tokens.table" in open_pretrained(source).read_weights()
    for to in ("huggingface", "rondine"):
        convert(ConvertOptions(input=source, output=f"{output}/{number}-{to}", to=to))
print(*sys.modules)
"""


def test_opening_and_converting_load_no_tensorflow(trained, classifier, foreign, tmp_path):
    google = tmp_path / "google"
    write_googles_files(google, safetensors.numpy.load_file(foreign / "model.safetensors"))
    sources = [trained, classifier.model_dir, foreign, google]
    command = [sys.executable, "-c", CONVERT_AND_LIST_MODULES, tmp_path / "converted", *sources]
    modules = subprocess.check_output(command, cwd=toys.ROOT, text=True).split()
    assert len(os.listdir(tmp_path / "converted")) == 2 * len(sources)
    assert "numpy" in modules and not {"tensorflow", "keras"} & set(modules)


def test_googles_checkpoint_loads_without_its_optimizer_slots(trained, exported, tmp_path):
    tensors = safetensors.numpy.load_file(exported / "model.safetensors")
    write_tf1({name: 0 * x for name, x in tensors.items()}, f"{tmp_path}/model.ckpt-900")
    write_googles_files(tmp_path, tensors)
    expected = ModelFolder.at(str(trained)).best_checkpoint().read(WEIGHTS)
    for name in ("", "/model.ckpt-1000", "/model.ckpt-1000.data-00000-of-00001"):
        np.testing.assert_equal(open_pretrained(f"{tmp_path}{name}").read_weights(), expected)

    os.truncate(tmp_path / "model.ckpt-1000.data-00000-of-00001", 100)
    with pytest.raises(UserError, match=r"model\.ckpt-1000 is damaged"):
        open_pretrained(str(tmp_path)).read_weights()
    os.unlink(tmp_path / "model.ckpt-1000.data-00000-of-00001")
    with pytest.raises(UserError, match=r"lacks its \.data file"):
        open_pretrained(str(tmp_path)).read_weights()


def test_an_early_file_in_half_precision_without_heads_embeds_but_does_not_fill(foreign, trained):
    def early(name):
        name = name.replace("LayerNorm.weight", "LayerNorm.gamma").removeprefix("bert.")
        return name.replace("LayerNorm.bias", "LayerNorm.beta")

    edit_tensors(foreign, without("cls."))
    edit_tensors(foreign, lambda old: {early(k): x.astype(np.float16) for k, x in old.items()})
    theirs, ours = (
        next(predict(PredictOptions(model_dir=folder, text="gol palla", embed=True))).embedding
        for folder in (foreign, trained)
    )
    np.testing.assert_allclose(theirs, ours, atol=5e-3)
    with pytest.raises(UserError, match="without the head that fills masks"):
        answer(foreign, "[MASK]")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_tensors(f, without("bert.encoder.layer.0.output.dense.b")), "dense.bias"),
        (lambda f: edit_tensors(f, without("cls.seq_relationship.w")), "relationship.weight"),
        (lambda f: edit_config(f, intermediate_size=64), r"\(32, 16\), .* calls for \(64, 16\)"),
        (lambda f: edit_config(f, hidden_size=None), "the key hidden_size is missing"),
        (lambda f: edit_config(f, model_type="deberta"), "model_type is 'deberta'"),
        (lambda f: edit_config(f, position_embedding_type="relative_key"), "only 'absolute'"),
        (lambda f: edit_config(f, vocab_size=20), "tokenizer of 26 pieces"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "bin is damaged"),
        (lambda f: os.truncate(f / "model.safetensors", 130), "Git LFS pointer"),
        (lambda f: (f / "config.json").write_text("{"), r"config\.json is not JSON"),
        (lambda f: (f / "config.json").unlink(), "is not a model folder"),
    ],
)
def test_what_is_wrong_is_named_and_nothing_is_written(foreign, tmp_path, damage, message):
    damage(foreign)
    with pytest.raises(UserError, match=message):
        convert(ConvertOptions(input=foreign, output=tmp_path / "model"))
    assert not (tmp_path / "model").exists()


def test_a_converted_model_without_a_pooler_can_be_evaluated(foreign, trained, dataset, tmp_path):
    edit_tensors(foreign, without(("bert.pooler", "cls.seq")))
    convert(ConvertOptions(input=foreign, output=tmp_path / "m"))
    loss = toys.train(tmp_path / "m", data=dataset, eval_only=True).metrics["loss"]
    assert loss == pytest.approx(min(toys.losses(trained, "eval").values()), abs=1e-3)


def test_nothing_is_overwritten(trained, exported):
    for output in (trained, exported, exported / "README.md"):
        with pytest.raises(UserError, match="not an empty folder"):
            convert(ConvertOptions(input=trained, output=output))


def test_a_new_token_starts_as_the_pieces_that_spelt_it(foreign, tmp_path):
    tokenizer = from_wordpiece([p.replace("[UNUSED_0]", "golne") for p in toys.PIECES])
    data = toys.write_dataset(tmp_path / "data", ["golne palla"] * 9, [], tokenizer)
    toys.train(
        tmp_path / "m", data=data, init_checkpoint=foreign, num_train_steps=1, learning_rate=0
    )
    before = open_pretrained(str(foreign)).read_weights()
    after = Pretrained.from_folder(ModelFolder.at(str(tmp_path / "m")))
    assert after.preprocessing.encode(["GOLNE"]).values.tolist() == [5]
    for name in ("bert.tokens.table", "output_bias"):
        before[name] = before[name].copy()
        before[name][5] = before[name][[toys.PIECES.index(p) for p in ("gol", "##ne")]].mean(axis=0)
    np.testing.assert_equal(after.read_weights(), before)
