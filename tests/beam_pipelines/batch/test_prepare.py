import gzip
import json
import random
from collections import Counter

import google_crc32c
import pytest

from beam_pipelines.core.dataset.report import statistics
from beam_pipelines.errors import UserError
from beam_pipelines.normalize import NormalizeOptions, normalize
from beam_pipelines.stages import read, records
from benchmarks import harness
from tests.beam_pipelines.batch.outputs import Outputs, read_features, write_jsonl, write_lines
from tests.posts import SAMPLE, SAMPLE_PATH, made_up


def test_every_record_is_kept_or_rejected(sample_dataset):
    counts = sample_dataset.manifest["counts"]
    assert counts["read"] == len(SAMPLE) == counts["kept"] + sum(counts["dropped"].values())
    assert counts["kept"] == len(sample_dataset.corpus)
    assert counts["dropped"] == Counter(reject["reason"] for reject in sample_dataset.rejects)


def test_a_retweet_goes_and_names_its_original(sample_dataset):
    retweet = next(post for post in SAMPLE if post.startswith("RT @utente_5"))
    line, original = SAMPLE.index(retweet) + 1, SAMPLE.index(retweet.partition(": ")[2]) + 1
    name = SAMPLE_PATH.rpartition("/")[2]
    assert {
        "id": f"{name}:{line}",
        "file": name,
        "position": line,
        "reason": "duplicate",
        "text": retweet.replace("@utente_5", "@user"),
        "duplicate_of": f"{name}:{original}",
    } in sample_dataset.rejects


@pytest.mark.parametrize("split", ["train", "eval"])
def test_records_hold_the_normalized_corpus(sample_dataset, split):
    texts = [row["text"] for row in sample_dataset.corpus if row["split"] == split]
    assert texts
    assert sorted(sample_dataset.posts(split)) == sorted(sample_dataset.encode(texts))


def test_the_manifest_lists_every_file_with_its_checksum(sample_dataset):
    assert not sample_dataset.unlisted()
    for shard in sample_dataset.shards:
        content = (sample_dataset.folder / shard["path"]).read_bytes()
        checksum = f"crc32c:{google_crc32c.value(content):08x}"
        assert (shard["size"], shard["checksum"]) == (len(content), checksum)


def test_the_lexicon_is_counted_from_the_corpus(sample_dataset):
    folder = sample_dataset.folder / "preprocessing"
    uses = sum(post.lower().count("il treno") for post in SAMPLE)
    assert f"il\ttreno\t{uses * 50}\n" in (folder / "counts_2grams.txt").read_text()
    options = NormalizeOptions(preprocessing=sample_dataset.folder)
    assert list(normalize(options, ["#labuonascuola"])) == ["<hashtag> la buona scuola </hashtag>"]


@pytest.mark.extended
def test_the_preprocessing_holds_nothing_of_one_retweeted_post(run, tmp_path):
    secret = "la chiave di Quarzengo è kw7zyxq, conto IT12A1234512345000000012345 #Chiama3395550100"
    posts = [secret, *(f"RT @amico{n}: {secret}" for n in range(3)), *SAMPLE]
    posts += [f"{post} #GranFragolone" for post in made_up(3)]
    dataset = run(write_lines(tmp_path / "a.txt", posts), preprocessing=None, dedup="none")
    stored = b"".join(path.read_bytes() for path in (dataset.folder / "preprocessing").iterdir())
    assert b"GranFragolone" in stored
    private = [b"quarzengo", b"kw7zyxq", b"a1234512345", b"3395550100"]
    assert [part for part in private if part in stored.lower()] == []


