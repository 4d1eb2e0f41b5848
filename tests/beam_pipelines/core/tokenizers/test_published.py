"""Published tokenizers: their files, their names on the hub, and trimming them."""

import json
import os
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.building import CONTROL_TOKENS, from_wordpiece
from beam_pipelines.core.tokenizers.loading import load_tokenizer
from beam_pipelines.core.tokenizers.trimming import original_ids, trim_vocabulary
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.tokenizers.published import write_tokenizer
from tests.conftest import ROOT
from tests.posts import SAMPLE

CORPUS = SAMPLE[:8]
COUNTS = Counter(" ".join(CORPUS).split())


@pytest.fixture(scope="module", params=["bert", "roberta", "xlm-roberta"])
def published(request, tmp_path_factory):
    return load_tokenizer(write_tokenizer(tmp_path_factory.mktemp("model"), request.param))


def spelt(tokenizer, text):
    return [tokenizer.pieces[index] for index in tokenizer.encode([text])[0]]


@pytest.mark.parametrize(
    ("settings", "pieces"),
    [
        ({"do_lower_case": True}, ["perche", "e"]),
        ({"model_max_length": 512}, ["perche", "e"]),
        ({"do_lower_case": True, "strip_accents": False}, ["perché", "è"]),
        ({"do_lower_case": False}, ["Perché", "è"]),
    ],
)
@pytest.mark.parametrize("file", ["vocab.txt", "tokenizer.json"])
def test_the_settings_beside_a_vocabulary_decide_case_and_accents(settings, pieces, file, tmp_path):
    words = [*CONTROL_TOKENS, "Perché", "perché", "perche", "è", "e"]
    (tmp_path / file).write_bytes(from_wordpiece(words, lowercase=True).files[file])
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    for name in (tmp_path, tmp_path / file):
        assert spelt(load_tokenizer(str(name)), "Perché è") == pieces


@pytest.mark.parametrize(("kind", "shift", "start"), [("xlm-roberta", 1, 0), ("camembert", 4, 5)])
def test_fairseq_shifts_the_ids_of_its_sentencepiece_model(kind, shift, start, tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, kind))
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "sentencepiece.bpe.model"))
    assert (tokenizer.encode(CORPUS[:1])[0] - shift).tolist() == own.encode(CORPUS[0])
    special = tokenizer.special
    assert (special.start, special.padding, special.mask) == (start, 1, len(own) + shift)


def test_tokens_that_were_added_or_renamed_are_honoured(tmp_path):
    write_tokenizer(tmp_path, "roberta")
    (tmp_path / "added_tokens.json").write_text('{"[HIDDEN]": 901, "@user": 900}')
    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": {"content": "</s>"}}')
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.encode(["@user"])[0].tolist() == [900]
    assert tokenizer.special.padding == 2

    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertweetTokenizer"}')
    with pytest.raises(UserError, match="needs the code of transformers' BertweetTokenizer"):
        load_tokenizer(str(tmp_path))


def test_a_further_special_token_is_whole_and_a_control_token_stays_text(tmp_path):
    write_tokenizer(tmp_path, "roberta")
    (tmp_path / "tokenizer_config.json").write_text('{"additional_special_tokens": ["<user>"]}')
    saved = json.loads(load_tokenizer(str(tmp_path)).files["tokenizer.json"])
    for entry in saved["added_tokens"]:
        entry["special"] = True
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    for file in ("vocab.json", "tokenizer.json"):
        tokenizer = load_tokenizer(str(tmp_path / file))
        assert spelt(tokenizer, "<user>") == ["<user>"]
        assert "".join(pieces := spelt(tokenizer, "<mask>")) == "<mask>" and len(pieces) > 1


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("roberta", "HerbertTokenizerFast"),
        ("bert", "RoFormerTokenizer"),
        ("albert", "AlbertTokenizer"),
        ("albert", None),
    ],
)
def test_a_class_whose_ids_its_file_does_not_give_is_refused(kind, name, tmp_path):
    write_tokenizer(tmp_path, kind)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    with pytest.raises(UserError, match=f"code of transformers' {name or 'tokenizer for albert'}"):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize("file", ["tokenizer.json", "sentencepiece.bpe.model"])
