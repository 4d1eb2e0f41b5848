"""Keeps uploaded files, and the sample that gives a first visit something to prepare."""

import codecs
import filecmp
import os
import re
import shutil
from importlib import resources
from pathlib import Path

from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.content import head_of
from beam_pipelines.core.reading.file_names import why_not_data
from beam_pipelines.core.reading.posts import FormatError
from beam_pipelines.errors import UserError
from trainer.web.folders import Folders, numbered, safe_name

SAMPLE = "sample-posts-it.txt"

_NAME_AND_SUFFIX = re.compile(r"(?is)(.+?)((\.[a-z][a-z0-9]{0,7})?(\.(gz|bz2|zstd?|xz))?)")


def keep_upload(folders: Folders, received: Path, flag: str) -> str:
    """Moves it to uploads/, and never over a file with other content."""
    if not received.resolve().is_relative_to(folders.private / "tmp"):  # A browser names it.
        raise UserError(f"{received.name} was not uploaded.")
    check_file(received, flag)
    parts = _NAME_AND_SUFFIX.fullmatch(received.name)
    assert parts
    places = (folders.uploads / name for name in numbered(safe_name(parts[1]), parts[2]))
    for place in places:
        if not os.path.lexists(place):
            shutil.move(received, folders.allowed(place))
            break
        if place.is_file() and filecmp.cmp(received, place, shallow=False):
            received.unlink()
            break
    return folders.spell(place)


def check_file(path: Path, flag: str, encoding: str | None = None) -> None:
    """A reader would blame the encoding for a picture, and would garble UTF-8 without a word."""
    if not path.is_file():
        return
    advice = f"Choose another file in --{flag}."
    if why_not_data(path.name) == "media":
        raise UserError(f"{path.name} is a picture, a sound or a film, and not posts. {advice}")
    try:
        with path.open("rb") as file:
            head = head_of(file)
        is_other_encoding = streams.codec_of(encoding or "utf-8") != "utf-8"
    except FormatError as error:
        raise UserError(f"{path.name}: {error}.") from None
    if not head.removeprefix(codecs.BOM_UTF8).strip():
        raise UserError(f"{path.name} is empty. {advice}")
    if is_other_encoding and _is_utf8_beyond_ascii(head):
        raise UserError(
            f"{path.name} is in UTF-8, and --encoding={encoding} would garble it. Files that are "
            "read together must have one encoding."
        )


def add_sample(folders: Folders) -> None:
    if not any(folders.uploads.iterdir()):
        sample = resources.files("configs") / "samples" / "posts-it.txt"
        (folders.uploads / SAMPLE).write_bytes(sample.read_bytes())


def _is_utf8_beyond_ascii(head: bytes) -> bool:
    try:  # It may end in the middle of a character.
        return not codecs.getincrementaldecoder("utf-8")().decode(head).isascii()
    except UnicodeDecodeError:
        return False
