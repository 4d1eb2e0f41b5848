"""Reads the posts to sample or to count: from files, from a labelled table, or from a dataset."""

import contextlib
import re
import tempfile
import zoneinfo
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.dataset.commits import CLASSIFIER
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.post_files import COPY_REASONS
from beam_pipelines.core.dataset.rebuilding import Drops, load_cleaner
from beam_pipelines.core.dataset.removal.bans import Bans
from beam_pipelines.core.dataset.removal.search import find_due
from beam_pipelines.core.dataset.stored_blocks import BlockFiles
from beam_pipelines.core.normalizers.identifiers import mask_identifiers
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.columns import CLASH_PREFIX, index_of, is_own_table
from beam_pipelines.core.reading.find_files import describe_skipped
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.listing import SkippedFile
from beam_pipelines.core.reading.open_table import Table, open_table
from beam_pipelines.core.reading.posts import NO_FIELD, Fields, FormatError, ReadSettings
from beam_pipelines.core.reading.raw_blocks import post_ids, to_blocks
from beam_pipelines.core.reading.read_posts import UNREADABLE_REASONS, check_unreadable
from beam_pipelines.errors import UserError
from trainer.labels.history import SeenTexts, TrainingHistory
from trainer.prediction.deletions import deleted_by_notices
from trainer.prediction.labelling_input import SKIPPED_COLUMN, dataset_at
from trainer.workflows.shares.options import EstimateOptions, PostsOptions

PERIODS = ("day", "week", "month")
NO_GROUP = "(none)"

_MOST_GROUPS = 10_000
_SHORTEST_GLOBAL_ID = 10  # A shorter id may be a row number, which other files use too.
# A spreadsheet writes `false` in its own language.
_FALSE = ("", "0", "0.0", "false", "falso", "faux", "falsch", "onwaar", "na", "nan")


@dataclass(frozen=True)
class Posts:
    """Every post that counts, in the input's order. Only the texts are not in memory."""

    ids: pa.ChunkedArray
    text_keys: np.ndarray  # uint64 [posts]: equal for equal texts.
    classes: tuple[str, ...]  # The model's. Without a model there are none.
    probs: np.ndarray  # float32 [posts, classes]
    is_trained: np.ndarray  # bool [posts]
    groups: np.ndarray  # int [posts]: places in `group_names`.
    group_names: tuple[str, ...]
    period: str | None  # One of `PERIODS`, if the groups are those.
    files: tuple[InputFile, ...]
    notes: tuple[str, ...]  # What was counted, and what was not.
    spool: IO[bytes]  # The texts, end to end.
    spans: np.ndarray  # int64 [posts, 2]: where each text starts in the spool, and its length.
    seen: SeenTexts | None = None  # A dataset has this in place of a column `trained_on`.

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def are_exclusive(self) -> bool:
        """False for a model that gives a post any number of classes."""
        return len(self.classes) < 2 or bool(np.abs(self.probs.sum(axis=1) - 1).mean() < 0.01)

    def with_note(self, note: str) -> "Posts":
        return replace(self, notes=(*self.notes, note))

    def with_trained(self, rows: Sequence[int], texts: Sequence[str]) -> "Posts":
        """Marks the posts whose text in a sheet a dataset's model has learnt, and their copies.

        The dataset's own texts cannot show that, since they are normalized in its way.
        """
        if not self.seen:
            return self
        learnt = self.text_keys[rows][self.seen.trained_on(texts)]
        return replace(self, is_trained=np.isin(self.text_keys, learnt))

    def masked_text(self, row: int) -> str:
        """Returns a post's text as a sheet shows it."""
        start, length = self.spans[row]
        self.spool.seek(start)
        return mask_identifiers(self.spool.read(length).decode())


class _Columns(NamedTuple):
    """Which of the input's own columns are needed."""

    probabilities: dict[str, str]  # By class.
    trained_on: str | None
    group: str | None
    source_file: str | None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (*self.probabilities.values(), *self[1:]))))


class _Block(NamedTuple):
    """Some records of the input."""

    records: pa.Table  # It has `id`, `text`, `file`, `created_at`, and `reason` for no post.
    cells: dict[str, pa.ChunkedArray]  # By the names in `_Columns`.


def word_keys(texts: Sequence[str]) -> np.ndarray:
    """Returns a hash of each text that ignores letter case, spaces, signs and emoji."""
    return text_hashes([re.sub(r"\W", "", text.casefold()) for text in texts])


