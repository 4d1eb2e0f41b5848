"""Small transforms that join stages together, and bring their results back to the launcher."""

from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam
import orjson

from beam_pipelines.core.base.files import Folder


def map_tuple(function: Callable[..., Any], *arguments: object) -> beam.PTransform:
    """Returns a step, named after `function`, that calls `function(*element, *arguments)`."""
    return function.__name__ >> beam.Map(_call, function, arguments)


def _call(element: Any, function: Any, arguments: Any) -> Any:
    return function(*element, *arguments)


class SaveResults(beam.PTransform):
    """Writes all elements to one file as a JSON array, for the launching process to read.

    If there is no element, it writes no file.
    """

    def __init__(self, store: Folder, name: str) -> None:
        super().__init__()
        self._store, self._name = store, name

    def expand(self, results: beam.PCollection) -> beam.PCollection:
        return (
            results
            | beam.Map(_as_json)
            | beam.GroupByKey()
            | map_tuple(_save_results, self._store, self._name)
        )


def _as_json(result: object) -> tuple[int, bytes]:
    """Gives every result the same key, so that one worker gets them all."""
    return 0, orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY)


def _save_results(_key: int, results: Iterable[bytes], store: Folder, name: str) -> None:
    store.write(name, b"[" + b",".join(results) + b"]")
