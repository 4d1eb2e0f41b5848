"""Sequence to sequence: a BART learns to write a target, given a source."""

import unicodedata
from itertools import islice
from typing import Self

import numpy as np
import tensorflow as tf

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.open_table import Table
from beam_pipelines.core.records.packing import lay_out, pack
from beam_pipelines.core.records.schema import SpecialIds
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer
from beam_pipelines.errors import UserError
from trainer.families.bart import BartConfig
from trainer.families.config import LabelColumn, ModelConfig
from trainer.labels.table import LabelledFiles, LabelledTable
from trainer.model_folder.pretrained import Pretrained
from trainer.models.bart import Bart
from trainer.models.layers import Dropout, PackedPast, Tensor
from trainer.models.model import Model, load_model
from trainer.prediction.batching import ROW_LENGTH, training_length
from trainer.prediction.generation.bart import encode_source
from trainer.tasks.task import FinetuningTask, Labels, Scorer, TableScore
from trainer.tasks.token_loss import NextTokenLoss
from trainer.training.data.batches import EvalBatches
from trainer.training.data.sources import InMemory
from trainer.training.devices import Devices
from trainer.training.objective import Batch, RowNoise
from trainer.training.options import FinetuneOptions
from trainer.training.step import EvalSteps

_SCORING_BATCH_ROWS = 4
_ROWS_TO_FIND_A_TARGET_IN = 100


class EncoderDecoderLoss(NextTokenLoss):
    """BART's loss, in pre-training and fine-tuning: the decoder predicts the target's tokens."""

    def __init__(self, config: ModelConfig, special: SpecialIds) -> None:
        assert isinstance(config, BartConfig)
        self._decoder_start = config.decoder_start(special.end)

    def teacher_forcing(
        self,
        source: Tensor,
        source_sequence_ids: Tensor,
        target: Tensor,
        target_sequence_ids: Tensor,
    ) -> Batch:
        """Returns a batch in which the decoder reads each target shifted right by one token."""

        def shift_right(x: Tensor) -> Tensor:
            return tf.pad(x[:, :-1], [[0, 0], [1, 0]])

        continues = tf.equal(target_sequence_ids, shift_right(target_sequence_ids))
        return {
            "source_ids": source,
            "source_sequence_ids": source_sequence_ids,
            "input_ids": tf.where(continues, shift_right(target), self._decoder_start),
            "sequence_ids": target_sequence_ids,
            "labels": target,
            "is_target": tf.cast(target_sequence_ids > 0, tf.float32),
        }

    def logits(self, model: Model, batch: Batch, dropout: Dropout) -> Tensor:
        assert isinstance(model, Bart)
        encoded = model.encode(batch["source_ids"], batch["source_sequence_ids"], dropout)
        sequence_ids = batch["sequence_ids"]
        past = PackedPast(sequence_ids)
        states = model.decode(batch["input_ids"], sequence_ids, past, encoded, dropout)
        return model.token_logits(states)


