"""Labels the posts of a block from their raw text, with the dataset's copy of its classifier."""

import threading
from collections import Counter
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.processes import cached_until_release
from beam_pipelines.core.classifier.answers import BETWEEN_LABELS
from beam_pipelines.core.classifier.compiled import CompiledClassifier
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset.commits import CLASSIFIER
from beam_pipelines.core.dataset.post_files import COPY_REASONS
from beam_pipelines.core.settings import ClassifierSettings

_CLASSES_SHOWN = 10

_loading = threading.Lock()  # A worker's threads must share one classifier, as it may be large.


def labels_of(block: pa.Table, cleaner: Cleaner, threads: int | None = None) -> pa.Table:
    """Returns a row of answers for each record, which is null unless it is kept or a copy.

    The classifier lies beside the cleaner's preprocessing. By default it uses every core.
    """
    with _loading:
        classifier = _load(cleaner.preprocessing, cleaner.settings.classifier, threads)
    is_copy = pc.is_in(block["reason"], pa.array(COPY_REASONS)).to_numpy()
    is_stored = blocks.is_kept(block) | is_copy
    labels = classifier.label(block["raw"].filter(is_stored).to_pylist())
    return labels.take(pa.array(np.cumsum(is_stored) - 1, mask=~is_stored))


def count_classes(labels: pa.Table) -> Counter[str]:
    """Counts answers by their class. With several label columns, a class is named COLUMN=CLASS."""
    columns = [field.name for field in labels.schema if field.type == pa.string()]
    names, counts = set(labels.column_names), Counter[str]()
    for column in columns:
        prefix = f"{column}=" if len(columns) > 1 else ""
        for each in labels[column].drop_null().value_counts().to_pylist():
            cell = each["values"]
            # A cell that is no class joins any number of them.
            is_class = f"probability{column.removeprefix('label')}_{cell}" in names
            for label in [cell] if is_class else filter(None, cell.split(BETWEEN_LABELS)):
                counts[prefix + label] += each["counts"]
    return counts


def describe_labels(classifier_name: str, counts: Mapping[str, int]) -> str:
    """Returns a sentence with the commonest classes."""
    commonest = Counter(counts).most_common(_CLASSES_SHOWN)
    classes = ", ".join(f"{count:,} {label}" for label, count in commonest)
    more = (
        f" and {len(counts) - len(commonest):,} more classes"
        if len(counts) > len(commonest)
        else ""
    )
    return f"Labelled by {classifier_name}, copies included: {classes}{more}."


@cached_until_release
def _load(folder: Folder, settings: ClassifierSettings, threads: int | None) -> CompiledClassifier:
    """Opens a classifier once for each worker. `settings` only serve as part of the cache's key."""
    return CompiledClassifier.read(folder / CLASSIFIER, threads)
