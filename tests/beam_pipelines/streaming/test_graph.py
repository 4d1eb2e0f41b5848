"""The Dataflow graph, on Beam's own runners.

RONDINE_GRAPH_POSTS=10000 RONDINE_LIVE_POSTS=300 is the full size.
"""

import gzip
import json
import os
import shutil
import subprocess
from collections import Counter
from itertools import groupby, islice

import apache_beam as beam
import pytest
from apache_beam.io.gcp.pubsub import PubsubMessage
from apache_beam.options.pipeline_options import PipelineOptions, WorkerOptions
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner
from apache_beam.testing import test_stream
from apache_beam.transforms.window import TimestampedValue

from beam_pipelines import dataset as commands
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import Log
from beam_pipelines.core.reading.read_posts import read_message
from beam_pipelines.errors import UserError
from beam_pipelines.prepare import PrepareOptions, prepare
from beam_pipelines.streaming import graph, run
from beam_pipelines.streaming import graph_steps as steps
from tests.beam_pipelines.streaming.support import (
    SKEET_ID,
    Site,
    commits,
    dropped,
    files_holding,
    kept,
    lines,
    post,
    rejects,
    skeet,
    start,
    total_read,
    variant,
    wait_for,
)

POSTS = int(os.environ.get("RONDINE_GRAPH_POSTS", 1000))
LIVE_POSTS = int(os.environ.get("RONDINE_LIVE_POSTS", 60))


def play(site, script, shards=3, **flags):
    """`script` holds watermarks and (time, data). It ends as a drain does: at infinity."""
    events = test_stream.TestStream(coder=beam.coders.PickleCoder())
    for kind, some in groupby(enumerate(script), key=lambda step: type(step[1])):
        if kind is int:
            events.advance_watermark_to(max(time for _, time in some))
        else:
            events.add_elements([TimestampedValue((data, n), time) for n, (time, data) in some])
    options, target = start(site, **flags)
    with beam.Pipeline(BundleBasedDirectRunner(), PipelineOptions(["--streaming"])) as pipeline:
        messages = pipeline | events.advance_watermark_to_infinity() | beam.MapTuple(as_message)
        _ = messages | graph.AddToDataset(target, options.input, options.commit_seconds, shards)


def as_message(data, number):
    content = data if isinstance(data, bytes) else data.encode()
    return PubsubMessage(content, {}, message_id=str(number))


def test_windows_late_data_and_drain(site):
    script = [
        (20, lines(("retweet", f"RT @ada: {post(1)}"))),
        (10, lines(1)),
        (30, lines(2)),
        (40, b"not JSON"),
        60,
        (70, lines(("near", variant(post(2))))),
        120,
        (15, lines(3)),  # These two are late.
        130,
        (16, lines(("late copy", post(2)))),
        4000,
        (4010, lines(4)),  # Its window is still open when the drain begins.
    ]
    play(site, script)
    assert sorted(kept(site.output)) == ["1", "2", "3", "4"]
    assert dropped(site.output) == {
        "retweet": ("duplicate", "1"),
        "posts/3:1": ("unreadable", None),
        "near": ("near_duplicate", "2"),
        "late copy": ("duplicate", "2"),
    }
    assert [each["counts"]["read"] for each in commits(site.output)] == [0, 4, 1, 1, 1, 1]
    assert_sound(site.output)


def test_copies_of_stored_posts_go_and_each_shard_writes_its_own_files(site):
    site.put("old.jsonl", lines(100, 101))
    site.serve(2)
    script = [lines(("copy", post(100))), lines(("near", variant(post(101))))]
    play(site, [(1, data) for data in [*script, *map(lines, range(40))]], shards=5)
    assert dropped(site.output) == {"copy": ("duplicate", "100"), "near": ("near_duplicate", "101")}
    assert len(kept(site.output)) == 42
    names = [shard["path"] for shard in commits(site.output)[-1]["shards"]]
    assert len({name.partition("/")[2][:16] for name in names}) == 5
    assert_sound(site.output)


def test_notices_wait_for_compact_and_the_key_is_not_stored(site):
    events = [{"id": str(n), "text": post(n), "author": "ada"} for n in (1, 2)]
    notice = {"delete": {"status": {"id_str": "1", "user_id_str": "77"}}}
    play(site, [(1, json.dumps(each)) for each in [*events, notice]])
    assert read(site.output).due and read(site.output).author_key == AuthorKey.load().digest
    assert not files_holding(AuthorKey.load().secret.decode(), site.output)
    assert commands.compact(commands.CompactOptions(data=site.output)).posts == 1
    assert kept(site.output) == ["2"]