@contextlib.contextmanager
def open_posts(options: PostsOptions) -> Iterator[Posts]:
    """Reads --input. The posts' texts can be had until the block ends."""
    dataset = dataset_at(re.sub(r"/(labels|copies)/?$", "/corpus", options.input))
    with tempfile.TemporaryFile() as spool:
        if dataset:
            yield dataset.read_consistently(lambda now: _read_dataset(now, options, spool))
        else:
            yield _read_files(options, spool)


def _read_dataset(dataset: Dataset, options: PostsOptions, spool: IO[bytes]) -> Posts:
    names = BlockFiles("", ()).read_corpus(dataset.folder, dataset.settings).column_names
    columns = _find_columns(names, options, " A dataset has only the columns of --keep_fields.")
    posts = _collect(_dataset_blocks(dataset, columns), columns, options, spool)
    if history := TrainingHistory.read(dataset.folder / CLASSIFIER):
        seen = SeenTexts(history, Preprocessing.read(dataset.folder / CLASSIFIER))
        posts = replace(posts, seen=seen)
    copies = sum(shard.rows for shard in dataset.shards("copies"))
    # A dataset of an earlier release has dropped its copies for good.
    others = sum(dataset.counts.dropped.values()) - copies
    return posts.with_note(
        f"Its {copies:,} copies were read, but not the {others:,} other records that it dropped."
    )


def _read_files(options: PostsOptions, spool: IO[bytes]) -> Posts:
    table = open_table(options.input, ReadSettings(Fields(options.text_field), options.encoding))
    table = _without_own_tables(table)
    header, text = table.header(), options.text_field
    names, columns = header.names, _find_columns(header.names, options)
    if not (header.has_text or text) and isinstance(options, EstimateOptions):
        # An estimate needs no texts, which people take out to share a table. The reader wants one.
        text = next(iter(columns.probabilities.values()), None)
    time = options.time_field if options.by and not columns.group else NO_FIELD
    # Authors say which posts are private or deleted. A labelled table has those blanked already.
    author = NO_FIELD if columns.probabilities else None
    fields = Fields(text, time, author, columns.names)
    table = replace(table, settings=replace(table.settings, fields=fields))
    say(table.describe())
    posts = _collect(_file_blocks(table, columns), columns, options, spool)
    if {"removal_keys", "split"} <= {*names}:
        posts = posts.with_note(
            "It holds a dataset's corpus without the copies, so each text counts once. To count "
            "every post, label the files that the dataset was made from, or prepare it with "
            "--classifier and give the dataset itself."
        )
    return replace(posts, files=table.files)


def _without_own_tables(table: Table) -> Table:
    """Passes over sheets and labelled tables that lie among the posts, which they would repeat."""
    columns = {file: replace(table, files=(file,)).columns for file in table.files}
    kept = [file for file, names in columns.items() if not is_own_table(names)]
    kept = kept or [file for file, names in columns.items() if "chance" not in names] or [*columns]
    if skipped := [SkippedFile(file.name, "written by Rondine") for file in columns.keys() - kept]:
        say(describe_skipped(sorted(skipped)))
    return replace(table, files=tuple(kept))


def _find_columns(names: Sequence[str], options: PostsOptions, hint: str = "") -> _Columns:
    # A table may have been labelled twice. Each model's answers end with a column `skipped`.
    plain = [re.sub(f"^({CLASH_PREFIX})+", "", name) for name in names]
    ends = [0, 0, *(index for index, name in enumerate(plain) if name == SKIPPED_COLUMN)]
    added = dict(zip(plain[ends[-2] :], names[ends[-2] :], strict=True))
    label_columns = [
        name.removeprefix("label_")
        for name in added
        if name.startswith("label_")
        and any(other.startswith(f"probability{name.removeprefix('label')}_") for other in added)
    ]
    prefix = "probability_"
    if label_columns:
        if options.label_field not in label_columns:
            raise UserError(
                f"{options.input} has several label columns. Give one as --label_field: "
                f"{', '.join(label_columns)}.",
                flag="label_field",
            )
        prefix += f"{options.label_field}_"
    probabilities = {
        name.removeprefix(prefix): added[name] for name in added if name.startswith(prefix)
    }
    if not probabilities and {"score", "truncated"} <= added.keys():
        raise UserError(f"{options.input} has a model's scores, and shares need classes.")
    group = None
    if options.by and (options.by in names or options.by not in PERIODS):
        try:
            group = names[index_of(names, options.by)]
        except FormatError as error:
            raise UserError(
                f"--by takes day, week, month or a column of {options.input}: {error}.{hint}",
                flag="by",
            ) from None
    return _Columns(
        probabilities,
        trained_on=added.get("trained_on") if probabilities else None,
        group=group,
        source_file=added.get("source_file"),
    )


