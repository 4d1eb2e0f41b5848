import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from beam_pipelines.errors import UserError
from tests.trainer.workflows.shares.pile import CLASSES, filled, labelled_rows, read_csv, write_csv
from trainer.estimate import EstimateOptions, estimate
from trainer.sample import SampleOptions, sample

ROWS = labelled_rows()


@pytest.fixture(scope="module")
def sheet(tmp_path_factory):
    """The rows of a filled sheet."""
    folder = tmp_path_factory.mktemp("sheet")
    posts = write_csv(folder / "labelled.csv", ROWS)
    sample(SampleOptions(input=posts, output=folder / "sheet.csv", size=150))
    return filled(folder / "sheet.csv", ROWS)


@pytest.fixture
def run(tmp_path):
    def run(*sheets, rows=ROWS, **flags):
        paths = [
            write_csv(tmp_path / f"sheet{index}.csv", each) if isinstance(each, list) else each
            for index, each in enumerate(sheets)
        ]
        posts = write_csv(tmp_path / "labelled.csv", rows)
        return estimate(EstimateOptions(input=posts, labels=paths, **flags))

    return run


def posts_by_group(result):
    return {row["group"]: row["posts"] for row in result.table.to_pylist()}


def test_the_table_has_the_regression_estimate(run, sheet):
    result = run(sheet, by="line")
    rows = result.table.to_pylist()
    assert list(rows[0]) == ["group", "class", "share", "low", "high", "posts", "labels"]
    assert posts_by_group(result) == {"all": 600, "north": 288, "small": 12, "south": 300}
    probs = np.array([[row[f"probability_{name}"] for name in CLASSES] for row in ROWS])
    labels = np.array([[row["truth"] == name for name in CLASSES] for row in ROWS])
    drawn = np.isin([row["id"] for row in ROWS], [row["id"] for row in sheet])
    centred = probs[drawn] - probs[drawn].mean(axis=0)
    slope = min(1, (centred * labels[drawn]).sum() / (centred**2).sum())
    expected = labels[drawn].mean(axis=0) + slope * (probs.mean(axis=0) - probs[drawn].mean(axis=0))
    assert [row["share"] for row in rows[:3]] == pytest.approx(expected, abs=1e-5)
    assert all(row["low"] < row["share"] < row["high"] and row["labels"] == 150 for row in rows[:3])
    assert {row["group"] for row in rows if row["low"] is None} == {"small"}
    assert "too few for an interval" in str(result) and "would halve" in result.notes[-1]


@pytest.mark.parametrize(
    ("flags", "groups"),
    [
        ({"by": "month"}, {"2024-02": 300, "2024-03": 300}),
        ({"by": "month", "time_zone": "Asia/Dubai"}, {"2024-02": 290, "2024-03": 310}),
        ({"by": "week"}, {"2024-02-19": 60, "2024-02-26": 420, "2024-03-04": 120}),
    ],
)
def test_periods(run, sheet, flags, groups):
    assert posts_by_group(run(sheet, **flags)) == {"all": 600} | groups


def test_rows_that_are_no_posts_and_repeated_ids_are_not_counted(run, sheet):
    blank = dict.fromkeys(ROWS[0], "") | {"id": "x:1", "skipped": "not_public"}
    result = run(sheet, rows=[*ROWS, blank, *ROWS[:40]])
    assert result.table == run(sheet).table
    assert "600 posts" in result.notes[0] and "40 with an id that another" in result.notes[0]


def test_a_labelled_table_needs_no_texts(run, sheet):
    rows = [{name: cell for name, cell in row.items() if name != "text"} for row in ROWS]
    assert run(sheet, rows=rows).table == run(sheet).table


def as_saved_in_europe(sheet, path):
    rows = [row | {"chance": row["chance"].replace(".", ",")} for row in sheet]
    saved = write_csv(path.with_suffix(".csv"), rows, "cp1252", ";")
    return f"{saved}::encoding=cp1252"


