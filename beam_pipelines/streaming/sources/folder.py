"""A watched folder as a source. A commit says how far each file was read, so none is read twice."""

from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from beam_pipelines.core.base.console import say
from beam_pipelines.core.dataset.inputs.edited_files import held_records
from beam_pipelines.core.dataset.inputs.known_inputs import KnownInputs
from beam_pipelines.core.dataset.inputs.resuming import FileReader
from beam_pipelines.core.dataset.removal.remove import remove_half_written
from beam_pipelines.core.dataset.sources import FileProgress
from beam_pipelines.core.dataset.writer import Writer
from beam_pipelines.core.reading.describing import describe_file
from beam_pipelines.core.reading.find_files import describe_skipped, expand_file
from beam_pipelines.core.reading.input_file import InputFile, opened_archive
from beam_pipelines.core.reading.listing import SkippedFile
from beam_pipelines.core.reading.posts import InputError, Post, ReadSettings, Reject
from beam_pipelines.core.reading.read_posts import UNREADABLE_REASONS
from beam_pipelines.errors import UserError
from beam_pipelines.streaming.sources.source import OUTAGES, Backoff, Batch
from beam_pipelines.streaming.sources.watcher import Watcher, has_changed


@dataclass(eq=False)
class _QueuedFile:
    """One file on its way into batches."""

    file: InputFile
    arrived: float
    is_expanded: bool = False  # It came from `expand_file`, which lists an archive's members.
    reader: FileReader | None = None
    records: Generator[Post | Reject, None, None] | None = None
    has_warned: bool = False
    backoff: Backoff = field(default_factory=Backoff)

    def close(self) -> None:
        if self.records:
            self.records.close()
        self.reader = self.records = None

    def warn_once(self, reject: Reject) -> None:
        if reject.reason in UNREADABLE_REASONS and not self.has_warned:
            self.has_warned = True
            say(f"warning: {self.file.display_path}: {reject.detail}")


