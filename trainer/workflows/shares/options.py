"""The flags of rondine-sample and rondine-estimate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from beam_pipelines.core.options.cli import Options, option


@dataclass(frozen=True, kw_only=True)
class PostsOptions(Options):
    """The flags that say which posts there are, and how they are grouped."""

    input: str = option("Posts, a table that rondine-predict has labelled, or a dataset.")
    by: str | None = option("Groups the posts by a column, or by day, week or month.", None)
    time_zone: str = option("Where a day begins, as in Europe/Rome.", "UTC")
    label_field: str | None = option("Which label column, if the model has several.", None)
    text_field: str | None = option("The column or key of --input that holds the text.", None)
    time_field: str | None = option("The column or key of --input that holds the time.", None)
    encoding: str = option("The encoding of --input.", "utf-8")


@dataclass(frozen=True, kw_only=True)
class SampleOptions(PostsOptions):
    """Writes a sheet of posts to label, with each post's chance of being drawn.

    rondine-sample --input=posts.csv --output=sheet.csv --size=400
    """

    output: str = option("The sheet: a new .csv, .jsonl or .parquet file.")
    size: int = option("The number of posts. With --by, each group gets as many.", 300, minimum=1)
    exclude: Sequence[str] = option(
        "An earlier sheet, whose posts are passed over. Repeatable.", ()
    )
    pick: Literal["random", "unsure", "rare"] = option(
        "Only a random sheet can correct a count. To train a better model, pick the posts that it "
        "is least sure of, or that may be of a rare class.",
        "random",
    )
    random_seed: int = option("Decides which posts are drawn.", 0, minimum=0)


@dataclass(frozen=True, kw_only=True)
class EstimateOptions(PostsOptions):
    """Gives each class's share of the posts, with a 95% interval, from a random sample of labels.

    rondine-estimate --input=labelled.csv --labels=sheet.csv --by=week --output=shares.csv
    """

    labels: Sequence[str] = option("A sheet of rondine-sample, with its labels. Repeatable.")
    output: str | None = option(
        "A .csv, .jsonl or .parquet file for the table. The figure goes beside it, as .pdf and "
        ".png.",
        None,
    )
