"""Comes by a run's tokenizer: learnt, spelt from characters, or given and fitted to the posts."""

import functools
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from beam_pipelines.batch.options import PrepareOptions
from beam_pipelines.core.files import Folder
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.core.store.dataset import Dataset
from beam_pipelines.core.text.hub import is_hub_name
from beam_pipelines.core.text.lexicon import Lexicon
from beam_pipelines.core.text.new_tokens import free_slots, with_new_tokens
from beam_pipelines.core.text.normalizer import NormalizerSettings
from beam_pipelines.core.text.preprocessing import Preprocessing
from beam_pipelines.core.text.term_counts import WordCounts
from beam_pipelines.core.text.tokenizer import Tokenizer, is_reserved
from beam_pipelines.core.text.tokenizer_files import from_alphabet
from beam_pipelines.core.text.tokenizer_import import import_tokenizer, names_a_file
from beam_pipelines.core.text.tokenizer_trimming import original_ids, trimmed
from beam_pipelines.core.text.vocabulary import learn_tokenizer
from beam_pipelines.errors import UserError
from beam_pipelines.flag_settings import normalizer_settings
from beam_pipelines.preprocessing_choice import given_preprocessing, published_name, suited_to

CHARACTERS = "char"
VOCAB_SIZE = 16_000

Count = Callable[[bool], WordCounts]  # Reads the corpus: by character if True, else by word.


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
