"""What a Hugging Face model does with its last states: its head, or its way of embedding."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.json_files import read_json
from beam_pipelines.errors import UserError
from trainer.families import FAMILIES
from trainer.families.config import LabelColumn
from trainer.model_folder.pretrained import MOST_TOKENS, POOLING, Pretrained
from trainer.model_folder.weights import Arrays, output_layer

_MODULES, _POOLING, _LIMITS = "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"
EMBEDDING_FILES = (_MODULES, _POOLING, _LIMITS)  # Of sentence-transformers.

MULTI_LABEL = "multi_label_classification"
YES_OR_NO = ("no", "yes")

_TASK_HEAD = re.compile(r"\w+For(\w+Classification|QuestionAnswering|MultipleChoice)")


def label_columns(values: dict[str, Any]) -> dict[str, Any]:
    """That key of our config, for a model that classifies whole texts."""
    names = values.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    classes = [str(names.get(str(index), index)) for index in range(len(names))]
    heads = [each.classifier.theirs for each in FAMILIES.values() if each.classifier]
    problem = values.get("problem_type")
    is_ours = any(head in str(values.get("architectures")) for head in heads)
    if is_ours and (problem == MULTI_LABEL or (classes[1:] and problem != "regression")):
        return {"label_columns": [{"name": "label", "classes": classes}]}
    return {}


def with_head(source: Pretrained, folder: Folder, values: dict[str, Any]) -> Pretrained:
    details = replace(source.state.details, **_embedding_details(folder))
    source = replace(source, state=replace(source.state, details=details))
    if source.config.label_columns:
        return _as_yes_or_no(source) if values.get("problem_type") == MULTI_LABEL else source
    if head := _TASK_HEAD.search(str(values.get("architectures"))):
        is_score = "Sequence" in head[0] and len(values.get("id2label") or "ab") == 1
        is_score |= values.get("problem_type") == "regression"
        name = f"{head[0]}, for regression" if is_score else head[0]
        notes = (*source.notes, f"Its head ({name}) is dropped.")
        return replace(source, unread_head=name, notes=notes)
    return source


def embedding_files(source: Pretrained) -> dict[str, bytes]:
    """For an export of a model that came with its own way of embedding."""
    if POOLING not in source.state.details:
        return {}
    pooling = {"word_embedding_dimension": source.config.width}
    steps = {"": "Transformer", "1_Pooling": "Pooling"}
    contents = {
        _POOLING: pooling | {"pooling_mode": source.state.details[POOLING]},
        _LIMITS: {MOST_TOKENS: source.most_tokens},
        _MODULES: [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(steps.items())
        ],
    }
    return {name: orjson.dumps(content) for name, content in contents.items()}


def _as_yes_or_no(source: Pretrained) -> Pretrained:
    """A column for each label. The sigmoid of a logit is its softmax against a logit of 0."""
    labels = [label for column in source.config.label_columns for label in column.classes]

    def read_weights() -> Arrays:
        arrays = source.read_weights()
        for name in output_layer(arrays):
            pairs = np.stack([np.zeros_like(arrays[name]), arrays[name]], axis=-1)
            arrays[name] = pairs.reshape(*pairs.shape[:-2], -1)
        return arrays

    columns = tuple(LabelColumn(label, YES_OR_NO) for label in labels)
    config = replace(source.config, label_columns=columns)
    return replace(source, config=config, read_weights=read_weights)


def _embedding_details(folder: Folder) -> dict[str, Any]:
    details: dict[str, Any] = {}
    if folder.exists(_LIMITS) and (limit := read_json(folder, _LIMITS).get(MOST_TOKENS)):
        if type(limit) is not int or limit < 3:
            raise UserError(
                f"{folder.join(_LIMITS)} has {MOST_TOKENS} {limit!r}. It must be 3 or more."
            )
        details[MOST_TOKENS] = limit
    if folder.exists(_POOLING):
        values = read_json(folder, _POOLING)
        flagged = [key for key, on in values.items() if key.startswith("pooling_mode_") and on]
        modes = values.get("pooling_mode") or [
            re.sub(r"^pooling_mode_|_tokens?$", "", key) for key in flagged
        ]
        modes = [modes] if isinstance(modes, str) else modes or ["mean"]
        listed = folder.read(_MODULES).decode(errors="replace") if folder.exists(_MODULES) else ""
        later = ["a dense layer"] if re.search(r'\.Dense"', listed) else []
        details[POOLING] = " and ".join([*map(str, modes), *later])
    return details
