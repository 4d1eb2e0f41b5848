"""GPT's generation and BART's infilling."""

import itertools
import json
import sys

import numpy as np
import pytest
import tensorflow as tf
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.building import from_alphabet, from_json
from tests.trainer import toy_families, toys
from trainer import predict as command
from trainer.exchange.opening import open_pretrained
from trainer.model_folder.pretrained import Pretrained
from trainer.models.layers import CachedPast, Dropout
from trainer.models.model import load_model
from trainer.predict import PredictOptions, predict
from trainer.prediction.generation.bart import BartGenerator
from trainer.prediction.generation.decoding import BeamSearch, IncrementalDecoder, Sampling
from trainer.prediction.generation.gpt import GenerationSettings, GptGenerator
from trainer.prediction.options import ModelOptions
from trainer.prediction.results import Continued
from trainer.workflows.predicting import load_source

START, END, FIRST_LETTER = 2, 3, 5
LETTERS = Preprocessing.plain(from_alphabet("abcdefghijklmnopqrstu"))


def run(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["rondine-predict", *arguments])
    with pytest.raises(SystemExit, match=r"^0$"):
        command.main()
    return capsys.readouterr()


def loaded(model, preprocessing=LETTERS, **flags):
    source = Pretrained("toy", model.config, preprocessing, model.arrays)
    return load_source(source, ModelOptions(**flags))


def likeliest(logits):
    return max([END, *range(FIRST_LETTER, len(logits))], key=logits.__getitem__)


@pytest.fixture(scope="module")
def gpt():
    """It seldom writes the end token."""
    model = toy_families.random_model("gpt2")
    arrays = model.arrays()
    arrays["tokens.table"][END] = 0
    model.assign(arrays)
    return model


@pytest.fixture(scope="module")
def abc(tmp_path_factory):
    """A character model of `abc`, whose dataset has since been rebuilt from `xyz`."""
    folder, data = tmp_path_factory.mktemp("abc"), tmp_path_factory.mktemp("text")
    toy_families.write_running_text(data, ["abc" * 100], "abc" * 10)
    flags = toy_families.FLAGS | {"num_train_steps": 40, "context": 12}
    toys.train(folder, data=data, model="gpt-nano", **flags)
    toy_families.write_running_text(data, ["xyz" * 100], "xyz" * 10)
    return folder


def test_a_model_keeps_its_own_characters_and_names_unknown_ones(abc, monkeypatch, capsys):
    flags = ["--text=a?", "--max_new_tokens=6", "--temperature=0", "--json"]
    out, err = run(monkeypatch, capsys, f"--model_dir={abc}", *flags)
    assert json.loads(out) == {"text": "a?", "outputs": ["bcabca"]}
    assert "lacks '?'" in err


def test_a_later_run_cuts_the_windows_that_training_did(abc, tmp_path):
    data = toy_families.write_running_text(tmp_path, ["abc"], "abc" * 10)
    outcome = toys.train(abc, data=data, eval_only=True, precision="float32")
    assert outcome.metrics["loss"] == pytest.approx(toys.losses(abc, "eval")[40], rel=1e-4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_prompt_and_its_sequel_may_both_pass_the_context(abc, monkeypatch, capsys, precision):
    flags = [f"--text={'abc' * 7}", "--max_new_tokens=30", "--top_k=1", "--num_samples=2"]
    out, err = run(monkeypatch, capsys, f"--model_dir={abc}", f"--precision={precision}", *flags)
    assert out == f"{'abc' * 17}\n---\n{'abc' * 17}\n"
    assert "has 21 tokens, and the model's context is 12" in err


@pytest.mark.parametrize("native", [False, True])
def test_an_emulated_bfloat16_is_pointed_out(gpt, monkeypatch, capsys, native):
    monkeypatch.setattr("trainer.prediction.generation.gpt.cpu_has_bfloat16", lambda: native)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [])
    GptGenerator(gpt, LETTERS, GenerationSettings(Sampling(0), 8, precision="bfloat16"))
    assert ("--precision=float32" in capsys.readouterr().err) != native


def test_a_model_of_posts_keeps_to_the_topic_and_ends(dataset, tmp_path_factory):
    folder = toy_families.trained("gpt2", dataset, tmp_path_factory)
    flags = {"num_samples": 8, "top_k": 4, "top_p": 0.9, "random_seed": 0}
    (result,) = predict(PredictOptions(model_dir=folder, text="Pasta PIZZA", **flags))
    assert len(set(result.outputs)) > 4
    for output in result.outputs:
        assert output.startswith(" ") and len(output.split()) < 30
    words = " ".join(result.outputs).split()
    assert np.isin(words, toys.TOPICS[0]).mean() > 0.9


