"""The README.md of an exported model: what it is, how it was made and scored, and how to run it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.json_files import read_json
from trainer.exchange.export_tokenizer import needs_own_class
from trainer.families import family_of
from trainer.model_folder.pretrained import Pretrained

_CLASSIFYING = """\
```python
from transformers import pipeline

classify = pipeline("text-classification", "{here}"{trust})
print(classify(["a raw text"], truncation=True))
```
"""
_MODELLING = """\
```python
from transformers import {auto_class}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("{here}"{trust})
model = {auto_class}.from_pretrained("{here}")
outputs = model(**tokenizer(["a raw text"], padding=True, truncation=True, return_tensors="pt"))
```
"""
_NORMALIZING = "The tokenizer normalizes raw text as in training, with Rondine's `{}` profile.\n"
_OWN_CLASS = """\
That takes the Python files in this folder, and so `trust_remote_code=True`, transformers 5 and
Python 3.11. They need no other package, and without them the tokenizer does not load.
"""
_LIMITS = """\
## Limits

A model repeats the biases of its training texts, and can reveal parts of them. Before publishing
it, add where they came from, in which language, and under which licence.
"""
_HERE = "path/to/this/folder"
_SCORES = "scores.json"


def model_card(source: Pretrained, weights: int) -> str:
    config, preprocessing = source.config, source.preprocessing
    kind, columns = family_of(config).kind, config.label_columns
    header: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification" if columns else kind.pipeline_tag,
        "tags": ["rondine"],
    }
    name, at, _ = (config.started_from or "").rpartition("@")
    if at:  # It is on the hub.
        header["base_model"] = name
    trust = ", trust_remote_code=True" if needs_own_class(preprocessing) else ""
    usage = _CLASSIFYING if columns else _MODELLING
    lines = "".join(f"{key}: {orjson.dumps(value).decode()}\n" for key, value in header.items())
    parts = [
        f"---\n{lines}---\n",
        f"# {config.title} {'classifier' if columns else 'language model'}\n",
        f"It has {weights / 1e6:.1f}M weights and {config.vocab_size:,} pieces, and reads up to "
        f"{source.most_tokens:,} tokens. It was exported by Rondine.\n",
        "## Use\n",
        usage.format(auto_class=kind.auto_class, here=_HERE, trust=trust),
    ]
    if preprocessing.settings.profile != "none":
        parts.append(_NORMALIZING.format(preprocessing.settings.profile))
    parts += [_OWN_CLASS] if trust else []
    if columns:
        rows = [(column.name, ", ".join(column.classes)) for column in columns]
        parts += ["## Labels\n", _table(("Column", "Classes"), rows)]
    if facts := _training(source):
        parts += ["## Training\n", _table(("", ""), facts)]
    return "\n".join([*parts, *_evaluation(source), _LIMITS])


def columns_card(folders: Mapping[str, str]) -> str:
    """Of an export that has a folder for each label column."""
    return (
        "# Classifiers\n\nOne model learnt these columns together. transformers picks one class "
        "for a text, so each column\nhas a folder of its own, which is a whole model with its own "
        f"README.md.\n\n{_table(('Column', 'Folder'), list(folders.items()))}"
    )


def _training(source: Pretrained) -> list[tuple[str, str]]:
    state, run = source.state, source.state.settings or {}
    facts = [("Base model", source.config.started_from)] if source.config.started_from else []
    if "teacher" in state.details:
        facts.append(("Distilled from", state.details["teacher"]))
    if "train_texts" in state.details:
        texts, file = state.details["train_texts"], state.details["train_file"]
        facts.append(("Trained on", f"{texts:,} texts of {file}"))
    if run:
        batch = ("Rows in an update", f"{run['train_batch_size']:,}")
        if count := state.details.get("texts_in_an_update"):  # What fine-tuning's flag counts.
            batch = ("Texts in an update", f"About {count:,}")
        facts += [
            ("Updates", f"{state.step:,}, in a run of {run['num_train_steps']:,}"),
            batch,
            ("Peak learning rate", f"{run['learning_rate']:g}"),
        ]
    return facts


def _evaluation(source: Pretrained) -> list[str]:
    folder, columns = Folder.at(source.name), source.config.label_columns
    stored = read_json(folder, _SCORES) if source.state.step and folder.exists(_SCORES) else {}
    if columns and stored.get("step") == source.state.step and stored.keys() & {"eval", "test"}:
        rows = [
            _scored_row(column.name, scored)
            for column in columns
            for scored in filter(None, map(stored.get, ("eval", "test")))
            if column.name in scored["columns"]
        ]
        titles = ("Column", "Scored on", "Rows", "Rows that chose the checkpoint", "Macro F1")
        return ["## Evaluation\n", _table((*titles, "Accuracy"), rows)]
    if not (metrics := source.state.metrics):
        return []
    details = source.state.details
    which = "held-out rows"
    if "eval_texts" in details:
        which = f"{details['eval_texts']:,} texts of {_as_text(details['eval_file'])}"
    scores = [(name.replace("_", " "), f"{value:.4f}") for name, value in metrics.items()]
    return [
        f"## Evaluation\n\nOn {which}, which also chose this checkpoint. It is no test score.\n",
        _table(("", "Value"), scores),
    ]


def _scored_row(column: str, scored: dict[str, Any]) -> list[str]:
    which = f"Rows held out of {scored['file']}" if scored["held_out"] else scored["file"]
    own = scored["columns"][column]
    counts = [f"{scored[key]:,}" for key in ("rows", "chose_checkpoint")]
    return [column, which, *counts, f"{own['macro_f1']:.4f}", f"{own['accuracy']:.4f}"]


def _table(titles: tuple[str, ...], rows: Sequence[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *(map(_as_text, row) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _as_text(cell: str) -> str:
    """A label must not become a link, a tag or another cell."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", lambda sign: f"&#{ord(sign[0])};", " ".join(cell.split()))
