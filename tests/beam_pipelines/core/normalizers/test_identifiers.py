"""What `social`, `light` and masking have in common: identifiers go, and nothing else does."""

import random
import re
import string

import pytest

from beam_pipelines.core.normalizers.identifiers import mask_identifiers
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.preprocessing import make_normalizer

SCRIPTS = [
    *["привет", "καλημέρα", "բարեւ", "שלום", "مرحبا", "नमस्ते", "வணக்கம்", "გამარჯობა", "ሰላም"],
    *["สวัสดี", "ສະບາຍດີ", "សួស្តី", "မင်္ဂလာပါ", "안녕하세요", "こんにちは", "テスト", "你好世界"],
]
LINKS_AND_NAMES = [
    *["@N", "＠N_D", "@N.N_D", "@N@N.example.org", "@N-N.bsky.social", "u/N", "/u/N", "<@!DDDDD>"],
    *["N@N.org", "N.N+D@N.co.uk", "https://t.co/ND", "HTTP://N.org/N?N=D", "www.N.de", "N.com"],
    *["N.N.it/N/D", "pic.x.com/ND", "youtu.be/N", "N.com/@N", "https://N.org/wiki/東京/N"],
    *["@N-qdz", "@\u200fN", "u/N\\_N", "N\\_N@N.org", "https://N.org/N\\_N/N"],
    *["https://N.org/wiki/N_(N)", "https://N.org/?N[0]=N&N[N][]=N"],
]
NUMBERS = [
    *[
        "34dDD",
        "34d dddD",
        "34d/dddD",
        "+39 34d ddd D",
        "+44 (0)20 D D",
        "0039 06 D D",
        "+33 6 D D",
    ],
    *["06 dd dd dd dd", "06.dd.dd.dd.dd", "(02) D D", "090-D-D", "(4dd) ddd-D", "+86 13d D D"],
    *["090ーDーD", "34d.ddd.dd.dd"],
    *["ITddXDDDDDdd", "ITdd Xddd D D D D ddd", "GBdd NWBK D D D dd", "dedd D D D D dd", "D D D D"],
]


@pytest.fixture(scope="module", params=["social", "light", "masking"])
def rewrite(request, lexicon):
    if request.param == "masking":
        return mask_identifiers
    return make_normalizer(NormalizerSettings(request.param), lexicon)


def made_up(form, rng):
    """N is a name, d a digit and D four. Only they hold q, z or a digit."""
    parts = {
        "N": lambda: "q" + "".join(rng.choices(string.ascii_lowercase, k=4)) + "z",
        "d": lambda: rng.choice("3456789"),
        "D": lambda: "".join(rng.choices("3456789", k=4)),
    }
    return re.sub(r"N(?!W)|D|d(?!e)", lambda part: parts[part[0]](), form)


@pytest.mark.parametrize("form", LINKS_AND_NAMES + NUMBERS)
def test_an_identifier_goes_and_the_words_around_it_stay(rewrite, form):
    rng = random.Random(form)
    for word in SCRIPTS:
        for frame in ["{0}{1}{0}", "{0} {1} {0}", "{0}:({1}), {0}", "{0}\n{1} {1}. {0}"]:
            raw = frame.format(word, made_up(form, rng))
            result = rewrite(raw)
            assert result.count(word) == 2, raw
            assert not re.search(r"(?i)[qz\d東]|nwbk", result), raw


@pytest.mark.parametrize("form", ["https://N.org/N", "pic.x.com/N", "www.N.org", "@N", "34ddddD"])
def test_a_latin_word_that_runs_into_an_identifier_stays(rewrite, form):
    result = rewrite(f"stasera{made_up(form, random.Random(0))} bene")
    assert re.fullmatch(r"stasera [<@]?[a-z]+>? bene", result)


@pytest.mark.parametrize(
    "name",
    ["@мария_77", "@Мария-б5ж", "@小明同学", "@さくら", "@さくら-k2x", "＠ｍａｒｉｏ", "@nicolò"],
)
def test_a_handle_may_be_in_any_script(rewrite, name):
    assert rewrite(f"ciao {name} ciao") in ("ciao <user> ciao", "ciao @user ciao")


@pytest.mark.parametrize(
    "unit",
    ["a", "a.", "a--", "a.b+", "@a-", "1", "1 ", "ab12 ", "u/abc/", "я."],
)
def test_a_long_run_does_not_stall_masking(unit):
    """At this length, a pattern that took quadratic time would run for minutes."""
    assert mask_identifiers(f"x.y @ {unit * 20_000} 1234567 ciao").endswith(" ciao")