def test_cached_generation_equals_reading_everything_again(gpt):
    ids = [7, 9, 8]
    for _ in range(8):
        ids.append(likeliest(toy_families.logits(gpt, [ids])[-1]))
    result = GptGenerator(gpt, LETTERS, GenerationSettings(Sampling(0), 8)).generate("ced")
    assert result.outputs == [LETTERS.tokenizer.decode(ids[3:])]
    assert len(set(ids[3:])) > 1


def test_bfloat16_rounds_the_logits_a_little_and_leaves_the_model_alone(gpt):
    ids, weights = [7, 9, 8], gpt.arrays()
    generator = GptGenerator(gpt, LETTERS, GenerationSettings(Sampling(0), 8, precision="bfloat16"))
    exact = toy_families.logits(gpt, [ids])[-1]
    error = np.abs(generator.forward(tf.constant([ids]))[0][0] - exact).max()
    assert 1e-4 < error / exact.std() < 0.1
    assert gpt.arrays().keys() == weights.keys()


def test_a_seed_decides_the_samples_and_text_is_shown_as_it_comes(gpt):
    def generate(seed, at_once):
        pieces, settings = [], GenerationSettings(Sampling(3), 10, 4, at_once, seed)
        result = GptGenerator(gpt, LETTERS, settings).generate("ab", pieces.append)
        assert "".join(pieces) == "\n---\n".join(f"ab{output}" for output in result.outputs)
        assert pieces[: len(result.outputs[0]) + 1] == ["ab", *result.outputs[0]]
        return result

    together = generate(0, 4)
    assert len(set(together.outputs)) == 4 and len(together.outputs[0]) > 1
    assert generate(0, 2) == together != generate(1, 4)


def test_a_loaded_gpt_streams_with_other_options_and_can_be_stopped(gpt):
    flags = {"num_samples": 3, "max_new_tokens": 6, "temperature": 3.0, "random_seed": 0}
    predictor, steps = loaded(gpt).predictor, []

    def stop_at_the_second(pieces):
        steps.append(pieces)
        return len(steps) == 2

    (expected,) = loaded(gpt, **flags)(["ab"])
    assert predictor.stream("ab", ModelOptions(**flags), lambda pieces: False) == expected
    stopped = predictor.stream("ab", ModelOptions(**flags), stop_at_the_second)
    assert stopped.outputs == [output[:2] for output in expected.outputs] != expected.outputs
    assert stopped.outputs == list(map("".join, zip(*steps, strict=True)))


def test_generated_text_keeps_its_lines_but_cannot_drive_the_terminal():
    assert str(Continued("a\x1b", ["[2J\n\tb\r"])) == "a [2J\n\tb "


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0.1, 0.4, 0, 0.3, 0.2]),
        (Sampling(temperature=0), [0, 1, 0, 0, 0]),
        (Sampling(temperature=1e-320), [0, 1, 0, 0, 0]),
        (Sampling(temperature=0.5), np.array([1, 16, 0, 9, 4]) / 30),
        (Sampling(top_k=3), np.array([0, 4, 0, 3, 2]) / 9),
        (Sampling(top_k=99, top_p=0.6), np.array([0, 4, 0, 3, 0]) / 7),
        (Sampling(top_k=2, top_p=0.55), [0, 1, 0, 0, 0]),
        (Sampling(top_p=0), [0, 1, 0, 0, 0]),
    ],
)
def test_sampling_draws_from_the_right_distribution(sampling, expected):
    logits, random = np.log(np.float32([1, 4, 1, 3, 2])), np.random.default_rng(0)
    logits[2] = -np.inf
    frequencies = (
        np.bincount([sampling.pick(logits, random) for _ in range(1000)], minlength=5) / 1000
    )
    np.testing.assert_allclose(frequencies, expected, atol=0.05)
    assert ((frequencies == 0) == (np.array(expected) == 0)).all()


