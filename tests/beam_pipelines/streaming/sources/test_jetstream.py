"""The local service against a loopback Jetstream."""

import contextlib
import json
import threading
from functools import partial

import psutil
import pytest

from beam_pipelines.core.reading.posts import ReadSettings
from beam_pipelines.errors import UserError
from beam_pipelines.stream import stream
from beam_pipelines.streaming import service
from beam_pipelines.streaming.sources import jetstream as source
from beam_pipelines.streaming.sources.jetstream import Server
from beam_pipelines.streaming.sources.source import RECORDS_IN_A_BATCH, Batch
from tests.beam_pipelines.streaming import support
from tests.beam_pipelines.streaming.jetstream import (
    POSTS,
    VERSIONS,
    Jetstream,
    account,
    created,
    deleted,
    identity,
    uri,
)
from tests.beam_pipelines.streaming.support import kept, post, wait_for

FLAGS = {"dedup": "none"}  # So that nothing hides a double.


@pytest.fixture(autouse=True)
def _read_in_this_process(request, monkeypatch):
    """It starts sooner, and can be patched. Tests that take `children` have the real one."""
    if "children" not in request.fixturenames:
        monkeypatch.setattr(service, "SourceProcess", lambda make_source: make_source())


@pytest.fixture
def children():
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before


@pytest.fixture(params=VERSIONS)
def server(request, monkeypatch):
    monkeypatch.setattr("beam_pipelines.streaming.sources.source._FIRST_PAUSE", 0.05)
    with Jetstream(request.param) as server:
        yield server


def posts(*numbers):
    return [created(number, post(number)) for number in numbers]


def assert_holds(site, numbers):
    assert sorted(kept(site.output)) == sorted(map(uri, numbers))


def begin(site, server, *events, **flags):
    """With no cursor, a reader gets only what comes after it has connected."""
    with site.serving(**{"input": server.url} | FLAGS | flags) as until:
        wait_for(lambda: server.readers)
        server.publish(*events)
        until(len(events))


def test_dropped_connections_replays_and_restarts_lose_and_double_nothing(site, server, capsys):
    begin(site, server, *posts(0, 1))
    server.publish(*posts(*range(2, 30)), identity("did:plc:ada"))
    server.publish(*posts(*range(30, 60)), microseconds_apart=0 if server.version == "v1" else 1)
    server.publish(created("like", "", collection="app.bsky.feed.like"), *posts(60, 61))
    server.publish(*posts(62), microseconds_apart=0)
    server.replay, server.drop_after, server.refusals = 5, 20, [503]
    site.serve(63, input=server.url)
    server.publish(*posts(63), microseconds_apart=0)
    site.serve(64, input=server.url)
    assert_holds(site, range(64))
    assert len(server.requests) > 6
    for query in server.requests:
        assert query.get("collections", query.get("wantedCollections")) == [
            POSTS,
            "app.bsky.actor.profile",
        ]
    assert "go back" not in capsys.readouterr().err


@pytest.mark.extended
def test_deleted_posts_and_accounts_are_in_no_file(site, server):
    events = [*posts(1, 2), created(3, post(3), "did:plc:bob"), created(4, post(4), "did:plc:cy")]
    begin(site, server, *events)
    server.publish(account("did:plc:cy", "deactivated"), deleted(1), deleted(5))
    server.publish(account("did:plc:bob", "deleted"))
    site.serve(7, input=server.url)
    server.publish(*posts(5))
    site.serve(8, input=server.url)
    assert sorted(kept(site.output)) == [uri(2), uri(4, "did:plc:cy")]
    for gone in (uri(1), uri(5), "did:plc:bob", post(1), post(3), post(5)):
        assert not support.files_holding(gone, site.output, site.cache)


def test_it_says_once_that_the_server_cannot_go_back_far_enough(site, server, capsys):
    begin(site, server, *posts(0))
    server.publish(*posts(1, 2, 3, 4))
    server.oldest = 3
    site.serve(3, input=server.url)
    assert_holds(site, [0, 3, 4])
    assert capsys.readouterr().err.count("can no longer go back to 2026-03-01 10:00:00 UTC") == 1


def test_no_secret_is_stored_or_shown_and_the_users_query_is_sent(site, capsys):
    with Jetstream("v1") as server:
        url = server.url.replace("//", "//ada:hunter2@") + "?wantedDids=did:plc:ada&key=hunter2"
        server.publish(*posts(1, 2, 3))
        site.serve(2, input=f"{url}&cursor=2&compress=true")
        server.publish(*posts(4))
        site.serve(3, input=f"{url}&cursor=1")
    assert_holds(site, [2, 3, 4])
    assert server.requests[0]["wantedDids"] == ["did:plc:ada"]
    assert "compress" not in server.requests[0]
    (entry,) = support.commits(site.output)[-1]["consumed"]
    assert (entry["path"], entry["cursor"]) == (server.url, 4)
    assert not support.files_holding("hunter2", site.output, site.cache)
    assert "hunter2" not in capsys.readouterr().err


