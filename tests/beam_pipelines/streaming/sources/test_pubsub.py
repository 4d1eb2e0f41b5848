"""The local service against Google's Pub/Sub emulator."""

import shutil
import threading

import pytest

from beam_pipelines.errors import UserError
from beam_pipelines.stream import stream
from beam_pipelines.streaming.sources import pubsub
from beam_pipelines.streaming.sources.pubsub import SubscriptionSource
from tests.beam_pipelines.streaming.pubsub import Topic
from tests.beam_pipelines.streaming.support import (
    SUBSCRIPTION,
    free_port,
    get,
    kept,
    lines,
    rejects,
    wait_for,
)

pytestmark = pytest.mark.extended


def test_bad_messages_are_rejects_and_the_service_goes_on(site, topic):
    with site.serving(input=topic.subscription) as until:
        topic.publish([b"not JSON", b"\xff\xfe", lines(("big", "a" * 8_000_000))])
        until(3)
        topic.publish([lines(1)])
        until(4)
    reasons = sorted(row["reason"] for row in rejects(site.output))
    assert reasons == ["too_large", "unreadable", "unreadable"]
    assert kept(site.output) == ["1"]


def test_a_committed_message_is_recognized_when_it_comes_again(site, topic):
    topic.publish([lines(1), lines(2)])
    site.serve(2, input=topic.subscription, dedup="none")
    shutil.rmtree(site.cache)
    topic.redeliver_all()
    topic.publish([lines(3)])
    site.serve(3, input=topic.subscription)
    assert sorted(kept(site.output)) == ["1", "2", "3"]


@pytest.mark.parametrize("exactly_once", [False, True])
def test_messages_are_acknowledged_after_their_commit(site, pubsub_host, monkeypatch, exactly_once):
    monkeypatch.setenv("PUBSUB_EMULATOR_HOST", pubsub_host)
    topic = Topic(pubsub_host, enable_exactly_once_delivery=exactly_once)
    acknowledge, held = SubscriptionSource.acknowledge, []

    def noting(source, batch):
        held.append(kept(site.output))
        acknowledge(source, batch)

    monkeypatch.setattr(SubscriptionSource, "acknowledge", noting)
    topic.publish([lines(1)])
    site.serve(1, input=topic.subscription)
    assert held == [["1"]]
    assert topic.waiting() == 0  # Stopping hands back any that were not acknowledged.


def test_two_services_share_a_subscription_and_double_no_message(site, topic, bucket):
    flags = {"input": topic.subscription, "output": bucket, "dedup": "none"}
    topic.publish([lines(0)])
    with site.serving(**flags) as until:
        until(1)
        with site.serving(**flags, cache_dir=site.cache / "second"):
            for first in (1, 101, 201):
                topic.publish(map(lines, range(first, first + 100)))
                topic.redeliver_all()
                until(first + 100)
    assert sorted(map(int, kept(bucket))) == list(range(301))


def test_an_unreachable_server_shows_in_health(site, monkeypatch):
    port = free_port()
    monkeypatch.setenv("PUBSUB_EMULATOR_HOST", f"127.0.0.1:{free_port()}")
    monkeypatch.setattr(pubsub, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(pubsub, "_REQUEST_SECONDS", 1)
    with site.serving(input=SUBSCRIPTION, port=port):
        wait_for((site.output / "manifest.json").exists)
        wait_for(lambda: "the source failed" in get(port, "/healthz")[1])


def test_a_missing_subscription_is_named(site, topic):
    with pytest.raises(UserError, match="Cannot read projects/rondine/subscriptions/nothing"):
        stream(site.options(input="projects/rondine/subscriptions/nothing"), threading.Event())
