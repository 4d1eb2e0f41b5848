"""rondine-estimate: gives each class's share of the posts, corrected by a sample of labels.

The workflow is imported only when it is called, so that --help does not wait for NumPy and Arrow.
"""

from typing import TYPE_CHECKING

from beam_pipelines.core.options import cli
from trainer.workflows.shares.options import EstimateOptions

if TYPE_CHECKING:
    from trainer.workflows.shares.estimating import Estimate


def estimate(options: EstimateOptions) -> "Estimate":
    """Returns the table of shares with its notes. With `output`, it writes it and its figure."""
    from trainer.workflows.shares import estimating

    return estimating.run(options)


def main() -> None:
    cli.run(EstimateOptions, lambda options: print(estimate(options)))


if __name__ == "__main__":
    main()
