"""rondine-predict: runs a trained model on raw text."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from beam_pipelines.core.options import cli
from beam_pipelines.core.options.cli import Options, option
from beam_pipelines.errors import UserError
from trainer.models.backend import load_tensorflow
from trainer.prediction.options import ModelOptions
from trainer.prediction.results import Result, shown, shown_in_lines

if TYPE_CHECKING:
    from trainer.prediction.predictor import LoadedModel
    from trainer.prediction.rows import Rows

_MASK = "[MASK]"


@dataclass(frozen=True, kw_only=True)
class _FileOptions(Options):
    model_dir: str = option("A model folder, local or gs://, or a Hugging Face folder or hub name.")
    text: str | None = option("One text.", None)
    input: str | None = option(
        "A file, folder or glob of posts, in any format that rondine-prepare reads, or a dataset.",
        None,
    )
    output: str | None = option(
        "Write the rows of --input, with the answers in new columns, to this .parquet, .jsonl or "
        ".csv file.",
        None,
    )
    text_field: str | None = option("The column or key of --input that holds the text.", None)
    encoding: str = option("The encoding of --input.", "utf-8")
    json: bool = option("Print one JSON object for each text.", False)


@dataclass(frozen=True, kw_only=True)
class PredictOptions(ModelOptions, _FileOptions):
    """Runs a model on raw text, which is first normalized as the training data was.

    rondine-predict --model_dir=model --text='Buongiorno a [MASK]!'

    rondine-predict --model_dir=classifier --input=posts.csv --output=labelled.parquet

    A BERT lists tokens for each [MASK], a BART writes the text with each [MASK] filled, and a GPT
    continues the text. A model from rondine-finetune classifies, or writes its target.
    """

    def __post_init__(self) -> None:
        if not isinstance(self.text, str | None):
            raise UserError(
                "`text` takes one string. For many, call trainer.predict.load(folder)(texts)."
            )
        super().__post_init__()
        if (self.text is None) == (self.input is None):
            raise UserError("Give either --text or --input.")
        if self.output is not None and (self.json or self.input is None):
            raise UserError("--output goes with --input, and without --json.")


def load(folder: str | PathLike[str], **flags: Any) -> "LoadedModel":
    """A model to call on lists of raw texts. `flags` are rondine-predict's, as in embed=True."""
    model = _load(fspath(folder), ModelOptions(**flags))
    model.warm_up()
    return model


def predict(
    options: PredictOptions, show: Callable[[str], object] = lambda piece: None
) -> Iterator[Result]:
    """One result for each post, in order. `show` is given a GPT's text as it is made.

    With `output`, the whole table is written before it returns, and there is nothing to iterate.
    """
    if options.output is not None:
        _write_table(options, options.output)
        return iter(())
    return (result for _, result, is_post in _results(options, show) if is_post)


def _load(
    folder: str,
    options: ModelOptions,
    show: Callable[[str], object] = lambda piece: None,
    rows: "Rows | None" = None,
) -> "LoadedModel":
    load_tensorflow()
    from trainer.exchange.opening import open_pretrained
    from trainer.prediction.predictor import LoadedModel, for_normalized

    source = open_pretrained(folder)
    if rows and rows.normalizer:
        source = for_normalized(source, rows.normalizer)
    return LoadedModel(source, options, show)


def _rows(options: PredictOptions) -> "Rows":
    from beam_pipelines.core.reading.posts import NO_FIELD, Fields, ReadSettings
    from trainer.prediction.rows import Rows

    assert options.input is not None
    fields = Fields(options.text_field, time=NO_FIELD, author=NO_FIELD)
    return Rows.find(options.input, ReadSettings(fields, options.encoding))


def _write_table(options: PredictOptions, output: str) -> None:
    from trainer.prediction.labelling import check_output, write_labelled

    rows = _rows(options)
    check_output(output, rows)
    write_labelled(_load(options.model_dir, options, rows=rows), rows, output)


def _results(
    options: PredictOptions, show: Callable[[str], object]
) -> Iterator[tuple["LoadedModel", Result, bool]]:
    """With each result, whether its row was a post."""
    from trainer.prediction.labelling import answered

    if options.text is not None:
        model = _load(options.model_dir, options, show)
        yield model, _one(model, options.text), True
        return
    rows = _rows(options)
    model = _load(options.model_dir, options, show, rows)
    for row, result in chain.from_iterable(answered(model, rows)):
        if result.skipped:
            print(shown(f"Skipped {row.place}: {result.why}"), file=sys.stderr)
        yield model, replace(result, id=row.id), row.is_post


def _one(model: "LoadedModel", text: str) -> Result:
    from trainer.prediction.results import TOO_LONG

    if model.task == "fill" and _MASK not in text:
        raise UserError(
            f"--text has nothing to fill. Write {_MASK} in place of a word, or add --embed."
        )
    # A GPT can begin a text from nothing.
    (result,) = model.answer([text]) if model.is_random and not text.strip() else model([text])
    if result.skipped == TOO_LONG:
        raise UserError(f"--text is too long: {result.why}. Shorten it.")
    return result


def _command(options: PredictOptions) -> None:
    from trainer.prediction.printing import Printer

    if options.output is not None:
        _write_table(options, options.output)
        return

    def show(piece: str) -> None:
        if not options.json:
            print(shown_in_lines(piece), end="", flush=True)

    printer = Printer(options.json, is_table=options.input is not None)
    for model, result, is_post in _results(options, show):
        if is_post or not options.json:  # Plain lines have no id, so each row must have one.
            printer.print(model, result)


def main() -> None:
    cli.run(PredictOptions, _command)


if __name__ == "__main__":
    main()
