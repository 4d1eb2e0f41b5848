import contextlib
import gzip
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.building import from_wordpiece
from beam_pipelines.errors import UserError
from tests.trainer import toy_families, toys
from trainer import predict as command
from trainer.predict import PredictOptions, load, predict


def test_a_copied_folder_fills_raw_text_from_its_context(trained, tmp_path, capsys):
    folder = shutil.copytree(trained, tmp_path / "elsewhere")
    text = "PASTA Pizza [MASK] PANE PIZZA [MASK] PASTA"
    assert toys.run(command, f"--model_dir={folder}", f"--text={text}", "--json", "--top_k=3") == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["text"], len(printed["masks"])) == (text, 2)
    for candidates in printed["masks"]:
        assert {candidate["token"] for candidate in candidates} == set(toys.TOPICS[0])
        probabilities = [candidate["probability"] for candidate in candidates]
        assert probabilities == sorted(probabilities, reverse=True)
        assert 0.4 < sum(probabilities) <= 1


def test_a_file_gives_what_its_texts_give_alone(trained, bucket):
    texts = ["gol [MASK]", "no mask", "sole mare mare spiaggia [MASK] sole", "[MASK]"]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    path = f"{bucket}/posts.jsonl.gz"
    Folder(bucket).write("posts.jsonl.gz", gzip.compress(lines.encode()))
    results = list(predict(PredictOptions(model_dir=trained, input=path, batch_size=3)))
    assert [(r.text, len(r.masks)) for r in results] == list(zip(texts, [1, 0, 1, 1], strict=True))
    assert [r.id for r in results] == [f"posts.jsonl.gz:{line}" for line in (1, 2, 3, 4)]
    (alone,) = predict(PredictOptions(model_dir=trained, text=texts[0]))
    for batched, single in zip(results[0].masks[0], alone.masks[0], strict=True):
        assert (batched.token, batched.probability) == (
            single.token,
            pytest.approx(single.probability, abs=1e-5),
        )


def test_embeddings_tell_topics_apart_and_do_not_depend_on_the_batch(trained, tmp_path, capsys):
    texts = ["pasta pizza pane", "pane pane pizza pasta", "gol palla stadio", *toys.posts(40)]
    texts.append("gol " * 100)
    (tmp_path / "posts.txt").write_text("\n".join(texts))
    toys.run(command, f"--model_dir={trained}", f"--input={tmp_path}/posts.txt", "--embed")
    printed = capsys.readouterr()
    assert printed.err.count("only the first 64 tokens") == 1
    vectors = np.loadtxt(printed.out.splitlines())
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), np.ones(len(texts)), atol=1e-5)
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.2
    for index in (0, 17, -1):
        (alone,) = predict(PredictOptions(model_dir=trained, text=texts[index], embed=True))
        np.testing.assert_allclose(alone.embedding, vectors[index], atol=1e-5)


def test_candidates_are_never_control_tokens(trained):
    (result,) = predict(PredictOptions(model_dir=trained, text="[MASK]", top_k=1000))
    assert {candidate.token for candidate in result.masks[0]} == {*toys.WORDS, "##ne", "##tto"}


def test_a_post_cannot_drive_the_terminal(trained, capsys):
    toys.run(command, f"--model_dir={trained}", "--text=\x1b[2Jgol [MASK]")
    assert capsys.readouterr().out.startswith(" [2Jgol [MASK]\n")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": "pasta"}, "nothing to fill"),
        ({"text": "pasta pane " * 50 + "[MASK]"}, "103 tokens, and the model reads at most 64"),
        ({"input": "no/such/*.csv"}, "matches no file"),
        ({"text": np.array(["a", "b"])}, r"trainer\.predict\.load"),
        ({"text": "a", "output": "a.csv"}, "goes with --input"),
        ({}, "either --text or --input"),
        ({"text": "[MASK]", "model_dir": "no/such/model"}, "no/such/model is not a model folder"),
    ],
)
def test_mistakes_get_a_message(trained, change, message):
    with pytest.raises(UserError, match=message):
        list(predict(PredictOptions(**{"model_dir": trained, **change})))


