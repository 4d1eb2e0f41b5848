"""One line for each stage, which on a terminal is a bar while the stage runs."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

BatchT = TypeVar("BatchT")

_SECONDS_BETWEEN_LINES = 30  # Where there is no terminal to draw a bar on.


def say(message: str) -> None:
    """Prints a line on standard error, above any progress bar."""
    tqdm.write(message, sys.stderr)
    sys.stderr.flush()


@contextlib.contextmanager
def showing(title: str, done: Callable[[], int] | None = None, total: int = 0) -> Iterator[None]:
    """`done` is asked once a second how many of `total` blocks are ready."""
    started, finished = time.monotonic(), threading.Event()
    shape = "{desc:<24}{bar:30} {elapsed}<{remaining}" if done and total else "{desc:<24}{elapsed}"
    bar = tqdm(desc=title, total=total or None, bar_format=shape, leave=False, disable=None)

    def poll() -> None:
        while not bar.disable and not finished.wait(1):
            bar.n = min(done(), total) if done else 0
            bar.refresh()

    poller = threading.Thread(target=poll, daemon=True)
    poller.start()
    try:
        yield
    finally:
        finished.set()
        poller.join()
        bar.close()
    say(f"{title:<24}{time.monotonic() - started:6.1f} s")


def with_progress(
    batches: Iterable[BatchT], size: Callable[[BatchT], int], total: int, unit: str
) -> Iterator[BatchT]:
    began = told = time.monotonic()
    done = 0
    with tqdm(total=total, unit=f" {unit}", disable=None, leave=False, smoothing=0.05) as bar:
        for batch in batches:
            yield batch
            done += size(batch)
            bar.update(size(batch))
            if bar.disable and (now := time.monotonic()) - told > _SECONDS_BETWEEN_LINES:
                left = tqdm.format_interval((now - began) * (total - done) / done)
                say(f"{done:,} of {total:,} {unit}, {left} left")
                told = now
