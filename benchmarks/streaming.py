"""The local streaming service: rate, memory, latency, idle CPU, and start-up on a long history.

The rate stands beside that of rondine-prepare on the same posts with the same preprocessing.
--only runs one part. The part `stored` shows whether deletions slow a large dataset's commits.
The part `labelled` needs a --classifier, such as a student of rondine-distill.
"""

import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import psutil

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.commits import CHECKPOINTS, COMMITS, Commit, numbered_name
from beam_pipelines.core.dataset.dataset import Dataset
from benchmarks import harness
from benchmarks.scale import varied
from tests.beam_pipelines.streaming import jetstream, pubsub
from tests.beam_pipelines.streaming.support import Site, commits, total_read, wait_for

POSTS_IN_A_FILE = 5000  # While latency is measured, one file arrives each second.
COMMIT_SECONDS, SETTLE_SECONDS, LOAD_SECONDS, IDLE_SECONDS = 5, 2, 20, 15
FLAGS = {"commit_seconds": COMMIT_SECONDS, "settle_seconds": SETTLE_SECONDS}

EVENTS_A_SECOND, LABELLED_A_SECOND = 5000, 2500
DELETES = 0.05  # Of the events. A tenth of them name a post that the dataset holds.
DELETING_SECONDS = 20  # How often the part `stored` has deletions applied.
PARTS = ("folder", "pubsub", "jetstream", "labelled", "stored", "history")

Posts = list[dict[str, str]]


class _OftenDeleting(Site):
    """Its service applies deletions within a benchmark's time, and not about once an hour."""

    def command(self, **flags: object) -> list[str]:
        script = (
            "from beam_pipelines import stream\n"
            "from beam_pipelines.streaming import service\n"
            "assert service._HOUSEKEEPING_SECONDS\n"
            f"service._HOUSEKEEPING_SECONDS = {DELETING_SECONDS}\n"
            "stream.main()"
        )
        return [sys.executable, "-c", script, *super().command(**flags)[3:]]