def as_workbook(sheet, path):
    book = openpyxl.Workbook()
    book.active.append(["ID", "Text", "Chance", "Label", "my notes"])
    for row in sheet:
        book.active.append([float(row["id"][:15] + "000"), row["text"], 0.25, row["label"], "?"])
    book.save(path.with_suffix(".xlsx"))
    return path.with_suffix(".xlsx")


SAVINGS = {
    "reordered": lambda sheet, _: sorted(sheet, key=lambda row: row["label"]),
    "other letter case": lambda sheet, _: [
        row | {"label": (str.upper, str.title, " {} ".format)[index % 3](row["label"])}
        for index, row in enumerate(sheet)
    ],
    "ids rounded": lambda sheet, _: [row | {"id": f"{int(row['id']):.5E}"} for row in sheet],
    "ids rounded, and texts lost": lambda sheet, _: [
        row | {"id": "5.7E+17", "text": "??", "post_id": f"'{row['id']}"} for row in sheet
    ],
    "chances as percentages": lambda sheet, _: [row | {"chance": "25%"} for row in sheet],
    "texts run as formulas": lambda sheet, _: (
        [row | {"text": "#NAME?"} for row in sheet[:5]] + sheet[5:]
    ),
    "no texts": lambda sheet, _: [{k: v for k, v in row.items() if k != "text"} for row in sheet],
    "semicolons and Windows-1252": as_saved_in_europe,
    "a workbook": as_workbook,
}


def test_a_sheet_says_how_it_was_read_and_no_encoding_is_guessed(run, sheet, tmp_path, capsys):
    run(sheet)
    assert "id from 'id', label from 'label'." in capsys.readouterr().err
    rows = [row | {"text": "perché"} for row in sheet]
    with pytest.raises(UserError, match=r"saved.csv::encoding=cp1252"):
        run(write_csv(tmp_path / "saved.csv", rows, "cp1252", ";"))


@pytest.mark.parametrize("how", SAVINGS)
def test_a_sheet_gives_the_same_shares_however_it_was_saved(run, sheet, tmp_path, how):
    assert run(SAVINGS[how](sheet, tmp_path / "saved")).table == run(sheet).table


def test_unlabelled_rows_are_left_out_and_named(run, sheet):
    blanks = [row | {"label": ("", "NA")[index % 2]} for index, row in enumerate(sheet[100:])]
    result = run(sheet[:100] + blanks)
    assert result.table == run(sheet[:100]).table and result.table["labels"][0].as_py() == 100
    assert any("50 drawn posts have no label" in note for note in result.notes)


def test_coders_copies_count_once_by_their_majority(run, sheet):
    careless = [row | {"label": "neutral"} for row in sheet]
    result = run(careless, sheet, sheet[::-1])
    assert result.table == run(sheet).table
    assert any("Krippendorff" in note for note in result.notes)
    assert run(careless, sheet).table["labels"][0].as_py() == 150


def test_picked_and_learnt_posts_are_never_a_random_sample(run, sheet):
    drawn = {row["id"] for row in sheet}
    others = [row for row in ROWS if row["id"] not in drawn and row["truth"] == "positive"]
    picked = [
        sheet[0] | {"id": r["id"], "text": r["text"], "chance": "", "label": r["truth"]}
        for r in others
    ]
    assert run(picked, sheet).groups["all"].shares == pytest.approx(run(sheet).groups["all"].shares)
    with pytest.raises(UserError, match=r"picked ones.*No label is left"):
        run(picked)
    with pytest.raises(UserError, match=r"150 labelled posts trained the model.*--cross_fitted"):
        run(sheet, rows=[row | {"trained_on": row["id"] in drawn} for row in ROWS])


def test_without_a_model_the_labels_stand_alone(run, sheet):
    result = run(sheet, rows=[{"id": row["id"], "text": row["text"]} for row in ROWS])
    counts = Counter(row["label"] for row in sheet)
    assert result.classes == CLASSES
    assert result.groups["all"].shares == pytest.approx([counts[name] / 150 for name in CLASSES])


def test_a_class_that_the_model_lacks_gets_a_share(run, sheet):
    result = run([row | {"label": "spam"} for row in sheet[:15]] + sheet[15:])
    assert result.classes == (*CLASSES, "spam")
    assert result.groups["all"].shares[-1] == pytest.approx(0.1)


