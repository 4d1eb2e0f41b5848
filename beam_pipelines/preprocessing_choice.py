"""What --preprocessing and --base_model decide, for prepare and the stream alike."""

from dataclasses import replace
from typing import TypeVar

from beam_pipelines.core.files import Folder
from beam_pipelines.core.languages.choice import main_language
from beam_pipelines.core.store.dataset import Dataset
from beam_pipelines.core.text.hub import is_hub_name
from beam_pipelines.core.text.lexicon import Lexicon
from beam_pipelines.core.text.new_tokens import free_slots, with_new_tokens
from beam_pipelines.core.text.patterns import PLACEHOLDERS
from beam_pipelines.core.text.preprocessing import FOLDER, Preprocessing
from beam_pipelines.core.text.tokenizer import Tokenizer
from beam_pipelines.core.text.tokenizer_import import model_files, tokenizer_in
from beam_pipelines.core.text.tokenizer_trimming import original_ids
from beam_pipelines.dataset_flags import DatasetOptions
from beam_pipelines.errors import UserError
from beam_pipelines.flag_settings import normalizer_settings, wanted_languages

OptionsT = TypeVar("OptionsT", bound=DatasetOptions)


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