class _RecordedNow(jetstream.Recorded):
    """Its events follow an earlier server's, or a service that goes on would pass over them."""

    def publish(self, *events: tuple) -> None:
        self._now = time.time_ns() // 1000
        super().publish(*events)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--copies", type=int, default=4, choices=range(1, 21), metavar="1..20")
    parser.add_argument("--events", type=int, default=300_000, help="to send through a Jetstream")
    parser.add_argument("--rate", type=int, default=EVENTS_A_SECOND, help="in the part `stored`")
    parser.add_argument("--stored", type=int, nargs="+", default=[300_000, 3_000_000])
    parser.add_argument("--messages", type=int, default=100_000, help="to send through Pub/Sub")
    parser.add_argument("--commits", type=int, default=10_000, help="in the long history")
    parser.add_argument("--preprocessing", type=Path, help="a dataset, or one is made")
    parser.add_argument("--classifier", help="for the part `labelled`")
    arguments = parser.parse_args()
    if arguments.only == "labelled" and not arguments.classifier:
        parser.error("The part `labelled` needs a --classifier.")
    parts = [arguments.only] if arguments.only else PARTS
    posts = harness.read_posts(arguments.input, arguments.every)
    print(harness.machine())
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        given = arguments.preprocessing or folder / "given"
        if not arguments.preprocessing:
            sample = posts if "folder" in parts else posts[:: 1 + len(posts) // 20_000]
            _prepare(given, sample, "--language=en")
        if "folder" in parts:
            cost = _prepare(folder / "prepared", posts, f"--preprocessing={given.absolute()}")
            _print_rate("prepare", len(posts), cost.wall_seconds, cost.cpu_seconds)
            _from_a_folder(Site(folder / "folder", given), posts, arguments.copies)
        if "pubsub" in parts:
            _from_pubsub(Site(folder / "pubsub", given), posts[: arguments.messages])
        if "jetstream" in parts:
            _from_a_jetstream(
                Site(folder / "jetstream", given), posts, arguments.events, EVENTS_A_SECOND
            )
        if "labelled" in parts and arguments.classifier:
            site = Site(folder / "labelled", given)
            site.flags["classifier"] = arguments.classifier
            _from_a_jetstream(site, posts, arguments.events, LABELLED_A_SECOND)
            _print_labels(site)
        if "stored" in parts:
            site = _OftenDeleting(folder / "stored", given)
            _as_the_dataset_grows(site, posts, arguments.stored, arguments.events, arguments.rate)
        if "history" in parts:
            _after_a_long_history(Site(folder / "history", given), posts, arguments.commits)


def _prepare(output: Path, posts: Posts, flag: str) -> harness.Cost:
    source = harness.write_posts(output.with_suffix(".jsonl"), posts)
    flags = [f"--input={source}", f"--output={output}", flag]
    command = harness.python("beam_pipelines.prepare", *flags)
    return harness.measure(command, log=output.with_suffix(".log"))


def _from_a_folder(site: Site, posts: Posts, copies: int) -> None:
    """Works off a backlog, then takes a steady flow, then nothing: all in one process."""
    for number, content in enumerate(_files(_copies(posts, range(copies)))):
        site.put(f"backlog-{number:05}.jsonl", content)
    flow = list(islice(_files(_copies(posts, range(copies, 26))), LOAD_SECONDS))
    started = time.monotonic()
    with site.process(**FLAGS) as process:
        service, peak = psutil.Process(process.pid), 0
        marks = [(0, started, 0.0)]
        for copy in range(1, copies + 1):
            while (read := total_read(site.output)) < copy * len(posts):
                peak = max(peak, _resident(service))
                time.sleep(0.1)
            marks.append((read, time.monotonic(), _cpu(service)))
            if read > marks[-2][0]:
                spent = (now - then for now, then in zip(marks[-1], marks[-2], strict=True))
                _print_rate(f"stream, to {read:,}", *spent, f", peak {peak / 1e9:.2f} GB")
            peak = 0
        _print_rate("stream, in all", read, marks[-1][1] - started, marks[-1][2])

        waits = _latencies(site, flow)
        print(
            f"At {POSTS_IN_A_FILE:,} posts a second and --commit_seconds={COMMIT_SECONDS}, a file "
            f"was committed after {min(waits):.1f} to {max(waits):.1f} s."
        )
        time.sleep(2)
        before = _cpu(service)
        time.sleep(IDLE_SECONDS)
        print(f"Idle: {(_cpu(service) - before) / IDLE_SECONDS:.2%} of a core.")


def _latencies(site: Site, flow: list[str]) -> list[float]:
    """For each file, from its appearance to that of the commit that holds its last post."""
    started, waits = time.monotonic(), []
    waiting: dict[str, float] = {}
    while len(waits) < len(flow):
        if (number := len(waits) + len(waiting)) < min(len(flow), time.monotonic() - started):
            site.put(name := f"flow-{number:05}.jsonl", flow[number])
            waiting[name] = time.monotonic()
        for entry in chain.from_iterable(each["consumed"] for each in commits(site.output)):
            if "unfinished" not in entry and entry["path"] in waiting:
                waits.append(time.monotonic() - waiting.pop(entry["path"]))
        time.sleep(0.05)
    return waits


def _from_pubsub(site: Site, posts: Posts) -> None:
    if (jar := pubsub.find_jar()) is None:
        print("Pub/Sub was not measured: it needs java, and gcloud with its pubsub-emulator.")
        return
    with pubsub.emulator(jar) as host:
        topic = pubsub.Topic(host)
        topic.publish(map(json.dumps, posts))
        environment = os.environ | {"PUBSUB_EMULATOR_HOST": host}
        with site.process(environment, input=topic.subscription, **FLAGS) as process:
            service = psutil.Process(process.pid)
            started, cpu = time.monotonic(), _cpu(service)
            while total_read(site.output) < len(posts) and _resident(service):
                time.sleep(0.1)
            seconds = time.monotonic() - started
            _print_rate("stream, Pub/Sub emulator", len(posts), seconds, _cpu(service) - cpu)


def _from_a_jetstream(site: Site, posts: Posts, count: int, rate: int) -> None:
    """Events come at a steady rate."""
    events = list(islice(_events(enumerate(_copies(posts, range(26)))), count))
    with (
        jetstream.Recorded("v2", events) as server,
        site.process(input=server.url, **FLAGS) as process,
    ):
        wait_for(lambda: server.readers)
        service = psutil.Process(process.pid)
        started, cpu, peak, waits = time.monotonic(), _cpu(service), 0, [0.0] * 3
        warm = 0, cpu
        while (read := total_read(site.output)) < len(events):
            if not warm[0] and read > len(events) / 3:  # Normalizing is slow until words repeat.
                warm = read, _cpu(service)
            server.due = min(len(events), int((time.monotonic() - started) * rate))
            peak = max(peak, _resident(service))
            third, wait = (
                3 * read // len(events),
                time.monotonic() - started - read / rate,
            )
            waits[third] = max(waits[third], wait)
            time.sleep(0.1)
        spent = time.monotonic() - started, _cpu(service) - cpu
        _print_rate("stream, Jetstream", len(events), *spent, f", peak {peak / 1e9:.2f} GB")
        later = (len(events) - warm[0]) / (_cpu(service) - warm[1])
        print(f"After the first {warm[0]:,} events: {later:,.0f} a CPU second.")
        print(
            f"At {rate:,} events a second and --commit_seconds={COMMIT_SECONDS}, the "
            f"longest wait for a commit in each third: {', '.join(f'{x:.1f} s' for x in waits)}. "
            f"Connections: {len(server.requests)}."
        )
        started, cpu = time.monotonic(), _cpu(service)
        process.terminate()
        said = process.stderr.read()  # Until it is waited for, its CPU time can still be read.
        _print_time("Applying the deletions and stopping", started, _cpu(service) - cpu)
        print(said.splitlines()[-2])


def _print_labels(site: Site) -> None:
    dataset = Dataset.read(Folder(str(site.output)))
    posts, copies, labels = (
        sum(shard.rows for shard in dataset.shards(kind)) for kind in ("corpus", "copies", "labels")
    )
    print(f"{labels:,} labels for {posts:,} posts and {copies:,} copies: {dataset.counts.labels}")


def _as_the_dataset_grows(
    site: Site, posts: Posts, sizes: list[int], count: int, rate: int
) -> None:
    """Fills one dataset to each size, and there sends it `count` events, `rate` a second."""
    numbered, waits = enumerate(_copies(posts, range(26))), []
    for size in sorted(sizes):
        _fill(site, numbered, size)
        waits.append(_longest_wait(site, list(islice(_events(numbered), count)), rate))
    print(f"The longest wait at the largest size, against the smallest: {waits[-1] / waits[0]:.2f}")


def _fill(site: Site, numbered: Iterator[tuple[int, dict[str, str]]], size: int) -> None:
    """Streams posts from files, under Bluesky's ids, until the dataset holds at least so many."""
    with site.process(commit_seconds=COMMIT_SECONDS) as process:
        service, dataset = psutil.Process(process.pid), Dataset.read(Folder(str(site.output)))
        while (missing := size - dataset.counts.kept) > 0:
            read = dataset.counts.read
            records = (
                {"id": jetstream.uri(n, _account(n)), "author": _account(n), "text": post["text"]}
                for n, post in islice(numbered, max(missing, POSTS_IN_A_FILE))
            )
            for content in _files(records):
                site.put(f"stored-{read:09}.jsonl", content)
                read += content.count("\n")
            if read == dataset.counts.read:
                sys.exit(f"The input has too few posts to store {size:,}.")
            while (dataset := dataset.latest()).counts.read < read and _resident(service):
                time.sleep(0.5)
        process.terminate()
        process.communicate()


def _longest_wait(site: Site, events: list[tuple], rate: int) -> float:
    """Returns the longest time from an event's being sent to its commit."""
    dataset = Dataset.read(Folder(str(site.output)))
    before, longest = dataset.counts, 0.0
    with (
        _RecordedNow("v2", events) as server,
        site.process(input=server.url, **FLAGS) as process,
    ):
        wait_for(lambda: server.readers)
        service = psutil.Process(process.pid)
        started, cpu = time.monotonic(), _cpu(service)
        while (read := dataset.counts.read - before.read) < len(events) and _resident(service):
            server.due = min(len(events), int((time.monotonic() - started) * rate))
            time.sleep(0.1)
            longest = max(longest, time.monotonic() - started - read / rate)
            dataset = dataset.latest()
        removed = (dataset.counts - before).dropped.get("removed", 0)
        print(
            f"At {before.kept:,} stored posts, {len(events):,} events at {rate:,} a second: the "
            f"longest wait for a commit was {longest:.1f} s. Meanwhile {removed:,} posts were "
            f"removed, and the service took {_cpu(service) - cpu:.0f} CPU s.",
            flush=True,
        )
        started = time.monotonic()
        process.terminate()
        process.communicate()
        print(f"It stopped {time.monotonic() - started:.1f} s after SIGTERM.", flush=True)
    return longest


def _account(number: int) -> str:
    return f"did:plc:{number % 30_000:024}"


def _events(numbered: Iterable[tuple[int, dict[str, str]]]) -> Iterator[tuple]:
    chance = random.Random(0)
    for number, post in numbered:
        yield jetstream.created(number, post["text"], _account(number), "en")
        if chance.random() < DELETES / (1 - DELETES):
            gone = chance.randrange(-9 * number, number + 1)
            yield jetstream.deleted(gone, _account(gone))


def _after_a_long_history(site: Site, posts: Posts, count: int) -> None:
    """One real commit of 20 posts for each minute up to now, with links to the same files."""
    site.put("first.jsonl", next(_files(posts[:20])))
    site.serve(20)
    store = Folder(str(site.output))
    real = Commit.from_json(commits(site.output)[1])
    for number in range(2, count + 1):
        tag = f"{number:016x}"
        shards = tuple(
            replace(s, path=f"{s.kind}/{tag}{s.path.partition('/')[2][16:]}") for s in real.shards
        )
        for old, new in zip(real.shards, shards, strict=True):
            os.link(store.join(old.path), store.join(new.path))
        at = time.time() - 60 * (count - number)
        commit = replace(real, number=number, tag=tag, consumed=(), streamed_at=at, shards=shards)
        store.write(numbered_name(COMMITS, number), commit.to_json())
    dataset = Dataset.read(store)
    store.write(numbered_name(CHECKPOINTS, dataset.commit), dataset.to_checkpoint())
    shutil.rmtree(site.cache)
    for index in ("without", "with"):
        started = time.monotonic()
        with site.process() as process:
            cpu = _cpu(psutil.Process(process.pid))
            _print_time(f"Start-up on {count:,} commits, {index} its index", started, cpu)
    started, cpu = time.monotonic(), time.process_time()
    read = Dataset.read(store).commit
    _print_time(f"Reading {read:,} commits", started, time.process_time() - cpu)


def _copies(posts: Posts, numbers: range) -> Iterator[dict[str, str]]:
    for copy in numbers:
        for post in posts:
            yield {"id": f"{copy}-{post['id']}", "text": varied(post["text"], copy)}


def _files(posts: Iterable[dict[str, str]]) -> Iterator[str]:
    lines = (f"{json.dumps(post)}\n" for post in posts)
    while content := "".join(islice(lines, POSTS_IN_A_FILE)):
        yield content


def _cpu(process: psutil.Process) -> float:
    """With that of its children, whether they live or not."""
    return sum(sum(each.cpu_times()[:4]) for each in [process, *process.children()])


def _resident(process: psutil.Process) -> int:
    if process.status() == psutil.STATUS_ZOMBIE:
        raise ChildProcessError("The service has died.")
    return sum(each.memory_info().rss for each in [process, *process.children()])


def _print_time(name: str, started: float, cpu: float) -> None:
    print(f"{name}: {time.monotonic() - started:.1f} s, {cpu:.1f} CPU s.", flush=True)


def _print_rate(name: str, posts: float, seconds: float, cpu: float, more: str = "") -> None:
    print(
        f"{name:<26}{posts:>10,} posts {posts / seconds:>8,.0f} a second "
        f"{posts / cpu:>8,.0f} a CPU second{more}",
        flush=True,
    )


if __name__ == "__main__":
    main()
