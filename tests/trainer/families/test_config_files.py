"""Reading presets and the configs that other programs wrote."""

import json

import pytest

from beam_pipelines.core.options.preprocessing import TRAINABLE_MODEL_TYPES
from beam_pipelines.errors import UserError
from tests.trainer import toys
from trainer.families import FAMILIES
from trainer.families.config_files import parse_config, preset_names, read_preset


@pytest.mark.parametrize("name", preset_names())
def test_presets_take_their_vocabulary_size_from_the_data(name):
    assert parse_config(read_preset(name), name, 1234).vocab_size == 1234


def test_a_stock_config_loads_without_optional_keys_and_with_extra_ones():
    stock = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    stock |= {"intermediate_size": 4, "vocab_size": 9, "directionality": "bidi"}
    config = parse_config(json.dumps(stock).encode("utf-8-sig"), "stock.json", 9)
    assert (config.hidden_act, config.max_position_embeddings) == ("gelu", 512)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "16"}, "hidden_size is '16'"),
        ({"num_attention_heads": 3}, "multiple of num_attention_heads"),
        ({"hidden_dropout_prob": 1}, "hidden_dropout_prob is 1"),
        ({"hidden_act": "swish"}, "hidden_act is 'swish'"),
        ({"model_type": "t5"}, "model_type is 't5'"),
        ({"vocab_size": 30522}, "vocab_size 30522, but the tokenizer has 26"),
    ],
)
def test_a_bad_config_is_refused_by_key(change, message):
    with pytest.raises(UserError, match=f"my.json.*{message}"):
        parse_config(json.dumps(toys.SIZES | change).encode(), "my.json", 26)


@pytest.mark.extended
def test_albertos_config_loads(shared_data):
    config = parse_config((shared_data / "alberto/bert_config.json").read_bytes(), "alberto")
    assert (config.vocab_size, config.num_hidden_layers) == (128_000, 12)


@pytest.mark.parametrize(
    ("layers", "period"),
    [("FssF", 3), ("FsFsF", 2), ("FF", 1), ("Fss", 3), ("sF", None), ("FFs", None)],
)
def test_modernberts_layer_types_become_a_period(layers, period):
    types = [{"F": "full_attention", "s": "sliding_attention"}[letter] for letter in layers]
    content = json.dumps(toys.SIZES | {"model_type": "modernbert", "layer_types": types}).encode()
    if period:
        assert parse_config(content, "my.json", 26).global_attn_every_n_layers == period
    else:
        with pytest.raises(UserError, match="layer_types must have"):
            parse_config(content, "my.json", 26)


def test_prepare_takes_a_base_model_of_every_family_and_no_other():
    assert sorted(TRAINABLE_MODEL_TYPES) == sorted(FAMILIES)
