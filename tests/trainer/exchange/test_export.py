"""An export gives raw text the ids of training, or does not load."""

import ast
import json
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core import normalizers
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.lexicons import build_lexicon
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.learning import learn_tokenizer
from beam_pipelines.core.tokenizers.loading import load_tokenizer
from tests.beam_pipelines.core.tokenizers.published import write_tokenizer
from tests.posts import SAMPLE
from tests.trainer import toy_families, toys
from tests.trainer.hub_models import IS_LARGE
from trainer.convert import ConvertOptions, convert
from trainer.exchange.card import model_card
from trainer.exchange.export import exported_files
from trainer.exchange.export_tokenizer import tokenizer_files
from trainer.exchange.opening import open_pretrained
from trainer.families.config import LabelColumn
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.predict import PredictOptions, predict

LABELS = (LabelColumn("label", ("a", "b", "c")),)
AWKWARD = ["@Ada", "https://example.org/a?b", "+39 333 1234567", "ΟΔΟΣ", "  ", "\n", "#BuonGiorno"]
AWKWARD += ["<s>", "</s>", "<mask>", "[MASK]", "[SEP]", "😂", "&amp;", ":D"]


def preprocessing_of(profile, texts, lowercase=True):
    settings = NormalizerSettings(profile, "none", lowercase)
    words = Counter(word for text in texts for word in text.lower().split() if word.isalpha())
    lexicon = build_lexicon("none", words.items()) if settings.splits_hashtags else Lexicon()
    bare = Preprocessing(settings, lexicon, toys.TOKENIZER)
    counts = Counter(" ".join(bare.normalize.many(texts)).split())
    size = 600 + len(texts) // 2
    return replace(bare, tokenizer=learn_tokenizer(counts, size, 0, settings.placeholders))


def source_of(preprocessing, family="bert", labels=LABELS):
    size = preprocessing.tokenizer.vocab_size
    model = toy_families.random_model(family, size, labels, layers=1, context=128)
    return Pretrained("model", model.config, preprocessing, model.arrays)


def export(source, folder):
    for name, content in exported_files(source).items():
        Folder.at(str(folder)).write(name, content)
    return folder


def training_ids(preprocessing, texts):
    special = preprocessing.tokenizer.special
    return [[special.start, *ids.tolist(), special.end] for ids in preprocessing.encode(texts)]


@pytest.fixture(scope="module", params=["bert", "roberta", "xlm-roberta", "light", "none"])
def in_json(request, tmp_path_factory):
    """A preprocessing that fits in tokenizer.json, and that file for a classifier and a filler."""
    if request.param in ("light", "none"):
        made = preprocessing_of(request.param, [*SAMPLE, *["ΟΔΟΣ σας"] * 9])
    else:
        tokenizer = load_tokenizer(write_tokenizer(tmp_path_factory.mktemp("t"), request.param))
        made = Preprocessing(NormalizerSettings("light", "none", False), Lexicon(), tokenizer)
    exported = []
    for labels in (LABELS, ()):
        config = toys.config(vocab_size=made.tokenizer.vocab_size, label_columns=labels)
        files = tokenizer_files(Pretrained("model", config, made, dict))
        exported.append(theirs := tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]))
        settings = json.loads(files["tokenizer_config.json"])
        theirs.encode_special_tokens = settings["split_special_tokens"]
    return made, *exported


@given(st.lists(st.sampled_from(SAMPLE[:9] + AWKWARD), max_size=6), st.sampled_from(["", " "]))
def test_tokenizer_json_alone_gives_raw_text_the_ids_of_training(in_json, parts, gap):
    made, theirs, _ = in_json
    assert [theirs.encode(gap.join(parts)).ids] == training_ids(made, [gap.join(parts)])


def test_a_mask_is_read_there_as_it_is_here(in_json):
    made, _, theirs = in_json
    mask = made.tokenizer.pieces[made.tokenizer.special.mask]
    for text in ("Oggi @ada prende il [MASK] delle nove", "[MASK] a tutti", "ciao [MASK]"):
        assert theirs.encode(text.replace("[MASK]", mask)).ids[1:-1] == made.encode_with_masks(text)


