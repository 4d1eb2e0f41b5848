"""What rondine-sample does: chooses posts, and writes them as a sheet."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base import files
from beam_pipelines.core.base.console import say
from beam_pipelines.core.reading.columns import ADDED_ID
from beam_pipelines.core.reading.spreadsheets import is_rewritten
from beam_pipelines.core.reading.write_table import check_table_output, write_table
from beam_pipelines.errors import UserError
from trainer.labels import sampling
from trainer.labels.shares import FEWEST_LABELS
from trainer.prediction.results import printable_line
from trainer.workflows.shares.options import SampleOptions
from trainer.workflows.shares.posts import Posts, open_posts
from trainer.workflows.shares.sheets import (
    NOT_FOUND,
    SHEET_SCHEMA,
    PostFinder,
    find_sheets,
    has_columns,
    read_sheet,
)


@dataclass(frozen=True)
class Sheet:
    """What `sample` has written."""

    rows: int
    classes: tuple[str, ...]  # The model's, if --input is labelled.
    notes: tuple[str, ...]


def run(options: SampleOptions) -> Sheet:
    earlier = find_sheets(options.exclude, "--exclude")
    check_table_output(options.output, ())
    _check_not_replacing(options.output, [file.stored_path for file in earlier])
    with open_posts(options) as posts:
        check_table_output(options.output, posts.files)
        notes = list(posts.notes)
        is_free, finder = ~posts.is_trained, PostFinder(posts)
        if trained := np.count_nonzero(posts.is_trained):
            notes.append(f"{trained:,} of them are passed over, since the model has learnt them.")
        for file in earlier:
            rows = finder.rows_of(read_sheet(file))
            rows = rows[rows != NOT_FOUND]
            is_free[rows] = False
            notes.append(f"{len(rows):,} of them are passed over, since {file.name} has them.")
        if not is_free.any():
            raise UserError(" ".join([*notes, "None is left to draw."]))

        # With the same seed, a later sheet must not depend on an earlier one.
        rng = np.random.default_rng([options.random_seed, int(is_free.sum())])
        if options.pick == "random":
            chosen = sampling.draw(np.flatnonzero(is_free), posts.groups, options.size, rng)
            notes += _check_groups(options, posts, is_free, chosen.rows)
            is_all = len(chosen.rows) == is_free.sum()
            how = "which is all that there are to draw" if is_all else "drawn at random"
        else:
            ranked, how = _ranked(options, posts, is_free)
            chosen = sampling.pick(ranked, posts.groups, options.size, rng)
        _write_sheet(options.output, posts, chosen)

    evenly = f", evenly by {options.by}" if options.by else ""
    classes = f" with one of {', '.join(posts.classes)}" if posts.classes else ""
    notes.append(f"Wrote {len(chosen.rows):,} posts to {options.output}, {how}{evenly}.")
    notes.append(
        f"Fill in its label column{classes}, from the top. It is then a --train_file"
        + (", and the --labels of rondine-estimate." if options.pick == "random" else ".")
    )
    say("\n".join(map(printable_line, notes)))
    return Sheet(len(chosen.rows), posts.classes, tuple(notes))


def _write_sheet(output: str, posts: Posts, chosen: sampling.Selection) -> None:
    columns = [
        posts.ids.take(chosen.rows),
        [posts.masked_text(row) for row in chosen.rows],
        pa.array(chosen.chances, mask=np.isnan(chosen.chances)),
        pa.nulls(len(chosen.rows), pa.string()),
    ]
    sheet = pa.table(columns, schema=SHEET_SCHEMA)
    # Programs get the ids bare. A spreadsheet would round those, so it gets a guarded copy.
    if output.lower().endswith(".csv") and any(map(is_rewritten, sheet["id"].to_pylist())):
        sheet = sheet.append_column(ADDED_ID, sheet["id"])
    write_table(output, sheet.schema, [sheet])


def _check_not_replacing(output: str, excluded: list[str]) -> None:
    """Refuses to replace any file but a sheet that has no label yet, and that is not excluded."""
    path = files.absolute(output)
    if not files.info(path):
        return
    is_blank = has_columns(output, SHEET_SCHEMA) and not any(
        row.label for file in find_sheets([output], "--output") for row in read_sheet(file)
    )
    if path in excluded or not is_blank:
        raise UserError(f"--output={output} exists already. Name another file.", flag="output")


def _check_groups(
    options: SampleOptions, posts: Posts, is_free: np.ndarray, rows: np.ndarray
) -> list[str]:
    """Refuses a draw that leaves a group out. Returns a note if the groups get too few posts."""
    groups = len(np.unique(posts.groups[is_free]))
    if groups > len(rows):
        raise UserError(
            f"--by={options.by} makes {groups:,} groups, more than --size={options.size}. Use "
            "fewer groups, or a larger size.",
            flag="by",
        )
    most = np.bincount(posts.groups[rows]).max()
    if groups == 1 or most >= FEWEST_LABELS or len(rows) < options.size:
        return []
    return [
        f"Each of the {groups:,} groups gets at most {most} posts, and needs {FEWEST_LABELS} "
        "labels for an interval of its own."
    ]


def _ranked(options: SampleOptions, posts: Posts, is_free: np.ndarray) -> tuple[np.ndarray, str]:
    """Returns the rows to pick from, best first, and the words that describe them."""
    if len(posts.classes) < 2:
        raise UserError(
            f"--pick={options.pick} needs a model's probabilities, and {options.input} has none. "
            "Label it with rondine-predict first.",
            flag="pick",
        )
    # A second label for the same text would teach a model nothing.
    rows = np.unique(posts.text_keys, return_index=True)[1]
    rows = np.sort(rows[~np.isin(posts.text_keys[rows], posts.text_keys[~is_free])])
    if not len(rows):
        raise UserError(f"Every text of {options.input} has been learnt or excluded already.")
    if options.pick == "unsure":
        order = sampling.by_doubt(posts.probs[rows], posts.are_exclusive)
        return rows[order], "those that the model is least sure of"
    rare = sampling.rare_classes(posts.probs)
    names = " or ".join(posts.classes[index] for index in rare)
    return rows[
        sampling.by_likelihood(posts.probs[rows][:, rare])
    ], f"those likeliest to be {names}"
