"""Reads and writes JSON files. Each of Rondine's own states the version of its format."""

from typing import Any

import orjson

from beam_pipelines.core.base.files import Folder
from beam_pipelines.errors import UserError


def read_versioned(folder: Folder, name: str, newest: int) -> dict[str, Any]:
    """Reads one of Rondine's JSON files, and refuses a format version above `newest`."""
    return parse_versioned(folder.join(name), folder.read(name), newest)


def parse_versioned(path: str, data: bytes, newest: int) -> dict[str, Any]:
    """Does as `read_versioned`, for content that has been read already. Errors name `path`."""
    try:
        content = orjson.loads(data)
        version = content["format_version"]
        is_newer = version > newest
    except (orjson.JSONDecodeError, KeyError, TypeError):
        raise UserError(f"{path} is damaged or was not written by Rondine.") from None
    if is_newer:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{newest}. Upgrade Rondine."
        )
    return content


def to_json(content: object) -> bytes:
    """Returns the content of an indented JSON file."""
    return orjson.dumps(content, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    """Reads a JSON object that any program or person may have written."""
    try:
        values = orjson.loads(folder.read(name).decode("utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{folder.join(name)} is not JSON: {error}.") from None
    if not isinstance(values, dict):
        raise UserError(f"{folder.join(name)} must hold one JSON object.")
    return values
