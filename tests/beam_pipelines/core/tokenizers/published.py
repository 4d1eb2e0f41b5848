"""Small tokenizers of the kinds that published models have, learnt from the packaged sample."""

import io
import json

import sentencepiece
import tokenizers

from tests.posts import SAMPLE


def write_tokenizer(folder, kind):
    """In the older shape, with no tokenizer.json. `kind` is a model_type."""
    folder.mkdir(parents=True, exist_ok=True)
    texts = [*SAMPLE, "Καλημέρα κόσμε"]
    if kind == "bert":
        learner = tokenizers.BertWordPieceTokenizer(lowercase=False)
        learner.train_from_iterator(texts, 900, 1, show_progress=False)
        learner.save_model(str(folder))
        (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    elif kind == "roberta":
        learner, special = (
            tokenizers.ByteLevelBPETokenizer(),
            ["<s>", "<pad>", "</s>", "<unk>", "<mask>"],
        )
        learner.train_from_iterator(texts, 900, 1, False, special)
        learner.save_model(str(folder))
    else:
        written = io.BytesIO()
        layout, name = {}, "sentencepiece.bpe.model"
        if kind == "albert":
            layout = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1}
            layout, name = layout | {"control_symbols": "[CLS],[SEP],[MASK]"}, "spiece.model"
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=written,
            vocab_size=700,
            character_coverage=1.0,
            minloglevel=2,
            **layout,
        )
        (folder / name).write_bytes(written.getvalue())
    (folder / "config.json").write_text(json.dumps({"model_type": kind}))
    return str(folder)
