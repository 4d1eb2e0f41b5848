"""The flags of rondine-prepare."""

from collections.abc import Sequence
from dataclasses import dataclass

from beam_pipelines.cli import Options, option
from beam_pipelines.core.checks import CHECK_HELP
from beam_pipelines.dataset_flags import DatasetOptions


@dataclass(frozen=True, kw_only=True)
class _Paths(Options):
    input: Sequence[str] = option(
        "A file, folder or glob of posts, local or gs://. Repeatable. Required, unless --append "
        "only adds an --exclude.",
        (),
    )
    output: str = option("The dataset folder to write, local or gs://.")
    overwrite: bool = option("Replace the dataset in --output.", False)
    append: bool = option("Add new files to the dataset in --output, with its settings.", False)
    check: bool = option(CHECK_HELP, False)


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(DatasetOptions, _Paths):
    """Turns raw posts into a dataset: normalized, deduplicated, tokenized and masked.

    rondine-prepare --input=tweets/ --output=data --language=it

    Beam's own options work too, such as --direct_num_workers and --runner.
    """

    exclude: Sequence[str] = option(
        "Drop posts that match any in this file, folder or glob, such as a test set. Repeatable.",
        (),
    )
    vocab_size: int | None = option(
        "The most pieces that the vocabulary may have: 16000. With --base_model, trim that "
        "model's to the pieces that the posts use.",
        None,
        minimum=1,
        maximum=2_000_000,
    )
    reserved_tokens: int | None = option(
        "How many of those to leave free, as [UNUSED_n]. One in 200 by default.", None, minimum=0
    )
    tokenizer: str | None = option(
        "Use this tokenizer instead of learning one: a vocab.txt, a SentencePiece .model, a "
        "tokenizer.json, a name on the Hugging Face hub, or char.",
        None,
    )
    mask_token: str | None = option("That tokenizer's mask, if not [MASK] or <mask>.", None)
    new_tokens: int | None = option(
        "How many of that tokenizer's [unused] slots may go to placeholders and emoji that it "
        "lacks. All with --profile=social, else none.",
        None,
        minimum=0,
    )

    @property
    def is_likely_to_learn_a_lexicon(self) -> bool:
        """As far as the flags tell, before any file is opened."""
        given = self.append or self.preprocessing or self.base_model or self.tokenizer
        return self.profile in (None, "social", "alberto") and not (given or self.check)
