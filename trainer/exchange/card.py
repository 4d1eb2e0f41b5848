"""The README.md of an exported model: what it is, how it was made and scored, and how to run it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from trainer.exchange.export_tokenizer import carries_code
from trainer.families import family_of
from trainer.families.config import LabelColumn, ModelConfig
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.model_folder.score_notes import describe_column, describe_fairness, describe_origin

_CLASSIFIER_USAGE = """\
```python
from transformers import pipeline

classify = pipeline("text-classification", "{here}"{trust})
print(classify(["a raw text"], truncation=True{options}))
```
"""
# The pipeline gives the likeliest class, which is not always the label that was scored.
_WEIGHTS_NOTE = """\
These probabilities are calibrated, so a rare class is seldom the likeliest. Rondine, and the scores
below, multiply each probability by its class's weight under "Labels", and take the highest. One of
several labels applies if that product is above the probability that it does not.
"""
_LANGUAGE_MODEL_USAGE = """\
```python
from transformers import {auto_class}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("{here}"{trust})
model = {auto_class}.from_pretrained("{here}")
outputs = model(**tokenizer(["a raw text"], padding=True, truncation=True, return_tensors="pt"))
```
"""
_NORMALIZER_NOTE = """\
The tokenizer normalizes raw text as in training, with Rondine's `{}` profile.
"""
_REMOTE_CODE_NOTE = """\
That takes the Python files in this folder, and so `trust_remote_code=True`, transformers 5 and
Python 3.11. They need no other package, and without them the tokenizer does not load.
"""
_MEASURES_NOTE = """\
The interval holds 95% of resamples of the scored rows, and does not cover the luck of the seed.
A baseline is a linear model on the same training rows: on TF-IDF, or the base model's embeddings.
"""
_LIMITS = """\
## Limits

A model repeats the biases of its training texts, and can reveal parts of them. Before publishing
it, add where they came from, in which language, and under which licence.
"""
_FOLDER_PLACEHOLDER = "path/to/this/folder"


def model_card(source: Pretrained, num_weights: int) -> str:
    config = source.config
    role = "classifier" if config.is_classifier else "language model"
    length = source.max_tokens
    parts = [
        _front_matter(config),
        f"# {config.title} {role}\n",
        f"It has {num_weights / 1e6:.1f}M weights and {config.vocab_size:,} pieces, and reads up "
        f"to {length:,} tokens. It was exported by Rondine.\n",
        *_usage_section(source),
    ]
    if config.is_classifier:
        rows = [(column.name, _describe_classes(column)) for column in config.label_columns]
        parts += ["## Labels\n", _table(("Column", "Classes"), rows)]
    if facts := _training_facts(source):
        parts += ["## Training\n", _table(("", ""), facts)]
    parts += _scores_section(source) or _metrics_section(source)
    return "\n".join([*parts, _LIMITS])


def columns_card(folders: Mapping[str, str]) -> str:
    """Returns the top README.md of an export that has a folder for each label column."""
    return (
        "# Classifiers\n\nOne model learnt these columns together. transformers picks one class "
        "for a text, so each column\nhas a folder of its own, which is a whole model with its own "
        f"README.md.\n\n{_table(('Column', 'Folder'), list(folders.items()))}"
    )


def _front_matter(config: ModelConfig) -> str:
    """Returns the YAML header from which the hub takes a model's metadata."""
    language_model_tag = family_of(config).kind.pipeline_tag
    metadata: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification" if config.is_classifier else language_model_tag,
        "tags": ["rondine"],
    }
    if config.started_from and "@" in config.started_from:  # The base model is on the hub.
        metadata["base_model"] = config.started_from.rpartition("@")[0]
    lines = "".join(f"{key}: {orjson.dumps(value).decode()}\n" for key, value in metadata.items())
    return f"---\n{lines}---\n"


