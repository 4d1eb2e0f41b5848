"""--classifier on the local service and in the Dataflow graph."""

import re
import shutil
from collections import Counter

import pytest

from beam_pipelines.errors import UserError
from beam_pipelines.streaming import service
from tests.beam_pipelines import tiny_classifier
from tests.beam_pipelines.streaming import support
from tests.beam_pipelines.streaming.support import SKEET_ID, commits, lines, post, skeet
from tests.beam_pipelines.streaming.test_graph import play
from tests.beam_pipelines.tiny_classifier import answer, assert_labelled

TEXTS = {str(n): post(n) for n in range(30)} | {"copy": post(1).upper()}


def test_the_service_labels_counts_and_keeps_its_classifier(site, classifier, tmp_path):
    port = support.free_port()
    site.put("a.jsonl", lines(*TEXTS.items()))
    with site.serving(classifier=classifier, port=port):
        support.wait_for(lambda: site.output.exists() and support.total_read(site.output))
        support.wait_for(lambda: "rondine_commits_total 1" in support.get(port, "/metrics")[1])
        metrics = support.get(port, "/metrics")[1]
    counted = re.findall(r'rondine_labelled_total{class="(\w+)"} (\d+)', metrics)
    classes = Counter(answer(raw)["label"] for raw in TEXTS.values())
    assert {label: int(count) for label, count in counted} == classes
    assert {shard["path"].partition("/")[0] for shard in commits(site.output)[1]["shards"]} >= {
        "corpus",
        "labels",
    }

    with pytest.raises(UserError, match="differs from the model that labelled"):
        site.serve(31, classifier=tiny_classifier.write(tmp_path / "other", identity="other"))
    site.put("b.jsonl", skeet(post(40)) + skeet(post(41), edited_at=9))
    site.serve(33)
    texts = TEXTS | {SKEET_ID: post(41)}
    assert assert_labelled(site.output, texts) == sorted(texts)


def test_a_new_dataset_needs_no_other_flag(site, classifier, tmp_path):
    model = shutil.copytree(classifier, tmp_path / "model")
    shutil.copytree(site.flags["preprocessing"], model, dirs_exist_ok=True)
    site.put("a.jsonl", lines(1))
    site.serve(1, classifier=model, preprocessing=None)
    assert assert_labelled(site.output, TEXTS) == ["1"]


def test_a_slow_classifier_gets_small_batches(site, classifier, monkeypatch):
    monkeypatch.setattr(service, "_FIRST_RECORDS_TO_LABEL", 28)
    monkeypatch.setattr(service, "_SECONDS_TO_LABEL", 1e-9)
    site.put("a.jsonl", lines(*TEXTS.items()))
    site.serve(31, classifier=classifier)
    assert [each["counts"]["read"] for each in commits(site.output)][:5] == [0, 28, 1, 1, 1]


def test_the_graph_labels_in_each_window(site, classifier):
    messages = [lines(each) for each in TEXTS.items()]
    script = [*((1, data) for data in messages[:20]), 60, *((61, data) for data in messages[20:])]
    play(site, [*script, (62, b"not JSON")], classifier=classifier)
    assert assert_labelled(site.output, TEXTS) == sorted(TEXTS)
    assert [each["counts"]["read"] for each in commits(site.output)] == [0, 20, 12]
