"""Labels as annotation tools, coders and Rondine itself deliver them."""

import csv
import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_pipelines.core.classifier.answers import LabelColumn
from beam_pipelines.core.reading.open_table import open_table
from beam_pipelines.errors import UserError
from trainer.labels.agreement import krippendorff_alpha
from trainer.labels.table import NO_LABEL, LabelledFiles

TEXTS = [f"the {thing} was late again today" for thing in ("bus", "tram", "ferry", "train")]
LABELS = ["in favour", "against", "in favour", "against"]
TRUTH = list(zip(TEXTS, LABELS, strict=True))


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, dict.fromkeys(key for row in rows for key in row))
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.fixture
def read(tmp_path):
    def read(rows, *label_field, name="t.jsonl", text_field=None):
        paths = {"train": write(tmp_path / name, rows)}
        return LabelledFiles(paths, text_field, label_field, "utf-8").read_labels()["train"]

    return read


def pairs(table):
    return [(text, *labels) for text, labels in zip(table.texts, table.labels, strict=True)]


def said(table):
    return "\n".join(table.notes)


def with_cells(cells, **more):
    return [{"text": f"post number {n}", "label": cell, **more} for n, cell in enumerate(cells)]


def annotation(coder=1, was_cancelled=False, ground_truth=False, **choices):
    result = [
        {
            "from_name": name,
            "to_name": "text",
            "type": "choices",
            "value": {"choices": x.split(",")},
        }
        for name, x in choices.items()
    ]
    flags = {"was_cancelled": was_cancelled, "ground_truth": ground_truth}
    return {"completed_by": coder, "result": result, **flags}


def task(text, *annotations, **data):
    guess = [annotation(stance="guess")]
    return {
        "id": 7,
        "annotations": annotations,
        "drafts": guess,
        "predictions": guess,
        "data": {"text": text, **data},
    }


@pytest.mark.parametrize("flags", [(), ("stance",), ("annotations",)])
@pytest.mark.parametrize("text_field", [None, "text", "data.text"])
def test_label_studio_gives_its_annotations_not_the_imported_label(read, flags, text_field):
    tasks = [task(text, annotation(stance=label), label="old") for text, label in TRUTH]
    tasks += [task("nobody got to it", label="old"), task("skip", annotation(was_cancelled=True))]
    table = read(tasks, *flags, name="t.json", text_field=text_field)
    assert pairs(table) == TRUTH and table.names == (flags or ("stance",))
    assert "1 no label, 1 cancelled" in said(table) and "'stance'" in table.notes[0]


def test_label_studio_settles_its_annotators_and_ground_truth_wins(read):
    yes, no = annotation(1, label="yes"), annotation(2, label="no")
    tasks = [
        task(TEXTS[0], yes, no, annotation(3, label="no"), label="yes"),
        task(TEXTS[1], annotation(3, ground_truth=True, label="yes"), no),
        task(TEXTS[2], yes, no),
        task(TEXTS[3], yes, no | {"last_action": "rejected"}),
    ]
    assert pairs(read(tasks)) == [(TEXTS[0], "no"), (TEXTS[1], "yes"), (TEXTS[3], "yes")]


def test_of_several_questions_the_user_picks(read):
    tasks = [
        task(text, annotation(stance=label, tone=text[4]), lot=text[5]) for text, label in TRUTH
    ]
    with pytest.raises(UserError, match=r"several questions.* from: 'stance', 'tone'"):
        read(tasks)
    with pytest.raises(UserError, match=r"no question called 'mood'.* from: 'stance', 'tone'"):
        read(tasks, "mood")
    assert read(tasks, "tone", "stance").labels[0] == ("b", "in favour")
    assert read(tasks, "lot").labels[0] == ("u",)


def test_label_studios_ratings_and_taxonomies_are_answers_and_its_spans_are_not(read):
    def result(stars):
        values = {"rating": stars, "taxonomy": [["road", f"lane {stars}"]], "labels": ["PLACE"]}
        return [{"from_name": x, "type": x, "value": {x: value}} for x, value in values.items()]

    tasks = [task(TEXTS[n], {"result": result(n)}) for n in (1, 2)]
    assert read(tasks, "rating", "taxonomy").labels[1] == ("2", "road > lane 2")
    with pytest.raises(UserError, match=r"from: 'rating', 'taxonomy'\.$"):
        read(tasks)