@pytest.mark.parametrize("profile", ["social", "alberto"])
def test_the_carried_normalizer_runs_without_rondine(profile, tmp_path):
    made, texts = preprocessing_of(profile, SAMPLE), SAMPLE + AWKWARD
    folder = export(source_of(made), tmp_path / "exported")
    assert not (folder / "tokenizer.json").exists()
    code = """
import json, sys
sys.modules.update(dict.fromkeys("beam_pipelines ekphrasis pyarrow wordfreq xxhash orjson".split()))
from exported.normalizer import Lexicon, Normalizer, NormalizerSettings
parts = json.load(open("exported/rondine_tokenizer.json", encoding="utf-8"))
lexicon = Lexicon({name: text.encode() for name, text in parts["lexicon"].items()})
normalize = Normalizer(NormalizerSettings(**parts["normalizer"]), lexicon)
texts = json.load(sys.stdin)
assert normalize.many(texts) == list(map(normalize, texts))
print(json.dumps(normalize.many(texts)))
"""
    command = [sys.executable, "-c", code]
    printed = subprocess.check_output(command, input=json.dumps(texts).encode(), cwd=tmp_path)
    assert json.loads(printed) == made.normalize.many(texts)


def test_the_normalizers_are_copied_as_they_are_and_transformers_can_gather_them():
    config = toys.config(label_columns=LABELS)
    made = Preprocessing(NormalizerSettings(), Lexicon(), toys.TOKENIZER)
    files = tokenizer_files(Pretrained("model", config, made, dict))
    modules = {name[:-3]: x.decode() for name, x in files.items() if name.endswith(".py")}
    folder = Path(normalizers.__file__).parent
    changed = [x for x in modules if modules[x] != (folder / f"{x}.py").read_text("utf-8")]
    assert changed == ["patterns"]

    allowed = {*sys.stdlib_module_names, "numpy", "regex", "tokenizers", "transformers"}
    assert allowed.isdisjoint(modules)  # Or a program run there would import the wrong one.
    gathered, waiting = set(), ["tokenization_rondine"]
    while waiting:
        gathered.add(name := waiting.pop())
        followed = set(re.findall(r"(?m)^\s*from\s+\.(\S+)\s+import", modules[name]))  # As it does.
        waiting += followed - gathered
        for node in ast.walk(ast.parse(modules[name])):
            if isinstance(node, ast.Import):
                assert {alias.name.partition(".")[0] for alias in node.names} <= allowed
            elif isinstance(node, ast.ImportFrom):
                assert node.module.partition(".")[0] in (followed if node.level else allowed)
    assert gathered == modules.keys()


def test_the_card_tells_what_was_run_and_on_which_rows(classifier, tmp_path, capsys):
    convert(ConvertOptions(input=classifier.model_dir, output=tmp_path))
    assert "needs trust_remote_code=True" in capsys.readouterr().err
    card = (tmp_path / "topic/README.md").read_text()
    scores = json.loads(Folder.at(classifier.model_dir).read("scores.json"))
    own = scores["eval"]["columns"]["topic"]
    assert "on 101 rows of dev.csv. They also chose the checkpoint, so the score may" in card
    interval = "{:.3f} to {:.3f}".format(*own["interval"])
    assert f"topic, on 101 rows: macro F1 {own['macro_f1']:.3f} (95% interval {interval})" in card
    assert f"baseline: macro F1 {own['baseline']['macro_f1']:.3f}. The model " in card
    assert f"| Trained on | {scores['train']['rows']} texts of train.csv |" in card
    assert "in a run of 100 |\n| Texts in an update | About 16 |" in card  # 4 epochs of 400.
    assert "| Peak learning rate | 0.01 |" in card
    assert "trust_remote_code=True)" in card
    assert "language:" not in card
    assert classifier.model_dir not in card


def test_the_card_names_the_base_model_and_shows_labels_as_text(trained):
    source = open_pretrained(str(trained))
    assert f"| loss | {source.state.metrics['loss']:.4f} |" in model_card(source, 1)
    labels = (LabelColumn("mood", ("<img src=x>", "a|b\n# [c](d)")),)
    config = replace(source.config, label_columns=labels, started_from="owner/base@1a2b")
    card = model_card(replace(source, config=config), 1)
    assert "| mood | &#60;img src=x&#62;, a&#124;b # &#91;c&#93;(d) |" in card
    assert 'base_model: "owner/base"' in card
    assert "| Base model | owner/base@1a2b |" in card


