"""What rondine-estimate does: joins sheets to the posts, and reports the shares."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base import files
from beam_pipelines.core.base.console import say
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.write_table import check_table_output, write_table
from beam_pipelines.errors import UserError
from trainer.labels.agreement import Agreement
from trainer.labels.classes import canonical_form, clean_label, look_alike
from trainer.labels.label_lists import find_separator, labels_in
from trainer.labels.sampling import Selection
from trainer.labels.shares import FEWEST_LABELS, Estimator, GroupShares, Population
from trainer.prediction.results import printable_line
from trainer.workflows.shares.options import EstimateOptions
from trainer.workflows.shares.posts import Posts, open_posts, word_keys
from trainer.workflows.shares.sheets import (
    NOT_FOUND,
    PostFinder,
    SheetRow,
    find_sheets,
    has_columns,
    read_sheet,
)

WHOLE = "all"
FIGURE_CREATOR = "rondine-estimate"

_SCHEMA = pa.schema(
    {"group": pa.string(), "class": pa.string()}
    | dict.fromkeys(("share", "low", "high"), pa.float64())
    | dict.fromkeys(("posts", "labels"), pa.int64())
)
_FIGURE_FORMATS: tuple[Literal["pdf", "png"], ...] = ("pdf", "png")
_MOST_CLASSES = 200
_MOST_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Estimate:
    """The shares of the whole, which is the group `all`, and then those of each group."""

    classes: tuple[str, ...]
    groups: Mapping[str, GroupShares]
    by: str | None
    period: str | None  # It is set if the groups are days, weeks or months.
    notes: tuple[str, ...]  # What was counted, and what the user should know of the intervals.

    @property
    def table(self) -> pa.Table:
        """One row for each group and class. `low` and `high` are null with too few labels."""
        rows = [
            (name, label, *(None if np.isnan(x) else round(x, 6) for x in figures), *group[3:5])
            for name, group in self.groups.items()
            for label, *figures in zip(self.classes, *group[:3], strict=True)
        ]
        return pa.table(list(zip(*rows, strict=True)), schema=_SCHEMA)

    def figure(self, format: Literal["png", "pdf", "svg"] = "png") -> bytes:
        """Returns the content of a file that shows the shares and their intervals."""
        from trainer.workflows.shares.figure import draw_figure  # It loads Matplotlib.

        return draw_figure(self.classes, self.groups, self.by, self.period, format, FIGURE_CREATOR)

    def __str__(self) -> str:
        lines, width = [], max(map(len, self.classes))
        for name, group in self.groups.items():
            lines.append(f"{name}: {group.posts:,} posts, {group.labels:,} labels")
            if np.isnan(group.low).all():
                lines[-1] += ", too few for an interval"
            elif group.labels_to_halve:
                lines[-1] += f"; about {group.labels_to_halve:,} more would halve the intervals"
            for label, share, low, high in zip(self.classes, *group[:3], strict=True):
                interval = "" if np.isnan(low) else f"  ({low:.1%} to {high:.1%})"
                lines.append(f"  {label:<{width}}  {share:6.1%}{interval}")
        return "\n".join(map(printable_line, lines))


def run(options: EstimateOptions) -> Estimate:
    sheet_files = find_sheets(options.labels, "--labels")
    if options.output:
        _check_outputs(options.output)
    with open_posts(options) as posts:
        notes = list(posts.notes)
        sheets, votes = _join(sheet_files, posts, options, notes)
        texts = [rows[0].text or posts.masked_text(at) for at, rows in votes.items()]
        posts = posts.with_trained(list(votes), texts)
        classes, population = _population(posts, votes, notes)
    estimator = Estimator(population, sheets)
    notes += _describe_labels(population, sheets)
    if not estimator.draws and not population.is_labelled.all():
        raise UserError(
            " ".join(notes[1:]) + " No label is left that was drawn at random, so nothing can "
            "correct the count. Label a sheet from rondine-sample, with --pick=random.",
            flag="labels",
        )

    groups = {WHOLE: estimator.whole}
    if options.by:
        names = (f"{name} ({options.by})" if name == WHOLE else name for name in posts.group_names)
        groups |= zip(names, estimator.by_group(), strict=True)
    notes += _describe_intervals(posts, estimator, groups)
    estimate = Estimate(classes, groups, options.by, posts.period, tuple(notes))
    say("\n".join(map(printable_line, notes)))
    if options.output:
        _write(estimate, options.output)
    return estimate


def _figure_path(output: str, format: str) -> str:
    return f"{os.path.splitext(output)[0]}.{format}"


def _check_outputs(output: str) -> None:
    """Refuses to replace any file but an earlier estimate's."""
    check_table_output(output, ())
    for path in (output, *(_figure_path(output, format) for format in _FIGURE_FORMATS)):
        if not files.info(files.absolute(path)):
            continue
        if path == output:
            is_own = has_columns(path, _SCHEMA)
        else:
            is_own = FIGURE_CREATOR.encode() in files.read_file(files.absolute(path))
        if not is_own:
            raise UserError(
                f"{path} exists already, and is no earlier estimate. Name another --output.",
                flag="output",
            )