def _usage_section(source: Pretrained) -> list[str]:
    needs_remote_code = carries_code(source.preprocessing)
    template = _CLASSIFIER_USAGE if source.config.is_classifier else _LANGUAGE_MODEL_USAGE
    example = template.format(
        auto_class=family_of(source.config).kind.auto_class,
        here=_FOLDER_PLACEHOLDER,
        trust=", trust_remote_code=True" if needs_remote_code else "",
        options=_pipeline_options(source.config),
    )
    parts = ["## Use\n", example]
    if any(column.label_weights for column in source.config.label_columns):
        parts.append(_WEIGHTS_NOTE)
    profile = source.preprocessing.settings.profile
    if profile != "none":
        parts.append(_NORMALIZER_NOTE.format(profile))
    if needs_remote_code:
        parts.append(_REMOTE_CODE_NOTE)
    return parts


def _pipeline_options(config: ModelConfig) -> str:
    """Asks for every class's probability, where the likeliest class alone is not the answer."""
    needs_all = (column.kind == "labels" or column.label_weights for column in config.label_columns)
    return ", top_k=None" if any(needs_all) else ""


def _describe_classes(column: LabelColumn) -> str:
    if column.kind == "score":
        return "None: it is a score"
    if not column.label_weights:
        return ", ".join(column.classes)
    weighted = zip(column.classes, column.label_weights, strict=True)
    return ", ".join(f"{label} (weight {weight:.4g})" for label, weight in weighted)


def _training_facts(source: Pretrained) -> list[tuple[str, str]]:
    state, details = source.state, source.state.details
    facts = []
    if source.config.started_from:
        facts.append(("Base model", source.config.started_from))
    if details.teacher is not None:
        facts.append(("Distilled from", details.teacher))
    if details.train_texts is not None:
        facts.append(("Trained on", f"{details.train_texts:,} texts of {details.train_file}"))
    if settings := state.settings:
        facts.append(("Updates", f"{state.step:,}, in a run of {settings['num_train_steps']:,}"))
        if details.texts_in_an_update:  # In fine-tuning, --train_batch_size counts texts.
            facts.append(("Texts in an update", f"About {details.texts_in_an_update:,}"))
        else:
            facts.append(("Rows in an update", f"{settings['train_batch_size']:,}"))
        facts.append(("Peak learning rate", f"{settings['learning_rate']:g}"))
    return facts


def _scores_section(source: Pretrained) -> list[str]:
    """Reports a classifier's scores.json. It is empty if that has no scores for this checkpoint."""
    if not (source.config.is_classifier and source.state.step):
        return []
    scores = ModelFolder.at(source.name).read_scores(source.state.step)
    parts = []
    for role in ("test", "eval"):
        if role in scores:
            parts += _split_scores(role, scores[role], source.config)
    return ["## Evaluation\n", *parts, _MEASURES_NOTE] if parts else []


def _split_scores(role: str, split: dict[str, Any], config: ModelConfig) -> list[str]:
    """Reports the scores on one set of rows, with all that the terminal said to qualify them."""
    fairness = describe_fairness(split["rows"], split["chose_checkpoint"])
    parts = [_escape(f"{role.capitalize()} score, on {describe_origin(split)}. {fairness}") + "\n"]
    for name in (column.name for column in config.label_columns):
        if score := split["columns"].get(name):
            measures, *baselines = describe_column(score)
            lines = [f"{name}, on {score['rows']:,} rows: {measures}", *baselines]
            parts.append("".join(f"- {_escape(line)}\n" for line in lines))
    return parts


def _metrics_section(source: Pretrained) -> list[str]:
    """Reports the evaluation that the checkpoint had during training, if it had one."""
    metrics, details = source.state.metrics, source.state.details
    if not metrics:
        return []
    data = "held-out rows"
    if details.eval_texts is not None and details.eval_file is not None:
        data = f"{details.eval_texts:,} texts of {_escape(details.eval_file)}"
    rows = [(name.replace("_", " "), f"{value:.4f}") for name, value in metrics.items()]
    return [
        f"## Evaluation\n\nOn {data}, which also chose this checkpoint. It is no test score.\n",
        _table(("", "Value"), rows),
    ]


def _table(titles: tuple[str, ...], rows: Sequence[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *(map(_escape, row) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _escape(cell: str) -> str:
    """Escapes Markdown, so that a label cannot become a link, a tag or another cell."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", lambda sign: f"&#{ord(sign[0])};", " ".join(cell.split()))
