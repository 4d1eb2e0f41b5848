"""Makes one labelled row of each post in some files, however many coders have judged it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from beam_pipelines.core.classifier.answers import LabelColumn
from beam_pipelines.core.reading.open_table import Row, Table
from beam_pipelines.errors import UserError
from trainer.labels.agreement import Agreement, krippendorff_alpha, majority
from trainer.labels.classes import (
    are_scores,
    canonical_form,
    clean_label,
    join_labels,
    missing_markers,
    split_labels,
)
from trainer.labels.judgements import JudgedFile, read_judgements
from trainer.labels.label_lists import find_separator, labels_in

_MOST_MISSING_MARKERS_SHOWN = 5
_MOST_FILES_DESCRIBED = 5
_FEW_POSTS = 3  # So few repeated texts say nothing of how a table was made.
# A sheet of scores may end in their sum, which would be learnt as one huge score.
_TOTAL = re.compile(r"(?i)(grand )?(total|sum|average|mean):?")


class LabelledPosts(NamedTuple):
    names: Sequence[str]  # The label columns' names.
    rows: list[Row]  # Each post's first record.
    labels: list[tuple[str, ...]]  # [posts][columns]
    notes: list[str]  # What the user should be told about the reading.


class _Vote(NamedTuple):
    """A judgement that counts, with a cell for each label column."""

    row: Row
    coder: str
    cells: tuple[str, ...]


def read_labelled_posts(
    name: str, table: Table, named: Sequence[str], known: Sequence[LabelColumn], as_text: bool
) -> LabelledPosts:
    """Reads a table that messages call `name`. See `LabelledTable.read` for the arguments."""
    names = list(named or (column.name for column in known))
    notes: list[str] = []
    votes: list[_Vote] = []
    skipped: Counter[str] = Counter()
    first_detail = None
    for index, file in enumerate(table.files):
        of_file = replace(table, files=(file,))
        judged = read_judgements(of_file, named, names)
        names = names or list(judged.questions)
        if index < _MOST_FILES_DESCRIBED and (columns_taken := _describe(of_file, judged)):
            notes.append(columns_taken)
        votes += _votes_in(judged, skipped)
        first_detail = first_detail or next((x.detail for x, _ in judged.rows if x.detail), None)

    columns = list(zip(*(vote.cells for vote in votes), strict=True))
    models: Sequence[LabelColumn | None] = known or [None] * len(names)
    markers: Counter[str] = Counter()
    if votes and not as_text:
        columns = [
            _parse_column(f"The column {column} of {name}", cells, model, markers)
            for column, cells, model in zip(names, columns, models, strict=True)
        ]
    parsed = zip(votes, zip(*columns, strict=True), strict=True)
    labelled = [vote._replace(cells=labels) for vote, labels in parsed if any(labels)]
    skipped += Counter({"no label": len(votes) - len(labelled)})

    reasons = ", ".join(f"{count:,} {reason}" for reason, count in skipped.items())
    if first_detail:
        reasons += f" ({first_detail})"
    if not labelled:
        raise UserError(f"{name} has no row with a text and a label: {reasons or 'no rows'}.")
    if skipped:
        notes.append(f"Skipped in {name}: {reasons}.")
    notes += [
        f"{count:,} cells of {name} hold {marker!r}, which is taken for no label. If it is a "
        "class, rename it."
        for marker, count in markers.most_common(_MOST_MISSING_MARKERS_SHOWN)
    ]

    if as_text:
        return LabelledPosts(names, [x.row for x in labelled], [x.cells for x in labelled], notes)
    posts = _group_by_post(labelled)
    settled = []
    for index, (column, model) in enumerate(zip(names, models, strict=True)):
        labels, agreement = _settle([_labels_by_coder(post, index) for post in posts], model)
        settled.append(labels)
        if model is None and (several := [x for x in labels if len(split_labels(x)) > 1]):
            notes.append(
                f"{len(several):,} posts of {name} have several labels in the column {column}, "
                f"such as {split_labels(several[0])}."
            )
        if agreement.posts:
            notes.append(f"Coders' agreement on {column} in {name}: {agreement.describe()}")
    kept = [pair for pair in zip(posts, zip(*settled, strict=True), strict=True) if any(pair[1])]
    if not kept:
        raise UserError(f"{name} has no label, since its coders are tied on every post.")
    return LabelledPosts(names, [post[0].row for post, _ in kept], [x for _, x in kept], notes)


def _describe(table: Table, judged: JudgedFile) -> str:
    """Says which columns of a file were taken."""
    coder = [judged.coder_column] if judged.coder_column else []
    columns = table.describe(judged.columns, label=judged.sources, coder=coder)
    return f"{columns} It is read as an export of {judged.tool}." if judged.tool else columns


def _votes_in(judged: JudgedFile, skipped: Counter[str]) -> list[_Vote]:
    """Returns the judgements that count, and adds the others to `skipped` by their reason."""
    votes = []
    for row, judgements in judged.rows:
        if row.reason or not row.text.strip():
            skipped[(row.reason or "no text").replace("_", " ")] += 1
            continue
        if row is judged.rows[-1][0] and _TOTAL.fullmatch(row.text.strip()):
            skipped["row of totals"] += 1
            continue
        # A tool may give each answer apart, and those to other questions are of no concern.
        relevant = [x for x in judgements if x.left_out or x.answers.keys() & judged.questions]
        if not relevant:
            skipped["no label"] += 1
        for judgement in relevant:
            if judgement.left_out:
                skipped[judgement.left_out] += 1
            else:
                cells = tuple(judgement.answers.get(name, "").strip() for name in judged.questions)
                votes.append(_Vote(row, judgement.coder, cells))
    return votes


def _parse_column(
    where: str, cells: Sequence[str], known: LabelColumn | None, markers: Counter[str]
) -> tuple[str, ...]:
    """Returns each cell's label, or "" for none. Adds the marks for no label to `markers`."""
    counts = Counter(cells)
    separator = None
    if known is None or known.kind == "labels":
        separator = find_separator(counts, where, known.classes if known else ())
    parts = {cell: [clean_label(part) for part in labels_in(cell, separator)] for cell in counts}
    missing = missing_markers({label for labels in parts.values() for label in labels})
    missing -= set(known.classes if known else ())
    filled = {cell: [x for x in labels if x and x not in missing] for cell, labels in parts.items()}
    given = _as_sets(where, filled)
    has_several = known.kind == "labels" if known else any(len(x) > 1 for x in given.values())

    parsed = {}
    for cell, count in counts.items():
        markers.update(dict.fromkeys(missing.intersection(parts[cell]), count))
        means_none_applies = has_several and (filled[cell] or not parts[cell])
        parsed[cell] = join_labels(given[cell]) if given[cell] or means_none_applies else ""
    return tuple(parsed[cell] for cell in cells)


