"""Opens a checkpoint of Google's TF1 BERT, with its bert_config.json and vocab.txt beside it."""

import os
import re
from dataclasses import replace

from beam_pipelines.core.base.files import Folder, absolute, info
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.loading import load_tokenizer
from beam_pipelines.errors import UserError
from trainer.exchange.importing import import_model
from trainer.exchange.tensor_bundle import UnsupportedBundle, read_tensor_bundle
from trainer.families.bert import BertFamily
from trainer.families.config_files import parse_config
from trainer.families.family import TensorLocation, Tensors
from trainer.model_folder.pretrained import Pretrained

_CONFIG_FILES = ("bert_config.json", "config.json")
_FILE_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_OPTIMIZER_SLOTS = ("/adam_m", "/adam_v")
_IRREGULAR_NAMES = {
    "output_bias": TensorLocation("cls/predictions/output_bias"),
    "next_sentence.kernel": TensorLocation("cls/seq_relationship/output_weights", transposed=True),
    "next_sentence.bias": TensorLocation("cls/seq_relationship/output_bias"),
}


def find_tf1(path: Folder) -> str | None:
    """Returns the prefix of the checkpoint that `path` names, or of the last one in that folder."""
    if not path.is_folder():
        prefix = _FILE_SUFFIX.sub("", path.path)
        return prefix if info(f"{prefix}.index") else None
    # The folder's `checkpoint` file is no help: it has the paths of the machine that wrote it.
    prefixes = [name.removesuffix(".index") for name in path.names("") if name.endswith(".index")]
    prefixes.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    return path.join(prefixes[-1]) if prefixes else None


def open_tf1(prefix: str) -> Pretrained:
    folder = Folder.at(prefix.rpartition("/")[0] or ".")
    config_file = next(filter(folder.exists, _CONFIG_FILES), None)
    if config_file is None:
        raise UserError(f"{prefix} needs the model's {_CONFIG_FILES[0]} and vocab.txt beside it.")
    config = parse_config(folder.read(config_file), folder.join(config_file))
    config = replace(config, started_from=os.path.basename(absolute(folder.path)))
    preprocessing = Preprocessing.plain(load_tokenizer(folder.join("vocab.txt")))
    return import_model(
        folder.path,
        config,
        preprocessing,
        read_tensors=lambda: _read_tensors(prefix),
        locate=_locate,
    )


def _read_tensors(prefix: str) -> Tensors:
    try:
        return read_tensor_bundle(prefix, lambda name: not name.endswith(_OPTIMIZER_SLOTS))
    except (ValueError, FileNotFoundError) as error:
        raise UserError(f"{prefix} is damaged or lacks its .data file.\n{error}") from None
    except UnsupportedBundle as error:
        raise UserError(f"{prefix} cannot be read: {error}, which is not supported.") from None


def _locate(name: str) -> TensorLocation:
    """Returns where Google's code keeps our weight `name`.

    transformers kept Google's names, except for their punctuation and their last part.
    """
    if name in _IRREGULAR_NAMES:
        return _IRREGULAR_NAMES[name]
    module = BertFamily().locate(name).name.rpartition(".")[0]
    scope = module.replace("layer.", "layer_").replace(".", "/")
    parameter = name.rpartition(".")[2]
    if scope.endswith("LayerNorm"):
        parameter = "gamma" if parameter == "scale" else "beta"
    return TensorLocation(scope if parameter == "table" else f"{scope}/{parameter}")
