"""Reads who gave which label to each post of a file, in the layouts of annotation tools too."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import takewhile, zip_longest
from typing import Any, NamedTuple

from beam_pipelines.core.reading.cells import as_text
from beam_pipelines.core.reading.columns import METADATA_NAMES, indexes_named, plain_name, text_rank
from beam_pipelines.core.reading.open_table import Row, Table
from beam_pipelines.core.reading.platforms.common import child, children
from beam_pipelines.errors import UserError
from trainer.labels.label_lists import list_items

# These are plain names: in lower case, and with only their letters and digits.
_CODER_NAME = re.compile(r"(annotator|coder|rater|worker|labell?er|judge)(id|name)?")
_PRODIGY_SESSION = "_session_id"  # Its older versions name the coder only by this key.
# A coder's column is numbered, as in coder1, or says whose labels it holds, as in label_coder_ann.
# A name such as label_ann may as well be a question's, and coder_age holds no labels.
_CODER = "(annotator|coder|rater|judge)[ _.-]?"
_ONE_CODERS_COLUMN = re.compile(
    rf"(?i)(label[ _.-]?)?({_CODER}(\d+|[a-z])|ann[ _.-]?\d+)([ _.-]?label)?"
    rf"|label[ _.-]?{_CODER}\w+|{_CODER}\w+[ _.-]label"
)
# A column of this plain name says with one of these values that the row's label does not count.
_LEFT_OUT = {
    "answer": {"reject": "rejected", "ignore": "ignored"},  # Prodigy
    "assignmentstatus": {"rejected": "rejected"},  # Mechanical Turk
    "tainted": {"true": "rejected"},  # CrowdFlower and Appen
}
_LEFT_OUT_BESIDE_A_CODER = {"status": {"rejected": "rejected", "discarded": "discarded"}}
_LABEL_STUDIO_BOOKKEEPING = {"annotationid", "annotator", "updatedat", "leadtime", "agreement"}
_LABEL_STUDIO_ANSWERS = ("choices", "rating", "number", "taxonomy")
# These are the names of rondine-predict's answers. With several, each ends in its column's name.
_ANSWER_NAME = re.compile(r"(?:predicted_)*(?:label|score)(?:_(.+))?")

Cells = Mapping[str, str]


class Judgement(NamedTuple):
    """What one coder said of one post."""

    answers: Cells  # The cell of each question or label column.
    coder: str = ""
    left_out: str = ""  # Why it does not count, such as "rejected".


class JudgedFile(NamedTuple):
    """Each record of a file with its judgements, and where those were found."""

    rows: list[tuple[Row, list[Judgement]]]
    columns: Sequence[str]  # The file's own columns that hold the labels.
    coder_column: str | None
    tool: str  # The program that wrote the file, if its layout shows that.
    questions: Sequence[str] = ()  # The keys of `Judgement.answers` that are to be learnt.

    @property
    def sources(self) -> Sequence[str]:
        """The names under which the user finds the labels in the file."""
        if self.tool == "Prodigy" and "accept" in self.columns:
            return ["accept"]
        return self.questions if self.tool else self.columns


class _Tool(NamedTuple):
    """How one program lays out its labels."""

    name: str  # It is empty for a layout that people make themselves.
    # Given a table's columns, this returns those with the labels, or none if it is not the tool's.
    columns: Callable[[Sequence[str]], Sequence[str]]
    judgements: Callable[[Cells], Iterable[Judgement]] = lambda cells: [Judgement(cells)]


def _label_studio(cells: Cells) -> Iterator[Judgement]:
    """Reads a task of the JSON export. Its drafts, predictions and imported labels do not count."""
    annotations = _objects(cells["annotations"])
    for annotation in [each for each in annotations if each.get("ground_truth")] or annotations:
        answers = {}
        for result in children(annotation, "result"):
            value = child(result, "value")
            if result.get("type") in _LABEL_STUDIO_ANSWERS and "start" not in value:
                answer = value.get(result["type"])
                if result["type"] == "taxonomy":  # Each choice is a path from the root.
                    answer = [" > ".join(map(as_text, path)) for path in answer or ()]
                answers[as_text(result.get("from_name"))] = as_text(answer)
        left_out = "rejected" if annotation.get("last_action") == "rejected" else ""
        left_out = "cancelled" if annotation.get("was_cancelled") else left_out
        yield Judgement(answers, as_text(annotation.get("completed_by")), left_out)


def _label_studio_table_columns(names: Sequence[str]) -> list[str]:
    """In its CSV and JSON-MIN exports, any column that is not its own may be a question."""
    if not {"annotator", "annotationid"}.issubset(map(plain_name, names)):
        return []
    own = _LABEL_STUDIO_BOOKKEEPING | METADATA_NAMES
    return [name for name in names if plain_name(name) not in own and text_rank(name) is None]


def _argilla(cells: Cells) -> Iterator[Judgement]:
    """Reads a record of `to_json`. Its suggestions are a model's, and do not count."""
    for by_question in _objects(f"[{cells['responses']}]"):
        for question in by_question:
            for response in children(by_question, question):
                answers = {question: as_text(response.get("value"))}
                yield Judgement(answers, as_text(response.get("user_id")))


