"""Settles a run's normalizer and tokenizer, from its flags and the folders that they name."""

import functools
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hub import is_hub_name
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.languages import main_language
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.normalizers.patterns import PLACEHOLDERS
from beam_pipelines.core.options.flags import DatasetOptions, PrepareOptions
from beam_pipelines.core.options.settings import normalizer_settings, wanted_languages
from beam_pipelines.core.preprocessing import FOLDER, Preprocessing
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.core.tokenizers.building import from_alphabet
from beam_pipelines.core.tokenizers.learning import learn_tokenizer
from beam_pipelines.core.tokenizers.loading import (
    import_tokenizer,
    model_files,
    names_a_file,
    tokenizer_in,
)
from beam_pipelines.core.tokenizers.term_counts import WordCounts
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer, is_reserved
from beam_pipelines.core.tokenizers.trimming import (
    free_slots,
    original_ids,
    trimmed,
    with_new_tokens,
)
from beam_pipelines.errors import UserError

OptionsT = TypeVar("OptionsT", bound=DatasetOptions)


CHARACTERS = "char"
VOCAB_SIZE = 16_000

Count = Callable[[bool], WordCounts]  # Reads the corpus: by character if True, else by word.


def whole_preprocessing(options: DatasetOptions, continued: Dataset | None) -> Preprocessing | None:
    """For a command that has no corpus to learn from. None if no flag or dataset gives one."""
    given, tokenizer = given_preprocessing(options, continued)
    if given or tokenizer is None:
        return given
    language = options.language or main_language([], wanted_languages(options))
    settings = normalizer_settings(replace(suited_to(tokenizer, options), language=language))
    lexicon = Lexicon.build(settings.language, ()) if settings.splits_hashtags else Lexicon()
    if settings.profile == "social" and (slots := len(free_slots(tokenizer))):
        tokenizer = with_new_tokens(tokenizer, settings.placeholders, {}, slots)
    return Preprocessing(settings, lexicon, tokenizer, base_model=published_name(options))


def given_preprocessing(
    options: DatasetOptions, continued: Dataset | None
) -> tuple[Preprocessing | None, Tokenizer | None]:
    """That of the dataset being continued, with which the flags must agree; or that of the folder
    which they name. Then the tokenizer of a --base_model that has no preprocessing of its own."""
    if options.base_model and options.preprocessing:
        raise UserError("--base_model brings its own tokenizer. Leave out --preprocessing.")
    flag, named, tokenizer = f"--preprocessing={options.preprocessing}", None, None
    if options.preprocessing:
        named = Preprocessing.read(Folder.at(options.preprocessing))
    elif options.base_model:
        flag, folder = f"--base_model={options.base_model}", model_files(options.base_model)
        named = Preprocessing.read(folder) if folder.names(FOLDER) else None
        if named is None or named.is_plain:
            named, tokenizer = None, named.tokenizer if named else tokenizer_in(folder)
    if not continued:
        return named, tokenizer
    own = continued.preprocessing()
    is_other_model = tokenizer and original_ids(own.tokenizer, tokenizer) is None
    if is_other_model or (named and named.files != own.files):
        raise UserError(f"{flag} differs from that of {continued.folder.path}. Leave the flag out.")
    return own, None


def suited_to(tokenizer: Tokenizer, options: OptionsT) -> OptionsT:
    """The flags, with the profile and the letter case that a ready-made tokenizer calls for."""
    # With no token for them, the tags of `social` would be a third of a post.
    has_tags = len(set(PLACEHOLDERS) - set(tokenizer.pieces)) <= len(free_slots(tokenizer))
    profile = options.profile or ("social" if has_tags and not options.base_model else "light")
    if options.lowercase is None and profile in ("social", "light"):
        options = replace(options, lowercase=not tokenizer.keeps_case)
    return replace(options, profile=profile)


def published_name(options: DatasetOptions) -> str | None:
    """A path is never stored: it would mean nothing elsewhere, and would end up in exports."""
    return options.base_model if is_hub_name(options.base_model or "") else None


@dataclass(frozen=True)
class Given:
    normalizer: NormalizerSettings
    preprocessing: Preprocessing | None  # These two are None when they are to be learnt.
    tokenizer: Tokenizer | None


