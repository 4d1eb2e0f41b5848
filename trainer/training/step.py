"""The compiled training and evaluation steps."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from trainer.models import cpu
from trainer.models.layers import Dropout
from trainer.models.module import Model, Tensor
from trainer.training import lanes
from trainer.training.devices import Devices
from trainer.training.objective import ROW_WEIGHT, Batch, Mean, Objective
from trainer.training.optimizer import AdamW

Scores: TypeAlias = dict[str, Mean]

_graph = functools.partial(tf.function, autograph=False)


class TrainSteps:
    def __init__(
        self, model: Model, objective: Objective, optimizer: AdamW, devices: Devices, seed: int
    ) -> None:
        self._model, self._objective, self._optimizer = model, objective, optimizer
        self._devices, self._seed = devices, seed
        self._names: list[str] = []  # Of the scores; known once the step is traced.
        self._finished = tf.Variable(0, trainable=False, dtype=tf.int64)
        self._call = _graph(self._several_steps, reduce_retracing=True)
        # The sum across replicas lies between these two, and XLA cannot span it off a TPU.
        self._gradients, self._apply = self._micro_batch, optimizer.apply
        if devices.xla:
            self._gradients = _graph(self._gradients, jit_compile=True)
            self._apply = _graph(self._apply, jit_compile=True)

    def __call__(
        self, batches: Iterator[Batch], steps_done: int, rates: Sequence[float], stop: bool = False
    ) -> tuple[list[Scores], bool]:
        """One update for each learning rate, all in one call to the devices.

        Returns each update's scores, and whether any worker asked to `stop`: they must all agree.
        """
        padded = np.zeros(self._devices.steps_per_call, np.float32)  # One shape, so one trace.
        padded[: len(rates)] = rates
        arguments = (steps_done, len(rates), padded, float(stop))
        history = self._call(batches, *map(tf.constant, arguments)).numpy().astype(np.float64)
        steps = [dict(zip(self._names, map(Mean._make, step), strict=True)) for step in history]
        return steps, any([scores.pop("stop").total for scores in steps])  # noqa: C419

    def finished(self, steps_done: int) -> int:
        """The last update that was made, after a call that began at `steps_done` has failed."""
        return max(steps_done, int(self._finished))

    def replica_step(self, batch: Batch, step: Tensor, rate: Tensor, stop: Tensor) -> Tensor:
        """One replica's part in update number `step`. Returns the scores as [names, 2]."""
        gradients, scores = self._accumulate(batch, step)
        scores["stop"] = Mean(tf.identity(stop), tf.constant(1.0))  # Copied to this replica.
        gradients, scores = _sum_over_replicas((gradients, scores))
        norm = self._apply(gradients, scores["loss"].weight, rate, step)
        scores["gradient_norm"] = Mean(norm, tf.constant(1.0))
        self._names = list(scores)
        return tf.stack([tf.stack(mean) for mean in scores.values()])

    def _several_steps(
        self,
        batches: Iterator[Batch],
        steps_done: Tensor,
        count: Tensor,
        rates: Tensor,
        stop: Tensor,
    ) -> Tensor:
        strategy = self._devices.strategy

        def step(index: Tensor) -> Tensor:
            arguments = (next(batches), steps_done + index + 1, rates[index], stop)
            return strategy.experimental_local_results(strategy.run(self.replica_step, arguments))[
                0
            ]

        def counted_step(index: Tensor) -> Tensor:
            scores = step(index)
            with tf.control_dependencies([scores]):
                self._finished.assign(tf.cast(steps_done + index + 1, tf.int64))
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

    def _accumulate(self, batch: Batch, step: Tensor) -> tuple[dict[str, Tensor], Scores]:
        parts = batch[ROW_WEIGHT].shape[0]
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        seed = tf.random.stateless_uniform(
            [2], tf.stack([self._seed, step]), minval=None, maxval=None, dtype=tf.int32
        )

        def arguments(part: Tensor) -> tuple[Batch, Tensor]:
            own_seed = seed + tf.stack([0, tf.cast(replica, tf.int32) * parts + part])
            return {name: x[part] for name, x in batch.items()}, own_seed

        if parts == 1:
            return self._gradients(*arguments(0))
        gradients = _graph(self._gradients).get_concrete_function(*arguments(0))
        zeros = tf.nest.map_structure(lambda x: tf.zeros(x.shape), gradients.structured_outputs)
        _, sums = tf.while_loop(
            lambda part, _: part < parts,
            lambda part, sums: (
                part + 1,
                tf.nest.map_structure(tf.add, sums, gradients(*arguments(part))),
            ),
            (0, zeros),
            parallel_iterations=1,
        )
        return sums

    def _micro_batch(self, batch: Batch, seed: Tensor) -> tuple[dict[str, Tensor], Scores]:
        parts = lanes.split(batch, self._devices.lanes)
        return _added(map(self._lane, parts, seeded_dropouts(seed, len(parts))))

    def _lane(self, batch: Batch, dropout: Dropout) -> tuple[dict[str, Tensor], Scores]:
        with tf.GradientTape() as tape, cpu.tuning(self._devices.tunes_for_cpu):
            scores = self._objective.score(self._model, batch, dropout)
            loss = scores["loss"].total * self._optimizer.loss_scale()
        gradients = tape.gradient(loss, self._optimizer.weights)
        return (
            {name: tf.convert_to_tensor(g) for name, g in gradients.items() if g is not None},
            {name: mean for name, mean in scores.items() if mean.total.shape.rank == 0},
        )


class EvalSteps:
    def __init__(self, model: Model, objective: Objective, devices: Devices) -> None:
        self._strategy = devices.strategy
        self._score = lambda batch: _added(
            objective.score(model, part, Dropout()) for part in lanes.split(batch, devices.lanes)
        )
        if devices.xla:
            self._score = _graph(self._score, jit_compile=True)
        self._call = _graph(self._step)

    def __call__(self, batches: Iterable[Batch]) -> Scores:
        return add_scores(
            tf.nest.map_structure(lambda x: np.asarray(x, np.float64), self._call(batch))
            for batch in batches
        )

    def replica_step(self, batch: Batch) -> Scores:
        return _sum_over_replicas(self._score(batch))

    def _step(self, batch: Batch) -> Scores:
        scores = self._strategy.run(self.replica_step, (batch,))
        return self._strategy.experimental_local_results(scores)[0]


def seeded_dropouts(seed: Tensor, parts: int) -> list[Dropout]:
    """One for each lane. Together they drop what follows from `seed`, int32 [2], however many."""

    @functools.cache
    def draw(call: int, count: int) -> Tensor:
        words = tf.random.stateless_uniform(
            [-(-count // 4)], seed + tf.constant([call, 0]), None, None, tf.int32
        )
        return tf.reshape(tf.bitcast(words, tf.uint8), [-1])

    def random_bytes(lane: int, calls: Iterator[int], count: int) -> Tensor:
        return draw(next(calls), count * parts)[count * lane : count * (lane + 1)]

    return [Dropout(functools.partial(random_bytes, n, itertools.count())) for n in range(parts)]


def add_scores(parts: Iterable[Scores]) -> Scores:
    return functools.reduce(functools.partial(tf.nest.map_structure, np.add), parts)


def _added(parts: Iterable[Tensor]) -> Tensor:
    """Of nests of tensors."""
    return tf.nest.map_structure(lambda *terms: functools.reduce(tf.add, terms), *parts)


def _sum_over_replicas(values: Tensor) -> Tensor:
    context = tf.distribute.get_replica_context()
    return values if context.num_replicas_in_sync == 1 else context.all_reduce("SUM", values)
