"""The page's own small JSON files."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.json_files import read_versioned, to_json
from beam_pipelines.errors import UserError

FORMAT_VERSION = 1

RecordT = TypeVar("RecordT")


def read_record(path: Path, kind: Callable[..., RecordT]) -> RecordT:
    content = read_versioned(Folder(str(path.parent)), path.name, FORMAT_VERSION)
    del content["format_version"]
    try:
        return kind(**content)
    except TypeError:
        raise UserError(f"{path} is damaged.") from None


def write_record(path: Path, content: dict[str, Any]) -> None:
    draft = path.with_name(f"{path.name}.{os.getpid()}.partial")
    draft.write_bytes(to_json({"format_version": FORMAT_VERSION, **content}))
    draft.replace(path)