def test_no_column_name_leads_out_of_the_export():
    columns = tuple(LabelColumn(name, ("a", "b")) for name in ("../up", "UP", "README.md", "."))
    names = exported_files(source_of(Preprocessing.plain(toys.TOKENIZER), labels=columns))
    tops = {name.partition("/")[0] for name in names}
    assert len({top.lower() for top in tops}) == 5
    assert not any("." in top for top in tops - {"README.md"})


@pytest.mark.extended
@pytest.mark.parametrize("profile", ["social", "alberto", "light", "none"])
def test_the_stock_pipeline_agrees_on_real_raw_posts(profile, transformers, real_posts, tmp_path):
    made = preprocessing_of(profile, real_posts[:1000])
    folder = export(source_of(made, "roberta" if profile == "alberto" else "bert"), tmp_path / "m")
    flags = {"model": folder, "trust_remote_code": made.settings.splits_hashtags}
    texts = real_posts + AWKWARD
    theirs = zip(texts, transformers("ids", texts=texts, **flags), strict=True)
    ours = training_ids(made, texts)
    assert [text for (text, ids), own in zip(theirs, ours, strict=True) if ids != own] == []

    texts = [text for text, ids in zip(real_posts, ours, strict=False) if ids[2:]]
    texts = texts if IS_LARGE else texts[:200]
    (file := tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in texts))
    results = list(predict(PredictOptions(model_dir=folder, input=file)))
    theirs = transformers("classify", texts=[result.text for result in results], **flags)
    gaps = [abs(x.probabilities[k] - y[k]) for x, y in zip(results, theirs, strict=True) for k in y]
    print(f"{profile}: {len(results)} posts, probabilities differ by at most {max(gaps):.1e}")
    assert max(gaps) < 1e-4 < np.std([each["a"] for each in theirs])


@pytest.mark.extended
@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "gpt2"])
def test_without_its_class_the_tokenizer_does_not_load(family, transformers, tmp_path):
    made, text = preprocessing_of("social", SAMPLE), "Ciao @ada [MASK] a #Tutti[MASK] oggi"
    folder = export(source_of(made, family, labels=()), tmp_path / "m")
    ids = transformers("save_again", model=folder, output=tmp_path / "again", text=text)
    assert made.encode_with_masks(text) == ids
    for each in (folder, tmp_path / "again"):
        for flags in ({}, {"trust_remote_code": False}):
            with pytest.raises(RuntimeError, match=r"trust_remote_code|Couldn't instantiate"):
                transformers("ids", model=each, texts=["ciao"], **flags)


@pytest.mark.extended
def test_columns_of_yes_and_no_stay_one_model_with_sigmoids(transformers, tmp_path):
    columns = tuple(LabelColumn(name, ("no", "yes")) for name in ("joy", "fear"))
    source = source_of(Preprocessing.plain(toys.TOKENIZER), "roberta", columns)
    ModelFolder.at(str(tmp_path / "ours")).fill(source.as_files())
    [theirs] = transformers("classify", model=export(source, tmp_path / "m"), texts=["gol pane"])
    for folder in ("ours", "m"):
        (ours,) = predict(PredictOptions(model_dir=tmp_path / folder, text="gol pane"))
        odds = {column: each["yes"] for column, each in ours.probabilities.items()}
        assert odds == pytest.approx(theirs, abs=1e-5)


@pytest.mark.extended
def test_each_column_has_a_model_that_the_stock_pipeline_reads_rightly(
    classifier, transformers, tmp_path
):
    convert(ConvertOptions(input=classifier.model_dir, output=tmp_path))
    (ours,) = predict(PredictOptions(model_dir=classifier.model_dir, text="GOL pane @ada"))
    for column, odds in ours.probabilities.items():
        flags = {"model": tmp_path / column, "trust_remote_code": True}
        assert transformers("classify", texts=[ours.text], **flags) == [
            pytest.approx(odds, abs=1e-5)
        ]
