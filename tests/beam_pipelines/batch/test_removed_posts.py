"""Prepare leaves deleted and edited posts out, and learns nothing from them."""

import json

import pytest

from beam_pipelines import dataset as command
from beam_pipelines.prepare import PrepareOptions, prepare
from tests.beam_pipelines.batch.outputs import Outputs, write_lines
from tests.beam_pipelines.streaming.support import SKEET_ID, skeet
from tests.posts import made_up

NAME = "quarzengo"
POSTS = made_up(40, 7)


@pytest.fixture
def run(tmp_path):
    """Runs a prepare that learns its own preprocessing."""

    def run(path, **flags):
        prepare(PrepareOptions(input=[path], output=tmp_path / "data", language="none", **flags))
        return Outputs(tmp_path / "data")

    return run


def tweet(number, text, author):
    return json.dumps({"id": f"{number:012}", "text": text, "author": author})


def others():
    return [tweet(n, text, f"user{n % 10}") for n, text in enumerate(POSTS[:30])]


def naming(authors):
    """Posts that have nothing in common but the name, which each has many times."""
    texts = (f" {NAME} ".join(text.split()) for text in POSTS[30:])
    return [tweet(100 + n, *each) for n, each in enumerate(zip(texts, authors, strict=False))]


def has_learnt_the_name(dataset):
    paths = (dataset.folder / "preprocessing").iterdir()
    return any(NAME.encode() in path.read_bytes() for path in paths)


@pytest.mark.extended
def test_a_word_of_one_author_is_not_learnt(run, tmp_path):
    assert not has_learnt_the_name(
        run(write_lines(tmp_path / "a.jsonl", others() + naming("aaaaa")))
    )


@pytest.mark.extended
def test_one_persons_archive_still_has_words(run, tmp_path):
    assert has_learnt_the_name(run(write_lines(tmp_path / "a.jsonl", naming("a" * 10))))


@pytest.mark.extended
def test_an_overwrite_learns_nothing_from_removed_posts_or_their_retweets(run, tmp_path):
    named = naming("abcde")
    retweets = [
        tweet(200 + n, f"RT @x{n}: {json.loads(line)['text']}", "f") for n, line in enumerate(named)
    ]
    posts = write_lines(tmp_path / "a.jsonl", others() + named + retweets)
    dataset = run(posts)
    assert has_learnt_the_name(dataset)
    authors = write_lines(tmp_path / "authors.txt", "abcde")
    command.remove(command.RemoveOptions(data=dataset.folder, authors=authors))
    dataset = run(posts, overwrite=True)
    assert not has_learnt_the_name(dataset) and len(dataset.corpus) == 30


@pytest.mark.extended
def test_notices_and_edits_in_a_first_run(run, tmp_path):
    notices = [json.dumps({"delete": {"status": {"id_str": f"{100 + n:012}"}}}) for n in range(6)]
    copies = [tweet(105, "buongiorno a tutti", "a"), tweet(106, "buongiorno a tutti", "b")]
    edits = [skeet(POSTS[39], edited_at=9).strip(), skeet(f"{POSTS[39]} {NAME}").strip()]
    lines = others() + notices + naming("abcde") + copies + edits
    dataset = run(write_lines(tmp_path / "a.jsonl", lines))

    assert not has_learnt_the_name(dataset)
    texts = {row["id"]: row["text"] for row in dataset.corpus}
    assert len(texts) == len(dataset.corpus) == 32 and NAME not in str(texts)
    assert texts[f"{106:012}"] == "buongiorno a tutti" and SKEET_ID in texts
    facts = command.info(command.InfoOptions(data=dataset.folder))
    assert facts["counts"]["dropped"] == {"delete_notice": 6, "edited": 1, "removed": 6}
    assert command.verify(command.VerifyOptions(data=dataset.folder)) == []
