"""Input in a loopback bucket: the time that planning takes, and the bytes that reading moves."""

import gzip
import json
import os
import threading
import time

from beam_pipelines.batch.plan import make_plan
from beam_pipelines.core.base import gcs
from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.stages.read import plan_tasks
from benchmarks import harness
from tests.fake_bucket import FakeBucket

DELAY_SECONDS = 0.05
CASES = [(1000, 10, ""), (1000, 100, ""), (100, 1000, ".gz"), (1, 200_000, ""), (1, 400_000, ".gz")]


def main() -> None:
    arguments = harness.parser(__doc__).parse_args()
    posts = harness.read_posts(arguments.input, arguments.every)
    lines = [f"{json.dumps(post, ensure_ascii=False)}\n".encode() for post in posts]
    print(f"{DELAY_SECONDS * 1000:.0f} ms added to each request of planning; {harness.machine()}")
    with FakeBucket() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ["STORAGE_EMULATOR_HOST"] = server.url
        for count, length, suffix in CASES:
            server.reset()
            for number in range(min(count, len(lines) // length)):
                content = b"".join(lines[number * length : (number + 1) * length])
                content = gzip.compress(content, 1) if suffix else content
                server.put("fake", f"in/{number}.jsonl{suffix}", content, {})
            if server.objects:
                print(f"{len(server.objects):,} .jsonl{suffix} of {measure(server)}", flush=True)


def measure(server: FakeBucket) -> str:
    size = sum(len(content) for content, _ in server.objects.values())
    at_once, server.meddle = (
        server.meddle,
        lambda _, __, serve: time.sleep(DELAY_SECONDS) or serve(),
    )
    began, cpu = time.monotonic(), time.process_time()
    plan = make_plan(PrepareOptions(input="gs://fake/in", output="gs://fake/data"))
    tasks = plan_tasks(plan.inputs, "input")
    seconds, in_turn = time.monotonic() - began, len(server.requests) * DELAY_SECONDS
    cpu = time.process_time() - cpu  # The bucket's too.
    server.meddle, planned = at_once, server.downloaded
    for task in tasks:
        gcs._start_of.cache_clear()  # As on a worker, which has nothing of the launcher's.
        for reader in task.readers:
            sum(1 for _ in reader.records(task.byte_range))
    return (
        f"{size / len(server.objects) / 1000:,.1f} kB: planned in {seconds:.1f} s, "
        f"{cpu:.1f} CPU s, "
        f"{seconds / in_turn:.2f} of its requests in turn; downloaded "
        f"{server.downloaded / size:.2f} times, {planned / size:.2f} of them in planning"
    )


if __name__ == "__main__":
    main()
