"""The classifier that is distilled, and the cache of its logits in the student's folder."""

import io
import shlex
import time
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np
import tensorflow as tf
import xxhash

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.classifier.answers import Answers
from beam_pipelines.core.classifier.graph import CompiledRunner, Precision
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.records.packing import PackedTexts
from beam_pipelines.errors import UserError
from trainer.model_folder.pretrained import Pretrained
from trainer.models import cpu
from trainer.models.layers import Dropout, Tensor
from trainer.models.model import load_model
from trainer.prediction.batching import Batcher, Runner, training_length
from trainer.prediction.compiling import compiled_graph
from trainer.prediction.options import ENCODER_BATCH_SIZE
from trainer.training.devices import Devices

_BATCH_TOKENS_ON_A_REPLICA = {"CPU": 2048, "GPU": 8192, "TPU": 8192}

_CACHE_FOLDER = "teacher_answers"
_CACHE_FORMAT_VERSION = 1
_SECONDS_BETWEEN_SAVES = 30


class Teacher:
    """A classifier that runs on the devices of the student's training: compiled, on one CPU."""

    def __init__(self, source: Pretrained, devices: Devices) -> None:
        self.source = source
        self._devices = devices

    @classmethod
    def for_dataset(
        cls, source: Pretrained, data: str, applied: Preprocessing, devices: Devices
    ) -> Self:
        """Refuses a dataset whose normalizer, the `applied` one, is not the teacher's."""
        source.check_head()
        if not source.config.is_classifier:
            raise UserError(
                f"--teacher={source.name} is not a classifier. Make one with rondine-finetune."
            )
        if other := [column for column in source.config.label_columns if column.kind != "class"]:
            raise UserError(
                f"--teacher={source.name} gives {other[0].name} as a score or as several labels. "
                "Only a model that picks one class in each column can be distilled."
            )
        for candidate in (source, source.with_light_profile()):
            if _normalize_alike(candidate.preprocessing, applied):
                return cls(candidate, devices)

        profile = source.with_light_profile().preprocessing.settings.profile
        if profile == applied.settings.profile:
            difference = f"{profile} profile has another letter case, language or lexicon"
        else:
            difference = f"profile is {applied.settings.profile}, and the teacher's is {profile}"
        profile_flag = " --profile=none" if profile == "none" else ""
        raise UserError(
            f"{data} does not have the teacher's normalizer: its {difference}. Make a dataset "
            f"that has it:\nrondine-prepare --input=posts/ --output=data-for-student "
            f"--base_model={shlex.quote(source.name)}{profile_flag}"
        )

    @cached_property
    def digest(self) -> str:
        """A hash of all that decides its logits: the tokenizer and the weights."""
        digest = xxhash.xxh3_128(self.source.preprocessing.tokenizer.digest.encode())
        for _, array in sorted(self.source.read_weights().items()):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def logits(self, ids: Sequences) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields, batch by batch, the indices of some texts and their float32 [texts, classes]."""
        source = self.source
        max_tokens = min(training_length(ids, source.config.max_length), source.max_tokens)
        # A runner sorts its texts by length, so parts keep the progress even.
        for part in np.array_split(np.arange(len(ids)), len(ids) // ENCODER_BATCH_SIZE + 1):
            for indices, logits in self._batcher.slot_outputs(ids.take(part), max_tokens):
                if not np.isfinite(logits).all():
                    raise UserError(f"The answers of {source.name} are not numbers: it is damaged.")
                yield part[indices], logits

    def release(self) -> None:
        """Frees its runner's memory, which is made again if it is needed."""
        vars(self).pop("_batcher", None)

    @cached_property
    def _batcher(self) -> Batcher | CompiledRunner:
        source, devices = self.source, self._devices
        special = source.preprocessing.tokenizer.special
        if devices.kind == "CPU" and devices.replicas == 1:
            precision: Precision = "float32" if devices.precision == "float32" else "auto"
            answers = Answers(source.config.label_columns)
            return CompiledRunner(compiled_graph(source, "logits"), special, precision, answers)
        return Batcher(_DistributedRunner(source, devices), special, source.config.max_length)


