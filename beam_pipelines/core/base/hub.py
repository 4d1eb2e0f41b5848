"""Fetches files of a model on the Hugging Face hub: `owner/model`, or `owner/model@revision`."""

import os
import re
from collections.abc import Sequence
from typing import Any

from beam_pipelines.core.base.files import Folder
from beam_pipelines.errors import UserError

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?")


def is_hub_name(name: str) -> bool:
    """True if `name` is spelt as a hub name is, and does not start with a local path.

    So `models/typo` is no hub name if there is a folder `models`.
    """
    return bool(HUB_NAME.fullmatch(name)) and not os.path.exists(name.partition("/")[0])


def download(name: str, patterns: Sequence[str]) -> Folder:
    """Returns a local folder with those of the model's files that match `patterns`."""
    from huggingface_hub import get_session, snapshot_download
    from huggingface_hub.utils import tqdm

    class DelayedBar(tqdm):
        """Shows nothing for files that come from the cache."""

        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options, delay=2)

    hooks = get_session().event_hooks["request"]
    if _limit_waiting not in hooks:
        hooks.append(_limit_waiting)
    model, _, revision = name.partition("@")
    try:
        path = snapshot_download(
            model, revision=revision or None, allow_patterns=list(patterns), tqdm_class=DelayedBar
        )
    except Exception as error:  # Its errors have no common base but this.
        raise UserError(_error_message(error, name)) from None
    return Folder.at(path)


def name_with_commit(name: str, downloaded: Folder) -> str:
    """Returns `name` with `@` and the commit that was downloaded, whose hash names the folder."""
    return f"{name.partition('@')[0]}@{os.path.basename(downloaded.path)}"


def _limit_waiting(request: Any) -> None:
    """The client lists a model's files with no time limit, so a silent hub would hang a command."""
    from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT

    limits = request.extensions["timeout"]
    request.extensions["timeout"] = {name: limits[name] or HF_HUB_ETAG_TIMEOUT for name in limits}


def _error_message(error: BaseException, name: str) -> str:
    from huggingface_hub import errors

    model, _, revision = name.partition("@")
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error.__cause__, errors.HfHubHTTPError):  # A miss in the cache may hide it.
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated. Accept its terms on its page of the hub, then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision}. After the @, give a branch, tag or commit."
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        return (
            f"{model} is not a folder, and the Hugging Face hub shows no model of that name. "
            f"Check the spelling. If the model is private, {log_in}."
        )
    cause = str(error.__cause__ or error).partition("\n")[0]
    return (
        f"{name} is not a folder, and could not be fetched from the Hugging Face hub. Check the "
        f"connection and HF_HUB_OFFLINE, or name a folder that holds the model.\n{cause}"
    )