def _argilla_table(cells: Cells) -> Iterator[Judgement]:
    """Reads a row of `to_datasets`, which has lists of values, users and statuses in step."""
    for name in cells:
        if name.endswith(".responses"):
            lists = (list_items(cells.get(name + end, "")) for end in ("", ".users", ".status"))
            for value, user, status in zip_longest(*(items or () for items in lists)):
                left_out = status if status in ("draft", "discarded") else ""
                answers = {name.removesuffix(".responses"): as_text(value)}
                yield Judgement(answers, as_text(user), left_out)


def _prodigy(cells: Cells) -> Iterator[Judgement]:
    """A task with options has the chosen ones under `accept`, whatever label it came with."""
    if cells["answer"] in ("accept", "reject", "ignore"):
        yield Judgement({"label": cells.get("accept") or cells.get("label", "")})


def _doccano(cells: Cells) -> Iterator[Judgement]:
    """It exports the posts that nobody has labelled yet too, with an empty list."""
    yield Judgement({"label": "" if cells["label"] == "[]" else cells["label"]})


def _mechanical_turk_columns(names: Sequence[str]) -> list[str]:
    """A `label` beside the answers was added by someone who has settled them, so it wins."""
    answers = [name for name in names if name.lower().startswith("answer.")]
    return [] if indexes_named(names, "label") else answers


def _column_for_each_coder(cells: Cells) -> list[Judgement]:
    return [Judgement({"label": cell}, coder) for coder, cell in cells.items() if cell.strip()]


def _coders_columns(names: Sequence[str]) -> list[str]:
    columns = [name for name in names if _ONE_CODERS_COLUMN.fullmatch(name.strip())]
    return columns if len(columns) > 1 and not indexes_named(names, "label") else []


def _objects(cell: str) -> list[dict[str, Any]]:
    return [item for item in list_items(cell) or () if isinstance(item, dict)]


def _having(needed: str, *columns: str) -> Callable[[Sequence[str]], list[str]]:
    """Returns a `_Tool.columns` for tables that have the `needed` column."""
    return lambda names: [name for name in columns if name in names and needed in names]


def _matching(pattern: str) -> Callable[[Sequence[str]], list[str]]:
    return lambda names: [name for name in names if re.fullmatch(pattern, name)]


# They are tried in this order.
_TOOLS = (
    _Tool("Label Studio", _matching("annotations"), _label_studio),
    _Tool("Label Studio", _label_studio_table_columns),
    _Tool("Argilla", _matching("responses"), _argilla),
    _Tool("Argilla", _matching(r".+\.responses(\.users|\.status)?"), _argilla_table),
    _Tool("Prodigy", _having("answer", "answer", "accept", "label"), _prodigy),
    _Tool("doccano", _having("Comments", "label"), _doccano),
    _Tool("Mechanical Turk", _mechanical_turk_columns),
    _Tool("", _coders_columns, _column_for_each_coder),
)


def read_judgements(table: Table, named: Sequence[str], usual: Sequence[str] = ()) -> JudgedFile:
    """Reads a table of one file, with the label columns that the user has `named`, if any.

    Otherwise it takes the `usual` ones, which a model or another file has, or else finds its own.
    """
    header = table.header(*(named or (*usual, "label"))).names
    wanted = named or (usual if len(usual) > 1 else ())
    for tool in _TOOLS:
        if columns := tool.columns(header):
            found = _read_as(tool, table, header, columns, named)
            if questions := _choose_questions(found, header, wanted, usual):
                return _with_rejections_as_a_class(found._replace(questions=questions))
    if named:
        return _read_plain(table, header, {name: name for name in named})
    found = _read_plain(table, header, _default_columns(header, usual))
    if "predicted_label" in header and not _answers_by_question(found):
        # The table had an empty `label` when it was labelled, so the answers got this name.
        return _read_plain(table, header, {"label": "predicted_label"})
    return found


