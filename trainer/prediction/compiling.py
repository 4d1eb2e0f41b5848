"""Compiles a model's traced graph for OpenVINO, and keeps the result in the user's cache.

An entry of the cache is a folder, which appears whole and is named by a hash of all that it was
made from. So it is never stale, and the model's own folder may be read-only or in a bucket. None of
the user's posts is read here: a graph is measured on random tokens, and on invented posts.
"""

import contextlib
import functools
import gc
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson
import xxhash

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder, cache_root, file_checksum
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.classifier import graph
from beam_pipelines.core.classifier.graph import GraphRunner, Manifest, import_openvino
from beam_pipelines.core.records.packing import PackedTexts
from beam_pipelines.errors import UserError
from trainer.model_folder.pretrained import Pretrained
from trainer.models.backend import load_tensorflow

Output = Literal["logits", "states"]  # These are [texts, classes], or [texts, length, width].

_CACHE_BYTES = 8 * 2**30  # Beyond this, the graphs that were used longest ago are deleted.
_PROBE_LENGTHS = (6, 14, 30, 46)
_PROBES_OF_A_LENGTH = 8
_CLOSE_MARGIN_IN_ERRORS = 2  # The two leading logits may each be off by the largest error seen.
_CALIBRATION_POSTS = resources.files("configs") / "samples" / "calibration-posts.txt"
# The share of an activation's outliers that is moved to the weights. NNCF's own doubles the error.
_SMOOTH_QUANT_ALPHA = 0.6


def compiled_graph(source: Pretrained, output: Output, in_int8: bool = False) -> Folder:
    """Returns the folder of the model's graph. TensorFlow is loaded only if that is not cached."""
    made_from = [_code_digest(), model_digest(source), output, graph.has_bfloat16()]
    key = xxhash.xxh3_128_hexdigest(orjson.dumps(made_from))
    whole = _cached(key, functools.partial(_compile, source, output))
    return _cached(f"{key}-int8", functools.partial(_quantize, source, whole)) if in_int8 else whole


def model_digest(source: Pretrained) -> str:
    """Returns a hash of the architecture, the label columns and the weights."""
    config = source.config.to_json() | {"training": None, "started_from": None}
    digest = xxhash.xxh3_128(orjson.dumps(config))
    for name, array in sorted(source.read_weights().items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def forward_pass(model: Any, output: Output) -> Callable[[PackedTexts], Any]:
    """Returns the method of a TensorFlow model that computes `output` from packed texts."""
    from trainer.models.layers import Dropout

    if output == "states":
        return model.token_states
    return lambda texts: model.class_logits(texts, Dropout())


@functools.cache
def _code_digest() -> str:
    """Returns a hash of OpenVINO's version, and of the files by which a graph is made."""
    digest = xxhash.xxh3_128(import_openvino().__version__.encode())
    models = Path(str(resources.files("trainer.models")))
    for path in (*sorted(models.glob("*.py")), Path(__file__), _CALIBRATION_POSTS):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _cached(key: str, write: Callable[[Folder], None]) -> Folder:
    """Returns the cache's entry, which `write` makes if it is missing or damaged."""
    root = _graphs_folder(cache_root())
    entry = root / key
    if entry.exists():
        with contextlib.suppress(UserError, OSError):
            Manifest.read(Folder(str(entry)))
            entry.touch()
            return Folder(str(entry))
        shutil.rmtree(entry, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=root) as drafts:
        draft = Folder(f"{drafts}/graph")
        os.mkdir(draft.path)
        write(draft)
        try:
            os.rename(draft.path, entry)
        except OSError:
            if not entry.exists():  # Otherwise another process has just made the same.
                raise
    _evict(root)
    return Folder(str(entry))


def _graphs_folder(cache: Path) -> Path:
    """Returns where graphs are kept. Without a home to write in, they last for this process."""
    folder = cache / "graphs"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(_temporary_cache(folder).name)


@functools.cache
def _temporary_cache(instead_of: Path) -> tempfile.TemporaryDirectory:
    say(f"{instead_of} cannot be written, so each run compiles. RONDINE_CACHE names another.")
    return tempfile.TemporaryDirectory()


def _evict(root: Path) -> None:
    """Deletes the entries that were used longest ago. What a killed run left goes the same way."""
    with contextlib.suppress(FileNotFoundError):  # Another process is at it too.
        entries = sorted(root.iterdir(), key=os.path.getmtime, reverse=True)
        used = 0
        for entry in entries:
            if used > _CACHE_BYTES:
                shutil.rmtree(entry, ignore_errors=True)
            else:
                used += sum(file.stat().st_size for file in entry.rglob("*"))


def _compile(source: Pretrained, output: Output, folder: Folder) -> None:
    """Writes the graph in float32. A runner lowers that to bfloat16 as it loads it."""
    _convert(source, output, folder)
    gc.collect()  # TensorFlow's copy of the weights is held by reference cycles.
    width, close_margin = source.config.width, 0.0
    if width >= graph.MIN_WIDTH_FOR_BFLOAT16 and output == "logits":
        close_margin = _CLOSE_MARGIN_IN_ERRORS * _bfloat16_error(source, folder)
    Manifest(_checksums(folder), width, close_margin).write(folder)


def _convert(source: Pretrained, output: Output, folder: Folder) -> None:
    """Traces the model's own arithmetic for one text in each row, and saves it as OpenVINO's."""
    load_tensorflow()
    import tensorflow as tf

    from trainer.models.model import load_model

    with tf.device("CPU"):
        forward = forward_pass(load_model(source), output)

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)], autograph=False)
    def traced(input_ids: tf.Tensor) -> tf.Tensor:
        starts = tf.zeros([tf.shape(input_ids)[0], 1], tf.int32)
        sequence_ids = tf.cast(input_ids != graph.PADDING, tf.int32)
        result = forward(PackedTexts(input_ids * sequence_ids, sequence_ids, starts, ends=None))
        return result[:, 0] if output == "logits" else result

    traced_graph = traced.get_concrete_function().graph
    # Unless it is named, the output would be joined by every tensor that nothing reads.
    _save(
        import_openvino().convert_model(traced_graph, output=traced_graph.outputs[0].name), folder
    )