class _DistributedRunner(Runner):
    """Runs a classifier on all replicas, in batches of one shape, as a TPU needs."""

    def __init__(self, source: Pretrained, devices: Devices) -> None:
        self._devices, strategy = devices, devices.strategy
        with strategy.scope():
            model: Any = load_model(source, devices.precision)

        def on_replica(texts: PackedTexts) -> Tensor:
            with cpu.fast_paths(devices.tunes_for_cpu):
                return model.class_logits(texts, Dropout())

        if devices.xla:
            on_replica = tf.function(on_replica, autograph=False, jit_compile=True)
        self._run = tf.function(
            lambda texts: strategy.gather(strategy.run(on_replica, (texts,)), 0), autograph=False
        )

    def fixed_batch_rows(self, row_length: int) -> int:
        rows_on_a_replica = max(_BATCH_TOKENS_ON_A_REPLICA[self._devices.kind] // row_length, 1)
        return self._devices.replicas * rows_on_a_replica

    def __call__(self, texts: PackedTexts) -> np.ndarray:
        def share_of(replica: tf.distribute.experimental.ValueContext) -> PackedTexts:
            count, index = replica.num_replicas_in_sync, replica.replica_id_in_sync_group
            return PackedTexts(*(tf.constant(np.split(x, count)[index]) for x in texts))

        strategy = self._devices.strategy
        return self._run(strategy.experimental_distribute_values_from_function(share_of)).numpy()


def _normalize_alike(teacher: Preprocessing, dataset: Preprocessing) -> bool:
    """True if the dataset's texts are as the teacher's own normalizer would have left them."""
    wanted, applied = teacher.settings, dataset.settings
    if wanted.splits_hashtags:
        return (wanted, teacher.lexicon) == (applied, dataset.lexicon)
    # Where no hashtag is split, the language changes only how Turkish is lower-cased.
    same_case = wanted.lowercase == applied.lowercase or not teacher.tokenizer.keeps_case
    return wanted.profile == applied.profile and same_case


class LogitCache:
    """The teacher's logits, kept in the student's folder so that none is computed twice.

    Its keys are hashes of the texts, and it never stores a text.
    """

    def __init__(self, folder: Folder, teacher_digest: str, may_write: bool) -> None:
        self._folder, self._teacher_digest, self._may_write = folder, teacher_digest, may_write
        self._logits: dict[int, np.ndarray] = {}
        for name in sorted(folder.names(_CACHE_FOLDER)):
            if name.endswith(".npz"):
                self._read(name)

    @property
    def keys(self) -> np.ndarray:
        return np.fromiter(self._logits, np.uint64)

    def __getitem__(self, keys: np.ndarray) -> np.ndarray:
        """Returns float32 [keys, classes]."""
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

    def _write(self, new_keys: list[int]) -> None:
        if not (new_keys and self._may_write):
            return
        keys, content = np.array(new_keys, np.uint64), io.BytesIO()
        np.savez(
            content,
            format_version=_CACHE_FORMAT_VERSION,
            teacher=self._teacher_digest,
            keys=keys,
            logits=self[keys],
        )
        name = f"{_CACHE_FOLDER}/{uuid.uuid4().hex}.npz"
        self._folder.write(name, content.getvalue(), durable=True)

    def _read(self, name: str) -> None:
        path = self._folder.join(name)
        try:
            stored = np.load(io.BytesIO(self._folder.read(name)))
            if stored["format_version"] > _CACHE_FORMAT_VERSION:
                raise UserError(f"{path} is of a later release. Upgrade Rondine.")
            teacher_digest, keys, logits = str(stored["teacher"]), stored["keys"], stored["logits"]
        except (ValueError, EOFError, KeyError, zipfile.BadZipFile):
            say(f"{path} is damaged, and is passed over.")
            return
        if teacher_digest != self._teacher_digest:
            raise UserError(
                f"{self._folder.path} holds the answers of another teacher, or of this one before "
                "it was trained further. Name a new --model_dir."
            )
        self._logits.update(zip(keys.tolist(), logits, strict=True))
