"""The local service: take a batch, write its files, commit, and only then acknowledge.

Beam's local runners cannot stream without losing messages, and starting a pipeline for each batch
costs most of a second. So this loop calls the stages' own functions.
"""

import contextlib
import math
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from beam_pipelines.core.base import files
from beam_pipelines.core.base.console import say, stage_progress
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.appending import Appender
from beam_pipelines.core.dataset.commits import Counts
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import Conflict, new_tag
from beam_pipelines.core.dataset.post_files import has_edits
from beam_pipelines.core.dedup.index import FingerprintIndex
from beam_pipelines.core.options.flags import StreamOptions
from beam_pipelines.core.reading.posts import ReadSettings
from beam_pipelines.core.reading.raw_blocks import to_blocks
from beam_pipelines.errors import UserError
from beam_pipelines.streaming.housekeeping import HousekeepingProcess, keep_house
from beam_pipelines.streaming.monitor import Status, serving
from beam_pipelines.streaming.plan import StreamPlan
from beam_pipelines.streaming.sources.child_process import SourceProcess
from beam_pipelines.streaming.sources.folder import FolderSource
from beam_pipelines.streaming.sources.jetstream import JetstreamSource, Server
from beam_pipelines.streaming.sources.pubsub import SubscriptionSource
from beam_pipelines.streaming.sources.source import OUTAGES, Backoff, Batch, Source

ResultT = TypeVar("ResultT")

_TICK_SECONDS = 0.1
_IDLE_SECONDS = 5.0  # How often a service without records looks at other writers' commits.
# Deletions are applied this often, which leaves them ten minutes to be done within the hour.
_HOUSEKEEPING_SECONDS = 3000.0
# After an edit or a failure they are applied sooner, but in no more than this share of the time.
_MOST_TIME_FOR_HOUSEKEEPING = 0.2
_RECORDS_A_SECOND = 4000  # A large batch closes early, by about the time it takes to write.
# A classifier may be a hundred times slower, so its batches are sized to take about this long.
_SECONDS_TO_LABEL = 8.0
_FIRST_RECORDS_TO_LABEL = 1000
_SECONDS_TO_STOP = 20.0  # Kubernetes kills a process 30 seconds after its SIGTERM.
_INCREMENTS_IN_A_QUICK_REPORT = 100  # The report reads the statistics of each.


class _OutOfTime(Exception):
    """The service was told to stop, and the work in hand takes too long to wait for."""


@dataclass
class _Shutdown:
    """Gives the work in hand a limited time once `stop` is set."""

    stop: threading.Event
    deadline: float = math.inf

    def check_time(self) -> None:
        if self.stop.is_set():
            self.deadline = min(self.deadline, time.monotonic() + _SECONDS_TO_STOP)
        if time.monotonic() > self.deadline:
            raise _OutOfTime


def cache_folder(options: StreamOptions, dataset: Folder) -> Path:
    """Returns the local folder that holds the index of a stream into this dataset."""
    root = Path(options.cache_dir or files.cache_root()).expanduser().absolute()
    return root / f"stream-{xxh3_64_hexdigest(os.fsencode(dataset.path))}"


def serve(options: StreamOptions, plan: StreamPlan, stop: threading.Event) -> None:
    """Adds posts to the dataset until `stop` is set."""
    status, cache = Status(), Folder(str(cache_folder(options, plan.folder)))
    index = cache.join("index.sqlite")
    with contextlib.ExitStack() as stack:
        try:  # A second service would be safe, but is surely a mistake.
            for folder in (plan.folder, cache):
                stack.enter_context(folder.lock())
        except files.FolderLocked:
            raise UserError(f"Another Rondine process is writing to {plan.folder.path}.") from None
        if options.port:
            stack.enter_context(serving(status, options.port))
        if not cache.exists("owner"):
            cache.write("owner", new_tag().encode(), durable=True)
        try:
            writer = plan.open_writer(cache.read("owner").decode())
            shutdown = _Shutdown(stop)
            appender = Appender(writer, index, options.horizon_seconds, shutdown.check_time)
            with contextlib.closing(appender):
                _Service(options, plan.reading, appender, status, shutdown).run()
        except sqlite3.DatabaseError as error:
            FingerprintIndex.discard(index)
            raise UserError(
                f"The index in {cache.path} failed ({error}) and was removed. Start again to "
                "rebuild it, if need be with a --cache_dir that has more room."
            ) from None
    say(f"Stopped. {_describe(status.counts)}")