@pytest.mark.parametrize("name", ["t.csv", "t.json"])
def test_label_studios_tables_have_a_row_for_each_annotation(read, name):
    rows = [
        {"text": text, "id": n, "stance": label, "annotator": coder, "annotation_id": 3 * n + coder}
        for n, (text, truth) in enumerate(TRUTH)
        for coder, label in enumerate(["against", truth, truth])
    ]
    skipped = {"text": "skip", "id": 9, "annotator": 1, "annotation_id": 99}
    assert pairs(read([*rows, *[skipped] * 12], name=name)) == TRUTH
    with pytest.raises(UserError, match="several questions"):
        read([row | {"label": "against"} for row in rows], name=name)


def test_argilla_gives_its_responses_not_its_suggestions(read):
    records = [
        {
            "id": text[4:8],
            "fields": {"text": text},
            "suggestions": {"stance": {"value": "guess"}},
            "responses": {"stance": [{"value": label, "user_id": "u1"}]} if label else {},
        }
        for text, label in [*TRUTH, ("pending", None)]
    ]
    table = read(records, name="t.json")
    assert pairs(table) == TRUTH and table.ids[1] == "tram" and "1 no label" in said(table)


@pytest.mark.parametrize("name", ["t.parquet", "t.csv"])
@pytest.mark.parametrize("flags", [(), ("stance.responses",)])
def test_argillas_tables_count_only_submitted_responses(read, name, flags):
    rows = [
        {
            "text": text,
            "stance.responses": ["other", "other", label],
            "stance.responses.users": ["u1", "u2", "u3"],
            "stance.responses.status": ["draft", "discarded", "submitted"],
            "stance.suggestion": "guess",
        }
        for text, label in TRUTH
    ]
    table = read(rows, *flags, name=name)
    assert pairs(table) == TRUTH and "4 draft, 4 discarded" in said(table)


@pytest.mark.parametrize(
    ("key", "flags"),
    [("label", ()), ("label", ("label",)), ("accept", ()), ("accept", ("accept",))],
)
def test_prodigy_gives_only_what_was_accepted(read, key, flags):
    answers = [(text, label, "accept") for text, label in TRUTH]
    answers += [("one", "against", "reject")] * 2 + [("two", "against", "ignore")]
    rows = [
        {
            "text": text,
            "label": "guess",
            key: [label] if key == "accept" else label,
            "answer": answer,
        }
        for text, label, answer in answers
    ]
    table = read(rows, *flags)
    assert pairs(table) == TRUTH and "2 rejected, 1 ignored" in said(table)


@pytest.mark.parametrize("key", ["_annotator_id", "_session_id"])
def test_prodigys_sessions_are_coders(read, key):
    rows = with_cells("ab", answer="accept", **{key: "one"})
    rows += with_cells("b", answer="accept", **{key: "two"})
    rows += [{"text": "another post", "label": "a", "answer": "accept", key: "two"}]
    assert read(rows).texts == ["post number 1", "another post"]


def test_where_prodigy_asked_about_one_label_a_rejection_is_the_other_class(read):
    answers = zip(TEXTS, ["accept", "reject", "ignore", "accept"], strict=True)
    table = read([{"text": text, "label": "RANT", "answer": answer} for text, answer in answers])
    assert table.labels == [("RANT",), ("not RANT",), ("RANT",)]


def test_other_tables_may_have_the_names_of_a_tools_keys(read):
    more = {"answer": "in ten minutes", "annotations": [1], "responses": 3, "status": "rejected"}
    assert pairs(read([{"text": text, "label": label, **more} for text, label in TRUTH])) == TRUTH