class FolderSource:
    """Reads each file of a folder once it has settled, and again from there when it grows."""

    def __init__(self, root: str, settings: ReadSettings, writer: Writer, settle: float) -> None:
        self._root, self._writer, self._dataset = root, writer, writer.dataset
        self._known = KnownInputs(settings, self._dataset)
        self._watcher = Watcher(root, writer.log.folder.path, settle, self._known.is_untouched)
        self._queue: deque[_QueuedFile] = deque()
        self._failed: list[_QueuedFile] = []
        self._columns_said: set[str] = set()

    def fill(self, batch: Batch) -> None:
        self._dataset = self._writer.dataset
        if self._known.catch_up(self._dataset) and self._queue:
            self._queue[0].close()  # Another writer may have read the rest of it.
        self._queue += (_QueuedFile(each.file, each.arrived) for each in self._watcher.take_ready())
        self._note_skipped(self._watcher.take_skipped(), batch)
        for queued in [each for each in self._failed if each.backoff.is_over]:
            self._failed.remove(queued)
            self._queue.append(queued)
        while self._queue and not batch.is_full:
            queued = self._queue[0]
            try:
                if not self._advance(queued, batch):
                    return
            except OUTAGES as error:  # One file's fault must not hold up the others.
                self._retry_later(queued, error)
            self._queue.remove(queued)
        if not self._queue:
            opened_archive.cache_clear()

    def acknowledge(self, batch: Batch) -> None:
        """Does nothing, since the commit itself records how far each file was read."""

    def close(self) -> None:
        for queued in self._queue:
            queued.close()

    def _advance(self, queued: _QueuedFile, batch: Batch) -> bool:
        """Reads a file into the batch. Returns False if the rest must wait for the next batch."""
        if not queued.reader:
            reader = self._plan(queued, batch)
            if not reader:
                return True
            if reader.half_written:
                if reader.half_written.path in batch.consumed and batch.records:
                    return False  # Only a committed post can be removed.
                remove_half_written(self._writer, reader.half_written, self._dataset)
            if reader.progress.overwrites:
                if reader.progress.overwrites in batch.consumed and batch.records:
                    return False  # Only committed posts can be looked up.
                self._pass_over_held_posts(reader)
            self._say_columns(reader)
            queued.reader, queued.records = reader, reader.records()
        return self._read(queued, queued.reader, batch)

    def _say_columns(self, reader: FileReader) -> None:
        """Says which columns are taken from a new file, unless an earlier one had the same."""
        if reader.progress.records:
            return
        columns = describe_file(reader.file, reader.settings)
        if columns and columns not in self._columns_said:
            self._columns_said.add(columns)
            say(f"{reader.file.name}: {columns}.")

    def _pass_over_held_posts(self, reader: FileReader) -> None:
        """Makes the reader of a file that was edited in place skip the posts that are stored."""
        old, cleaner = self._known.progress_of(reader.progress.overwrites), self._writer.cleaner
        reader.held = self._dataset.read_consistently(
            lambda dataset: held_records(reader, old, dataset, cleaner)
        )
        if reader.held:  # After another edit, the search must go as far back again.
            reader.progress.after_commit = min(reader.progress.after_commit, old.after_commit)

    def _plan(self, queued: _QueuedFile, batch: Batch) -> FileReader | None:
        """Returns a reader if the file has new records. An archive queues its members instead."""
        file = queued.file
        if self._known.is_untouched(file):
            return None
        try:
            if not queued.is_expanded:
                if has_changed(file):
                    return None  # The watcher gives it again when it has settled.
                found = expand_file(file, file.path == self._root)
                self._note_skipped(found.skipped, batch)
                members = [
                    _QueuedFile(each, queued.arrived, is_expanded=True) for each in found.files
                ]
                self._queue.extendleft(reversed(members))
                return None
            planned = self._known.plan(file, trust_edges=True)
        except UserError as error:
            if unreadable := self._known.unreadable_progress(file, _fault_of(error, file)):
                self._add(queued, unreadable, Reject(0, "unreadable", "", unreadable.fault), batch)
                self._note(unreadable, file, batch)
            return None
        if isinstance(planned, FileReader):
            return planned
        if planned.skipped:
            say(describe_skipped([SkippedFile(file.name, planned.skipped)]))
        self._note(planned, file, batch)
        return None

    def _read(self, queued: _QueuedFile, reader: FileReader, batch: Batch) -> bool:
        """Adds records to the batch. Returns False if the batch fills up first."""
        progress = reader.progress
        try:
            for record in queued.records or ():
                self._add(queued, progress, record, batch)
                if batch.is_full:
                    return False
        except UserError as error:  # It stays unfinished, so mended flags get another try.
            cause = _fault_of(error, queued.file)
            if cause != progress.fault:
                progress.fault = cause
                self._add(queued, progress, Reject(0, "unreadable", "", cause), batch)
        finally:
            self._note(reader.reached(), queued.file, batch)
        return True

    def _add(
        self, queued: _QueuedFile, progress: FileProgress, record: Post | Reject, batch: Batch
    ) -> None:
        if isinstance(record, Reject):
            queued.warn_once(record)
        batch.add(progress.path, record)
        if queued.arrived < batch.arrived:
            batch.arrived = queued.arrived

    def _note(self, progress: FileProgress, file: InputFile, batch: Batch) -> None:
        batch.consumed[progress.path] = self._known.note(progress, file)

    def _note_skipped(self, skipped: Sequence[SkippedFile], batch: Batch) -> None:
        new = self._known.note_skipped(skipped)
        if new:
            say(describe_skipped(SkippedFile(progress.path, progress.skipped) for progress in new))
            batch.consumed |= {progress.path: progress.to_entry() for progress in new}

    def _retry_later(self, queued: _QueuedFile, error: Exception) -> None:
        queued.close()
        if not has_changed(queued.file):
            queued.backoff.fail()
            self._failed.append(queued)
            pause = queued.backoff.pause
            say(f"warning: {queued.file.display_path}: {error}. Trying again in {pause:g} s.")


def _fault_of(error: UserError, file: InputFile) -> str:
    """Returns the message to store, which leaves out the file's path."""
    return error.message_within(file.display_path) if isinstance(error, InputError) else str(error)