def test_another_server_or_a_new_numbering_is_joined_by_time(site):
    with Jetstream("v1") as first, Jetstream("v2") as second:
        second.first_seq = 5000
        second.publish(*posts(0, 1), microseconds_apart=60_000_000)
        first.publish(*posts(0, 1), microseconds_apart=60_000_000)
        site.serve(2, input=f"{first.url}?cursor=1")
        second.publish(*posts(2))
        site.serve(4, input=second.url)
        assert support.dropped(site.output) == {uri(1): ("duplicate", uri(1))}
        second.first_seq = 1
        second.publish(*posts(3))
        with site.serving(input=second.url) as until:
            wait_for(lambda: len(second.requests) == 2)
            second.publish(*posts(4))
            until(6)
    assert_holds(site, range(5))


def test_a_slow_commit_does_not_fill_the_memory(site, monkeypatch):
    monkeypatch.setattr(source, "_BYTES_AHEAD", 20_000)
    fill, waiting = source.JetstreamSource.fill, []

    def noting(self, batch):
        waiting.append(len(self._events))
        fill(self, batch)

    monkeypatch.setattr(source.JetstreamSource, "fill", noting)
    with Jetstream("v2") as server:
        server.publish(*posts(*range(60)))
        site.serve(60, input=f"{server.url}?cursor=1", **FLAGS)
    assert_holds(site, range(60))
    assert max(waiting) < 30


def test_two_services_on_one_jetstream_double_nothing(site, bucket):
    flags = FLAGS | {"output": bucket}
    with Jetstream("v2") as server:
        server.publish(*posts(0))
        flags["input"] = f"{server.url}?cursor=1"
        with site.serving(**flags) as until:
            until(1)
            with site.serving(**flags, cache_dir=site.cache / "second"):
                wait_for(lambda: server.readers == 2)
                for number in (1, 2):
                    server.publish(*posts(number))
                    until(number + 1)
                wait_for(lambda: len(server.requests) > 2)
    assert sorted(kept(bucket)) == list(map(uri, range(3)))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_refusal_is_shown_in_the_servers_words(site, version, children):
    with Jetstream(version) as server:
        server.refusals = [400]
        with pytest.raises(UserError, match=r"Cannot read ws://.* HTTP 400 .*as the test asked"):
            stream(site.options(input=server.url), threading.Event())
    assert not children()


def test_an_outage_shows_in_health_and_a_bad_frame_is_a_reject(site, monkeypatch):
    port, frame = support.free_port(), Jetstream._frame
    monkeypatch.setattr(Jetstream, "_frame", lambda self, n: "{" if n == 1 else frame(self, n))
    with Jetstream("v2") as server:
        server.publish(*posts(0, 1, 2))
        server.refusals = [503] * 1000
        with site.serving(input=f"{server.url}?cursor=1", port=port) as until:
            wait_for(lambda: server.requests)
            wait_for(lambda: "ServiceUnavailable" in support.get(port, "/healthz")[1])
            server.refusals = []
            until(3)
            wait_for(lambda: support.get(port, "/healthz")[0] == 200)
    assert_holds(site, [0, 2])
    assert [row["reason"] for row in support.rejects(site.output)] == ["unreadable"]


def test_the_reading_process_passes_on_faults_fills_no_batch_past_its_limit_and_is_missed(children):
    with Jetstream("v2") as server:
        server.publish(*posts(0, 1, 2))
        server.refusals = [503]
        make = partial(
            source.JetstreamSource, Server.at(f"{server.url}?cursor=1"), ReadSettings(), {}
        )
        with contextlib.closing(service.SourceProcess(make)) as reader:
            batch, faults = Batch(records=[None] * (RECORDS_IN_A_BATCH - 2)), []

            def is_full():
                try:
                    reader.fill(batch)
                except ConnectionError as error:
                    faults.append(str(error))
                return batch.is_full

            wait_for(is_full)
            assert "HTTP 503" in faults[0]
            assert len(batch.records) == RECORDS_IN_A_BATCH
            assert [record.id for _, record in batch.records[-2:]] == [uri(0), uri(1)]
            assert batch.consumed[server.url]["cursor"] == 2
            (child,) = children()
            child.kill()
            with pytest.raises(UserError, match="has died"):
                reader.fill(Batch())
    assert not children()


@pytest.mark.extended
def test_the_reading_process_does_not_outlive_a_killed_service(site, children):
    with Jetstream("v2") as server, site.process(input=server.url) as process:
        wait_for(lambda: server.readers)
        (reader,) = psutil.Process(process.pid).children()
        process.kill()
        wait_for(lambda: not reader.is_running() or reader.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.extended
def test_from_no_data_to_a_corpus_in_one_language(site):
    texts = {"it": "Oggi a Roma c'è un sole bellissimo", "en": "It has rained all day in Leeds"}
    events = [created(tag, text, language=tag) for tag, text in texts.items()]
    flags = {"base_model": "google/bert_uncased_L-2_H-128_A-2", "keep_languages": "it"}
    with Jetstream("v1") as server:
        begin(site, server, *events, preprocessing=None, **flags)
    assert kept(site.output) == [uri("it")]
    assert json.loads((site.output / "manifest.json").read_text())["counts"]["read"] == 0
