"""The streaming Beam graph, for Dataflow: Pub/Sub messages in, one commit for each window."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.coders import PickleCoder
from apache_beam.metrics import Metrics
from apache_beam.transforms import trigger, userstate, window
from apache_beam.transforms.util import ReshufflePerKey
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from beam_pipelines.core.dataset.commits import Counts
from beam_pipelines.core.reading.posts import MAX_MESSAGE_BYTES
from beam_pipelines.core.reading.read_posts import read_message
from beam_pipelines.streaming import graph_steps
from beam_pipelines.streaming.graph_steps import Target
from beam_pipelines.streaming.sources.source import message_name

_LATENESS_SECONDS = 32 * 86400  # Longer than Pub/Sub keeps a message, so none is too late.


class AddToDataset(beam.PTransform):
    """Adds Pub/Sub messages to a dataset, with one commit for each window of `seconds`.

    Up to `shards` workers clean and label a window, and as many write it.
    """

    def __init__(self, target: Target, subscription: str, seconds: float, shards: int) -> None:
        super().__init__()
        self._target, self._subscription = target, subscription
        self._seconds, self._shards = seconds, shards

    def expand(self, messages: beam.PCollection) -> beam.PCollection:
        target = self._target
        blocks = (
            messages
            | beam.Map(_by_shard, self._shards)
            | "Clean" >> _EachWindow(self._seconds, _clean, target, self._subscription)
        )
        verdicts = (
            blocks
            | beam.Map(_fingerprints)
            | "Deduplicate" >> _EachWindow(self._seconds, _deduplicate, target)
        )
        if target.cleaner.settings.classifier:
            blocks |= "Label" >> beam.Map(_label, target)
        deduplicated = (
            (blocks | beam.Map(_block_by_tag), verdicts)
            | "BlocksAndVerdicts" >> beam.Flatten()
            | "WhenDeduplicated" >> beam.ParDo(_Gather())
        )
        outcomes = (
            deduplicated
            | "Write" >> beam.Map(_write, target)
            | "WhenAllWritten" >> beam.ParDo(_Gather())
            | beam.Map(_with_one_key)
            # This fixes what each commit holds before it is tried, and makes commits take turns.
            | ReshufflePerKey()
            | "Commit" >> beam.FlatMap(_commit, target)
        )
        # Pub/Sub has dropped the messages by now, and `remove` may cancel a run before its commit.
        # So each block is kept until its outcome is known.
        return (
            (deduplicated | beam.Map(_kept_until_committed), outcomes)
            | "BlocksAndOutcomes" >> beam.Flatten()
            | "WhenDecided" >> beam.ParDo(_Gather())
            | "WriteAgainIfLost" >> beam.FlatMap(_commit_if_lost, target)
        )


class _EachWindow(beam.PTransform):
    """Calls a function on each key's values in a window, and again on any that come late.

    A window's keys are remembered for as long as data may come late, so they must be few.
    """

    def __init__(self, seconds: float, function: Any, *arguments: Any) -> None:
        super().__init__()
        self._seconds, self._function, self._arguments = seconds, function, arguments

    def expand(self, pairs: beam.PCollection) -> beam.PCollection:
        windows = beam.WindowInto(
            window.FixedWindows(self._seconds),
            trigger=trigger.AfterWatermark(late=trigger.AfterCount(1)),
            accumulation_mode=trigger.AccumulationMode.DISCARDING,
            allowed_lateness=_LATENESS_SECONDS,
        )
        return (
            pairs
            | "InWindows" >> windows
            | beam.GroupByKey()
            | beam.FlatMap(self._function, *self._arguments)
            | "AcrossWindows" >> beam.WindowInto(window.GlobalWindows())
        )


def _part(tag: str, value: Any, *, index: Any, total: int) -> tuple[str, Any]:
    """Returns an element for `_Gather`: one of the `total` values that belong to a tag."""
    return tag, (index, total, value)


class _Gather(beam.DoFn):
    """Outputs the values of a tag's parts, sorted by index, once all have come, however late."""

    PARTS = userstate.BagStateSpec("parts", PickleCoder())
    COUNT = userstate.ReadModifyWriteStateSpec("count", beam.coders.VarIntCoder())

    def process(
        self,
        element: tuple[str, Any],
        parts: Any = beam.DoFn.StateParam(PARTS),  # noqa: B008
        count: Any = beam.DoFn.StateParam(COUNT),  # noqa: B008
    ) -> Iterator[Any]:
        index, total, part = element[1]
        arrived = (count.read() or 0) + 1
        if arrived < total:
            parts.add((index, part))
            count.write(arrived)
            return
        ordered = sorted([*parts.read(), (index, part)], key=lambda each: each[0])
        parts.clear()
        count.clear()
        yield [part for _, part in ordered]


def _by_shard(message: Any, shards: int) -> tuple[int, Any]:
    data = message.data[: MAX_MESSAGE_BYTES + 1]  # Enough to be rejected as too large.
    message_id = message.message_id or xxh3_64_hexdigest(data)
    return xxh3_64_intdigest(message_id.encode()) % shards, (message_id, data)


def _clean(group: tuple[int, Iterable[Any]], target: Target, subscription: str) -> Iterator[Any]:
    records = (
        (message_name(subscription, message_id), record)
        for message_id, data in group[1]
        for record in read_message(data, target.reading)
    )
    return graph_steps.clean(records, target)


def _label(block: Any, target: Target) -> Any:
    return graph_steps.label(block, target)


def _fingerprints(block: Any) -> tuple[int, Any]:
    """Gives all of a window's fingerprints one key, so that one worker compares them."""
    return 0, (block.tag, block.fingerprints)


def _deduplicate(group: tuple[int, Iterable[Any]], target: Target) -> Iterator[tuple[str, Any]]:
    for verdicts in graph_steps.deduplicate(group[1], target):
        yield _part(verdicts.block_tag, verdicts, index=1, total=2)


def _block_by_tag(block: Any) -> tuple[str, Any]:
    return _part(block.tag, block, index=0, total=2)


def _write(deduplicated: Any, target: Target) -> tuple[str, Any]:
    block, verdicts = deduplicated
    written = graph_steps.write(block, verdicts, target)
    return _part(verdicts.commit_tag, written, index=block.tag, total=verdicts.blocks_in_commit)


def _with_one_key(parts: Any) -> tuple[int, Any]:
    return 0, parts


def _commit(element: tuple[int, Any], target: Target) -> Iterator[tuple[str, Any]]:
    """Commits a window's blocks, and tells each block whether it was committed."""
    _, written = element
    counts = graph_steps.commit(written, target)
    _update_metrics(counts or Counts())
    for block in written:
        yield _part(block.verdicts.block_tag, counts is not None, index=1, total=2)


def _kept_until_committed(deduplicated: Any) -> tuple[str, Any]:
    block, _ = deduplicated
    return _part(block.tag, deduplicated, index=0, total=2)


def _commit_if_lost(decided: Any, target: Target) -> None:
    (block, verdicts), is_committed = decided
    if not is_committed:
        _update_metrics(graph_steps.commit_alone(block, verdicts, target))


def _update_metrics(counts: Counts) -> None:
    dropped = {f"dropped_{reason}": count for reason, count in counts.dropped.items()}
    labelled = {f"labelled_{label}": count for label, count in counts.labels.items()}
    for name, count in {"read": counts.read, "kept": counts.kept, **dropped, **labelled}.items():
        Metrics.counter("rondine", name).inc(count)
