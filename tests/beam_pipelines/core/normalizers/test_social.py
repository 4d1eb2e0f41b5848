import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.lexicons import build_lexicon
from beam_pipelines.core.normalizers.lexicon import MARGINS_FILE, Lexicon
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.normalizers.words import MAX_WORD_LENGTH, split_into_chunks
from beam_pipelines.core.preprocessing import make_normalizer
from beam_pipelines.normalize import NormalizeOptions, normalize


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("#NoTav #FORZAROMA", "<hashtag> no tav </hashtag> <hashtag> forza roma </hashtag>"),
        (
            "#25settembre #forza_roma",
            "<hashtag> 25 settembre </hashtag> <hashtag> forza roma </hashtag>",
        ),
        ("#zorblat", "<hashtag> zor blat </hashtag>"),  # Taught by #ZorBlat.
        ("#YouTube", "<hashtag> youtube </hashtag>"),
        ("🫠 👩🏽‍💻🇮🇹🇫🇷 ❤ 1️⃣ ciao❤️", "🫠 👩🏽‍💻 🇮🇹 🇫🇷 ❤ 1️⃣ ciao ❤️"),
        (":D <3 ok:) XD dx &lt;3", ":D <3 ok :) XD dx <3"),
        ("l'über più L’Italia un po' 'così'", "l'über più l'italia un po' ' così '"),
        ("مرحبا हिन्दी ሰላም 你好", "مرحبا हिन्दी ሰላም 你好"),
        ("piu\u0300", "più"),
        ("RT @ada: (https://example.org/a?b=1).", "rt <user> : ( <url> ) ."),
        ("https://example.org/x😂 http://exa… awww.che", "<url> 😂 <url> awww . che"),
        ("https://t.co/abc,poi bit.ly/Ab1 rabbit.lx/a", "<url> , poi <url> rabbit . lx / a"),
        ("@ada@example.social @ada.bsky.social Ada@Example.org", "<user> <user> <email>"),
        ("3,5% 10€ $5 12:30 25/12/2026", "<percent> <money> <money> <time> <date>"),
        ("+39 333 123 4567, 1.000.000 e m5s", "<phone> , <number> e m5s"),
        ("6:3 (bene): $AAPL", "<number> : <number> ( bene ) : $aapl"),
        ("ciaoooooo!!!!!! R&amp;amp;B", "ciaooo !!! r & b"),
        ("a\u0083b\u200bc\u0085d\u2028e ci\u00adao", "a b c d e ciao"),
        ("<user> <url>", "<user> <url>"),
        (" \ufe0f ", ""),
        ("vedi example.net/a/b, mariorossi.it e done.it", "vedi <url> , <url> e done . it"),
        ("eccohttps://t.co/a1 #romapic.x.com/b2", "ecco <url> <hashtag> roma </hashtag> <url>"),
        ("https://example.org/wiki/京都 https://example.org/に行く", "<url> <url> に行く"),
        ("https://example.org/новости https://t.co/a1Привет", "<url> <url> привет"),
        ("@ada.bo_9 ok @ada. @ada.Poi @ada.l'ho", "<user> ok <user> . <user> . poi <user> . l'ho"),
        ("今日は@neko22と散歩 ＠ada u/ada_bo", "今日は <user> と散歩 <user> <user>"),
        ("<@123456789012345678> <:ciao_a:123456789012345678>", "<user> : ciao_a :"),
        ("011 555 0100, +49 30 5550100, 07 55 50 10 00", "<phone> , <phone> , <phone>"),
        ("tel3395550100 #Roma3395550100", "tel <phone> <hashtag> roma </hashtag> <phone>"),
        ("DE12 1234 5678 0000 0123 45 ordine48151623", "<number> ordine <number>"),
        ("$1234567890 0.1234567890 05-06-2021 10:30", "<money> <number> <date> <time>"),
        ("𝐜𝐢𝐚𝐨 ｍｏｎｄｏ！ 𝑐ℎ𝑒 ⓞⓚ ™", "ciao mondo ！ che ok ™"),
        ("我爱#春天#花开了", "我爱 <hashtag> 春天 </hashtag> 花开了"),
        ("#猫カフェ#東京", "<hashtag> 猫カフェ </hashtag> <hashtag> 東京 </hashtag>"),
        ("#スター・ウォーズ、", "<hashtag> スター・ウォーズ </hashtag> 、"),
        ("#Lacoste #webeti", "<hashtag> lacoste </hashtag> <hashtag> webeti </hashtag>"),
    ],
)
def test_normalizes(social, raw, expected):
    assert social(raw) == expected


