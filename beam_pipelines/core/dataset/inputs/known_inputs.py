"""Says what a dataset lacks of each input file, going by its content."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice

from beam_pipelines.core.base import files
from beam_pipelines.core.dataset.commits import Source
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.inputs import resuming
from beam_pipelines.core.dataset.inputs.progress import Progress, Reading
from beam_pipelines.core.reading import content, streams
from beam_pipelines.core.reading.content import Extent
from beam_pipelines.core.reading.find_files import side_by_side
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.listing import Skipped
from beam_pipelines.core.reading.posts import FormatError, ReadSettings
from beam_pipelines.errors import UserError

READ_BEFORE = "read before"

# Thousands of small files may begin alike, and each cannot be compared with all the others.
_ALIKE_FILES_SEEN, _LONGER_FILES_TRIED = 200, 4


class KnownInputs:
    def __init__(self, settings: ReadSettings, dataset: Dataset | None = None) -> None:
        try:
            self._settings, self._encoding = settings, streams.codec_of(settings.encoding)
        except FormatError as error:
            raise UserError(f"{error}.") from None
        self._commit, self._drops_copies = 0, True
        self._committed: Mapping[str, Source] = {}
        self._by_name: dict[str, Progress] = {}
        self._by_stamp: dict[str, str] = {}  # These four give names.
        self._by_place: dict[str, str] = {}
        self._by_head: dict[str, dict[str, None]] = defaultdict(dict)
        self._by_content: dict[str, dict[int, dict[str, str]]] = defaultdict(dict)
        self._at_hand: dict[str, InputFile] = {}  # Where each name's content was last seen.
        self._planned: set[str] = set()
        self._released = _Released()
        if dataset:
            self.catch_up(dataset)

    def catch_up(self, dataset: Dataset) -> bool:
        """Whether the dataset has entries that were not noted here."""
        if dataset.sources is self._committed:
            return False
        is_news = False
        for path, entry in dataset.sources.items():
            if entry is self._committed.get(path) or entry == self._committed.get(path):
                continue
            if path.startswith("/") or "://" in path:
                self._released.add(entry)
            elif path not in self._by_name or self._by_name[path].to_entry() != entry:
                self.note(Progress.of(entry))
                is_news = True
        self._committed, self._commit = dataset.sources, dataset.commit
        self._drops_copies = dataset.settings.dedup != "none"
        return is_news

    def note(self, progress: Progress, file: InputFile | None = None) -> Source:
        """Takes it as committed, and gives its entry."""
        name = progress.path
        self._by_name[name] = progress = replace(progress)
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
            self._at_hand[name] = file
        return progress.to_entry()

    def note_skipped(self, skipped: Iterable[Skipped]) -> list[Source]:
        """Entries for those that no commit has named yet."""
        new = (Progress(name, reason) for name, reason in skipped if name not in self._by_name)
        return list(map(self.note, new))

    def is_untouched(self, file: InputFile) -> bool:
        """Whether it has been read, and left alone since. It is not opened."""
        known = self._by_name.get(self._by_stamp.get(file.stamp, ""))
        if not known or known.stamp != file.stamp or known.has_more(self._encoding):
            return False
        self._at_hand[known.path] = file
        return not (known.skipped and self._original_has_more(known))

    def plan_all(
        self, some: Sequence[InputFile]
    ) -> tuple[list[Reading], list[Skipped], list[Source]]:
        """For files that are read together: the readings, the rest, and entries for the rest."""
        untouched = dict(zip(some, map(self.is_untouched, some), strict=True))
        skipped = [Skipped(file.name, READ_BEFORE) for file in untouched if untouched[file]]
        new = [file for file in untouched if not untouched[file]]
        sharing = Counter(head for file in new for head in file.heads)
        ends = {file.heads[-1] for file in new if file.heads and sharing[file.heads[-1]] > 1}
        alike = [file for file in new if ends.intersection(file.heads)]
        whole = dict(zip(alike, side_by_side(InputFile.measure, alike), strict=True))
        readings, entries = {}, []
        # The longest first, so that a shorter copy is seen to be the start of another.
        for file in sorted(new, key=lambda file: -whole.get(file, Extent()).size):
            planned = self.plan(file, whole.get(file))
            if isinstance(planned, Reading):
                readings[file] = planned
                self._planned.add(planned.progress.path)
                self.note(planned.progress, file)
            else:
                skipped.append(Skipped(file.name, planned.skipped or READ_BEFORE))
                entries.append(self.note(planned, file))
        return [readings[file] for file in new if file in readings], skipped, entries

    def plan(
        self, file: InputFile, whole: Extent | None = None, trusting: bool = False
    ) -> Reading | Progress:
        """What is to be read of a file or, if nothing is, what to note of it.

        If `trusting`, a grown file whose old content begins and ends as before is not compared.
        """
        new = Reading.whole(file, self._settings, self._free_name(file))
        new.progress.after_commit = self._commit
        old, shared, whole = (trusting and self._grown_in_place(file)) or self._compare(file, whole)
        new.progress.extent = whole
        if old and shared.size == whole.size:
            is_latest = old is self._by_name[old.path] and old.path not in self._planned
            if not (is_latest and old.has_more(self._encoding)):
                if is_latest and (old.place == file.place or old.path == file.name):
                    return replace(old, place=file.place, stamp=file.stamp)
                return _as_copy(new, f"a copy: {old.path}")
        elif longer := self._longer_copy(file, whole):
            return _as_copy(new, f"a copy: the start of {longer}")
        if old:
            return self._named(resuming.after_bytes(new, old, shared), old)
        return self._by_its_records(new)

    def refusal(self, file: InputFile, fault: str) -> Progress | None:
        """What to note of a file that cannot even be planned. None if that is known."""
        known = self._by_name.get(self._by_stamp.get(file.stamp, ""))
        if known and (known.stamp, known.fault) == (file.stamp, fault):
            return None
        name = self._free_name(file)
        return Progress(name, place=file.place, stamp=file.stamp, unfinished=True, fault=fault)

    def _grown_in_place(self, file: InputFile) -> tuple[Progress, Extent, Extent] | None:
        old = self._by_name.get(self._by_place.get(file.place, ""))
        if not (old and old.heads == file.heads and 0 < old.extent.size < file.size):
            return None
        with file.open() as opened:
            whole = None if streams.compression_of(opened) else content.extended(opened, old.extent)
        return (old, old.extent, whole) if whole else None

    def _compare(
        self, file: InputFile, whole: Extent | None
    ) -> tuple[Progress | None, Extent, Extent]:
        """The longest known content that the file begins with, that content, and the file's."""
        known = [self._by_content.get(head, {}) for head in file.heads]
        sizes = {size for each in known for size in each}
        is_start = bool(file.heads and self._by_head.get(file.heads[-1]))
        if not whole and (sizes == {file.size} or (is_start and not sizes)):
            whole = file.measure()
        if whole and all(size >= whole.size for size in sizes):
            reached = [whole]
        elif sizes:
            with file.open() as opened:
                reached = list(content.extents(opened, sizes))
        else:
            return None, Extent(), Extent()  # It is measured as it is read.
        for shared in reversed(reached):
            for each in known:
                latest = self._by_name.get(each.get(shared.size, {}).get(shared.checksum, ""))
                for old in (latest, *latest.earlier) if latest else ():
                    if old.extent.matches(shared) and _can_go_on(old, file, shared, reached[-1]):
                        return old, shared, reached[-1]
        return None, Extent(), reached[-1]

    def _longer_copy(self, file: InputFile, whole: Extent) -> str | None:
        """The name of an input that began as this file does, if it is still there to compare."""
        if not _is_telling(whole):
            return None
        longer = (
            name
            for name in islice(reversed(self._by_head.get(file.heads[-1], {})), _ALIKE_FILES_SEEN)
            if name in self._at_hand and self._by_name[name].extent.size > whole.size
        )
        for name in islice(longer, _LONGER_FILES_TRIED):
            try:
                with self._at_hand[name].open() as other:
                    if next(content.extents(other, [whole.size])).matches(whole):
                        return name
            except (OSError, UserError):
                del self._at_hand[name]
        return None

    def _by_its_records(self, new: Reading) -> Reading | Progress:
        file = new.file
        if self._released.is_as_it_was(file):
            new.progress.extent = file.measure()
            return _as_copy(new, READ_BEFORE)
        name = self._by_place.get(file.place, file.name)
        for old in (self._by_name.get(name), self._released.streamed(file)):
            if old and old.records and (resumed := resuming.after_records(new, old)):
                reading, is_same = resumed
                return self._named(reading, old) if is_same else reading
        if self._released.was_prepared(file) and not self._drops_copies:
            raise UserError(
                f"{file.shown}: it has changed since an earlier release read it, and this dataset "
                "drops no duplicates, so its old posts would be added again. Put the new ones in "
                "a file of their own."
            )
        return new

    def _named(self, reading: Reading, old: Progress) -> Reading:
        """It keeps its name, unless another file has gone on from the same place."""
        if old is self._by_name.get(old.path) and old.path not in self._planned:
            return replace(reading, progress=replace(reading.progress, path=old.path))
        return replace(reading, half_written=None)

    def _free_name(self, file: InputFile) -> str:
        for number in count(1):
            name = f"{file.name}~{number}" if number > 1 else file.name
            holder = self._by_name.get(name)
            if name in self._planned or name in self._released.names:
                continue
            if not holder or not (holder.records or holder.extent.size):
                break
            if holder.place == file.place and not (holder.records or holder.skipped):
                break
        return name

    def _original_has_more(self, copy: Progress) -> bool:
        """A file that was moved is known as a copy, and may yet be read in another encoding."""
        sizes = self._by_content.get(copy.heads[-1], {}) if copy.heads else {}
        original = self._by_name.get(sizes.get(copy.extent.size, {}).get(copy.extent.checksum, ""))
        return bool(original and original.has_more(self._encoding))


