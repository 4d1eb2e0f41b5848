"""A made-up labelled table whose true classes are known, and a coder who fills in its sheets."""

import csv
from datetime import UTC, datetime, timedelta

import numpy as np

CLASSES = ("negative", "neutral", "positive")
FIRST_ID = 570306133677760513
WORDS = ["late", "bag", "gate", "crew", "seat", "lost", "delay", "thanks", "great", "flight"]


def labelled_rows(count=600):
    """Returns the rows of a labelled table. `truth` is the class that a coder would give."""
    rng, rows = np.random.default_rng(0), []
    for index in range(count):
        truth = rng.choice(3, p=[0.55, 0.3, 0.15])
        scores = np.exp(2 * np.eye(3)[truth] + rng.normal(size=3) + [1, 0, 0])
        probs = (scores / scores.sum()).round(6)
        time = datetime(2024, 2, 25, tzinfo=UTC) + timedelta(minutes=24 * index)
        rows.append(
            {
                "id": str(FIRST_ID + index * 7_000_000_019),
                "text": f"@air_{index % 3} caffè {' '.join(rng.choice(WORDS, 6))} n{index}",
                "created_at": time.isoformat(),
                "line": "small" if index % 50 == 0 else ("north", "south")[index % 2],
                "truth": CLASSES[truth],
                "label": CLASSES[probs.argmax()],
                **{f"probability_{name}": p for name, p in zip(CLASSES, probs, strict=True)},
                "trained_on": "false",
                "truncated": "false",
                "skipped": "",
            }
        )
    return rows


def write_csv(path, rows, encoding="utf-8", delimiter=","):
    with open(path, "w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def read_csv(path):
    """Returns the rows without the apostrophes that guard cells against spreadsheets."""
    with open(path, newline="", encoding="utf-8-sig") as file:
        return [{k: v.removeprefix("'") for k, v in row.items()} for row in csv.DictReader(file)]


def filled(sheet, rows):
    """Returns a sheet's rows with their true classes, and without the guarded copy of the ids."""
    truth = {row["id"]: row["truth"] for row in rows}
    names = ("id", "text", "chance")
    return [{x: row[x] for x in names} | {"label": truth[row["id"]]} for row in read_csv(sheet)]
