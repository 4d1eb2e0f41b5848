"""The compiled training and evaluation steps.

A batch is divided among replicas, a replica's part into micro-batches, and a micro-batch into
lanes. Losses and gradients are summed over all of them and divided only once, in the optimizer.
"""

import contextlib
import functools
import gc
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.ops import gradient_registry

from trainer.models import cpu
from trainer.models.layers import Dropout, Tensor
from trainer.models.model import Model
from trainer.training.devices import Devices, split_into_lanes
from trainer.training.objective import ROW_WEIGHT, Batch, Mean, Objective
from trainer.training.optimizer import AdamW

Scores: TypeAlias = dict[str, Mean]
Gradients: TypeAlias = dict[str, Tensor]  # By the name of the weight.

_graph = functools.partial(tf.function, autograph=False)


class TrainSteps:
    """Makes updates on the devices, several in one call where that hides Python's overhead."""

    def __init__(
        self, model: Model, objective: Objective, optimizer: AdamW, devices: Devices, seed: int
    ) -> None:
        self._model, self._objective, self._optimizer = model, objective, optimizer
        self._devices, self._seed = devices, seed
        self._score_names: list[str] = []  # They are known once the step has been traced.
        self._last_finished_step = tf.Variable(0, trainable=False, dtype=tf.int64)
        self._call = _graph(self._several_steps, reduce_retracing=True)
        # The sum over replicas lies between these two, and only on a TPU can XLA span it.
        self._forward_backward, self._apply = self.forward_backward, optimizer.apply
        if devices.xla:
            self._forward_backward = _graph(self.forward_backward, jit_compile=True)
            self._apply = _graph(optimizer.apply, jit_compile=True)

    def replica_step(self, batch: Batch, step: Tensor, rate: Tensor, stop: Tensor) -> Tensor:
        """Does one replica's part in update number `step`. Returns the scores as [names, 2]."""
        gradients, scores = self._sum_over_micro_batches(batch, step)
        # The flag is summed with the scores, so that every worker learns of any worker's signal.
        scores["stop"] = Mean(tf.identity(stop), tf.constant(1.0))
        gradients, scores = _sum_over_replicas((gradients, scores))
        norm = self._apply(gradients, scores["loss"].weight, rate, step)
        scores["gradient_norm"] = Mean(norm, tf.constant(1.0))
        self._score_names = list(scores)
        return tf.stack([tf.stack(mean) for mean in scores.values()])

    def forward_backward(self, micro_batch: Batch, seed: Tensor) -> tuple[Gradients, Scores]:
        """Returns the gradients of one micro-batch's summed loss, and its scalar scores."""
        lanes = split_into_lanes(micro_batch, self._devices.lanes)
        results = []
        for rows, dropout in zip(lanes, seeded_dropouts(seed, len(lanes)), strict=True):
            with tf.GradientTape() as tape, cpu.fast_paths(self._devices.tunes_for_cpu):
                scores = self._objective.score(self._model, rows, dropout)
                loss = scores["loss"].total * self._optimizer.loss_scale()
            gradients = tape.gradient(loss, self._optimizer.weights)
            dense = {
                name: tf.convert_to_tensor(g) for name, g in gradients.items() if g is not None
            }
            scalars = {name: mean for name, mean in scores.items() if mean.total.shape.rank == 0}
            results.append((dense, scalars))
        return _sum_nests(results)

    def _sum_over_micro_batches(self, batch: Batch, step: Tensor) -> tuple[Gradients, Scores]:
        """Accumulates gradients. The batch's tensors are [micro-batches, rows, …]."""
        count = batch[ROW_WEIGHT].shape[0]
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        step_seed = tf.random.stateless_uniform(
            [2], tf.stack([self._seed, step]), minval=None, maxval=None, dtype=tf.int32
        )

        def micro_batch_and_seed(index: Tensor) -> tuple[Batch, Tensor]:
            seed = step_seed + tf.stack([0, tf.cast(replica, tf.int32) * count + index])
            return {name: x[index] for name, x in batch.items()}, seed

        if count == 1:
            return self._forward_backward(*micro_batch_and_seed(0))
        traced = _graph(self._forward_backward).get_concrete_function(*micro_batch_and_seed(0))
        zeros = tf.nest.map_structure(lambda x: tf.zeros(x.shape), traced.structured_outputs)
        _, sums = tf.while_loop(
            lambda index, _: index < count,
            lambda index, sums: (
                index + 1,
                tf.nest.map_structure(tf.add, sums, traced(*micro_batch_and_seed(index))),
            ),
            (0, zeros),
            parallel_iterations=1,
        )
        return sums

    def __call__(
        self, batches: Iterator[Batch], steps_done: int, rates: Sequence[float], stop: bool = False
    ) -> tuple[list[Scores], bool]:
        """Makes one update for each learning rate, all in one call to the devices.

        Returns each update's scores, and whether this worker or any other asked to `stop`.
        """
        padded_rates = np.zeros(self._devices.steps_per_call, np.float32)  # One shape, one trace.
        padded_rates[: len(rates)] = rates
        arguments = (steps_done, len(rates), padded_rates, float(stop))
        history = self._call(batches, *map(tf.constant, arguments)).numpy().astype(np.float64)
        steps = [dict(zip(self._score_names, map(Mean._make, row), strict=True)) for row in history]
        stop_flags = [scores.pop("stop").total for scores in steps]
        return steps, any(stop_flags)

    def last_finished_step(self, steps_done: int) -> int:
        """Returns the last update that was made, after a call that began at `steps_done` failed."""
        return max(steps_done, int(self._last_finished_step))

    def _several_steps(
        self,
        batches: Iterator[Batch],
        steps_done: Tensor,
        count: Tensor,
        rates: Tensor,
        stop: Tensor,
    ) -> Tensor:
        """Returns the scores of `count` updates, as [count, names, 2]."""
        strategy = self._devices.strategy

        def step(index: Tensor) -> Tensor:
            arguments = (next(batches), steps_done + index + 1, rates[index], stop)
            per_replica = strategy.run(self.replica_step, arguments)
            return strategy.experimental_local_results(per_replica)[0]

        def counted_step(index: Tensor) -> Tensor:
            scores = step(index)
            with tf.control_dependencies([scores]):
                self._last_finished_step.assign(tf.cast(steps_done + index + 1, tf.int64))
            return scores

        if self._devices.steps_per_call == 1:
            return step(0)[None]
        _, history = tf.while_loop(
            lambda index, _: index < count,
            lambda index, history: (index + 1, history.write(index, counted_step(index))),
            (0, tf.TensorArray(tf.float32, count)),
            parallel_iterations=1,
        )
        return history.stack()


