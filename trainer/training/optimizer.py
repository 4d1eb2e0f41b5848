"""AdamW with clipping and loss scaling. Every replica applies the same update to its own copy."""

from collections.abc import Collection

import tensorflow as tf

from trainer.families.weights import Arrays
from trainer.models.layers import Tensor
from trainer.models.model import Model
from trainer.training.options import RunOptions

_FIRST_LOSS_SCALE = 64.0  # Small, because it multiplies a summed loss and not a mean.
_STEPS_TO_DOUBLE_LOSS_SCALE = 1000


class AdamW:
    """The optimizer of one model. It must be created in the strategy's scope."""

    def __init__(self, model: Model, options: RunOptions, frozen: Collection[str] = ()) -> None:
        self.weights = {name: x.value for name, x in model.weights().items() if name not in frozen}
        self._options = options
        self._state = {
            f"{moment}.{name}": tf.Variable(tf.zeros(variable.shape), trainable=False)
            for name, variable in self.weights.items()
            for moment in ("mean", "square")
        }
        self._state["loss_scale"] = tf.Variable(_FIRST_LOSS_SCALE, trainable=False)
        self._state["steps_since_overflow"] = tf.Variable(0.0, trainable=False)
        self.scales_loss = model.dtype == "float16"

    def arrays(self) -> Arrays:
        """Returns Adam's two moments of each weight, and the state of loss scaling."""
        return {name: variable.numpy() for name, variable in self._state.items()}

    def assign(self, arrays: Arrays) -> None:
        for name, variable in self._state.items():
            if name in arrays:  # A weight that was frozen has no moments yet.
                variable.assign(arrays[name])

    def loss_scale(self) -> Tensor:
        """Returns the loss's multiplier, which keeps small float16 gradients from vanishing."""
        return tf.identity(self._state["loss_scale"]) if self.scales_loss else tf.constant(1.0)

    def apply(
        self, gradient_sums: dict[str, Tensor], loss_denominator: Tensor, rate: Tensor, step: Tensor
    ) -> Tensor:
        """Updates the weights from a whole batch's summed gradients, and returns the mean's norm.

        `step` counts from 1. With loss scaling, an update whose gradients overflowed is left out.
        """
        to_mean = tf.math.divide_no_nan(1.0, loss_denominator * self.loss_scale())
        norm = tf.linalg.global_norm(list(gradient_sums.values())) * to_mean
        # Without this dependency, weights would decay even in a step whose batch failed to arrive.
        with tf.control_dependencies([norm]):
            rate = tf.identity(rate)
        limit = self._options.clip_norm
        factor = to_mean * (limit / tf.maximum(norm, limit) if limit else 1.0)

        def update() -> Tensor:
            gradients = {name: total * factor for name, total in gradient_sums.items()}
            self._update(gradients, rate, step)
            return norm

        if not self.scales_loss:
            return update()
        finite = tf.math.is_finite(norm)
        self._adapt_loss_scale(finite)
        return tf.cond(finite, update, lambda: tf.constant(0.0))

    def _update(self, gradients: dict[str, Tensor], rate: Tensor, step: Tensor) -> None:
        options = self._options
        beta1_power = options.adam_beta1 ** tf.cast(step, tf.float32)
        beta2_power = options.adam_beta2 ** tf.cast(step, tf.float32)
        # The fused op adds epsilon before its bias correction; the published algorithm, after.
        epsilon = options.adam_epsilon * tf.sqrt(1 - beta2_power)
        for name, gradient in gradients.items():
            variable = self.weights[name]
            if options.weight_decay and variable.shape.rank > 1:
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=variable.handle, alpha=rate * options.weight_decay, delta=variable
                )
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=self._state[f"mean.{name}"].handle,
                v=self._state[f"square.{name}"].handle,
                beta1_power=beta1_power,
                beta2_power=beta2_power,
                lr=rate,
                beta1=options.adam_beta1,
                beta2=options.adam_beta2,
                epsilon=epsilon,
                grad=gradient,
            )

    def _adapt_loss_scale(self, finite: Tensor) -> None:
        """Halves the scale after an overflow, and doubles it after a long run without one."""
        scale, streak = self._state["loss_scale"], self._state["steps_since_overflow"]
        steps = tf.where(finite, streak + 1, 0.0)
        due = tf.equal(steps % _STEPS_TO_DOUBLE_LOSS_SCALE, 0)
        change = tf.where(finite, tf.where(due, 2.0, 1.0), 0.5)
        tf.raw_ops.AssignVariableOp(resource=scale.handle, value=scale * change)
        tf.raw_ops.AssignVariableOp(resource=streak.handle, value=steps)
