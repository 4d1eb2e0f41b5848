"""Other projects' public files, with the counts that their README gives."""

import csv
import json
from collections import Counter

import pytest

from beam_pipelines.core.reading.posts import Post
from tests.beam_pipelines.core.reading.support import read

pytestmark = pytest.mark.extended

COUNTS = {
    "api-v1-lines.json": {"post": 25},
    "api-v1-delete-notices.json": {"delete_notice": 2},
    "api-v2-page.jsonl": {"post": 100},
    "api-v2-flattened.jsonl": {"post": 100},
    "api-v2-stream-cut-off.jsonl": {"post": 7, "unreadable": 1},
    "api-v2-counts-not-tweets.jsonl": {"not_a_post": 169},
    "bluesky-jetstream.jsonl": {"post": 17, "delete_notice": 1, "not_a_post": 134},
    "mastodon-timeline.json": {"post": 20},
    "multiline-export.csv": {"post": 3672},
}


def records_of(path):
    return read(path.read_bytes(), path.name)


@pytest.mark.parametrize("name", COUNTS)
def test_counts(shared_data, name):
    records = records_of(shared_data / "formats" / name)
    assert Counter("post" if isinstance(r, Post) else r.reason for r in records) == COUNTS[name]


def test_a_page_and_its_flattened_form_give_the_same_full_texts(shared_data):
    page = shared_data / "formats" / "api-v2-page.jsonl"
    posts = records_of(page)
    assert posts == records_of(page.with_name("api-v2-flattened.jsonl"))
    included = {t["id"]: t["text"] for t in json.loads(page.read_bytes())["includes"]["tweets"]}
    retweets = [post.text.partition(": ")[2] for post in posts if post.text.startswith("RT @")]
    assert len(retweets) == 47
    assert set(retweets) <= set(included.values())


@pytest.mark.parametrize(
    ("name", "column"),
    [("formats/multiline-export.csv", "tweets"), ("labelled/sentipolc16-train.csv", "text")],
)
def test_tables_match_the_csv_module(shared_data, name, column):
    with open(shared_data / name, encoding="utf-8") as file:
        expected = [row[column] for row in csv.DictReader(file)]
    assert [post.text for post in records_of(shared_data / name)] == expected


@pytest.mark.parametrize("name", ["it-parties", "en-crisis"])
def test_no_run_of_real_posts_is_mistaken_for_a_table(shared_data, name):
    posts = records_of(shared_data / "tweets" / f"{name}.jsonl.gz")
    lines = [" ".join(post.text.split()) for post in posts if post.text.strip()]
    for size in (1, 3, 20):
        for start in range(0, len(lines), 200):
            run = lines[start : start + size]
            assert [post.text for post in read("\n".join(run), "a.txt")] == run
