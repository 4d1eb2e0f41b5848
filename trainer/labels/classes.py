"""Finds what a label column holds: classes, several labels for a text, or scores."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from decimal import Decimal
from difflib import SequenceMatcher

from beam_pipelines.core.classifier.answers import LabelColumn
from beam_pipelines.errors import UserError

# It stands between the several labels of one text. No label holds it after `clean_label`.
_BETWEEN_LABELS = "\n"

_MOST_CLASSES = 1000
_MOST_GRADES = 11  # A scale with fractions and more steps than this is a score.
_END_OF_A_SLIDER = 100
# A few labels of one row each may be typing errors, if some other class is well established. Many
# such labels are a long tail of real classes.
_MOST_TYPING_ERRORS = 5
_ROWS_OF_AN_ESTABLISHED_CLASS = 5
_ROWS_THAT_SET_A_RULE = 50  # Among more, a single row with several labels is likely a slip.
_SHORTEST_WORD = 3  # Shorter labels, such as A+ and A-, differ by one character on purpose.
_SHORTEST_LONG_WORD = 7  # Shorter real words often differ only at the start, as sad and bad do.
_LEAST_SIMILARITY = 0.8  # By difflib's ratio, this is two slips in ten letters.

# How R, pandas, Stata, SAS, databases and spreadsheets write a missing value or an error.
_MISSING = re.compile(r"(?i)#?n[/.]?a\.?|<na>|nan|null|\.[a-z]?|\\n|#[\w/.]+[!?]|#n/d|#nv|err:\d+")
_TYPED_BLANK = re.compile(r"[-–—?]+")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\ufeff]")
_WHOLE_NUMBER = re.compile(r"([-+]?\d+)[.,]00?")  # Spreadsheets and pandas write 1 as 1.0.
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d+)?|[.,]\d+)([eE][-+]\d\d?)?")
_LIST = re.compile(r"[\[({].*\S[,; ]+\S.*[\])}]|[01]([,;| ]+[01]){2,}")
_NESTED = re.compile(r"""\[ ?[\[{]|\{ ?["'].*:""")
_POSSIBLE_SEPARATOR = re.compile(r"[,;|#+&/ ]+")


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


def missing_markers(labels: Collection[str]) -> set[str]:
    """Returns those of a column's distinct labels that stand for no label.

    People type a dash or a question mark for that, but beside `+` or one other label it is a class.
    """
    markers = set(filter(is_missing, labels))
    typed = set(filter(_TYPED_BLANK.fullmatch, labels))
    others = set(labels) - markers - typed - {""}
    are_blanks = len(others) > 1 and all(any(map(str.isalnum, label)) for label in others)
    return markers | typed if are_blanks else markers


def join_labels(labels: Iterable[str]) -> str:
    """Returns a text's labels as one string. It is never empty, which would mean "unknown"."""
    return _BETWEEN_LABELS.join(sorted(set(labels))) or _BETWEEN_LABELS


def split_labels(joined: str) -> list[str]:
    return [label for label in joined.split(_BETWEEN_LABELS) if label]


def are_scores(labels: Collection[str]) -> bool:
    """True if a column's labels are mostly numbers, of too many values to be classes."""
    values = [canonical_form(label) for label in set(labels) - {""}]
    numbers = {value for value in values if isinstance(value, Decimal)}
    if any(number != number.to_integral_value() for number in numbers):
        return len(numbers) > max(_MOST_GRADES, len(values) / 2)
    if not numbers or not all(isinstance(value, Decimal) for value in values):
        return False
    # Classes are numbered from 0 or 1, and seldom end at just 100, as a slider does.
    is_slider = min(numbers) < -1 or (min(numbers) <= 0 and max(numbers) == _END_OF_A_SLIDER)
    most_classes = _MOST_GRADES if is_slider else _most_classes(len(labels))
    # Whole numbers that are all different are more likely the rows' ids.
    return most_classes < len(numbers) < sum(map(bool, labels))


def _most_classes(rows: int) -> int:
    return min(_MOST_CLASSES, max(20, rows // 2))


def find_column(
    name: str, file: str, labels: Sequence[str], location: Callable[[int], str]
) -> LabelColumn:
    """Returns a column's kind and classes, and refuses what looks like a mistake in the table.

    `labels` have been through `clean_label`, and `join_labels` where a text has several. They are
    empty where unknown. `location` says where the user finds a row.
    """
    where = f"The column {name} of {file}"
    if with_lists := [row for row, label in enumerate(labels) if _BETWEEN_LABELS in label]:
        if len(with_lists) == 1 and len(labels) > _ROWS_THAT_SET_A_RULE:
            raise UserError(
                f"{where} has one label in every row but {location(with_lists[0])}. Correct that "
                "cell. If a text may have several labels, add another row that has."
            )
        cells = [(row, label) for row, cell in enumerate(labels) for label in split_labels(cell)]
        classes = _find_classes(where, [x for _, x in cells], lambda n: location(cells[n][0]))
        return LabelColumn(name, classes, "labels")
    if are_scores(labels):
        return LabelColumn(name, (), "score")
    return LabelColumn(name, _find_classes(where, labels, location))


def _find_classes(
    where: str, labels: Sequence[str], location: Callable[[int], str]
) -> tuple[str, ...]:
    """Returns the classes in order. `where` names the column, for messages."""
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

    if len(classes) > _most_classes(len(labels)):
        raise UserError(
            f"{where} has {len(classes):,} different values in {len(labels):,} rows, too many "
            f"for classes (at most {_MOST_CLASSES:,}, with two rows each). Check --label_field."
        )
    if nested := next(filter(_NESTED.match, classes), None):
        raise UserError(
            f"{where} has {cell(nested)}, which is neither a label nor a list of labels. Spans and "
            "objects are not learnt. Name a key inside an object as --label_field=outer.inner."
        )
    if several := _find_multi_label(classes):
        raise UserError(
            f"{where} has {cell(several)}, which may be several labels. Write those with only "
            "a semicolon between them, as in a;b. If it is one class, rename it."
        )
    if len(classes) < 2:
        raise UserError(f"{where} needs at least two different labels, and has {classes}.")
    singletons = [label for label in classes if rows[label] == 1]
    has_established_class = max(rows.values()) >= _ROWS_OF_AN_ESTABLISHED_CLASS
    if len(singletons) <= _MOST_TYPING_ERRORS and has_established_class:
        for label in singletons:
            alike = [other for other in classes if rows[other] > 1 and look_alike(label, other)]
            if len(alike) == 1:  # A label that is like several is one of a series, as `group c` is.
                raise UserError(
                    f"{where} has a class of one row, {cell(label)}, which looks like a "
                    f"misspelling of {alike[0]!r}. Correct the cell. If it is a class of its own, "
                    "rename it or add a row of it."
                )
    return tuple(classes)


def look_alike(one: str, other: str) -> bool:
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
        parts = frozenset(filter(None, _POSSIBLE_SEPARATOR.split(label)))
        is_joined = len(parts) > 1 and not _NUMBER.fullmatch(label)
        if _LIST.fullmatch(label) or (is_joined and (parts <= known or parts in sets)):
            return label
        sets.add(parts)
    return None
