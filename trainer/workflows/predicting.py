"""Runs a trained model on some texts or on the rows of a table: the body of rondine-predict.

The readers of tables are imported only for --input, so that one --text is answered at once.
"""

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import orjson

from beam_pipelines.core.base.console import say
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings, Profile
from beam_pipelines.errors import UserError
from trainer.exchange.importing import TWEET_MODEL_NOTE
from trainer.exchange.opening import open_pretrained
from trainer.families import family_of
from trainer.families.config import ModelConfig
from trainer.families.family import DECODER, ENCODER, ENCODER_DECODER, ModelKind
from trainer.families.options import check_flags_apply
from trainer.model_folder.pretrained import Pretrained
from trainer.models.backend import load_tensorflow, use_gpu
from trainer.prediction.classifier import ClassifierPredictor
from trainer.prediction.cross_fitting import CrossFittedPredictor
from trainer.prediction.embedder import EmbeddingPredictor
from trainer.prediction.generation.predictors import BartPredictor, GptPredictor
from trainer.prediction.loaded_model import LoadedModel
from trainer.prediction.mask_filler import FillMaskPredictor
from trainer.prediction.options import ModelOptions, PredictOptions
from trainer.prediction.predictor import OnText, Predictor
from trainer.prediction.results import Result, printable_line, printable_text
from trainer.prediction.student import StudentWithTeacher

if TYPE_CHECKING:
    from trainer.prediction.labelling_input import LabellingInput

_LANGUAGE_MODEL_PREDICTORS: dict[ModelKind, type[Predictor]] = {
    ENCODER: FillMaskPredictor,
    ENCODER_DECODER: BartPredictor,
    DECODER: GptPredictor,
}


def predictor_class(config: ModelConfig) -> type[Predictor]:
    """Returns the predictor for what a model was trained to do. It needs no TensorFlow."""
    if config.is_classifier:
        return ClassifierPredictor
    return _LANGUAGE_MODEL_PREDICTORS[family_of(config).kind]


def load_folder(
    folder: str,
    options: ModelOptions,
    on_text: OnText | None = None,
    normalized_by: NormalizerSettings | None = None,
) -> LoadedModel:
    """Loads a model. `normalized_by` is what its texts will already have been through."""
    source = open_pretrained(folder)
    if options.profile:
        source = _with_profile(source, options.profile)
    elif TWEET_MODEL_NOTE in source.notes:
        say(f"{TWEET_MODEL_NOTE} --profile=none leaves posts as they are.")
    elif normalized_by and normalized_by.profile != "none":
        source = source.with_light_profile()  # That is the profile of a published model's dataset.
    if normalized_by:
        source = for_normalized_texts(source, normalized_by)
    return load_source(source, options, on_text)


def load_source(
    source: Pretrained, options: ModelOptions, on_text: OnText | None = None
) -> LoadedModel:
    """Loads a model that is already open, with the predictor that it and the options call for."""
    flags = {kind: predictor.flags for kind, predictor in _LANGUAGE_MODEL_PREDICTORS.items()}
    check_flags_apply(options, flags, source.config)
    if options.teacher:
        return LoadedModel(StudentWithTeacher(source, options, on_text))
    if options.cross_fitted:
        if options.embed:
            raise UserError("--cross_fitted gives labels, and not embeddings. Leave out --embed.")
        return LoadedModel(CrossFittedPredictor(source, options, on_text))
    predictor = EmbeddingPredictor if options.embed else predictor_class(source.config)
    if options.precision not in predictor.precisions:
        raise UserError(
            f"--precision={options.precision} is for classifiers and for --embed. Remove it.",
            flag="precision",
        )
    if predictor not in (ClassifierPredictor, EmbeddingPredictor):
        load_tensorflow()
        use_gpu(options.device)
    return LoadedModel(predictor(source, options, on_text))


def _with_profile(source: Pretrained, profile: Profile) -> Pretrained:
    """Gives a published model this profile. One that was trained here must keep its own."""
    settings = source.preprocessing.settings
    if profile != settings.profile and (source.state.step or settings.splits_hashtags):
        raise UserError(
            f"{source.name} was trained with the {settings.profile} profile, and would misread "
            "other text. --profile is for published models: remove it.",
            flag="profile",
        )
    settings = replace(settings, profile=profile)
    return replace(source, preprocessing=replace(source.preprocessing, settings=settings))


