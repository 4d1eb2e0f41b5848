"""The Annotate tab's actions, and what they do to a sheet's file."""

import csv
import html
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from beam_pipelines.errors import UserError
from trainer.sample import SampleOptions, sample
from trainer.web.annotate_tab import Action, perform
from trainer.web.state import AppState

SHEET = "uploads/sheet.csv"
ROWS = [
    ["id", "text", "chance", "label", "guess"],
    ["'1234567890123456789", "'=1+1 <b>ciao</b>", "0,25", "", "the model's guess"],
    ["007", 'a "quoted";\r\nsecond line', "0,25", "NA", ""],
    ["c", "buona notte", "", "", ""],
]


def cells(app, path=SHEET, delimiter=";"):
    with open(app.folders.workdir / path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


@pytest.fixture
def app(app):
    """It has a sheet as a spreadsheet saves one in Italy."""
    with open(app.folders.workdir / SHEET, "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(ROWS)
    app.sheets.set_classes(app.sheets.open(SHEET), ["yes", " no", "-"])
    return app


def label(app, row, name, seen="", path=SHEET):
    post_id = app.sheets.open(path).ids[row]
    return str(perform(app, Action("label", path, row, post_id, name, seen)))


def shown_row(screen):
    return int(re.search(r'data-row="(\d+)"', screen)[1])


def test_a_key_changes_one_cell_and_leads_to_the_next_post_without_a_label(app):
    assert shown_row(label(app, 1, "-")) == 2
    assert shown_row(label(app, 0, "yes")) == 2
    expected = [row.copy() for row in ROWS]
    expected[1][3], expected[2][3] = "yes", "'-"
    assert cells(app) == expected
    restarted = AppState(app.folders).sheets
    sheet = restarted.open(SHEET)
    assert (sheet.labels, sheet.row_to_resume_at()) == (["yes", "-", ""], 2)
    assert restarted.classes_of(sheet) == ["yes", "no", "-"]


def test_a_post_is_shown_as_text_and_without_a_guess(app):
    screen = str(perform(app, Action("show", SHEET, 0)))
    assert f">{html.escape('=1+1 <b>ciao</b>')}<" in screen
    assert "guess" not in screen


def test_a_window_never_replaces_a_label_that_it_has_not_shown(app):
    label(app, 0, "yes")
    refused = label(app, 0, "no")
    assert (shown_row(refused), cells(app)[1][3]) == (0, "yes")
    assert "changed elsewhere" in refused
    label(app, 0, "no", seen="yes")
    assert cells(app)[1][3] == "no"
    assert "rows have changed" in perform(app, Action("label", SHEET, 2, "another id", "yes"))
    assert cells(app)[3][3] == ""


def test_windows_that_save_at_once_lose_nothing(app):
    rows = "".join(f"{number},post {number},0.5,\n" for number in range(24))
    (app.folders.uploads / "long.csv").write_text(f"id,text,chance,label\n{rows}")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda row: label(app, row, f"c{row}", path="uploads/long.csv"), range(24)))
    assert app.sheets.open("uploads/long.csv").labels == [f"c{row}" for row in range(24)]


def test_a_second_coder_gets_the_classes_but_not_the_labels(app):
    for row, name in enumerate(["yes", "no", "no"]):
        label(app, row, name)
    copy = app.sheets.blank_copy(SHEET)
    assert app.sheets.open(copy).labels == [""] * 3
    assert app.sheets.classes_of(app.sheets.open(copy)) == ["yes", "no", "-"]
    for row, name in enumerate(["YES", "yes"]):
        label(app, row, name, path=copy)
    agreement = app.sheets.open(SHEET).agreement(app.sheets.open(copy))
    assert (agreement.posts, agreement.disputed) == (2, 1)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_sheet_of_any_format_can_be_annotated(app, suffix):
    drawn = app.folders.uploads / f"drawn.{suffix}"
    sample(SampleOptions(input=str(app.folders.uploads / "posts.csv"), output=str(drawn), size=2))
    path = app.sheets.as_csv(f"uploads/drawn.{suffix}")
    label(app, 0, "yes", path=path)
    sheet = app.sheets.open(path)
    assert (sorted(sheet.texts), sheet.labels) == (["buona notte", "ciao a tutti"], ["yes", ""])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"text,label\nciao,\n", "is no sheet"),
        (b"id,text,chance,label\n", "has no posts"),
        (b"id,text,chance,label\n1,perch\xe9,1,\n", "Save it as CSV UTF-8"),
        (b'id,text,chance,label\n1,"cut off', "cannot be read"),
    ],
)
def test_a_file_that_cannot_be_read_whole_is_left_as_it_is(app, content, words):
    (path := app.folders.workdir / SHEET).write_bytes(content)
    assert words in perform(app, Action("label", SHEET, 0, "1", "yes"))
    assert path.read_bytes() == content


def test_a_sheet_outside_the_folders_is_refused(app, tmp_path):
    (tmp_path / "outside.csv").write_bytes((app.folders.workdir / SHEET).read_bytes())
    assert "outside the folders" in perform(app, Action("show", "../outside.csv", 0))
    assert not app.catalog.is_sheet("../outside.csv")


@pytest.mark.parametrize(
    ("names", "words"), [(["yes", "NA"], "missing label"), (["yes", "Yes"], "same name")]
)
def test_classes_that_would_be_misread_are_refused(app, names, words):
    with pytest.raises(UserError, match=words):
        app.sheets.set_classes(app.sheets.open(SHEET), names)


def test_new_classes_leave_the_same_post_on_the_screen(app):
    screen = str(perform(app, Action("classes", SHEET, 2, classes="good, bad")))
    assert 'data-row="2"' in screen and 'data-label="bad"' in screen
    screen = str(perform(app, Action("classes", SHEET, 2, classes="good, Good")))
    assert 'data-row="2"' in screen and "the same name" in screen and 'data-label="bad"' in screen
