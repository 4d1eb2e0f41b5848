"""Merges the small increments that a stream leaves into a few large shards."""

from collections.abc import Iterable

from beam_pipelines.core.dataset.dataset import Increment
from beam_pipelines.core.dataset.rebuilding import replace_increments
from beam_pipelines.core.dataset.report.report import write_report_files
from beam_pipelines.core.dataset.writer import Writer

_TOKENS_IN_A_SMALL_SHARD = 400_000  # About a third of a full one.


def compact(writer: Writer) -> None:
    """Merges the small increments. It is safe to call beside other writers and readers.

    It does not apply the removals that are due.
    """
    log, is_done = writer.log, False
    while not is_done:
        with log.suppress_if_rebuilt():
            for group in _group_for_merging(log.refresh().increments):
                if len(group) > 1 or _is_scattered(group[0]):
                    replace_increments(log, writer.cleaner, group, with_records=True)
            is_done = True
    write_report_files(log)


def _group_for_merging(increments: Iterable[Increment]) -> list[list[Increment]]:
    """Groups the small increments together, and leaves each large one in a group of its own.

    Streamed posts stay apart from prepared ones, since only they expire from a stream's index.
    """
    groups: dict[object, list[Increment]] = {}
    for increment in increments:
        kind = "prepared" if increment.streamed_at is None else "streamed"
        groups.setdefault(kind if _is_small(increment) else increment.number, []).append(increment)
    return list(groups.values())


def _is_small(increment: Increment) -> bool:
    tokens = sum(shard.tokens for shard in increment.shards)
    return tokens < _TOKENS_IN_A_SMALL_SHARD * max(1, len(increment.of_kind("train")))


def _is_scattered(increment: Increment) -> bool:
    """True if an increment has many small shards, as it has after a migration."""
    is_many = len(increment.of_kind("train")) > 1
    return is_many and _is_small(increment) and not increment.is_rebuilt
