"""Settles a command's normalizer, lexicon and tokenizer, and which of them are still to be learnt.

Every command, and the page's preview, calls `settle_preprocessing`. So the same flags give the same
preprocessing everywhere, and the same contradictions are refused.
"""

import functools
import shlex
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Self

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hub import is_hub_name
from beam_pipelines.core.base.json_files import read_json
from beam_pipelines.core.languages import main_language
from beam_pipelines.core.lexicons import build_lexicon, check_language
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import Normalizer, NormalizerSettings
from beam_pipelines.core.normalizers.patterns import PLACEHOLDERS
from beam_pipelines.core.options.flags import (
    NormalizerOptions,
    PrepareOptions,
    StreamOptions,
)
from beam_pipelines.core.options.settings import refuse_differences, wanted_languages
from beam_pipelines.core.preprocessing import PREPROCESSING_FOLDER, Preprocessing, make_normalizer
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.core.tokenizers.building import from_alphabet
from beam_pipelines.core.tokenizers.learning import learn_tokenizer
from beam_pipelines.core.tokenizers.loading import (
    load_tokenizer,
    load_tokenizer_in,
    names_a_file,
    open_model_files,
)
from beam_pipelines.core.tokenizers.term_counts import WordCounts
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer, is_reserved
from beam_pipelines.core.tokenizers.trimming import (
    fill_free_slots,
    free_slots,
    original_ids,
    trim_vocabulary,
)
from beam_pipelines.errors import UserError

if TYPE_CHECKING:  # rondine-normalize has no dataset, and starts sooner without this.
    from beam_pipelines.core.dataset.dataset import Dataset

