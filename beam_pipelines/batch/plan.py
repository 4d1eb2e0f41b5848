"""Settles what a run will do, and refuses what it cannot, before any work starts."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.commits import Shard
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.inputs.known_inputs import KnownInputs
from beam_pipelines.core.dataset.inputs.resuming import FileReader
from beam_pipelines.core.dataset.post_files import is_exclusion
from beam_pipelines.core.dataset.sources import ExcludedFile, SourceEntry
from beam_pipelines.core.options.classifier import settle_classifier
from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.core.options.preprocessing import PreprocessingPlan, settle_preprocessing
from beam_pipelines.core.options.settings import dataset_settings, read_settings
from beam_pipelines.core.preprocessing import PREPROCESSING_FOLDER as PREPROCESSING
from beam_pipelines.core.reading.find_files import find_files
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.listing import FileListing, SkippedFile
from beam_pipelines.core.reading.posts import Post, ReadSettings
from beam_pipelines.core.settings import Settings
from beam_pipelines.errors import UserError

_RECORDS_SEARCHED_FOR_AUTHORS = 1000  # In each file.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that is known about a run of prepare before any post is read."""

    options: PrepareOptions
    output: Folder
    dataset: Dataset | None  # The dataset that is being appended to.
    inputs: list[FileReader]
    test_sets: list[InputFile]  # Those given to --exclude that the dataset does not have yet.
    skipped: list[SkippedFile]
    other_entries: list[SourceEntry]  # What the commit says of test sets and of skipped files.
    paths: list[str]  # The paths of all the files that were given, whether they are read or not.
    read_settings: ReadSettings
    preprocessing: PreprocessingPlan
    settings: Settings
    classifier_files: dict[str, bytes]  # Those that a new dataset keeps of --classifier.

    @property
    def claimed(self) -> list[SourceEntry]:
        """The sources that no other writer may have added meanwhile."""
        return [*(reader.progress.to_entry() for reader in self.inputs), *self.other_entries]

    @property
    def stored_fingerprints(self) -> list[Shard]:
        return self.dataset.shards("fingerprints") if self.dataset else []

    @property
    def has_test_sets(self) -> bool:
        """True if this run or an earlier one was given posts to exclude."""
        return bool(self.test_sets) or any(map(is_exclusion, self.stored_fingerprints))

    @property
    def compares_posts(self) -> bool:
        return self.has_test_sets or self.settings.dedup != "none"

    @property
    def fixed_names(self) -> list[str]:
        """The files with fixed names that the dataset will have, whatever its tokenizer."""
        return ["schema.pbtxt", f"{PREPROCESSING}/settings.json", *self.classifier_files]

    @property
    def inputs_in_output(self) -> list[str]:
        """The names of the inputs that lie in the dataset's folder, which must never be deleted."""
        resolve = os.path.realpath if self.output.is_local else str
        top = f"{resolve(self.output.path)}/"
        paths = (resolve(path) for path in self.paths)
        return [path.removeprefix(top) for path in paths if path.startswith(top)]

    @cached_property
    def signature(self) -> str:
        """A digest that is equal for two runs if they may share finished stages."""
        flags = asdict(self.options)
        for name in ("beam_args", "check", "overwrite", "input", "exclude", "output"):
            del flags[name]
        flags["classifier"] = self.settings.classifier and self.settings.classifier.identity
        dataset_state = self.dataset and (self.dataset.id, self.dataset.commit)
        digest = hashlib.sha256(ascii([flags, self.inputs, self.test_sets, dataset_state]).encode())
        ready_made = self.preprocessing.reused or self.preprocessing.tokenizer
        if ready_made:
            for content in ready_made.files.values():
                digest.update(content)
        return digest.hexdigest()

    @property
    def work_tag(self) -> str:
        """The name of the folder for working files. A new dataset's id also starts with it."""
        return self.signature[:16]


def make_plan(options: PrepareOptions) -> Plan:
    if not (options.input or (options.append and options.exclude)):
        raise UserError("--input is required. Give a file, folder or glob of posts.")
    if options.append and options.overwrite:
        raise UserError("Choose one of --append and --overwrite.")
    if options.append and options.new_tokens is not None:
        raise UserError("--new_tokens cannot go with --append: a dataset keeps its vocabulary.")
    output = Folder.at(options.output)
    inputs = _find(options.input, "--input", output)
    test_sets = _find(options.exclude, "--exclude", output)
    dataset = Dataset.read(output) if options.append else None
    preprocessing = settle_preprocessing(options, dataset)
    settings = dataset_settings(
        options,
        preprocessing.normalizer,
        can_mask=preprocessing.can_mask,
        fixed=dataset.settings if dataset else None,
        folder=options.output,
    )
    settings, classifier_files = settle_classifier(options, settings, dataset)
    reading = read_settings(options, settings)
    known = KnownInputs(reading, dataset)
    readers, copies, entries = known.plan_all(inputs.files)
    if dataset:
        check_author_key(dataset, readers)
    entries += (progress.to_entry() for progress in known.note_skipped(inputs.skipped))
    by_content = {ExcludedFile(file.measure().checksum): file for file in test_sets.files}
    new_test_sets = {
        source: file
        for source, file in by_content.items()
        if not (dataset and source.path in dataset.sources)
    }
    entries += (source.to_entry() for source in new_test_sets)
    return Plan(
        options=options,
        output=output,
        dataset=dataset,
        inputs=readers,
        test_sets=list(new_test_sets.values()),
        skipped=[*inputs.skipped, *copies, *test_sets.skipped],
        other_entries=entries,
        paths=sorted({file.stored_path for file in inputs.files + test_sets.files}),
        read_settings=reading,
        preprocessing=preprocessing,
        settings=settings,
        classifier_files=classifier_files,
    )


def check_author_key(dataset: Dataset, inputs: Sequence[FileReader]) -> None:
    """Refuses posts with authors unless this machine has the key that hashed the dataset's."""
    if dataset.author_key:
        try:
            AuthorKey.load(dataset.author_key)
        except UserError:
            if any(map(_names_authors, inputs)):
                raise


def _names_authors(reader: FileReader) -> bool:
    with contextlib.suppress(UserError):  # Reading the file will say what is wrong with it.
        records = islice(reader.file.posts(reader.settings), _RECORDS_SEARCHED_FOR_AUTHORS)
        return any(each.author or (isinstance(each, Post) and each.handle) for each in records)
    return False


def _find(patterns: Sequence[str], flag: str, output: Folder) -> FileListing:
    """Returns each matching file once, in an order that does not depend on that of the flags."""
    found = [find_files(pattern, flag, output.path) for pattern in sorted(patterns)]
    files = {(file.path, file.member): file for each in reversed(found) for file in each.files}
    skipped = [skipped for each in found for skipped in each.skipped]
    return FileListing(sorted(files.values(), key=lambda file: file.stored_path), skipped)
