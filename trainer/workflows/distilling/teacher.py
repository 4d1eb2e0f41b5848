"""The classifier that is distilled, run on the devices and in the precision of training."""

import io
import shlex
import time
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import tensorflow as tf
import xxhash

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.records.packing import PackedTexts
from beam_pipelines.errors import UserError
from trainer.model_folder.pretrained import Pretrained
from trainer.models import cpu
from trainer.models.layers import Dropout
from trainer.models.model import build_model
from trainer.models.module import Tensor
from trainer.prediction.batching import pack_texts, training_length
from trainer.training.devices import Devices

_TOKENS_ON_A_REPLICA = {"CPU": 2048, "GPU": 8192, "TPU": 8192}

FOLDER = "teacher_answers"

_FORMAT_VERSION = 1
_SECONDS_BETWEEN_SAVES = 30


class Teacher:
    def __init__(self, source: Pretrained, devices: Devices) -> None:
        self.source = replace(source, read_weights=cache(source.read_weights))
        self._devices = devices

    @classmethod
    def of(cls, source: Pretrained, data: str, done: Preprocessing, devices: Devices) -> Self:
        """`done` is what the dataset's posts have been through. Their raw texts are gone."""
        source.check_head()
        if not source.config.label_columns:
            raise UserError(
                f"--teacher={source.name} is not a classifier. Make one with rondine-finetune."
            )
        for each in (source, source.for_posts()):
            if _normalizes_alike(each.preprocessing, done):
                return cls(each, devices)
        own = source.for_posts().preprocessing.settings
        difference = f"profile is {done.settings.profile}, and the teacher's is {own.profile}"
        if own.profile == done.settings.profile:
            difference = f"{own.profile} profile has another letter case, language or lexicon"
        raise UserError(
            f"{data} does not have the teacher's normalizer: its {difference}. Make a dataset "
            f"that has it:\nrondine-prepare --input=posts/ --output=data-for-student "
            f"--base_model={shlex.quote(source.name)}{' --profile=none' * (own.profile == 'none')}"
        )

    @cached_property
    def digest(self) -> str:
        digest = xxhash.xxh3_128(self.source.preprocessing.tokenizer.digest.encode())
        for _, array in sorted(self.source.read_weights().items()):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def logits(self, ids: Sequences) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batch by batch: which texts, and their float32 [texts, classes]."""
        source, strategy = self.source, self._devices.strategy
        length = min(training_length(ids, source.config.max_length), source.most_tokens)
        special = source.preprocessing.tokenizer.special
        packing = pack_texts(ids, special, length, source.config.max_length)
        rows, width = packing.texts.input_ids.shape
        at_once = strategy.num_replicas_in_sync * max(
            _TOKENS_ON_A_REPLICA[self._devices.kind] // width, 1
        )
        order = np.argsort(packing.rows, kind="stable")
        firsts = np.arange(0, rows, at_once)
        by_batch = np.split(order, np.searchsorted(packing.rows[order], firsts[1:]))
        for first, texts in zip(firsts, by_batch, strict=True):
            batch = np.arange(first, first + at_once) % rows  # The last is filled up.
            logits = self._run(self._spread(PackedTexts(*(x[batch] for x in packing.texts))))
            found = logits.numpy()[packing.rows[texts] - first, packing.slots[texts]]
            if not np.isfinite(found).all():
                raise UserError(f"The answers of {source.name} are not numbers: it is damaged.")
            yield texts, found

    def _spread(self, batch: PackedTexts) -> Any:
        def own(context: tf.distribute.experimental.ValueContext) -> PackedTexts:
            parts = (np.split(x, context.num_replicas_in_sync) for x in batch)
            return PackedTexts(*(tf.constant(x[context.replica_id_in_sync_group]) for x in parts))

        return self._devices.strategy.experimental_distribute_values_from_function(own)

    @cached_property
    def _run(self) -> Any:
        devices = self._devices
        with devices.strategy.scope():
            model: Any = build_model(self.source.config, devices.precision)
        model.assign(self.source.read_weights(), self.source.name)

        def on_replica(texts: PackedTexts) -> Tensor:
            with cpu.tuning(devices.tunes_for_cpu):
                return model.class_logits(texts, Dropout())

        if devices.xla:
            on_replica = tf.function(on_replica, autograph=False, jit_compile=True)
        return tf.function(
            lambda texts: devices.strategy.gather(devices.strategy.run(on_replica, (texts,)), 0),
            autograph=False,
        )


def _normalizes_alike(own: Preprocessing, other: Preprocessing) -> bool:
    """Where no hashtag is split, the language changes only how Turkish is lower-cased."""
    ours, theirs = own.settings, other.settings
    if ours.splits_hashtags:
        return (ours, own.lexicon) == (theirs, other.lexicon)
    same_case = ours.lowercase == theirs.lowercase or not own.tokenizer.keeps_case
    return ours.profile == theirs.profile and same_case


# The teacher's logits, kept in the student's folder so that none is computed twice.
#
# A file holds hashes of the texts, and never the texts.


class Answers:
    def __init__(self, folder: Folder, teacher: str, writes: bool) -> None:
        """`teacher` is a digest of all that decides its logits."""
        self._folder, self._teacher, self._writes = folder, teacher, writes
        self._logits: dict[int, np.ndarray] = {}
        for name in sorted(x for x in folder.names(FOLDER) if x.endswith(".npz")):
            self._read(name)

    @property
    def keys(self) -> np.ndarray:
        return np.fromiter(self._logits, np.uint64)

    def __getitem__(self, keys: np.ndarray) -> np.ndarray:
        """float32 [keys, classes]"""
        return np.array([self._logits[key] for key in keys.tolist()])

    def add(self, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """Takes keys with their logits, and saves them as they come."""
        unsaved: list[int] = []
        saved_at = time.monotonic()
        try:
            for keys, logits in batches:
                self._logits.update(zip(keys.tolist(), logits, strict=True))
                unsaved += keys.tolist()
                if time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES:
                    self._write(unsaved)
                    unsaved, saved_at = [], time.monotonic()
        finally:
            self._write(unsaved)

    def _write(self, new: list[int]) -> None:
        if new and self._writes:
            keys = np.array(new, np.uint64)
            stored: dict[str, Any] = {"format_version": _FORMAT_VERSION, "teacher": self._teacher}
            np.savez(content := io.BytesIO(), **stored, keys=keys, logits=self[keys])
            name = f"{FOLDER}/{uuid.uuid4().hex}.npz"
            self._folder.write(name, content.getvalue(), durable=True)

    def _read(self, name: str) -> None:
        try:
            stored = np.load(io.BytesIO(self._folder.read(name)))
            if stored["format_version"] > _FORMAT_VERSION:
                raise UserError(
                    f"{self._folder.join(name)} is of a later release. Upgrade Rondine."
                )
            teacher, keys, logits = str(stored["teacher"]), stored["keys"], stored["logits"]
        except (ValueError, EOFError, KeyError, zipfile.BadZipFile):
            say(f"{self._folder.join(name)} is damaged, and is passed over.")
            return
        if teacher != self._teacher:
            raise UserError(
                f"{self._folder.path} holds the answers of another teacher, or of this one before "
                "it was trained further. Name a new --model_dir."
            )
        self._logits.update(zip(keys.tolist(), logits, strict=True))
