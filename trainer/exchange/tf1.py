"""Reads a checkpoint of Google's TF1 BERT, with its bert_config.json and vocab.txt beside it."""

import os
import re
from dataclasses import replace

import tensorflow as tf

from beam_pipelines.core.base.files import Folder, absolute, info
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.loading import import_tokenizer
from beam_pipelines.errors import UserError
from trainer.exchange.importing import imported
from trainer.families.bert import BertFamily
from trainer.families.config_files import parse_config
from trainer.families.family import Place
from trainer.model_folder.pretrained import Pretrained
from trainer.model_folder.weights import Arrays

_CONFIGS = ("bert_config.json", "config.json")
_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_SLOTS = ("/adam_m", "/adam_v")
_IRREGULAR = {
    "output_bias": Place("cls/predictions/output_bias"),
    "next_sentence.kernel": Place("cls/seq_relationship/output_weights", transposed=True),
    "next_sentence.bias": Place("cls/seq_relationship/output_bias"),
}


def find_tf1(path: Folder) -> str | None:
    """The prefix of the checkpoint that `path` names, or of the last one in that folder."""
    if not path.is_folder():
        prefix = _SUFFIX.sub("", path.path)
        return prefix if info(f"{prefix}.index") else None
    # The folder's `checkpoint` file is no help: it has the paths of the machine that wrote it.
    found = [name[: -len(".index")] for name in path.names("") if name.endswith(".index")]
    found.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    return path.join(found[-1]) if found else None


def open_tf1(prefix: str) -> Pretrained:
    folder = Folder.at(prefix.rpartition("/")[0] or ".")
    file = next(filter(folder.exists, _CONFIGS), None)
    if file is None:
        raise UserError(f"{prefix} needs the model's {_CONFIGS[0]} and vocab.txt beside it.")
    config = parse_config(folder.read(file), folder.join(file))
    config = replace(config, started_from=os.path.basename(absolute(folder.path)))
    preprocessing = Preprocessing.plain(import_tokenizer(folder.join("vocab.txt")))

    def read_tensors() -> Arrays:
        try:
            reader = tf.train.load_checkpoint(prefix)
            names = reader.get_variable_to_shape_map()
            return {name: reader.get_tensor(name) for name in names if not name.endswith(_SLOTS)}
        except (tf.errors.OpError, RuntimeError, IndexError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"{prefix} is damaged or lacks its .data file.\n{cause}") from None

    return imported(folder.path, config, preprocessing, read_tensors, _place)


def _place(name: str) -> Place:
    """transformers kept Google's names but for their punctuation and their last part."""
    if name in _IRREGULAR:
        return _IRREGULAR[name]
    module = BertFamily().place(name).name.rpartition(".")[0]
    module, leaf = module.replace("layer.", "layer_").replace(".", "/"), name.rpartition(".")[2]
    if module.endswith("LayerNorm"):
        leaf = "gamma" if leaf == "scale" else "beta"
    return Place(module if leaf == "table" else f"{module}/{leaf}")