def test_posts_outlive_the_cancelling_of_their_runs(site, bucket, monkeypatch):
    def commit(parts, target, real=steps.commit):
        monkeypatch.setattr(steps, "commit", real)
        cancel(bucket, parts[0].run)
        return real(parts, target)

    monkeypatch.setattr(steps, "commit", commit)
    play(site, [(1, lines(number)) for number in range(6)], 2, output=bucket, dedup="none")
    assert sorted(kept(bucket)) == list("012345")
    assert_sound(bucket)


def read(output):
    return Dataset.read(Folder(str(output)))


def cancel(output, run):
    Log(Folder(output), read(output)).sweep(cancel_if=lambda each: each.tag == run.tag)


def assert_sound(output):
    assert not commands.verify(commands.VerifyOptions(data=output))
    stored = {name for name in Folder(str(output)).files_below() if "/" in name}
    assert {name for name in stored if not name.startswith("commits/")} <= read(output).paths


def deduplicated(target, *contents):
    """One window, with a block for each content."""
    records = ([("m", r) for r in read_message(each.encode(), target.reading)] for each in contents)
    blocks = [block for each in records for block in steps.clean(each, target)]
    verdicts = steps.deduplicate([(block.tag, block.fingerprints) for block in blocks], target)
    return zip(blocks, verdicts, strict=True)


def written(target, *contents):
    return [steps.write(*each, target) for each in deduplicated(target, *contents)]


def test_a_commit_lists_nothing_and_is_made_once_if_tried_twice(site, bucket, bucket_server):
    _, target = start(site, output=bucket, dedup="none")
    first = written(target, lines(1))
    steps.commit(first, target)
    bucket_server.requests.clear()
    second = written(target, lines(2), lines(3))
    assert steps.commit(second, target).read == 2
    assert not [path for method, path in bucket_server.requests if is_listing(method, path)]
    assert steps.commit(first, target).read == steps.commit(second, target).read == 0
    assert kept(bucket) == ["1", "2", "3"]
    assert any(is_listing(*request) for request in bucket_server.requests)
    assert_sound(bucket)


def is_listing(method, path):
    return method == "GET" and path.partition("?")[0].endswith("/o")


def test_a_run_that_is_cancelled_during_its_commit_commits_nothing(site, bucket, monkeypatch):
    def try_commit(log, *arguments, real=Log.try_commit):
        monkeypatch.setattr(Log, "try_commit", real)
        cancel(bucket, parts[1].run)
        return real(log, *arguments)

    _, target = start(site, output=bucket)
    parts = written(target, lines(1), lines(2))
    monkeypatch.setattr(Log, "try_commit", try_commit)
    assert steps.commit(parts, target) is steps.commit(parts, target) is None
    assert not kept(bucket)
    assert_sound(bucket)


def test_windows_that_were_judged_side_by_side_are_compared_at_the_commit(site):
    _, target = start(site)
    first, second = written(target, lines(1)), written(target, lines(2), lines(("x", post(1))))
    for parts in (first, second, second):
        steps.commit(parts, target)
    assert (kept(site.output), dropped(site.output)) == (["1", "2"], {"x": ("duplicate", "1")})
    assert_sound(site.output)


def test_a_large_window_is_judged_in_parts_and_a_retry_judges_alike(site, monkeypatch):
    monkeypatch.setattr(steps, "_POSTS_COMPARED_AT_ONCE", 2)
    _, target = start(site)
    contents = [lines(1), lines(2), lines(3), lines(("x", post(1))), lines(("y", post(3)))]
    for _ in range(2):
        found = [verdicts.copies for _, verdicts in deduplicated(target, *contents)]
        assert found == [{}, {}, {}, {0: ("duplicate", "1")}, {0: ("duplicate", "3")}]


def test_the_files_of_a_dead_worker_are_swept_away(site, bucket, monkeypatch):
    _, target = start(site, output=bucket)
    (block_and_verdicts,) = deduplicated(target, lines(1))
    _, second_try = (steps.write(*block_and_verdicts, target) for _ in range(2))
    monkeypatch.setattr(steps, "_ABANDONED_AFTER_SECONDS", 0)
    steps.commit([second_try], target)
    assert kept(bucket) == ["1"]
    assert_sound(bucket)


def test_a_worker_refuses_a_dataset_that_was_replaced(site):
    _, target = start(site)
    shutil.rmtree(site.output)
    start(site)
    with pytest.raises(UserError, match="replaced or moved away"):
        steps.deduplicate([], target)


@pytest.mark.parametrize(
    ("flags", "shards"),
    [
        (["--max_num_workers=8", "--machine_type=n2-standard-2"], 16),
        (["--num_workers=50", "--worker_machine_type=n2-custom-4-8192"], 200),
        (["--num_workers=1", "--max_num_workers=3"], 6),
    ],
)
def test_shards_follow_the_workers(flags, shards):
    assert run._most_cores(PipelineOptions(flags).view_as(WorkerOptions)) == shards


