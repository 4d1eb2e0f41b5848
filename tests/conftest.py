"""Keeps every test on loopback, and decides what a missing peer or data folder means."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from hypothesis import settings

from beam_pipelines.core.base import gcs
from tests.fake_bucket import FakeBucket

_CACHE = tempfile.TemporaryDirectory()  # Compiled graphs go here, and not into the user's home.

os.environ.update(
    RONDINE_CACHE=_CACHE.name,
    CUDA_VISIBLE_DEVICES="",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    RONDINE_AUTHOR_KEY="a key for tests",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    TF_CPP_MIN_LOG_LEVEL="3",
)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public test data, which is not part of the project."""
    folder = Path(os.environ.get("RONDINE_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"needs the public test data in {folder} (or set RONDINE_DATA)")
    return folder


@pytest.fixture(scope="session")
def peer_python():
    """The Python of the environment that holds the peers; `make peers` builds it."""
    python = Path(os.environ.get("RONDINE_PEERS", ROOT / ".venv-peers")) / "bin" / "python"
    if not python.exists():
        pytest.skip("needs the peers: run `make peers`")
    return python


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("RONDINE_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def gcs_emulator():
    """The environment that points a child process at a loopback GCS with the bucket gs://test."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--quiet"]
    command += ["--host=127.0.0.1", f"--port={port}", "--default-bucket=test"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield os.environ | {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}"}
        finally:
            server.kill()


@pytest.fixture(scope="session")
def bucket_server():
    with FakeBucket() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bucket(bucket_server, monkeypatch):
    """An empty gs:// folder, which this process and its children reach on loopback."""
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket_server.url)
    gcs._client.cache_clear()
    bucket_server.reset()
    yield "gs://fake/folder"
    gcs._client.cache_clear()


@pytest.fixture
def dataflow(bucket, bucket_server):
    from tests.fake_dataflow import FakeDataflow  # It needs Beam, which a TPU's install lacks.

    with FakeDataflow(bucket_server) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
