import io
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import sentencepiece
import tokenizers
from bert import tokenization
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.normalizers.patterns import PLACEHOLDERS
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.building import CONTROL_TOKENS, from_alphabet
from beam_pipelines.core.tokenizers.by_words import encodes_words_independently
from beam_pipelines.core.tokenizers.learning import learn_tokenizer
from beam_pipelines.core.tokenizers.loading import load_tokenizer
from beam_pipelines.errors import UserError
from tests.posts import SAMPLE, WORDS


def learn(texts, size=600, placeholders=PLACEHOLDERS):
    counts = Counter(word for text in texts for word in text.split(" "))
    return learn_tokenizer(counts, size, reserved=3, placeholders=placeholders)


def json_ids(tokenizer, text):
    other = tokenizers.Tokenizer.from_buffer(tokenizer.files["tokenizer.json"])
    return other.encode(text, add_special_tokens=False).ids


@pytest.fixture(scope="module")
def tokenizer(social):
    return learn(map(social, SAMPLE))


def test_each_placeholder_is_one_token(tokenizer):
    ids = tokenizer.encode(["<user> <user> a <url> <hashtag> a </hashtag>"])[0]
    words = ["<user>", "<user>", "a", "<url>", "<hashtag>", "a", "</hashtag>"]
    assert [tokenizer.pieces[index] for index in ids] == [f"▁{word}" for word in words]


def test_common_words_are_whole(tokenizer):
    assert tokenizer.encode(["buongiorno a tutti il treno"]).lengths.tolist() == [5]


@given(st.lists(st.sampled_from([*WORDS[::9], *PLACEHOLDERS, *"aaao!😂𓀀  \n"])).map("".join))
def test_tokenizer_json_gives_the_ids_of_the_model(tokenizer, text):
    assert json_ids(tokenizer, text) == tokenizer.encode([text])[0].tolist()


@given(
    st.lists(st.lists(st.sampled_from([*WORDS[::9], "<url>", *"a𓀀▁  \n", "a" * 3999])).map("".join))
)
def test_encoding_each_distinct_word_once_gives_sentencepieces_ids(tokenizer, texts):
    model = tokenizer.files["spiece.model"]
    assert encodes_words_independently(model)
    expected = (
        sentencepiece.SentencePieceProcessor(model_proto=model).encode(texts) if texts else []
    )
    assert [ids.tolist() for ids in tokenizer.encode(texts)] == expected


def test_vocab_txt_suits_googles_wordpiece(tokenizer):
    lines = tokenizer.files["vocab.txt"].decode().splitlines()
    assert lines[:8] == [*CONTROL_TOKENS, "[UNUSED_0]", "[UNUSED_1]", "[UNUSED_2]"]
    assert len(lines) == len(set(lines)) == tokenizer.vocab_size == 600
    wordpiece = tokenization.WordpieceTokenizer(dict.fromkeys(lines))
    for line in lines:
        word = f"<url>{line[2:]}" if line.startswith("##") else line
        assert wordpiece.tokenize(word)[-1:] == [line]


def test_vocab_txt_has_one_line_for_each_id_whatever_the_text():
    raw = learn(["a\u0083b c\u200bd e\u0085f g\u2028h i\x1cj ##a [SEP]"] * 9, placeholders=())
    lines = raw.files["vocab.txt"].decode().splitlines()
    assert len({line.strip() for line in lines} - {""}) == len(lines) == raw.vocab_size


def test_raw_text_survives_a_round_trip():
    text = "Two  spaces,\n\ta tab\n\n and lines.\n"
    raw = learn(text.split(), placeholders=())
    assert raw.decode(raw.encode([text])[0]) == text