@pytest.mark.extended
def test_neither_order_nor_files_nor_workers_change_the_records(run, tmp_path, monkeypatch):
    posts = made_up(600)
    posts += [f"{post} davvero" for post in posts[:200]] + [f"@ada {post}" for post in posts[:50]]
    one = run(write_lines(tmp_path / "all.txt", posts), output="one")

    random.Random(0).shuffle(posts)
    (tmp_path / "parts").mkdir()
    write_jsonl(tmp_path / "parts" / "a.jsonl", posts[:500])
    (tmp_path / "parts" / "b.txt.gz").write_bytes(gzip.compress("\n".join(posts[500:]).encode()))
    monkeypatch.setattr(read, "_TASK_BYTES", 10_000)
    beam_args = ["--runner=DirectRunner", "--direct_num_workers=2"]
    two = run(tmp_path / "parts", output="two", beam_args=beam_args)

    assert len(two.paths("corpus")) > 5
    assert len(one.texts) == 600
    assert one.texts == two.texts
    assert one.record_bytes == two.record_bytes
    for reject in two.rejects:  # Line numbers count from the start of a file, not of its part.
        offset = 500 * reject["file"].endswith(".gz")
        assert posts[offset + reject["position"] - 1].replace("@ada", "@user") == reject["text"]


def test_odd_lines(run, tmp_path, capsys):
    lines = ["ok", "caffè", "uno\u0085due\u2028tre <img src=x onerror=alert(1)>", "\u200b"]
    encoded = [line.encode("latin-1" if "è" in line else "utf-8") for line in lines]
    (tmp_path / "posts.txt").write_bytes(b"\n".join(encoded))
    dataset = run(tmp_path / "posts.txt")
    assert [text[:11] for text in dataset.texts] == ["ok", "uno due tre"]
    assert [(r["position"], r["reason"]) for r in dataset.rejects] == [
        (2, "unreadable"),
        (4, "empty"),
    ]
    assert {row["split"] for row in dataset.corpus} == {"train", "eval"}
    assert "--encoding" in capsys.readouterr().err
    report = (dataset.folder / "report.html").read_text()
    assert "&lt;img src=x onerror=alert(1)&gt;" in report
    assert "<img" not in report


def test_filters(run, tmp_path):
    posts = [("una frase intera", "it"), ("a whole sentence", "en"), ("@ada ok 😂", "IT-it")]
    lines = [json.dumps({"text": text, "lang": tag}) for text, tag in posts]
    path = write_lines(
        tmp_path / "posts.jsonl", [*lines, '{"text": "questa non ha nessuna lingua"}']
    )
    dataset = run(path, min_words=2, keep_languages="it,fr")
    assert dataset.texts == ["questa non ha nessuna lingua", "una frase intera"]
    assert dataset.manifest["counts"]["dropped"] == {"language": 1, "too_short": 1}


@pytest.mark.parametrize("long_text", ["split", "truncate", "drop"])
def test_long_texts(run, tmp_path, long_text):
    book = " ".join(f"{sentence} ." for sentence in made_up(40, shortest=3, longest=6))
    path = write_lines(tmp_path / "posts.txt", [book, "il treno"])
    dataset = run(path, long_text=long_text, max_seq_length=64, eval_fraction=0)
    ids, short = dataset.encode([book, "il treno"])
    parts = [post for post in dataset.posts("train") if post != short]
    counts = dataset.manifest["counts"]
    if long_text == "split":
        parts.sort(key=lambda part: str(ids).index(str(part)[1:-1]))
        assert [index for part in parts for index in part] == ids
        assert {part[-1] for part in parts} == {ids[-1]}
        assert counts["changed"] == {"split": 1}
    elif long_text == "truncate":
        assert (parts, counts["changed"]) == ([ids[:62]], {"truncated": 1})
    else:
        assert (parts, counts["dropped"]) == ([], {"too_long": 1})


