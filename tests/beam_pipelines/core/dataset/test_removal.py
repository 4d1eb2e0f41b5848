"""A removed post is in no file, by its bytes or by what they decode to, and every other stays."""

import contextlib
import json
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset import authors, compaction
from beam_pipelines.core.dataset.appending import Appender
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.increment_files import WriteResult
from beam_pipelines.core.dataset.log import Conflict, new_tag
from beam_pipelines.core.dataset.removal import remove as removal
from beam_pipelines.core.dataset.verifying import find_faults
from beam_pipelines.core.dataset.writer import Writer, make_add_commit
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.reading.posts import ReadSettings, Reject
from beam_pipelines.core.reading.read_posts import read_message
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.dataset import support
from tests.beam_pipelines.core.dataset.support import block, post, text

MARK, ID, AUTHOR, HANDLE = "zzsegretozz", "9000000001", "7000000001", "mario_prova"
SECRET = f"{MARK} {text(1000, 14)}"


def marked():
    return post(0, id=ID, text=SECRET, author=AUTHOR, handle=HANDLE)


def with_its_copies(folder, near=True, **choices):
    support.start(folder, [*range(1, 4), marked()], **choices)
    copies = [
        post(0, id="retweet", text=f"RT @{HANDLE}: {SECRET}", author="b"),
        post(0, id="cut off", text=f"RT @{HANDLE}: {SECRET[:30]}…", repost_of=ID),
        Reject(1, "unreadable", f'{{"id": "{ID}", "text": "{SECRET[:20]}'),
        post(4, id="copy of another", text=text(1)),
    ]
    if near and choices.get("dedup") != "none":
        copies.append(post(0, id="near", text=f"{SECRET} ancora"))
        copies.append(post(0, id="retweet of that", text=f"RT @c: {SECRET} ancora"))
    support.stream(support.opened(folder), copies, [5, 6])
    return Dataset.read(folder)


def assert_gone(folder, others):
    for name, content in support.everything_in(folder).items():
        assert MARK not in content and ID not in content, name
    assert set(support.in_records(folder)) == set(map(text, others))
    assert find_faults(folder) == []  # So the counts balance.


@pytest.mark.parametrize("dedup", ["near", "none"])
@pytest.mark.parametrize(
    ("ids", "names"), [([ID, "absent"], []), ([], [AUTHOR]), ([], [f"@{HANDLE.upper()}"])]
)
def test_by_id_or_author(folder, ids, names, dedup):
    before = with_its_copies(folder, near=bool(ids), dedup=dedup)
    holding = {
        name.partition("/")[0] for name, c in support.everything_in(folder).items() if MARK in c
    }
    assert holding >= {"corpus", "rejects", "statistics"} and holding & {"train", "eval"}

    removed = removal.remove(writer := support.opened(folder), ids, names)
    assert_gone(folder, others=[1, 2, 3, 5, 6])
    assert (removed.ids, removed.authors) == (((1, 2), (0, 0)) if ids else ((0, 0), (1, 1)))
    counts = writer.dataset.counts
    assert counts.read == before.counts.read
    assert removed.posts == counts.dropped["removed"] == before.counts.kept - counts.kept
    assert before.increments[-1] in writer.dataset.increments  # It held none of them.
    assert "copy of another" in {each.get("id") for each in support.rejects(folder)} | {
        *support.ids(folder)
    }

    again = [marked(), post(0, text=f"RT @d: {SECRET}"), 7]
    again += [post(0, id=None, text=SECRET.upper())] if ids else []  # An author bans no words.
    assert support.stream(writer, again)[0].kept == 1
    assert_gone(folder, others=[1, 2, 3, 5, 6, 7])


@pytest.mark.parametrize("dedup", ["near", "none"])
def test_retweets_that_are_cut_off_or_have_a_comment(folder, dedup):
    whole = f"{SECRET} {text(1001, 12)}"
    retweets = [f"RT @ada: {whole[:90]}…", f"Proprio vero RT @ada: {whole}"]
    other = f"RT @ada: {text(9, 20)}…"
    support.start(folder, [1, 2, post(0, id=ID, text=whole), post(3, text=other)], dedup=dedup)
    writer = support.opened(folder)
    support.stream(writer, [post(10 + n, text=each) for n, each in enumerate(retweets)])
    removal.remove(writer, [ID], [])
    later = [f"RT @bo: {whole[:100]}…", f"Ma davvero RT @bo: {whole}"]
    support.stream(writer, [post(20 + n, text=each) for n, each in enumerate(later)])
    assert support.ids(folder) == ["id-1-x", "id-2-x", "id-3-x"]
    assert not any(MARK in content for content in support.everything_in(folder).values())


