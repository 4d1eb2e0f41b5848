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
from beam_pipelines.streaming import graph_steps as steps
from beam_pipelines.streaming.graph_steps import Target
from beam_pipelines.streaming.sources.source import message_name

_LATENESS_SECONDS = 32 * 86400  # Longer than Pub/Sub keeps a message, so none is too late.


class AddToDataset(beam.PTransform):
    """PubsubMessage -> nothing. Up to `shards` workers clean a window, and as many write it."""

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
        rulings = (
            blocks | beam.Map(_fingerprints) | "Judge" >> _EachWindow(self._seconds, _judge, target)
        )
        judged = (
            (blocks | beam.Map(_block_by_tag), rulings)
            | "BlocksAndRulings" >> beam.Flatten()
            | "WhenJudged" >> beam.ParDo(_Gather())
        )
        outcomes = (
            judged
            | "Write" >> beam.Map(_write, target)
            | "WhenAllWritten" >> beam.ParDo(_Gather())
            | beam.Map(_in_one_line)
            # Fixes what each commit holds before it is tried, and makes them take turns.
            | ReshufflePerKey()
            | "Commit" >> beam.FlatMap(_commit, target)
        )
        # Pub/Sub no longer has the messages, and `remove` may cancel a run before its commit.
        return (
            (judged | beam.Map(_kept_until_committed), outcomes)
            | "BlocksAndOutcomes" >> beam.Flatten()
            | "WhenDecided" >> beam.ParDo(_Gather())
            | "WriteAgainIfLost" >> beam.FlatMap(_commit_if_lost, target)
        )


class _EachWindow(beam.PTransform):
    """(int, value) -> what a function makes of each key's values in a window, and of late ones.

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


class _Gather(beam.DoFn):
    """(tag, (place, total, part)) -> a tag's parts in order, once all have come, however late."""

    PARTS = userstate.BagStateSpec("parts", PickleCoder())
    COUNT = userstate.ReadModifyWriteStateSpec("count", beam.coders.VarIntCoder())

    def process(
        self,
        element: tuple[str, Any],
        parts: Any = beam.DoFn.StateParam(PARTS),  # noqa: B008
        count: Any = beam.DoFn.StateParam(COUNT),  # noqa: B008
    ) -> Iterator[Any]:
        place, total, part = element[1]
        if (arrived := (count.read() or 0) + 1) < total:
            parts.add((place, part))
            count.write(arrived)
            return
        every = sorted([*parts.read(), (place, part)], key=lambda each: each[0])
        parts.clear()
        count.clear()
        yield [part for _, part in every]


def _by_shard(message: Any, shards: int) -> tuple[int, Any]:
    data = message.data[: MAX_MESSAGE_BYTES + 1]  # Enough to be rejected as too large.
    id = message.message_id or xxh3_64_hexdigest(data)
    return xxh3_64_intdigest(id.encode()) % shards, (id, data)


def _clean(group: tuple[int, Iterable[Any]], target: Target, subscription: str) -> Iterator[Any]:
    records = (
        (message_name(subscription, id), record)
        for id, data in group[1]
        for record in read_message(data, target.reading)
    )
    return steps.clean(records, target)


def _fingerprints(block: Any) -> tuple[int, Any]:
    return 0, (block.tag, block.fingerprints)


def _judge(group: tuple[int, Iterable[Any]], target: Target) -> Iterator[tuple[str, Any]]:
    for ruling in steps.judge(group[1], target):
        yield ruling.block, (1, 2, ruling)


def _block_by_tag(block: Any) -> tuple[str, Any]:
    return block.tag, (0, 2, block)


def _write(judged: Any, target: Target) -> tuple[str, Any]:
    block, ruling = judged
    return ruling.commit, (block.tag, ruling.blocks, steps.write(block, ruling, target))


def _in_one_line(parts: Any) -> tuple[int, Any]:
    return 0, parts


def _commit(element: tuple[int, Any], target: Target) -> Iterator[tuple[str, Any]]:
    counts = steps.commit(parts := element[1], target)
    _count(counts or Counts())
    for part in parts:
        yield part.ruling.block, (1, 2, counts is not None)


def _kept_until_committed(judged: Any) -> tuple[str, Any]:
    return judged[0].tag, (0, 2, judged)


def _commit_if_lost(decided: Any, target: Target) -> None:
    (block, ruling), is_committed = decided
    if not is_committed:
        _count(steps.commit_alone(block, ruling, target))


def _count(counts: Counts) -> None:
    dropped = {f"dropped_{reason}": count for reason, count in counts.dropped.items()}
    for name, count in {"read": counts.read, "kept": counts.kept, **dropped}.items():
        Metrics.counter("rondine", name).inc(count)
