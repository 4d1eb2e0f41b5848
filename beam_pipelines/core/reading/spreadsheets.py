"""Guards the cells of a CSV file against spreadsheets, and takes the guard off again.

A spreadsheet runs a cell that starts like a formula. It also rewrites one that looks like a number
or a date, and so rounds a tweet's id to 15 digits. An apostrophe before the cell stops both.
"""

import re
from collections.abc import Sequence

from more_itertools import ilen

_GUARD = "'"
_MIN_GUARDED_CELLS = 3  # Fewer may be posts that open with a quotation.

_FORMULA = re.compile(r"[\t\r]|\s*[-+=@－＋＝＠]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_SHORT_INTEGER = re.compile(r"0|-?[1-9]\d{0,10}", re.ASCII)  # Excel saves a longer one as 1.2E+11.
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_VALUE = re.compile(
    rf"\s*(?:true|false)\s*|(?=\D*\d)(?>{_MONTH}|[ap]m|[-+\d\s.,:/%$€£¥()etz])+", re.IGNORECASE
)


def guarded(text: str, is_exact: bool = False) -> str:
    """Returns the cell for a text. With `is_exact`, a number or a date is guarded too."""
    is_formula = _FORMULA.match(text) and not _NUMBER.fullmatch(text)
    needs_guard = is_formula or (is_exact and is_rewritten(text)) or unguarded(text) != text
    return _GUARD + text if needs_guard else text


def unguarded(cell: str) -> str:
    """Returns the text that `guarded` made this cell of."""
    if not cell.startswith(_GUARD):
        return cell
    text = cell.lstrip(_GUARD)
    return cell[1:] if _FORMULA.match(text) or is_rewritten(text) else cell


def is_rewritten(text: str) -> bool:
    """True if a spreadsheet may take the text for a value, and save it in another spelling."""
    return len(text) < 60 and bool(_VALUE.fullmatch(text)) and not _SHORT_INTEGER.fullmatch(text)


def are_guarded(cells: Sequence[str]) -> bool:
    """True if several cells have a guard, and fewer that need one lack it."""
    with_guard = sum(unguarded(cell) != cell for cell in cells if cell.startswith(_GUARD))
    formulas = (cell for cell in cells if not cell.startswith(_GUARD) and guarded(cell) != cell)
    return with_guard >= _MIN_GUARDED_CELLS and with_guard > ilen(formulas)