# The values of `model_type` for which the trainer has a family.
TRAINABLE_MODEL_TYPES = (
    *("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "modernbert"),
    *("bart", "gpt2"),
)

_MODEL_CONFIG = "config.json"
_CHARACTER_TOKENIZER = "char"
_DEFAULT_VOCAB_SIZE = 16_000
_PIECES_PER_RESERVED_TOKEN = 200

# Counts the normalized corpus: its characters if it is given True, and otherwise its words.
CountCorpus = Callable[[bool], WordCounts]


@dataclass(frozen=True)
class TokenizerFlags:
    """The flags that choose and size a tokenizer. Those that a command lacks are None."""

    preprocessing: str | None
    base_model: str | None
    tokenizer: str | None
    mask_token: str | None
    vocab_size: int | None
    reserved_tokens: int | None
    new_tokens: int | None

    @classmethod
    def from_options(cls, options: NormalizerOptions) -> Self:
        return cls(**{field.name: getattr(options, field.name, None) for field in fields(cls)})


@dataclass(frozen=True)
class PreprocessingPlan:
    """What is settled of a preprocessing before any post is read, and how to make the rest."""

    normalizer: NormalizerSettings
    reused: Preprocessing | None  # A dataset's or a model's. With one, nothing is left to learn.
    tokenizer: Tokenizer | None  # The reused or ready-made one. None if it is to be learnt.
    finds_language: bool  # If so, `normalizer.language` stands in until `with_language` is called.
    flags: TokenizerFlags

    @property
    def learns_lexicon(self) -> bool:
        return self.reused is None and self.normalizer.splits_hashtags

    @property
    def can_mask(self) -> bool:
        """True if the tokenizer will have a mask token, as every learnt one does."""
        return self.tokenizer is None or self.tokenizer.special.mask is not None

    def with_language(self, language: str) -> Self:
        """Returns the plan for posts that were found to be in `language`."""
        normalizer = replace(self.normalizer, language=language)
        return replace(self, normalizer=normalizer, finds_language=False)

    def build(self, lexicon: Lexicon, count: CountCorpus) -> Preprocessing:
        """Returns the whole preprocessing. The tokenizer is learnt, or fitted to the corpus."""
        if self.reused:
            return self.reused
        flags = self.flags
        if flags.tokenizer == _CHARACTER_TOKENIZER:
            return Preprocessing(self.normalizer, lexicon, self._character_tokenizer(count))
        if self.tokenizer is None:
            ceiling = flags.vocab_size or _DEFAULT_VOCAB_SIZE
            tokenizer = self._learn_tokenizer(count(False), ceiling)
            return Preprocessing(self.normalizer, lexicon, tokenizer, vocab_ceiling=ceiling)
        return Preprocessing(
            self.normalizer,
            lexicon,
            self._fit_tokenizer(self.tokenizer, functools.cache(count)),
            vocab_ceiling=flags.vocab_size if flags.base_model else None,
            # A path is never stored: it would mean nothing elsewhere, and would end up in exports.
            base_model=flags.base_model if is_hub_name(flags.base_model or "") else None,
        )

    def build_without_corpus(self) -> Preprocessing | None:
        """Returns the whole preprocessing, or None if its tokenizer would have to be learnt."""
        if self.tokenizer is None:
            return None
        return self.reused or self.build(_prior_lexicon(self.normalizer), lambda _: WordCounts(()))

    def normalizer_without_corpus(self) -> Normalizer:
        """Returns the reused normalizer, or one whose lexicon is only the language's word list."""
        if self.reused:
            return self.reused.normalize
        return make_normalizer(self.normalizer, _prior_lexicon(self.normalizer))

    def _character_tokenizer(self, count: CountCorpus) -> Tokenizer:
        tokenizer = from_alphabet(sorted(count(True)))
        if self.flags.vocab_size and tokenizer.vocab_size > self.flags.vocab_size:
            raise UserError(f"--tokenizer=char needs --vocab_size={tokenizer.vocab_size}, or none.")
        return tokenizer

    def _learn_tokenizer(self, words: WordCounts, vocab_size: int) -> Tokenizer:
        reserved = self.flags.reserved_tokens
        if reserved is None:
            reserved = vocab_size // _PIECES_PER_RESERVED_TOKEN
        placeholders = self.normalizer.placeholders
        return learn_tokenizer(words, vocab_size, reserved, placeholders, rare=words.rare)

    def _fit_tokenizer(self, tokenizer: Tokenizer, count: CountCorpus) -> Tokenizer:
        """Fills a ready-made tokenizer's reserved slots and trims it, as far as the flags ask."""
        flags, normalizer = self.flags, self.normalizer
        slots = len(free_slots(tokenizer))
        if flags.new_tokens is not None:
            slots = min(slots, flags.new_tokens)
        elif normalizer.profile != "social":
            slots = 0
        if slots:
            tokenizer = fill_free_slots(tokenizer, normalizer.placeholders, count(False), slots)
        if flags.vocab_size and flags.vocab_size < tokenizer.vocab_size:
            tokenizer = trim_vocabulary(tokenizer, count(False), flags.vocab_size)
        return tokenizer


def settle_preprocessing(
    options: NormalizerOptions, dataset: "Dataset | None" = None
) -> PreprocessingPlan:
    """Returns what any command's flags settle, together with the `dataset` that it continues.

    The preprocessing of that dataset comes first, and then that of a folder that a flag names. A
    flag that contradicts either is refused. Otherwise the flags decide, and a ready-made tokenizer
    gives the defaults that suit it.
    """
    flags = TokenizerFlags.from_options(options)
    reused, tokenizer = _open_named_folder(flags, is_new=dataset is None)
    source = flags.preprocessing or flags.base_model or ""  # As the user typed it, for messages.
    if dataset:
        stored = dataset.preprocessing()
        is_other_model = tokenizer and original_ids(stored.tokenizer, tokenizer) is None
        if is_other_model or (reused and reused.files != stored.files):
            flag = "base_model" if flags.base_model else "preprocessing"
            raise UserError(
                f"--{flag}={source} differs from that of {dataset.folder.path}. Leave the flag out."
            )
        reused, tokenizer = stored, None
        source = getattr(options, "output", dataset.folder.path)

    if flags.tokenizer is not None and flags.tokenizer != _CHARACTER_TOKENIZER:
        tokenizer = load_tokenizer(flags.tokenizer, flags.mask_token)
    elif flags.mask_token:
        raise UserError("--mask_token names a piece of a ready-made --tokenizer. Give that too.")

    if reused:
        _check_tokenizer_flag(flags, tokenizer, reused.tokenizer, source)
        language = options.language and options.language.lower()
        refuse_differences(vars(options) | {"language": language}, vars(reused.settings), source)
        normalizer, tokenizer = reused.settings, reused.tokenizer
    elif tokenizer:
        if isinstance(options, StreamOptions) and not options.language:
            # A stream has no posts to look at yet, so only --keep_languages can tell.
            options = replace(options, language=main_language([], wanted_languages(options)))
        normalizer = normalizer_settings(_with_defaults_for(tokenizer, options, flags))
    else:
        normalizer = normalizer_settings(options)

    finds_language = not (options.language or reused or normalizer.profile == "none")
    plan = PreprocessingPlan(normalizer, reused, tokenizer, finds_language, flags)
    _check_sizes(plan, source or str(flags.tokenizer))
    return plan


def normalizer_settings(options: NormalizerOptions) -> NormalizerSettings:
    """Returns the settings that the flags alone give. It opens no folder that they name."""
    profile = options.profile or NormalizerSettings.profile
    if profile == "alberto" and options.lowercase is False:
        raise UserError("--profile=alberto always lower-cases. Use --profile=social instead.")
    language = NormalizerSettings.language
    if options.language:
        language = options.language.lower()
        check_language(language)
    lowercase = profile not in ("light", "none") if options.lowercase is None else options.lowercase
    return NormalizerSettings(profile, language, lowercase)


def next_command(
    options: PrepareOptions, preprocessing: Preprocessing, records: RecordSettings
) -> str:
    """Returns a rondine-train command that continues the tokenizer's model, if it has one."""
    model = options.base_model or preprocessing.base_model
    name = options.tokenizer or _CHARACTER_TOKENIZER
    may_be_model = name != _CHARACTER_TOKENIZER and not names_a_file(name)
    if may_be_model:
        files = open_model_files(name)
        if files.exists(_MODEL_CONFIG) and not _untrainable_type(files):
            model = name
    start = f"--init_checkpoint={model}" if model else f"--model={records.preset}"
    folder = options.output.rstrip("/")
    return shlex.join(["rondine-train", f"--data={folder}", start, f"--model_dir={folder}-model"])


def _open_named_folder(
    flags: TokenizerFlags, is_new: bool
) -> tuple[Preprocessing | None, Tokenizer | None]:
    """Returns the preprocessing that --preprocessing or --base_model names.

    A base model that was made elsewhere has none, and then its tokenizer is returned instead. If
    the dataset `is_new`, a model that cannot be trained is refused.
    """
    if flags.base_model and flags.tokenizer:
        raise UserError("--base_model brings its own tokenizer. Leave out --tokenizer.")
    if flags.base_model and flags.preprocessing:
        raise UserError("--base_model brings its own tokenizer. Leave out --preprocessing.")
    if flags.preprocessing:
        return Preprocessing.read(Folder.at(flags.preprocessing)), None
    if not flags.base_model:
        return None, None
    folder = open_model_files(flags.base_model)
    if is_new and (model_type := _untrainable_type(folder)):
        raise UserError(
            f"--base_model={flags.base_model} cannot be trained here: its model_type is "
            f"{model_type!r}, and must be one of: {', '.join(TRAINABLE_MODEL_TYPES)}. To use only "
            "its tokenizer, name it with --tokenizer.",
            flag="base_model",
        )
    if not folder.names(PREPROCESSING_FOLDER):
        return None, load_tokenizer_in(folder)
    stored = Preprocessing.read(folder)
    return (None, stored.tokenizer) if stored.is_plain else (stored, None)


def _untrainable_type(folder: Folder) -> str | None:
    """Returns the type of the model in `folder`, if it names one that the trainer lacks."""
    config = read_json(folder, _MODEL_CONFIG) if folder.exists(_MODEL_CONFIG) else {}
    model_type = config.get("model_type")
    return None if model_type in TRAINABLE_MODEL_TYPES else model_type


def _with_defaults_for(
    tokenizer: Tokenizer, options: NormalizerOptions, flags: TokenizerFlags
) -> NormalizerOptions:
    """Returns the options with the profile and the letter case that suit the tokenizer."""
    # Without tokens of their own, the placeholders of `social` would be a third of a post.
    missing = set(PLACEHOLDERS) - set(tokenizer.pieces)
    suits_social = len(missing) <= len(free_slots(tokenizer)) and not flags.base_model
    profile = options.profile or ("social" if suits_social else "light")
    if options.lowercase is None and profile in ("social", "light"):
        options = replace(options, lowercase=not tokenizer.keeps_case)
    return replace(options, profile=profile)


def _prior_lexicon(normalizer: NormalizerSettings) -> Lexicon:
    return build_lexicon(normalizer.language, ()) if normalizer.splits_hashtags else Lexicon()


def _check_tokenizer_flag(
    flags: TokenizerFlags, named: Tokenizer | None, reused: Tokenizer, source: str
) -> None:
    """Refuses a --tokenizer from which the reused tokenizer was not made."""
    if flags.tokenizer == _CHARACTER_TOKENIZER:
        differs = not reused.word_starts.all()
    else:
        differs = named is not None and original_ids(reused, named) is None
    if differs:
        raise UserError(
            f"--tokenizer={flags.tokenizer} is not that of {source}. Leave the flag out."
        )


def _check_sizes(plan: PreprocessingPlan, source: str) -> None:
    """Refuses a --vocab_size or --reserved_tokens that a given tokenizer cannot honour."""
    flags, tokenizer, reused = plan.flags, plan.tokenizer, plan.reused
    may_trim = flags.base_model and not reused
    if tokenizer and flags.vocab_size is not None and not may_trim:
        ceiling = reused.vocab_ceiling if reused else None
        if flags.vocab_size not in (tokenizer.vocab_size, ceiling):
            advice = "" if reused else " To trim a model's vocabulary, name it with --base_model."
            raise UserError(
                f"--vocab_size={flags.vocab_size} differs from the {tokenizer.vocab_size} pieces "
                f"of {source}. Leave the flag out.{advice}"
            )
    if flags.reserved_tokens is not None and (tokenizer or flags.tokenizer):
        reserved = sum(map(is_reserved, tokenizer.pieces)) if tokenizer else 0
        if flags.reserved_tokens != reserved:
            raise UserError(
                f"--reserved_tokens={flags.reserved_tokens} differs from the {reserved} of "
                f"{source}. Leave the flag out."
            )
