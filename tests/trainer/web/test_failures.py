"""What the page says and offers when the machine or the network fails a real command."""

import os
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.posts import made_up
from tests.trainer.web.test_jobs import until
from tests.trainer.web.test_views import words_of
from trainer.web import submissions, views
from trainer.web.state import AppState, PageSettings

pytestmark = pytest.mark.extended

# The hub's client reads its address as it is imported, so the form is sent in another process.
START_FROM_THE_HUB = """
import sys
from beam_pipelines.errors import UserError
from trainer.web import submissions
from trainer.web.state import AllowedFolders, AppState
app = AppState(AllowedFolders.open(sys.argv[1]))
values = {"input": ["uploads/posts.csv"], "base_model": "owner/model"}
try:
    app.start_job("prepare", submissions.prepare_job, values)
except UserError as error:
    print(len(app.jobs.of_kind("prepare")), error)
"""
TINY = {"model": "bert-tiny", "layers": "1", "width": "32", "heads": "2", "train_batch_size": "2"}


class Failing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(500)


@pytest.fixture(params=["fails", "hangs"])
def hub_port(request):
    if request.param == "hangs":
        with socket.create_server(("127.0.0.1", 0)) as silent:
            yield silent.getsockname()[1]
        return
    with HTTPServer(("127.0.0.1", 0), Failing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_a_hub_that_fails_or_hangs_is_named_and_starts_no_job(app, tmp_path, hub_port):
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{hub_port}", "no_proxy": "127.0.0.1"}
    hub |= {"HF_HUB_OFFLINE": "0"}
    hub |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_ETAG_TIMEOUT": "1"}
    command = [sys.executable, "-c", START_FROM_THE_HUB, app.folders.workdir]
    said = subprocess.check_output(command, env=os.environ | hub, text=True, timeout=120)
    assert said.startswith("0 owner/model is not a folder, and could not be fetched from the Hugg")


def test_after_a_missing_device_and_a_kill_for_memory_a_smaller_model_trains(folders, monkeypatch):
    def start(kind, build, **values):
        return app.start_job(kind, build, values)

    def train(**values):
        return start("train", submissions.train_job, data="data/a", name="m", **TINY | values)

    def status(job):
        app.jobs.wait()
        return words_of(views.job_status(app, job))

    app = AppState(folders)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (folders.uploads / "a.txt").write_text("\n".join(made_up(60)))
    plain = {"profile": "none", "tokenizer": "char", "max_seq_length": "32"}
    assert (
        status(start("prepare", submissions.prepare_job, input=["uploads/a.txt"], **plain))
        == "a done"
    )

    app.save_settings(PageSettings(device="gpu"))
    shown = status(train())
    assert shown.startswith("m failed TensorFlow sees no GPU")
    assert shown.endswith("choose “Device” = cpu in Settings.")

    app.save_settings(PageSettings(device="cpu"))
    job = train(num_train_steps="1000000", save_checkpoints_steps="1")
    until(lambda: app.catalog.paths("model") or not job.is_active)
    os.kill(job.pid, signal.SIGKILL)  # So does the system, when memory runs out.
    assert "for want of memory" in status(job)

    job = train(num_train_steps="2", width="16")
    assert status(job) == "m done"
    assert "starts afresh" in words_of(views.training_result(app, job))
    widths = {model: app.catalog.config(model).width for model in app.catalog.paths("model")}
    assert widths == {"models/m": 16, "models/m-failed": 32}