def _as_sets(where: str, lists: Mapping[str, list[str]]) -> dict[str, set[str]]:
    """Returns the labels that each cell's list stands for."""
    lengths = {len(items) for items in lists.values() if items}
    is_binary = {item for items in lists.values() for item in items} == {"0", "1"}
    if is_binary and len(lengths) == 1 and min(lengths) > 1:
        # Lists such as [0, 1, 1] have a place for each label, whose number becomes its name.
        return {cell: {str(n) for n, x in enumerate(lists[cell]) if x == "1"} for cell in lists}
    for cell, items in lists.items():
        if len(set(items)) < len(items):
            raise UserError(
                f"{where} has {cell!r}, with a label twice. If those are coders' judgements, give "
                "each coder a row, or a column such as coder1."
            )
    return {cell: set(items) for cell, items in lists.items()}


def _group_by_post(votes: Sequence[_Vote]) -> list[list[_Vote]]:
    """Gathers the votes for each post: those with the same text, and either a coder or one id.

    Other rows with one text are separate posts, as copies are in any collection. But if most texts
    come several times, and their labels differ, the table is one of coders who have no names.
    """
    # One coder's spreadsheet may have changed a text's spaces, or how its accents are encoded.
    texts = [unicodedata.normalize("NFC", " ".join(vote.row.text.split())) for vote in votes]
    repeats = Counter(texts)
    mostly_repeats = sum(n > 1 for n in repeats.values()) > max(_FEW_POSTS, len(repeats) / 2)
    labels_differ = len({(x, vote.cells) for x, vote in zip(texts, votes, strict=True)}) > len(
        repeats
    )
    coded = {text for text, vote in zip(texts, votes, strict=True) if vote.coder}
    posts: dict[Hashable, list[_Vote]] = {}
    for text, vote in zip(texts, votes, strict=True):
        is_known_by_text = (mostly_repeats and labels_differ) or text in coded
        posts.setdefault(text if is_known_by_text else (text, vote.row.id), []).append(vote)
    return list(posts.values())


def _labels_by_coder(post: Sequence[_Vote], column: int) -> list[str]:
    """Returns a post's labels in one column. A coder who gave the same one twice counts once."""
    given = dict.fromkeys((vote.coder or n, vote.cells[column]) for n, vote in enumerate(post))
    return [label for _, label in given if label]


def _settle(posts: list[list[str]], known: LabelColumn | None) -> tuple[list[str], Agreement]:
    """Returns each post's label from its coders' labels, and how well those agree."""
    every_label = [label for labels in posts for label in labels]
    if all(len(labels) < 2 for labels in posts):
        return [labels[0] if labels else "" for labels in posts], Agreement.of([])

    # Coders who write `Yes` and `yes` agree, so each label gets its commonest spelling.
    forms = {label: canonical_form(label) for label in set(every_label)}
    spellings = {forms[label]: label for label, _ in reversed(Counter(every_label).most_common())}
    posts = [[spellings[forms[label]] for label in labels] for labels in posts]

    is_numeric = not any(isinstance(form, str) for form in forms.values())
    if is_numeric and (known.kind == "score" if known else are_scores(every_label)):
        scores = [[float(forms[label]) for label in labels] for labels in posts]
        alpha = krippendorff_alpha([values for values in scores if len(values) > 1])
        means = [f"{fmean(values):.12g}" if values else "" for values in scores]
        return means, replace(Agreement.of(posts), ties=0, alpha=alpha)
    has_several = any(len(split_labels(label)) != 1 for label in forms)
    settle = _majority_for_each_label if has_several else majority
    return [settle(labels) for labels in posts], Agreement.of(posts, settle)


def _majority_for_each_label(lists: Sequence[str]) -> str:
    """Returns the labels that most of a post's coders gave, or "" if they are tied on any."""
    counts = Counter(label for joined in lists for label in split_labels(joined))
    if not lists or any(2 * count == len(lists) for count in counts.values()):
        return ""
    return join_labels(label for label, count in counts.items() if 2 * count > len(lists))
