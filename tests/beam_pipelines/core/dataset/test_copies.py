"""A deletion or an edit takes out exactly its own post, from just the files that hold it."""

import contextlib
import time
from collections import Counter
from dataclasses import replace
from itertools import chain

import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset import appending, compaction, rebuilding
from beam_pipelines.core.dataset.appending import Appender
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import new_tag
from beam_pipelines.core.dataset.post_files import id_keys
from beam_pipelines.core.dataset.removal.remove import apply_due, remove, remove_half_written
from beam_pipelines.core.dataset.report.contents import Contents
from beam_pipelines.core.dataset.report.report import Report
from beam_pipelines.core.dataset.sources import FileProgress
from beam_pipelines.core.dataset.verifying import find_faults
from beam_pipelines.core.dataset.writer import Writer
from beam_pipelines.core.reading.posts import Fields, Reject
from beam_pipelines.core.reading.raw_blocks import to_blocks
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.dataset import support
from tests.beam_pipelines.core.dataset.support import post, text

GREETING = "good morning everyone"


def notice(post_id=None, author=None):
    return Reject(1, "delete_notice", "", id=post_id, author=author)


def copies(folder):
    return {row["id"]: row["duplicate_of"] for row in support.seen_in(folder, "copies")}


def add_file(writer, name, *posts):
    with contextlib.closing(Appender(writer, ":memory:")) as appender:
        appender.add(new_tag(), next(to_blocks((name, each) for each in posts)))


def assert_sound(folder):
    assert find_faults(folder) == [] and not support.unlisted(folder)
    assert support.in_records(folder) == Counter(row["text"] for row in support.corpus(folder))


@pytest.mark.parametrize("way", ["notice", "closed account", "author"])
def test_the_best_copy_takes_a_deleted_posts_place(folder, way):
    def greeting(name, second, words=GREETING):
        return post(0, id=name, text=words, author=name, created_at=second * 10**6, fields=(name,))

    writer = support.empty(folder, fields=Fields(keep=("place",)))
    retweet = greeting("retweet", 2, f"RT @a: {GREETING}")
    support.stream(writer, [greeting("a", 1), retweet, greeting("c", 4)], [greeting("b", 3)])
    assert copies(folder) == {"retweet": "a", "c": "a", "b": "a"}
    if way == "author":
        removal = remove(writer, [], ["a"])
    else:
        support.stream(writer, [notice("a") if way == "notice" else notice(author="a")])
        removal = apply_due(writer)

    assert (removal.posts, removal.copies, removal.restored) == (1, 1, 1)
    (row,) = support.corpus(folder)
    assert (row["id"], row["place"], row["created_at"].second) == ("b", "b", 3)
    assert copies(folder) == {"c": "b"}
    assert Report.of(writer.dataset).statistics.clusters == {"b": (1, GREETING)}
    assert_sound(folder)


@pytest.mark.parametrize("words", [GREETING, f"{text(1)} via @giornale", f"vero RT @bo: {text(1)}"])
@pytest.mark.parametrize("dedup", ["near", "none"])
def test_a_deleted_posts_words_can_be_posted_again(folder, words, dedup):
    writer = support.empty(folder, dedup=dedup)
    support.stream(writer, [post(0, id=name, text=words) for name in "ab"], [notice("a")])
    apply_due(writer)
    assert support.ids(folder) == ["b"]
    support.stream(writer, [notice("b")])
    apply_due(writer)
    support.stream(writer, [post(0, id="c", text=words)])
    assert support.ids(folder) == ["c"]


@pytest.mark.parametrize("dedup", ["near", "none"])
@pytest.mark.parametrize("names", ["author", "handle"])
def test_a_typed_retweet_stays_with_the_post_of_the_account_that_it_names(folder, dedup, names):
    def by(name, post_id, words=GREETING):
        return post(0, id=post_id, text=words, **{"author": f"id of {name}", names: name})

    def ids():
        return sorted([*support.ids(folder), *copies(folder)])

    retweets = [
        by("remo", "of bo", f"RT @bo: {GREETING}"),
        by("bo", "of ada", f"RT @ada: {GREETING}"),
    ]
    writer = support.empty(folder, dedup=dedup)
    support.stream(writer, [by("ada", "ada's"), *retweets], [by("bo", "bo's"), notice("ada's")])
    apply_due(writer)
    support.stream(writer, [by("eva", "later", f"RT @bo: {GREETING}")])
    assert ids() == ["bo's", "later", "of bo"]
    support.stream(writer, [notice("bo's")])
    apply_due(writer)
    assert ids() == []


