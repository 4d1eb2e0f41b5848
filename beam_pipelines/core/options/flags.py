"""The flags of prepare, the stream and normalize. One left as None takes a dataset's value."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from beam_pipelines.core.base.checks import CHECK_HELP
from beam_pipelines.core.options.cli import Options, option


@dataclass(frozen=True, kw_only=True)
class NormalizerOptions(Options):
    """The flags that choose a normalizer, which all three commands have."""

    preprocessing: str | None = option(
        "A dataset or model folder whose normalizer, lexicon and tokenizer are reused.", None
    )
    profile: Literal["social", "light", "alberto", "none"] | None = option(
        "How to normalize: social (the default), light (mask identifiers and leave the rest as "
        "typed), the AlBERTo recipe, or not at all.",
        None,
    )
    language: str | None = option(
        "The language whose word list helps to split hashtags: it, en, … or none. By default, that "
        "of most of the posts.",
        None,
    )
    lowercase: bool | None = option(
        "Lower-case the text. On with --profile=social or alberto.", None
    )
    encoding: str = option("The input's character encoding.", "utf-8")


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(NormalizerOptions):
    """The flags that fix a dataset's settings, which prepare and the stream share."""

    base_model: str | None = option(
        "Make the data for continuing this model, a folder or a name on the Hugging Face hub: with "
        "its tokenizer and letter case, and by default the light profile.",
        None,
    )
    classifier: str | None = option(
        "Label every post with this classifier, into labels/. The dataset keeps a copy of it for "
        "the posts that are added later.",
        None,
    )
    text_field: str | None = option(
        "The text's column (a name, or a number from 1) or JSON key. Found by its usual names "
        "if not given.",
        None,
    )
    time_field: str | None = option(
        "The column or key that says when a post was written. Found by its usual names if not "
        "given; none for no times. Add :dmy or :mdy to say how to read dates such as 01/02/2024.",
        None,
    )
    author_field: str | None = option(
        "The column or key that says who wrote a post. Found by its usual names if not given.", None
    )
    keep_fields: str | None = option(
        "Other columns or keys to keep in corpus/, such as likes,topic. Naming the text's column "
        "keeps the raw text.",
        None,
    )
    text_unit: Literal["line", "paragraph", "file"] | None = option(
        "What one post is in a plain text file. A line, or a file with --layout=continuous.", None
    )
    dedup: Literal["near", "exact", "none"] | None = option(
        "Which duplicates to drop. near (and exact), or none with --profile=none.", None
    )
    min_words: int | None = option("Drop posts with fewer words than this.", None, minimum=0)
    keep_languages: str | None = option(
        "Keep only posts in these languages, such as it,en: by their tags, or else as identified.",
        None,
    )
    drop_retweets: bool | None = option("Drop every retweet, even one of a post not read.", None)
    max_posts_per_author: int | None = option(
        "Keep no more than this many posts of one author, the earliest.", None, minimum=1
    )
    eval_after: str | None = option(
        "Hold out the posts from this date or time on, such as 2025-06-01 (UTC), and no more.",
        None,
    )
    eval_fraction: float | None = option(
        "The share held out for evaluation. 0.05, or less if that is over 10,000 posts.",
        None,
        minimum=0,
        maximum=0.9,
    )
    layout: Literal["packed", "pairs", "continuous"] | None = option(
        "Several whole posts a row (the default), classic sentence pairs, or running text for a "
        "GPT.",
        None,
    )
    max_seq_length: int | None = option("Tokens in a row: 128.", None, minimum=8, maximum=32768)
    long_text: Literal["split", "truncate", "drop"] | None = option(
        "What to do with a text longer than a row. split (the default) loses nothing.", None
    )
    masked_lm_prob: float | None = option(
        "The share of tokens to predict: 0.15.", None, minimum=0.001, maximum=1
    )
    max_predictions_per_seq: int | None = option(
        "The most tokens to predict in a row. By default, what a full row needs.", None, minimum=1
    )
    whole_word_mask: bool | None = option("Mask all the pieces of a word together.", None)
    dupe_factor: int | None = option(
        "How many times to write each post, masked anew: 1. The trainer makes fresh masks anyway.",
        None,
        minimum=1,
    )
    random_seed: int | None = option(
        "Seeds samples, the split, mixing and masks: 12345.", None, minimum=0, maximum=2**63 - 1
    )
    beam_args: Sequence[str] = ()  # These are Beam's own, such as "--runner=DataflowRunner".


@dataclass(frozen=True, kw_only=True)
class _PrepareMainFlags(Options):
    """These flags are a class of their own so that --help lists them first."""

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
class PrepareOptions(DatasetOptions, _PrepareMainFlags):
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
        """True if the flags suggest that a lexicon will be learnt. No file is opened to tell."""
        given = self.append or self.preprocessing or self.base_model or self.tokenizer
        return self.profile in (None, "social", "alberto") and not (given or self.check)


@dataclass(frozen=True, kw_only=True)
class _StreamMainFlags(Options):
    """These flags are a class of their own so that --help lists them first."""

    input: str = option(
        "A folder to watch, local or gs://; projects/P/subscriptions/S; or wss://…, a Bluesky "
        "Jetstream."
    )
    output: str = option(
        "The dataset to continue, or to start with --preprocessing or --base_model."
    )
    commit_seconds: float = option(
        "The longest that a post waits for others to be committed with.", 60, minimum=0.1
    )
    horizon_hours: float = option(
        "How long a streamed post is remembered, to drop its duplicates.",
        168,
        minimum=0.0001,
        maximum=1_000_000,
    )
    settle_seconds: float = option(
        "How long a local file must stay unchanged before it is read.", 2, minimum=0
    )
    port: int | None = option(
        "Serve /healthz and /metrics on this port of 127.0.0.1.", None, minimum=1, maximum=65535
    )
    cache_dir: str | None = option(
        "Where to keep the index of what has been seen: ~/.cache/rondine.", None
    )
    check: bool = option(CHECK_HELP, False)


@dataclass(frozen=True, kw_only=True)
class StreamOptions(DatasetOptions, _StreamMainFlags):
    """Adds posts to a dataset as they arrive: normalized, deduplicated, tokenized and masked.

    rondine-stream --input=inbox/ --output=data

    It runs on this machine until stopped, or on Dataflow with --runner=DataflowRunner.
    """

    @property
    def reads_subscription(self) -> bool:
        return bool(re.fullmatch(r"projects/[^/]+/subscriptions/[^/]+", self.input))

    @property
    def reads_jetstream(self) -> bool:
        return self.input.strip().lower().startswith(("ws://", "wss://"))

    @property
    def horizon_seconds(self) -> float:
        return self.horizon_hours * 3600