def given_by(options: PrepareOptions, continued: Dataset | None) -> Given:
    """What the flags and the dataset being continued have settled. Refuses a contradiction."""
    if options.base_model and options.tokenizer:
        raise UserError("--base_model brings its own tokenizer. Leave out --tokenizer.")
    preprocessing, tokenizer = given_preprocessing(options, continued)
    if options.tokenizer not in (None, CHARACTERS):
        tokenizer = import_tokenizer(str(options.tokenizer), options.mask_token)
    elif options.mask_token:
        raise UserError("--mask_token names a piece of a ready-made --tokenizer. Give that too.")
    source = options.output if continued else options.preprocessing or options.base_model or ""
    if preprocessing:
        own = preprocessing.tokenizer
        wants_characters = options.tokenizer == CHARACTERS and not own.word_starts.all()
        if wants_characters or (tokenizer and original_ids(own, tokenizer) is None):
            raise UserError(
                f"--tokenizer={options.tokenizer} is not that of {source}. Leave the flag out."
            )
        normalizer = normalizer_settings(options, preprocessing.settings, source)
        given = Given(normalizer, preprocessing, own)
    else:
        normalizer = normalizer_settings(suited_to(tokenizer, options) if tokenizer else options)
        given = Given(normalizer, None, tokenizer)
    _check_sizes(options, given, source or str(options.tokenizer))
    return given


def build_preprocessing(
    options: PrepareOptions,
    normalizer: NormalizerSettings,
    lexicon: Lexicon,
    given: Tokenizer | None,
    count: Count,
) -> Preprocessing:
    if options.tokenizer == CHARACTERS:
        tokenizer = from_alphabet(sorted(count(True)))
        if tokenizer.vocab_size > (options.vocab_size or tokenizer.vocab_size):
            raise UserError(f"--tokenizer=char needs --vocab_size={tokenizer.vocab_size}, or none.")
        return Preprocessing(normalizer, lexicon, tokenizer)
    if given is None:
        ceiling = options.vocab_size or VOCAB_SIZE
        reserved = ceiling // 200 if options.reserved_tokens is None else options.reserved_tokens
        words = count(False)
        tokenizer = learn_tokenizer(words, ceiling, reserved, normalizer.placeholders, words.rare)
        return Preprocessing(normalizer, lexicon, tokenizer, ceiling)
    tokenizer = _fitted(options, normalizer, given, functools.cache(count))
    limit = options.vocab_size if options.base_model else None
    return Preprocessing(normalizer, lexicon, tokenizer, limit, published_name(options))


def next_command(
    options: PrepareOptions, preprocessing: Preprocessing, records: RecordSettings
) -> str:
    """It continues the model whose tokenizer the dataset has, if there is one."""
    model = options.base_model or preprocessing.base_model
    name = options.tokenizer or CHARACTERS
    is_named = name != CHARACTERS and not names_a_file(name)
    if is_named and (is_hub_name(name) or Folder.at(name).exists("config.json")):
        model = name
    start = f"--init_checkpoint={model}" if model else f"--model={records.preset}"
    folder = options.output.rstrip("/")
    return shlex.join(["rondine-train", f"--data={folder}", start, f"--model_dir={folder}-model"])


def _fitted(
    options: PrepareOptions, normalizer: NormalizerSettings, tokenizer: Tokenizer, count: Count
) -> Tokenizer:
    most = len(free_slots(tokenizer))
    if options.new_tokens is not None:
        most = min(most, options.new_tokens)
    elif normalizer.profile != "social":
        most = 0
    if most:
        tokenizer = with_new_tokens(tokenizer, normalizer.placeholders, count(False), most)
    if options.vocab_size and options.vocab_size < tokenizer.vocab_size:
        tokenizer = trimmed(tokenizer, count(False), options.vocab_size)
    return tokenizer


def _check_sizes(options: PrepareOptions, given: Given, source: str) -> None:
    tokenizer, fixed = given.tokenizer, given.preprocessing
    may_trim = options.base_model and not fixed
    sizes = {None, tokenizer and tokenizer.vocab_size, fixed and fixed.vocab_ceiling}
    if tokenizer and not may_trim and options.vocab_size not in sizes:
        advice = "" if fixed else " To trim a model's vocabulary, name it with --base_model."
        raise UserError(
            f"--vocab_size={options.vocab_size} differs from the {tokenizer.vocab_size} pieces of "
            f"{source}. Leave the flag out.{advice}"
        )
    free = sum(map(is_reserved, tokenizer.pieces)) if tokenizer else 0
    if (tokenizer or options.tokenizer) and options.reserved_tokens not in (None, free):
        raise UserError(
            f"--reserved_tokens={options.reserved_tokens} differs from the {free} of {source}. "
            "Leave the flag out."
        )
