"""rondine-predict --input, into a table or onto standard output."""

import csv
import datetime
import gzip
import io
import json
import shutil
import signal
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from unittest import mock

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.base.files import Folder, read_file
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.core.options.preprocessing import settle_preprocessing
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.write_table import write_table
from beam_pipelines.core.tokenizers.building import from_wordpiece
from beam_pipelines.errors import UserError
from tests.trainer import toys
from tests.trainer.prediction.support import label
from trainer import predict as command
from trainer.exchange.export import exported_files
from trainer.exchange.opening import open_pretrained
from trainer.predict import PredictOptions, predict
from trainer.prediction import loaded_model
from trainer.prediction.options import ModelOptions
from trainer.workflows import predicting

ROWS = [
    {"id": "1700000000000000001", "text": '"gol palla,\ngol" 😍', "zip": "00184"},
    {"id": "1700000000000000002", "text": "", "zip": "-1"},
    {"id": "1700000000000000003", "text": "@x pasta  pane pizza pasta pane pizza ", "zip": "=1+1"},
]
ADDED = ["label", *(f"probability_{x}" for x in sorted(topic[0] for topic in toys.TOPICS))]


def save(path, rows=ROWS):
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for cells in [["Export of May"], [], list(rows[0]), *(list(row.values()) for row in rows)]:
            book.active.append(cells)
        book.active["C6"].data_type = "s"
        book.active.insert_cols(1)
        book.create_sheet("Notes").append(["Collected in May"])
        book.save(path)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    else:
        toys.write_table(path, rows)
    return path