def test_a_copy_that_resembles_another_kept_post_stays_a_copy(folder):
    words = text(1, 30).split()
    first, middle, last = (" ".join(words[start : start + 22]) for start in (0, 3, 6))
    support.stream(
        writer := support.empty(folder),
        *(
            [post(0, id=name, text=each)]
            for name, each in [("a", first), ("c", last), ("b", middle)]
        ),
    )
    (original,) = copies(folder).values()
    support.stream(writer, [notice(original)])
    assert apply_due(writer).restored == 0
    assert [*copies(folder).values()] == support.ids(folder) != [original]


def test_a_copy_does_not_pass_its_authors_limit(folder):
    writer = support.empty(folder, max_posts_per_author=1)
    support.stream(writer, [post(1), post(2, author="b")], [post(1, id="copy", author="b")])
    support.stream(writer, [notice("id-1-x")])
    apply_due(writer)
    assert support.ids(folder) == ["id-2-x"] and writer.dataset.counts.dropped["author_limit"] == 1


def test_removing_by_id_takes_a_chain_of_copies_and_reads_each_file_a_few_times(
    folder, monkeypatch
):
    words = text(1, 140).split()
    chain = [post(n, text=" ".join(words[n : n + 30]), created_at=n) for n in range(100)]
    support.stream(writer := support.empty(folder), [*chain, 500])
    assert len(copies(folder)) == 99 and len(set(copies(folder).values())) > 10
    reads, read = Counter(), Folder.read
    monkeypatch.setattr(Folder, "read", lambda self, name: reads.update([name]) or read(self, name))

    removal = remove(writer, ["id-0-x"], [])

    assert (removal.posts, removal.copies, removal.restored) == (1, 99, 0)
    assert support.ids(folder) == ["id-500-x"] and not copies(folder)
    assert max(n for name, n in reads.items() if name.startswith(("corpus", "copies"))) < 8


def test_removing_a_retweet_by_id_takes_the_others_and_leaves_their_original(folder):
    first, second = (post(0, id=name, text=f"RT @ada: {text(1)}") for name in ("first", "second"))
    support.stream(writer := support.empty(folder), [first], [second, 1])
    removal = remove(writer, ["first"], [])
    assert (removal.posts, removal.copies, removal.restored) == (1, 1, 1)
    assert support.ids(folder) == ["id-1-x"]


def test_an_id_that_names_different_posts_is_refused(folder):
    writer = support.empty(folder)
    add_file(writer, "a.csv", post(1, id="7"), post(3, id="8"))
    add_file(writer, "b.csv", post(2, id="7"), post(3, id="8"), post(2, id="copy"))
    before = writer.dataset.commit
    with pytest.raises(UserError, match=r"7 names different posts.*a\.csv#7 or b\.csv#7"):
        remove(writer, ["8", "7"], [])
    assert writer.dataset.commit == before

    assert remove(writer, ["8", "a.csv#7"], []).ids == (2, 2)
    assert remove(writer, ["8", "a.csv#7"], []).ids == (2, 2)  # As after a kill.
    add_file(writer, "c.csv", post(4, id="7"), post(5, id="8"))
    assert support.in_records(folder) == Counter(map(text, [2, 4, 5]))
    assert copies(folder) == {"copy": "7"}


def test_a_removed_lines_number_does_not_ban_the_line_that_takes_its_place(folder):
    def lines(*numbers):
        return [post(n, id=None, position=line) for line, n in enumerate(numbers, 1)]

    support.start(folder, lines(*range(1, 9)))
    remove(support.opened(folder), ["in:3"], [])
    for numbers in ([1, 2, 4, 5, 6, 7, 8], [3, 1, 2, 4, 5, 6, 7, 8]):
        support.start(folder, lines(*numbers), variant=len(numbers), overwrite=True)
        assert support.in_records(folder) == Counter(map(text, [1, 2, 4, 5, 6, 7, 8]))