@pytest.fixture(scope="module")
def by_bytes():
    # The library lists them in another order in each process.
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    model = tokenizers.models.BPE({piece: n for n, piece in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return from_json(tokenizer.to_str().encode())


@given(st.text("aè \n❤🫠", max_size=4), st.text("aè \n❤🫠", max_size=8))
def test_a_character_of_several_tokens_is_shown_whole(by_bytes, prompt, text):
    before, ids = by_bytes.encode([prompt, text])
    decoder = IncrementalDecoder(by_bytes, before.tolist())
    assert "".join(map(decoder.add, ids.tolist())) == decoder.text == text


def test_a_character_that_is_cut_off_is_left_out(by_bytes):
    decoder = IncrementalDecoder(by_bytes, [])
    shown = [*map(decoder.add, by_bytes.encode(["a🫠🫠"])[0].tolist()[:-1]), decoder.finish()]
    assert "".join(shown) == decoder.text == "a🫠"


def test_a_space_after_the_prompt_does_not_change_what_follows(by_bytes):
    stored = json.loads(by_bytes.files["tokenizer.json"])
    for letter in "abc":  # As in GPT-2, a piece holds the space before its word.
        stored["model"]["vocab"][f"Ġ{letter}"] = len(stored["model"]["vocab"])
        stored["model"]["merges"].append(["Ġ", letter])
    preprocessing = Preprocessing.plain(from_json(json.dumps(stored).encode()))
    model = toy_families.random_model("gpt2", preprocessing.tokenizer.vocab_size)
    generate = loaded(model, preprocessing, max_new_tokens=8, random_seed=0)
    bare, spaced = generate(["c b a", "c b a "])
    assert (spaced.text, spaced.outputs) == ("c b a ", bare.outputs)
    assert bare.outputs != [""]


@given(st.integers(0, 10_000))
def test_enough_beams_find_the_best_output(seed):
    table = np.log(np.random.default_rng(seed).dirichlet(np.ones(3), (3, 3)))  # [step, last, next]
    search = BeamSearch(beams=15, end=0, max_new_tokens=3)
    for step in table:
        search.advance(step[search.tokens])
    paths = [[*body, 0][:3] for n in range(4) for body in itertools.product([1, 2], repeat=n)]

    def score(path):
        return table[range(len(path)), [0, *path[:-1]], path].sum() / (len(path) + 1)

    assert search.is_done and search.best() == max(paths, key=score)


def test_barts_cache_gives_the_logits_of_reading_everything_again():
    model, source, target = toy_families.random_model("bart"), [2, 7, 4, 9, 3], [3, 2, 7, 12, 8, 9]
    encoded = model.encode(tf.constant([source]), tf.ones((1, 5), tf.int32), Dropout())
    kv_cache, found = [], []
    for ids in map(tf.constant, ([target[:2]], [target[2:3]], [target[3:]])):
        past = CachedPast(kv_cache, ids.shape[1])
        states = model.decode(ids, tf.ones_like(ids), past, encoded, Dropout())
        kv_cache, found = past.kv_cache, [*found, *model.token_logits(states).numpy()[0]]
    np.testing.assert_allclose(found, toy_families.logits(model, [target], [source]), atol=1e-4)


@pytest.fixture(scope="module")
def bart(dataset, tmp_path_factory):
    return open_pretrained(str(toy_families.trained("bart", dataset, tmp_path_factory)))


def test_barts_greedy_decoding_of_a_batch_equals_reading_everything_again(bart):
    model, sources = load_model(bart), [[2, 7, 4, 6, 8, 8, 7, 3], [2, 12, 4, 3]]
    outputs = BartGenerator(model, bart.preprocessing).tokens(sources, beams=1, max_tokens=None)
    for source, output in zip(sources, outputs, strict=True):
        logits = toy_families.logits(model, [[END, START, *output]], [source])
        assert output == logits[1:-1].argmax(axis=1).tolist()
    assert len(outputs[0]) > len(outputs[1])


def test_bart_fills_a_span_from_its_context(bart):
    options = PredictOptions(model_dir=bart.name, text="Gol palla [MASK] stadio", num_beams=3)
    (result,) = predict(options)
    words = str(result).split()
    assert (words[:2], words[-1]) == (["gol", "palla"], "stadio")
    assert set(words) <= set(toys.TOPICS[1])


def test_bart_says_when_a_text_is_too_long_or_an_output_is_cut(capsys):
    fill = loaded(toy_families.random_model("bart"), max_new_tokens=1)
    assert "has 32 tokens, and the model reads at most 24" in fill(["a" * 30])[0].detail
    assert len(fill(["c[MASK]ed"])[0].outputs[0]) == 1
    assert "cut off at 1 tokens" in capsys.readouterr().err
