"""The peer for fine-tuning: transformers on PyTorch, with length-grouped batches and fused AdamW.

transformers_finetune.py JOB.json PRECISION RANK prints its rate as JSON. Padding is not counted.
A rank above 0 trains peft's adapters on frozen weights, which are then held in that precision.
"""

import itertools
import json
import sys
import time
from pathlib import Path

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.trainer_pt_utils import LengthGroupedSampler

_CLASSES = 4


def main() -> None:
    job, precision = json.loads(Path(sys.argv[1]).read_text()), sys.argv[2]
    transformers.set_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(job["model"], num_labels=_CLASSES).train()
    if rank := int(sys.argv[3]):
        adapters = peft.LoraConfig(
            task_type="SEQ_CLS", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, adapters)
        for weight in model.parameters():
            if not weight.requires_grad:
                weight.data = weight.data.to(getattr(torch, precision))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-5, fused=True)
    texts, size = [torch.tensor(ids) for ids in job["ids"]], job["batch"]
    order = torch.tensor(list(LengthGroupedSampler(size, lengths=list(map(len, texts)))))
    # The sampler gives the longest first, and a few steps must stand for a whole epoch.
    batches = order.split(size)
    batches = [batches[index] for index in torch.randperm(len(batches))]

    started, tokens = 0.0, 0
    steps = job["untimed_steps"] + job["timed_steps"]
    for step, chosen in enumerate(itertools.islice(itertools.cycle(batches), steps)):
        if step == job["untimed_steps"]:
            started, tokens = time.monotonic(), 0
        ids = pad_sequence([texts[index] for index in chosen], True, job["padding"])
        mask = ids != job["padding"]
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = model(ids, attention_mask=mask, labels=chosen % _CLASSES).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens += int(mask.sum())
    print(json.dumps({"tokens_per_second": tokens / (time.monotonic() - started)}))


if __name__ == "__main__":
    main()
