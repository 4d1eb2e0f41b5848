"""Turns flags into settings. A flag that differs from what a folder has fixed is refused."""

import math
from collections.abc import Mapping
from dataclasses import asdict, fields
from datetime import UTC, datetime
from typing import Any

from beam_pipelines.core.languages import code_of
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.options.flags import DatasetOptions
from beam_pipelines.core.reading.posts import Fields, ReadSettings
from beam_pipelines.core.records.schema import Layout, RecordSettings
from beam_pipelines.core.settings import Settings
from beam_pipelines.errors import UserError

# Without --eval_fraction, this share is held out, but no more than so many posts.
_EVAL_FRACTION = 0.05
MAX_EVAL_POSTS = 10_000


def dataset_settings(
    options: DatasetOptions,
    normalizer: NormalizerSettings,
    can_mask: bool = True,
    fixed: Settings | None = None,
    folder: str = "",
) -> Settings:
    """Returns the settings of a new dataset, or the `fixed` ones of the dataset in `folder`.

    A flag that differs from those is refused. `can_mask` says whether the tokenizer has a mask
    token, without which the default layout is continuous.
    """
    given = {name: value for name, value in vars(options).items() if value is not None}
    if options.keep_languages is not None:
        given["keep_languages"] = wanted_languages(options)
    if options.eval_after is not None:
        given["eval_after"] = _utc_timestamp(options.eval_after)
        if options.eval_fraction is not None:
            raise UserError("Choose one of --eval_after and --eval_fraction.")
    if options.keep_fields is not None:
        kept = (name.strip() for name in options.keep_fields.split(","))
        given["keep_fields"] = tuple(dict.fromkeys(filter(None, kept)))
    if fixed:
        stored = asdict(fixed) | asdict(fixed.records) | {"keep_fields": fixed.fields.keep}
        # Each increment may choose its --text_unit, and `settle_classifier` compares classifiers.
        refuse_differences(given | {"text_unit": None, "classifier": None}, stored, folder)
        return fixed

    # The input is taken for running text only if that layout was asked for, not if it was forced.
    running_text = options.layout == "continuous"
    layout: Layout = given.setdefault("layout", "packed" if can_mask else "continuous")
    if layout == "pairs" and not can_mask:
        raise UserError("--layout=pairs needs a mask token. Name one with --mask_token.")
    length = given.get("max_seq_length", RecordSettings.max_seq_length)
    share = given.get("masked_lm_prob", RecordSettings.masked_lm_prob)
    given.setdefault("max_predictions_per_seq", math.ceil(length * share))
    if given["max_predictions_per_seq"] > length:
        raise UserError(f"--max_predictions_per_seq cannot exceed --max_seq_length={length}.")
    names = [field.name for field in fields(RecordSettings)]
    return Settings(
        RecordSettings(**{name: given[name] for name in names if name in given}),
        dedup=given.get("dedup", "none" if normalizer.profile == "none" else "near"),
        eval_fraction=given.get("eval_fraction", _EVAL_FRACTION),
        min_words=given.get("min_words", 0),
        keep_languages=given.get("keep_languages", ()),
        text_unit=options.text_unit or ("file" if running_text else "line"),
        keep_line_breaks=running_text and normalizer.profile == "none",
        fields=Fields(
            options.text_field,
            options.time_field,
            options.author_field,
            given.get("keep_fields", ()),
        ),
        eval_after=given.get("eval_after"),
        max_posts_per_author=given.get("max_posts_per_author", 0),
        drop_retweets=given.get("drop_retweets", False),
    )


def wanted_languages(options: DatasetOptions) -> tuple[str, ...]:
    """Returns the ISO 639 codes of --keep_languages, sorted. It may list codes, tags or names."""
    parts = (options.keep_languages or "").split(",")
    tags = [tag for part in parts for tag in ([part] if code_of(part) else part.split())]
    codes = {tag: code_of(tag) for tag in tags}
    unknown = [tag for tag, code in codes.items() if not code]
    if unknown:
        raise UserError(
            f"--keep_languages: {unknown[0]} names no language. Give ISO 639 codes, such as it,en."
        )
    return tuple(sorted(set(filter(None, codes.values()))))


def read_settings(options: DatasetOptions, settings: Settings) -> ReadSettings:
    """Returns how to read this increment: by its flags, or else by the dataset's settings."""
    unit = options.text_unit or settings.text_unit
    stored = settings.fields  # These hold unless a flag names others for this increment.
    chosen = Fields(
        options.text_field or stored.text,
        options.time_field or stored.time,
        options.author_field or stored.author,
        stored.keep,
    )
    unnamed = (name for name in ("text", "time", "author") if not vars(options)[f"{name}_field"])
    remembered = tuple(name for name in unnamed if vars(stored)[name])
    return ReadSettings(
        chosen, options.encoding, unit, settings.keep_line_breaks, remembered=remembered
    )


def _utc_timestamp(text: str) -> str:
    """Returns the value of --eval_after as an ISO time in UTC, which is also the default zone."""
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise UserError(
            f"--eval_after={text} must be a date such as 2025-06-01, or a time such as "
            "2025-06-01T18:30+02:00."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat()


def refuse_differences(given: Mapping[str, Any], fixed: Mapping[str, Any], folder: str) -> None:
    """Refuses a flag whose value differs from the one with which `folder` was made."""
    for name, value in fixed.items():
        if given.get(name) not in (None, value):
            raise UserError(
                f"--{name}={_as_flag(given[name])} differs from {folder}, which was made with "
                f"--{name}={_as_flag(value)}. Leave the flag out."
            )


def _as_flag(value: object) -> str:
    return ",".join(value) if isinstance(value, tuple) else str(value).lower()
