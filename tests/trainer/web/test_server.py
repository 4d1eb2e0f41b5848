"""The command, and who and what its server lets in."""

import os
import re
import stat
import subprocess
import sys

import httpx
import psutil
import pytest
from starlette.responses import PlainTextResponse
from starlette.routing import WebSocketRoute
from starlette.testclient import TestClient, WebSocketDenialResponse

from beam_pipelines.errors import UserError
from tests.trainer.web.browser import serving
from tests.trainer.web.stand_ins import past_job
from trainer.ui import UiOptions, ui
from trainer.web.access import AccessMiddleware, Credentials
from trainer.web.folders import AllowedFolders
from trainer.web.jobs import Job, JobRunner
from trainer.web.server import build_asgi_app


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "trainer.ui", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--workdir" in run.stdout
    assert not any(name in run.stderr for name in ("gradio", "tensorflow", "numpy"))


@pytest.mark.extended
def test_the_server_loads_neither_tensorflow_nor_beam(app):
    program = f"""
import sys
from trainer.web import prepare_tab, server, submissions
app = server.AppState(server.AllowedFolders.open({str(app.folders.workdir)!r}))
server.build_asgi_app(app, server.Credentials("127.0.0.1"), 1)
values = dict.fromkeys(prepare_tab._PREVIEW_FLAGS) | dict(input=["uploads/posts.csv"])
values["file_settings"] = dict()
assert "ciao a tutti" in prepare_tab._render_preview(app, values | dict(language="none"))
submissions.train_job(app, dict(data="data/posts", model="bert-tiny"))
submissions.prediction_request(app, dict(model_dir="models/bert-tiny", text="a [MASK]"))
print([name for name in ("tensorflow", "keras", "apache_beam") if name in sys.modules])
"""
    environment = os.environ | {"GRADIO_ANALYTICS_ENABLED": "False"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"[]\n"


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
    client = TestClient(
        AccessMiddleware(PlainTextResponse("in"), credentials := Credentials("127.0.0.1"))
    )
    assert client.post(f"/?token={credentials.token}", headers=headers).status_code == status


def routes_of(app, above=""):
    """Each (method, path), with a word in the place of every parameter."""
    for route in app.routes:
        if inner := getattr(route, "original_router", None):
            yield from routes_of(inner, above)
            continue
        path = above + re.sub(r"\{[^}]*\}", "x", route.path)
        if getattr(route, "routes", None):
            yield from routes_of(route, path)
        elif isinstance(route, WebSocketRoute):
            yield "WEBSOCKET", path
        else:
            yield from ((method, path) for method in getattr(route, "methods", None) or ["GET"])


def test_every_route_needs_the_token(app):
    credentials, other = Credentials("127.0.0.1"), Credentials("127.0.0.1")
    (app.folders.exports / "a.zip").write_text("an export")
    api = build_asgi_app(app, credentials, 1)
    client = TestClient(api, base_url="http://localhost:7860")
    routes = {*routes_of(api), ("GET", "/exports/a.zip"), ("WEBSOCKET", "/")}
    assert {("GET", "/config"), ("POST", "/gradio_api/upload"), ("GET", "/favicon.ico")} < routes
    for method, path in routes:
        if method == "WEBSOCKET":
            with (
                pytest.raises(WebSocketDenialResponse) as denial,
                client.websocket_connect(f"ws://localhost:7860{path}"),
            ):
                pass
            assert "token" in denial.value.text
            continue
        for query, cookie in [("", ""), (f"?token={other.token}", other.token), ("?token=è", "")]:
            headers = {"cookie": f"rondine-token-7860={cookie}"}
            answer = client.request(method, path + query, headers=headers)
            assert answer.status_code == 403, (method, path)
            assert credentials.token not in f"{answer.headers}{answer.text}"

    assert client.get(credentials.url(7860)).status_code == 200
    assert client.get("http://127.0.0.1:7860/exports/a.zip").text == "an export"
    (app.folders.uploads / "sheet.csv").write_text("id,text,chance,label")
    assert (
        client.get("http://127.0.0.1:7860/sheet?path=uploads/sheet.csv").text
        == "id,text,chance,label"
    )
    assert client.get("http://127.0.0.1:7860/sheet?path=uploads/posts.csv").status_code == 404


def test_the_work_folder_is_closed_to_other_accounts(tmp_path):
    def is_private(path):
        return not stat.S_IMODE(path.stat().st_mode) & 0o077

    for folder in ("older/data", "shared/data", "shared/theirs"):
        (tmp_path / folder).mkdir(parents=True)
        for path in (tmp_path / folder, (tmp_path / folder).parent):
            path.chmod(0o755)
    for name in ("new", "older", "shared"):
        AllowedFolders.open(str(tmp_path / name))
    assert is_private(tmp_path / "new")
    assert is_private(tmp_path / "older")
    shared = tmp_path / "shared"
    assert {x.name for x in (shared, *shared.iterdir()) if not is_private(x)} == {
        "shared",
        "theirs",
    }


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    top = tmp_path_factory.mktemp("served")
    (top / "secret.txt").write_text("not for the page")
    jobs = JobRunner(
        AllowedFolders.open(str(top / "work"))
    )  # As if an earlier server had left one running.
    report = past_job(jobs, "prepare", "data/a")
    jobs.start(job := Job("train", "a", "a", [["python", "-c", "import time; time.sleep(600)"]]))
    environment = {"RONDINE_UI_PASSWORD": "però:1", "GRADIO_ALLOWED_PATHS": str(top)}
    with (
        serving(top / "work", "--max_upload_mb=1", **environment) as server,
        httpx.Client(
            base_url=server.url, auth=("", "però:1"), timeout=120, trust_env=False
        ) as client,
    ):
        client.top, client.report = top, f"/reports/{report.id}"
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
    assert not os.stat(kept).st_mode & 0o077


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


def test_a_report_has_an_address_and_can_run_nothing(client):
    assert client.get(client.report).status_code == 404
    (client.top / "work/data/a").mkdir(parents=True)
    (client.top / "work/data/a/report.html").write_text("a report")
    answer = client.get(client.report)
    assert answer.text == "a report"
    assert "sandbox" in answer.headers.get_list("content-security-policy")