def _dataset_blocks(dataset: Dataset, columns: _Columns) -> Iterator[_Block]:
    """Yields the corpus and the copies. A post whose removal is due has its reason."""
    drops = Drops()
    if dataset.due:
        bans = Bans().with_files(dataset.folder, dataset.data_files)
        drops = find_due(dataset, load_cleaner(dataset), bans).drops
    for block in BlockFiles.among(dataset.data_files):
        parts = [
            read(dataset.folder, dataset.settings)
            for read in (block.read_corpus, block.read_copies)
        ]
        posts = pa.concat_tables(parts, promote_options="default")
        reasons: list[str | None] = [None] * len(posts)
        for row, verdict in drops.of(block.stem).items():
            if row < len(posts) and verdict.reason and verdict.reason not in COPY_REASONS:
                reasons[row] = verdict.reason
        records = {
            "id": posts["id"],
            # With --keep_fields=text, a dataset has the text as it was typed.
            "text": posts["raw_text" if "raw_text" in posts.column_names else "text"],
            "file": posts["source_file"].fill_null(""),
            "created_at": posts["created_at"],
            "reason": pa.array(reasons, pa.string()),
        }
        yield _Block(pa.table(records), {name: posts[name] for name in columns.names})


def _file_blocks(table: Table, columns: _Columns) -> Iterator[_Block]:
    deleted = {} if columns.probabilities else deleted_by_notices(table)
    for file in table.files:
        positions = [place for path, place, _ in deleted if path == file.display_path]
        count, causes = 0, []
        for block in to_blocks(zip(repeat(file.name), file.posts(table.settings))):
            is_deleted = pc.is_in(block["position"], pa.array(positions, pa.int64()))
            records = {
                "id": post_ids(block),
                "text": block["raw"],
                "file": block["file"],
                "created_at": block["created_at"],
                "reason": pc.if_else(is_deleted, "removed", block["reason"]),
            }
            cells = {
                name: pc.list_element(block["fields"], index)
                for index, name in enumerate(columns.names)
            }
            yield _Block(pa.table(records), cells)
            count += len(block)
            is_unreadable = pc.is_in(block["reason"], pa.array(UNREADABLE_REASONS))
            causes += block["detail"].filter(is_unreadable).to_pylist()
        check_unreadable(file.display_path, count, len(causes), causes[0] if causes else "")


def _collect(
    blocks: Iterable[_Block], columns: _Columns, options: PostsOptions, spool: IO[bytes]
) -> Posts:
    """Keeps what is needed of each post, and each post once."""
    spool.seek(0)
    left_out: Counter[str] = Counter()
    parts = [_compact(block, columns, options, spool, left_out) for block in blocks]
    if not sum(map(len, parts)):
        raise UserError(f"{options.input} has no posts{_describe(left_out)}.", flag="input")
    table = pa.concat_tables(parts)
    lengths = table["length"].to_numpy().astype(np.int64)
    spans = np.column_stack([lengths.cumsum() - lengths, lengths])

    keys = table["id_key"].to_numpy()
    if len(table["file_key"].unique()) > 1:
        is_local = pc.less(pc.utf8_length(table["id"]), _SHORTEST_GLOBAL_ID).to_numpy()
        keys = keys + table["text_key"].to_numpy() * is_local
    # The last row with an id is the post's latest version.
    rows = np.sort(len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1])
    left_out["with an id that another row has"] = len(keys) - len(rows)
    table = table.take(rows)

    period = None if columns.group else options.by
    names = table["group"].unique().to_pylist()
    if period and names == [NO_GROUP]:
        raise UserError(
            f"--by={period} needs the posts' times, and {options.input} has none. Name "
            "their column with --time_field.",
            flag="by",
        )
    if len(names) > _MOST_GROUPS:
        raise UserError(f"--by={options.by} makes {len(names):,} groups, too many.", flag="by")
    names.sort(key=_natural_order)
    probs = np.empty((len(rows), len(columns.probabilities)), np.float32)
    for index in range(probs.shape[1]):
        probs[:, index] = table[f"probability {index}"].to_numpy()
    return Posts(
        ids=table["id"],
        text_keys=table["text_key"].to_numpy(),
        classes=tuple(columns.probabilities),
        probs=probs,
        is_trained=table["is_trained"].to_numpy(),
        groups=pc.index_in(table["group"], pa.array(names)).to_numpy(),
        group_names=tuple(names),
        period=period,
        files=(),
        notes=(f"{options.input} has {len(rows):,} posts{_describe(+left_out)}.",),
        spool=spool,
        spans=spans[rows],
    )


