"""The starts of runs that are only planned, and so need no weights."""

from beam_pipelines.core.preprocessing import Preprocessing
from tests.trainer import toys
from trainer.model_folder.checkpoints import Checkpoint, State
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.training.start import Start

PLAIN = Preprocessing.plain(toys.TOKENIZER)


def start_from(config):
    source = Pretrained("base", config, PLAIN, dict)
    return Start(ModelFolder("m"), config, PLAIN, pretrained=source, origin="base")


def resumed_with(config, settings):
    checkpoint = Checkpoint(None, State(step=5, settings=settings), {}, {})
    return Start(ModelFolder("m"), config, PLAIN, resumed=checkpoint, origin="base")