class Seq2Seq(FinetuningTask, EncoderDecoderLoss):
    """Its table has one label column, whose cells are the targets."""

    @classmethod
    def read_labels(cls, files: LabelledFiles, known: tuple[LabelColumn, ...]) -> Labels:
        if len(files.label_field) > 1:
            raise UserError("A BART writes one column. Give --label_field once.")
        first_table = next(iter(files.tables.values()))
        named_target = files.label_field[0] if files.label_field else None
        source, target = find_pair_columns(first_table, files.text_field, named_target)
        return Labels(files.read(source, [target], as_text=True), columns=())

    @classmethod
    def check_labels(
        cls, table: LabelledTable, config: ModelConfig, preprocessing: Preprocessing
    ) -> None:
        _encode_targets(table, preprocessing.tokenizer)

    @classmethod
    def scorer(cls, source: Pretrained, train: LabelledTable | None) -> Scorer:
        model = load_model(source)

        def score(table: LabelledTable) -> TableScore:
            task = cls(table, table, source.config, source.preprocessing, source.max_tokens)
            # It does not use the run's devices: in a cluster, the other workers have left by now.
            devices = Devices(tf.distribute.get_strategy())
            batches = EvalBatches(task, devices, _SCORING_BATCH_ROWS, None)
            return TableScore(task.summarize(EvalSteps(model, task, devices)(batches)), columns={})

        return score

    @classmethod
    def from_options(
        cls,
        options: FinetuneOptions,
        train: LabelledTable,
        held_out: LabelledTable | None,
        config: ModelConfig,
        preprocessing: Preprocessing,
    ) -> Self:
        assert held_out is not None  # Only a run with --folds has none.
        return cls(train, held_out, config, preprocessing, options.length_for(config))

    def __init__(
        self,
        train: LabelledTable,
        held_out: LabelledTable,
        config: ModelConfig,
        preprocessing: Preprocessing,
        max_tokens: int | None,
    ) -> None:
        special = preprocessing.tokenizer.special
        EncoderDecoderLoss.__init__(self, config, special)

        def encode(table: LabelledTable) -> dict[str, Sequences]:
            # Pairs that share a row are always seen together, so a sorted file is mixed first.
            order = np.random.default_rng(0).permutation(len(table))
            sources = Sequences.from_lists([encode_source(preprocessing, x) for x in table.texts])
            targets = _encode_targets(table, preprocessing.tokenizer)
            return {"source": sources.take(order), "target": targets.take(order)}

        train_sides = encode(train)
        self.max_tokens = max_tokens or max(
            training_length(ids, config.max_length) for ids in train_sides.values()
        )
        longer_side = np.maximum(*(ids.lengths for ids in train_sides.values()))
        self.truncated = int((longer_side + 2 > self.max_tokens).sum())

        def packed(sides: dict[str, Sequences]) -> InMemory:
            """Packs both sides alike, so that a source and its target have the same slot."""
            sizes = np.array([ids.lengths + 2 for ids in sides.values()])  # [2, pairs]
            sizes = np.minimum(sizes, self.max_tokens)
            room = max(min(ROW_LENGTH, config.max_length), int(sizes.max()))
            rows = pack(sizes.max(axis=0), room)
            arrays: dict[str, np.ndarray] = {}
            for (side, ids), side_sizes in zip(sides.items(), sizes, strict=True):
                length = int(np.bincount(rows, side_sizes).max())  # Short targets get short rows.
                texts = lay_out(ids, side_sizes, rows, length, special).texts
                arrays |= {side: texts.input_ids, f"{side}_sequence_ids": texts.sequence_ids}
            return InMemory(arrays)

        self.train = packed(train_sides)
        eval_rows = packed(encode(held_out))
        self.eval, self.eval_digest = eval_rows, eval_rows.digest

    def features(self, rows: Tensor, noise: RowNoise, training: bool) -> Batch:
        return self.teacher_forcing(**rows)


def find_pair_columns(
    table: Table, source: str | None, target: str | None
) -> tuple[str | None, str]:
    """Returns the columns of the sources and the targets, of which flags may have named either.

    A source of None means the usual text column. If no target is found, it returns a name that
    the table lacks, since reading that tells the user what the columns are called.
    """
    header = table.header("source", "target", "label", *filter(None, (source, target)))
    text_column = source or ("source" if header.has("source") else None)
    if target:
        return text_column, target
    if text_column or header.has_text:
        for name in filter(header.has, ("target", "label")):
            rows = table.with_text_column(text_column).rows([name])
            if any(any(row.values) for row in islice(rows, _ROWS_TO_FIND_A_TARGET_IN)):
                return text_column, name
    if not source and len(header.names) == 2:
        return "1", "2"
    return source, "target"


def _encode_targets(table: LabelledTable, tokenizer: Tokenizer) -> Sequences:
    """Tokenizes the targets, and refuses any that the model could not write back as it is.

    They pass no normalizer: it would make 0 and 1 the same <number>, and every answer right. Only
    their spacing may change, since some tokenizers do not keep it.
    """
    targets = [target for (target,) in table.labels]
    ids = tokenizer.encode(targets)
    decoded = [tokenizer.decode(target_ids.tolist()) for target_ids in ids]
    misspelt = [
        row
        for row, target in enumerate(targets)
        if _without_spaces(decoded[row]) != _without_spaces(target)
    ]
    if misspelt:
        row = misspelt[0]
        raise UserError(
            f"The model's vocabulary cannot spell {len(misspelt):,} targets of {table.name}: row "
            f"{table.positions[row]} has {targets[row][:80]!r}, which it would write as "
            f"{decoded[row][:80]!r}. Respell them, as rondine-normalize would do for posts, or "
            "start from a model that can, such as facebook/bart-base."
        )
    return ids


def _without_spaces(text: str) -> str:
    return unicodedata.normalize("NFC", "".join(text.split()))
