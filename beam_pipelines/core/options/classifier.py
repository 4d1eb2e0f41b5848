"""Settles which classifier labels a dataset. All its posts have the same one, or none has any."""

import tempfile
from dataclasses import replace

from beam_pipelines.core.base.console import stage_progress
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.classifier.compiled import CompiledClassifier, compile_classifier
from beam_pipelines.core.dataset.commits import CLASSIFIER
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.options.flags import DatasetOptions
from beam_pipelines.core.settings import ClassifierSettings, Settings
from beam_pipelines.errors import UserError


def settle_classifier(
    options: DatasetOptions, settings: Settings, dataset: Dataset | None
) -> tuple[Settings, dict[str, bytes]]:
    """Returns the settings with the classifier, and the files that a new dataset keeps of it.

    A `dataset` that is continued has those files already, and refuses another classifier.
    """
    if dataset:
        _check_stored(dataset, options.classifier)
    elif options.classifier:
        classifier, files = read_classifier(options.classifier)
        return replace(settings, classifier=classifier), files
    return settings, {}


def _check_stored(dataset: Dataset, model: str | None) -> None:
    path, stored = dataset.folder.path, dataset.settings.classifier
    # A dataset does not store raw texts, so its posts can be labelled anew only from the inputs.
    advice = (
        f"To label with it, choose another --output, with --preprocessing={path} for the same "
        "vocabulary. Or prepare the posts again with --overwrite."
    )
    if model and not stored:
        raise UserError(
            f"{path} was made without a classifier, so --classifier={model} would leave its "
            f"earlier posts unlabelled. {advice}",
            flag="classifier",
        )
    if model and stored and read_classifier(model)[0].identity != stored.identity:
        raise UserError(
            f"--classifier={model} differs from the model that labelled {path} ({stored.name}, as "
            f"it was then). Leave the flag out to go on with that one. {advice}",
            flag="classifier",
        )
    for shard in dataset.header.files:
        if shard.kind == CLASSIFIER:
            dataset.check_shard(shard)


def read_classifier(model: str) -> tuple[ClassifierSettings, dict[str, bytes]]:
    """Compiles a model, or takes the classifier of the labelled dataset that it names."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Folder.at(model)
        if not folder.names(CLASSIFIER):
            folder = Folder(temporary)
            with stage_progress("Opening the classifier"):
                compile_classifier(model, folder / CLASSIFIER)
        classifier = CompiledClassifier.read(folder / CLASSIFIER)
        names = (f"{CLASSIFIER}/{name}" for name in (folder / CLASSIFIER).files_below())
        files = {name: folder.read(name) for name in names}
    columns = {field.name: str(field.type) for field in classifier.schema}
    return ClassifierSettings(classifier.name, classifier.identity, columns), files
