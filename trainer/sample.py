"""rondine-sample: writes a sheet of posts to label.

The workflow is imported only when it is called, so that --help does not wait for NumPy and Arrow.
"""

from typing import TYPE_CHECKING

from beam_pipelines.core.options import cli
from trainer.workflows.shares.options import SampleOptions

if TYPE_CHECKING:
    from trainer.workflows.shares.sampling import Sheet


def sample(options: SampleOptions) -> "Sheet":
    """Writes the sheet, and returns its size, the model's classes, and what was printed."""
    from trainer.workflows.shares import sampling

    return sampling.run(options)


def main() -> None:
    cli.run(SampleOptions, sample)


if __name__ == "__main__":
    main()
