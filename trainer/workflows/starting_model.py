"""What fine-tuning takes from the model that it starts from, besides its weights.

Its embeddings give a baseline and, for a model that was made to embed, the head's first weights.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from beam_pipelines.core.base.console import say
from beam_pipelines.errors import UserError
from trainer.exchange.opening import open_pretrained
from trainer.labels.baseline import Embed, linear_probe
from trainer.labels.calibration import TrainingLabels
from trainer.labels.table import LabelledTable
from trainer.labels.targets import has_label
from trainer.model_folder.mean_pooling import head_inputs
from trainer.model_folder.pretrained import Pretrained
from trainer.prediction.embedder import EmbeddingPredictor
from trainer.training.start import Start

# Texts are embedded only if that is cheap: up to 5,000 of them at a width of 384.
_MOST_EMBEDDING_WORK = 5000 * 384**2


def open_origin(start: Start) -> Pretrained | None:
    """Opens the --init_checkpoint that the run began with, if it had one."""
    if not start.origin:
        return None
    source = open_pretrained(start.origin).with_labels(start.config.label_columns)
    return source.with_preprocessing(start.preprocessing)


def starting_embeddings(start: Start, texts: list[str]) -> Embed | None:
    """Embeds the texts with the starting model, if there is one and that is cheap."""
    if len(texts) * start.config.width**2 > _MOST_EMBEDDING_WORK:
        return None
    try:
        source = open_origin(start)
        if not source:
            return None
        vectors = EmbeddingPredictor(source.with_labels(())).predict(texts).values
    except UserError as error:  # It may have been moved since the run began.
        say(f"There is no embedding baseline. {error}")
        return None
    vector_of = dict(zip(texts, vectors, strict=True))

    def embed(texts: Sequence[str]) -> np.ndarray:
        return np.array([vector_of[text] for text in texts])

    return embed


def with_fitted_head(
    source: Pretrained, train: LabelledTable, embed: Embed, class_weights: str
) -> Pretrained:
    """Starts the head of a mean-pooling BERT as a linear model of its embeddings.

    A few dozen updates hardly move a random head, so they would bend the encoder to fit that.
    """
    inputs = head_inputs(source, embed(train.texts))
    if inputs is None:
        return source
    mean = inputs.mean(axis=0)
    spread = np.linalg.norm(inputs - mean, axis=1).mean() or 1
    kernels, biases = [], []
    columns = source.config.label_columns
    for column, targets in zip(columns, train.targets(columns), strict=True):
        labels, known = TrainingLabels.of(column, targets, class_weights), has_label(targets)
        kernel, bias = linear_probe(column, (inputs[known] - mean) / spread, targets[known])
        kernel, bias = kernel / (spread * labels.std), (bias - labels.mean) / labels.std
        kernels.append(kernel)
        biases.append(bias + labels.constant_logits - mean @ kernel)  # The probe is balanced.
    head = {
        "classifier.kernel": np.hstack(kernels).astype(np.float32),
        "classifier.bias": np.hstack(biases).astype(np.float32),
    }
    return replace(source, read_weights=lambda: source.read_weights() | head)