@pytest.mark.extended
def test_exclusions_and_a_message_of_8_mb(site, tmp_path, preprocessing):
    (tmp_path / "test.jsonl").write_text(lines(("t", post(99))))
    site.put("old.jsonl", lines(1, 2))
    flags = {"preprocessing": preprocessing, "exclude": [tmp_path / "test.jsonl"], "dedup": "none"}
    prepare(PrepareOptions(input=[site.inbox], output=site.output, **flags))
    script = [
        (1, lines(("x", variant(post(99))))),
        (2, lines(("big", "a" * 8_000_000))),
        (3, lines(3)),
    ]
    play(site, script)
    assert sorted(kept(site.output)) == ["1", "2", "3"]
    assert dropped(site.output) == {"x": ("excluded", "t"), "posts/1:1": ("too_large", None)}


def assert_drops_alike(site, preprocessing, posts, in_order):
    """Out of order, another copy may be the one that stays: then a drop counts for its original."""
    local = Site(site.inbox.parent / "local", preprocessing)
    local.put("posts.jsonl", b"".join(posts))
    local.serve(len(posts))
    fates = {} if in_order else dropped(local.output)

    def drops(output, reason):
        ids = [row["id"] for row in rejects(output) if row["reason"] == reason]
        for step in ("duplicate", reason):
            ids = [fates[id][1] if id in fates and fates[id][0] == step else id for id in ids]
        return Counter(ids)

    exact, near = drops(local.output, "duplicate"), drops(local.output, "near_duplicate")
    found = drops(site.output, "near_duplicate")
    print(f"{exact.total()} exact; near: {near.total()} locally, ", end="")
    print(f"{found.total()} in the graph, {(near & found).total()} in both")
    assert len(kept(site.output)) + len(rejects(site.output)) == len(posts)
    assert exact and drops(site.output, "duplicate") == exact
    assert near and (near & found).total() >= 0.9 * near.total()
    assert found.total() <= 1.2 * near.total()


def real_posts(shared_data, count):
    with gzip.open(shared_data / "tweets" / "en-crisis.jsonl.gz") as file:
        return list(islice(file, count))


@pytest.mark.extended
def test_real_posts_lose_the_duplicates_that_they_do_locally(site, preprocessing, shared_data):
    posts, script = real_posts(shared_data, POSTS), []
    for number, data in enumerate(posts):
        now = 60 * (5 * number // len(posts))  # Five windows.
        script += [now] * (bool(script) and now > script[-1][0]) + [(now, data)]
    play(site, script)
    assert len(commits(site.output)) == 1 + 5
    assert_drops_alike(site, preprocessing, posts, in_order=True)


_LIVE = """
import sys, time, apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from google.cloud.pubsub import SubscriberClient
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.options import cli, flags
from beam_pipelines.streaming import graph_steps, plan, run

# This runner has one thread. The emulator would hold it in an empty pull until the deadline, which
# starves the rest of the graph and then fails the job.
def pull_at_once(client, timeout, pull=SubscriberClient.pull, **request):
    response = pull(client, request | {"return_immediately": True}, timeout=timeout)
    if not response.received_messages:
        time.sleep(0.2)
    return response

SubscriberClient.pull = pull_at_once
given = cli.parse(flags.StreamOptions, sys.argv[1:])
planned = plan.plan_stream(given)
target = graph_steps.Target(planned.open_writer().cleaner, planned.reading, AuthorKey.load(), 1e6)
with beam.Pipeline("BundleBasedDirectRunner", PipelineOptions(["--streaming"])) as pipeline:
    run.build(pipeline, given, target)
"""


@pytest.mark.extended
def test_live_against_the_emulator(site, preprocessing, shared_data, topic):
    posts = real_posts(shared_data, LIVE_POSTS)
    for number, text in enumerate(json.loads(data)["text"] for data in posts[:10]):
        posts.append(lines((f"near-{number}", variant(text))).encode())
        posts.append(lines((f"copy-{number}", f"RT @ada: {text}")).encode())
    topic.publish(posts)
    start(site)
    python, _, _, *flags = site.command(input=topic.subscription, commit_seconds=2)
    with subprocess.Popen([python, "-c", _LIVE, *flags]) as job:
        try:
            wait_for(lambda: job.poll() is not None or total_read(site.output) >= len(posts), 600)
        finally:
            job.kill()
    assert_drops_alike(site, preprocessing, posts, in_order=False)


def test_an_edit_replaces_its_post_without_a_compaction(site):
    first, edited = skeet(f"{post(1)} zzsegreto"), skeet(post(1), edited_at=9)
    play(site, [(1, first), (2, lines(2)), 60, (70, edited)])
    assert sorted(kept(site.output)) == ["2", SKEET_ID]
    assert not files_holding("zzsegreto", site.output)
    assert_sound(site.output)
