"""Runs a model's compiled graph in OpenVINO, on a CPU.

A graph takes token ids, [texts, length], of any shape. Each text has a row of its own, from its
first column on, and padding adds only exact zeros. So a text is computed in the same way whichever
others are with it, even in a precision that rounds coarsely.
"""

import functools
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import numpy as np

from beam_pipelines.core.base.files import Folder, file_checksum
from beam_pipelines.core.base.json_files import read_versioned, to_json
from beam_pipelines.core.base.processes import usable_cores
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.classifier.answers import Answers
from beam_pipelines.core.records.schema import SpecialIds
from beam_pipelines.errors import UserError

Precision = Literal["auto", "float32", "bfloat16", "int8"]
Outputs = Iterator[tuple[np.ndarray, np.ndarray]]  # Some texts' indices, and what they gave.

FORMAT_VERSION = 1
OPERATIONS, WEIGHTS, MANIFEST = "graph.xml", "graph.bin", "graph.json"

PADDING = -1  # No text can hold it, as it can hold a tokenizer's own padding token.
MIN_WIDTH_FOR_BFLOAT16 = 128  # A narrower model spends its time outside the matrix products.

_BATCH_TOKENS = 1024
# A softmax sums whole vectors first, and then the rest. Padding that completed one more vector
# would change the order of that sum, and so its rounding.
_VECTOR_SIZE = 8


def import_openvino() -> Any:
    """Imports OpenVINO so that neither it nor NNCF reports to its makers. Use no other way.

    Both report through a package of its own, from their import on, and do without if it is absent.
    """
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


@functools.cache
def openvino_core() -> Any:
    return import_openvino().Core()


def has_bfloat16() -> bool:
    """True if this processor computes in bfloat16 itself."""
    return "BF16" in openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@dataclass(frozen=True)
class Manifest:
    """What is known of a stored graph. It is written after the graph's files."""

    checksums: dict[str, str]  # By file name.
    width: int  # The size of a token's state.
    # In bfloat16, a class that leads by fewer logits than this might not lead in float32.
    close_margin: float

    @classmethod
    def read(cls, folder: Folder) -> Self:
        """Reads that of a graph's folder, and refuses a graph that is not as it was written."""
        stored = read_versioned(folder, MANIFEST, FORMAT_VERSION)
        del stored["format_version"]
        for name, checksum in stored["checksums"].items():
            if file_checksum(folder.join(name)) != checksum:
                raise UserError(f"{folder.join(name)} is damaged.")
        return cls(**stored)

    def write(self, folder: Folder) -> None:
        folder.write(MANIFEST, to_json({"format_version": FORMAT_VERSION, **asdict(self)}))


def read_graph(folder: Folder) -> Any:
    """Returns a stored graph. Local weights are mapped, so that processes share their memory."""
    if folder.is_local:
        return openvino_core().read_model(folder.join(OPERATIONS))
    return openvino_core().read_model(folder.read(OPERATIONS), folder.read(WEIGHTS))


