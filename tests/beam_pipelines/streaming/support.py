"""Posts to stream, services to stream them, and independent readers of what was committed."""

import contextlib
import gzip
import json
import random
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.stream import StreamOptions, stream
from beam_pipelines.streaming.graph_steps import Target
from beam_pipelines.streaming.plan import plan_stream

SUBSCRIPTION = "projects/rondine/subscriptions/posts"
WORDS = [a + b + c for a in ("ba", "ce", "di", "fo", "gu") for b in "lmnrst" for c in "aeiou"]


def post(number, words=14):
    """Unlike the post of any other number."""
    return " ".join(random.Random(number).choices(WORDS, k=words))


def variant(text):
    return f"{text} ancora"


def lines(*posts):
    """JSON Lines from numbers, or from (id, text)."""
    pairs = [(str(each), post(each)) if isinstance(each, int) else each for each in posts]
    return "".join(json.dumps({"id": id, "text": text}) + "\n" for id, text in pairs)


def commits(folder):
    """Straight from the files. `folder` may be on gs://."""
    store = Folder(str(folder))
    if not store.exists("manifest.json"):
        return []
    names = (name for name in store.names("commits") if re.search(r"/0*[1-9]\d*\.json$", name))
    return [json.loads(store.read(name)) for name in ["manifest.json", *names]]


def live_names(folder, kind=""):
    """For each increment that no later commit has replaced, its files of one kind."""
    names = {}
    for commit in commits(folder):
        names[commit["number"]] = [shard["path"] for shard in commit["shards"]]
        for number in commit["replaces"]:
            del names[number]
        for amendment in commit["amendments"]:
            kept = [n for n in names[amendment["increment"]] if n not in amendment["removes"]]
            names[amendment["increment"]] = kept + [shard["path"] for shard in amendment["shards"]]
    return [[name for name in each if name.startswith(kind)] for each in names.values()]


def named_files(folder, kind=""):
    return [folder / name for names in live_names(folder, kind) for name in names]


def total_read(folder):
    changes = (each for commit in commits(folder) for each in [commit, *commit["amendments"]])
    return sum(change["counts"]["read"] for change in changes)


def _read_published(folder, name):
    """A file of posts has a hidden name until just after its commit."""
    with contextlib.suppress(FileNotFoundError):
        return Folder(str(folder)).read(name.replace("/", "/.") + ".pending")
    return Folder(str(folder)).read(name)


def _rows(folder, names):
    contents = (pa.BufferReader(_read_published(folder, name)) for name in names)
    return [row for content in contents for row in pq.ParquetFile(content).read().to_pylist()]


def corpus(folder):
    return [row for names in live_names(folder, "corpus") for row in _rows(folder, names)]


def kept(folder):
    """A commit's posts are in two files, by their split, so they are put in the order of ids."""
    increments = (_rows(folder, names) for names in live_names(folder, "corpus"))
    return [id for rows in increments for id in sorted(row["id"] for row in rows)]


def rejects(folder):
    names = (name for names in live_names(folder, "rejects") for name in names)
    return [json.loads(line) for n in names for line in Folder(str(folder)).read(n).splitlines()]


def files_holding(text, *folders):
    def content(path):
        if path.suffix == ".parquet":
            return str(pq.read_table(path).to_pylist()).encode()
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()

    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in paths if text.encode() in content(path)]


def dropped(folder):
    return {row.get("id"): (row["reason"], row.get("duplicate_of")) for row in rejects(folder)}


def tokens_in_records(folder, special):
    """How often each run of ids between a start and an end is in the TFRecords, masks undone."""
    from tfx_bsl.coders.example_coder import ExampleToNumpyDict

    found = Counter()
    for path in named_files(folder, "train") + named_files(folder, "eval"):
        content, at = path.read_bytes(), 0
        while at < len(content):
            size = int.from_bytes(content[at : at + 8], "little")
            row = ExampleToNumpyDict(content[at + 12 : at + 12 + size])
            ids, real = row["input_ids"].copy(), row["masked_lm_weights"] > 0
            ids[row["masked_lm_positions"][real]] = row["masked_lm_ids"][real]
            starts, ends = ((ids == id).nonzero()[0] for id in (special.start, special.end))
            found.update(tuple(ids[a + 1 : b].tolist()) for a, b in zip(starts, ends, strict=True))
            at += size + 16
    return found


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.03)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def get(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}") as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def start(site, **flags):
    """Begins a dataset as submitting a job would, and gives the options and the target."""
    options = site.options(**{"input": SUBSCRIPTION, "commit_seconds": 60} | flags)
    plan = plan_stream(options)
    cleaner, key = plan.open_writer().cleaner, AuthorKey.load()
    return options, Target(cleaner, plan.reading, key, options.horizon_seconds)


class Site:
    """An inbox, a dataset and a cache, with the flags that name them."""

    def __init__(self, root: Path, preprocessing):
        self.inbox, self.output, self.cache = root / "inbox", root / "data", root / "cache"
        self.inbox.mkdir(parents=True)
        self.flags = {
            "input": str(self.inbox),
            "output": str(self.output),
            "cache_dir": str(self.cache),
            "preprocessing": str(preprocessing),
            "commit_seconds": 0.1,
            "settle_seconds": 0,
        }

    def options(self, **flags):
        return StreamOptions(**self.flags | flags)

    def put(self, name, content):
        draft = self.inbox / ".draft"
        draft.write_bytes(content if isinstance(content, bytes) else content.encode())
        draft.rename(self.inbox / name)

    @contextlib.contextmanager
    def serving(self, **flags):
        """Gives a function that waits until the dataset has read so many records."""
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            service = pool.submit(stream, self.options(**flags), stop)

            def until(read):
                output = flags.get("output", self.output)
                wait_for(lambda: service.done() or total_read(output) >= read)

            try:
                yield until
            finally:
                stop.set()
                service.result()

    def serve(self, read, **flags):
        with self.serving(**flags) as until:
            until(read)
        assert total_read(self.output) == read

    def command(self, **flags):
        given = (f"--{name}={value}" for name, value in (self.flags | flags).items())
        return [sys.executable, "-m", "beam_pipelines.stream", *given]

    @contextlib.contextmanager
    def process(self, env=None, **flags):
        """A service that has started. It is killed at the end."""
        with subprocess.Popen(
            self.command(**flags), stderr=subprocess.PIPE, text=True, env=env
        ) as process:
            try:
                said = ""
                while "Adding posts" not in said:
                    line = process.stderr.readline()
                    assert line, said
                    said += line
                yield process
            finally:
                process.kill()


SKEET_ID = "at://did:plc:prova/app.bsky.feed.post/k1"


def skeet(text, edited_at=None):
    """A line with the Jetstream event that creates one post, or that edits it at some second."""
    commit = {"collection": "app.bsky.feed.post", "rkey": "k1", "record": {"text": text}}
    commit["operation"] = "update" if edited_at else "create"
    time_us = (1_750_000_000 + (edited_at or 0)) * 10**6
    event = {"did": "did:plc:prova", "time_us": time_us, "kind": "commit", "commit": commit}
    return f"{json.dumps(event)}\n"