def _read_as(
    tool: _Tool, table: Table, header: Sequence[str], columns: Sequence[str], named: Sequence[str]
) -> JudgedFile:
    """Reads the tool's columns, and those by which any table names a coder or rejects a label."""
    others = [name for name in header if not any(indexes_named([name], each) for each in named)]
    coders = [name for name in others if _CODER_NAME.fullmatch(plain_name(name))]
    coder_column = next(iter(coders), _PRODIGY_SESSION if _PRODIGY_SESSION in others else None)
    verdicts = _LEFT_OUT | (_LEFT_OUT_BESIDE_A_CODER if coder_column else {})
    statuses = {name: verdicts[plain_name(name)] for name in others if plain_name(name) in verdicts}
    needed = list(dict.fromkeys([*columns, *statuses, *filter(None, [coder_column])]))

    @cache  # Most tables have few different cells, so their rows can share the result.
    def judgements(values: tuple[str, ...]) -> list[Judgement]:
        cells = dict(zip(needed, values, strict=True))
        coder = cells[coder_column].strip() if coder_column else ""
        reasons = (statuses[name].get(cells[name].strip().lower()) for name in statuses)
        left_out = next(filter(None, reasons), "")
        return [
            Judgement(each.answers, each.coder or coder, each.left_out or left_out)
            for each in tool.judgements({name: cells[name] for name in columns})
        ]

    rows = [(row, [] if row.reason else judgements(row.values)) for row in table.rows(needed)]
    return JudgedFile(rows, columns, coder_column, tool.name)


def _read_plain(table: Table, header: Sequence[str], columns: Mapping[str, str]) -> JudgedFile:
    """Reads a table of no tool's layout. `columns` maps each label's name to its column."""
    # Where none of several labels applies, rondine-predict leaves its cell empty.
    answers = _predicted_columns(header).values()
    empty = {column: "[]" if column in answers and "label" in column else "" for column in header}

    def judgements(cells: Cells) -> list[Judgement]:
        return [Judgement({name: cells[at] or empty.get(at, "") for name, at in columns.items()})]

    own = list(columns.values())
    found = _read_as(_Tool("", lambda _: own, judgements), table, header, own, own)
    return found._replace(questions=list(columns))


def _default_columns(header: Sequence[str], usual: Sequence[str]) -> dict[str, str]:
    """Maps each label's name to its column, for a plain table that no flag describes."""
    predicted = _predicted_columns(header)
    if len(usual) > 1:
        return {name: name if name in header else predicted.get(name, name) for name in usual}
    for name in (*usual, "label"):
        if indexes_named(header, name):
            return {name: name}
    name = "labels" if "labels" in header else next(iter(usual), "label")
    return predicted or {name: name}


def _predicted_columns(header: Sequence[str]) -> dict[str, str]:
    """Maps the name of each answer that rondine-predict added to a table to its column."""
    if not {"truncated", "skipped"}.issubset(header):
        return {}
    # They follow the input's own columns, which may be called `score` or `label` too.
    matches = [match for name in reversed(header) if (match := _ANSWER_NAME.fullmatch(name))]
    if several := list(takewhile(lambda match: match[1], matches)):
        return {match[1]: match[0] for match in reversed(several)}
    return {match[0].removeprefix("predicted_"): match[0] for match in matches[:1]}


def _answers_by_question(found: JudgedFile) -> dict[str, set[str]]:
    """Returns the distinct cells of each question that somebody has answered."""
    answers: dict[str, set[str]] = {}
    for _, judgements in found.rows:
        for judgement in judgements:
            for question, cell in judgement.answers.items():
                if cell.strip():
                    answers.setdefault(question, set()).add(cell)
    return answers


def _choose_questions(
    found: JudgedFile, header: Sequence[str], wanted: Sequence[str], usual: Sequence[str]
) -> list[str]:
    """Returns the tool's questions that are to be learnt, or none to read it as a plain table."""
    answers = _answers_by_question(found)
    questions = list(answers)
    if not questions:
        return []
    if wanted and list(wanted) not in (["annotations"], ["responses"]):
        matches = [indexes_named(questions, name.removesuffix(".responses")) for name in wanted]
        if all(matches):
            return [questions[indexes[0]] for indexes in matches]
        missing = wanted[matches.index([])]
        if indexes_named(header, missing) or missing.isdecimal() or "." in missing:
            return []
        problem = f"has no question called {missing!r}"
    else:
        if len(questions) == 1:
            return questions
        for name in (*usual, "label"):
            # A label that was imported may stand beside the question that corrects it.
            rivals = [other for other in questions if answers[other] & answers.get(name, set())]
            if rivals == [name] or (name in answers and name != "label"):
                return [name]
        problem = "has several questions"
    raise UserError(
        f"{found.rows[0][0].file} {problem}. Give --label_field for each one to learn, from: "
        f"{', '.join(map(repr, questions))}.",
        flag="label_field",
    )


def _with_rejections_as_a_class(found: JudgedFile) -> JudgedFile:
    """Where Prodigy asked whether one label applies to each post, a rejection is the answer no."""
    if (found.tool, found.sources) != ("Prodigy", ["label"]):
        return found
    label, *others = _answers_by_question(found)["label"]
    if others:
        return found
    no = Judgement({"label": f"not {label}"})
    rows = [
        (row, [no._replace(coder=x.coder) if x.left_out == "rejected" else x for x in judgements])
        for row, judgements in found.rows
    ]
    return found._replace(rows=rows)
