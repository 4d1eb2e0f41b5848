"""The compiled runner: its answers against TensorFlow's, its precisions, and its cache."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.classifier import graph
from beam_pipelines.core.classifier.answers import LabelColumn
from beam_pipelines.core.classifier.compiled import CompiledClassifier, compile_classifier
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from tests.trainer import hub_models, toy_families, toys
from tests.trainer.prediction.support import label
from trainer import predict as command
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.predict import load
from trainer.prediction import compiling, predictor
from trainer.prediction.classifier import ClassifierPredictor
from trainer.prediction.options import ModelOptions
from trainer.workflows.compiling import write_compiled
from trainer.workflows.predicting import load_source

LABELS = (LabelColumn("label", ("a", "b", "c")),)
TEXTS = [*toys.posts(200, shortest=1, longest=5), "gol " * 40]
IDS = toys.TOKENIZER.encode(toys.posts(3000, shortest=1, longest=20))


def at_rest(model):
    arrays = model.arrays()
    return Pretrained("toy", model.config, Preprocessing.plain(toys.TOKENIZER), lambda: arrays)


def logits(source, ids=IDS, **flags):
    return ClassifierPredictor(source, ModelOptions(**flags)).logits(ids)


@pytest.fixture(scope="module")
def wide():
    """It is wide enough for bfloat16, and its random weights make many close calls."""
    return at_rest(toy_families.random_model("bert", labels=LABELS, width=128, layers=1))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RONDINE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/graphs"


@pytest.mark.parametrize(
    ("family", "embed"),
    [
        ("bert", False),
        *(
            pytest.param(family, embed, marks=pytest.mark.extended)
            for embed, families in [
                (False, ["roberta", "modernbert"]),
                (True, ["bert", "modernbert", "bart", "gpt2"]),
            ]
            for family in families
        ),
    ],
)
def test_the_graph_gives_what_tensorflow_gives_on_a_gpus_path(family, embed, monkeypatch):
    source = at_rest(toy_families.random_model(family, labels=() if embed else LABELS))
    if family == "modernbert":
        source = replace(source, config=replace(source.config, classifier_pooling="mean"))
    compiled = load_source(source, ModelOptions(embed=embed))
    monkeypatch.setattr(predictor, "runs_on_gpu", lambda device: True)
    traced = load_source(source, ModelOptions(embed=embed))
    assert (compiled.predictor.runs_on, traced.predictor.runs_on) == (
        "the CPU in float32",
        "the GPU in float32",
    )
    ours, theirs = compiled.predict(TEXTS), traced.predict(TEXTS)
    np.testing.assert_allclose(ours.values, theirs.values, atol=2e-5)
    assert ours.values.std(axis=0).max() > 0.01


def test_by_default_the_labels_are_float32s_even_where_bfloat16s_are_not(wide):
    exact, chosen = logits(wide, precision="float32"), logits(wide)
    assert (chosen.argmax(axis=1) == exact.argmax(axis=1)).mean() >= 0.999
    if graph.has_bfloat16():
        rounded = logits(wide, precision="bfloat16")
        assert (rounded.argmax(axis=1) == exact.argmax(axis=1)).mean() < 0.995
        assert (chosen == rounded).all(axis=1).any(), "only close calls are computed again"
    else:
        with pytest.raises(UserError, match="no bfloat16"):
            logits(wide, precision="bfloat16")


@pytest.mark.parametrize("precision", ["auto", pytest.param("int8", marks=pytest.mark.extended)])
def test_an_answer_does_not_depend_on_its_neighbours(wide, precision):
    model = ClassifierPredictor(wide, ModelOptions(precision=precision))
    together = model.logits(IDS)
    alone = [model.logits(IDS.take(np.array([row])))[0] for row in range(0, 3000, 20)]
    np.testing.assert_allclose(alone, together[::20], atol=1e-5)
    with ThreadPoolExecutor(3) as threads:
        assert all((each == together).all() for each in threads.map(model.logits, [IDS] * 3))
    assert model.logits(Sequences.from_lists([])).shape == (0, 3)


def test_a_batch_holds_whole_texts_of_nearly_one_length():
    special, found = toys.TOKENIZER.special, {}
    for indices, rows in graph.batches_by_length(IDS, special, max_tokens=18):
        lengths = (rows != graph.PADDING).sum(axis=1)
        assert lengths.max() == rows.shape[1] and len(set(lengths // 8)) == 1
        found |= {i: row[:n].tolist() for i, row, n in zip(indices, rows, lengths, strict=True)}
    assert found == {i: [special.start, *x[:16], special.end] for i, x in enumerate(IDS)}


@pytest.mark.extended
def test_int8_keeps_a_published_models_embeddings_of_real_posts(real_posts):
    folder = hub_models.downloaded(hub_models.TINY)
    exact, rounded = (
        load(folder, embed=True, precision=precision).predict(real_posts[:300])
        for precision in ("float32", "int8")
    )
    cosines = (exact.values * rounded.values).sum(axis=1)[~exact.is_skipped]
    assert 0.99 < cosines.mean() < 1 - 1e-6


def test_the_cache_follows_the_weights_and_mends_itself(cache, monkeypatch):
    source = at_rest(toy_families.random_model("bert", labels=LABELS, layers=1))
    first = logits(source)
    (entry,) = cache.iterdir()
    with monkeypatch.context() as patch:
        patch.delattr(compiling, "_convert")
        assert (logits(replace(source, name="a copy")) == first).all()

    (entry / graph.WEIGHTS).write_bytes(bytes((entry / graph.WEIGHTS).stat().st_size))
    assert (logits(source) == first).all()

    monkeypatch.setattr(compiling, "_CACHE_BYTES", 1)
    arrays = source.read_weights()
    changed = arrays | {"classifier.bias": arrays["classifier.bias"] + 1}
    trained_on = replace(source, read_weights=lambda: changed)
    np.testing.assert_allclose(logits(trained_on), first + 1, atol=1e-5)
    assert len(list(cache.iterdir())) == 1 and not entry.exists(), "the older one made room"


def test_an_entry_appears_whole_and_the_first_of_two_writers_wins(cache):
    def fail(folder):
        folder.write("part", b"")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compiling._cached("key", fail)
    assert not list(cache.iterdir())

    def lose_a_race(folder):
        compiling._cached("key", lambda other: other.write("by", b"first"))
        folder.write("by", b"second")

    assert compiling._cached("key", lose_a_race).read("by") == b"first"
    assert os.listdir(cache) == ["key"]


def test_without_a_cache_to_write_in_it_still_answers(classifier, tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RONDINE_CACHE", str(tmp_path / "file/cache"))
    assert load(classifier.model_dir)(["gol palla"])[0].label["topic"] == "gol"
    assert "RONDINE_CACHE" in capsys.readouterr().err


def test_the_command_says_where_it_runs_and_refuses_what_cannot_be(classifier, trained, capsys):
    model = f"--model_dir={classifier.model_dir}"
    assert toys.run(command, model, "--text=gol", "--device=cpu") == 0
    assert capsys.readouterr().err == "Running on the CPU in float32.\n"
    assert "no GPU" in toys.run(command, model, "--text=gol", "--device=gpu")
    assert "on a CPU" in toys.run(command, model, "--text=gol", "--device=gpu", "--precision=int8")
    flags = [f"--model_dir={trained}", "--text=[MASK]", "--precision=int8"]
    assert "for classifiers" in toys.run(command, *flags)


def test_a_compiled_classifier_labels_as_predict_does_wherever_it_lies(
    classifier, tmp_path, bucket
):
    texts = [*TEXTS, "GOL palla", "\u200b", TEXTS[0]]
    posts = tmp_path / "posts.jsonl"
    posts.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    expected = label(posts, tmp_path / "out.parquet", model_dir=classifier.model_dir)
    identities = set()
    copy = shutil.copytree(classifier.model_dir, tmp_path / "copy")
    for model, path in [(classifier.model_dir, tmp_path / "compiled"), (copy, bucket)]:
        write_compiled(str(model), Folder(str(path)))
        compiled = CompiledClassifier.read(Folder(str(path)), threads=1)
        found = compiled.label(texts).to_pylist()
        assert found == [{name: row[name] for name in compiled.schema.names} for row in expected]
        assert compiled.label([]).schema == compiled.schema
        identities.add(compiled.identity)
    assert len(identities) == 1
    for file in filter(os.path.isfile, (tmp_path / "compiled").rglob("*")):
        assert not any(text.encode() in file.read_bytes() for text in TEXTS if " " in text)


@pytest.mark.extended
def test_a_child_process_compiles_for_the_pipelines_or_says_why_not(classifier, trained, tmp_path):
    compiled = compile_classifier(classifier.model_dir, Folder(str(tmp_path / "a")))
    assert compiled.label(["gol palla"])["label_topic"].to_pylist() == ["gol"]
    with pytest.raises(UserError, match="is not a classifier"):
        compile_classifier(str(trained), Folder(str(tmp_path / "b")))


_WATCHED_RUN = """
import os, sys