def _write(estimate: Estimate, output: str) -> None:
    write_table(output, _SCHEMA, [estimate.table])
    paths = [_figure_path(output, format) for format in _FIGURE_FORMATS]
    for path, format in zip(paths, _FIGURE_FORMATS, strict=True):
        folder, _, name = files.absolute(path).rpartition("/")
        files.Folder(folder).write(name, estimate.figure(format))
    say(f"Wrote the table to {output}, and the figure to {' and '.join(paths)}.")


def _join(
    sheet_files: Sequence[InputFile], posts: Posts, options: EstimateOptions, notes: list[str]
) -> tuple[list[Selection], dict[int, list[SheetRow]]]:
    """Returns each sheet's posts, and for each labelled post the rows that label it."""
    finder, sheets, votes = PostFinder(posts), [], defaultdict(list)
    for file in sheet_files:
        sheet = read_sheet(file, options.label_field, say)
        rows = finder.rows_of(sheet)
        is_found = rows != NOT_FOUND
        if not any(row.label for row in sheet):
            notes.append(f"{file.name} has nothing in a column called label.")
        is_drawn = any(row.chance > 0 for row in sheet)
        if finder.has_other_texts(sheet, rows) or (is_drawn and not is_found.any()):
            raise UserError(
                f"The ids of {file.name} do not name its posts in {options.input}. Give the posts "
                "that it was drawn from, or a labelled table of those. If a spreadsheet has "
                "changed the ids, copy them again from the sheet as it was written.",
                flag="labels",
            )
        if lost := [row.place for row, found in zip(sheet, is_found, strict=True) if not found]:
            notes.append(
                f"{len(lost):,} rows of {file.name} are left out, since {options.input} has no "
                f"such post. The first is {lost[0]}."
            )
        for row, at in zip(sheet, rows.tolist(), strict=True):
            if row.label and at != NOT_FOUND:
                votes[at].append(row)
        chances = np.array([row.chance for row in sheet])[is_found]
        rows, firsts = np.unique(rows[is_found], return_index=True)
        sheets.append(Selection(rows, chances[firsts]))
    if not votes:
        raise UserError(" ".join([*notes[1:], "No post has a label."]), flag="labels")
    return sheets, votes


def _population(
    posts: Posts, votes: Mapping[int, Sequence[SheetRow]], notes: list[str]
) -> tuple[tuple[str, ...], Population]:
    """Returns the classes, and the posts with their labels. Coders' ties are split evenly."""
    are_exclusive = posts.are_exclusive

    known, separator = set(map(_form, posts.classes)), None
    if not are_exclusive:
        cells = {row.label.casefold() for rows in votes.values() for row in rows}
        separator = find_separator(cells, "--labels", {name.casefold() for name in posts.classes})

    def parts(row: SheetRow) -> list[str]:
        if are_exclusive or _form(row.label) in known:
            return [row.label]
        return (
            []
            if _form(row.label) == "none"
            else list(filter(None, labels_in(row.label, separator)))
        )

    spellings = [
        (part, row.place) for rows in votes.values() for row in rows for part in parts(row)
    ]
    classes = _classes(posts.classes, spellings, notes)
    class_ids = {_form(label): index for index, label in enumerate(classes)}
    labels = np.zeros((len(posts), len(classes)), np.float32)
    judgements = []
    for at, rows in votes.items():
        given = [sorted({class_ids[_form(part)] for part in parts(row)}) for row in rows]
        judgements.append(list(map(str, given)))
        counts = np.bincount([index for ids in given for index in ids], minlength=len(classes))
        if are_exclusive:
            labels[at] = (counts == counts.max()) / np.count_nonzero(counts == counts.max())
        else:
            labels[at] = (1 + np.sign(2 * counts - len(rows))) / 2
    if (agreement := Agreement.of(judgements)).posts:
        alpha = "undefined" if agreement.alpha is None else f"{agreement.alpha:.3f}"
        notes.append(
            f"{agreement.posts:,} posts have several labels, and count once: by the majority, and "
            f"split if there is a tie. {agreement.disputed:,} are disputed, and Krippendorff's "
            f"alpha is {alpha}."
        )
    is_labelled = np.zeros(len(posts), bool)
    is_labelled[list(votes)] = True
    probs = np.pad(posts.probs, ((0, 0), (0, len(classes) - len(posts.classes))))
    return classes, Population(
        probs, labels, is_labelled, posts.is_trained, _copy_keys(posts), posts.groups, are_exclusive
    )


