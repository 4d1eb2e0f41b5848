"""Stores uploads, checks the files that a form names, and turns them into a command's flags."""

import codecs
import filecmp
import functools
import os
import re
import shutil
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias

from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.content import head_of
from beam_pipelines.core.reading.file_names import why_not_data
from beam_pipelines.core.reading.find_files import find_files
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.posts import FormatError
from beam_pipelines.errors import UserError
from trainer.web.folders import AllowedFolders, numbered_names, safe_name

SAMPLE_FILE = "sample-posts-it.txt"

# A form has each file's own settings under this key, by path and then by field.
FILE_SETTINGS = "file_settings"
FileSettings: TypeAlias = dict[str, dict[str, str]]

_TEXT_FLAGS = ("text_field", "encoding")
_ENOUGH_NON_ASCII_CHARACTERS = 1000  # So many settle whether a file is in UTF-8.
_NAME_AND_SUFFIX = re.compile(
    r"(?is)(?P<stem>.+?)(?P<suffix>(\.[a-z][a-z0-9]{0,7})?(\.(gz|bz2|zstd?|xz))?)"
)


def store_upload(folders: AllowedFolders, received: Path, flag: str) -> str:
    """Moves a file to uploads/, never over other content, and returns it as an argument."""
    # The path comes from the browser, which could name any file.
    if not received.resolve().is_relative_to(folders.private / "tmp"):
        raise UserError(f"{received.name} was not uploaded.")
    _check_content(received, flag)
    parts = _NAME_AND_SUFFIX.fullmatch(received.name)
    assert parts
    for name in numbered_names(safe_name(parts["stem"]), parts["suffix"]):
        target = folders.uploads / name
        if not os.path.lexists(target):
            shutil.move(received, folders.resolve(target))
            break
        if target.is_file() and filecmp.cmp(received, target, shallow=False):
            received.unlink()
            break
    return folders.as_argument(target)


def add_sample_posts(folders: AllowedFolders) -> None:
    """Puts the sample posts in uploads/ if that is empty."""
    if not any(folders.uploads.iterdir()):
        sample = resources.files("configs") / "samples" / "posts-it.txt"
        (folders.uploads / SAMPLE_FILE).write_bytes(sample.read_bytes())


def as_list(chosen: str | Sequence[str] | None) -> list[str]:
    """Returns the paths in a field that takes one, or several."""
    return list(filter(None, [chosen] if isinstance(chosen, str) else chosen or ()))


def with_file_flags(
    folders: AllowedFolders,
    values: dict[str, Any],
    required: str,
    optional: Sequence[str] = (),
    setting_flags: Sequence[str] = _TEXT_FLAGS,
) -> dict[str, Any]:
    """Returns a form's values as flags, with its files checked and each read by its own settings.

    The first file's settings become the command's `setting_flags`. Another file has those that
    differ after its path, as in `old.csv::encoding=cp1252`.
    """
    if not values[required]:
        raise UserError(f"Choose or upload a file first, in --{required}.", flag=required)
    flags = dict(values)
    settings: FileSettings = flags.pop(FILE_SETTINGS, {})

    def flags_of(path: str) -> dict[str, str]:
        own = dict(settings.get(path, {}))
        if own.get("time_field") != "none":
            own["time_field"] = own.get("time_field", "") + own.get("date_order", "")
        return {flag: own.get(flag, "") for flag in setting_flags}

    shared = flags_of(as_list(values[required])[0])
    for flag in filter(values.get, (required, *optional)):
        flags[flag] = []
        for path in as_list(values[flag]):
            argument, own = folders.checked_input(path), flags_of(path)
            _check_content(folders.resolve(argument), flag)
            _check_encoding(folders.resolve(argument), own["encoding"])
            differing = [name for name in own if own[name] != shared[name]]
            flags[flag].append(argument + "".join(f"::{name}={own[name]}" for name in differing))
    return flags | {flag: value or None for flag, value in shared.items()}


def _check_content(path: Path, flag: str) -> None:
    """Refuses an empty file, and a picture, for which a reader would blame the encoding."""
    if not path.is_file():
        return
    advice = f"Choose another file in --{flag}."
    if why_not_data(path.name) == "media":
        raise UserError(
            f"{path.name} is a picture, a sound or a film, and not posts. {advice}", flag=flag
        )
    try:
        with path.open("rb") as file:
            head = head_of(file)
    except FormatError as error:
        raise UserError(f"{path.name}: {error}.", flag=flag) from None
    if not head.removeprefix(codecs.BOM_UTF8).strip():
        raise UserError(f"{path.name} is empty. {advice}", flag=flag)


def _check_encoding(path: Path, encoding: str) -> None:
    """Refuses to read UTF-8 in another encoding, which would garble it without any error."""
    try:
        if streams.codec_of(encoding or "utf-8") == "utf-8":
            return
    except FormatError as error:
        raise UserError(f"{path.name}: {error}.", flag="encoding") from None
    for file in filter(_is_utf8_beyond_ascii, find_files(str(path)).files):
        advice = "Choose UTF-8."
        if file.path != str(path):
            advice = f"If the files in {path.name} differ, choose them one by one."
        raise UserError(
            f"{file.name} is in UTF-8, and --encoding={encoding} would garble it. {advice}",
            flag="encoding",
        )


@functools.lru_cache(maxsize=4096)
def _is_utf8_beyond_ascii(file: InputFile) -> bool:
    """True if most of the characters that are not ASCII are valid UTF-8, however late they come."""
    count = invalid = 0
    with file.open() as opened:
        for text in codecs.iterdecode(streams.chunks_of(opened), "utf-8", "replace"):
            count += len(text) - len(text.encode("ascii", "ignore"))
            invalid += text.count("\ufffd")
            if count >= _ENOUGH_NON_ASCII_CHARACTERS:
                break
    return count > 2 * invalid
