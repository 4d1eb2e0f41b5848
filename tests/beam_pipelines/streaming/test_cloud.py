"""gs:// on the emulator, and the Dataflow job as far as it can be built offline."""

import json
import pickle
import subprocess
import threading

import pytest
from apache_beam.portability.api import beam_runner_api_pb2
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from google.cloud.dataflow_v1beta3 import JobType

from beam_pipelines.core.base.files import Folder
from beam_pipelines.errors import UserError
from beam_pipelines.prepare import PrepareOptions, prepare
from beam_pipelines.stream import stream
from beam_pipelines.streaming.graph import AddToDataset
from benchmarks.harness import ROOT
from tests.beam_pipelines.runners.test_runners import UNPICKLE
from tests.beam_pipelines.streaming.support import SUBSCRIPTION, kept, lines, post, start, wait_for
from tests.beam_pipelines.tiny_classifier import assert_labelled
from tests.fake_bucket import error

DATAFLOW = ["--project=test", "--region=europe-west8", "--temp_location=gs://test/stream-temp"]


@pytest.fixture
def emulated(gcs_emulator):
    endpoint = {"api_endpoint": gcs_emulator["STORAGE_EMULATOR_HOST"]}
    return storage.Client("test", AnonymousCredentials(), client_options=endpoint).bucket("test")


@pytest.mark.extended
def test_a_bucket_as_inbox_and_dataset(site, gcs_emulator, emulated):
    bucket, flags = emulated, {"input": "gs://test/stream-inbox", "output": "gs://test/stream-data"}

    def counts():
        commits = bucket.list_blobs(prefix="stream-data/commits/")
        names = sorted(blob.name for blob in commits)
        return [json.loads(bucket.blob(name).download_as_bytes())["counts"] for name in names]

    bucket.blob("stream-inbox/a.jsonl").upload_from_string(lines(1, 2))
    with site.process(gcs_emulator, **flags):
        wait_for(counts)
        second = subprocess.run(
            site.command(**flags), capture_output=True, text=True, env=gcs_emulator
        )
        assert second.returncode == 1
        assert "is writing to gs://test/stream-data" in second.stderr
    bucket.blob("stream-inbox/b.jsonl").upload_from_string(lines(3, ("copy", post(1))))
    with site.process(gcs_emulator, **flags) as restarted:
        wait_for(lambda: len(counts()) == 2)
        restarted.terminate()
        assert restarted.wait() == 0
    assert [(each["read"], each["kept"]) for each in counts()] == [(2, 2), (2, 1)]


@pytest.mark.extended
def test_a_job_is_submitted_once_and_only_an_append_may_run_beside_it(
    site, bucket, dataflow, capsys
):
    flags = [*dataflow.flags, "--no_auth"]

    def submit(*more):
        stream(site.options(input=SUBSCRIPTION, output=bucket, beam_args=[*flags, *more]))

    submit()
    said = capsys.readouterr().out
    assert "gcloud dataflow jobs drain job-1 --region=europe-west8" in said
    assert "dataflow/jobs/europe-west8/job-1?project=test" in said
    assert Folder(bucket).exists("preprocessing/tokenizer.json")
    with pytest.raises(OSError, match=r"already writing to gs://fake/folder.* drain job-1"):
        submit("--job_name=mine")

    Folder("gs://fake").write("posts.jsonl", lines(1).encode())
    batch = {"input": "gs://fake/posts.jsonl", "output": bucket, "beam_args": flags}
    with pytest.raises(OSError, match="drain job-1"):
        prepare(PrepareOptions(**batch, overwrite=True))
    dataflow.meddle = lambda method, _, serve: error(403, "No.") if method == "POST" else serve()
    with pytest.raises(OSError, match=r"^The job was refused: No\.$"):
        prepare(PrepareOptions(**batch, append=True))

    # Two that start at once do not see each other, and the service then goes by their name.
    dataflow.meddle = lambda method, _, serve: serve() if method == "POST" else (200, {}, {})
    with pytest.raises(OSError, match="already writing"):
        submit()
    assert len(dataflow.jobs) == 1


_ON_A_WORKER = """
import pickle, sys, apache_beam as beam
from apache_beam.io.gcp.pubsub import PubsubMessage

transform, messages = pickle.load(sys.stdin.buffer)
with beam.Pipeline("FnApiRunner") as pipeline:
    read = pipeline | beam.Create(messages) | beam.Map(PubsubMessage, {})
    _ = read | beam.Map(beam.window.TimestampedValue, 1) | transform
"""