def test_case_can_be_kept(lexicon):
    cased = make_normalizer(NormalizerSettings(lowercase=False), lexicon)
    assert cased("Ciao #ForzaRoma") == "Ciao <hashtag> Forza Roma </hashtag>"


@pytest.mark.parametrize(("language", "expected"), [("tr", "ılık izmir"), ("it", "ilik izmir")])
def test_case_follows_the_language(language, expected):
    assert (
        make_normalizer(NormalizerSettings(language=language), Lexicon())("ILIK İZMİR") == expected
    )


def test_a_lexicon_stored_without_margins_splits_as_it_did(lexicon):
    older = Lexicon({name: lexicon.files[name] for name in lexicon.files.keys() - {MARGINS_FILE}})
    assert (
        make_normalizer(NormalizerSettings(), older)("#Lacoste") == "<hashtag> la coste </hashtag>"
    )


def test_none_leaves_text_alone():
    text = " Ciao  @ada\n#Roma "
    assert list(normalize(NormalizeOptions(profile="none"), [text])) == [text]


@given(st.text(max_size=60))
def test_any_text_becomes_one_tidy_nfc_line(social, text):
    result = social(text)
    assert result == " ".join(result.split())
    assert unicodedata.is_normalized("NFC", result)


@given(st.text(st.sampled_from("abè'ñسж😀❤.,!#_- "), max_size=40))
def test_no_letter_or_emoji_is_lost(social, text):
    kept = social(text).replace("<hashtag>", "").replace("</hashtag>", "")
    assert {c for c in kept if c not in " #_"} == {c for c in text if c not in " #_"}


@pytest.mark.parametrize("profile", ["social", "alberto"])
@pytest.mark.parametrize(
    "text",
    [
        "#" + "ah" * 2000,
        "1" * 600 + "x",
        "1" * 600 + "x 1pm",
        "a-" * 4000,
        "(" * 8000,
        "x@" + "a" * 8000,
    ],
    ids=lambda text: text[:4],
)
def test_inputs_that_stall_or_crash_ekphrasis(lexicon, profile, text):
    """Time is bounded because no pattern ever sees a longer word."""
    result = make_normalizer(NormalizerSettings(profile), lexicon)(text)
    assert max(map(len, result.split()), default=0) <= MAX_WORD_LENGTH
    if text.startswith("#"):
        assert (
            result.replace("<hashtag>", "").replace("</hashtag>", "").replace(" ", "") == text[1:]
        )


@given(st.text("ab \n", max_size=80), st.integers(3, 20))
def test_chunks_add_up_to_the_text(text, size):
    parts = list(split_into_chunks(text, size))
    assert "".join(parts) == text
    assert max(map(len, parts)) <= size


def test_a_language_without_a_word_list_learns_from_the_corpus():
    lexicon = build_lexicon("none", [("kwana", 9), ("ina", 9)])
    assert (
        make_normalizer(NormalizerSettings(), lexicon)("#inakwana")
        == "<hashtag> ina kwana </hashtag>"
    )


def test_the_filter_needs_no_home_and_keeps_lines(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "beam_pipelines.normalize"],
        input="\ufeff#buongiornoitalia\r\n\na\u2028b\u0085c".encode(),
        env={"HOME": str(tmp_path)},
        capture_output=True,
        check=True,
    )
    assert result.stdout == b"<hashtag> buongiorno italia </hashtag>\n\na b c\n"
    assert (result.stderr, list(tmp_path.iterdir())) == (b"", [])


@pytest.mark.extended
def test_splits_hashtags_as_people_do(shared_data):
    lines = (shared_data / "hashtags" / "stan-large-dev.tsv").read_text().splitlines()
    rows = [line.split("\t") for line in lines]
    results = normalize(NormalizeOptions(language="en"), [f"#{row[0]}" for row in rows])
    right = sum(
        result in [f"<hashtag> {split.lower()} </hashtag>" for split in row[1:]]
        for result, row in zip(results, rows, strict=True)
    )
    print(f"{right / len(rows):.1%} of {len(rows)}")
    assert right / len(rows) >= 0.846
