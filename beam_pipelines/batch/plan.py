"""Settles what a run will do, and refuses what it cannot, before any work starts."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.commits import Source
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.inputs.known_inputs import KnownInputs
from beam_pipelines.core.dataset.inputs.progress import Reading
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.options import settings as resolve
from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.core.options.preprocessing import given_by
from beam_pipelines.core.preprocessing import FOLDER as PREPROCESSING
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.find_files import find_files
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.listing import Found, Skipped
from beam_pipelines.core.reading.posts import ReadSettings
from beam_pipelines.core.settings import Settings
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer
from beam_pipelines.errors import UserError


@dataclass(frozen=True)
class Plan:
    options: PrepareOptions
    output: Folder
    inputs: list[Reading]
    exclusions: list[InputFile]
    skipped: list[Skipped]
    noted: list[Source]  # What the commit says of the test sets, and of the files not read.
    paths: list[str]  # Of all the files that were given, whether or not they are to be read.
    reading: ReadSettings
    normalizer: NormalizerSettings
    settings: Settings
    dataset: Dataset | None  # The one being appended to.
    preprocessing: Preprocessing | None  # These two are None when they are to be learnt.
    tokenizer: Tokenizer | None

    @property
    def claimed(self) -> list[Source]:
        """What no other writer may have added meanwhile."""
        return [*(reading.progress.to_entry() for reading in self.inputs), *self.noted]

    @property
    def finds_language(self) -> bool:
        """Then that of `normalizer` stands only until the posts have been read."""
        return not (
            self.options.language or self.preprocessing or self.normalizer.profile == "none"
        )

    @property
    def fixed_names(self) -> list[str]:
        """Those of the files with fixed names that every dataset has."""
        return ["schema.pbtxt", f"{PREPROCESSING}/settings.json"]

    @property
    def inputs_in_output(self) -> list[str]:
        """By their names in the dataset folder. Replacing a dataset never deletes them."""
        resolve = os.path.realpath if self.output.is_local else str
        top = f"{resolve(self.output.path)}/"
        paths = (resolve(path) for path in self.paths)
        return [path.removeprefix(top) for path in paths if path.startswith(top)]

    @cached_property
    def signature(self) -> str:
        """Equal for two runs that may share finished stages."""
        flags = asdict(self.options)
        for name in ("beam_args", "check", "overwrite", "input", "exclude", "output"):
            del flags[name]
        given = self.preprocessing or self.tokenizer
        place = self.dataset and (self.dataset.id, self.dataset.commit)
        parts = [flags, self.inputs, self.exclusions, place]
        digest = hashlib.sha256(ascii(parts).encode())
        for content in given.files.values() if given else ():
            digest.update(content)
        return digest.hexdigest()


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
    given = given_by(options, dataset)
    normalizer, preprocessing, tokenizer = given.normalizer, given.preprocessing, given.tokenizer
    settings = resolve.dataset_settings(
        options,
        normalizer,
        can_mask=tokenizer is None or tokenizer.special.mask is not None,
        fixed=dataset.settings if dataset else None,
        folder=options.output,
    )
    reading = resolve.read_settings(options, settings)
    known = KnownInputs(reading, dataset)
    readings, copies, noted = known.plan_all(inputs.files)
    noted += known.note_skipped(inputs.skipped)
    by_content = {f"--exclude {file.measure().checksum}": file for file in test_sets.files}
    exclusions = {
        name: file for name, file in by_content.items() if not (dataset and name in dataset.sources)
    }
    return Plan(
        options,
        output,
        readings,
        list(exclusions.values()),
        [*inputs.skipped, *copies, *test_sets.skipped],
        [*noted, *({"path": name} for name in exclusions)],
        sorted({file.stored_path for file in inputs.files + test_sets.files}),
        reading,
        normalizer,
        settings,
        dataset,
        preprocessing,
        tokenizer,
    )


def _find(patterns: Sequence[str], flag: str, output: Folder) -> Found:
    """Each once, in an order that does not depend on that of the flags."""
    found = [find_files(pattern, flag, output.path) for pattern in sorted(patterns)]
    files = {(file.path, file.member): file for each in reversed(found) for file in each.files}
    skipped = [skipped for each in found for skipped in each.skipped]
    return Found(sorted(files.values(), key=lambda file: file.stored_path), skipped)