def for_normalized_texts(source: Pretrained, applied: NormalizerSettings) -> Pretrained:
    """Fits a model to a dataset's corpus, which keeps only normalized texts, or refuses it.

    Texts that have been through the model's own profile are not normalized again.
    """
    preprocessing = source.preprocessing
    own = preprocessing.settings
    has_lost_case = applied.lowercase and not own.lowercase and preprocessing.tokenizer.keeps_case
    if applied.profile == "none" and not has_lost_case:
        return source
    # These profiles write tags for capitals, and split hashtags, by their own letter case.
    has_other_case = own.lowercase != applied.lowercase if own.splits_hashtags else has_lost_case
    if applied.profile == own.profile and not has_other_case:
        case_only = NormalizerSettings("none", "none", own.lowercase and not applied.lowercase)
        return replace(source, preprocessing=replace(preprocessing, settings=case_only))
    if applied.profile == own.profile:
        difference = f"are {'lower-cased' if applied.lowercase else 'cased'}, unlike the model's"
    else:
        difference = f"have the {applied.profile} profile, where the model has {own.profile}"
    raise UserError(
        f"The dataset holds only normalized texts, which {difference}. So the answers would "
        "differ from those for the posts. Give the raw posts as --input, or a dataset that was "
        f"prepared with --base_model={shlex.quote(source.name)}.",
        flag="input",
    )


def predict(options: PredictOptions, on_text: OnText | None = None) -> Iterator[Result]:
    """Returns one result for each post, in order, or writes --output and returns none."""
    if options.output is not None:
        _label_table(options, options.output)
        return iter(())
    return (answer.result for answer in _answers(options, on_text) if answer.is_post)


def print_predictions(options: PredictOptions) -> None:
    """Prints the results, as JSON or as plain lines, or writes --output."""
    if options.output is not None:
        _label_table(options, options.output)
        return
    has_warned = False
    for predictor, result, is_post in _answers(options, None if options.json else _print_piece):
        # A GPT says itself where it cuts a prompt.
        if result.truncated and not has_warned and not predictor.continues_text:
            say(f"The model reads only the first {predictor.max_tokens} tokens of a longer text.")
            has_warned = True
        if not options.json:  # Plain lines have no id, so even a row that is no post gets one.
            printed = predictor.printed(result, is_row=options.input is not None)
            if printed is not None:
                print(printed)
        elif is_post:
            print(_as_json(predictor, result), flush=predictor.continues_text)


def _print_piece(piece: str) -> None:
    print(printable_text(piece), end="", flush=True)


def _as_json(predictor: Predictor, result: Result) -> str:
    """A skipped text has null for each key of an answer. Other unset fields are left out."""
    keys = {
        name: value
        for name, value in vars(result).items()
        if value is not None and value is not False
    }
    if result.skipped:
        keys |= dict.fromkeys(predictor.answer_keys)
    return orjson.dumps(keys).decode()


class _Answer(NamedTuple):
    predictor: Predictor
    result: Result
    is_post: bool  # False for a row of --input that could not be read, or is a notice.


def _answers(options: PredictOptions, on_text: OnText | None) -> Iterator[_Answer]:
    if options.text:
        model = _load_and_say(options, on_text)
        for text in options.text:
            yield _Answer(model.predictor, model.predict_one(text), is_post=True)
        return
    with _load_for_input(options, on_text) as (model, posts):
        yield from _answers_for_rows(model, posts)


def _answers_for_rows(model: LoadedModel, posts: "LabellingInput") -> Iterator[_Answer]:
    from trainer.prediction import labelling

    for batch, predictions in labelling.predict_rows(model, posts):
        rows = batch.rows.to_pydict()
        results = model.predictor.results(rows["text"], predictions)
        for index, result in enumerate(results):
            if result.skipped:
                say(
                    printable_line(
                        f"Skipped {rows['file'][index]}:{rows['position'][index]}: {result.why}"
                    )
                )
            is_post = rows["reason"][index] is None
            yield _Answer(model.predictor, replace(result, id=rows["id"][index]), is_post)


def _label_table(options: PredictOptions, output: str) -> None:
    from trainer.prediction import labelling

    with _load_for_input(options, on_text=None) as (model, posts):
        labelling.write_labelled(model, posts, output, options.overwrite)


@contextlib.contextmanager
def _load_for_input(
    options: PredictOptions, on_text: OnText | None
) -> Iterator[tuple[LoadedModel, "LabellingInput"]]:
    """Loads the model last, so that a bad --input or --output fails at once."""
    from trainer.prediction import labelling
    from trainer.prediction.labelling_input import open_input

    assert options.input is not None
    with open_input(options.input, options.text_field, options.encoding) as posts:
        if options.output is not None:
            labelling.check_output(options.output, posts, options.overwrite)
        _ = posts.table.row_count  # Counting reads every file through.
        if columns := posts.table.describe():
            say(columns)
        yield _load_and_say(options, on_text, posts.normalized_by), posts


def _load_and_say(
    options: PredictOptions, on_text: OnText | None, normalized_by: NormalizerSettings | None = None
) -> LoadedModel:
    model = load_folder(options.model_dir, options, on_text, normalized_by)
    if model.predictor.runs_on:
        say(f"Running on {model.predictor.runs_on}.")
    return model
