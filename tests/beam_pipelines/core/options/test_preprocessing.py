"""One function settles the preprocessing for every command."""

import pytest

from beam_pipelines.core.options.flags import NormalizerOptions, PrepareOptions, StreamOptions
from beam_pipelines.core.options.preprocessing import settle_preprocessing
from beam_pipelines.core.tokenizers.building import CONTROL_TOKENS
from beam_pipelines.errors import UserError

COMMANDS = {
    "normalize": NormalizerOptions,
    "prepare": lambda **flags: PrepareOptions(output="data", **flags),
    "stream": lambda **flags: StreamOptions(input="inbox", output="data", **flags),
}


@pytest.fixture
def base_model(tmp_path):
    pieces = [*CONTROL_TOKENS, "a", "e", *(f"[unused{n}]" for n in range(20))]
    (tmp_path / "vocab.txt").write_text("\n".join(pieces))
    return str(tmp_path)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_named_preprocessing_leaves_nothing_to_learn(command, sample_dataset):
    folder = str(sample_dataset.folder)
    plan = settle_preprocessing(COMMANDS[command](preprocessing=folder))
    assert not (plan.finds_language or plan.learns_lexicon)
    assert plan.build_without_corpus() is plan.reused is not None
    with pytest.raises(UserError, match=f"--profile=light differs from {folder}, which was made"):
        settle_preprocessing(COMMANDS[command](preprocessing=folder, profile="light"))


@pytest.mark.parametrize("command", COMMANDS)
def test_without_flags_everything_is_still_to_be_learnt(command):
    plan = settle_preprocessing(COMMANDS[command]())
    assert plan.finds_language and plan.learns_lexicon and plan.can_mask
    assert plan.build_without_corpus() is None
    normalize = plan.with_language("en").normalizer_without_corpus()
    assert normalize("#goodmorning") == "<hashtag> good morning </hashtag>"


@pytest.mark.parametrize(("keep_languages", "language"), [(None, "none"), ("Turkish", "tr")])
def test_a_stream_takes_its_language_from_those_that_it_keeps(base_model, keep_languages, language):
    flags = {"base_model": base_model, "keep_languages": keep_languages}
    assert settle_preprocessing(COMMANDS["prepare"](**flags)).finds_language
    plan = settle_preprocessing(COMMANDS["stream"](**flags))
    assert (plan.finds_language, plan.normalizer.language) == (False, language)


def test_placeholders_get_reserved_slots_even_without_a_corpus(base_model):
    plan = settle_preprocessing(COMMANDS["stream"](base_model=base_model, profile="social"))
    preprocessing = plan.build_without_corpus()
    [ids] = preprocessing.encode(["a @ada"])
    assert [preprocessing.tokenizer.pieces[index] for index in ids] == ["a", "<user>"]