def test_doccanos_list_of_one_label_is_that_class_and_an_empty_one_is_no_label(read):
    rows = [{"id": n, "text": text, "label": [label]} for n, (text, label) in enumerate(TRUTH)]
    table = read([*rows, {"id": 9, "text": "not yet", "label": []}])
    assert pairs(table) == TRUTH and "1 no label" in said(table)
    assert table.columns(["label"]) == (LabelColumn("label", ("against", "in favour")),)


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["a", "b#a", "b", "a#b"], "ab"),
        (["a", "b, a", "b", "a,b"], "ab"),
        (["a, z", "b|a, z", "b", "a, z | b"], ("a, z", "b")),
        ([["a"], ["b", "a"], ["b"], ["a", "b"]], "ab"),
        (["['a']", "['b' 'a']", "('b',)", 'c("a", "b")'], "ab"),
        (["a", '{"choices": ["b", "a"]}', "b", "a;b"], "ab"),
        (["0", "1,0", "1", "0,1"], "01"),
        (["2", "10,2", "10", "2,10"], ("2", "10")),
        (["[1, 0]", "[1, 1]", "[0 1]", [1, 1]], "01"),
    ],
)
def test_a_cell_may_hold_several_labels(read, cells, classes):
    table = read(with_cells(cells))
    columns = table.columns(table.names)
    assert columns == (LabelColumn("label", tuple(classes), "labels"),)
    assert table.targets(columns)[0].tolist() == [[1, 0], [1, 1], [0, 1], [1, 1]]


def test_numbered_labels_with_commas_are_no_scores(read):
    cells = [*map(str, range(14)), *(f"{n},{n + 1}" for n in range(13)), "1,4,9"] * 2
    (column,) = read(with_cells(cells)).columns(["label"])
    assert (column.kind, len(column.classes)) == ("labels", 14)


def test_an_empty_list_says_that_no_label_applies_but_not_in_doccano(read):
    cells = [["a", "b"], [], None, ["a"]]
    table = read(with_cells(cells, kind=["x", "y"]), "label", "kind")
    expected = [[1, 1], [0, 0], [NO_LABEL, NO_LABEL], [1, 0]]
    assert table.targets(table.columns(table.names))[0].tolist() == expected
    assert len(read(with_cells(cells, Comments=[]))) == 2


@pytest.mark.parametrize("comma", [".", ","])
def test_many_numbers_are_scores(read, comma):
    scores = [n / 10 for n in range(50)]
    table = read(with_cells([f"{score:g}".replace(".", comma) for score in scores]), name="t.csv")
    columns = table.columns(table.names)
    assert columns == (LabelColumn("label", (), "score"),)
    assert table.targets(columns)[0].tolist() == scores
    with pytest.raises(UserError, match=r"t\.jsonl:51 has label 'high', where the others are"):
        read(with_cells([*scores, "high"])).targets(columns)


def test_scores_are_read_as_a_spreadsheet_leaves_them(read):
    scores = [n / 8 for n in range(20)]
    rows = [*with_cells([f"{x:.3E}" for x in scores]), {"text": "Total", "label": sum(scores)}]
    table = read(rows, name="t.csv")
    assert table.targets(table.columns(table.names))[0].tolist() == scores


def test_a_list_of_zeros_says_that_no_label_applies(read):
    table = read(with_cells([[0, 1, 1], [0, 0, 0], "NA", [1, 0, 0]]))
    assert table.targets(table.columns(table.names))[0].tolist() == [
        [0, 1, 1],
        [0, 0, 0],
        [1, 0, 0],
    ]


def test_whole_numbers_are_scores_where_they_cannot_be_classes_and_are_no_ids(read):
    assert read(with_cells([*range(0, 100, 3), 3, 6])).columns(["label"])[0].kind == "score"
    with pytest.raises(UserError, match="Check --label_field"):
        read(with_cells(range(40)))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (range(101), "score"),
        (range(-10, 11), "score"),
        (range(100), "class"),
        (range(-3, 4), "class"),
    ],
)
def test_a_slider_is_a_score_however_many_rows_it_has(read, values, kind):
    assert read(with_cells([*values] * 4)).columns(["label"])[0].kind == kind


def test_a_file_to_score_on_is_read_as_the_training_file_is(tmp_path):
    tasks = [task(TEXTS[n], annotation(topic=x)) for n, x in enumerate(["1", "2", "1,2,3", "3"])]
    paths = {
        "train": write(tmp_path / "train.json", tasks),
        "test": write(tmp_path / "test.csv", with_cells(["1,2", "3"])),
    }
    tables = LabelledFiles(paths, None, (), "utf-8").read_labels()
    columns = tables["train"].columns(tables["train"].names)
    assert tables["test"].targets(columns)[0].tolist() == [[1, 1, 0], [0, 0, 1]]


