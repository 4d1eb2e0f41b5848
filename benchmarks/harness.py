"""What the benchmarks share: the posts, and the cost of whole processes."""

import argparse
import contextlib
import glob
import json
import os
import platform
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from beam_pipelines.core.reading import read_posts as reading
from beam_pipelines.core.reading.file_names import is_data_file
from beam_pipelines.core.reading.posts import Post, ReadSettings
from trainer.models.backend import cpu_has_bfloat16

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("RONDINE_DATA", ROOT.parent / "shared" / "data"))
PEERS = Path(os.environ.get("RONDINE_PEERS", ROOT / ".venv-peers"))


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float  # User and system, of all the processes and their children.
    wall_seconds: float
    peak_gigabytes: float  # The highest sum of their resident sets, looked at ten times a second.

    def __str__(self) -> str:
        memory = f", {self.peak_gigabytes:.2f} GB" if self.peak_gigabytes else ""
        return f"{self.wall_seconds:.1f} s, {self.cpu_seconds:.1f} CPU s{memory}"


def parser(description: str | None, files: str = "*") -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument(
        "--input",
        type=Path,
        default=DATA / "tweets" / files,
        help="a folder or glob of posts, in any format that rondine-prepare reads",
    )
    arguments.add_argument("--every", type=int, default=1, help="use only every nth post")
    return arguments


def read_posts(where: Path, every: int = 1) -> list[dict[str, str]]:
    posts = []
    for path in sorted(glob.glob(str(where / "*" if where.is_dir() else where))):
        if os.path.isfile(path) and is_data_file(os.path.basename(path)):
            with open(path, "rb") as file:
                records = reading.read_posts(file, path, ReadSettings())
                posts += [
                    {"id": post.id or f"{path}:{post.position}", "text": post.text}
                    for post in records
                    if isinstance(post, Post)
                ][::every]
    if not posts:
        sys.exit(f"{where} has no posts. Name a folder or glob with --input.")
    return posts


def write_posts(path: Path, posts: Iterable[dict[str, str]]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(post, ensure_ascii=False)}\n" for post in posts)
    return path


def python(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, arguments)]


def peer_command(script: str, *arguments: object) -> list[str]:
    """Returns the command that runs a script of this folder in the peers' environment."""
    path = Path(__file__).with_name(f"{script}.py")
    # -P keeps this folder's modules from shadowing the peer's.
    return list(map(str, [PEERS / "bin" / "python", "-P", path, *arguments]))


def peer(script: str, *arguments: object) -> dict:
    """Runs a peer's script, and reads the JSON that it prints."""
    done = subprocess.run(peer_command(script, *arguments), capture_output=True)
    if done.returncode:
        sys.exit(f"The peer failed:\n{done.stderr.decode()[-3000:]}")
    return json.loads(done.stdout)


def measure(
    *commands: Sequence[str], log: Path, cwd: Path = ROOT, until: Callable[[], bool] = lambda: False
) -> Cost:
    """Runs the commands side by side, to their ends or `until` they have done enough."""
    before, started, peak = _children_cpu(), time.monotonic(), 0
    with log.open("a") as output:
        running = [psutil.Popen(each, stdout=output, stderr=output, cwd=cwd) for each in commands]
    while any(process.poll() is None for process in running):
        peak = max(peak, sum(map(_resident, running)))
        if until():
            return Cost(sum(map(_kill, running)), time.monotonic() - started, peak / 1e9)
        time.sleep(0.1)
    for process in running:
        if process.returncode:
            print(log.read_text()[-3000:], file=sys.stderr)
            raise subprocess.CalledProcessError(process.returncode, process.args)
    return Cost(_children_cpu() - before, time.monotonic() - started, peak / 1e9)


def measure_call(work: Callable[[], object]) -> Cost:
    """Times work that this process does with its children. Their memory is not looked at."""
    before, started = _children_cpu() + time.process_time(), time.monotonic()
    work()
    return Cost(_children_cpu() + time.process_time() - before, time.monotonic() - started, 0)


def _kill(process: psutil.Popen) -> float:
    """Ends a process and its children, and returns the CPU seconds that they have all taken."""
    seconds = 0.0
    for each in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(each.cpu_times()[:4])
            each.kill()
    process.wait()
    return seconds


def machine() -> str:
    cores = len(os.sched_getaffinity(0))
    processor = f"{platform.machine()} {'with' if cpu_has_bfloat16() else 'without'} bfloat16"
    return f"{cores} cores, {processor}, Python {platform.python_version()}"


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _resident(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    return 0
