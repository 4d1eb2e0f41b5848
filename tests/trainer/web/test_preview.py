"""The Prepare tab previews the first posts, and the pickers offer their columns."""

import json
import shutil

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers

from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.errors import UserError
from beam_pipelines.normalize import NormalizeOptions, normalize
from tests.trainer.web import stand_ins
from trainer.web import views
from trainer.web.preview import column_names, preview


def preview_of(*paths, **flags):
    return preview(PrepareOptions(input=list(map(str, paths)), output="unused", **flags))


def test_the_preview_normalizes_as_the_command_does(tmp_path):
    posts = ["@ada guarda https://example.org #ForzaRoma", "Che BELLO :D"]
    (path := tmp_path / "a.csv").write_text("n;testo\n1;{}\n2;{}\n".format(*posts))
    samples = preview_of(path, language="none").rows
    assert [each.raw for each in samples] == posts
    expected = list(normalize(NormalizeOptions(language="none"), posts))
    assert [each.normalized for each in samples] == expected
    assert ["".join(each.pieces).replace("▁", " ").strip() for each in samples] == expected


def test_the_preview_of_a_book_is_its_start_and_names_a_wrong_encoding(tmp_path):
    (path := tmp_path / "book.txt").write_text("Ab\n" * 100_000)
    [sample] = preview_of(path, profile="none", layout="continuous", tokenizer="char").rows
    assert sample.pieces == [*"Ab\n" * 100, "…"]
    path.write_bytes("perché\nno\n".encode("cp1252"))
    shown = views.render("preview", preview=preview_of(path, profile="none"))
    assert "Record 1 of book.txt will be left out: not valid utf-8" in shown


@pytest.mark.parametrize("packing", ["zip", "gztar"])
def test_the_preview_reads_an_archive_beside_another_file(tmp_path, packing):
    stand_ins.write(tmp_path, {"in/README.md": b"a note", "in/a.csv": b"id,text\n1,uno\n2,due\n"})
    archive = shutil.make_archive(tmp_path / "posts", packing, tmp_path / "in")
    (other := tmp_path / "b.jsonl").write_text('{"body": "tre"}\n')
    found = preview_of(archive, other, profile="none", tokenizer="char")
    assert [each.raw for each in found.rows] == ["uno", "tre", "due"]
    assert column_names([archive, other]) == ["id", "text", "body"]


def test_the_preview_asks_for_a_time_column_where_the_command_would(tmp_path):
    (path := tmp_path / "a.csv").write_text("date,text\n01/02/2024,uno\n03/04/2024,due\n")
    with pytest.raises(UserError) as refusal:
        preview_of(path, profile="none", tokenizer="char")
    assert "choose its “Date order”, or" in views.notice(str(refusal.value), "refusal")
    assert len(preview_of(path, profile="none", tokenizer="char", time_field=":dmy").rows) == 2
    assert column_names([path]) == ["date", "text"]


def test_the_preview_leaves_out_other_languages(tmp_path):
    (path := tmp_path / "a.csv").write_text("lang,text\nen,one\nit,due\nfr,trois\n")
    found = preview_of(path, profile="none", tokenizer="char", keep_languages="it")
    assert [each.raw for each in found.rows] == ["due"]
    assert "2 of the first 3 posts are in other" in views.render("preview", preview=found)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx", "parquet"])
def test_columns_are_offered_for_every_kind_of_table(tmp_path, suffix):
    names, path = ["id", "l'umore 2", "scritto da: x"], tmp_path / f"table.{suffix}"
    rows = [[n, "bene" if n % 2 else "male", f"il post numero {n} di oggi"] for n in range(5)]
    records = [dict(zip(names, row, strict=True)) for row in rows]
    if suffix == "csv":
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in [names, *rows]))
    elif suffix == "jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif suffix == "parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(records), path)
    else:
        book = openpyxl.Workbook()
        for row in [names, *rows]:
            book.active.append(row)
        book.save(path)
    assert column_names([path]) == names


def test_plain_text_has_no_columns(tmp_path):
    (path := tmp_path / "posts.txt").write_text("ciao, come va\nbene grazie\n")
    assert column_names([path]) == []


def test_the_columns_of_a_table_with_no_header_are_numbered(tmp_path):
    (path := tmp_path / "a.csv").write_text("ciao a tutti voi,pos\nche brutta giornata,neg\n" * 2)
    assert column_names([path]) == ["1", "2"]
    path.write_text("chi,cosa\nanna,ciao a tutti voi\nluca,che brutta giornata\n")
    assert column_names([path]) == ["chi", "cosa", "1", "2"]  # Only its owner can tell.


def test_byte_level_tokens_are_shown_as_the_text_they_stand_for(tmp_path):
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(
        ["un caffè"] * 3, special_tokens=["<|endoftext|>"], show_progress=False
    )
    learner.save(tokenizer := str(tmp_path / "tokenizer.json"))
    (path := tmp_path / "posts.txt").write_text("un caffè", "utf-8")
    [sample] = preview_of(path, profile="none", tokenizer=tokenizer).rows
    assert sample.pieces == ["un", "▁caffè"]