@pytest.mark.parametrize("profile", ["social", "light", "alberto", "none"])
def test_retweets_typed_by_hand(folder, profile):
    forms = ["“@ada: {}” {}", "MT @ada: {} {}", "{} via @ada {}", "RT @ada: {} <- {}"]
    forms += ["RT @bo: davvero RT @ada: {} {}"]
    if profile == "alberto":  # It leaves nothing of the quotes and the colon.
        del forms[0]

    def retweets(first, original):
        typed = (form.format(original, text(n, 20)) for n, form in enumerate(forms, first))
        return [post(n, text=each) for n, each in enumerate(typed, first)]

    normalizer = NormalizerSettings(profile, "none")
    chosen = replace(support.preprocessing(), settings=normalizer)
    writer = Writer.create_empty(folder, chosen, support.settings("none"))
    others = [*retweets(20, text(9, 14)), post(1, text=f"RT @ada: {text(2, 2)} {text(3)}")]
    support.stream(writer, [marked(), post(2, text=text(2, 2)), *retweets(10, SECRET), *others])
    removal.remove(writer, [ID, "id-2-x"], [])
    support.stream(writer, retweets(30, SECRET))
    assert support.ids(folder) == sorted(each.id for each in others)
    assert not any(MARK in content for content in support.everything_in(folder).values())


@pytest.mark.parametrize("identifier", ["https://example.org/a", "+39 347 000 0000"])
def test_a_reject_in_which_an_identifier_was_masked(folder, identifier):
    whole = f"{MARK} {identifier} @bo {text(1000)}"
    choices = {"drop_retweets": True, "max_posts_per_author": 1}
    support.start(folder, [post(1, author="b"), post(0, id=ID, text=whole)], **choices)
    retweet = post(2, text=f"RT @ada: {whole}")
    commented = post(3, text=f"{text(3, 20)} {retweet.text}", author="b")
    support.stream(writer := support.opened(folder), [retweet, commented])
    assert writer.dataset.counts.dropped == {"retweet": 1, "author_limit": 1}
    removal.remove(writer, [ID], [])
    assert_gone(folder, others=[1])


def test_an_authors_posts_that_are_there_only_as_retweets(folder):
    def retweet(number, name):
        return post(number, text=f"RT @{name}: {MARK} {text(number)}", author="b")

    support.start(folder, [1, retweet(2, HANDLE), retweet(3, f"{HANDLE}2")])
    writer = support.opened(folder)
    assert removal.remove(writer, ["9"], [HANDLE]).absent == ["9"]
    support.stream(writer, [retweet(4, HANDLE.upper())])
    assert support.ids(folder) == ["id-1-x", "id-3-x"]


def test_a_post_that_only_shares_its_id_with_a_removed_one_stays(folder):
    """Tables and Telegram's channels each number their posts from 1."""
    support.start(folder, [post(1, id="1", author="ada"), post(2, id="2", author="bo")])
    writer = support.opened(folder)
    copy = post(0, id="2", text=f"RT @x: {text(1)}", author="cy")
    support.stream(writer, [post(3, id="1", author="cy"), copy])
    assert removal.remove(writer, [], ["ada"]).posts == 1
    support.stream(writer, [post(4, id="1", author="cy")])
    assert support.in_records(folder) == Counter(map(text, [2, 3, 4]))


def test_the_original_may_come_after_its_retweet_was_removed(folder):
    retweet = post(2, text=f"RT @ada: {text(3)}")
    support.start(folder, [1, retweet])
    removal.remove(writer := support.opened(folder), [retweet.id], [])
    support.stream(writer, [retweet], [3])
    assert support.ids(folder) == ["id-1-x", "id-3-x"]


