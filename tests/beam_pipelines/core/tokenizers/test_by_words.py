"""Encoding by distinct words gives the ids that the library gives for whole texts."""

import random

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_pipelines.core.tokenizers.building import from_json
from beam_pipelines.core.tokenizers.by_words import cuts_before_spaces
from beam_pipelines.core.tokenizers.loading import load_tokenizer
from beam_pipelines.core.tokenizers.tokenizer import JSON_FILE, Tokenizer
from beam_pipelines.core.tokenizers.unigram import UnigramEncoder
from tests.beam_pipelines.core.tokenizers.published import write_tokenizer

PARTS = [" ", " ", " ", "  ", "\n", "\t", "\xa0", "\u2003", "\u3000", "\x85", "\u200b", "\u0301"]
PARTS += ["\u0600", "\ufffd", "▁", "'s", "che", "Ciao", "è", "12", "!", "😀", "<url>", "中", ""]
TEXTS = st.lists(st.lists(st.sampled_from(PARTS), max_size=12).map("".join), max_size=6)


def with_tokens(tokenizer, *tokens):
    library = tokenizers.Tokenizer.from_buffer(tokenizer.files[JSON_FILE])
    library.add_tokens(list(tokens))
    return library, Tokenizer({JSON_FILE: library.to_str().encode()}, tokenizer.special)


@pytest.fixture(scope="module", params=["roberta", "xlm-roberta"])
def published(request, tmp_path_factory):
    return load_tokenizer(write_tokenizer(tmp_path_factory.mktemp("model"), request.param))


@pytest.mark.parametrize(
    ("added", "by_words_for"),
    [
        ([], "both"),
        (["<url>"], "both"),
        (["  ", tokenizers.AddedToken("<url>", lstrip=True)], "bytes"),
        (["che è"], "neither"),
        ([tokenizers.AddedToken("<url>", rstrip=True)], "neither"),
    ],
)
def test_the_ids_are_the_librarys(published, added, by_words_for, monkeypatch):
    monkeypatch.setattr("beam_pipelines.core.tokenizers.tokenizer._FEW_WORDS", 0)
    library, ours = with_tokens(published, *added)
    is_by_words = by_words_for == "both" or (by_words_for == "bytes" and ours.is_byte_level)
    assert cuts_before_spaces(library) == is_by_words

    @settings(max_examples=150)
    @given(TEXTS)
    def check(texts):
        expected = [library.encode(text, add_special_tokens=False).ids for text in texts]
        assert [ids.tolist() for ids in ours.encode(texts)] == expected

    check()


def test_unigram_ties_and_unknown_runs_fall_as_in_the_library():
    rng = random.Random(0)
    pieces = {"".join(rng.choices("ab▁c", [4, 4, 1, 1], k=rng.randint(1, 5))) for _ in range(150)}
    scores = [(piece, -rng.choice([1, 2, 2.1, 7.3])) for piece in sorted(pieces - {"c"})]
    library = tokenizers.Tokenizer(
        tokenizers.models.Unigram([("<unk>", 0), ("</s>", 0), *scores], 0)
    )
    steps = tokenizers.pre_tokenizers
    library.pre_tokenizer = steps.Sequence([steps.WhitespaceSplit(), steps.Metaspace()])
    texts = ["".join(rng.choices("aaabbbcxé ", k=rng.randint(0, 90))) for _ in range(1500)]
    expected = [encoding.ids for encoding in library.encode_batch(texts)]
    ours = from_json(library.to_str().encode())
    assert [ids.tolist() for ids in ours.encode(texts)] == expected
    assert isinstance(ours._encode_many_words, UnigramEncoder)


def test_words_that_the_normalizer_changes_are_not_taken_for_plain_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("beam_pipelines.core.tokenizers.tokenizer._FEW_WORDS", 0)
    published = load_tokenizer(write_tokenizer(tmp_path, "xlm-roberta"))
    library = tokenizers.Tokenizer.from_buffer(published.files[JSON_FILE])
    steps = tokenizers.normalizers
    library.normalizer = steps.Sequence([library.normalizer, steps.Replace("zq", "che")])
    ours = Tokenizer({JSON_FILE: library.to_str().encode()}, published.special)
    texts = ["ciao zq z q", "e\u0300 è e", "ﬁne fine", "ｃｉａｏ", "che… ciao"]
    expected = [library.encode(text, add_special_tokens=False).ids for text in texts]
    assert [ids.tolist() for ids in ours.encode(texts)] == expected
    assert isinstance(ours._encode_many_words, UnigramEncoder)
