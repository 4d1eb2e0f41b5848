import json
from collections import Counter

import pytest

from beam_pipelines.errors import UserError
from tests.trainer.workflows.shares.pile import CLASSES, labelled_rows, read_csv, write_csv
from trainer.sample import SampleOptions, sample

ROWS = labelled_rows()
BY_ID = {row["id"]: row for row in ROWS}


@pytest.fixture
def draw(tmp_path):
    def draw(name="sheet.csv", rows=ROWS, **flags):
        flags.setdefault("input", write_csv(tmp_path / "labelled.csv", rows))
        sample(SampleOptions(output=tmp_path / name, **flags))
        return read_csv(tmp_path / name)

    return draw


def test_a_sheet_has_masked_texts_and_chances_and_no_guess(draw, tmp_path):
    sheet = draw(size=60)
    assert list(sheet[0]) == ["id", "text", "chance", "label", "post_id"]
    line, id = (tmp_path / "sheet.csv").read_text().splitlines()[1], sheet[0]["id"]
    assert line.startswith(f"{id},") and line.endswith(f",'{id}")
    assert len({row["id"] for row in sheet}) == 60
    for row in sheet:
        assert row["text"] == "@user" + BY_ID[row["id"]]["text"][len("@air_0") :]
        assert (float(row["chance"]), row["label"]) == (0.1, "")
    assert draw(size=60) == sheet != draw(size=60, random_seed=1)


def test_groups_get_equal_parts_and_a_small_one_is_taken_whole(draw):
    sheet = draw(size=100, by="line")
    found = Counter((BY_ID[row["id"]]["line"], float(row["chance"])) for row in sheet)
    assert found == {("small", 1): 12, ("north", 44 / 288): 44, ("south", 44 / 300): 44}
    assert len({BY_ID[row["id"]]["line"] for row in sheet[:20]}) == 3


def test_earlier_sheets_and_learnt_posts_are_passed_over(draw, tmp_path):
    first = draw("first.csv", size=100)
    taken = {row["id"] for row in first}
    learnt = set([id for id in BY_ID if id not in taken][:100])
    rows = [row | {"trained_on": str(row["id"] in learnt)} for row in ROWS]
    second = draw(rows=rows, size=200, exclude=[tmp_path / "first.csv"])
    assert {float(row["chance"]) for row in second} == {0.5}
    assert not {row["id"] for row in second} & (taken | learnt)


def test_picks_have_no_chance_and_no_text_twice(draw):
    def margin(row):
        *_, second, first = sorted(row[f"probability_{name}"] for name in CLASSES)
        return first - second

    rows = ROWS + [row | {"id": f"copy{index}"} for index, row in enumerate(ROWS)]
    for pick, key in (("unsure", margin), ("rare", lambda row: -row["probability_positive"])):
        sheet = draw(rows=rows, size=20, pick=pick)
        assert {row["id"] for row in sheet} == {row["id"] for row in sorted(ROWS, key=key)[:20]}
        assert {row["chance"] for row in sheet} == {""}


def test_no_deleted_or_private_post_is_drawn(draw, tmp_path):
    records = [{"id_str": str(id), "text": f"post number {id}"} for id in (11, 12, 13)]
    records[2]["user"] = {"id_str": "5", "protected": True}
    records.append({"delete": {"status": {"id_str": "11", "user_id_str": "4"}}})
    (tmp_path / "posts.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert [row["id"] for row in draw(input=tmp_path / "posts.jsonl")] == ["12"]


def test_an_id_counts_once_unless_files_number_their_own_rows(draw, tmp_path):
    assert len(draw(rows=ROWS + ROWS[:50], size=1000)) == len(ROWS)
    (tmp_path / "in").mkdir()
    for name in "ab":
        write_csv(tmp_path / f"in/{name}.csv", [{"id": n, "text": f"{name} {n}"} for n in range(5)])
    assert len(draw("in/sheet.csv", input=tmp_path / "in", size=4)) == 4
    write_csv(tmp_path / "in/labelled.csv", ROWS)
    assert len(draw(input=tmp_path / "in")) == 10  # Rondine's own tables are passed over.


def test_only_a_sheet_with_no_label_is_replaced(draw, tmp_path):
    sheet = draw(size=20)
    with pytest.raises(UserError, match="exists already"):
        draw(exclude=[tmp_path / "sheet.csv"])
    write_csv(tmp_path / "sheet.csv", [sheet[0] | {"label": "neutral"}, *sheet[1:]])
    for name in ("sheet.csv", "labelled.csv"):
        with pytest.raises(UserError, match="exists already"):
            draw(name)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"by": "airline"}, "no column is called 'airline'"),
        ({"by": "id", "size": 50}, "600 groups, more than --size=50"),
        ({"by": "day", "time_zone": "Mars"}, "--time_zone=Mars is not known"),
        ({"by": "day", "rows": [{"text": "no time here"}]}, "needs the posts' times"),
        ({"pick": "rare", "rows": [{"text": "no model here"}]}, "needs a model's probabilities"),
    ],
)
def test_bad_flags_are_refused(draw, flags, message):
    with pytest.raises(UserError, match=message):
        draw(**flags)