def _copy_keys(posts: Posts) -> np.ndarray:
    """Returns the posts' text keys, made equal for learnt posts that a sheet would show alike."""
    keys, rows = posts.text_keys.copy(), np.flatnonzero(posts.is_trained)
    _, firsts, of_row = np.unique(keys[rows], return_index=True, return_inverse=True)
    keys[rows] = word_keys([posts.masked_text(row) for row in rows[firsts]])[of_row]
    return keys


def _form(label: str) -> object:
    return canonical_form(clean_label(label))


def _classes(
    known: tuple[str, ...], spellings: Sequence[tuple[str, str]], notes: list[str]
) -> tuple[str, ...]:
    """Returns the model's classes, and then any others. `spellings` has each label and its place.

    Labels that differ only in letter case and the like are one class.
    """
    by_form = {_form(label): label for label in known}
    counts = Counter(_form(label) for label, _ in spellings)
    if known and spellings and counts.keys().isdisjoint(by_form) and len(known) > 1:
        label, place = spellings[0]
        raise UserError(
            f"No label is one of the model's classes, {_some(known)}: {place} has {label!r}.",
            flag="labels",
        )
    if len(counts) > max(_MOST_CLASSES, len(known)):
        raise UserError(f"--labels has {len(counts):,} different labels, too many for classes.")
    places = dict(reversed(spellings))
    new: list[str] = []
    for label, _ in Counter(label for label, _ in spellings).most_common():
        if _form(label) in by_form:
            continue
        # Beside a model's classes any lookalike is a slip. Without one, only a lone label is.
        rivals = known if counts[_form(label)] > 1 else by_form.values()
        if alike := [other for other in rivals if look_alike(label, other)]:
            raise UserError(
                f"{places[label]} has the label {label!r}, which looks like a misspelling of "
                f"{alike[0]!r}. Correct it, or rename it if it is a class of its own.",
                flag="labels",
            )
        by_form[_form(label)] = label
        new.append(label)
    if known and new:
        notes.append(
            f"The model has no class {_some(new)}, so the labels alone give that share. The first "
            f"such label is at {places[new[0]]}."
        )
    return (*known, *sorted(new, key=str.casefold))


def _describe_labels(population: Population, sheets: Sequence[Selection]) -> Iterator[str]:
    """Says which labels are no random sample, and why."""
    is_drawn = np.zeros(len(population), bool)
    for rows, chances in sheets:
        is_drawn[rows[chances > 0]] = True
    is_labelled, is_trained = population.is_labelled, population.is_trained
    if count := np.count_nonzero(is_labelled & is_trained):
        yield (
            f"{count:,} labelled posts trained the model or chose its checkpoint, so they are no "
            "random sample. To use labels for both jobs, fine-tune with --folds=5 and predict with "
            "--cross_fitted."
        )
    if count := np.count_nonzero(is_labelled & ~is_trained & ~is_drawn):
        yield f"{count:,} labelled posts have no chance, like picked ones, so they are no sample."
    if count := np.count_nonzero(is_drawn & ~is_trained & ~is_labelled):
        yield (
            f"{count:,} drawn posts have no label. The intervals hold if they were left for a "
            "reason that has nothing to do with their class, such as a lack of time."
        )


def _describe_intervals(
    posts: Posts, estimator: Estimator, groups: Mapping[str, GroupShares]
) -> Iterator[str]:
    population, whole = estimator.population, estimator.whole
    if posts.classes:
        yield f"{whole.labels:,} labels that were drawn at random correct the model's count."
    else:
        yield f"There are no probabilities of a model, so {whole.labels:,} labels stand alone."
    if count := np.count_nonzero(population.is_trained & ~population.is_labelled):
        yield (
            f"{count:,} posts that the model has learnt have no label here, so they count as it "
            "says. That widens the intervals, unless its training file is given as --labels too."
        )
    for draw in estimator.draws:
        if draw.is_lopsided:
            yield (
                f"A sheet's labels stand for only {1 - draw.missing(slice(None)):.0%} of the "
                "posts, and the rest are unlike them: rows were skipped or deleted for a reason, "
                "or the sheet was drawn from a part of the posts. The intervals allow that rest to "
                "be of any class. Label the skipped rows, or draw a new sheet."
            )
    if few := [name for name, group in groups.items() if np.isnan(group.low).all()]:
        yield (
            f"With too few labels (under {FEWEST_LABELS}), these get no interval, and their share "
            f"is only the model's count with the correction of the whole: {_some(few)}."
        )
    if whole.labels_to_halve:
        yield f"About {whole.labels_to_halve:,} more labels would halve the intervals of the whole."


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
