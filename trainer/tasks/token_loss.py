"""The cross-entropy and accuracy of predicted tokens, whichever family predicts them."""

import math
from abc import abstractmethod
from collections.abc import Callable

import tensorflow as tf

from beam_pipelines.errors import UserError
from trainer.models import cpu
from trainer.models.backend import cpu_has_bfloat16
from trainer.models.layers import Dropout, Tensor
from trainer.models.model import Model
from trainer.training.objective import ROW_WEIGHT, Batch, Mean, Objective
from trainer.training.outcome import Metrics

_LARGEST_EXPONENT = 700  # Beyond it a float overflows.


def weighted_mean(values: Tensor, weights: Tensor) -> Mean:
    return Mean(tf.reduce_sum(values * weights), tf.reduce_sum(weights))


def losses_and_hits(labels: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each label's cross-entropy, and 1 where that label is the likeliest.

    `labels` and both results are […], and `logits` is […, classes].
    """
    shape = labels.shape
    labels, logits = tf.reshape(labels, [-1]), tf.reshape(logits, [-1, logits.shape[-1]])
    if cpu.uses_fast_path(logits):
        if not cpu_has_bfloat16():  # An emulated softmax rounds at every step.
            logits = tf.cast(logits, tf.float32)
        losses, hits = cpu.losses_and_hits(labels, logits)
        return tf.reshape(losses, shape), tf.reshape(hits, shape)
    # The margin is how far the label's logit is below the highest.
    # A maximum is vectorized, and takes a fraction of the time of an argmax.
    margin = tf.stop_gradient(tf.reduce_max(logits, 1) - tf.gather(logits, labels, batch_dims=1))

    @tf.custom_gradient
    def through_softmax(logits: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        probs = tf.nn.softmax(logits)
        label_indices = tf.stack([tf.range(labels.shape[0]), labels], axis=1)
        losses = margin - tf.math.log(tf.reduce_max(probs, 1))
        return losses, lambda upstream: tf.tensor_scatter_nd_sub(
            probs * upstream[:, None], label_indices, upstream
        )

    if tf.__internal__.get_enclosing_xla_context():
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    else:  # Unless XLA fuses it, the stock op is three times slower than a softmax.
        losses = through_softmax(logits)
    return tf.reshape(losses, shape), tf.reshape(tf.cast(margin <= 0, tf.float32), shape)


class NextTokenLoss(Objective):
    """The loss of GPT and BART, in which each position is scored on the token that comes next.

    A batch has `labels`, and `is_target` to say which of them count.
    """

    @abstractmethod
    def logits(self, model: Model, batch: Batch, dropout: Dropout) -> Tensor:
        """Returns float32 [rows, length, vocabulary]."""

    def score(self, model: Model, batch: Batch, dropout: Dropout) -> dict[str, Mean]:
        rows, labels = batch[ROW_WEIGHT], batch["labels"]
        targets = batch["is_target"] * rows[:, None]
        losses, hits = losses_and_hits(labels, self.logits(model, batch, dropout))
        return {
            "loss": weighted_mean(losses, targets),
            "accuracy": weighted_mean(hits, targets),
            "tokens": weighted_mean(tf.reduce_sum(batch["is_target"], axis=1), rows),
        }

    def summarize(self, sums: dict[str, Mean]) -> Metrics:
        metrics = super().summarize(sums)
        if "loss" not in metrics:
            raise UserError("The rows hold no token to predict. Prepare more text.")
        return metrics | {"perplexity": math.exp(min(metrics["loss"], _LARGEST_EXPONENT))}