@pytest.mark.extended
def test_a_job_is_small_and_loads_on_a_worker(site, bucket, dataflow, classifier, tmp_path):
    command = site.command(input=SUBSCRIPTION, output=bucket, classifier=classifier)
    command.insert(3, "--flagfile=dataflow-stream")  # The flags after it override it.
    subprocess.run([*command, *dataflow.flags, "--no_auth"], check=True)
    staged = tmp_path / "staged"
    for name in (temp := Folder("gs://staging/temp")).files_below():
        Folder(str(staged)).write(name, temp.read(name))
    (request,), (graph,) = map(json.dumps, dataflow.jobs.values()), staged.glob("*/pipeline.pb")
    print(f"request {len(request):,} bytes, graph {graph.stat().st_size:,} bytes")
    assert json.loads(request)["type"] == JobType.JOB_TYPE_STREAMING
    assert SUBSCRIPTION.encode() in graph.read_bytes()
    assert len(request) + graph.stat().st_size < 1_000_000  # A tenth of the limit.
    parts = beam_runner_api_pb2.Pipeline.FromString(graph.read_bytes()).components
    assert_keys_are_plain(parts)
    # A drain would fire every timer that is pending.
    assert "beam:coder:timer:v1" not in {coder.spec.urn for coder in parts.coders.values()}

    if not (worker := ROOT / ".venv-worker" / "bin" / "python").exists():
        pytest.skip("needs a clean worker environment: run `make worker-env`")
    install = [worker, "-m", "pip", "install", "--no-index", "-q", *staged.glob("*/rondine-*.whl")]
    subprocess.run([*install, "--force-reinstall", "--no-deps"], check=True)
    subprocess.run(install, check=True)
    assert int(subprocess.check_output([worker, "-I", "-c", UNPICKLE, graph], cwd=tmp_path)) > 15
    messages = lines(1, 2, ("copy", post(1))).encode().splitlines()
    target = start(site, classifier=classifier)[1]
    work = pickle.dumps((AddToDataset(target, SUBSCRIPTION, 60, 2), messages))
    subprocess.run([worker, "-I", "-c", _ON_A_WORKER], input=work, cwd=tmp_path, check=True)
    compact = [worker, "-m", "beam_pipelines.dataset", "compact", f"--data={site.output}"]
    subprocess.run(compact, cwd=ROOT, check=True)  # The image has the source, and no TensorFlow.
    assert len(kept(site.output)) == 2
    assert len(assert_labelled(site.output, {"1": post(1), "2": post(2), "copy": post(1)})) == 3
    assert not (site.output / "_work").exists()


def assert_keys_are_plain(parts):
    """Dataflow groups and keeps state by a key's bytes, which a pickle would not keep equal."""
    keyed = [
        transform
        for transform in parts.transforms.values()
        if transform.spec.urn == "beam:transform:group_by_key:v1"
        or (
            transform.spec.urn == "beam:transform:pardo:v1"
            and beam_runner_api_pb2.ParDoPayload.FromString(transform.spec.payload).state_specs
        )
    ]
    assert len(keyed) == 6
    for transform in keyed:
        (name,) = transform.inputs.values()
        pair = parts.coders[parts.pcollections[name].coder_id]
        assert pair.spec.urn == "beam:coder:kv:v1", transform.unique_name
        key = parts.coders[pair.component_coder_ids[0]].spec.urn
        assert key in ("beam:coder:varint:v1", "beam:coder:string_utf8:v1"), transform.unique_name


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "--input must be projects/P/subscriptions/S"),
        ({"input": SUBSCRIPTION}, "workers cannot reach"),
    ],
)
def test_what_dataflow_cannot_do_is_refused(site, flags, message):
    with pytest.raises(UserError, match=message):
        options = site.options(**flags, beam_args=["--runner=DataflowRunner", *DATAFLOW])
        stream(options, threading.Event())


def test_the_key_is_not_staged_inside_the_dataset(site, bucket_server, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket_server.url)
    flags = {"input": SUBSCRIPTION, "output": "gs://test/stream-temp"}
    with pytest.raises(UserError, match="hold the key"):
        stream(site.options(**flags, beam_args=["--runner=DataflowRunner", *DATAFLOW]))
