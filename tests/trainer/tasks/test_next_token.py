"""The batches of GPT and BART, on packed posts and on running text."""

import string
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from beam_pipelines.core.tokenizers.building import from_wordpiece
from beam_pipelines.errors import UserError
from tests.trainer import toy_families, toys
from trainer.models.layers import Dropout
from trainer.tasks.causal_lm import CausalLm
from trainer.tasks.denoising import Denoising, NoiseSettings
from trainer.training.data.corpus import open_corpus
from trainer.training.objective import ROW_WEIGHT, RowNoise
from trainer.training.start import read_config

GPT, BART = read_config("gpt-nano", 100), read_config("bart-tiny", 100)
NO_NOISE = NoiseSettings(0, False, None)
SIGNS = {"[CLS]": "<", "[SEP]": ">", "[PAD]": "_", "[MASK]": "*"}
LETTERS = from_wordpiece(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcde.!;"])


def batch_of(objective, rows):
    rows = tf.stack(list(rows))
    return objective.features(rows, RowNoise(0, tf.constant(0, tf.int64), len(rows)), False)


def spelt(ids, corpus):
    pieces = corpus.preprocessing.tokenizer.pieces
    return ["".join(SIGNS.get(pieces[i], pieces[i]) for i in row) for row in np.array(ids)]


def posts(folder, *texts):
    """One evaluation row of these posts."""
    data = toys.write_dataset(folder, ["a"], list(texts), LETTERS, max_seq_length=12)
    return open_corpus([data])


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    files = [string.ascii_lowercase, string.ascii_uppercase[:11]]
    folder = toy_families.write_running_text(tmp_path_factory.mktemp("text"), files, string.digits)
    return open_corpus([folder])


def test_gpt_never_predicts_across_posts(tmp_path):
    corpus = posts(tmp_path, "a b c", "d e")
    objective = CausalLm(corpus, GPT)
    batch = batch_of(objective, objective.eval.once())
    assert spelt(batch["input_ids"], corpus) == ["<abc><de>___"]
    assert spelt(batch["labels"], corpus) == ["abc><de>____"]
    assert batch["is_target"].numpy().tolist() == [[1, 1, 1, 1, 0, 1, 1, 1, 0, 0, 0, 0]]


def test_barts_decoder_starts_anew_in_each_post(tmp_path):
    corpus = posts(tmp_path, "a b c", "d e")
    objective = Denoising(corpus, BART, NO_NOISE)
    batch = batch_of(objective, objective.eval.once())
    assert spelt(batch["source_ids"], corpus) == spelt(batch["labels"], corpus) == ["<abc><de>___"]
    assert spelt(batch["input_ids"], corpus)[0].startswith("><abc><de")
    assert batch["is_target"].numpy().tolist() == [[1] * 9 + [0] * 3]


def test_the_encoders_mask_describes_the_noised_text(tmp_path):
    corpus = posts(tmp_path, "a b c", "d e")
    objective = Denoising(corpus, BART, NoiseSettings(1, False, None))
    batch = batch_of(objective, objective.eval.once())
    assert spelt(batch["source_ids"], corpus) == ["<*><*>______"]
    assert batch["source_sequence_ids"].numpy().tolist() == [[1, 1, 1, 2, 2, 2] + [0] * 6]
    assert spelt(batch["labels"], corpus) == ["<abc><de>___"]


@pytest.mark.parametrize(("token", "other"), [(None, "<b;ca.!>____"), (";", "<ca.!b;>____")])
def test_sentences_end_at_stops_or_at_a_named_token(tmp_path, token, other):
    corpus = posts(tmp_path, "a . ! b ; c")
    objective = Denoising(corpus, BART, NoiseSettings(0, True, token))
    batch = batch_of(objective, objective.eval.once().repeat(20))
    assert set(spelt(batch["source_ids"], corpus)) == {"<a.!b;c>____", other}


def test_a_sentence_end_that_is_no_piece_is_refused(tmp_path):
    with pytest.raises(UserError, match="'STOP' is not a piece"):
        Denoising(posts(tmp_path, "a"), BART, NoiseSettings(0.3, True, "STOP"))


def test_training_windows_start_anywhere_and_resume_anywhere(text):
    train = CausalLm(text, GPT, context=4).train
    windows = spelt(list(train.forever(7, 0, 5).take(400)), text)
    files = [string.ascii_lowercase, string.ascii_uppercase[:11]]
    assert set(windows) == {each[n : n + 5] for each in files for n in range(len(each) - 4)}
    assert spelt(list(train.forever(7, 41, 5).take(30)), text) == windows[41:71]


@pytest.mark.parametrize("context", [4, 20])
def test_evaluation_predicts_each_token_of_running_text_once(text, context):
    objective = CausalLm(text, GPT, context)
    batch = batch_of(objective, objective.eval.once())
    assert spelt([batch["labels"][batch["is_target"] > 0]], text) == ["123456789"]


def test_bart_reads_running_text_as_framed_windows(text):
    objective = Denoising(text, BART, NO_NOISE)
    labels = batch_of(objective, objective.eval.once())["labels"]
    assert spelt(labels, text)[:2] == ["<012345>", "<6789>__"]


def test_a_growing_dataset_is_cut_into_windows_too(text):
    objective = CausalLm(text, GPT, context=4)
    before = objective.train
    objective.use_corpus(replace(text, parts=[*text.parts, *text.parts]))
    assert objective.train.sources == [before, before]


def test_the_loss_is_the_cross_entropy_of_real_targets(tmp_path):
    objective, model = CausalLm(posts(tmp_path, "a b", "c"), GPT), toy_families.random_model("gpt2")
    batch = batch_of(objective, objective.eval.once().repeat(2))
    loss = objective.score(model, batch | {ROW_WEIGHT: tf.constant([1.0, 0.0])}, Dropout())["loss"]
    expected = 0
    for post in [[2, 5, 6, 3], [2, 7, 3]]:
        shares = np.exp(toy_families.logits(model, [post]))
        expected -= np.log(shares[range(len(post) - 1), post[1:]] / shares.sum(1)[:-1]).sum()
    assert (float(loss.total), float(loss.weight)) == (pytest.approx(expected, rel=1e-4), 5)


def test_barts_evaluation_noise_is_the_same_in_every_run(dataset, tmp_path_factory):
    folder = toy_families.trained("bart", dataset, tmp_path_factory)
    other = {"random_seed": 1, "eval_batch_size": 5, "precision": "float32"}
    outcome = toys.train(folder, data=dataset, eval_only=True, **other)
    best = min(toys.losses(folder, "eval").values())
    assert outcome.metrics["loss"] == pytest.approx(best, abs=1e-5)
