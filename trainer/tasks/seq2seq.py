"""Sequence to sequence: a BART learns to write a target, given a source."""

import itertools
import unicodedata

import numpy as np
import tensorflow as tf

from beam_pipelines.core.base.files import open_file
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.posts import Fields, ReadSettings, Reject
from beam_pipelines.core.reading.read_posts import read_rows
from beam_pipelines.core.records.packing import pack
from beam_pipelines.core.records.schema import SpecialIds
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer
from beam_pipelines.errors import UserError
from trainer.families.bart import BartConfig
from trainer.families.config import ModelConfig
from trainer.labels.table import Table
from trainer.model_folder.weights import Arrays
from trainer.models.bart import Bart
from trainer.models.layers import Dropout, PackedPast
from trainer.models.module import Model, Tensor
from trainer.prediction.batching import ROW_LENGTH, lay_out, training_length
from trainer.prediction.generation.bart import encode_source
from trainer.tasks.token_loss import NextToken
from trainer.training.data.sources import InMemory
from trainer.training.objective import Batch, RowNoise


class SourceTarget(NextToken):
    def __init__(self, config: ModelConfig, special: SpecialIds) -> None:
        assert isinstance(config, BartConfig)
        self._decoder_start = config.decoder_start(special.end)

    def pair(
        self, source: Tensor, source_numbers: Tensor, target: Tensor, target_numbers: Tensor
    ) -> Batch:
        """The numbers are sequence ids. Each target is shifted by one place, within itself."""
        one_before = [[0, 0], [1, 0]]
        goes_on = tf.equal(target_numbers, tf.pad(target_numbers[:, :-1], one_before))
        return {
            "source_ids": source,
            "source_sequence_ids": source_numbers,
            "input_ids": tf.where(goes_on, tf.pad(target[:, :-1], one_before), self._decoder_start),
            "sequence_ids": target_numbers,
            "labels": target,
            "is_target": tf.cast(target_numbers > 0, tf.float32),
        }

    def logits(self, model: Model, batch: Batch, dropout: Dropout) -> Tensor:
        assert isinstance(model, Bart)
        source = model.encode(batch["source_ids"], batch["source_sequence_ids"], dropout)
        numbers = batch["sequence_ids"]
        states = model.decode(batch["input_ids"], numbers, PackedPast(numbers), source, dropout)
        return model.token_logits(states)


class Pairs(SourceTarget):
    def __init__(
        self,
        train: Table,
        held_out: Table,
        config: ModelConfig,
        preprocessing: Preprocessing,
        most_tokens: int | None,
    ) -> None:
        special = preprocessing.tokenizer.special
        super().__init__(config, special)

        def encoded(table: Table) -> dict[str, Sequences]:
            # Pairs that share a row are always seen together, so a sorted file is mixed first.
            order = np.random.default_rng(0).permutation(len(table))
            sources = Sequences.from_lists([encode_source(preprocessing, x) for x in table.texts])
            targets = spelt_targets(table, preprocessing.tokenizer)
            return {"source": sources.take(order), "target": targets.take(order)}

        learnt = encoded(train)
        self.most_tokens = most_tokens or max(
            training_length(ids, config.max_length) for ids in learnt.values()
        )
        longer = np.maximum(*(ids.lengths for ids in learnt.values()))
        self.truncated = int((longer + 2 > self.most_tokens).sum())

        def packed(sides: dict[str, Sequences]) -> InMemory:
            sizes = np.array([ids.lengths + 2 for ids in sides.values()])  # [2, pairs]
            sizes = np.minimum(sizes, self.most_tokens)
            rows = pack(
                sizes.max(axis=0), max(min(ROW_LENGTH, config.max_length), int(sizes.max()))
            )
            arrays: Arrays = {}
            for (side, ids), own in zip(sides.items(), sizes, strict=True):
                length = int(np.bincount(rows, own).max())  # Short targets need short rows.
                texts = lay_out(ids, own, rows, length, special).texts
                arrays |= {side: texts.input_ids, f"{side}_numbers": texts.sequence_ids}
            return InMemory(arrays)

        self.train, self.eval = packed(learnt), (evaluation := packed(encoded(held_out)))
        self.eval_digest = evaluation.digest

    def features(self, rows: Tensor, noise: RowNoise, training: bool) -> Batch:
        return self.pair(**rows)


def spelt_targets(table: Table, tokenizer: Tokenizer) -> Sequences:
    """Targets pass no normalizer: it would make 0 and 1 the same <number>, and every answer right.
    Only their spacing may change, since some tokenizers do not keep it."""
    targets = [target for (target,) in table.labels]
    ids = tokenizer.encode(targets)
    written = [tokenizer.decode(each.tolist()) for each in ids]
    wrong = [row for row, x in enumerate(written) if _letters(x) != _letters(targets[row])]
    if wrong:
        row = wrong[0]
        raise UserError(
            f"The model's vocabulary cannot spell {len(wrong):,} targets of {table.name}: row "
            f"{table.positions[row]} has {targets[row][:80]!r}, which it would write as "
            f"{written[row][:80]!r}. Respell them, as rondine-normalize would do for posts, or "
            "start from a model that can, such as facebook/bart-base."
        )
    return ids


def _letters(text: str) -> str:
    return unicodedata.normalize("NFC", "".join(text.split()))


def pair_fields(
    path: str, encoding: str, source: str | None, target: str | None
) -> tuple[str | None, str]:
    """The columns of the sources and the targets, where flags do not name both."""

    def has(text_field: str | None, field: str) -> bool:
        with open_file(path) as file:
            try:
                rows = read_rows(file, path, ReadSettings(Fields(text_field), encoding), [field])
                return any(
                    not isinstance(row, Reject) and all(row[1])
                    for row in itertools.islice(rows, 100)
                )
            except UserError:
                return False

    sources = [source] if source else ["source", None]
    for names in itertools.product(sources, [target] if target else ["target", "label"]):
        if has(*names):
            return names
    if not source and not target and has("1", "2") and not has("1", "3"):
        return "1", "2"
    return source, target or "target"  # Reading them says what the columns are called.
