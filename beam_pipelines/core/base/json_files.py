"""JSON files of ours, each of which states its format's version."""

from typing import Any

import orjson

from beam_pipelines.core.base.files import Folder
from beam_pipelines.errors import UserError


def read_versioned(folder: Folder, name: str, newest: int) -> dict[str, Any]:
    """A JSON file of ours, refused if a later release wrote it."""
    return parse_versioned(folder.join(name), folder.read(name), newest)


def parse_versioned(path: str, data: bytes, newest: int) -> dict[str, Any]:
    try:
        content = orjson.loads(data)
        is_newer = (version := content["format_version"]) > newest
    except (orjson.JSONDecodeError, KeyError, TypeError):
        raise UserError(f"{path} is damaged or was not written by Rondine.") from None
    if is_newer:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{newest}. Upgrade Rondine."
        )
    return content


def to_json(content: object) -> bytes:
    return orjson.dumps(content, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    try:
        values = orjson.loads(folder.read(name).decode("utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{folder.join(name)} is not JSON: {error}.") from None
    if not isinstance(values, dict):
        raise UserError(f"{folder.join(name)} must hold one JSON object.")
    return values