@pytest.mark.parametrize(("ids", "names"), [([ID], []), ([], [HANDLE])])
def test_an_overwrite_does_not_bring_them_back(folder, ids, names):
    near = post(0, id="near", text=f"ancora {SECRET}", handle=None if ids else HANDLE)
    support.start(folder, [1, 2, marked()])
    support.stream(writer := support.opened(folder), [near])
    removal.remove(writer, ids, names)
    for again in ([3], [1, 2, marked(), near]):
        assert not support.start(folder, again, variant=len(again), overwrite=True).due
    assert_gone(folder, others=[1, 2])
    assert not support.unlisted(folder)


def test_an_overwrite_heeds_a_removal_that_overtakes_it(folder, monkeypatch):
    support.start(folder, [1, 2, marked()])
    notice = Reject(1, "delete_notice", "", "", ID)
    with support.overtaken(monkeypatch, lambda: support.stream(support.opened(folder), [notice])):
        support.start(folder, [1, 2, marked()], variant=1, overwrite=True)
    assert_gone(folder, others=[1, 2])


@pytest.mark.parametrize(("ids", "names"), [([ID * 2], []), ([], [AUTHOR]), ([], [HANDLE])])
def test_a_cut_off_record_whose_names_were_masked(folder, ids, names):
    user = f'"user": {{"id_str": "{AUTHOR}", "screen_name": "{HANDLE}'
    cut = Reject(1, "unreadable", f'{{"id_str": "{ID * 2}", "text": "{SECRET}", {user}')
    support.start(folder, [1, 2, 3])
    with contextlib.closing(Appender(support.opened(folder), ":memory:")) as appender:
        appender.add(new_tag(), block([post(5, author="a"), cut]), [{"path": "a", "content": "1"}])
    (stored,) = (each["text"] for each in support.rejects(folder))
    assert MARK in stored and not any(name in stored for name in (ID, AUTHOR, HANDLE))
    removal.remove(support.opened(folder), ids, names)
    assert_gone(folder, others=[1, 2, 3, 5])


def test_removing_a_retweet_or_a_copy_leaves_the_original(folder):
    with_its_copies(folder)
    removal.remove(support.opened(folder), ["retweet", "copy of another"], [])
    assert {ID, "id-1-x"} <= set(support.ids(folder))
    assert not {"retweet", "copy of another"} & {each.get("id") for each in support.rejects(folder)}


def test_with_no_dedup_another_authors_same_words_stay(folder):
    support.start(folder, [1, post(1, id="mine", author="a"), 2], dedup="none")
    assert removal.remove(support.opened(folder), [], ["a"]).without_author == 2
    assert support.ids(folder) == ["id-1-x", "id-2-x"]


def twitter(id, text):
    return {
        "id_str": id,
        "id": int(id),
        "text": text,
        "user": {"id_str": AUTHOR, "screen_name": HANDLE},
    }


def bluesky(operation, **record):
    commit = {"operation": operation, "collection": "app.bsky.feed.post", "rkey": ID}
    return {"did": "did:plc:prova", "time_us": 1, "kind": "commit", "commit": commit | record}


_STATUS = {"id": ID, "uri": "https://example.org/s/1", "content": f"<p>{SECRET}</p>"}
_STATUS |= {"account": {"id": "5", "acct": HANDLE}, "visibility": "public"}
_SKEET = bluesky("create", record={"$type": "app.bsky.feed.post", "text": SECRET})
_CLOSED = {"did": "did:plc:prova", "active": False, "status": "deleted"}
NOTICES = {
    "twitter": (twitter(ID, SECRET), {"delete": {"status": {"id": int(ID), "id_str": ID}}}),
    "twitter account": (twitter(ID, SECRET), {"user_delete": {"id": int(AUTHOR)}}),
    "bluesky": (_SKEET, bluesky("delete")),
    "bluesky account": (_SKEET, {"did": "did:plc:prova", "kind": "account", "account": _CLOSED}),
    "mastodon": (_STATUS, {"event": "delete", "payload": ID}),
}


