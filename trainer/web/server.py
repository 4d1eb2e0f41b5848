"""Serves the page, and stops its jobs when it is stopped itself."""

import contextlib
import signal
import socket

import fastapi
import gradio as gr
import uvicorn
from fastapi.responses import FileResponse, PlainTextResponse, Response
from starlette.staticfiles import StaticFiles

from beam_pipelines.core.base.console import say
from beam_pipelines.errors import UserError
from trainer.web.access import AccessMiddleware, Credentials
from trainer.web.folders import AllowedFolders
from trainer.web.input_files import add_sample_posts
from trainer.web.page import CSS, HEAD, ICON, THEME, build_page
from trainer.web.state import AppState


def serve(
    folders: AllowedFolders, *, host: str, port: int, password: str, max_upload_mb: int
) -> None:
    """Prints the page's address, and serves it until SIGINT or SIGTERM."""
    listener = _listen(host, port)
    add_sample_posts(folders)
    app = AppState(folders)
    credentials = Credentials(host, password)
    # An open page never hangs up, so there is no use in waiting for it.
    config = uvicorn.Config(
        build_asgi_app(app, credentials, max_upload_mb),
        log_level="critical",
        timeout_graceful_shutdown=1,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # It raises KeyboardInterrupt.
    try:
        print(f"Open {credentials.url(listener.getsockname()[1])} in a browser.", flush=True)
        with listener, contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
    finally:
        _stop_children(app)


def build_asgi_app(app: AppState, credentials: Credentials, max_upload_mb: int) -> fastapi.FastAPI:
    """Returns the page, with routes for exports, sheets and reports, behind the access check."""

    def dataset_report(job_id: str) -> Response:
        """A report holds posts, so it may run no script and has none of the page's rights."""
        job = app.jobs.get(job_id)
        with contextlib.suppress(UserError):
            file = app.folders.resolve(f"{job.output}/report.html") if job else None
            if file and file.is_file():
                return FileResponse(file, headers={"Content-Security-Policy": "sandbox"})
        return PlainTextResponse("This dataset has been moved or deleted.", 404)

    def sheet_file(path: str) -> Response:
        """A sheet can be downloaded wherever it lies, but no other file can."""
        if not app.catalog.is_sheet(path):
            return PlainTextResponse("This sheet has been moved or deleted.", 404)
        file = app.folders.resolve(path)
        return FileResponse(file, filename=file.name, headers={"Cache-Control": "no-store"})

    api = fastapi.FastAPI(openapi_url=None)
    api.add_middleware(AccessMiddleware, credentials=credentials)
    api.add_api_route("/favicon.ico", lambda: FileResponse(ICON))
    api.add_api_route("/start-id", lambda: app.start_id)
    api.add_api_route("/reports/{job_id}", dataset_report)
    api.add_api_route("/sheet", sheet_file)
    api.mount("/exports", StaticFiles(directory=app.folders.exports))
    return gr.mount_gradio_app(
        api,
        build_page(app),
        "/",
        theme=THEME,
        css=CSS,
        head=HEAD,
        max_file_size=f"{max_upload_mb}mb",
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        show_error=False,
    )


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]  # The rest repeats the address.
        raise UserError(
            f"Cannot listen on {host}:{port}: {reason}. Change --port or --host."
        ) from None


def _stop_children(app: AppState) -> None:
    app.model_process.unload()
    for job in app.jobs.active():
        say(f"Stopping {job.name}. The page can resume it.")
        app.jobs.stop(job)
    app.jobs.wait()