def test_continuous_characters_keep_the_text_and_hold_out_its_end(run, tmp_path):
    text = "Una riga.\n\n  Un'altra riga.\nUna riga.\n" * 10
    (tmp_path / "book.txt").write_text(text)
    flags = {"profile": "none", "tokenizer": "char", "layout": "continuous", "eval_fraction": 0.1}
    dataset = run(tmp_path / "book.txt", preprocessing=None, max_seq_length=16, **flags)
    vocabulary = json.loads((dataset.folder / "preprocessing" / "tokenizer.json").read_text())
    letters = {index: letter for letter, index in vocabulary["model"]["vocab"].items()}
    train, held = (
        "".join(letters[i] for row in read_features(dataset.paths(kind))["input_ids"] for i in row)
        for kind in ("train", "eval")
    )
    assert (train + held, len(held)) == (text, len(text) // 10)


def test_a_run_that_keeps_nothing_fails_with_its_counts(run, tmp_path):
    with pytest.raises(UserError, match=r"2 read, 0 kept, 2 dropped \(2 empty\)"):
        run(write_jsonl(tmp_path / "posts.jsonl", ["", " "]))
    assert [path for path in (tmp_path / "data").rglob("*") if path.is_file()] == []


def test_a_file_that_is_mostly_unreadable_fails(run, tmp_path):
    (tmp_path / "posts.txt").write_bytes("perché no\n".encode("latin-1") * 11)
    with pytest.raises(UserError, match=r"posts\.txt.*--encoding"):
        run(tmp_path / "posts.txt")
    assert run(tmp_path / "posts.txt", encoding="latin-1").texts == ["perché no"]


def test_a_published_vocabulary_gains_placeholders_and_emoji(run, tmp_path):
    pieces = [
        "[PAD]",
        *(f"[unused{n}]" for n in range(13)),
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "a",
    ]
    vocab = write_lines(tmp_path / "vocab.txt", pieces)
    path = write_lines(tmp_path / "in.txt", ["@ada a" + " 👩🏽‍💻" * 5 + " 🫠"])
    dataset = run(path, preprocessing=None, tokenizer=vocab, language="none")
    stored = (dataset.folder / "preprocessing" / "vocab.txt").read_text().splitlines()
    assert stored[13:] == pieces[13:]
    assert [stored[i] for i in dataset.posts("train")[0]] == [
        "<user>",
        "a",
        *["👩🏽‍💻"] * 5,
        "[UNK]",
    ]


@pytest.mark.extended
def test_a_csv_whose_only_record_is_a_book(sample_dataset, tmp_path):
    peaks = {}
    for name, sentences in ("leaflet", 100), ("book", 75_000):
        text = " ".join(f"{sentence} ." for sentence in made_up(sentences))
        path = write_lines(tmp_path / f"{name}.csv", ["title,text", f'{name},"{text}"'])
        flags = [f"--input={path}", f"--output={tmp_path / name}", "--direct_num_workers=1"]
        flags.append(f"--preprocessing={sample_dataset.folder}")
        command = harness.python("beam_pipelines.prepare", *flags)
        peaks[name] = harness.measure(command, log=tmp_path / f"{name}.log").peak_gigabytes
    dataset = Outputs(tmp_path / "book")
    ids = dataset.encode(text)
    assert len(ids) > 1_500_000
    assert sorted(index for part in dataset.posts("train") for index in part) == sorted(ids)
    said = (tmp_path / "book.log").read_text()
    assert "Texts longer than a row: 1, split" in said and "warning" not in said.lower()
    print(f"{len(ids):,} tokens, {peaks} GB")
    assert peaks["book"] - peaks["leaflet"] < 0.4


@pytest.mark.extended
def test_the_statistics_do_not_follow_the_workers_when_authors_are_forgotten(
    run, tmp_path, monkeypatch
):
    monkeypatch.setattr(read, "_TASK_BYTES", 2000)
    monkeypatch.setattr(records, "_SUMMED_AT_ONCE", 4)
    monkeypatch.setattr(statistics, "_MAX_ENTRIES", 10)
    authors = random.Random(0).choices(range(40), k=400)
    pairs = zip(made_up(400), authors, strict=True)
    posts = [json.dumps({"text": post, "author": f"user{author}"}) for post, author in pairs]
    path, found = write_lines(tmp_path / "in.jsonl", posts), []
    for workers in (1, 3):  # Threads, so that they see the limits above.
        flags = [f"--direct_num_workers={workers}", "--direct_running_mode=multi_threading"]
        dataset = run(path, output=f"by-{workers}", beam_args=flags)
        assert len(dataset.paths("corpus")) > 4
        [file] = dataset.paths("statistics")
        found.append(statistics.Statistics.from_bytes(file.read_bytes()))
    assert (len(found[0].authors), found[0].lengths.sum()) == (10, len(dataset.texts))
    assert found[0].to_bytes() == found[1].to_bytes()
