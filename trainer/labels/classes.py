"""Finds the classes in the cells of a label column, or says why they are not classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from difflib import SequenceMatcher

from beam_pipelines.errors import UserError

_MOST_CLASSES = 1000
_MOST_GRADES = 11  # A scale with fractions and more steps than this is a score.
# A few labels of one row each may be typing errors, if some other class is well established. Many
# such labels are a long tail of real classes.
_MOST_TYPING_ERRORS = 5
_ROWS_OF_AN_ESTABLISHED_CLASS = 5
_SHORTEST_WORD = 3  # Shorter labels, such as A+ and A-, differ by one character on purpose.
_SHORTEST_LONG_WORD = 7  # Shorter real words often differ only at the start, as sad and bad do.
_LEAST_SIMILARITY = 0.8  # By difflib's ratio, this is two slips in ten letters.

# How R, pandas, databases and spreadsheets write a missing value or an error.
_MISSING = re.compile(r"(?i)#?n[/.]?a\.?|<na>|nan|null|\\n|#[\w/.]+[!?]|#n/d|#nv|err:\d+")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\ufeff]")
_WHOLE_NUMBER = re.compile(r"([-+]?\d+)[.,]00?")  # Spreadsheets and pandas write 1 as 1.0.
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d+)?|[.,]\d+)(e[-+]\d\d?)?")
_LIST = re.compile(r"[\[({].*\S[,; ]+\S.*[\])}]|[01]([,;| ]+[01]){2,}")
_BETWEEN_LABELS = re.compile(r"[,;|+&/ ]+")


def clean_label(cell: str) -> str:
    """Removes what a spreadsheet may have added to a label: spaces, invisible marks or `.0`."""
    label = unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", cell).split()))
    whole_number = _WHOLE_NUMBER.fullmatch(label)
    return whole_number[1] if whole_number else label


def is_missing(label: str) -> bool:
    return bool(_MISSING.fullmatch(label))


def canonical_form(label: str) -> str | Decimal:
    """Returns a value that is equal for two spellings of one label, such as `Yes` and `yes.`."""
    label = unicodedata.normalize("NFKC", label).replace("−", "-")
    if _NUMBER.fullmatch(label):
        return Decimal(label.replace(",", "."))
    return label.casefold().strip(" .,;:!\"'‘’“”") or label


def find_classes(
    column: str, file: str, labels: Sequence[str], location: Callable[[int], str]
) -> tuple[str, ...]:
    """Returns a column's classes in order, and refuses what looks like a mistake in the table.

    `labels` have been through `clean_label`, and are empty where unknown. `location` says where
    the user finds a row.
    """
    where = f"The column {column} of {file}"
    counts = Counter(filter(None, labels))

    def cell(label: str) -> str:
        return f"{label!r} ({location(labels.index(label))})"

    spellings: dict[str | Decimal, str] = {}
    rows: Counter[str] = Counter()
    for label in sorted(counts, key=lambda label: (len(label), label)):
        first = spellings.setdefault(canonical_form(label), label)
        if first != label and not _is_plainly_same_number(first, label):
            raise UserError(
                f"{where} has both {first!r} and {label!r}. Spell them alike, as at "
                f"{cell(min(label, first, key=counts.__getitem__))}."
            )
        rows[first] += counts[label]
    numbers = sorted(each for each in spellings if isinstance(each, Decimal))
    classes = [spellings[n] for n in numbers] if len(numbers) == len(rows) else sorted(rows)

    if len(numbers) > _MOST_GRADES and any(n != n.to_integral_value() for n in numbers):
        raise UserError(
            f"{where} holds scores from {numbers[0]} to {numbers[-1]}, not classes, and regression "
            "is not supported. Group them into a few classes, such as low and high."
        )
    if len(classes) > min(_MOST_CLASSES, max(20, len(labels) // 2)):
        raise UserError(
            f"{where} has {len(classes):,} different values in {len(labels):,} rows, too many "
            f"for classes (at most {_MOST_CLASSES:,}, with two rows each). Check --label_field."
        )
    if several := _find_multi_label(classes):
        raise UserError(
            f"{where} has several labels in one cell: {cell(several)}. For a multi-label task, "
            "give each label a column of 0 and 1, and repeat --label_field for each. If it is one "
            "class, rename it."
        )
    if len(classes) < 2:
        raise UserError(f"{where} needs at least two different labels, and has {classes}.")
    singletons = [label for label in classes if rows[label] == 1]
    has_established_class = max(rows.values()) >= _ROWS_OF_AN_ESTABLISHED_CLASS
    if len(singletons) <= _MOST_TYPING_ERRORS and has_established_class:
        for label in singletons:
            alike = [other for other in classes if rows[other] > 1 and _look_alike(label, other)]
            if len(alike) == 1:  # A label that is like several is one of a series, as `group c` is.
                raise UserError(
                    f"{where} has a class of one row, {cell(label)}, which looks like a "
                    f"misspelling of {alike[0]!r}. Correct the cell. If it is a class of its own, "
                    "rename it or add a row of it."
                )
    return tuple(classes)


def _look_alike(one: str, other: str) -> bool:
    """True if one label may be the other, mistyped or cut short. Other digits make other labels."""
    short, long = sorted((one.casefold(), other.casefold()), key=len)
    if len(long) < _SHORTEST_WORD or re.findall(r"\d", short) != re.findall(r"\d", long):
        return False
    start = _shared_length(short, long)
    end = _shared_length(short[start:][::-1], long[start:][::-1])
    in_short, in_long = (label[start : len(label) - end] for label in (short, long))
    is_swap = len(in_long) == 2 and in_short == in_long[::-1]
    is_one_slip = len(in_long) == 1
    if not start:
        return is_swap or (is_one_slip and len(long) >= _SHORTEST_LONG_WORD)
    is_cut_short = start == len(short) >= _SHORTEST_WORD
    is_similar = SequenceMatcher(None, short, long).ratio() >= _LEAST_SIMILARITY
    return is_swap or is_one_slip or is_cut_short or is_similar


def _shared_length(short: str, long: str) -> int:
    """Returns how many characters both have in common at their start."""
    return next((index for index, letter in enumerate(short) if letter != long[index]), len(short))


def _is_plainly_same_number(one: str, other: str) -> bool:
    """True if both surely spell one number. `1,000` is doubtful: it is one, or a thousand."""
    doubtful = any(re.fullmatch(r"[-+]?[1-9]\d?\d?[.,]000", label) for label in (one, other))
    return isinstance(canonical_form(one), Decimal) and not doubtful


def _find_multi_label(classes: Sequence[str]) -> str | None:
    """Returns a label that is a list, is made of other labels, or has another's parts."""
    known, sets = set(classes), set()
    for label in classes:
        parts = frozenset(filter(None, _BETWEEN_LABELS.split(label)))
        is_joined = len(parts) > 1 and not _NUMBER.fullmatch(label)
        if _LIST.fullmatch(label) or (is_joined and (parts <= known or parts in sets)):
            return label
        sets.add(parts)
    return None
