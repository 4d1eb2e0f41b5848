"""The peer for GPT and BART: transformers on PyTorch. It prints real tokens a second, as JSON.

GPT trains as in run_clm.py, on texts joined into full rows, and BART on batches grouped by length.
Both use fused attention and fused AdamW.
"""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.trainer_pt_utils import LengthGroupedSampler

_UNTIMED_STEPS = 3
_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}

Batch = dict[str, torch.Tensor]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path, help="what benchmarks.families writes")
    parser.add_argument("--precision", choices=_TYPES, required=True)
    parser.add_argument("--compile", action="store_true", help="of training")
    arguments = parser.parse_args()
    task, dtype = json.loads(arguments.task.read_text()), _TYPES[arguments.precision]
    transformers.set_seed(0)
    rate = _generate(task, dtype) if "prompt" in task else _train(task, dtype, arguments.compile)
    print(json.dumps({"tokens_per_second": rate}))


def _train(task: dict, dtype: torch.dtype, compiled: bool) -> float:
    values = {key: value for key, value in task["config"].items() if value is not None}
    config = transformers.AutoConfig.for_model(**values, pad_token_id=0, use_cache=False)
    if "texts" in task:
        model, batches = transformers.GPT2LMHeadModel(config), _full_rows(task)
    else:
        model, batches = transformers.BartForConditionalGeneration(config), _grouped_posts(task)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    forward = torch.compile(model, dynamic="texts" not in task) if compiled else model
    for step, batch in enumerate(batches[: _UNTIMED_STEPS + task["steps"]]):
        if step <= _UNTIMED_STEPS:
            started, tokens = time.perf_counter(), 0
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = forward(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens += int((batch["labels"] >= 0).sum())
    return tokens / (time.perf_counter() - started)


def _full_rows(task: dict) -> list[Batch]:
    ids, (rows, length) = torch.tensor([i for text in task["texts"] for i in text]), task["shape"]
    batches = ids[: len(ids) - len(ids) % (rows * length)].view(-1, rows, length)
    return [{"input_ids": batch, "labels": batch} for batch in batches]


def _grouped_posts(task: dict) -> list[Batch]:
    def padded(side: str, posts: torch.Tensor, filler: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(task[side][post]) for post in posts], True, filler)

    size = task["posts_in_a_batch"]
    order = list(LengthGroupedSampler(size, lengths=list(map(len, task["targets"]))))
    batches = []
    for posts in torch.tensor(order).split(size):
        ids, labels = padded("sources", posts, 0), padded("targets", posts, -100)
        batches.append({"input_ids": ids, "attention_mask": ids > 0, "labels": labels})
    return [batches[index] for index in torch.randperm(len(batches))]  # A fair mix of lengths.


def _generate(task: dict, dtype: torch.dtype) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(task["model"], dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(task["model"])
    prompts = tokenizer([task["prompt"]] * task["samples"], return_tensors="pt")
    lengths = {"min_new_tokens": task["tokens"], "max_new_tokens": task["tokens"]}
    times = []
    for _ in range(3):
        started = time.perf_counter()
        with torch.inference_mode():
            model.generate(**prompts, **lengths, do_sample=True, top_k=50)
        times.append(time.perf_counter() - started)
    return task["tokens"] * task["samples"] / min(times)


if __name__ == "__main__":
    main()
