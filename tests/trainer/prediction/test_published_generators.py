"""GPT and BART against PyTorch transformers and against nanoGPT's published result."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from beam_pipelines.core.options import cli
from tests.trainer import toy_families, toys
from tests.trainer.hub_models import downloaded
from trainer.convert import ConvertOptions, convert
from trainer.exchange.opening import open_pretrained
from trainer.families import FAMILIES
from trainer.families.config import config_differences
from trainer.models.model import load_model
from trainer.prediction.generation.bart import BartGenerator
from trainer.prediction.generation.decoding import Sampling
from trainer.prediction.generation.gpt import GenerationSettings, GptGenerator
from trainer.train import TrainOptions, train
from trainer.training.start import read_config

pytestmark = [pytest.mark.extended, pytest.mark.filterwarnings("ignore:You are using a softmax")]

TOKENS, BEAMS = 20, [1, 3]


@pytest.fixture(scope="module")
def compare(peer_python, tmp_path_factory):
    """Holds a model to the ids, logits and outputs that transformers gets from `folder`."""
    command = [peer_python, Path(__file__).with_name("generation_oracle.py")]
    output = tmp_path_factory.mktemp("oracle") / "logits.npz"

    def check(source, folder, texts):
        is_gpt = source.config.model_type == "gpt2"
        job = {"model": folder, "kind": FAMILIES[source.config.model_type].kind.auto_class}
        job |= {"texts": texts, "beams": BEAMS[: 1 if is_gpt else 2], "tokens": TOKENS}
        print(json.dumps(job | {"output": output}, default=str), file=peer.stdin, flush=True)
        model = load_model(source)
        theirs = json.loads(peer.stdout.readline())
        assert not theirs["missing"]
        ours = (check_gpt if is_gpt else check_bart)(model, source.preprocessing, texts, theirs)
        pairs = list(zip(ours, np.load(output).values(), strict=True))
        difference = max(np.abs(a - b).max() for a, b in pairs)
        print(f"{source.name}: logits differ by at most {difference:.1e}")
        assert difference < 1e-4 < pairs[0][1].std()

    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        yield check


def check_gpt(model, preprocessing, texts, theirs):
    generator = GptGenerator(model, preprocessing, GenerationSettings(Sampling(0), TOKENS))
    assert list(map(generator.encode, texts)) == theirs["ids"]
    for ids, (written,) in zip(theirs["ids"], theirs["written"], strict=True):
        new = [token for (token,) in generator.tokens(ids, [np.random.default_rng()])]
        end = [preprocessing.tokenizer.special.end] * (len(new) < TOKENS)
        assert ids + new + end == written
    return [np.concatenate(list(decoded_logits(generator, ids))) for ids in theirs["ids"]]


def decoded_logits(generator, ids):
    """Those that generation picks from, token by token through the cache."""
    cache = ()
    for token in ids:
        logits, cache = generator.forward(tf.constant([[token]]), cache)
        yield logits.numpy()


def check_bart(model, preprocessing, texts, theirs):
    fill, sources = BartGenerator(model, preprocessing), theirs["ids"]
    assert list(map(fill.encode, texts)) == sources
    for index, beams in enumerate(BEAMS):
        written = [each[index][2:] for each in theirs["written"]]
        assert fill.tokens(sources, beams, TOKENS - 1) == written
    pairs = zip(theirs["written"], sources, strict=True)
    return [toy_families.logits(model, [written[0]], [ids]) for written, ids in pairs]


def test_distilgpt2_is_the_same_here(compare):
    texts = ["The weather in Rome is", "RT @ada: can't wait for #Sanremo 😂\nTonight"]
    folder = downloaded("distilbert/distilgpt2")
    compare(open_pretrained("distilbert/distilgpt2"), folder, texts)


def test_bart_base_is_the_same_here(compare):
    folder, source = downloaded("facebook/bart-base"), open_pretrained("facebook/bart-base")
    compare(source, folder, ["The train to [MASK] is late again.", "We ate [MASK] and then [MASK]"])
    preset = read_config("bart-base", source.config.vocab_size)
    assert config_differences(preset, source.config, ["decoder_start_token_id"]) == []


@pytest.mark.parametrize(
    ("family", "texts"),
    [("gpt2", ["pasta pizza", "gol"]), ("bart", ["gol palla [MASK] stadio", "sole [MASK]"])],
)
def test_a_model_trained_here_is_the_same_there(family, texts, compare, dataset, tmp_path_factory):
    folder = toy_families.trained(family, dataset, tmp_path_factory)
    exported = tmp_path_factory.mktemp("exported")
    convert(ConvertOptions(input=folder, output=exported))
    compare(open_pretrained(str(folder)), exported, texts)


def test_the_shakespeare_recipes_reach_nanogpts_loss(shared_data, compare, tmp_path):
    data, model = tmp_path / "data", tmp_path / "model"
    flags = [f"--input={shared_data / 'text/tinyshakespeare.txt'}", f"--output={data}"]
    prepare = [sys.executable, "-m", "beam_pipelines.prepare", "--flagfile=shakespeare-prepare"]
    subprocess.run([*prepare, *flags], check=True, cwd=toys.ROOT)
    flags = ["--flagfile=shakespeare-train", f"--data={data}", f"--model_dir={model}"]
    options = cli.parse(TrainOptions, flags)
    outcome, source = train(options), open_pretrained(str(model))
    config = source.config
    assert (config.n_layer, config.n_head, config.n_embd, config.n_positions) == (4, 4, 128, 64)
    assert (outcome.step, options.train_batch_size, config.resid_pdrop) == (2000, 12, 0)
    assert outcome.metrics["loss"] <= 1.88

    convert(ConvertOptions(input=model, output=tmp_path / "exported"))
    compare(source, tmp_path / "exported", ["ROMEO:\nO, she", "To be"])
