"""Opens the trained model that a flag names, whichever program wrote it."""

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hub import is_hub_name
from beam_pipelines.core.base.json_files import read_json
from beam_pipelines.errors import UserError
from trainer.model_folder.folder import CONFIG, ModelFolder
from trainer.model_folder.pretrained import Pretrained


def open_pretrained(name: str) -> Pretrained:
    """Opens a model folder, a TF1 checkpoint, a Hugging Face folder or a name on the hub."""
    folder = Folder.at(name)
    if is_model_folder(folder):
        return Pretrained.from_folder(ModelFolder.at(name))
    # These load ml_dtypes, which takes as long as all the rest of answering one text.
    from trainer.exchange import huggingface
    from trainer.exchange.tf1 import find_tf1, open_tf1

    if not huggingface.has_weights(folder) and (prefix := find_tf1(folder)):
        return open_tf1(prefix)
    if folder.exists(huggingface.CONFIG):
        return huggingface.open_huggingface(name)
    if is_hub_name(name):
        return huggingface.open_huggingface(name, on_hub=True)
    if models := [child for child in folder.names("") if folder.exists(f"{child}/{CONFIG}")]:
        paths = ", ".join(map(folder.join, sorted(models)[:10]))
        raise UserError(
            f"{name} is not a model folder, but holds several models. Name one: {paths}."
        )
    raise UserError(
        f"{name} is not a model folder: it has neither a {CONFIG} nor a TF1 checkpoint. "
        "Make one with rondine-train or rondine-convert."
    )


def is_model_folder(folder: Folder) -> bool:
    """True if Rondine trained or converted it. An export has a config.json of another form."""
    return folder.exists(CONFIG) and "format_version" in read_json(folder, CONFIG)
