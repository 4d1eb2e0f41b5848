"""Runs among the peers: what transformers makes of some texts with a GPT or a BART.

Each line of JSON on standard input is a job, and gets one line back.
"""

import json
import sys

import numpy as np
import torch
import transformers

for line in sys.stdin:
    job = json.loads(line)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"], trust_remote_code=True)
    kind = getattr(transformers, job["kind"])
    # In float32, its own rounding would take 7e-5 of the 1e-4 that GPT-2's logits may be off by.
    loading = {"dtype": torch.float64, "output_loading_info": True}
    model, report = kind.from_pretrained(job["model"], **loading)
    # Plain search, whatever ban on repeats or forced end a published config asks for.
    plain = {"no_repeat_ngram_size": 0, "forced_eos_token_id": None, "do_sample": False}
    answer = {"missing": sorted(report["missing_keys"]), "ids": [], "written": []}
    logits = []
    for text in job["texts"]:
        inputs = tokenizer(
            [text.replace("[MASK]", tokenizer.mask_token or "")], return_tensors="pt"
        )
        settings = [{"num_beams": n, "early_stopping": n > 1} for n in job["beams"]]
        written = [
            model.generate(**inputs, **plain, **x, max_new_tokens=job["tokens"]) for x in settings
        ]
        read = {"decoder_input_ids": written[0]} if model.config.is_encoder_decoder else {}
        with torch.no_grad():
            logits.append(model(**inputs, **read).logits[0].numpy())
        answer["ids"].append(inputs["input_ids"][0].tolist())
        answer["written"].append([ids[0].tolist() for ids in written])
    np.savez(job["output"], *logits)
    print(json.dumps(answer), flush=True)
