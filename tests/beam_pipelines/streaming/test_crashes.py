"""Real processes, real posts and real signals.

RONDINE_CRASH_POSTS=50000 RONDINE_CRASH_KILLS=20 is the full size.
"""

import gzip
import json
import os
import random
import signal
import subprocess
import time
from collections import Counter
from itertools import islice

import pyarrow.parquet as pq
import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.preprocessing import Preprocessing
from tests.beam_pipelines.streaming import jetstream, support
from tests.beam_pipelines.streaming.support import total_read, wait_for
from tests.beam_pipelines.tiny_classifier import assert_labelled

pytestmark = pytest.mark.extended

POSTS = int(os.environ.get("RONDINE_CRASH_POSTS", 4000))
KILLS = int(os.environ.get("RONDINE_CRASH_KILLS", 3))
FLAGS = {"max_seq_length": 256, "long_text": "truncate"}


@pytest.mark.parametrize("source", ["folder", "pubsub"])
def test_kill_9_loses_nothing_and_doubles_nothing(site, shared_data, classifier, source, request):
    with gzip.open(shared_data / "tweets" / "en-crisis.jsonl.gz") as file:
        posts = list(islice(file, POSTS))
    topic = request.getfixturevalue("topic") if source == "pubsub" else None
    flags = FLAGS | {"classifier": classifier} | ({"input": topic.subscription} if topic else {})
    chance, sent, interrupted = random.Random(4), [], 0

    for number in range(KILLS):
        part = posts[number * POSTS // KILLS : (number + 1) * POSTS // KILLS]
        part += chance.sample(sent, min(len(sent), len(part) // 10))  # Senders repeat themselves.
        sent += part
        topic.publish(part) if topic else site.put(f"{number:02}.jsonl", b"".join(part))
        if topic and number == KILLS // 2:
            topic.redeliver_all()  # And so does Pub/Sub.
        kill_while_working(site, flags, chance)
        interrupted += total_read(site.output) < len(sent)
    with site.process(**flags) as service:
        wait_for(lambda: total_read(site.output) >= len(sent))
        service.terminate()
        assert service.wait() == 0

    corpus, rejects = support.corpus(site.output), support.rejects(site.output)
    print(f"{len(sent)} sent, {len(corpus)} kept, {len(rejects)} rejected; ", end="")
    print(f"{interrupted} of {KILLS} kills left posts uncommitted")
    fates = Counter(row["id"] for row in corpus + rejects)
    assert fates == Counter(str(json.loads(line)["id"]) for line in sent)
    assert len({row["text"] for row in corpus}) == len({row["id"] for row in corpus}) == len(corpus)
    copies = [row for row in rejects if "duplicate_of" in row]
    labelled = pq.read_table(site.output / "labels")["id"].to_pylist()
    assert Counter(labelled) == Counter(row["id"] for row in corpus + copies)
    tokenizer = Preprocessing.read(Folder(str(site.output))).tokenizer
    ids = tokenizer.encode([row["text"] for row in corpus])
    expected = Counter(tuple(each[:254].tolist()) for each in ids)
    assert support.tokens_in_records(site.output, tokenizer.special) == expected
    assert_only_listed_files(site)


@pytest.mark.parametrize("version", ["v1 by time", "v2"])
def test_jetstream_with_kills_dropped_connections_and_replays(site, classifier, version):
    chance, count = random.Random(5), POSTS // KILLS
    events, gone, interrupted = 1, set(), 0
    with jetstream.Jetstream(version) as server:
        flags = {"input": server.url, "dedup": "none", "classifier": classifier}
        with site.serving(**flags) as until:
            wait_for(lambda: server.readers)
            server.publish(jetstream.created(0, support.post(0)))
            until(1)
        for first in range(1, 1 + KILLS * count, count):
            for number in range(first, first + count):
                server.publish(jetstream.created(number, support.post(number)))
                if chance.random() < 0.05:
                    gone.add(deleted := chance.randrange(number))
                    server.publish(jetstream.deleted(deleted))
                    events += 1
            events += count
            server.replay, server.drop_after = chance.randrange(50), chance.randrange(200, 2000)
            kill_while_working(site, flags, chance)
            interrupted += total_read(site.output) < events
        site.serve(events, **flags)
    print(
        f"{events} events, {len(gone)} posts deleted, {len(server.requests)} connections; ", end=""
    )
    print(f"{interrupted} of {KILLS} kills left events uncommitted")
    expected = [jetstream.uri(n) for n in range(1 + KILLS * count) if n not in gone]
    assert sorted(support.kept(site.output)) == sorted(expected)
    texts = {jetstream.uri(n): support.post(n) for n in range(1 + KILLS * count)}
    assert assert_labelled(site.output, texts) == sorted(expected)
    assert_only_listed_files(site)


def assert_only_listed_files(site):
    data_files = {path for path in site.output.glob("*/*-0*") if path.parent.name != "commits"}
    assert data_files == set(support.named_files(site.output))


def kill_while_working(site, flags, chance):
    """Soon after it starts, begins to write, or commits: a blind moment would mostly be idle."""

    def progress():
        return Folder(str(site.output)).names("_work"), len(support.commits(site.output))

    with site.process(**flags):
        moment, before = chance.choice(["start", "write", "write", "commit"]), progress()
        watched, deadline = ["write", "commit"].count(moment), time.monotonic() + 10
        while watched and time.monotonic() < deadline:
            if progress()[moment == "commit"] != before[moment == "commit"]:
                break
            time.sleep(0.002)
        time.sleep(chance.uniform(0, {"start": 1, "write": 0.3, "commit": 0.03}[moment]))


def test_sigterm_finishes_the_batch_and_a_second_process_is_refused(site):
    site.put("a.jsonl", support.lines(1, 2))
    with site.process(commit_seconds=3600) as service:
        second = subprocess.run(site.command(), capture_output=True, text=True)
        assert second.stderr == f"error: Another Rondine process is writing to {site.output}.\n"
        assert (second.returncode, support.kept(site.output)) == (1, [])
        service.send_signal(signal.SIGTERM)
        assert service.wait() == 0
        assert service.stderr.read().endswith("Stopped. 2 read, 2 kept.\n")
    assert support.kept(site.output) == ["1", "2"]