def _describe(counts: Counts) -> str:
    dropped = "".join(f", {count:,} {reason}" for reason, count in counts.dropped.items())
    return f"{counts.read:,} read, {counts.kept:,} kept{dropped}."


def _say_removed(posts: int) -> None:
    if posts:
        say(f"Posts removed, as deletion notices and edits asked: {posts:,}.")


class _Service:
    """The loop that fills a batch from the source, commits it, and acknowledges it."""

    def __init__(
        self,
        options: StreamOptions,
        reading: ReadSettings,
        appender: Appender,
        status: Status,
        shutdown: _Shutdown,
    ) -> None:
        self._options, self._reading, self._appender = options, reading, appender
        self._folder, self._status = appender.writer.log.folder, status
        self._stop, self._check_time = shutdown.stop, shutdown.check_time
        is_labelled = appender.writer.dataset.settings.classifier
        self._most_records = _FIRST_RECORDS_TO_LABEL if is_labelled else math.inf
        self._source_backoff = Backoff()
        self._housekeeping: HousekeepingProcess | None = None
        self._housekeeping_began = self._rested_at = time.monotonic()
        self._is_housekeeping_urgent = False

    def run(self) -> None:
        try:
            self._run()
        except _OutOfTime:
            self._leave_unfinished()
        finally:
            if self._housekeeping:
                self._housekeeping.close()
        if self._appender.writer.dataset.due:
            say(
                "Some deletions are still due. They are applied when the stream starts again, or "
                f"by rondine-dataset compact --data={self._options.output}."
            )

    def _leave_unfinished(self) -> None:
        """Ends the housekeeping and deletes its files. What it had not committed stays due."""
        if self._housekeeping:
            self._housekeeping.close()
            self._retry(self._appender.writer.log.sweep)
        self._retry(self._appender.writer.log.refresh)

    def _run(self) -> None:
        options = self._options
        with stage_progress("Indexing"):
            dataset = self._appender.catch_up()
        self._is_housekeeping_urgent = bool(dataset.due)
        name = Server.at(options.input).name if options.reads_jetstream else options.input
        say(
            f"Adding posts from {name} to {options.output}, each within "
            f"{options.commit_seconds:g} s. Ctrl-C commits what has been read, and stops."
        )
        while True:
            try:
                self._read_until_stopped()
                break
            except Conflict as error:
                say(f"{error} What was not committed will be read again.")
                self._status.batch = Batch()
                self._retry(self._appender.catch_up)
        self._housekeep()

    def _read_until_stopped(self) -> None:
        # The source continues from the dataset as it first saw it, plus its own commits since.
        planned_on = self._appender.writer.dataset
        with contextlib.closing(self._open_source()) as source:
            while not self._stop.is_set():
                batch = self._status.batch
                batch.most_records = self._most_records
                self._fill(source, batch)
                if batch.records:
                    self._commit(batch, planned_on)
                    source.acknowledge(batch)
                    planned_on = replace(planned_on, sources=planned_on.sources | batch.consumed)
                self._retry(partial(self._catch_up, has_committed=bool(batch.records)))
                self._tend_housekeeping()

    def _catch_up(self, has_committed: bool) -> None:
        """Updates the index. So even an idle service notices a removal, or another dataset."""
        appender = self._appender
        before = appender.writer.dataset.commit
        if has_committed or appender.is_behind or appender.writer.log.refresh().commit != before:
            appender.catch_up(in_full=False)

    @property
    def _needs_tending(self) -> bool:
        """True if housekeeping has just ended, or should begin."""
        if self._housekeeping:
            return not self._housekeeping.is_running
        due_at = self._housekeeping_began + _HOUSEKEEPING_SECONDS
        return time.monotonic() >= (
            min(due_at, self._rested_at) if self._is_housekeeping_urgent else due_at
        )

    def _tend_housekeeping(self) -> None:
        if not self._needs_tending:
            return
        if self._housekeeping:
            self._end_housekeeping(self._housekeeping)
        else:
            self._housekeeping = HousekeepingProcess(self._appender.writer)
            self._housekeeping_began, self._is_housekeeping_urgent = time.monotonic(), False

    def _end_housekeeping(self, process: HousekeepingProcess) -> None:
        result, self._housekeeping = process.result(), None
        seconds = time.monotonic() - self._housekeeping_began
        self._rested_at = self._housekeeping_began + seconds / _MOST_TIME_FOR_HOUSEKEEPING
        if isinstance(result, Exception):
            self._status.failures["store"] += 1
            self._is_housekeeping_urgent = True
            say(f"warning: applying deletions failed, and will be tried again: {result}")
        else:
            _say_removed(result)

    def _housekeep(self) -> None:
        """Applies the deletions that are due, and renews the report, as the service ends."""
        writer = self._appender.writer
        self._wait_for_housekeeping()
        dataset = self._retry(writer.log.refresh)
        if dataset.due or len(dataset.increments) > _INCREMENTS_IN_A_QUICK_REPORT:
            # Unlike a call in this process, a child can be ended when the time is up.
            self._housekeeping = HousekeepingProcess(writer)
            self._wait_for_housekeeping()
        else:
            self._retry(partial(keep_house, writer))
        self._retry(self._appender.catch_up)

    def _wait_for_housekeeping(self) -> None:
        if process := self._housekeeping:
            with stage_progress("Deleting and reporting"):
                while process.is_running:
                    self._check_time()
                    time.sleep(_TICK_SECONDS)
            self._end_housekeeping(process)

    def _open_source(self) -> Source:
        options, appender = self._options, self._appender
        if options.reads_subscription:
            return SubscriptionSource(options.input, self._reading, appender.index)
        if options.reads_jetstream:
            consumed = appender.writer.dataset.sources
            server = Server.at(options.input)
            return SourceProcess(partial(JetstreamSource, server, self._reading, consumed))
        root = files.absolute(options.input)
        return FolderSource(root, self._reading, appender.writer, options.settle_seconds)

    def _fill(self, source: Source, batch: Batch) -> None:
        """Fills the batch until it is full or due, or the service has something else to do."""
        idle_until = time.monotonic() + _IDLE_SECONDS
        while not self._stop.is_set():
            if self._source_backoff.is_over:
                try:
                    source.fill(batch)
                    self._source_backoff, self._status.fault = Backoff(), ""
                except OUTAGES as error:
                    self._note_fault("source", error, self._source_backoff)
            wait = self._options.commit_seconds - len(batch.records) / _RECORDS_A_SECOND
            if batch.is_full or batch.is_urgent or time.time() >= batch.arrived + wait:
                return
            self._tend_housekeeping()
            if not batch.records and (time.monotonic() >= idle_until or self._appender.is_behind):
                return
            time.sleep(_TICK_SECONDS)

    def _commit(self, batch: Batch, planned_on: Dataset) -> None:
        status, raw = self._status, pa.concat_tables(to_blocks(batch.records)).combine_chunks()
        sources, receipts = list(batch.consumed.values()), sorted(batch.receipts)
        counts = self._retry(
            partial(self._appender.add, new_tag(), raw, sources, receipts, planned_on)
        )
        if batch.most_records < math.inf:
            self._most_records = _SECONDS_TO_LABEL * len(raw) / self._appender.labelling_seconds
        status.counts = Counts.total([status.counts, counts])
        self._is_housekeeping_urgent |= has_edits(raw)
        status.commits, status.batch = status.commits + 1, Batch()
        number = self._appender.writer.dataset.commit
        say(f"{time.strftime('%H:%M:%S')}  commit {number}: {_describe(counts)}")

    def _retry(self, step: Callable[[], ResultT]) -> ResultT:
        """Repeats a step through outages, so the step must be safe to do twice.

        Giving up loses nothing, since nothing has been acknowledged.
        """
        backoff = Backoff()
        while True:
            try:
                result = step()
                if backoff.pause:
                    self._status.fault = ""
                return result
            except OUTAGES as error:
                if self._stop.is_set():
                    raise UserError(
                        f"Stopped while {self._folder.path} was failing: {error}. What was not "
                        "committed will be read again."
                    ) from None
                self._note_fault("store", error, backoff)
            while not (backoff.is_over or self._stop.is_set()):
                time.sleep(_TICK_SECONDS)

    def _note_fault(self, part: str, error: Exception, backoff: Backoff) -> None:
        backoff.fail()
        self._status.failures[part] += 1
        first_line = str(error).partition("\n")[0]
        self._status.fault = f"the {part} failed: {first_line}"
        say(f"warning: {self._status.fault}. Trying again in {backoff.pause:g} s.")
