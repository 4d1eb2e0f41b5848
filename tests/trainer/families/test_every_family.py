"""One set of checks for every entry of `FAMILIES`, on tiny models with random weights."""

import itertools
import json
import subprocess
import sys
from dataclasses import fields, replace

import numpy as np
import pytest
import tensorflow as tf

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.records.packing import PackedTexts
from tests.trainer import toy_families, toys
from trainer.convert import ConvertOptions, convert
from trainer.exchange.opening import open_pretrained
from trainer.families import FAMILIES
from trainer.families.config import LabelColumn
from trainer.families.config_files import parse_config
from trainer.families.family import ENCODER_DECODER
from trainer.models.cpu import has_xla
from trainer.models.layers import Dropout
from trainer.models.model import build_model, load_model
from trainer.prediction.batching import pack_texts

POSTS = [[2, 7, 4, 9, 3], [2, 12, 3], [2, 20, 21, 4, 8, 8, 9, 10, 3]]
SOURCES = [[2, 4, 3], [2, 12, 13, 14, 4, 3], [2, 20, 4, 3]]
LABELS = (LabelColumn("label", ("a", "b", "c")),)
CLASSIFIERS = [name for name, family in FAMILIES.items() if family.classifier]

# In transformers' words. Each has its family's oddities: RoBERTa's positions start after the
# padding id, and ModernBERT's window is shorter than a post.
_BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_BERT |= {"intermediate_size": 24, "max_position_embeddings": 24}
THEIR_CONFIGS = {
    "bert": _BERT,
    "roberta": _BERT | {"type_vocab_size": 1, "pad_token_id": 1, "layer_norm_eps": 1e-5},
    "xlm-roberta": _BERT | {"pad_token_id": 0, "hidden_act": "relu"},
    "camembert": _BERT | {"pad_token_id": 1},
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24},
    "modernbert": _BERT
    | {"num_hidden_layers": 4, "global_attn_every_n_layers": 2, "local_attention": 4}
    | {"local_rope_theta": 30.0, "classifier_pooling": "mean", "pad_token_id": 0},
    "bart": {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2}
    | {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    | {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2},
}


def class_logits(model, posts):
    ids = Sequences.from_lists([post[1:-1] for post in posts])
    packing = pack_texts(ids, toys.TOKENIZER.special, 20, 20)
    rows = PackedTexts(*map(tf.constant, packing.texts))
    return model.class_logits(rows, Dropout()).numpy()[packing.rows, packing.slots]


def test_listing_the_families_loads_no_tensorflow():
    code = "import sys, trainer.families, trainer.train; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=toys.ROOT)


def test_the_first_weights_load_scikit_learn_only_when_they_use_it():
    code = "import sys, trainer.models.first_weights; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=toys.ROOT)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_entry_states_the_weights_of_the_built_model_in_their_order(family):
    values = THEIR_CONFIGS[family] | {"model_type": family, "vocab_size": 27}
    values |= {"decoder_ffn_dim": 40, "n_inner": 20}  # So that no two sizes can be mixed up.
    base = parse_config(json.dumps(values).encode(), family)
    switches = [field.name for field in fields(base) if "bias" in field.name]
    heads = [(), LABELS, (*LABELS, LabelColumn("other", ("x", "y")))]
    for columns in heads if family in CLASSIFIERS else [()]:
        for biases in itertools.product([False, True], repeat=len(switches)):
            changes = dict(zip(switches, biases, strict=True))
            config = replace(base, label_columns=columns, **changes)
            built = [(name, tuple(x.shape)) for name, x in build_model(config).weights().items()]
            assert list(FAMILIES[family].weight_shapes(config).items()) == built


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_post_scores_as_it_does_alone(family):
    model = toy_families.random_model(family)
    alone = [toy_families.logits(model, [a], [b]) for a, b in zip(POSTS, SOURCES, strict=True)]
    packed = toy_families.logits(model, POSTS, SOURCES)
    np.testing.assert_allclose(packed, np.concatenate(alone), atol=1e-4)
    joined = toy_families.logits(model, [np.concatenate(POSTS)], [np.concatenate(SOURCES)])
    assert abs(joined - packed).max() > 1e-2


@pytest.mark.parametrize("family", CLASSIFIERS)
def test_an_encoder_gives_the_same_states_when_asked_for_a_few(family):
    model, (ids, numbers) = toy_families.random_model(family), toy_families.packed(POSTS)
    at = [9, 0, 16, 6]
    few = model.states(ids, numbers, Dropout(), tf.constant([at]))
    np.testing.assert_allclose(few, model.states(ids, numbers, Dropout()).numpy()[:, at], atol=1e-5)


@pytest.mark.parametrize("family", CLASSIFIERS)
def test_a_packed_post_is_classified_as_it_is_alone(family):
    model = toy_families.random_model(family, labels=LABELS)
    alone = np.concatenate([class_logits(model, [post]) for post in POSTS])
    np.testing.assert_allclose(class_logits(model, POSTS), alone, atol=1e-4)
    assert alone.std(axis=0).max() > 1e-3


@pytest.mark.extended
@pytest.mark.parametrize("family", FAMILIES)
def test_xla_finds_every_shape_static(family):
    assert has_xla()
    model = toy_families.random_model(family, layers=1)
    classifier = family in CLASSIFIERS and toy_families.random_model(
        family, labels=LABELS, layers=1
    )

    def gradients(ids, numbers, starts):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(toy_families.row_logits(model, (ids, numbers), (ids, numbers)))
            if classifier:
                texts = PackedTexts(ids, numbers, starts, starts)
                loss += tf.reduce_sum(classifier.class_logits(texts, Dropout()))
        return [x for x in tape.gradient(loss, tape.watched_variables()) if x is not None]

    compiled = tf.function(gradients, jit_compile=True, autograph=False)
    arguments = (*toy_families.packed(POSTS), tf.constant([[0, 5, 8]]))
    program = compiled.experimental_get_compiler_ir(*arguments)(stage="hlo")
    assert "dot(" in program
    assert "[<=" not in program  # How XLA writes a size that is known only when it runs.


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "classifies"), [*((x, False) for x in FAMILIES), *((x, True) for x in CLASSIFIERS)]
)
def test_logits_are_those_of_transformers_both_ways(family, classifies, transformers, tmp_path):
    kind = "AutoModelForSequenceClassification" if classifies else FAMILIES[family].kind.auto_class
    config = THEIR_CONFIGS[family] | {"model_type": family, "vocab_size": len(toys.PIECES)}
    config |= {"num_labels": 3, "bos_token_id": 2, "eos_token_id": 3}
    transformers("make", model=tmp_path / "theirs", kind=kind, config=config)
    (tmp_path / "theirs/tokenizer.json").write_bytes(toys.TOKENIZER.files["tokenizer.json"])
    convert(ConvertOptions(input=tmp_path / "theirs", output=tmp_path / "ours"))
    convert(ConvertOptions(input=tmp_path / "ours", output=tmp_path / "exported"))

    model = load_model(open_pretrained(str(tmp_path / "ours")))
    ours = class_logits(model, POSTS) if classifies else toy_families.logits(model, POSTS, SOURCES)
    inputs = [{"input_ids": post} for post in POSTS]
    if FAMILIES[family].kind is ENCODER_DECODER:
        pairs = zip(SOURCES, POSTS, strict=True)
        inputs = [{"input_ids": source, "decoder_input_ids": post} for source, post in pairs]
    for folder in ("theirs", "exported"):
        theirs = np.vstack(
            transformers("logits", model=tmp_path / folder, kind=kind, inputs=inputs)
        )
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert ours.std() > 0.1
