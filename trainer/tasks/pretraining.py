"""What the objectives that learn from a dataset share: its clean tokens, in any layout."""

import numpy as np

from beam_pipelines.errors import UserError
from trainer.models.module import Tensor
from trainer.tasks.masking import MASK_FEATURES, unmask
from trainer.training.data.corpus import Corpus
from trainer.training.data.sources import Cut, as_windows
from trainer.training.objective import Objective

_SAMPLE_TOKENS = 2_000_000


class Pretraining(Objective):
    def __init__(self, corpus: Corpus, context: int, cut: Cut | None = None) -> None:
        """Rows are the records, unless they hold running text: that is `cut` into windows."""
        length = corpus.records.max_seq_length
        self.is_running_text = corpus.records.layout == "continuous"
        self._cut = cut if self.is_running_text else None
        self.use(corpus)
        if self._cut:
            return
        if length > context:
            raise UserError(
                f"The records are {length} tokens long, and the model has {context} positions. "
                "Raise --context, or prepare the data with a lower --max_seq_length."
            )
        self.sample = self._read_sample()

    def use(self, corpus: Corpus) -> None:
        """Also during a run, when its datasets have changed."""
        self._corpus, self.data = corpus, tuple(part.version for part in corpus.parts)
        self.train, self.eval, self.eval_digest = corpus.train, corpus.eval, corpus.eval_digest
        if self._cut:
            length = corpus.records.max_seq_length
            self.train = as_windows(corpus.train, length, self._cut)
            self.eval = as_windows(corpus.eval, length, self._cut)
            self.eval_digest += f"/{self._cut.length}"

    def clean_posts(self, records: Tensor) -> tuple[Tensor, Tensor]:
        """Ids and sequence ids of packed rows or pairs, less their masks. A pair is one text."""
        numbers = "sequence_ids" if self._corpus.records.layout == "packed" else "input_mask"
        batch = self._corpus.parse(records, [*MASK_FEATURES, numbers])
        return unmask(batch), batch[numbers]

    def _read_sample(self) -> np.ndarray:
        """Clean training rows. It is also a check that another tool's ids fit the tokenizer."""
        corpus, tokenizer = self._corpus, self._corpus.preprocessing.tokenizer
        rows = min(corpus.train.rows, -(-_SAMPLE_TOKENS // corpus.records.max_seq_length))
        sample = corpus.read(lambda now: next(iter(now.train.forever(0, 0, rows).batch(rows))))
        ids, start = self.clean_posts(sample)[0].numpy(), tokenizer.special.start
        if ids.min() < 0 or ids.max() >= tokenizer.vocab_size or (ids[:, 0] != start).any():
            raise UserError(
                f"The records were not made with this tokenizer: their ids reach {ids.max():,} and "
                f"start with {ids[0, 0]}; it has {tokenizer.vocab_size:,} pieces and starts with "
                f"{start}. Check --tokenizer."
            )
        return ids