@pytest.mark.parametrize("order", ["after", "before", "together"])
@pytest.mark.parametrize("platform", NOTICES)
def test_by_a_notice(folder, platform, order):
    (its,), (notice,) = (
        read_message(json.dumps(e).encode(), ReadSettings()) for e in NOTICES[platform]
    )
    assert (its.text, notice.reason) == (SECRET, "delete_notice")
    retweet = post(0, text=f"RT @ada: {SECRET}")
    batches = {
        "after": [[1, its, retweet], [notice, 2]],
        "before": [[notice, 1], [its, retweet, 2]],
        "together": [[1, its, retweet, notice, 2]],
    }
    writer = support.empty(folder)
    support.stream(writer, *batches[order])
    assert writer.dataset.due
    removal.apply_due(writer)
    assert_gone(folder, others=[1, 2])
    assert not writer.dataset.due and writer.dataset.counts.dropped["removed"] == 1


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.extended)])
def test_with_a_kill_at_each_step(folder, tmp_path, stride):
    with_its_copies(original := Folder(str(tmp_path / "original")))
    with support.Interruptions().installed() as interruptions:
        for step in range(1, 10_000, stride):
            shutil.rmtree(folder.path, ignore_errors=True)
            shutil.copytree(original.path, folder.path)
            remove = lambda: removal.remove(support.opened(folder), [ID], [])  # noqa: E731
            was_killed = interruptions.run(remove, kill_at=step)
            assert find_faults(folder) == []
            if was_killed:
                remove()
            assert_gone(folder, others=[1, 2, 3, 5, 6])
            assert not support.unlisted(folder)
            if not was_killed:
                break
    assert step > 100


def test_beside_a_stream_of_its_retweets_and_a_compaction(folder):
    with_its_copies(folder)
    stop, numbers = threading.Event(), [1, 2, 3, 5, 6]

    def stream():
        with contextlib.closing(Appender(support.opened(folder), ":memory:")) as appender:
            while not stop.is_set():
                number = len(numbers) + 100
                retweet = post(0, id=f"again-{number}", text=f"RT @ada: {SECRET}")
                appender.add(new_tag(), block([number, retweet]))
                numbers.append(number)
                started.set()

    with ThreadPoolExecutor(2) as pool:
        started, streaming = threading.Event(), pool.submit(stream)
        try:
            assert started.wait(60)
            compacting = pool.submit(lambda: compaction.compact(support.opened(folder)))
            removal.remove(support.opened(folder), [ID], [])
            compacting.result()
        finally:
            stop.set()
        streaming.result()
    assert_gone(folder, others=numbers)


def test_a_run_that_outstays_a_removal_is_cancelled(folder, impatient):
    writer = support.opened(with_its_copies(folder).folder)
    with pytest.raises(Conflict, match="cancelled"), writer.log.run() as run:
        run.work.write("raw/block", SECRET.encode())
        removal.remove(support.opened(folder), [ID], [])
        assert_gone(folder, others=[1, 2, 3, 5, 6])
        writer.add(run, make_add_commit(run, WriteResult()), writer.dataset)


def test_no_author_passes_the_limit_across_commits_and_the_earliest_stay(folder):
    def by(author, *numbers):
        return [post(number, author=author, created_at=number * 10**6) for number in numbers]

    support.start(folder, [*by("bot", 5, 3, 4, 6), *by("ada", 7), 8, 9], max_posts_per_author=2)
    support.stream(support.opened(folder), [*by("BOT", 1), *by("ada", 11, 10)], by("ada", 12))
    assert support.in_records(folder) == Counter(map(text, [3, 4, 7, 8, 9, 10]))
    assert Dataset.read(folder).counts.dropped == {"author_limit": 5}
    assert {each["id"] for each in support.rejects(folder)} == {
        f"id-{n}-x" for n in (1, 5, 6, 11, 12)
    }


def test_authors_are_hashed_with_a_key_that_no_dataset_holds(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv(authors.VARIABLE)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "one"))
    with_its_copies(folder)
    key = tmp_path / "one/rondine/author.key"
    assert key.stat().st_mode & 0o077 == 0 and capsys.readouterr().err.count(str(key)) == 1
    for name, content in support.everything_in(folder).items():
        assert not any(secret in content for secret in (key.read_text(), AUTHOR, HANDLE)), name

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another"))
    support.stream(writer := support.opened(folder), [7])
    with pytest.raises(UserError, match="hashed with another key"):
        support.stream(writer, [post(8, author="a")])
    with pytest.raises(UserError, match="hashed with another key"):
        removal.remove(writer, [], [AUTHOR])
    monkeypatch.setenv(authors.VARIABLE, key.read_text())
    assert removal.remove(writer, [], [AUTHOR]).authors == (1, 1)
