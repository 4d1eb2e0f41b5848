"""Settles what a stream adds to, and refuses what it cannot do. Workers never import this."""

from dataclasses import dataclass, replace

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import Log
from beam_pipelines.core.dataset.writer import Writer, fixed_files
from beam_pipelines.core.options.classifier import settle_classifier
from beam_pipelines.core.options.flags import StreamOptions
from beam_pipelines.core.options.preprocessing import settle_preprocessing
from beam_pipelines.core.options.settings import dataset_settings, read_settings
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.posts import FormatError, ReadSettings
from beam_pipelines.core.reading.streams import codec_of
from beam_pipelines.core.settings import Settings
from beam_pipelines.errors import UserError


@dataclass(frozen=True)
class StreamPlan:
    """The dataset that a stream adds to, and the settings with which it does so."""

    folder: Folder
    dataset: Dataset | None  # The dataset to continue, if there is one.
    preprocessing: Preprocessing
    settings: Settings
    reading: ReadSettings
    classifier_files: dict[str, bytes]  # Those that a new dataset keeps of --classifier.

    def open_writer(self, owner: str = "") -> Writer:
        """Opens the dataset for writing, and first creates it if there is none."""
        if self.dataset:
            return Writer.open(self.dataset, owner)
        return Writer.create_empty(
            self.folder, self.preprocessing, self.settings, owner, self.classifier_files
        )


def plan_stream(options: StreamOptions) -> StreamPlan:
    folder = Folder.at(options.output)
    try:
        codec_of(options.encoding)
    except FormatError as error:
        raise UserError(f"{error}.") from None
    dataset = Dataset.read(folder) if Dataset.exists(folder) else None
    if not (dataset or options.preprocessing or options.base_model):
        options = replace(options, base_model=options.classifier)  # It has a tokenizer too.
    preprocessing = settle_preprocessing(options, dataset).build_without_corpus()
    if preprocessing is None:
        raise UserError(
            f"{options.output} is no dataset yet, so --preprocessing is required: a dataset or "
            "model folder. To make one, run rondine-prepare on a sample of the posts. Or name a "
            "--base_model or a --classifier."
        )
    settings = dataset_settings(
        options,
        preprocessing.settings,
        can_mask=preprocessing.tokenizer.special.mask is not None,
        fixed=dataset.settings if dataset else None,
        folder=options.output,
    )
    settings, classifier_files = settle_classifier(options, settings, dataset)
    if not dataset:
        Log(folder, None).check_room(fixed_files(preprocessing, settings) | classifier_files)
    reading = read_settings(options, settings)
    return StreamPlan(folder, dataset, preprocessing, settings, reading, classifier_files)
