"""The published models that the page suggests, by their names on the Hugging Face hub."""

import functools
import os
import re

from beam_pipelines.core.base import hub
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.tokenizers.loading import SMALL_FILES
from trainer.web.folders import OWN_NAMES, Folders

GPT2 = "openai-community/gpt2"
_FOR_LABELS = {
    "FacebookAI/xlm-roberta-base": "multilingual, 278M",
    "FacebookAI/roberta-base": "English, 125M",
    "answerdotai/ModernBERT-base": "English, 150M",
    "distilbert/distilbert-base-uncased": "English, 66M",
    "google/bert_uncased_L-2_H-128_A-2": "English, 4M, for a quick try",
    "google-bert/bert-base-uncased": "English, 110M",
    "google-bert/bert-base-multilingual-cased": "multilingual, 178M",
    "facebook/bart-base": "rewrites English, 139M",
}
_GPTS = {
    "distilbert/distilgpt2": "writes English, 82M",
    GPT2: "writes English, 124M",
    f"{GPT2}-medium": "writes English, 355M",
    f"{GPT2}-large": "writes English, 774M",
    f"{GPT2}-xl": "writes English, 1.5B",
}
FOR_LABELS = [(f"{name} · {about}", name) for name, about in _FOR_LABELS.items()]
ALL = FOR_LABELS + [(f"{name} · {about}", name) for name, about in _GPTS.items()]

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.-]*)?")


def is_hub_name(name: str, folders: Folders) -> bool:
    """owner/model, unless the commands would find a folder of that name first."""
    owner = name.partition("/")[0]
    is_local = owner in OWN_NAMES or os.path.lexists(folders.workdir / owner)
    return bool(_HUB_NAME.fullmatch(name)) and not is_local


@functools.cache
def small_files(name: str) -> Folder:
    """All but the weights, which the job downloads."""
    return hub.download(name, SMALL_FILES)