def test_a_batch_of_mechanical_turk_becomes_one_row_for_each_post(read):
    votes = np.random.default_rng(0).choice(3, (3, 30), p=[0.6, 0.3, 0.1])  # [coders, posts]
    rows = [
        {
            "WorkerId": f"w{coder}",
            "AssignmentStatus": "Rejected" if coder > 2 else "Approved",
            "Input.text": f"post number {post}",
            "Answer.tone.label": "xyz"[vote],
        }
        for (coder, post), vote in np.ndenumerate(np.vstack([votes, np.full((3, 30), 2)]))
    ]
    table = read(rows, name="t.csv")
    distinct = np.array([len(set(post)) for post in votes.T])
    winners = ["xyz"[np.bincount(post).argmax()] for post in votes.T]
    assert pairs(table) == [(f"post number {n}", winners[n]) for n in np.flatnonzero(distinct < 3)]
    alpha = krippendorff_alpha(votes.T.astype(str).tolist())
    disputes = f"{sum(distinct > 1)} are disputed, and {sum(distinct == 3)} of those are ties"
    for words in ("90 rejected", disputes, f"alpha is {alpha:.3f}", "coder from 'WorkerId'"):
        assert words in said(table)


def test_a_label_that_was_added_to_a_batch_wins_over_its_answers(read):
    rows = [{"text": text, "Answer.tone": "raw", "label": label} for text, label in TRUTH]
    assert pairs(read(rows)) == TRUTH


def test_two_files_of_a_doccano_archive_are_two_coders(tmp_path):
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        for user, labels in {"one": (["a"], ["b"], []), "two": (["a"], ["a"], ["b"])}.items():
            rows = [{"id": n, "text": TEXTS[n], "label": x} for n, x in enumerate(labels)]
            archive.writestr(f"{user}.jsonl", "\n".join(map(json.dumps, rows)))
    files = LabelledFiles({"train": str(tmp_path / "export.zip")}, None, (), "utf-8")
    assert pairs(files.read_labels()["train"]) == [(TEXTS[0], "a"), (TEXTS[2], "b")]


def test_coders_may_have_a_column_each_or_no_names(read):
    wide = [{"text": t, "coder_1": x.upper(), "coder_2": x, "coder_3": x} for t, x in TRUTH]
    assert pairs(read(wide, name="t.csv")) == TRUTH
    long = [{"text": text, "label": x} for text, label in TRUTH for x in ("against", label, label)]
    assert pairs(read(long)) == TRUTH


def test_a_post_is_the_same_with_other_spaces(read):
    texts = ["no bus\ntoday", "no\u00a0bus today ", "no bus today", "other"]
    rows = [{"text": text, "Coder": n, "label": "aaba"[n]} for n, text in enumerate(texts)]
    assert pairs(read([*rows, {"text": "last", "label": "b"}]))[:2] == [
        (texts[0], "a"),
        ("other", "a"),
    ]


def test_copies_of_a_text_stay_separate_posts(read):
    rows = [{"text": text, "label": label} for text, label in [*TRUTH, (TEXTS[0], "against")]]
    assert len(read(rows)) == 5 and "agreement" not in said(read(rows))


def test_coders_scores_are_averaged_and_their_lists_are_settled_label_by_label(read):
    scores = [n / 4 for n in range(20)]
    rows = with_cells(scores, rater=1) + with_cells([score + 1 for score in scores], rater=2)
    assert [float(label) for (label,) in read(rows).labels] == [score + 0.5 for score in scores]

    lists = [["a;b", "a", "c"], ["b;c", "a;b", "a;c"], ["a;c", "", "b"]]
    table = read([row for n, cells in enumerate(lists) for row in with_cells(cells, rater=n)])
    assert table.labels == [("a\nb\nc",), ("c",)] and "1 of those are ties" in said(table)