def batches_by_length(ids: Sequences, special: SpecialIds, max_tokens: int) -> Outputs:
    """Yields the indices of some texts, and their ids between start and end tokens, then PADDING.

    A text is cut at `max_tokens`, which counts those two. The longest texts come first, so that
    the cores finish together. OpenVINO takes as long to prepare for a new shape as to compute a
    hundred tokens, so a batch is filled up with texts that are a little shorter.
    """
    lengths = np.minimum(ids.lengths + 2, max_tokens)
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        length = lengths[waiting[0]]
        indices = waiting[: max(_BATCH_TOKENS // length, 1)]
        indices = indices[lengths[indices] // _VECTOR_SIZE == length // _VECTOR_SIZE]
        waiting = waiting[len(indices) :]

        ends, columns = lengths[indices] - 1, np.arange(length)
        rows = np.full((len(indices), length), PADDING, np.int32)
        is_text = (columns > 0) & (columns < ends[:, None])
        rows[is_text] = ids.values[(ids.offsets[indices, None] + columns - 1)[is_text]]
        rows[:, 0], rows[np.arange(len(rows)), ends] = special.start, special.end
        yield indices, rows


class GraphRunner:
    """Runs one graph in one precision, with a batch on each of `threads` cores, or on all."""

    def __init__(
        self, graph: Any, special: SpecialIds, in_bfloat16: bool, threads: int | None = None
    ) -> None:
        self._graph, self._special, self._threads = graph, special, threads or usable_cores()
        self._in_bfloat16 = in_bfloat16
        self._compiled: dict[int, Any] = {}  # By the number of batches that it runs side by side.

    def _compiled_for(self, length: int) -> Any:
        """Returns the graph as this processor runs it, for texts of `length` tokens.

        A long text's masks take memory by the square of its length, so all cores share one such.
        """
        streams = 1 if length > _BATCH_TOKENS else self._threads
        if streams not in self._compiled:
            settings = {
                "INFERENCE_PRECISION_HINT": "bf16" if self._in_bfloat16 else "f32",
                "NUM_STREAMS": str(streams),
                "INFERENCE_NUM_THREADS": self._threads,
                "ENABLE_CPU_PINNING": False,  # Pinned, all processes would share the first cores.
                # Scales that are taken from a batch would make an answer depend on its neighbours.
                "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
            }
            self._compiled[streams] = openvino_core().compile_model(self._graph, "CPU", settings)
        return self._compiled[streams]

    def outputs(self, ids: Sequences, max_tokens: int) -> Outputs:
        """Yields, batch by batch, the indices of its texts and the graph's output for them."""
        running: deque[tuple[np.ndarray, Any]] = deque()

        def oldest() -> tuple[np.ndarray, np.ndarray]:
            indices, request = running.popleft()
            request.wait()
            return indices, request.get_output_tensor().data.copy()

        for indices, rows in batches_by_length(ids, self._special, max_tokens):
            request = self._compiled_for(rows.shape[1]).create_infer_request()
            request.start_async(rows)
            running.append((indices, request))
            if len(running) > 2 * self._threads:
                yield oldest()
        while running:
            yield oldest()


class CompiledRunner:
    """Runs a stored graph in the precision that is asked for.

    With "auto", that is bfloat16 where it is faster. A classifier's close calls are then computed
    again in float32, so that its labels are those of float32 whatever the model and the posts.
    """

    def __init__(
        self,
        folder: Folder,
        special: SpecialIds,
        precision: Precision = "auto",
        answers: Answers | None = None,
        threads: int | None = None,
    ) -> None:
        manifest, graph = Manifest.read(folder), read_graph(folder)
        self._answers, self._close_margin = None, manifest.close_margin
        if precision == "auto":
            gains = manifest.width >= MIN_WIDTH_FOR_BFLOAT16 and has_bfloat16()
            precision = "bfloat16" if gains else "float32"
            self._answers = answers if precision == "bfloat16" else None
        elif precision == "bfloat16" and not has_bfloat16():
            raise UserError("This processor has no bfloat16. Leave out --precision.")
        self.description = precision + (", and close calls in float32" if self._answers else "")
        self._runner = GraphRunner(graph, special, precision == "bfloat16", threads)
        self._exact_runner = GraphRunner(graph, special, False, threads)

    def slot_outputs(self, ids: Sequences, max_tokens: int) -> Outputs:
        """Yields the indices of some texts and their logits, [texts, classes], until all are done.

        A text is cut at `max_tokens`, which counts its start and end tokens.
        """
        close_calls: list[int] = []
        for indices, logits in self._runner.outputs(ids, max_tokens):
            if self._answers:
                is_close = self._answers.margins(logits) < self._close_margin
                close_calls += indices[is_close].tolist()
                indices, logits = indices[~is_close], logits[~is_close]
            yield indices, logits
        again = np.array(close_calls, np.int64)
        for indices, logits in self._exact_runner.outputs(ids.take(again), max_tokens):
            yield again[indices], logits

    def token_outputs(self, ids: Sequences, max_tokens: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yields, in any order, each text's index and its final states, [tokens, width]."""
        lengths = ids.lengths + 2
        for indices, states in self._runner.outputs(ids, max_tokens):
            for index, row in zip(indices.tolist(), states, strict=True):
                yield index, row[: lengths[index]]

    def warm_up(self, max_tokens: int) -> None:
        """Prepares the graph for this processor now, so that no call waits for that."""
        list(self._runner.outputs(Sequences.from_lists([[]]), max_tokens))
