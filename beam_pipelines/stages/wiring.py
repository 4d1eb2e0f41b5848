"""Small transforms that join stages together, and bring their results back to the launcher."""

from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam
import orjson

from beam_pipelines.core.base.files import Folder


def map_tuple(function: Callable[..., Any], *arguments: object) -> beam.PTransform:
    return function.__name__ >> beam.Map(_call, function, arguments)


def _call(element: Any, function: Any, arguments: Any) -> Any:
    return function(*element, *arguments)


class SaveResults(beam.PTransform):
    """Writes all elements as one JSON array. With no element, it writes nothing."""

    def __init__(self, store: Folder, name: str) -> None:
        super().__init__()
        self._store, self._name = store, name

    def expand(self, results: beam.PCollection) -> beam.PCollection:
        return (
            results
            | beam.Map(_as_json)
            | beam.GroupByKey()
            | map_tuple(_save, self._store, self._name)
        )


def _as_json(result: object) -> tuple[int, bytes]:
    return 0, orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY)


def _save(_: int, results: Iterable[bytes], store: Folder, name: str) -> None:
    store.write(name, b"[" + b",".join(results) + b"]")
