"""rondine-convert: moves a model to or from Hugging Face's format."""

import shlex
from dataclasses import dataclass
from typing import Literal

from beam_pipelines.core.options import cli
from beam_pipelines.core.options.cli import Options, option


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(Options):
    """Exports a model for transformers, or makes a model folder from a published one.

    rondine-convert --input=model --output=exported --to=huggingface
    """

    input: str = option(
        "A model folder, a Hugging Face folder or hub name, or one of Google's TF1 checkpoints."
    )
    output: str = option("A new or empty folder, local or gs://.")
    to: Literal["huggingface", "rondine"] | None = option(
        "The format to write (default: huggingface for a model folder, else rondine).", None
    )


def convert(options: ConvertOptions) -> str:
    """Writes the model to `options.output`, and returns the format that it wrote."""
    # These load NumPy and the tokenizers, which --help should not wait for.
    from beam_pipelines.core.base.console import say
    from beam_pipelines.core.base.files import Folder
    from trainer.exchange.export import exported_files
    from trainer.exchange.export_tokenizer import carries_code
    from trainer.exchange.opening import is_model_folder, open_pretrained
    from trainer.model_folder.folder import ModelFolder

    output = ModelFolder.at(options.output)
    output.check_fillable()
    source = open_pretrained(options.input)
    source.check_head()
    default_format = "huggingface" if is_model_folder(Folder.at(options.input)) else "rondine"
    output_format = options.to or default_format
    for note in source.notes:
        say(note)
    output.fill(source.as_files() if output_format == "rondine" else exported_files(source))
    if output_format == "huggingface" and carries_code(source.preprocessing):
        say("transformers needs trust_remote_code=True for this model's tokenizer.")
    return output_format


def _command(options: ConvertOptions) -> None:
    from beam_pipelines.core.base.console import say  # It loads tqdm.

    folder = shlex.quote(options.output)
    if convert(options) == "rondine":
        say(f"Wrote {folder}. It can be an --init_checkpoint or be run.")
    else:
        say(f"Wrote {folder}. Its README.md shows how to load it.")


def main() -> None:
    cli.run(ConvertOptions, _command)


if __name__ == "__main__":
    main()