def test_a_half_written_post_is_known_by_its_file(folder):
    writer = support.empty(folder)
    add_file(writer, "a.csv", post(1, id="9"))
    add_file(writer, "b.csv", post(2, id="9"), post(1, id="copy"))
    progress = FileProgress("a.csv", last_id=f"{id_keys(['9'])[0]:x}")
    remove_half_written(writer, progress, writer.dataset)
    assert {row["id"]: row["text"] for row in support.corpus(folder)} == {
        "9": text(2),
        "copy": text(1),
    }
    assert_sound(folder)


def test_a_bluesky_link_with_a_handle_finds_its_post_by_the_key(folder):
    def address(account, key):
        return f"at://{account}/app.bsky.feed.post/{key}"

    ids = [address("did:plc:a", "k1"), address("did:plc:a", "k2"), address("did:plc:b", "k2")]
    support.stream(writer := support.empty(folder), [post(n, id=e) for n, e in enumerate(ids)])
    with pytest.raises(UserError, match="several accounts"):
        remove(writer, [address("ada.example.org", "k2")], [])
    assert remove(writer, [address("ada.example.org", "k1")], []).ids == (1, 1)
    support.stream(writer, [post(5, id=ids[0]), post(6, id=address("did:plc:b", "k1"))])
    assert support.in_records(folder) == Counter(map(text, [1, 2, 6]))


SKEET = "at://did:plc:a/app.bsky.feed.post/k1"


@pytest.mark.parametrize("later", [notice(SKEET), post(2, id=SKEET, edited_at=5)])
@pytest.mark.parametrize(
    "start", ['{"did":"did:plc:a","commit":{"rkey":"k1"', f'{{"uri":"{SKEET}"']
)
def test_a_broken_bluesky_record_goes_with_its_deletion_or_edit(folder, start, later):
    broken = Reject(1, "unreadable", start + ',"record":{"text":"zzsegreto')
    support.stream(writer := support.empty(folder), [1, broken], [later])
    apply_due(writer)
    assert not any("zzsegreto" in content for content in support.everything_in(folder).values())


FIRST = post(1, text=f"{text(1, 20)} zzsegreto")
EDITS = {
    "near": post(1, text=text(1, 20), edited_at=5),
    "far": post(1, text=text(2), edited_at=5),
    "filtered": post(1, text="", edited_at=5),
    "with a new id": post(1, id="new", text=text(1, 20), replaces=(FIRST.id,)),
}


@pytest.mark.parametrize("order", ["after", "before", "together"])
@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_replaces_its_post(folder, kind, order):
    edit, first = EDITS[kind], [FIRST, post(3, text=f"RT @a: {FIRST.text}", repost_of=FIRST.id)]
    batches = {"after": [first, [edit]], "before": [[edit], first], "together": [[*first, edit]]}
    support.stream(writer := support.empty(folder), *batches[order])
    apply_due(writer)
    assert [(row["id"], row["text"]) for row in support.corpus(folder)] == [(edit.id, edit.text)][
        : bool(edit.text)
    ]
    assert not any("zzsegreto" in content for content in support.everything_in(folder).values())
    assert_sound(folder)


@pytest.mark.parametrize("way", ["stream", "one batch", "append"])
@pytest.mark.parametrize("kind", ["near", "far", "with a new id"])
def test_an_edit_takes_its_posts_place_under_the_authors_limit(folder, kind, way):
    first = [each._replace(author="ada", created_at=1) for each in (FIRST, post(7))]
    edits = [EDITS[kind]._replace(edited_at=5), post(7, text=text(8), edited_at=6)]
    edits = [each._replace(author="ada", created_at=1) for each in edits]
    batches = [first, edits[:1], [post(9, author="ada", created_at=2), edits[1]]]
    writer = support.empty(folder, max_posts_per_author=2)
    if way == "append":
        for batch in batches:
            support.append(writer, batch)
    else:
        support.stream(writer, *(batches if way == "stream" else [[*chain(*batches)]]))
    apply_due(writer)
    assert {row["text"] for row in support.corpus(folder)} == {each.text for each in edits}
    assert_sound(folder)


