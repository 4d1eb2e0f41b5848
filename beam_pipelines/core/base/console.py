"""Messages and progress bars on standard error."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

BatchT = TypeVar("BatchT")

_SECONDS_BETWEEN_LINES = 30  # This applies where there is no terminal to draw a bar on.


def say(message: str) -> None:
    """Prints a line on standard error, above any progress bar."""
    tqdm.write(message, sys.stderr)
    sys.stderr.flush()


@contextlib.contextmanager
def stage_progress(
    title: str, done: Callable[[], int] | None = None, total: int = 0
) -> Iterator[None]:
    """Shows a stage as a bar on a terminal while the block runs, and then prints its time.

    `done` is asked once a second how many of `total` blocks are ready.
    """
    started, finished = time.monotonic(), threading.Event()
    layout = "{desc:<24}{bar:30} {elapsed}<{remaining}" if done and total else "{desc:<24}{elapsed}"
    bar = tqdm(desc=title, total=total or None, bar_format=layout, leave=False, disable=None)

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
    """Yields the batches, and shows a bar or an occasional line. `size` counts a batch's units."""
    started = last_line_at = time.monotonic()
    done = 0
    with tqdm(total=total, unit=f" {unit}", disable=None, leave=False, smoothing=0.05) as bar:
        for batch in batches:
            yield batch
            done += size(batch)
            bar.update(size(batch))
            now = time.monotonic()
            if bar.disable and now - last_line_at > _SECONDS_BETWEEN_LINES:
                left = tqdm.format_interval((now - started) * (total - done) / done)
                say(f"{done:,} of {total:,} {unit}, {left} left")
                last_line_at = now
