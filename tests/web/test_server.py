"""The command, and who and what its server lets in."""

import subprocess
import sys

import httpx
import psutil
import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from beam_pipelines.errors import UserError
from tests.web.driving import serving
from trainer.ui import UiOptions, ui
from trainer.web.folders import Folders
from trainer.web.gate import Gate
from trainer.web.jobs import Job, Jobs


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "trainer.ui", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--workdir" in run.stdout
    assert not any(name in run.stderr for name in ("gradio", "tensorflow", "numpy"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({}, r"needs Gradio.*pip install -c constraints\.txt '\.\[ui\]'"),
        ({"host": "0.0.0.0"}, "needs a password"),
        ({"host": ""}, "needs a password"),
    ],
)
def test_a_start_that_cannot_work_writes_nothing(tmp_path, monkeypatch, flags, words):
    monkeypatch.delenv("RONDINE_UI_PASSWORD", raising=False)
    monkeypatch.setitem(sys.modules, "gradio", None)
    with pytest.raises(UserError, match=words):
        ui(UiOptions(workdir=tmp_path / "work", **flags))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:7860", "origin": "http://localhost:7860"}, 200),
        ({"host": "[::1]:7860"}, 200),
        ({"host": "example.org:7860"}, 403),
        ({"host": "["}, 403),
        ({"host": "localhost:7860", "origin": "http://localhost:8000"}, 403),
        ({"host": "localhost:7860", "origin": "null"}, 403),
    ],
)
def test_without_a_password_only_the_page_itself_is_served(headers, status):
    client = TestClient(Gate(PlainTextResponse("in"), "127.0.0.1", ""))
    assert client.post("/", headers=headers).status_code == status


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    top = tmp_path_factory.mktemp("served")
    (top / "secret.txt").write_text("not for the page")
    jobs = Jobs(Folders.open(str(top / "work")))  # As if an earlier server had left one running.
    jobs.start(job := Job("train", "a", "a", [["python", "-c", "import time; time.sleep(600)"]]))
    environment = {"RONDINE_UI_PASSWORD": "però:1", "GRADIO_ALLOWED_PATHS": str(top)}
    with (
        serving(top / "work", "--max_upload_mb=1", **environment) as server,
        httpx.Client(
            base_url=server.url, auth=("", "però:1"), timeout=120, trust_env=False
        ) as client,
    ):
        client.top = top
        yield client
        assert job.is_active
    assert server.process.returncode == 0
    assert not psutil.pid_exists(job.pid), "a server that is stopped must stop its jobs"


@pytest.mark.parametrize("path", ["/", "/config", "/exports/a.zip", "/gradio_api/upload"])
def test_every_address_needs_the_password(client, path):
    for auth in (None, ("però:1", ""), ("", "però")):
        assert client.get(path, auth=auth).status_code == 401


def test_analytics_are_off(client):
    assert client.get("/config").json()["analytics_enabled"] is False


def test_an_oversized_upload_is_refused(client):
    def upload(size):
        return client.post("/gradio_api/upload", files={"files": ("posts.txt", b"a" * size)})

    assert upload(2**20 + 1).status_code == 413
    [kept] = upload(2**20).json()
    assert kept.startswith(str(client.top / "work"))


def test_only_exports_can_be_downloaded(client):
    (client.top / "work/exports/a.zip").write_text("an export")
    (client.top / "work/exports/link.zip").symlink_to(client.top / "secret.txt")
    assert client.get("/exports/a.zip").text == "an export"
    for path in [
        "/exports/link.zip",
        "/exports/%2e%2e/%2e%2e/secret.txt",
        f"/gradio_api/file={client.top}/secret.txt",
        f"/gradio_api/file={client.top}/work/uploads/sample-posts-it.txt",
    ]:
        assert client.get(path).status_code in (403, 404)