def _is_telling(start: Extent) -> bool:
    """Whether two files that share so much are one. Two posts may well begin alike."""
    return bool(start.lines) or start.size > content.EDGE_BYTES


def _can_go_on(old: Progress, file: InputFile, shared: Extent, whole: Extent) -> bool:
    if shared.size == whole.size:
        return True
    return bool(old.records) and (old.place == file.place or _is_telling(shared))


def _as_copy(new: Reading, reason: str) -> Progress:
    now = new.progress
    return Progress(now.path, reason, now.heads, now.extent, now.place, now.stamp)


class _Released:
    """The entries of format 1, which knew a file by its absolute path, its size and its time."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # Any end of such a path may stand in ids.
        self._by_path: dict[str, Source] = {}
        self._paths: dict[tuple[int, float], list[str]] = defaultdict(list)

    def add(self, entry: Source) -> None:
        parts = entry["path"].split("/")
        self.names.update("/".join(parts[n:]) for n in range(len(parts)))
        self._by_path[entry["path"]] = entry
        if "size" in entry:
            self._paths[entry["size"], entry["modified"]].append(entry["path"])

    def is_as_it_was(self, file: InputFile) -> bool:
        """Or has been moved, which keeps its time."""
        for path in self._paths.get((file.size, file.modified), ()):
            there = None if path == file.shown else files.info(path)
            if not there or (there.size, there.modified) != (file.size, file.modified):
                return True
        return False

    def streamed(self, file: InputFile) -> Progress | None:
        entry = self._by_path.get(file.shown)
        return Progress.of(entry) if entry else None

    def was_prepared(self, file: InputFile) -> bool:
        return "records" not in self._by_path.get(file.shown, {"records": 0})
