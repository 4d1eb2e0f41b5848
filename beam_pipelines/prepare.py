"""rondine-prepare: raw posts in, a dataset folder out."""

import os
from typing import TYPE_CHECKING

from beam_pipelines.core.base.processes import SYSTEM_ALLOCATOR
from beam_pipelines.core.options import cli
from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.stages.ranking import TermRanker

if TYPE_CHECKING:  # This loads Arrow and NumPy, and --help must be quick.
    from beam_pipelines.core.dataset.commits import Counts

__all__ = ["PrepareOptions", "prepare"]


def prepare(options: PrepareOptions) -> "Counts":
    """Writes the dataset, or appends to it, and returns this run's counts."""
    with TermRanker() as ranker:
        if options.is_likely_to_learn_a_lexicon:
            ranker.start()  # It takes longer to load than the stages before it take to run.
        # Beam takes seconds to import, and --help must be quick.
        from beam_pipelines.batch.run import run

        return run(options, ranker)


def main() -> None:
    os.environ.update(SYSTEM_ALLOCATOR)
    cli.run(PrepareOptions, prepare, rest="beam_args")


if __name__ == "__main__":
    main()