@pytest.mark.parametrize("source", ["a.csv", "a.xlsx", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize("output", ["b.parquet", "b.jsonl"])
def test_every_row_and_column_stays_as_it_was(model, tmp_path, capsys, source, output):
    rows = label(save(tmp_path / source), tmp_path / output)
    assert list(rows[0]) == [*ROWS[0], *ADDED, "trained_on", "truncated", "skipped"]
    assert [{name: row[name] for name in ROWS[0]} for row in rows] == ROWS
    answers = [(row["label"], row["skipped"]) for row in rows]
    assert answers == [("gol", None), (None, "no_text"), ("pasta", None)]
    expected = model([ROWS[2]["text"]])[0].probabilities["pasta"]
    assert rows[2]["probability_pasta"] == pytest.approx(expected, abs=1e-6)
    summary = capsys.readouterr().err
    assert "1 no text.\nlabel, by the model's count:\n   50.0%  gol (1)" in summary
    assert summary.endswith("run rondine-estimate.\n")


def test_a_formula_stays_text_in_a_csv_file(model, tmp_path, bucket):
    rows = label(save(tmp_path / "a.csv"), f"{bucket}/b.csv")
    assert [row["zip"] for row in rows] == ["00184", "-1", "'=1+1"]
    assert [row["text"] for row in rows] == [
        ROWS[0]["text"],
        "",
        "'@x pasta  pane pizza pasta pane pizza ",
    ]
    assert [row["id"] for row in rows] == [row["id"] for row in ROWS]


@given(st.lists(st.text("=+-@\t\r\n '\",1a\u2028😍", min_size=1), min_size=1, max_size=5))
def test_any_text_comes_back_from_each_format(tmp_path_factory, texts):
    def written(suffix):
        path, table = tmp_path_factory.getbasetemp() / f"texts{suffix}", pa.table({"=x": texts})
        write_table(str(path), table.schema, [table])
        return path.read_bytes()

    rows = [{"=x": text} for text in texts]
    assert pq.read_table(io.BytesIO(written(".parquet"))).to_pylist() == rows
    assert list(map(json.loads, written(".jsonl").splitlines())) == rows
    cells = [x for (x,) in csv.reader(io.StringIO(written(".csv").decode("utf-8-sig"), newline=""))]
    for cell, text in zip(cells, ["=x", *texts], strict=True):
        assert cell in (text, f"'{text}")
        if cell.lstrip().startswith(tuple("=+-@")):
            float(cell.replace(",", "."))


def test_parquet_keeps_its_types_and_its_own_label(model, tmp_path):
    table = pa.table(
        {
            "text": pa.array(["gol", None], pa.large_string()),
            "Label": pa.array(["x", "y"]).dictionary_encode(),
            "id": pa.array([2**64 - 1, None], pa.uint64()),
            "at": pa.array([datetime.datetime(2024, 5, 1), None], pa.timestamp("us", "UTC")),
            "paid": [Decimal("1.10"), None],
            "user": [{"tags": ["a"]}, None],
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")
    assert label(tmp_path / "a.parquet", tmp_path / "b.parquet")[0]["predicted_label"] == "gol"
    assert pq.read_table(tmp_path / "b.parquet", columns=table.column_names) == pq.read_table(
        tmp_path / "a.parquet"
    )
    first = label(tmp_path / "a.parquet", tmp_path / "b.jsonl")[0]
    assert (first["id"], first["at"], first["paid"]) == (
        2**64 - 1,
        "2024-05-01T00:00:00+00:00",
        "1.10",
    )


@pytest.mark.extended  # A TPU VM has no pandas.
def test_pandas_reads_back_its_index_and_long_ids_beside_empty_cells(model, tmp_path):
    pd = pytest.importorskip("pandas")
    ids = pd.array([1700000000000000001, None], "Int64")
    level = pd.Categorical(["high", "low"], ["low", "high"], ordered=True)
    frame = pd.DataFrame({"text": ["gol", "sole"], "reply_to": ids, "level": level}, index=[9, 4])
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for source in ("a.jsonl", "a.parquet"):
        label(tmp_path / source, tmp_path / "b.parquet")
        found = pd.read_parquet(tmp_path / "b.parquet")
        assert found["reply_to"].tolist() == [1700000000000000001, pd.NA]
    assert found["label"].to_dict() == {9: "gol", 4: "sole"}
    assert found["level"].tolist() == ["high", "low"] and not found["level"].cat.ordered


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet_loses_no_column_for_its_name_or_for_being_packed(model, tmp_path, pack):
    pq.write_table(pa.table([["gol"], [1], [2]], ["text", "n", "n"]), content := io.BytesIO())
    (tmp_path / "a.parquet").write_bytes(pack(content.getvalue()))
    (row,) = label(tmp_path / "a.parquet", tmp_path / "b.jsonl")
    assert list(row.items())[:4] == [("text", "gol"), ("n", 1), ("n_3", 2), ("label", "gol")]


def test_a_folder_gives_all_its_columns_and_keeps_what_is_no_post(model, tmp_path):
    (folder := tmp_path / "posts").mkdir()
    lines = [
        '{"id": 1700000000000000001, "text": "gol", "n": 1, "big": 123456789012345678901234}',
        '{"delete": {"status": {"id_str": "7"}}}',
        '{"id": 3, "text": "sole", "n": 0.5, "late": [1]}',
        '{"id": 4, "text": "a" b}',
    ]
    (folder / "a.jsonl").write_text("\n".join(lines))
    (folder / "b.txt").write_text("pasta\n")
    (folder / "README.md").write_text("Not posts.")
    for source in (folder, f"{folder}/[ab].*"):
        rows = label(source, tmp_path / "b.parquet")
        assert [row["label"] for row in rows] == ["gol", None, "sole", None, "pasta"]
    assert [row["id"] for row in rows] == [1700000000000000001, None, 3, None, None]
    assert (rows[0]["big"], rows[2]["late"], rows[2]["n"]) == (
        "123456789012345678901234",
        "[1]",
        0.5,
    )
    assert rows[1]["skipped"] == "delete_notice" and rows[3]["skipped"].startswith("unreadable")
    assert (rows[3]["raw_record"], rows[4]["source_file"]) == (lines[3], f"{folder}/b.txt")


def filled(row):
    return {name: cell for name, cell in row.items() if cell not in (None, "")}


@pytest.mark.parametrize("source", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_private_message_is_a_blank_row(model, tmp_path, source):
    rows = [
        {"id": "1", "text": "gol", "visibility": "public", "to": "all"},
        {"id": "2", "text": "pasta secret", "visibility": "direct", "to": "friend"},
    ]
    public, private = label(save(tmp_path / source, rows), tmp_path / "b.jsonl")
    assert (public["to"], public["label"]) == ("all", "gol")
    assert filled(private) == {"truncated": False, "skipped": "not_public"}


def tweet(number, text, account="10", **more):
    user = {"id_str": account, "screen_name": f"account{account}"}
    return {"id_str": str(number), "full_text": text, "user": user, **more}


@pytest.mark.parametrize("output", ["out.csv", "out.parquet", None])
def test_what_a_notice_deletes_is_a_blank_row(model, tmp_path, monkeypatch, capsys, output):
    monkeypatch.chdir(tmp_path)
    deleted, of_closed_account = tweet(1, "pasta secret"), tweet(2, "sole secret", account="11")
    records = {
        "a.jsonl": [
            deleted,
            tweet(3, "RT @account10: pasta secret", "12", retweeted_status=deleted),
            tweet(4, "RT @account11: sole secret", "12", retweeted_status=of_closed_account),
            of_closed_account,
            tweet(6, "Vero! RT @account10: pasta secret", "13"),
            tweet(5, "gol"),
        ],
        "b.jsonl": [{"delete": {"status": {"id_str": "1"}}}, {"user_delete": {"id": 11}}],
    }
    Path("in").mkdir()
    for name, lines in records.items():
        Path("in", name).write_text("\n".join(map(json.dumps, lines)))
    if output:
        rows = label("in", output)
        assert [row["skipped"] or None for row in rows] == [
            *["removed"] * 5,
            None,
            *["delete_notice"] * 2,
        ]
        assert filled(rows[0]).keys() == {"truncated", "skipped", "source_file"}
    else:
        assert toys.run(command, "--model_dir=m", "--input=in") == 0
        rows = capsys.readouterr()
    assert "gol" in str(rows) and "secret" not in str(rows)


def test_only_the_last_version_of_an_edited_post_is_labelled(model, tmp_path):
    def frame(operation, text, time):
        record = {"$type": "app.bsky.feed.post", "text": text, "createdAt": "2025-01-01T00:00:00Z"}
        commit = {"collection": record["$type"], "rkey": "k", "record": record}
        commit["operation"] = operation
        return json.dumps({"did": "did:plc:a", "kind": "commit", "time_us": time, "commit": commit})

    frames = [
        frame("create", "gol secret", 1735689600000000),
        frame("update", "gol", 1735689700000000),
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(frames))
    rows = label(tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    assert [(row["label"], row["skipped"]) for row in rows] == [(None, "edited"), ("gol", None)]
    assert "secret" not in str(rows)


@pytest.mark.parametrize("part", ["", "corpus", "corpus/*.parquet"])
def test_a_dataset_gives_its_corpus(model, tmp_path, part):
    dataset = shutil.copytree(toys.ROOT / "tests/released/format-1/dataset", tmp_path / "data")
    rows = label(dataset / part, tmp_path / "b.parquet")
    assert sorted(row["id"] for row in rows) == sorted(
        pq.read_table(dataset / "corpus")["id"].to_pylist()
    )
    with pytest.raises(UserError, match="inside the dataset"):
        label(dataset / part, dataset / "corpus" / "b.parquet")


def test_a_damaged_record_that_a_notice_deletes_is_a_blank_row(model, tmp_path):
    lines = [json.dumps(tweet(number, "gol")) for number in range(10, 40)]
    lines += ['{"id": 7, "text": "a "secret" one"}', '{"id": 8, "text": "an "open" one"}']
    lines.append('{"delete": {"status": {"id_str": "7"}}}')
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    rows = label(tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    assert rows[30]["skipped"] == "removed" and "secret" not in str(rows)
    assert rows[31]["raw_record"] == lines[31]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_run_that_is_told_to_stop_leaves_no_draft(model, tmp_path, number):
    source = save(tmp_path / "a.csv")
    before = signal.signal(number, lambda *_: pytest.fail("The process would have died."))
    try:
        with mock.patch.object(model.predictor, "predict", lambda _: signal.raise_signal(number)):
            flags = ["--model_dir=m", f"--input={source}", f"--output={tmp_path}/b.csv"]
            assert toys.run(command, *flags) == 128 + number
    finally:
        signal.signal(number, before)
    assert list(tmp_path.iterdir()) == [source]


def with_profile(source, profile, lowercase, pieces=toys.PIECES):
    settings, tokenizer = NormalizerSettings(profile, "none", lowercase), from_wordpiece(pieces)
    return replace(source, preprocessing=Preprocessing(settings, Lexicon(), tokenizer))


@pytest.mark.parametrize(
    ("own", "applied", "read"),
    [
        (("social", True), ("social", True), "A 12"),
        (("social", True), ("none", False), "a <number>"),
        (("light", True), ("light", False), "a 12"),
    ],
)
def test_a_corpus_is_normalized_only_as_far_as_it_still_needs(loaded, capsys, own, applied, read):
    source = with_profile(loaded.predictor.pretrained, *own)
    settings = NormalizerSettings(applied[0], "it", applied[1])
    assert predicting.for_normalized_texts(source, settings).preprocessing.normalize("A 12") == read
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("own", "applied", "message"),
    [
        (("light", False), ("social", True), "the social profile, where the model has light"),
        (("social", True), ("light", True), "the light profile, where the model has social"),
        (("light", False), ("light", True), "are lower-cased"),
        (("social", True), ("social", False), "are cased"),
    ],
)
def test_a_corpus_that_was_normalized_otherwise_is_refused(loaded, own, applied, message):
    source = with_profile(loaded.predictor.pretrained, *own, [*toys.PIECES, *"AEIOSTaeiost"])
    with pytest.raises(UserError, match=f"{message}.*raw posts"):
        predicting.for_normalized_texts(source, NormalizerSettings(applied[0], "it", applied[1]))


def test_a_dataset_that_was_prepared_for_a_published_model_suits_it(trained, tmp_path, capsys):
    published = tmp_path / "published"
    source = open_pretrained(str(trained))
    source = replace(source, preprocessing=Preprocessing.plain(toys.TOKENIZER))
    for name, content in exported_files(source).items():
        if not name.startswith("preprocessing/"):
            Folder.at(str(published)).write(name, content)
    plan = settle_preprocessing(PrepareOptions(output="data", base_model=published))
    assert (plan.normalizer.profile, plan.normalizer.lowercase) == ("light", True)
    model = predicting.load_folder(str(published), ModelOptions(embed=True), None, plan.normalizer)
    assert model(["gol palla"])[0].embedding and not capsys.readouterr().err


def test_a_repeated_text_is_computed_once(model, tmp_path):
    (tmp_path / "a.txt").write_text("gol\ngol\nsole\npasta\ngol\nsole\n")
    with mock.patch.object(model.predictor, "predict", wraps=model.predictor.predict) as answer:
        rows = label(tmp_path / "a.txt", tmp_path / "b.jsonl")
    assert [text for call in answer.call_args_list for text in call.args[0]] == [
        "gol",
        "sole",
        "pasta",
    ]
    assert [row["label"] for row in rows] == [row["text"] for row in rows]


def test_old_answers_are_forgotten_to_bound_the_memory(model, tmp_path, monkeypatch):
    monkeypatch.setattr(loaded_model, "_CACHE_BYTES", 2000)
    others = [f"sole {'mare ' * count}" for count in range(9)]
    (tmp_path / "a.txt").write_text("\n".join(["gol", *others, "gol"]))
    with mock.patch.object(model.predictor, "predict", wraps=model.predictor.predict) as answer:
        label(tmp_path / "a.txt", tmp_path / "b.jsonl")
    assert [text for call in answer.call_args_list for text in call.args[0]].count("gol") == 2


def test_a_post_without_an_id_gets_the_one_that_prepare_gives_it(
    model, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (folder := Path("in/sub")).mkdir(parents=True)
    (folder / "t.csv").write_text("text,likes\ngol palla,1\nsole mare,2\n")
    expected = ["t.csv:2", "t.csv:3"]
    assert [row["id"] for row in label(folder, "b.parquet")] == expected
    assert [x.id for x in predict(PredictOptions(model_dir="m", input=folder))] == expected
    toys.run(command, "--model_dir=m", "--input=in", "--json")
    printed = map(json.loads, capsys.readouterr().out.splitlines())
    assert [row["id"] for row in printed] == ["sub/t.csv:2", "sub/t.csv:3"]

    (folder / "t.csv").write_text("Tweet ID,text\n7,gol palla\n")
    assert not {"id", "post_id"} & label(folder, "b.parquet")[0].keys()

    (folder / "u.csv").write_text("text\nsole mare\n")
    assert [row["post_id"] for row in label(folder, "b.parquet")] == ["7", "u.csv:2"]
    (folder / "u.csv").write_text("id,text\n8,sole mare\n")
    assert [row["post_id"] for row in label(folder, "b2.parquet")] == ["7", "8"]


def test_an_input_or_an_earlier_table_is_never_spoilt(model, tmp_path):
    source, output = save(tmp_path / "a.csv"), tmp_path / "b.csv"
    (tmp_path / "link.csv").symlink_to(source)
    output.write_text("text\nearlier\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for given_input, given_output in [
        (source, source),
        (source, tmp_path / "link.csv"),
        (tmp_path, output),
    ]:
        with pytest.raises(UserError, match="is a file of --input"):
            label(given_input, given_output)
    with pytest.raises(UserError, match="must end in"):
        label(source, tmp_path / "b.xlsx")
    with (
        mock.patch.object(
            model.predictor, "predict", side_effect=[model.predict(["gol"]), KeyboardInterrupt]
        ),
        pytest.raises(KeyboardInterrupt),
    ):
        label(source, output)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("earlier", ["b.csv", "b.jsonl", "b.parquet"])
@pytest.mark.parametrize("source", ["a.csv", "tweets.jsonl"])
def test_an_earlier_labelled_table_in_the_input_folder_is_passed_over(
    model, tmp_path, capsys, source, earlier
):
    rows = ROWS if source == "a.csv" else [tweet(1, "gol", truncated=False)]
    save(tmp_path / source, rows)
    first = label(tmp_path, tmp_path / earlier)
    assert label(tmp_path, tmp_path / earlier) == first
    assert f"Passed over 1: {earlier} (a labelled table)." in capsys.readouterr().err
    assert len(label(tmp_path / earlier, tmp_path / "again.csv")) == len(rows)
    assert len(label(tmp_path, tmp_path / "c.csv")) == len(rows)


def test_a_file_that_exists_is_replaced_only_with_overwrite(model, tmp_path, bucket):
    source = save(tmp_path / "a.csv")
    for output in (str(tmp_path / "b.csv"), f"{bucket}/b.csv"):
        write_table(output, pa.schema({"corrected": pa.string()}), [])
        with pytest.raises(UserError, match=r"exists already.*--overwrite"):
            predict(PredictOptions(model_dir="m", input=source, output=output))
        assert b"corrected" in read_file(output)
        assert len(label(source, output, overwrite=True)) == len(ROWS)


def test_a_file_that_appears_during_the_run_is_not_replaced(model, tmp_path):
    def answer(texts, real=model.predictor.predict):
        (tmp_path / "b.csv").write_text("mine")
        return real(texts)

    with mock.patch.object(model.predictor, "predict", answer), pytest.raises(UserError):
        label(save(tmp_path / "a.csv"), tmp_path / "b.csv", overwrite=False)
    assert (tmp_path / "b.csv").read_text() == "mine"


def test_another_encoding_fails_as_it_does_in_prepare(model, tmp_path):
    (tmp_path / "a.csv").write_bytes(("id,text\n" + "1,gol\n2,gol però\n" * 20).encode("cp1252"))
    assert "--encoding" in toys.run(command, "--model_dir=m", f"--input={tmp_path}/a.csv")
    assert label(tmp_path / "a.csv", tmp_path / "b.csv", encoding="cp1252")[1]["text"] == "gol però"


def test_plain_output_loads_as_a_table(model, tmp_path, capsys):
    texts = ['"gol', "", "sole\tmare", 'pasta" pane']
    toys.write_table(tmp_path / "a.csv", [{"text": text} for text in texts])
    toys.run(command, "--model_dir=m", f"--input={tmp_path}/a.csv")
    rows = list(csv.reader(io.StringIO(capsys.readouterr().out), delimiter="\t"))
    assert [text for _, _, text in rows] == ['"gol', "", "sole mare", 'pasta" pane']
    toys.run(command, "--model_dir=m", f"--input={tmp_path}/a.csv", "--json")
    second = json.loads(capsys.readouterr().out.splitlines()[1])
    assert (second["label"], second["skipped"]) == (None, "no_text")


def test_each_row_has_its_line_of_embedding(trained, tmp_path, capsys):
    Path(source := tmp_path / "a.csv").write_text('text\ngol palla\n""\nsole mare\n')
    toys.run(command, f"--model_dir={trained}", f"--input={source}", "--embed")
    vectors = np.loadtxt(capsys.readouterr().out.splitlines())
    assert np.isnan(vectors).all(axis=1).tolist() == [False, True, False]
    output = tmp_path / "b.parquet"
    predict(PredictOptions(model_dir=trained, input=source, output=output, embed=True))
    _, empty, last = pq.read_table(output)["embedding"].to_pylist()
    assert empty is None and last == pytest.approx(vectors[2], abs=1e-5)
    assert pq.read_schema(output).field("embedding").type == pa.list_(pa.float32())
    output = tmp_path / "b.jsonl"
    predict(PredictOptions(model_dir=trained, input=source, output=output, embed=True))
    as_text = json.loads(output.read_text().splitlines()[2])["embedding"]
    assert as_text == [round(number, 7) for number in last]


def test_several_label_columns_and_masks_have_columns_too(classifier, tmp_path):
    (source := tmp_path / "a.txt").write_text("pasta pizza pane [MASK] pane pasta pizza\n")
    for folder, output in {
        classifier.model_dir: "b.parquet",
        classifier.init_checkpoint: "c.parquet",
    }.items():
        predict(PredictOptions(model_dir=folder, input=source, output=tmp_path / output))
    (row,), (filled,) = (pq.read_table(tmp_path / f"{name}.parquet").to_pylist() for name in "bc")
    assert list(row.values())[:3] == ["pasta pizza pane [MASK] pane pasta pizza", "pasta", "1"]
    assert list(row)[1:3] == ["label_topic", "label_food"] and row["probability_food_1"] > 0.5
    assert filled["masks"][0][0]["token"] in toys.TOPICS[0]
