"""Preparing posts for a published model."""

import pytest

from beam_pipelines.core.base import hub
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.core.options.preprocessing import (
    next_command,
    settle_preprocessing,
)
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.core.tokenizers.building import CONTROL_TOKENS
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.tokenizers.published import write_tokenizer
from tests.posts import SAMPLE, SAMPLE_PATH


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("roberta"), "roberta")


def flags(**given):
    return PrepareOptions(input=["posts.txt"], output="data", **given)


def test_posts_are_masked_and_deduplicated_for_a_trimmed_base_model(roberta, run, tmp_path, capsys):
    text = "Domani il Treno parte alle nove dal binario tre"
    lines = [f"{text} @ada https://example.org/a", f"RT @bea: {text} @cleo http://t.co/xyz"]
    (tmp_path / "in.txt").write_text("\n".join([*lines, *SAMPLE[:20]]))
    dataset = run(tmp_path / "in.txt", preprocessing=None, base_model=roberta, vocab_size=500)
    made = Preprocessing.read(Folder.at(str(dataset.folder)))
    posts = list(map(made.tokenizer.decode, [*dataset.posts("train"), *dataset.posts("eval")]))
    assert [post for post in posts if text in post] == [f"{text} @user http"]
    assert made.tokenizer.vocab_size <= 500
    assert f" --init_checkpoint={roberta} " in capsys.readouterr().out.splitlines()[-1]

    stored = Dataset.read(Folder.at(str(dataset.folder)))
    again = settle_preprocessing(flags(base_model=roberta, vocab_size=500), stored)
    assert again.reused == made
    other = write_tokenizer(tmp_path / "other", "bert")
    with pytest.raises(UserError, match=r"--base_model=.* differs from that of"):
        settle_preprocessing(flags(base_model=other), stored)


@pytest.mark.parametrize(
    ("words", "slots", "profile", "lowercase"),
    [("a A e E", 20, "social", False), ("a e", 20, "social", True), ("a A", 3, "light", False)],
)
def test_a_tokenizer_keeps_its_case_and_gets_no_tags_that_it_lacks(
    words, slots, profile, lowercase, tmp_path
):
    pieces = [*CONTROL_TOKENS, *words.split(), *(f"[unused{n}]" for n in range(slots))]
    (tmp_path / "vocab.txt").write_text("\n".join(pieces))
    settings = settle_preprocessing(flags(tokenizer=str(tmp_path)), None).normalizer
    assert (settings.profile, settings.lowercase) == (profile, lowercase)
    assert settle_preprocessing(flags(base_model=str(tmp_path)), None).normalizer.profile == "light"


def test_the_next_command_continues_the_model_whose_tokenizer_was_named(roberta, monkeypatch):
    monkeypatch.setattr(hub, "download", lambda name, patterns: Folder.at(roberta))
    made = settle_preprocessing(flags(base_model=roberta)).build_without_corpus()
    assert (made.normalize("Ciao  @ada"), made.base_model) == ("Ciao @user", None)
    for name in (roberta, "owner/model@v2"):
        command = next_command(flags(tokenizer=name), made, RecordSettings())
        assert f" --init_checkpoint={name} " in command
    file = f"{roberta}/vocab.json"
    command = next_command(flags(tokenizer=file), made, RecordSettings())
    assert " --model=modernbert-mini " in command


def test_a_model_that_cannot_be_trained_is_refused_first_and_never_suggested(run, tmp_path):
    electra = write_tokenizer(tmp_path / "electra", "bert")
    (tmp_path / "electra/config.json").write_text('{"model_type": "electra"}')
    with pytest.raises(UserError, match=r"cannot be trained here.*'electra'.*--tokenizer"):
        run(SAMPLE_PATH, preprocessing=None, base_model=electra)
    assert not (tmp_path / "data").exists()
    made = settle_preprocessing(flags(tokenizer=electra)).build_without_corpus()
    assert " --model=" in next_command(flags(tokenizer=electra), made, RecordSettings())


def test_a_base_model_that_was_trained_here_brings_its_normalizer(sample_dataset):
    given = settle_preprocessing(flags(base_model=str(sample_dataset.folder)), None)
    assert given.reused == Preprocessing.read(Folder.at(str(sample_dataset.folder)))


@pytest.mark.parametrize("flag", ["tokenizer", "preprocessing"])
def test_two_sources_of_a_tokenizer_are_refused(roberta, flag):
    with pytest.raises(UserError, match=f"Leave out --{flag}"):
        settle_preprocessing(flags(base_model=roberta, **{flag: roberta}), None)
