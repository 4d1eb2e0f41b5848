"""Random posts, copies, retweets, edits and notices, against a model of which posts are left."""

import random
from collections import Counter

import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset import compaction
from beam_pipelines.core.dataset.removal.remove import apply_due
from beam_pipelines.core.dataset.verifying import find_faults
from beam_pipelines.core.reading.posts import Post, Reject
from tests.beam_pipelines.core.dataset import support

AUTHORS = ["ada", "bo", "cy", "dan", "eva", "fio", "gil", "hal"]
SHARED_TEXTS = 5
EDITED_FROM = 10**9  # Every edit is later than every repost.


def family_text(family, chance):
    """Texts of one family are exact or near copies of each other, and unlike any other's."""
    return support.text(family, 24) + chance.choice(["", "", " ancora", " davvero"])


def family_of(text):
    return next(family for family in range(30) if support.text(family, 24) in text)


def make_events(chance):
    """Returns the records in a random order, and the original's id of each retweet."""
    events, originals = [], {}

    def add(text, **more):
        post = Post(1, f"post-{len(events):06}", text, author=chance.choice(AUTHORS), **more)
        events.append(post._replace(created_at=chance.randrange(10**6)))
        return events[-1]

    for _ in range(14):
        post = add(family_text(chance.randrange(SHARED_TEXTS), chance))
        for _ in range(chance.choice([0, 0, 1, 2])):
            originals[add(f"RT @{post.author}: {post.text}", repost_of=post.id).id] = post
        for version in range(chance.choice([0, 0, 0, 1, 2])):
            text = family_text(chance.randrange(2 * SHARED_TEXTS), chance)
            events.append(post._replace(text=text, edited_at=EDITED_FROM + version))
    for family in range(20, 23):  # A typed retweet has only its text to show whose it is.
        post = add(support.text(family, 24))
        originals[add(f"RT @{post.author}: {post.text}").id] = post
    ids = sorted({post.id for post in events})
    events += [Reject(1, "delete_notice", "", id=each) for each in chance.sample(ids, 7)]
    events.append(Reject(1, "delete_notice", "", author=chance.choice(AUTHORS)))
    chance.shuffle(events)
    return events, originals


def posts_left(events, originals):
    """The model: each post's last version, unless it or what it retweets was deleted or edited."""
    notices = [each for each in events if isinstance(each, Reject)]
    named = {name for each in notices for name in (each.id, each.author)}
    versions = sorted((e for e in events if isinstance(e, Post)), key=lambda e: e.edited_at or 0)
    latest = {post.id: post for post in versions}

    def is_left(post):
        original = originals.get(post.id)
        if original and (not is_left(original) or latest[original.id].edited_at):
            return False
        return not {post.id, post.author} & named

    return {post.id: post for post in latest.values() if is_left(post)}


def run(folder, events, chance, dedup):
    """Adds the events over random commits, with removals and compactions between some of them."""
    writer = support.empty(folder, dedup=dedup)
    cuts = sorted(chance.sample(range(1, len(events)), chance.choice([0, 2, 5])))
    for start, end in zip([0, *cuts], [*cuts, len(events)], strict=True):
        chance.choice([support.stream, support.append])(writer, events[start:end])
        chance.choice([apply_due, apply_due, compaction.compact, repr])(writer)
    apply_due(writer)
    assert not writer.dataset.due


def check(folder, seed):
    chance = random.Random(seed)
    events, originals = make_events(chance)
    dedup = "none" if seed % 4 == 3 else "near"
    run(folder, events, chance, dedup)

    left = posts_left(events, originals)
    corpus, copies = support.seen_in(folder), support.seen_in(folder, "copies")
    stored = sorted((row["id"], row["text"].split(": ")[-1]) for row in corpus + copies)
    assert stored == sorted((post.id, post.text.split(": ")[-1]) for post in left.values())
    families = Counter(family_of(post.text) for post in left.values())
    expected = families if dedup == "none" else Counter(set(families))
    assert Counter(family_of(row["text"]) for row in corpus) == expected
    assert {row["duplicate_of"] for row in copies} <= left.keys()
    assert support.in_records(folder) == Counter(row["text"] for row in corpus)
    with_text = [each["id"] for each in support.rejects(folder) if each["text"]]
    assert sorted(with_text) == sorted(row["id"] for row in copies)
    assert support.opened(folder).dataset.counts.read == len(events)
    assert find_faults(folder) == [] and not support.unlisted(folder)


@pytest.mark.parametrize("seed", range(8))
def test_the_posts_are_those_of_a_run_without_the_deleted_ones(folder, seed):
    check(folder, seed)


@pytest.mark.extended
def test_many_more_seeds(tmp_path):
    for seed in range(8, 100):
        print(seed)
        check(Folder(str(tmp_path / str(seed))), seed)
