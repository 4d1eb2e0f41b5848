"""Works out which records of each input file a dataset lacks, going by the file's content."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice

from beam_pipelines.core.dataset import format_1
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.inputs import resuming
from beam_pipelines.core.dataset.inputs.resuming import FileReader
from beam_pipelines.core.dataset.sources import FileProgress, SourceEntry, parse_entry
from beam_pipelines.core.reading import content, streams
from beam_pipelines.core.reading.content import Extent
from beam_pipelines.core.reading.find_files import map_files
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.listing import SkippedFile
from beam_pipelines.core.reading.posts import FormatError, ReadSettings
from beam_pipelines.errors import UserError

READ_BEFORE = "read before"

# Thousands of small files may begin alike, and each cannot be compared with all the others.
_ALIKE_FILES_SEEN = 200
_LONGER_FILES_TRIED = 4


class KnownInputs:
    """Recognizes the files that a dataset has read, even if they were moved, copied or extended."""

    def __init__(self, settings: ReadSettings, dataset: Dataset | None = None) -> None:
        try:
            self._settings, self._encoding = settings, streams.codec_of(settings.encoding)
        except FormatError as error:
            raise UserError(f"{error}.") from None
        self._commit, self._drops_copies = 0, True
        self._committed: Mapping[str, SourceEntry] = {}
        self._by_name: dict[str, FileProgress] = {}
        # These four lead to names. `_by_content` is keyed by the longest head, size and checksum.
        self._by_stamp: dict[str, str] = {}
        self._by_place: dict[str, str] = {}
        self._by_head: dict[str, dict[str, None]] = defaultdict(dict)
        self._by_content: dict[str, dict[int, dict[str, str]]] = defaultdict(dict)
        self._last_seen: dict[str, InputFile] = {}  # Where each name's content was last seen.
        self._planned: set[str] = set()  # The names of the files that this run will read.
        self._legacy = format_1.LegacyInputs()
        if dataset:
            self.catch_up(dataset)

    def catch_up(self, dataset: Dataset) -> bool:
        """Indexes the dataset's entries. Returns True if another writer has read from some file."""
        if dataset.sources is self._committed:
            return False
        has_news = False
        for path, entry in dataset.sources.items():
            if entry is self._committed.get(path) or entry == self._committed.get(path):
                continue
            if format_1.is_legacy_entry(entry):
                self._legacy.add(entry)
            elif path not in self._by_name or self._by_name[path].to_entry() != entry:
                source = parse_entry(entry)
                if isinstance(source, FileProgress):
                    self.note(source)
                    has_news = True
        self._committed, self._commit = dataset.sources, dataset.commit
        self._drops_copies = dataset.settings.dedup != "none"
        return has_news

    def note(self, progress: FileProgress, file: InputFile | None = None) -> SourceEntry:
        """Indexes a file's progress as if it were committed, and returns the entry to commit."""
        name = progress.path
        progress = replace(progress)  # This is a copy, since its reader goes on changing it.
        self._by_name[name] = progress
        self._by_stamp[progress.stamp] = name
        if not progress.skipped:
            self._by_place[progress.place] = name
            for head in progress.heads:
                self._by_head[head][name] = None
        for state in (*progress.earlier, progress):
            if state.extent.size:
                sizes = self._by_content[state.heads[-1]]
                checksums = sizes.setdefault(state.extent.size, {})
                if not (state.skipped and state.extent.checksum in checksums):
                    checksums[state.extent.checksum] = name
        if file:
            self._last_seen[name] = file
        return progress.to_entry()

    def note_skipped(self, skipped: Iterable[SkippedFile]) -> list[FileProgress]:
        """Indexes the skipped files that no commit has named yet, and returns those."""
        new = []
        for name, reason in skipped:
            if name not in self._by_name:
                new.append(FileProgress(name, skipped=reason))
                self.note(new[-1])
        return new

    def is_untouched(self, file: InputFile) -> bool:
        """True if the file has been read and has not changed since. The file is not opened."""
        known = self._by_name.get(self._by_stamp.get(file.stamp, ""))
        encoding = streams.codec_of(file.own_settings(self._settings).encoding)
        if not known or known.stamp != file.stamp or known.has_more(encoding):
            return False
        self._last_seen[known.path] = file
        return not (known.skipped and self._original_has_more(known))

    def plan_all(
        self, files: Sequence[InputFile]
    ) -> tuple[list[FileReader], list[SkippedFile], list[SourceEntry]]:
        """Plans files that are read together, of which some may be copies of others.

        Returns a reader for each file with new records, the files that are skipped, and the entries
        to commit for those.
        """
        untouched = dict(zip(files, map(self.is_untouched, files), strict=True))
        skipped = [SkippedFile(file.name, READ_BEFORE) for file in untouched if untouched[file]]
        new = [file for file in untouched if not untouched[file]]
        head_counts = Counter(head for file in new for head in file.heads)
        shared_heads = {
            file.heads[-1] for file in new if file.heads and head_counts[file.heads[-1]] > 1
        }
        alike = [file for file in new if shared_heads.intersection(file.heads)]
        extents = dict(zip(alike, map_files(InputFile.measure, alike), strict=True))
        readers, entries = {}, []
        # The longest come first, so that a shorter copy is seen to be the start of another.
        for file in sorted(new, key=lambda file: -extents.get(file, Extent()).size):
            planned = self.plan(file, extents.get(file))
            if isinstance(planned, FileReader):
                readers[file] = planned
                self._planned.add(planned.progress.path)
                self.note(planned.progress, file)
            else:
                skipped.append(SkippedFile(file.name, planned.skipped or READ_BEFORE))
                entries.append(self.note(planned, file))
        return [readers[file] for file in new if file in readers], skipped, entries

    def plan(
        self, file: InputFile, whole: Extent | None = None, trust_edges: bool = False
    ) -> FileReader | FileProgress:
        """Returns a reader of the file's new records, or the progress to note if it has none.

        `whole` is the file's extent, if it has been measured. With `trust_edges`, a grown file
        whose old content begins and ends as before is not compared byte by byte.
        """
        new = FileReader.whole(file, self._settings, self._free_name(file))
        new.progress.after_commit = self._commit
        grown = self._grown_in_place(file) if trust_edges else None
        old, shared, whole = grown or self._longest_known_prefix(file, whole)
        new.progress.extent = whole
        if old and shared.size == whole.size:
            is_latest = old is self._by_name[old.path] and old.path not in self._planned
            if not (is_latest and old.has_more(new.progress.encoding)):
                if is_latest and (old.place == file.place or old.path == file.name):
                    return replace(old, place=file.place, stamp=file.stamp)
                return _skipped_as(new, f"a copy: {old.path}")
        elif longer := self._longer_copy(file, whole):
            return _skipped_as(new, f"a copy: the start of {longer}")
        planned = (
            self._with_old_name(resuming.resume_after_bytes(new, old, shared), old)
            if old
            else self._plan_by_records(new)
        )
        previous = self._by_name.get(self._by_place.get(file.place, ""))
        if previous and previous.records and isinstance(planned, FileReader):
            is_continued = planned.progress.path == previous.path
            planned.progress.overwrites = previous.overwrites if is_continued else previous.path
        return planned

    def progress_of(self, name: str) -> FileProgress:
        """Returns how far the file with this name in the dataset has been read."""
        return self._by_name[name]

    def unreadable_progress(self, file: InputFile, fault: str) -> FileProgress | None:
        """Returns what to note of a file that cannot even be planned, or None if that is known."""
        known = self._by_name.get(self._by_stamp.get(file.stamp, ""))
        if known and (known.stamp, known.fault) == (file.stamp, fault):
            return None
        name = self._free_name(file)
        return FileProgress(name, place=file.place, stamp=file.stamp, unfinished=True, fault=fault)

    def _grown_in_place(self, file: InputFile) -> tuple[FileProgress, Extent, Extent] | None:
        """Like `_longest_known_prefix`, for an uncompressed file that was appended to."""
        old = self._by_name.get(self._by_place.get(file.place, ""))
        if not (old and old.heads == file.heads and 0 < old.extent.size < file.size):
            return None
        with file.open() as opened:
            whole = (
                None
                if streams.compression_of(opened)
                else content.extent_after_growth(opened, old.extent)
            )
        return (old, old.extent, whole) if whole else None

    def _longest_known_prefix(
        self, file: InputFile, whole: Extent | None
    ) -> tuple[FileProgress | None, Extent, Extent]:
        """Finds the longest known content that the file begins with.

        Returns the progress that read that content, its extent, and the extent of the whole file.
        """
        known = [self._by_content.get(head, {}) for head in file.heads]
        sizes = {size for by_size in known for size in by_size}
        is_start = bool(file.heads and self._by_head.get(file.heads[-1]))
        if not whole and (sizes == {file.size} or (is_start and not sizes)):
            whole = file.measure()
        if whole and all(size >= whole.size for size in sizes):
            prefixes = [whole]
        elif sizes:
            with file.open() as opened:
                prefixes = list(content.extents(opened, sizes))
        else:
            return None, Extent(), Extent()  # It is measured as it is read.
        whole = prefixes[-1]
        for shared in reversed(prefixes):
            for by_size in known:
                latest = self._by_name.get(by_size.get(shared.size, {}).get(shared.checksum, ""))
                if not latest:
                    continue
                for old in (latest, *latest.earlier):
                    if old.extent.matches(shared) and _can_continue(old, file, shared, whole):
                        return old, shared, whole
        return None, Extent(), whole

    def _longer_copy(self, file: InputFile, whole: Extent) -> str | None:
        """Returns the name of an input that begins with this whole file, if it is still there."""
        if not _is_distinctive(whole):
            return None
        longer = (
            name
            for name in islice(reversed(self._by_head.get(file.heads[-1], {})), _ALIKE_FILES_SEEN)
            if name in self._last_seen and self._by_name[name].extent.size > whole.size
        )
        for name in islice(longer, _LONGER_FILES_TRIED):
            try:
                with self._last_seen[name].open() as other:
                    if next(content.extents(other, [whole.size])).matches(whole):
                        return name
            except (OSError, UserError):
                del self._last_seen[name]
        return None

    def _plan_by_records(self, new: FileReader) -> FileReader | FileProgress:
        """Plans a file whose bytes are unknown, but which may begin with records that were read."""
        file = new.file
        if self._legacy.is_unchanged(file):
            new.progress.extent = file.measure()
            return _skipped_as(new, READ_BEFORE)
        name = self._by_place.get(file.place, file.name)
        for old in (self._by_name.get(name), self._legacy.progress_of(file)):
            resumed = resuming.resume_after_records(new, old) if old and old.records else None
            if old and resumed:
                reader, is_same = resumed
                return self._with_old_name(reader, old) if is_same else reader
        if not self._drops_copies:
            self._legacy.check_can_read_again(file)
        return new

    def _with_old_name(self, reader: FileReader, old: FileProgress) -> FileReader:
        """Gives a grown file its old name, unless another file has already continued under it."""
        if old is self._by_name.get(old.path) and old.path not in self._planned:
            return replace(reader, progress=replace(reader.progress, path=old.path))
        return replace(reader, half_written=None)

    def _free_name(self, file: InputFile) -> str:
        """Returns the file's name, with a suffix such as `~2` if other records have that name."""
        for number in count(1):
            name = f"{file.name}~{number}" if number > 1 else file.name
            holder = self._by_name.get(name)
            if name in self._planned or name in self._legacy.names:
                continue
            if not holder or not (holder.records or holder.extent.size):
                break
            if holder.place == file.place and not (holder.records or holder.skipped):
                break
        return name

    def _original_has_more(self, copy: FileProgress) -> bool:
        """True if the file that this one copies may give more posts in the current encoding.

        A file that was moved is known as a copy, and must still be readable in another encoding.
        """
        sizes = self._by_content.get(copy.heads[-1], {}) if copy.heads else {}
        original = self._by_name.get(sizes.get(copy.extent.size, {}).get(copy.extent.checksum, ""))
        return bool(original and original.has_more(self._encoding))


def _is_distinctive(start: Extent) -> bool:
    """True if two files that share this start are one file. Two posts may well begin alike."""
    return bool(start.lines) or start.size > content.EDGE_BYTES


def _can_continue(old: FileProgress, file: InputFile, shared: Extent, whole: Extent) -> bool:
    """True if a file that begins with the `shared` content may be read on from `old`."""
    if shared.size == whole.size:
        return True
    return bool(old.records) and (old.place == file.place or _is_distinctive(shared))


def _skipped_as(new: FileReader, reason: str) -> FileProgress:
    now = new.progress
    return FileProgress(
        now.path,
        skipped=reason,
        heads=now.heads,
        extent=now.extent,
        place=now.place,
        stamp=now.stamp,
    )
