"""A compiled classifier: one folder with all that a worker needs to label raw texts."""

import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa

from beam_pipelines.core.base.files import Folder, open_file
from beam_pipelines.core.base.json_files import read_versioned, to_json
from beam_pipelines.core.base.processes import start_module
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.classifier import graph
from beam_pipelines.core.classifier.answers import Answers, LabelColumn
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError

_DESCRIPTION = "classifier.json"
_COMPILER = "trainer.workflows.compiling"  # It prints a user's mistake on standard output.


@dataclass(frozen=True)
class Description:
    """The content of classifier.json."""

    name: str
    identity: str
    label_columns: tuple[LabelColumn, ...]
    max_tokens: int


class CompiledClassifier:
    """Gives the answers of rondine-predict, on `threads` cores or on all."""

    def __init__(self, folder: Folder, description: Description, threads: int | None) -> None:
        self.folder, self._threads, self._max_tokens = folder, threads, description.max_tokens
        self.name = description.name
        # A hash of all that decides its answers. It is the same wherever the model was compiled.
        self.identity = description.identity
        self.label_columns = description.label_columns
        self._answers = Answers(self.label_columns)
        self.schema, self.label_names = self._answers.schema, self._answers.label_names

    @classmethod
    def read(cls, folder: Folder, threads: int | None = None) -> Self:
        """Opens what `compile_classifier` wrote. The graph is loaded when it is first needed."""
        stored = read_versioned(folder, _DESCRIPTION, graph.FORMAT_VERSION)
        return cls(folder, msgspec.convert(stored, Description), threads)

    def label(self, raw_texts: Sequence[str]) -> pa.Table:
        """Returns a row of `schema` for each text, which is null if the text has no tokens."""
        distinct: dict[str, int] = {}
        rows = [distinct.setdefault(x if x.strip() else "", len(distinct)) for x in raw_texts]
        answers = self.label_ids(self.preprocessing.encode(list(distinct)))
        return answers.take(np.array(rows, np.int64))

    def label_ids(self, ids: Sequences) -> pa.Table:
        """Does as `label`, for texts that `preprocessing` has already made ids of."""
        logits = np.zeros((len(ids), self._answers.class_ranges[-1].stop))
        for indices, batch_logits in self._runner.slot_outputs(ids, self._max_tokens):
            logits[indices] = batch_logits
        columns = self._answers.columns(self._answers.probabilities(logits), ids.lengths == 0)
        return pa.table(columns, schema=self.schema)

    @cached_property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing.read(self.folder)

    @cached_property
    def _runner(self) -> graph.CompiledRunner:
        special = self.preprocessing.tokenizer.special
        return graph.CompiledRunner(self.folder, special, "auto", self._answers, self._threads)


def compile_classifier(model: str, folder: Folder) -> CompiledClassifier:
    """Compiles the classifier that a user named into `folder`, and opens that.

    The trainer does it in a child process, so that this one never loads TensorFlow.
    """
    with start_module(_COMPILER, model, folder.path, stdout=subprocess.PIPE, text=True) as child:
        mistake, _ = child.communicate()
    if child.returncode:
        message = mistake.strip() or f"{model} could not be compiled (status {child.returncode})."
        raise UserError(message, flag="classifier")
    return CompiledClassifier.read(folder)


def write_classifier(
    folder: Folder, description: Description, graph_folder: Folder, preprocessing: Preprocessing
) -> None:
    """Writes a compiled classifier. Its description goes last, since that makes it one."""
    for name in (graph.OPERATIONS, graph.WEIGHTS, graph.MANIFEST):
        with open_file(graph_folder.join(name)) as source, folder.create(name) as copy:
            shutil.copyfileobj(source, copy)
    for name, content in preprocessing.files.items():
        folder.write(name, content)
    stored = {"format_version": graph.FORMAT_VERSION, **asdict(description)}
    folder.write(_DESCRIPTION, to_json(stored))
