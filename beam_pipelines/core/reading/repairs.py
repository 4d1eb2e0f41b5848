"""Undoes the escapes that certain tools write. Each is an exact format: nothing is guessed."""

import json
import re

from beam_pipelines.core.reading.posts import (
    SURPRISES,
    without_surrogates,
)

_PYTHON_BYTES = re.compile(
    r"""b(['"])((?:\\x[0-9a-f]{2}|\\[\\'nrt]|(?!\1)[ -\[\]-~])*+)\1""",
)
# R writes a character that its locale lacks as <U+0421>, or as its UTF-8 bytes: <f0><9f><98><8d>.
# It may take a byte for a character too, as in <ed><U+00A0><U+00BD>.
_R_ESCAPE = re.compile(
    r"(<[c-f][0-9a-f]>(?:<[89ab][0-9a-f]>|<U\+00[89AB][0-9A-F]>){1,3})"
    r"|<U\+([0-9A-F]{4}|000[0-9A-F]{5})>"
)
_SURROGATE_PAIRS = re.compile("[\ud800-\udfff]+")


def repaired(text: str) -> tuple[str, str | None]:
    """The text as it was written, and the name of the repair if it needed one."""
    if text.startswith(("b'", 'b"')) and (found := _PYTHON_BYTES.fullmatch(text)):
        if (decoded := from_byte_escapes(found[2].encode().decode("unicode_escape"))) is not None:
            return decoded, "python_bytes"
    elif "<" in text and (plain := _R_ESCAPE.sub(_r_character, text)) != text:
        return _SURROGATE_PAIRS.sub(_joined, plain), "r_escapes"
    return text, None


def from_byte_escapes(text: str) -> str | None:
    """The text whose UTF-8 bytes these characters stand for, if there is one."""
    try:
        return text.encode("latin-1").decode()
    except UnicodeError:
        return None


def from_takeout_segments(cell: str) -> str | None:
    """Google Takeout writes a YouTube comment as pieces of JSON: {"text":"a"},{"text":"b"}."""
    try:
        pieces = json.loads(f"[{cell}]", strict=False)
        pieces = pieces[0].get("takeoutSegments", pieces)
        return without_surrogates("".join(piece.get("text", "") for piece in pieces))
    except SURPRISES:
        return None


def _r_character(escape: re.Match[str]) -> str:
    if escape[2]:
        return chr(int(escape[2], 16))
    try:
        return bytes.fromhex("".join(re.findall("(..)>", escape[1]))).decode(errors="surrogatepass")
    except UnicodeError:
        return escape[0]


def _joined(halves: re.Match[str]) -> str:
    return halves[0].encode("utf-16-le", "surrogatepass").decode("utf-16-le", "ignore")
