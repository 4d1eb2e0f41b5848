"""Refuses data that a run cannot go on with, or cannot mix."""

from collections.abc import Sequence
from dataclasses import asdict

from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from trainer.model_folder.checkpoints import DataVersion


def check_normalizer(name: str, own: Preprocessing, other: Preprocessing, advice: str) -> None:
    theirs, ours = asdict(own.settings), asdict(other.settings)
    if changed := [f"{k} is {x}, not {ours[k]}" for k, x in theirs.items() if x != ours[k]]:
        raise UserError(f"{name} has another normalizer: its {'; '.join(changed)}.\n{advice}")


def check_same_data(model: str, before: Sequence[DataVersion], now: Sequence[DataVersion]) -> None:
    """The data may have moved and gained commits. The first release's checkpoints name none."""
    advice = f"To go on from its weights, give --init_checkpoint={model} and a new --model_dir."
    if before and {each.id for each in before} != {each.id for each in now}:
        names = " and ".join(each.path for each in before)
        raise UserError(f"{model} was trained on other data: what was then in {names}. {advice}")
    reached = {each.id: each.commit for each in before}
    for each in now:
        if each.commit < reached.get(each.id, 0):
            raise UserError(
                f"{each.path} ends at commit {each.commit:,}, but {model} has read it up to "
                f"commit {reached[each.id]:,}. {advice}"
            )