@pytest.mark.parametrize("dupe_factor", [1, 2])
def test_only_the_files_that_hold_a_post_are_read_and_rewritten(folder, monkeypatch, dupe_factor):
    monkeypatch.setattr(rebuilding, "CHARACTERS_IN_A_SHARD", 1000)
    settings = support.settings()
    settings = replace(settings, records=replace(settings.records, dupe_factor=dupe_factor))
    writer = Writer.create_empty(folder, support.preprocessing(), settings)
    support.stream(writer, *(range(first, first + 25) for first in range(0, 150, 25)))
    compaction.compact(writer)
    before, records = writer.dataset, support.in_records(folder)
    gone = next(row for row in support.corpus(folder) if row["split"] == "train")
    assert len(before.shards("train")) == len(before.shards("fingerprints")) == 6
    reads, read = set(), Folder.read
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "read", lambda self, name: reads.add(name) or read(self, name))
        # The report reads a bounded number of files, whatever is removed. Its own test shows that.
        patch.setattr(Contents, "_read", lambda *_: ())
        remove(writer, [gone["id"]], [])

    after = writer.dataset
    for paths in (before.paths - after.paths, before.paths & reads):
        kinds = Counter(path.partition("/")[0] for path in paths)
        assert (kinds["train"], kinds["eval"], kinds["corpus"], kinds["fingerprints"]) == (
            1,
            0,
            2,
            1,
        )
    assert support.in_records(folder) == records - Counter({gone["text"]: dupe_factor})
    statistics, shards = Report.of(after).statistics, after.shards("train") + after.shards("eval")
    assert statistics.lengths.sum() == after.counts.kept == 149
    assert statistics.fills.sum() == sum(shard.rows for shard in shards)
    tokens = sum((len(each) + 2) * times for each, times in support.in_records(folder).items())
    assert (
        statistics.fills @ range(len(statistics.fills)) == sum(s.tokens for s in shards) == tokens
    )

    others = [row["id"] for row in support.corpus(folder)][::2]
    remove(writer, others, [])  # The index of the rewritten files leads to the right rows.
    assert set(support.in_records(folder)) == {row["text"] for row in support.corpus(folder)}
    assert len(writer.dataset.shards("fingerprints")) == 6 and find_faults(folder) == []


@pytest.mark.parametrize("layout", ["pairs", "continuous"])
def test_layouts_that_join_posts_are_written_again(folder, layout):
    def tokens(dataset):
        return sum(shard.tokens for shard in dataset.data_files)

    support.stream(writer := support.empty(folder, layout=layout), [*range(9), post(0, id="b")])
    before = writer.dataset
    support.stream(writer, [notice("b"), notice("id-1-x"), notice("id-0-x")])
    apply_due(writer)
    assert len(support.ids(folder)) == 7 and find_faults(folder) == []
    assert tokens(before) - tokens(writer.dataset) >= len(text(0) + text(1))


def test_a_copy_of_a_removed_post_that_the_index_still_has_is_kept_in_the_end(folder, monkeypatch):
    monkeypatch.setattr(appending, "_SECONDS_FOR_AMENDED_FILES", -time.monotonic())
    appender = Appender(support.empty(folder), ":memory:")
    for batch in ([1, 2], [3, 4], [5, 6], [notice(f"id-{n}-x") for n in (1, 3, 5)]):
        appender.add(new_tag(), support.block(batch))
    apply_due(support.opened(folder))
    again = [post(n, id=f"again-{n}") for n in range(1, 7)]
    assert appender.add(new_tag(), support.block(again)).kept == 1 and appender.is_behind
    apply_due(appender.writer)
    assert support.in_records(folder) == Counter(map(text, range(1, 7)))
    appender.catch_up()
    assert appender.index.files() == {
        s.path for s in appender.writer.dataset.shards("fingerprints")
    }


@pytest.mark.parametrize("kind", ["statistics", "train", "fingerprints", "index"])
def test_lost_derived_files_are_made_again(folder, kind):
    before = support.start(folder, range(10))
    folder.delete(shard.path for shard in before.shards(kind))
    writer = Writer.open(Dataset.read(folder), repair=True)
    assert writer.dataset.counts == before.counts
    assert_sound(folder)
    assert remove(writer, ["id-1-x"], []).posts == 1


def test_a_post_keeps_the_commit_that_added_it_through_rewrites(folder):
    support.stream(
        writer := support.empty(folder), [1, 2], [3, post(1, id="copy")], [notice("id-1-x")]
    )
    apply_due(writer)
    restored_in = writer.dataset.increments[-1].number
    compaction.compact(writer)
    added = {row["id"]: row["added_in"] for row in support.corpus(folder)}
    assert added == {"id-2-x": 1, "id-3-x": 2, "copy": restored_in}