def test_a_common_sign_is_one_token():
    rng, signs = random.Random(0), [chr(0x1F600 + number) for number in range(60)]
    words = ("".join(rng.choices("abcdefghij", k=rng.randint(3, 9))) for _ in range(4000))
    counts = {word: 2000 // rank + 1 for rank, word in enumerate(words, 1)}
    counts |= {sign: 20 + rank for rank, sign in enumerate(signs)}
    tokenizer = learn_tokenizer(counts, 600, 0, PLACEHOLDERS)
    assert tokenizer.encode(signs[30:]).lengths.tolist() == [1] * 30


def test_the_size_is_a_ceiling(social):
    assert 100 < learn(map(social, SAMPLE[:40]), size=32000).vocab_size < 3000


def test_too_small_a_size_says_what_is_needed():
    emoji = [chr(0x1F300 + offset) for offset in range(600)]
    with pytest.raises(UserError, match="at least --vocab_size=620"):
        learn(emoji, size=300)
    assert learn(emoji, size=620).vocab_size == 620


def test_a_long_text_has_the_ids_of_its_sentences(tokenizer):
    sentence = "il treno è in ritardo ."
    book, short = tokenizer.encode([" ".join([sentence] * 30_000), sentence])
    assert book.tolist() == short.tolist() * 30_000


def test_only_a_mask_in_a_prompt_becomes_the_mask(tokenizer, lexicon):
    preprocessing = Preprocessing(NormalizerSettings(), lexicon, tokenizer)
    before, after = (ids.tolist() for ids in tokenizer.encode(["il", "è in ritardo !"]))
    assert preprocessing.encode_with_masks("Il [MASK] è in ritardo!") == [*before, 4, *after]


def imported_from(path, content):
    path.write_bytes(content)
    return load_tokenizer(str(path))


def foreign_sentencepiece(kind):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SAMPLE),
        model_writer=written,
        vocab_size=400,
        model_type=kind,
        minloglevel=2,
    )
    return written.getvalue()


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_foreign_sentencepiece_model_keeps_its_ids_and_gains_a_mask(kind, tmp_path):
    model = foreign_sentencepiece(kind)
    imported = imported_from(tmp_path / "own.model", model)
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(SAMPLE[:20])
    assert [ids.tolist() for ids in imported.encode(SAMPLE[:20])] == expected
    assert [json_ids(imported, text) for text in SAMPLE[:20]] == expected
    assert (imported.special.start, imported.special.mask) == (1, 401)


def test_a_vocab_txt_tokenizes_as_google_does(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenization, "FLAGS", SimpleNamespace(preserve_unused_tokens=False))
    pieces = [*CONTROL_TOKENS, "piu", "tren", "##o", "l", "'", "ora", "!"]
    (tmp_path / "vocab.txt").write_text("\n".join(pieces) + "\n")
    google = tokenization.FullTokenizer(str(tmp_path / "vocab.txt"))
    windows_copy = "\ufeff" + "\r\n".join(pieces)
    imported = imported_from(tmp_path / "vocab.txt", windows_copy.encode())
    text = "Più TRENO, l'ora!\n[MASK]"
    assert imported.encode([text])[0].tolist() == google.convert_tokens_to_ids(
        google.tokenize(text)
    )


@pytest.mark.parametrize("file", ["spiece.model", "vocab.txt", "tokenizer.json", "char"])
def test_text_never_gives_a_control_id(tokenizer, file, tmp_path):
    if file == "char":
        imported = from_alphabet(list("che vuol dir"))
    else:
        imported = imported_from(tmp_path / file, tokenizer.files[file])
    ids = Preprocessing.plain(imported).encode(["che vuol dire [MASK] [SEP]? [CLS][PAD]"])[0]
    assert len(ids) > 4
    assert not {0, 2, 3, 4} & set(ids.tolist())


@pytest.mark.parametrize("name", ["vocab.txt", "own.model", "tokenizer.json"])
def test_a_file_that_is_no_tokenizer_is_named(name, tmp_path):
    with pytest.raises(UserError, match=name):
        imported_from(tmp_path / name, b"just some words")