@pytest.mark.parametrize("family", ["classifier", "bert", "bart", "gpt2"])
def test_a_loaded_model_keeps_the_place_of_an_empty_or_missing_text(
    classifier, dataset, tmp_path_factory, family
):
    if family in ("classifier", "bert"):
        model = load(classifier.model_dir if family == "classifier" else classifier.init_checkpoint)
    else:
        model = load(toy_families.trained(family, dataset, tmp_path_factory), max_new_tokens=3)
    results = model(["", "gol [MASK]", None, float("nan"), " \n", "sole [MASK] mare", "gol [MASK]"])
    assert [x.skipped for x in results] == ["no_text", None, *["no_text"] * 3, None, None]
    assert [x.text for x in results[-2:]] == ["sole [MASK] mare", "gol [MASK]"]
    key = {"classifier": "label", "bert": "masks"}.get(family, "outputs")
    assert [getattr(x, key) is None for x in results] == [bool(x.skipped) for x in results]
    assert model([]) == []


def test_a_loaded_model_takes_columns_and_refuses_what_is_no_list(classifier):
    model, texts = load(classifier.model_dir), ["gol palla", None, "pasta pane"]
    columns = [pa.chunked_array([texts]), np.array(texts, object)]
    with contextlib.suppress(ImportError):  # A TPU VM has no pandas.
        import pandas as pd

        columns += [pd.Series(texts, [7, 3, 5], kind) for kind in (object, "string", "category")]
    for column in columns:
        assert [x.label and x.label["topic"] for x in model(column)] == ["gol", None, "pasta"]
    assert [x.text for x in model([2024, 7.0])] == ["2024", "7"]
    assert model(["\u200b"])[0].skipped == "no_text"
    nested = np.array([texts])
    for wrong in ("gol", None, {"text": texts}, nested, list(nested), [texts], [b"gol"]):
        with pytest.raises(UserError, match=r"list or a column|must be a string"):
            model(wrong)


def test_the_models_whole_length_is_read_and_a_cut_is_marked(trained):
    texts = [f"{'gol ' * words}{ending}" for words in (61, 62) for ending in ("pasta", "mare")]
    whole, other, cut, same = load(trained, embed=True)(texts)
    assert not np.allclose(whole.embedding, other.embedding, atol=1e-4)
    assert np.allclose(cut.embedding, same.embedding, atol=1e-6)
    assert [x.truncated for x in (whole, other, cut, same)] == [False, False, True, True]


@pytest.mark.parametrize(
    ("raw", "read"),
    [
        ("gol #[MASK] sole", "gol <hashtag> [MASK] </hashtag> sole"),
        ("#Gol[MASK] [MASK]", "<hashtag> gol [MASK] </hashtag> [MASK]"),
        ("[MASK] #[MASK]Sole[MASK]", "[MASK] <hashtag> [MASK] sole [MASK] </hashtag>"),
        ("#gol [MASK]", "<hashtag> gol </hashtag> [MASK]"),
    ],
)
def test_a_mask_in_a_hashtag_stays_in_it(raw, read):
    tokenizer = from_wordpiece([*toys.PIECES, "<hashtag>", "</hashtag>"])
    ids = Preprocessing(NormalizerSettings(), Lexicon(), tokenizer).encode_with_masks(raw)
    assert " ".join(tokenizer.pieces[index] for index in ids) == read


def test_each_of_several_texts_is_answered(classifier, capsys):
    flags = ["--text=gol palla", "--text=pasta pane", "--json"]
    assert toys.run(command, f"--model_dir={classifier.model_dir}", *flags) == 0
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [each["label"]["topic"] for each in printed] == ["gol", "pasta"]