def forbid(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        print("It tried the network:", event, arguments, flush=True)
        os._exit(1)  # This comes before anything is sent.

sys.addaudithook(forbid)
from trainer.predict import load

for precision in ("auto", "int8"):
    print(load(sys.argv[1], precision=precision)(["gol palla"])[0].label["topic"])
print("tensorflow" in sys.modules, bool(sys.modules.get("openvino_telemetry")))
"""


@pytest.mark.extended
def test_nothing_is_reported_or_written_for_that_and_a_second_run_needs_no_tensorflow(
    classifier, tmp_path
):
    def run():
        """Nothing of this environment is passed on, since CI=true would turn reporting off."""
        variables = {"HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
        arguments = [sys.executable, "-c", _WATCHED_RUN, classifier.model_dir]
        done = subprocess.run(arguments, env=variables, cwd=toys.ROOT, capture_output=True)
        assert done.returncode == 0, done
        return done.stdout.decode().splitlines()

    model_files = Folder(classifier.model_dir).files_below()
    assert run() == ["gol", "gol", "True False"]
    assert run() == ["gol", "gol", "False False"]
    expected = (".cache/rondine/graphs/", ".keras/keras.json", ".cache/matplotlib/fontlist")
    assert all(name.startswith(expected) for name in Folder(str(tmp_path)).files_below())
    assert Folder(classifier.model_dir).files_below() == model_files


_LONG_RUN = """
import resource, sys
from trainer.predict import load

model = load(sys.argv[1])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
results = model([f"{word} [MASK] " + "gol " * 5000 for word in ("pasta", "sole", "mare")])
assert not any(result.skipped or result.truncated for result in results)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6)
"""


@pytest.mark.extended
@pytest.mark.parametrize("labels", [LABELS, ()])
def test_very_long_texts_never_hold_all_their_attention_scores(labels, tmp_path):
    """Those of one text would be 1.2 GB."""
    sizes = {"context": 8192, "heads": 12, "width": 48}
    source = at_rest(toy_families.random_model("modernbert", labels=labels, **sizes))
    ModelFolder.at(str(tmp_path)).fill(source.as_files())
    compiling.compiled_graph(source, "logits" if labels else "states")
    arguments = [sys.executable, "-c", _LONG_RUN, tmp_path]
    assert float(subprocess.check_output(arguments, cwd=toys.ROOT)) < 0.8
