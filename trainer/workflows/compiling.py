"""Writes a compiled classifier for the pipelines, which run this module as a child process.

Its arguments are the model and the folder to write. It prints a user's mistake on standard output.
"""

import os
import sys

import orjson
import xxhash

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.classifier.compiled import Description, write_classifier
from beam_pipelines.errors import UserError
from trainer.exchange.opening import open_pretrained
from trainer.labels.history import TrainingHistory
from trainer.model_folder.folder import ModelFolder
from trainer.prediction.compiling import compiled_graph, model_digest


def write_compiled(model: str, folder: Folder) -> None:
    source = open_pretrained(model)
    source.check_head()
    if not source.config.is_classifier:
        raise UserError(f"{model} is not a classifier. Make one with rondine-finetune.")
    preprocessing = source.preprocessing
    identity = xxhash.xxh3_128(orjson.dumps([model_digest(source), source.max_tokens]))
    for content in preprocessing.files.values():
        identity.update(content)
    description = Description(
        name=os.path.basename(source.name.rstrip("/")),
        identity=identity.hexdigest(),
        label_columns=source.config.label_columns,
        max_tokens=source.max_tokens,
    )
    # By these, rondine-estimate tells which of a dataset's posts are no fair sample.
    history = TrainingHistory.read(ModelFolder.at(source.name)) if source.state.step else None
    for name, content in history.keys_only().files.items() if history else ():
        folder.write(name, content)
    write_classifier(folder, description, compiled_graph(source, "logits"), preprocessing)


if __name__ == "__main__":
    try:
        write_compiled(sys.argv[1], Folder(sys.argv[2]))
    except (UserError, OSError) as error:
        print(error)
        sys.exit(1)
