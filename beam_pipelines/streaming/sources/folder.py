"""A watched folder as a source. A commit says how far each file was read, so none is read twice."""

from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from beam_pipelines.core.base.console import say
from beam_pipelines.core.dataset.inputs.half_written import take_back
from beam_pipelines.core.dataset.inputs.known_inputs import KnownInputs
from beam_pipelines.core.dataset.inputs.progress import Progress, Reading
from beam_pipelines.core.dataset.writer import Writer
from beam_pipelines.core.reading.find_files import describe, look_into
from beam_pipelines.core.reading.input_file import InputFile, opened_archive
from beam_pipelines.core.reading.listing import Skipped
from beam_pipelines.core.reading.posts import Post, ReadSettings, Reject
from beam_pipelines.core.reading.read_posts import UNREADABLE_REASONS
from beam_pipelines.errors import UserError
from beam_pipelines.streaming.sources.source import OUTAGES, Backoff, Batch
from beam_pipelines.streaming.sources.watcher import Watcher, has_changed


@dataclass(eq=False)
class _Queued:
    """One file on its way into batches."""

    file: InputFile
    arrived: float
    is_looked_into: bool = False
    reading: Reading | None = None
    records: Generator[Post | Reject, None, None] | None = None
    has_warned: bool = False
    backoff: Backoff = field(default_factory=Backoff)

    def close(self) -> None:
        if self.records:
            self.records.close()
        self.reading = self.records = None

    def warn_once(self, reject: Reject) -> None:
        if reject.reason in UNREADABLE_REASONS and not self.has_warned:
            self.has_warned = True
            say(f"warning: {self.file.shown}: {reject.detail}")


class FolderSource:
    def __init__(self, root: str, settings: ReadSettings, writer: Writer, settle: float) -> None:
        self._root, self._writer, self._dataset = root, writer, writer.dataset
        self._known = KnownInputs(settings, self._dataset)
        self._watcher = Watcher(root, writer.log.folder.path, settle, self._known.is_untouched)
        self._queue: deque[_Queued] = deque()
        self._failed: list[_Queued] = []

    def fill(self, batch: Batch) -> None:
        self._dataset = self._writer.dataset
        if self._known.catch_up(self._dataset) and self._queue:
            self._queue[0].close()  # Another writer may have read the rest of it.
        self._queue += (_Queued(each.file, each.arrived) for each in self._watcher.take_ready())
        self._pass_over(self._watcher.take_skipped(), batch)
        for queued in [each for each in self._failed if each.backoff.is_over]:
            self._failed.remove(queued)
            self._queue.append(queued)
        while self._queue and not batch.is_full:
            queued = self._queue[0]
            try:
                if not self._advance(queued, batch):
                    return
            except OUTAGES as error:  # One file's fault must not hold up the others.
                self._set_aside(queued, error)
            self._queue.remove(queued)
        if not self._queue:
            opened_archive.cache_clear()

    def acknowledge(self, batch: Batch) -> None:
        """The commit says it all."""

    def close(self) -> None:
        for queued in self._queue:
            queued.close()

    def _advance(self, queued: _Queued, batch: Batch) -> bool:
        """False if the file must wait for the next batch."""
        if not queued.reading:
            if not (reading := self._plan(queued, batch)):
                return True
            if reading.half_written and reading.half_written.path in batch.files and batch.records:
                return False  # Only a committed post can be taken back.
            take_back(self._writer, reading, self._dataset)
            queued.reading, queued.records = reading, reading.records()
        return self._read(queued, queued.reading, batch)

    def _plan(self, queued: _Queued, batch: Batch) -> Reading | None:
        file = queued.file
        if self._known.is_untouched(file):
            return None
        try:
            if not queued.is_looked_into:
                if has_changed(file):
                    return None  # The watcher gives it again when it has settled.
                found = look_into(file, file.path == self._root)
                self._pass_over(found.skipped, batch)
                held = [_Queued(each, queued.arrived, True) for each in found.files]
                self._queue.extendleft(reversed(held))
                return None
            planned = self._known.plan(file, trusting=True)
        except UserError as error:
            if refused := self._known.refusal(file, _cause(error, file)):
                self._add(queued, refused, Reject(0, "unreadable", "", refused.fault), batch)
                self._note(refused, file, batch)
            return None
        if isinstance(planned, Reading):
            return planned
        if planned.skipped:
            say(describe([Skipped(file.name, planned.skipped)]))
        self._note(planned, file, batch)
        return None

    def _read(self, queued: _Queued, reading: Reading, batch: Batch) -> bool:
        progress = reading.progress
        try:
            for record in queued.records or ():
                self._add(queued, progress, record, batch)
                if batch.is_full:
                    return False
        except UserError as error:  # It stays unfinished, so mended flags get another try.
            if (cause := _cause(error, queued.file)) != progress.fault:
                progress.fault = cause
                self._add(queued, progress, Reject(0, "unreadable", "", cause), batch)
        finally:
            self._note(reading.reached(), queued.file, batch)
        return True

    def _add(
        self, queued: _Queued, progress: Progress, record: Post | Reject, batch: Batch
    ) -> None:
        if isinstance(record, Reject):
            queued.warn_once(record)
        batch.add(progress.path, record)
        if queued.arrived < batch.arrived:
            batch.arrived = queued.arrived

    def _note(self, progress: Progress, file: InputFile, batch: Batch) -> None:
        batch.files[progress.path] = self._known.note(progress, file)

    def _pass_over(self, skipped: Sequence[Skipped], batch: Batch) -> None:
        if entries := self._known.note_skipped(skipped):
            say(describe(Skipped(entry["path"], entry["skipped"]) for entry in entries))
            batch.files |= {entry["path"]: entry for entry in entries}

    def _set_aside(self, queued: _Queued, error: Exception) -> None:
        queued.close()
        if not has_changed(queued.file):
            queued.backoff.fail()
            self._failed.append(queued)
            pause = queued.backoff.pause
            say(f"warning: {queued.file.shown}: {error}. Trying again in {pause:g} s.")


def _cause(error: UserError, file: InputFile) -> str:
    """With no path, but that of a member in its archive."""
    return str(error).removeprefix(file.shown).lstrip(":/ ")