def _bfloat16_error(source: Pretrained, folder: Folder) -> float:
    """Returns the most by which bfloat16 changes a logit, for some texts of random tokens."""
    probes, special = _probes(source), source.preprocessing.tokenizer.special

    def logits(in_bfloat16: bool) -> np.ndarray:
        runner = GraphRunner(graph.read_graph(folder), special, in_bfloat16)
        return np.concatenate([batch for _, batch in runner.outputs(probes, source.max_tokens)])

    return float(np.nan_to_num(np.abs(logits(True) - logits(False)).max()))


def _quantize(source: Pretrained, whole: Folder, folder: Folder) -> None:
    """Writes the graph with int8 weights and activations, whose scales are fixed once, here."""
    say(f"Quantizing {source.name} to int8, which is done only once.")
    import_openvino()
    import nncf
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    nncf.set_log_level(logging.ERROR)
    # Random tokens alone give scales that change several times as many labels of real posts.
    posts = _CALIBRATION_POSTS.read_text(encoding="utf-8").splitlines()
    ids, special = source.preprocessing.encode(posts), source.preprocessing.tokenizer.special
    batches = [  # Each has one text, so that padding has no say in the ranges.
        row[None, row != graph.PADDING]
        for _, rows in graph.batches_by_length(ids, special, source.max_tokens)
        for row in rows
    ]
    # The user's posts are other than these, so ranges are kept wide and no bias is fitted.
    settings = nncf.AdvancedQuantizationParameters(
        activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,
        disable_bias_correction=True,
        smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=_SMOOTH_QUANT_ALPHA),
    )
    with contextlib.redirect_stdout(None):  # It draws progress bars there, among the answers.
        quantized = nncf.quantize(
            graph.read_graph(whole),
            nncf.Dataset(batches),
            model_type=nncf.ModelType.TRANSFORMER,
            subset_size=len(batches),
            advanced_parameters=settings,
        )
    _save(quantized, folder)
    replace(Manifest.read(whole), checksums=_checksums(folder)).write(folder)


def _probes(source: Pretrained) -> Sequences:
    """Returns texts of random tokens. Low ids are likelier, since those are the common pieces."""
    ordinary = source.preprocessing.tokenizer.ordinary_ids
    lengths = np.repeat(_PROBE_LENGTHS, _PROBES_OF_A_LENGTH)
    ranks = len(ordinary) ** np.random.default_rng(0).random(lengths.sum())  # This is Zipf's law.
    return Sequences.from_lengths(ordinary[ranks.astype(int) - 1], lengths)


def _save(model: Any, folder: Folder) -> None:
    import_openvino().save_model(model, folder.join(graph.OPERATIONS), compress_to_fp16=False)


def _checksums(folder: Folder) -> dict[str, str]:
    return {name: file_checksum(folder.join(name)) for name in (graph.OPERATIONS, graph.WEIGHTS)}
