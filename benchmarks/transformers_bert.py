"""The peer for BERT: transformers on PyTorch, as run_mlm.py trains line by line.

It runs in the peers' environment for a given time, and prints one JSON object. Batches are grouped
by length, AdamW is fused, and the rate warms up and then decays linearly until the time is up.
"""

import argparse
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from transformers.trainer_pt_utils import LengthGroupedSampler

_UNTIMED_STEPS = 10  # They learn nothing, and torch.compile does its work in them.
_WARMUP = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path, help="what benchmarks.bert_task writes")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], required=True)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--learning_rate", type=float, default=5e-4)
    parser.add_argument("--evaluate", action="store_true")
    arguments = parser.parse_args()
    task = json.loads(arguments.task.read_text())
    transformers.set_seed(0)
    model = transformers.BertForMaskedLM(transformers.BertConfig(**task["config"]))
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=arguments.precision == "bfloat16")
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True)
    forward = torch.compile(model, dynamic=True) if arguments.compile else model

    started, tokens = time.monotonic(), 0
    for step, batch in enumerate(_batches(task)):
        if step == _UNTIMED_STEPS:
            started, tokens = time.monotonic(), 0
        elapsed = time.monotonic() - started
        done = elapsed / arguments.seconds if step >= _UNTIMED_STEPS else 0
        if done >= 1:
            break
        share = min(done / _WARMUP, (1 - done) / (1 - _WARMUP))
        optimizer.param_groups[0]["lr"] = share * arguments.learning_rate
        with autocast:
            loss = forward(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens += int(batch["attention_mask"].sum())
    eval_loss = _evaluate(model, task["eval"]) if arguments.evaluate else None
    print(json.dumps({"tokens_per_second": tokens / elapsed, "steps": step, "loss": eval_loss}))


def _batches(task: dict) -> Iterator[dict[str, torch.Tensor]]:
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=task["tokenizer"],
        **{f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")},
    )
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.15)
    posts, size = task["train"], task["posts_in_a_batch"]
    sampler = LengthGroupedSampler(size, lengths=[len(post) for post in posts])
    loader = torch.utils.data.DataLoader(
        [{"input_ids": post} for post in posts], size, sampler=sampler, collate_fn=collate
    )
    return itertools.chain.from_iterable(itertools.repeat(loader))


@torch.no_grad()
def _evaluate(model: torch.nn.Module, posts: list[list[list[int]]]) -> float:
    """Each post is its masked ids and its labels. The loss is the mean over all targets."""
    model.eval()
    total = targets = 0
    for _, alike in itertools.groupby(sorted(posts, key=lambda p: len(p[0])), lambda p: len(p[0])):
        for batch in torch.tensor(list(alike)).split(64):  # [posts, 2, length]
            ids, labels = batch[:, 0], batch[:, 1].contiguous()
            if count := int((labels >= 0).sum()):
                total += float(model(input_ids=ids, labels=labels).loss) * count
                targets += count
    return total / targets


if __name__ == "__main__":
    main()
