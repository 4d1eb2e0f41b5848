"""rondine-stream: posts keep arriving, and a growing dataset is always ready to train on."""

import os
import signal
import threading

from beam_pipelines.core.base.processes import SYSTEM_ALLOCATOR, handling_signals
from beam_pipelines.core.options import cli
from beam_pipelines.core.options.flags import StreamOptions

__all__ = ["StreamOptions", "stream"]


def stream(options: StreamOptions, stop: threading.Event | None = None) -> None:
    """Serves until `stop` is set. With Dataflow as the runner, submits the job and returns."""
    # Beam takes seconds to import, and --help must be quick.
    from beam_pipelines.streaming.run import run

    run(options, stop or threading.Event())


def _until_signalled(options: StreamOptions) -> None:
    stop = threading.Event()

    def finish(number: signal.Signals) -> None:
        stop.set()
        signal.signal(number, signal.SIG_DFL)  # A second signal ends it at once, which is safe.

    with handling_signals(finish):
        stream(options, stop)


def main() -> None:
    os.environ.update(SYSTEM_ALLOCATOR)
    cli.run(StreamOptions, _until_signalled, rest="beam_args")


if __name__ == "__main__":
    main()