class EvalSteps:
    """Scores batches on the devices, without dropout, and sums the scores."""

    def __init__(self, model: Model, objective: Objective, devices: Devices) -> None:
        def score(batch: Batch) -> Scores:
            lanes = split_into_lanes(batch, devices.lanes)
            return _sum_nests(objective.score(model, rows, Dropout()) for rows in lanes)

        self._strategy = devices.strategy
        self._score = _graph(score, jit_compile=True) if devices.xla else score
        self._call = _graph(self._step)

    def __call__(self, batches: Iterable[Batch]) -> Scores:
        return sum_scores(
            tf.nest.map_structure(lambda x: np.asarray(x, np.float64), self._call(batch))
            for batch in batches
        )

    def replica_step(self, batch: Batch) -> Scores:
        return _sum_over_replicas(self._score(batch))

    def _step(self, batch: Batch) -> Scores:
        scores = self._strategy.run(self.replica_step, (batch,))
        return self._strategy.experimental_local_results(scores)[0]


@contextlib.contextmanager
def releasing_graphs() -> Iterator[None]:
    """Frees the steps that are traced inside it, and so the weights and moments that they hold.

    TensorFlow keeps each traced `custom_gradient` in a registry for ever, with its whole graph.
    Every fold, and every run in a notebook, would leave one more model in memory.
    """
    registered = gradient_registry._registry
    earlier = set(registered)
    try:
        yield
    finally:
        for name in registered.keys() - earlier:
            if name.startswith("CustomGradient"):
                del registered[name]
        gc.collect()  # The graphs refer to each other.


def seeded_dropouts(seed: Tensor, lanes: int) -> list[Dropout]:
    """Returns a dropout for each lane, from a seed of int32 [2].

    Each takes its own slice of one draw, so a row loses the same units however many lanes run.
    """

    @functools.cache
    def draw(call: int, count: int) -> Tensor:
        words = tf.random.stateless_uniform(
            [math.ceil(count / 4)],
            seed + tf.constant([call, 0]),
            minval=None,
            maxval=None,
            dtype=tf.int32,
        )
        return tf.reshape(tf.bitcast(words, tf.uint8), [-1])

    def random_bytes(lane: int, calls: Iterator[int], count: int) -> Tensor:
        return draw(next(calls), count * lanes)[count * lane : count * (lane + 1)]

    return [
        Dropout(functools.partial(random_bytes, lane, itertools.count())) for lane in range(lanes)
    ]


def sum_scores(parts: Iterable[Scores]) -> Scores:
    """Adds up scores that have come back from the devices as NumPy values."""
    return functools.reduce(functools.partial(tf.nest.map_structure, np.add), parts)


def _sum_nests(nests: Iterable[Tensor]) -> Tensor:
    return tf.nest.map_structure(lambda *terms: functools.reduce(tf.add, terms), *nests)


def _sum_over_replicas(values: Tensor) -> Tensor:
    context = tf.distribute.get_replica_context()
    return values if context.num_replicas_in_sync == 1 else context.all_reduce("SUM", values)