def _compact(
    block: _Block,
    columns: _Columns,
    options: PostsOptions,
    spool: IO[bytes],
    left_out: Counter[str],
) -> pa.Table:
    """Returns a block's posts without their texts, which go to the spool. Counts the others."""
    records, cells = block
    probs = [_numbers(cells[name], name, options) for name in columns.probabilities.values()]
    reasons = pc.replace_substring(records["reason"], "_", " ")
    is_empty = pc.equal(pc.utf8_trim_whitespace(records["text"]), "")
    reasons = pc.coalesce(reasons, pc.if_else(is_empty, "with no text", None))
    for column in probs:
        has_no_answer = pc.is_null(column, nan_is_null=True)
        reasons = pc.coalesce(reasons, pc.if_else(has_no_answer, "with no answer", None))
    left_out.update(reasons.drop_null().to_pylist())

    def cell_texts(name: str) -> pa.ChunkedArray:
        return pc.utf8_trim_whitespace(cells[name].cast(pa.string())).fill_null("")

    is_trained, groups = pa.repeat(False, len(records)), pa.repeat("", len(records))
    if columns.trained_on:
        marks = pc.utf8_lower(cell_texts(columns.trained_on))
        is_trained = pc.invert(pc.is_in(marks, pa.array(_FALSE)))
    if columns.group:
        groups = cell_texts(columns.group)
    elif options.by:
        groups = _periods(records["created_at"], options.by, options.time_zone)
    table = pa.table(
        {
            "id": records["id"],
            "text": records["text"].cast(pa.binary()),
            "file": cell_texts(columns.source_file) if columns.source_file else records["file"],
            "is_trained": is_trained,
            "group": pc.if_else(pc.equal(groups, ""), NO_GROUP, groups),
        }
        | {f"probability {index}": column for index, column in enumerate(probs)}
    ).filter(reasons.is_null())
    spool.writelines(table["text"].to_pylist())
    table = table.append_column("length", pc.binary_length(table["text"]))
    for name in ("id", "text", "file"):
        table = table.append_column(f"{name}_key", pa.array(text_hashes(table[name])))
    return table.drop_columns(["text", "file"])


def _numbers(cells: pa.ChunkedArray, name: str, options: PostsOptions) -> pa.ChunkedArray:
    """Returns a column of probabilities as float32, with nulls for empty cells."""
    if pa.types.is_string(cells.type):
        cells = pc.replace_substring(cells, ",", ".")
        cells = pc.if_else(pc.is_in(cells, pa.array(["", "NA"])), None, cells)
    try:
        return cells.cast(pa.float32())
    except pa.ArrowInvalid:
        raise UserError(f"The column {name} of {options.input} holds more than numbers.") from None


def _periods(times: pa.ChunkedArray, period: str, time_zone: str) -> pa.ChunkedArray:
    """Names each time's day, its week by that week's Monday, or its month."""
    try:
        zoneinfo.ZoneInfo(time_zone)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise UserError(
            f"--time_zone={time_zone} is not known. Write it as in Europe/Rome.", flag="time_zone"
        ) from None
    local = pc.local_timestamp(times.cast(pa.timestamp("us", time_zone)))
    days = pc.floor_temporal(local, unit=period).cast(pa.date32()).cast(pa.string())
    return (pc.utf8_slice_codeunits(days, 0, 7) if period == "month" else days).fill_null("")


def _natural_order(name: str) -> tuple[bool, list[str]]:
    """Sorts 9 before 10, and the posts that are in no group last."""
    parts = re.split(r"(\d+)", name.casefold())
    return name == NO_GROUP, [
        *(part.zfill(20) if part.isdecimal() else part for part in parts),
        name,
    ]


def _describe(left_out: Counter[str]) -> str:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in left_out.most_common())
    return f", not counting these rows: {reasons}" if reasons else ""
