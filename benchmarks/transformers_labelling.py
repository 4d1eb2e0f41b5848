"""Labels texts with transformers, in batches sorted by length. It runs among the peers.

transformers_labelling.py make NAME FOLDER saves that model with a new head of four classes.
transformers_labelling.py label FOLDER TEXTS.json BATCH prints the time and the probabilities.
label_in_int8 does the same in ONNX Runtime, with dynamically quantized weights.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoModelForSequenceClassification, AutoTokenizer

_INPUTS = ["input_ids", "attention_mask"]


def make(name: str, folder: str) -> dict:
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(name, num_labels=4).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return {}


def label(folder: str, file: str, batch_size: str) -> dict:
    model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    return _timed(lambda batch: model(**batch).logits, folder, file, int(batch_size))


def label_in_int8(folder: str, file: str, batch_size: str) -> dict:
    model = AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager")
    sample = torch.tensor([[0, 5, 2], [0, 2, 1]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    axes = {name: {0: "texts", 1: "tokens"} for name in _INPUTS}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as work, contextlib.redirect_stdout(sys.stderr):
        whole, small = f"{work}/float32.onnx", f"{work}/int8.onnx"
        names = {"input_names": _INPUTS, "dynamic_axes": axes}
        torch.onnx.export(model.eval(), sample, whole, dynamo=False, **names)
        # Without VNNI, products of whole 8-bit weights overflow.
        quantize_dynamic(whole, small, per_channel=True, reduce_range=True)
        session = onnxruntime.InferenceSession(small, options)

    def logits(batch: dict) -> torch.Tensor:
        return torch.from_numpy(session.run(None, {x: batch[x].numpy() for x in _INPUTS})[0])

    return _timed(logits, folder, file, int(batch_size))


def _timed(logits: Callable[[dict], torch.Tensor], folder: str, file: str, batch_size: int) -> dict:
    tokenizer = AutoTokenizer.from_pretrained(folder)

    @torch.inference_mode()
    def probabilities(texts: list[str]) -> list[list[float]]:
        ids = tokenizer(texts, truncation=True)["input_ids"]
        order = torch.tensor(list(map(len, ids))).argsort()
        parts = [
            logits(tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt"))
            for rows in order.split(batch_size)
        ]
        found = torch.cat(parts)[order.argsort()].softmax(-1).tolist()
        pq.write_table(pa.table({"text": texts, "probabilities": found}), pa.BufferOutputStream())
        return found

    warm_up, texts = json.loads(Path(file).read_text())
    probabilities(warm_up)
    wall, cpu = time.monotonic(), time.process_time()
    found = probabilities(texts)
    return {"wall": time.monotonic() - wall, "cpu": time.process_time() - cpu, "answers": found}


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (make, label, label_in_int8)}
    print(json.dumps(jobs[sys.argv[1]](*sys.argv[2:])))