def test_two_coders_sheets_are_one_training_file(tmp_path):
    def sheet(name, labels):
        cells = enumerate(zip(TEXTS, labels, strict=True))
        rows = [{"id": n, "text": text, "chance": 0.1, "label": x} for n, (text, x) in cells]
        return write(tmp_path / name, rows)

    paths = [sheet("a.csv", ["yes", "no", "", ""]), sheet("b.csv", ["yes", "yes", "no", ""])]
    table = LabelledFiles({"train": paths}, None, (), "utf-8").read_labels()["train"]
    assert pairs(table) == [(TEXTS[0], "yes"), (TEXTS[2], "no")] and table.ids == ["0", "2"]
    assert table.location(1).endswith("b.csv:4") and "3 no label" in said(table)


@pytest.mark.parametrize(
    ("answers", "names", "labels"),
    [
        ({"score": (5, 6), "label": ("a", "b")}, ["label"], [("a",), ("b",)]),
        ({"label": ("", ""), "predicted_label": ("a", "b")}, ["label"], [("a",), ("b",)]),
        ({"label": ("a", "b"), "predicted_label": ("b", "a")}, ["label"], [("a",), ("b",)]),
        ({"label": ("a, b", "b, a", "")}, ["label"], [("a\nb",), ("a\nb",), ("\n",)]),
        ({"score": (0.5, 2)}, ["score"], [("0.5",), ("2",)]),
        ({"label_x": "ab", "score_y": (1, 2)}, ["x", "y"], [("a", "1"), ("b", "2")]),
    ],
)
def test_a_corrected_table_of_predictions_needs_no_flag(read, answers, names, labels):
    rest = {"probability_a": 0.5, "truncated": False, "skipped": ""}
    cells = zip(TEXTS, *answers.values(), strict=False)
    rows = [dict(zip(["text", *answers], row, strict=True)) | rest for row in cells]
    table = read(rows, name="t.csv")
    assert (list(table.names), table.labels) == (names, labels)


def test_a_classlabel_has_its_names_and_without_them_minus_one_is_a_class(tmp_path, read):
    rows = with_cells([0, 1, -1, 1])
    features = {"label": {"names": ["late", "early"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), tmp_path / "hub.parquet")
    files = LabelledFiles({"train": str(tmp_path / "hub.parquet")}, None, (), "utf-8")
    assert files.read_labels()["train"].labels == [("late",), ("early",), ("early",)]
    assert read(rows, name="t.parquet").columns(["label"])[0].classes == ("-1", "0", "1")


def test_a_mark_for_a_missing_text_is_counted_as_no_text(read):
    marks = [{"text": mark, "label": "against"} for mark in ("Not Available", "#NAME?")]
    table = read([*marks, *({"text": text, "label": x} for text, x in TRUTH)], name="t.csv")
    assert pairs(table) == TRUTH and "2 no text" in said(table)


def test_a_tools_export_is_also_a_file_of_posts(tmp_path):
    records = [task(TEXTS[0], annotation(), id=31), {"fields": {"text": TEXTS[1]}, "responses": {}}]
    rows = open_table(write(tmp_path / "t.json", records)).rows()
    assert [(row.id, row.text) for row in rows] == [("31", TEXTS[0]), ("t.json:2", TEXTS[1])]


@pytest.mark.parametrize(
    "names",
    [("ann1", "ann2"), ("label_coder_ann", "label_coder_bo"), ("rater1_label", "rater2_label")],
)
def test_more_names_for_a_column_of_each_coder(read, names):
    rows = [{"text": text} | dict.fromkeys(names, label) for text, label in TRUTH]
    assert pairs(read(rows, name="t.csv")) == TRUTH


@pytest.mark.parametrize("names", [("label_ann", "label_bo"), ("coder_age", "coder_name")])
def test_columns_that_may_be_coders_or_questions_get_advice_for_both(read, names):
    rows = [{"text": text} | dict.fromkeys(names, label) for text, label in TRUTH]
    with pytest.raises(UserError, match=r"--label_field, once for each.* to coder1, coder2"):
        read(rows, name="t.csv")


@pytest.mark.parametrize("label_field", [(), ("label",)])
def test_the_label_column_is_reported_as_the_file_spells_it(read, label_field):
    rows = [{"text": text, "Label": label} for text, label in TRUTH]
    assert "label from 'Label'" in said(read(rows, *label_field, name="t.csv"))