def test_one_of_several_label_columns(run, sheet):
    def widened(row):
        row = {k.replace("probability", "probability_mood"): v for k, v in row.items()}
        irony = {"label_irony": "0", "probability_irony_0": 0.9, "probability_irony_1": 0.1}
        return row | {"label_mood": row["label"]} | irony

    rows = list(map(widened, ROWS))
    with pytest.raises(UserError, match="--label_field: mood, irony"):
        run(sheet, rows=rows)
    assert run(sheet, rows=rows, label_field="mood").table == run(sheet).table


def test_of_a_table_that_was_labelled_twice_the_later_answers_count(run, sheet):
    earlier = {
        "label": "no",
        "probability_no": 1,
        "trained_on": "true",
        "truncated": 0,
        "skipped": "",
    }
    rows = [
        {"id": row["id"], "text": row["text"]}
        | earlier
        | {f"predicted_{k}" if k in earlier else k: row[k] for k in list(row)[5:]}
        for row in ROWS
    ]
    assert run(sheet, rows=rows).table == run(sheet).table


def test_several_labels_for_a_post(run, sheet):
    rows = [
        {"id": row["id"], "text": row["text"], "probability_joy": 0.9, "probability_fear": 0.6}
        for row in ROWS
    ]
    cells = ["joy, fear", '["Joy"]', "none"]
    result = run([row | {"label": cells[n % 3]} for n, row in enumerate(sheet)], rows=rows)
    assert result.groups["all"].shares == pytest.approx([2 / 3, 1 / 3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": ""}, "No post has a label"),
        ({"label": "1"}, "No label is one of the model's classes"),
        ({"chance": "0.00"}, r"sheet0.csv:2 has the chance '0.00'"),
        ({"id": "elsewhere"}, "do not name its posts"),
        ({"text": "words of some other post"}, "do not name its posts"),
    ],
)
def test_a_sheet_that_cannot_be_right_is_refused(run, sheet, change, message):
    with pytest.raises(UserError, match=message):
        run([row | change for row in sheet])


def test_a_misspelt_label_is_refused_by_its_row(run, sheet):
    with pytest.raises(UserError, match=r"sheet0.csv:2 .*'negatve'.*misspelling of 'negative'"):
        run([sheet[0] | {"label": "negatve"}, *sheet[1:]])


def test_the_table_and_the_figure_replace_only_their_like(run, sheet, tmp_path):
    for _ in range(2):
        run(sheet, output=tmp_path / "shares.csv")
    assert [row["class"] for row in read_csv(tmp_path / "shares.csv")] == list(CLASSES)
    assert (tmp_path / "shares.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "shares.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "paper.pdf").write_text("years of work")
    for name in ("paper.csv", "sheet0.csv", "labelled.csv"):
        with pytest.raises(UserError, match="is no earlier estimate"):
            run(sheet, output=tmp_path / name)


@pytest.mark.parametrize(("by", "shown"), [("line", "$\\oops$ &lt;b&gt; (n = "), ("day", "by day")])
def test_the_figure_shows_names_as_text(run, sheet, by, shown):
    rows = [row | {"line": row["line"].replace("north", "$\\oops$ <b>")} for row in ROWS]
    assert shown in run(sheet, rows=rows, by=by).figure("svg").decode()


@pytest.mark.extended
def test_the_commands_need_no_tensorflow(tmp_path):
    def command(name, *flags):
        line = [sys.executable, "-X", "importtime", "-m", f"trainer.{name}", *flags]
        done = subprocess.run(line, capture_output=True, text=True, cwd=Path(__file__).parents[4])
        assert done.returncode == 0 and " tensorflow\n" not in done.stderr
        return done.stdout

    posts, sheet = write_csv(tmp_path / "labelled.csv", ROWS), tmp_path / "sheet.csv"
    command("sample", f"--input={posts}", f"--output={sheet}")
    write_csv(sheet, filled(sheet, ROWS))
    assert "all: 600 posts, 300 labels" in command(
        "estimate", f"--input={posts}", f"--labels={sheet}"
    )
