"""rondine-ui: a web page that runs the other commands."""

import importlib.util
import ipaddress
import os
from collections.abc import Sequence
from dataclasses import dataclass

from beam_pipelines.core.options import cli
from beam_pipelines.core.options.cli import Options, option
from beam_pipelines.errors import UserError

# The password is not a flag, because other users could read that in the process list.
_PASSWORD_VARIABLE = "RONDINE_UI_PASSWORD"


@dataclass(frozen=True, kw_only=True)
class UiOptions(Options):
    """Serves a page that goes from raw posts to a classifier and a labelled table.

    rondine-ui --workdir=rondine-work --folder=~/tweets
    """

    workdir: str = option("Where uploads, datasets, models and settings are kept.", "rondine-work")
    folder: Sequence[str] = option("Another folder that the page may use. Repeatable.", ())
    port: int = option("The port to listen on; 0 takes a free one.", 7860, minimum=0, maximum=65535)
    host: str = option(
        f"The address to listen on. Any but loopback needs a password in {_PASSWORD_VARIABLE}.",
        "127.0.0.1",
    )
    max_upload_mb: int = option("The largest file that can be uploaded.", 1024, minimum=1)


def ui(options: UiOptions) -> None:
    """Serves the page until it is interrupted."""
    password = os.environ.pop(_PASSWORD_VARIABLE, "")  # Jobs have no need of it.
    if not password and not _is_loopback(options.host):
        raise UserError(
            f"--host={options.host} lets other machines in, so it needs a password. "
            f"Put one in the environment variable {_PASSWORD_VARIABLE}.",
            flag="host",
        )
    if not importlib.util.find_spec("gradio"):
        raise UserError(
            "The page needs Gradio. In Rondine's folder, run: "
            "pip install -c constraints.txt '.[ui]'"
        )
    from trainer.web.folders import AllowedFolders

    folders = AllowedFolders.open(options.workdir, options.folder)
    folders.confine_process()  # Libraries read their settings as they are imported.
    from trainer.web.server import serve

    serve(
        folders,
        host=options.host,
        port=options.port,
        password=password,
        max_upload_mb=options.max_upload_mb,
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def main() -> None:
    cli.run(UiOptions, ui)


if __name__ == "__main__":
    main()
