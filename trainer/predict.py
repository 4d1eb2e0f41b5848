"""rondine-predict: runs a trained model on raw text.

The workflow is imported only when it is called, so that --help does not wait for NumPy and Arrow.
"""

from collections.abc import Callable, Iterator
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from beam_pipelines.core.options import cli
from trainer.prediction.options import ModelOptions, PredictOptions
from trainer.prediction.results import Result

if TYPE_CHECKING:
    from trainer.prediction.loaded_model import LoadedModel


def load(folder: str | PathLike[str], **flags: Any) -> "LoadedModel":
    """Returns a model to call on lists of raw texts.

    `flags` are those of rondine-predict, as in embed=True.
    """
    from trainer.workflows import predicting

    model = predicting.load_folder(fspath(folder), ModelOptions(**flags))
    model.predictor.warm_up()
    return model


def predict(
    options: PredictOptions, show: Callable[[str], object] | None = None
) -> Iterator[Result]:
    """Returns one result for each post, in order. `show` is given a GPT's text as it is made.

    With `output`, the whole table is written before it returns, and there is nothing to iterate.
    """
    from trainer.workflows import predicting

    return predicting.predict(options, show)


def _command(options: PredictOptions) -> None:
    from trainer.workflows import predicting

    predicting.print_predictions(options)


def main() -> None:
    cli.run(PredictOptions, _command)


if __name__ == "__main__":
    main()
