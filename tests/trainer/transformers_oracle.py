"""Runs among the peers. Each line of JSON on standard input is a job, and gets one line back."""

import copy
import functools
import json
import sys

import numpy as np
import torch
import transformers

transformers.dynamic_module_utils.TIME_OUT_REMOTE_CODE = 0  # Nobody is there to be asked.


def _load(model, kind):
    model, report = getattr(transformers, kind).from_pretrained(model, output_loading_info=True)
    assert not report["missing_keys"], report
    return model.eval()


def make(model, kind, config):
    """Saves a model whose weights are all large and random, so that a forgotten one shows."""
    torch.manual_seed(0)
    made = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(**config))
    with torch.no_grad():
        for name, weight in made.named_parameters():
            spread = 0.3 if weight.ndim > 1 else 0.05
            weight.normal_(float(weight.ndim == 1 and name.endswith("weight")), spread)
    made.save_pretrained(model)


def pickle(model, kind, output, zipped=True):
    torch.save(_load(model, kind).state_dict(), output, _use_new_zipfile_serialization=zipped)


def logits(model, kind, inputs):
    """Of each row of `inputs`, alone."""
    model = _load(model, kind)
    with torch.no_grad():
        rows = [{name: torch.tensor([ids]) for name, ids in row.items()} for row in inputs]
        return [model(**row).logits[0].tolist() for row in rows]


def exact_logits(model, kind, texts, output):
    """Writes the logits in float64 into `output`. Returns how far its own float32 is from them."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(model), _load(model, kind)
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        rounded, exact = model(**inputs).logits, model.double()(**inputs).logits
    np.save(output, exact.numpy())
    return float((rounded - exact).abs()[inputs["attention_mask"] > 0].max())


def ids(model, texts, **flags):
    return transformers.AutoTokenizer.from_pretrained(model, **flags)(texts)["input_ids"]


def save_tokenizer(model, output):
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(output)


def save_again(model, output, text):
    """Gives the text's ids after a round trip through save_pretrained and a copy."""
    load = functools.partial(transformers.AutoTokenizer.from_pretrained, trust_remote_code=True)
    (tokenizer := load(model)).save_pretrained(output)
    tokenizer(text)
    assert copy.deepcopy(tokenizer)(text) == load(output)(text)
    return load(output).encode(text, add_special_tokens=False)


def read(model, kind, texts, scored, output):
    """The ids of all the texts. The first few are scored in one padded batch, into `output`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=True)
    inputs = tokenizer(texts[:scored], padding=True, return_tensors="pt")
    with torch.no_grad():
        scores = _load(model, kind)(**inputs).logits
    np.savez(output, logits=scores.numpy(), **{k: x.numpy() for k, x in inputs.items()})
    return tokenizer(texts)["input_ids"]


def classify(model, texts, **flags):
    pipeline = transformers.pipeline("text-classification", model, **flags)
    answers = pipeline(texts, top_k=None, truncation=True, batch_size=32)
    return [{each["label"]: each["score"] for each in answer} for answer in answers]


for line in sys.stdin:
    job = json.loads(line)
    try:
        answer = {"value": globals()[job.pop("job")](**job)}
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {error}"}
    print("\n" + json.dumps(answer), flush=True)
