import json
import random

import pytest
import tokenizers

from beam_pipelines.core.batch_normalizers import mask_many
from beam_pipelines.core.normalizers.identifiers import mask_identifiers
from beam_pipelines.core.normalizers.light import LightNormalizer
from beam_pipelines.core.normalizers.normalizer import Normalizer, NormalizerSettings
from beam_pipelines.core.normalizers.patterns import EMOTICONS
from beam_pipelines.core.preprocessing import make_normalizer
from beam_pipelines.normalize import NormalizeOptions, normalize
from tests.posts import SAMPLE

MASKED = [
    (
        "RT @Ada_9: Che BELLO!!!! #NoTav 😍 https://t.co/Ab1",
        "RT @user: Che BELLO!!!! #NoTav 😍 http",
    ),
    ("(@ada), .@bo e @cy's ＠dino u/elsa_x", "(@user), .@user e @user's @user @user"),
    ("@ada.rossi_7 @ada@example.social @a-b.bsky.social.", "@user @user @user."),
    ("@ada-bo e @ada-k7x2 (https://example.org/a_(b))", "@user -bo e @user (http)"),
    ("u/\\_ada\\_\\_bo, example.org/a[1] e example.org/a?b[]=c", "@user, http[1] e http"),
    ("grazie @ada.Domani torno", "grazie @user.Domani torno"),
    ("@neko22さん、https://example.org/aを見て", "@userさん、httpを見て"),
    ("ierihttps://example.org/a, oggipic.x.com/Ab1", "ieri http, oggi http"),
    ("vedi example.org/a?b=1 o www.example.it.", "vedi http o http."),
    ("scrivi a ada.rossi+x@mail.example.org!", "scrivi a email!"),
    ("tel3391112223 o +44 20 7946 0111 o (02) 1234 5678", "tel phone o phone o phone"),
    ("su IT12 A123 4512 3450 0000 0012 345 grazie", "su iban grazie"),
    ("carta 4000 1234 5678 9010, pratica 48151623", "carta number, pratica number"),
    ("<@!123456789012345678> <a:salto:123456789012345678>", "@user :salto:"),
]
AS_TYPED = [
    "il 05-06-2021 10:30, 2021-06-05 10:30, dalle 08.00-12.00 15.00-19.00",
    "+12.000.000.000 e 3000000 e 1 000 000 000, 2019 2020 2021, 3.14159",
    "$AAPL +112.50 (3.25%) @45.50 &amp; 120km/h and/or done.it was thing.it's awww.che",
    "¯\\_(ツ)_/¯ __/\\__ 350.000.000.000",
]
PARTS = [
    *["@", "＠", "ada", "Bo", "user", "http", "https://", "t.co/", "www.", "pic.x.com/", "u/"],
    *[".com", ".it", "/wiki/", "IT60", "X", "0", "02", "347", "1234", "5678901", "+39", "０"],
    *"....//:-_+=#()<>…,'  \n\xa0\uffff",
    *["<@", "<:ab:", "1" * 17 + ">", "è", "İ", "Σ", "I", "жу", "東京", "の", "ก", "😍", "\u0301"],
]


def tangles(count):
    rng = random.Random(0)
    return ["".join(rng.choices(PARTS, k=rng.randint(1, 9))) for _ in range(count)]


@pytest.mark.parametrize(("raw", "expected"), [*MASKED, *zip(AS_TYPED, AS_TYPED, strict=True)])
def test_only_identifiers_change(raw, expected):
    assert mask_identifiers(f" {raw}\n\n") == f" {expected}\n\n"
    assert list(normalize(NormalizeOptions(profile="light"), [f" {raw}\n\n"])) == [expected]


def test_white_space_is_tidied():
    assert LightNormalizer(False, "it")(["\ta \r\n b\u3000c\xa0 ", " "]) == ["a b c", ""]


@pytest.mark.parametrize(("lowercase", "language"), [(False, "it"), (True, "it"), (True, "tr")])
def test_tokenizers_gives_the_same_text(lowercase, language):
    light = LightNormalizer(lowercase, language)
    empty = json.loads(tokenizers.Tokenizer(tokenizers.models.BPE()).to_str())
    theirs = tokenizers.Tokenizer.from_str(json.dumps(empty | {"normalizer": light.to_json()}))
    texts = [*(raw for raw, _ in MASKED), *AS_TYPED, *tangles(3000)]
    for text, ours in zip(texts, light(texts), strict=True):
        assert theirs.normalizer.normalize_str(text) == ours, text
        theirs.encode(text)  # Its offsets must hold too.


def texts_for_batches():
    spaces = [chr(code) for code in range(0x3001) if chr(code).isspace()]
    texts = [*(raw for raw, _ in MASKED), *AS_TYPED, *EMOTICONS, *SAMPLE[:100], *tangles(2000)]
    texts += ["", "nooooo xd", "٣٣٣ ٣٣٣ ٣٣٣٣", *(f"{s}a{s}{s}@b{s}" for s in [*spaces, "\u180e"])]
    starts = [
        "ISTANBUL",
        "$AAPL",
        "NOoOo",
        "xD",
        "D",
        "www",
        "@Ada_9",
        "@9",
        "http://t.co/Ab1",
        "#NoTav",
    ]
    return texts + [start + end for start in starts for end in ["", *".,:!?;…", "!!", ".it"]]


def test_a_large_batch_is_masked_as_its_texts_are_alone():
    texts = texts_for_batches()
    assert mask_many(texts) == list(map(mask_identifiers, texts))


@pytest.mark.parametrize(("language", "lowercase"), [("it", False), ("it", True), ("tr", True)])
@pytest.mark.parametrize("profile", ["light", "social"])
def test_a_large_batch_comes_out_as_its_texts_do_alone(lexicon, profile, language, lowercase):
    texts, settings = texts_for_batches(), NormalizerSettings(profile, language, lowercase)
    batched, plain = make_normalizer(settings, lexicon), Normalizer(settings, lexicon)
    assert batched.many(texts) == list(map(plain, texts))
    assert batched.many(["a \ud83d"] * 100) == [plain("a \ud83d")] * 100


def test_a_second_pass_changes_nothing():
    rng, light = random.Random(0), LightNormalizer(False, "it")
    words = " ".join([*(raw for raw, _ in MASKED), *AS_TYPED]).split()
    gaps = [" ", " ", " ", "\n", ", ", ". ", "… ", "!", "😍", "、"]
    texts = ["".join(w + rng.choice(gaps) for w in rng.choices(words, k=5)) for _ in range(3000)]
    once = light(texts)
    assert light(once) == once
    masked = list(map(mask_identifiers, tangles(3000)))
    assert list(map(mask_identifiers, masked)) == masked
