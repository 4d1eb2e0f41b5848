"""Starts the demo in a folder, with its sample: python -m configs.samples.write_demo FOLDER

The posts are put together at random from the model-written phrases of phrases-it.json, and a post's
mood follows from its phrases. They are far more regular than real ones.
"""

import csv
import json
import random
import shutil
import string
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

PHRASES = json.loads(Path(__file__).with_name("phrases-it.json").read_text("utf-8"))
POSTS, TRAIN_ROWS, TEST_ROWS = 4000, 1000, 300
FIRST_ID = 1_700_000_000_000_000_001

_OPPOSITES = {"positive": "negative", "negative": "positive"}
_START, _PERIOD, _DELAY = datetime(2026, 1, 1, tzinfo=UTC), timedelta(days=119), timedelta(hours=1)
_RESULTS = ("sample", "data", "model", "classifier", "sheet.csv", "labelled.csv", "shares.*")


class SamplePost(NamedTuple):
    time: datetime
    text: str
    mood: str


def sample_posts() -> list[SamplePost]:
    """Returns the same posts every time. Their mood worsens from month to month."""
    dice = random.Random(0)
    originals = []
    for _ in range(POSTS):
        progress = dice.random()
        weights = [0.5 - 0.3 * progress, 0.2 + 0.35 * progress, 0.3]
        (mood,) = dice.choices(["positive", "negative", "neutral"], weights)
        originals.append(SamplePost(_START + progress * _PERIOD, _text(dice, mood), mood))
    retweets = [
        SamplePost(post.time + _DELAY, f"RT {_handle(dice)}: {post.text}", post.mood)
        for post in dice.choices(originals, k=POSTS // 8)
    ]
    near_copies = [
        SamplePost(post.time + _DELAY, f"{post.text} Condividete!", post.mood)
        for post in dice.sample(originals, POSTS // 20)
    ]
    return originals + retweets + near_copies


def write_sample(folder: Path) -> None:
    """posts.csv has no labels. train.csv and test.csv are some of its posts, with their mood."""
    posts = sample_posts()
    labelled = [(post.text, post.mood) for post in posts[:POSTS]]
    rows = [
        (post_id, post.time.isoformat(timespec="seconds"), post.text)
        for post_id, post in enumerate(posts, FIRST_ID)
    ]
    tables = {
        "posts": [("id", "created_at", "text"), *sorted(rows, key=lambda row: row[1])],
        "train": [("text", "label"), *labelled[:TRAIN_ROWS]],
        "test": [("text", "label"), *labelled[-TEST_ROWS:]],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(table)


def start_demo(folder: Path) -> None:
    """Writes the sample, and clears the results of an earlier demo. It deletes nothing else."""
    marker = folder / ".rondine-demo"
    earlier = [path for pattern in _RESULTS for path in folder.glob(pattern)]
    if earlier and not marker.exists():
        sys.exit(
            f"error: {earlier[0]} is in the demo's way. Move it, or choose another folder with "
            "make demo OUT=folder."
        )
    for path in earlier:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    folder.mkdir(parents=True, exist_ok=True)
    marker.touch()
    write_sample(folder / "sample")


def _text(dice: random.Random, mood: str) -> str:
    topic = dice.choice(PHRASES["topics"])

    def maybe(chance: float, choices: list[str]) -> str:
        return dice.choice(choices) if dice.random() < chance else ""

    verdict = f"è {dice.choice(topic[mood])}"
    if mood in _OPPOSITES and dice.random() < 0.15:
        verdict = f"sembrava {dice.choice(topic[_OPPOSITES[mood]])} e invece {verdict}"
    link = "https://example.org/" + "".join(dice.choices(string.ascii_letters, k=8))
    parts = [
        maybe(0.25, [_handle(dice)]),
        maybe(0.5, PHRASES["openings"]),
        maybe(0.8, PHRASES["times"]),
        maybe(0.8, topic["places"]),
        dice.choice(topic["things"]),
        (verdict.upper() if dice.random() < 0.1 else verdict) + dice.choice([".", "!", "!!!!!"]),
        maybe(0.8, PHRASES["reactions"][mood]),
        maybe(0.6, PHRASES["faces"][mood]),
        maybe(0.3, PHRASES["closings"]),
        maybe(0.4, [f"#{tag}" for tag in topic["hashtags"]]),
        maybe(0.25, [link]),
    ]
    return " ".join(filter(None, parts))


def _handle(dice: random.Random) -> str:
    return f"@utente_{dice.randrange(500)}"


if __name__ == "__main__":
    start_demo(Path(sys.argv[1]))
