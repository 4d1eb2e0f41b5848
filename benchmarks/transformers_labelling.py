"""Labels texts with the peers, in batches sorted by length. It runs in their environment.

transformers_labelling.py JOB FOLDER TEXTS.json BATCH prints the time and the labels. The jobs are
in_transformers, which also takes a dtype, in_onnx_runtime and in_openvino.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Or ONNX Runtime reports to its makers.

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

_INPUTS = ["input_ids", "attention_mask"]
_CORES = len(os.sched_getaffinity(0))

Logits = Callable[[dict], torch.Tensor]


def in_transformers(folder: str, dtype: str) -> Logits:
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype).eval()
    return lambda batch: model(**batch).logits.float()


def in_onnx_runtime(folder: str) -> Logits:
    """Runs in int8, with dynamically quantized activations."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _CORES
    with _as_onnx(folder) as whole:
        small = whole.with_name("int8.onnx")
        # Without VNNI, products of whole 8-bit weights overflow.
        quantize_dynamic(whole, small, per_channel=True, reduce_range=True)
        session = onnxruntime.InferenceSession(small, options)
    return lambda batch: torch.from_numpy(session.run(None, _arrays(batch))[0])


def in_openvino(folder: str) -> Logits:
    """Runs in OpenVINO's default precision, which is bfloat16 where the processor has it."""
    sys.modules["openvino_telemetry"] = None  # Or OpenVINO reports to its makers.
    import openvino

    with _as_onnx(folder) as whole:
        model = openvino.compile_model(whole, "CPU", {"INFERENCE_NUM_THREADS": _CORES})
    return lambda batch: torch.from_numpy(model(_arrays(batch))[0])


@contextlib.contextmanager
def _as_onnx(folder: str) -> Iterator[Path]:
    model = AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager")
    sample = torch.tensor([[0, 5, 2], [0, 2, 1]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    axes = {name: {0: "texts", 1: "tokens"} for name in _INPUTS}
    with tempfile.TemporaryDirectory() as work, contextlib.redirect_stdout(sys.stderr):
        path = Path(work, "float32.onnx")
        names = {"input_names": _INPUTS, "dynamic_axes": axes}
        torch.onnx.export(model.eval(), sample, path, dynamo=False, **names)
        yield path


def _arrays(batch: dict) -> dict:
    return {name: batch[name].numpy() for name in _INPUTS}


def _timed(logits: Logits, folder: str, file: str, batch_size: int) -> dict:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    classes = AutoConfig.from_pretrained(folder).id2label

    @torch.inference_mode()
    def label(texts: list[str]) -> list[str]:
        ids = tokenizer(texts, truncation=True)["input_ids"]
        order = torch.tensor(list(map(len, ids))).argsort()
        parts = [
            logits(tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt"))
            for rows in order.split(batch_size)
        ]
        probs = torch.cat(parts)[order.argsort()].softmax(-1)
        labels = [classes[best] for best in probs.argmax(-1).tolist()]
        table = pa.table({"text": texts, "label": labels, "probabilities": probs.tolist()})
        pq.write_table(table, pa.BufferOutputStream())
        return labels

    warm_up, texts = json.loads(Path(file).read_text())
    label(warm_up)
    wall, cpu = time.monotonic(), time.process_time()
    labels = label(texts)
    return {"wall": time.monotonic() - wall, "cpu": time.process_time() - cpu, "labels": labels}


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (in_transformers, in_onnx_runtime, in_openvino)}
    job, folder, file, batch_size, *others = sys.argv[1:]
    print(json.dumps(_timed(jobs[job](folder, *others), folder, file, int(batch_size))))
