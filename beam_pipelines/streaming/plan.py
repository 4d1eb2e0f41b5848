"""Settles what a stream adds to, and refuses what it cannot do. Workers never import this."""

from dataclasses import dataclass

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import Log
from beam_pipelines.core.dataset.writer import Writer, fixed_files
from beam_pipelines.core.options import settings as resolve
from beam_pipelines.core.options.flags import StreamOptions
from beam_pipelines.core.options.preprocessing import whole_preprocessing
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.posts import FormatError, ReadSettings
from beam_pipelines.core.reading.streams import codec_of
from beam_pipelines.core.settings import Settings
from beam_pipelines.errors import UserError


@dataclass(frozen=True)
class StreamPlan:
    folder: Folder
    dataset: Dataset | None  # The one to continue.
    preprocessing: Preprocessing
    settings: Settings
    reading: ReadSettings

    def open_writer(self, owner: str = "") -> Writer:
        if self.dataset:
            return Writer.open(self.dataset, owner)
        return Writer.create_empty(self.folder, self.preprocessing, self.settings, owner)


def plan_stream(options: StreamOptions) -> StreamPlan:
    folder = Folder.at(options.output)
    try:
        codec_of(options.encoding)
    except FormatError as error:
        raise UserError(f"{error}.") from None
    dataset = Dataset.read(folder) if Dataset.exists(folder) else None
    preprocessing = whole_preprocessing(options, dataset)
    if preprocessing is None:
        raise UserError(
            f"{options.output} is no dataset yet, so --preprocessing is required: a dataset or "
            "model folder. To make one, run rondine-prepare on a sample of the posts. Or name a "
            "--base_model."
        )
    source = options.output if dataset else str(options.preprocessing or options.base_model)
    settings = resolve.dataset_settings(
        options,
        resolve.normalizer_settings(options, preprocessing.settings, source),
        can_mask=preprocessing.tokenizer.special.mask is not None,
        fixed=dataset.settings if dataset else None,
        folder=options.output,
    )
    if not dataset:
        Log(folder, None).check_room(fixed_files(preprocessing, settings))
    return StreamPlan(
        folder, dataset, preprocessing, settings, resolve.read_settings(options, settings)
    )
