"""The same job on GCS, on a Dask cluster, and built for Dataflow. All of it stays on loopback."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pyarrow.parquet as pq
import pytest
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

from benchmarks.harness import ROOT
from tests.beam_pipelines.batch.outputs import Outputs, write_lines
from tests.posts import SAMPLE_PATH, made_up

pytestmark = pytest.mark.extended

PREPARE = [sys.executable, "-m", "beam_pipelines.prepare"]

UNPICKLE = """
import sys
from apache_beam.internal import pickler
import beam_pipelines
assert beam_pipelines.__file__.startswith(sys.prefix)
count = 0
from apache_beam.portability.api import beam_runner_api_pb2 as api
for path in sys.argv[1:]:
    graph = api.Pipeline.FromString(open(path, "rb").read())
    for transform in graph.components.transforms.values():
        if transform.spec.urn == "beam:transform:pardo:v1":
            function = api.ParDoPayload.FromString(transform.spec.payload).do_fn
            if function.payload:
                pickler.loads(function.payload)
                count += 1
print(count)
"""


@pytest.fixture
def bucket(gcs_emulator):
    options = {"api_endpoint": gcs_emulator["STORAGE_EMULATOR_HOST"]}
    return storage.Client("test", AnonymousCredentials(), client_options=options).bucket("test")


def download(bucket, prefix, folder):
    for blob in bucket.list_blobs(prefix=prefix):
        path = folder / blob.name.removeprefix(prefix)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(blob.download_as_bytes())
    return folder


def test_gcs_gives_the_same_records_and_takes_an_append(
    sample_dataset, gcs_emulator, bucket, tmp_path
):
    bucket.blob("posts/a.txt").upload_from_filename(SAMPLE_PATH)
    command = [*PREPARE, "--input=gs://test/posts", "--output=gs://test/data"]
    subprocess.run(command, env=gcs_emulator, check=True)
    assert Outputs(download(bucket, "data/", tmp_path)).record_bytes == sample_dataset.record_bytes

    bucket.blob("posts/b.txt").upload_from_string("Che bella giornata, ci voleva proprio\nnuovo")
    subprocess.run([*command, "--append"], env=gcs_emulator, check=True)
    appended = Outputs(download(bucket, "data/", tmp_path))
    assert appended.texts == sorted([*sample_dataset.texts, "nuovo"])
    assert not appended.unlisted()


def test_a_dask_cluster_gives_the_same_records_and_labels(run, classifier, tmp_path):
    from distributed import LocalCluster

    posts = made_up(12_000)
    path = write_lines(tmp_path / "posts.txt", posts + [f"{post} davvero" for post in posts[:5000]])
    flags = {"preprocessing": None, "profile": "none", "dedup": "near", "vocab_size": 900}
    flags["classifier"] = classifier
    with LocalCluster(
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
    ) as cluster:
        beam_args = ["--runner=DaskRunner", f"--dask_client_address={cluster.scheduler_address}"]
        on_dask = run(path, output="dask", beam_args=beam_args, **flags)
        executed = cluster.get_client().run(lambda dask_worker: dask_worker.state.executed_count)
    assert len(executed) == 2 and all(executed.values())
    assert len(on_dask.corpus) == 12_000
    local = run(path, **flags)
    assert on_dask.record_bytes == local.record_bytes
    labels = pq.read_table(on_dask.paths("labels"))
    assert len(labels) == 17_000 and labels == pq.read_table(local.paths("labels"))


def test_dataflow_graphs_are_small_and_load_from_the_staged_wheel(
    gcs_emulator, bucket, classifier, tmp_path
):
    flags = ["--flagfile=dataflow", "--project=p", "--region=r", "--no_auth", "--job_name=job"]
    flags += ["--temp_location=gs://test/staged", f"--template_location={tmp_path}/job.json"]
    flags += ["--dataflow_endpoint=http://localhost:1", f"--input={SAMPLE_PATH}"]
    flags += [f"--classifier={classifier}"]
    subprocess.run([*PREPARE, *flags, f"--output={tmp_path}/data"], env=gcs_emulator, check=True)
    assert not (tmp_path / "data").exists()
    name = json.loads((tmp_path / "job.json").read_text())["name"]
    assert re.fullmatch("job-[0-9a-f]{16}-records", name)

    staged = download(bucket, "staged/", tmp_path / "staged")
    graphs = list(staged.glob("*/pipeline.pb"))
    print(sorted(graph.stat().st_size for graph in graphs))
    assert len(graphs) == 8
    assert max(graph.stat().st_size for graph in graphs) < 1_000_000

    # A worker has Beam, the wheel and its requirements, and nothing else: `make worker-env`.
    if not (worker := ROOT / ".venv-worker" / "bin" / "python").exists():
        pytest.skip("needs a clean worker environment: run `make worker-env`")
    wheel = next(staged.glob("*/rondine-*.whl"))
    install = [worker, "-m", "pip", "install", "--no-index", "--quiet", wheel]
    subprocess.run([*install, "--force-reinstall", "--no-deps"], check=True)
    subprocess.run(install, check=True)
    assert int(subprocess.check_output([worker, "-c", UNPICKLE, *graphs], cwd=tmp_path)) > 40


@pytest.mark.parametrize("victim", ["worker", "launcher"])
def test_a_killed_process_leaves_no_other_behind_and_the_job_goes_on(
    run, sample_dataset, tmp_path, victim
):
    path = write_lines(tmp_path / "posts.txt", made_up(30_000))
    flags = [f"--input={path}", f"--output={tmp_path}/data", "--direct_num_workers=2"]
    flags += [f"--preprocessing={sample_dataset.folder}"]
    with psutil.Popen([*PREPARE, *flags], stderr=subprocess.PIPE, text=True) as job:
        assert job.stderr.readline().startswith("posts.txt: text from")
        assert job.stderr.readline().startswith("Reading")
        workers = job.children()
        os.kill(workers[0].pid if victim == "worker" else job.pid, signal.SIGKILL)
        said = job.stderr.read()  # Ends when the last worker does.
    assert job.returncode != 0
    assert victim == "launcher" or "A worker process died" in said
    assert not (tmp_path / "data" / "manifest.json").exists()
    assert len(run(path).corpus) == 30_000