def test_a_camembert_that_was_saved_again_has_no_piece_past_its_last_row(file, tmp_path):
    original = load_tokenizer(write_tokenizer(tmp_path, "camembert"))
    rows, placeholder = original.vocab_size, "<unk>NOTUSED"
    saved = json.loads(original.files["tokenizer.json"])
    saved["model"]["vocab"][4][0] = "<unk>"  # The published file has this piece twice.
    saved["added_tokens"].append(saved["added_tokens"][-1] | {"id": rows, "content": placeholder})
    for name, content in {
        "tokenizer.json": saved,
        "added_tokens.json": {placeholder: rows},
        "special_tokens_map.json": {"additional_special_tokens": ["<s>NOTUSED", placeholder]},
        "config.json": {"model_type": "camembert", "vocab_size": rows},
    }.items():
        (tmp_path / name).write_text(json.dumps(content))
    tokenizer = load_tokenizer(str(tmp_path / file))
    assert tokenizer.vocab_size == rows
    assert spelt(tokenizer, SAMPLE[0]) == spelt(original, SAMPLE[0])


def test_a_vocabulary_that_is_not_byte_level_is_refused(tmp_path):
    pieces = ["<s>", "</s>", "<unk>", "c", "i</w>", "ci</w>"]
    (tmp_path / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(pieces)}))
    (tmp_path / "merges.txt").write_text("c i</w>\n")
    with pytest.raises(UserError, match="not a byte-level vocabulary"):
        load_tokenizer(str(tmp_path))


def test_trimming_keeps_how_the_corpus_is_cut_and_still_spells_other_text(published):
    small = trim_vocabulary(published, COUNTS, 650)
    assert small.vocab_size <= 650 < published.vocab_size
    assert set(small.pieces) < set(published.pieces)
    rows = original_ids(small, published)
    for ours, theirs in zip(small.encode(CORPUS), published.encode(CORPUS), strict=True):
        assert rows[ours].tolist() == theirs.tolist()
    assert rows[small.special.all].tolist() == list(published.special.all)
    assert small.special.unknown not in small.encode(["Καλημέρα", *SAMPLE[8:20]]).values
    assert original_ids(published, small) is None


@given(st.integers(270, 500), st.sampled_from(CORPUS))
def test_a_tight_limit_holds_and_loses_no_text(published, most, text):
    small = trim_vocabulary(published, COUNTS, most)
    assert small.vocab_size <= most
    assert small.decode(small.encode([text])[0]) == published.decode(published.encode([text])[0])


def test_a_limit_that_cannot_spell_the_posts_is_refused(published):
    with pytest.raises(
        UserError, match=r"--vocab_size=20 cannot spell these posts\. Give at least"
    ):
        trim_vocabulary(published, COUNTS, 20)


@pytest.mark.parametrize("name", ["tokenizer.json", "vocab.txt", "counts_1grams.txt"])
def test_a_changed_or_missing_file_of_a_preprocessing_is_named(name, tmp_path):
    lexicon, folder = Lexicon({"counts_1grams.txt": b"a\t1\n"}), Folder.at(str(tmp_path))
    written = Preprocessing(NormalizerSettings(), lexicon, from_wordpiece(CONTROL_TOKENS))
    for path, content in written.files.items():
        folder.write(path, content)
    assert Preprocessing.read(folder) == written
    assert json.loads(folder.read("preprocessing/settings.json"))["format_version"] > 1

    file = tmp_path / "preprocessing" / name
    file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:])
    with pytest.raises(UserError, match=f"{name} is damaged"):
        Preprocessing.read(folder)
    file.unlink()
    with pytest.raises(UserError, match=f"{name} is missing"):
        Preprocessing.read(folder)


class _RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, code = 401, "RepoNotFound"
        if "gated" in self.path:
            status, code = 403, "GatedRepo"
        elif "v9" in self.path:
            status, code = 404, "RevisionNotFound"
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


def test_a_hub_that_refuses_is_explained(tmp_path):
    code = """
from beam_pipelines.core.base import hub
for name in ("owner/gated", "owner/typo", "owner/model@v9"):
    try:
        hub.download(name, ["config.json"])
    except hub.UserError as error:
        print(repr(str(error)))
"""
    with HTTPServer(("127.0.0.1", 0), _RefusingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path), "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", code]
        printed = subprocess.check_output(command, env=os.environ | env, cwd=ROOT, text=True)
        server.shutdown()
    gated, typo, revision = printed.splitlines()
    assert "is gated. Accept its terms" in gated
    assert "Check the spelling. If the model is private, log in" in typo
    assert "has no revision v9" in revision
