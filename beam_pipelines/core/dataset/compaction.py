"""Merges the small increments that a stream leaves into a few large shards."""

from collections.abc import Iterable

from beam_pipelines.core.dataset.dataset import Increment
from beam_pipelines.core.dataset.rebuilding import Drops, replace_increments
from beam_pipelines.core.dataset.report.report import write_views
from beam_pipelines.core.dataset.writer import Writer

_TOKENS_IN_A_SMALL_SHARD = 400_000  # About a third of a full one.


def compact(writer: Writer) -> None:
    """Safe beside other writers and readers. Removals that are due are left to their own step."""
    log, is_done = writer.log, False
    while not is_done:
        with log.unless_overtaken():
            for group in grouped(log.refresh().increments):
                if len(group) > 1 or _is_scattered(group[0]):
                    replace_increments(log, writer.cleaner, group, Drops(), merging=True)
            is_done = True
    write_views(log)


def grouped(increments: Iterable[Increment]) -> list[list[Increment]]:
    """Small increments together and each large one alone.

    Streamed posts stay apart from prepared ones, as only they pass a stream's horizon.
    """
    groups: dict[object, list[Increment]] = {}
    for each in increments:
        kind = "prepared" if each.streamed_at is None else "streamed"
        groups.setdefault(kind if _is_small(each) else each.number, []).append(each)
    return list(groups.values())


def _is_small(increment: Increment) -> bool:
    tokens = sum(shard.tokens for shard in increment.shards)
    return tokens < _TOKENS_IN_A_SMALL_SHARD * max(1, len(increment.of_kind("train")))


def _is_scattered(increment: Increment) -> bool:
    """As one is that a migration has made of many commits."""
    is_many = len(increment.of_kind("train")) > 1
    return is_many and _is_small(increment) and not increment.is_rebuilt
