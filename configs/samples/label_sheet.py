"""Stands in for a person in the demo: python -m configs.samples.label_sheet SHEET

It fills in a sheet that rondine-sample drew from the demo's sample, whose moods are known.
"""

import csv
import sys
from pathlib import Path

from configs.samples.write_demo import FIRST_ID, sample_posts


def label_sheet(sheet: Path) -> None:
    posts = sample_posts()
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        # A sheet may mark a long id as text, so that a spreadsheet does not round it.
        post_id = int("".join(filter(str.isdigit, row["id"])))
        row["label"] = posts[post_id - FIRST_ID].mood
    with sheet.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    label_sheet(Path(sys.argv[1]))
