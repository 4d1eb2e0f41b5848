"""Checks and stores uploaded files, and provides sample posts for a first visit."""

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
from trainer.web.folders import AllowedFolders, numbered_names, safe_name

SAMPLE_FILE = "sample-posts-it.txt"

_NAME_AND_SUFFIX = re.compile(
    r"(?is)(?P<stem>.+?)(?P<suffix>(\.[a-z][a-z0-9]{0,7})?(\.(gz|bz2|zstd?|xz))?)"
)


def store_upload(folders: AllowedFolders, received: Path, flag: str) -> str:
    """Moves a file to uploads/, never over other content, and returns it as an argument."""
    # The path comes from the browser, which could name any file.
    if not received.resolve().is_relative_to(folders.private / "tmp"):
        raise UserError(f"{received.name} was not uploaded.")
    check_input_file(received, flag)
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


def check_input_file(path: Path, flag: str, encoding: str | None = None) -> None:
    """Refuses a picture, an empty file, and UTF-8 that would be read in another encoding.

    A reader would blame the encoding for a picture, and would garble UTF-8 without a word.
    """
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
        is_other_encoding = streams.codec_of(encoding or "utf-8") != "utf-8"
    except FormatError as error:
        raise UserError(f"{path.name}: {error}.", flag=flag) from None
    if not head.removeprefix(codecs.BOM_UTF8).strip():
        raise UserError(f"{path.name} is empty. {advice}", flag=flag)
    if is_other_encoding and _is_utf8_beyond_ascii(head):
        raise UserError(
            f"{path.name} is in UTF-8, and --encoding={encoding} would garble it. Files that are "
            "read together must have one encoding.",
            flag="encoding",
        )


def add_sample_posts(folders: AllowedFolders) -> None:
    """Puts the sample posts in uploads/ if that is empty."""
    if not any(folders.uploads.iterdir()):
        sample = resources.files("configs") / "samples" / "posts-it.txt"
        (folders.uploads / SAMPLE_FILE).write_bytes(sample.read_bytes())


def _is_utf8_beyond_ascii(head: bytes) -> bool:
    try:  # The decoder is incremental, because the head may end inside a character.
        return not codecs.getincrementaldecoder("utf-8")().decode(head).isascii()
    except UnicodeDecodeError:
        return False
