"""Finds the labels in a cell that holds several, as a list or with a separator between them."""

import json
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from beam_pipelines.core.reading.cells import as_text
from beam_pipelines.errors import UserError

# Commas come last, since a label that stands between any of the others may well hold one.
_SEPARATORS = ("|", ";", "#", ",")
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
# Python, NumPy and R print a list like this: ['a', 'b'], [2 7] or c("a", "b").
_PRINTED_LIST = re.compile(rf"c?[\[({{]\s*(?:(?:{_QUOTED.pattern}|\d++)[,\s]*+)++[\])}}]")
_DIGITS_AND_COMMAS = re.compile(r"[-+−]?\d*(,\d+)+([eE][-+]\d+)?")


def list_items(cell: str) -> list[Any] | None:
    """Returns the items of a cell that is a list, in JSON or as it is printed. Else None."""
    if not cell.endswith(("]", "}", ")")):
        return None
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        if not _PRINTED_LIST.fullmatch(cell):
            return None
        return ["".join(quoted) for quoted in _QUOTED.findall(cell)] or re.findall(r"\d+", cell)
    if isinstance(value, dict):  # Label Studio's tables have several choices in this form.
        value = value.get("choices")
    return value if isinstance(value, list) else None


def labels_in(cell: str, separator: str | None) -> list[str]:
    """Returns the labels of a cell, which are none for `[]`."""
    items = list_items(cell)
    if items is None:
        return [part.strip() for part in cell.split(separator)] if separator else [cell]
    if any(isinstance(item, list | dict) for item in items):
        return [cell]  # It marks spans of the text, or the like, and is refused as no class.
    return [as_text(item) for item in items]


def find_separator(cells: Collection[str], where: str, known: Collection[str] = ()) -> str | None:
    """Returns what joins labels in a column's distinct cells, or None if each holds one label.

    A character does so if it splits a cell into parts that other cells have too. `known` are the
    labels of a column that is known to have several for a text.
    """
    bare = [cell for cell in cells if not cell.endswith(("]", "}")) and list_items(cell) is None]
    for separator in _SEPARATORS:
        split = {cell: set(labels_in(cell, separator)) - {""} for cell in bare}
        cells_with = Counter(part for parts in split.values() for part in parts)
        joined = {cell: parts for cell, parts in split.items() if len(parts) > 1}
        if any(parts.issubset(known) for parts in joined.values()):
            return separator
        with_commas = [cell for cell in bare if "," in cell]
        if separator == "," and all(map(_DIGITS_AND_COMMAS.fullmatch, with_commas)):
            return "," if _are_lists_of_numbers(with_commas, set(bare), where) else None
        shared = [cell for cell, parts in joined.items() if all(cells_with[x] > 1 for x in parts)]
        if separator == ",":
            # In `Yes, strongly` the second part is a mere qualifier, with which no cell starts.
            firsts = {labels_in(cell, ",")[0] for cell in bare}
            shared = [cell for cell in shared if firsts.intersection(labels_in(cell, ",")[1:])]
        if shared:
            return separator
    return None


def _are_lists_of_numbers(with_commas: list[str], cells: set[str], where: str) -> bool:
    """Tells whether `2,7` is two classes or a fraction, and refuses a column that may be either."""
    lists = [cell.split(",") for cell in with_commas]
    if any(len(parts) > 2 for parts in lists):
        return not all(len(part) == 3 for parts in lists for part in parts[1:])  # 1,000,000
    if any(a == b or not a.isdecimal() or re.match(r"0\d", b) for a, b in lists):
        return False  # No list repeats a class, or has one like 05.
    of_classes = [",".join(parts) for parts in lists if cells.issuperset(parts)]
    # A program writes fractions with a fixed number of decimals, or else with no zero at the end.
    if of_classes and any(b.endswith("0") for _, b in lists):
        return True
    if 2 * len(of_classes) <= len(lists) or all(b == "5" for _, b in lists):
        return False
    example = of_classes[0]
    raise UserError(
        f"{where} has {example!r}, which may be one number or two labels. Write it as "
        f"{example.replace(',', '.')} or as {example.replace(',', ';')}, and the others alike."
    )
