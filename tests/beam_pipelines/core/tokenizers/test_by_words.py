"""Encoding by distinct words gives the ids that the library gives for whole texts."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_pipelines.core.tokenizers.by_words import cuts_before_spaces
from beam_pipelines.core.tokenizers.loading import load_tokenizer
from beam_pipelines.core.tokenizers.tokenizer import JSON_FILE, Tokenizer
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
        (["<url>"], "both"),
        (["  ", tokenizers.AddedToken("<url>", lstrip=True)], "bytes"),
        (["che è"], "neither"),
        ([tokenizers.AddedToken("<url>", rstrip=True)], "neither"),
    ],
)
def test_the_ids_are_the_librarys(published, added, by_words_for):
    library, ours = with_tokens(published, *added)
    is_by_words = by_words_for == "both" or (by_words_for == "bytes" and ours.is_byte_level)
    assert cuts_before_spaces(library) == is_by_words

    @settings(max_examples=150)
    @given(TEXTS)
    def check(texts):
        expected = [library.encode(text, add_special_tokens=False).ids for text in texts]
        assert [ids.tolist() for ids in ours.encode(texts)] == expected

    check()
