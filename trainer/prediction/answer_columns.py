"""The columns that a model adds to a table."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

import pyarrow as pa

from trainer.families.config import LabelColumn, ModelConfig

_CANDIDATE = pa.struct([("token", pa.string()), ("probability", pa.float64())])


class Column(NamedTuple):
    name: str
    type: pa.DataType
    value: Callable[[Any], object]  # From a result that was not skipped.


def answer_columns(task: str, config: ModelConfig) -> list[Column]:
    match task:
        case "classify":
            several = len(config.label_columns) > 1
            groups = [_class_columns(each, several) for each in config.label_columns]
            return [group[0] for group in groups] + [x for group in groups for x in group[1:]]
        case "embed":
            return [Column("embedding", pa.list_(pa.float32()), lambda result: result.embedding)]
        case "fill":
            return [Column("masks", pa.list_(pa.list_(_CANDIDATE)), lambda x: asdict(x)["masks"])]
        case "infill":
            return [Column("output", pa.string(), lambda result: result.outputs[0])]
    return [Column("outputs", pa.list_(pa.string()), lambda result: result.outputs)]


def _class_columns(column: LabelColumn, is_one_of_several: bool) -> list[Column]:
    """Its label, then the probability of each class."""
    suffix = f"_{column.name}" if is_one_of_several else ""

    def own(answer: Any) -> Any:
        return answer[column.name] if is_one_of_several else answer

    def probability(label: str) -> Column:
        name = f"probability{suffix}_{label}"
        return Column(name, pa.float64(), lambda result: round(own(result.probabilities)[label], 7))

    label = Column(f"label{suffix}", pa.string(), lambda result: own(result.label))
    return [label, *map(probability, column.classes)]
