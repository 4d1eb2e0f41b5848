"""Prepare against a loopback Dataflow, through Beam's and Google's own clients."""

import os
import random
import signal
import subprocess
import sys

import google.auth
import pytest
from google.auth import impersonated_credentials
from google.oauth2.credentials import Credentials

from beam_pipelines.core.base import gcs
from beam_pipelines.core.base.files import Folder, read_file
from beam_pipelines.errors import UserError
from beam_pipelines.prepare import PrepareOptions, prepare
from tests.beam_pipelines.batch.outputs import Outputs
from tests.fake_bucket import error
from tests.posts import SAMPLE_PATH

MODULE = "beam_pipelines.runners.dataflow"
PAGE = "https://console.cloud.google.com/dataflow/jobs/europe-west8/job-1?project=test"
TRACEBACK = """Error message from worker: generic::unknown: Traceback (most recent call last):
  File "apache_beam/runners/common.py", line 1, in process
{}: {} [while running 'Read']

passed through: dist_proc/dax/workflow/worker"""
GAVE_UP = "Workflow failed. Causes: S01 failed. A work item was attempted 4 times."


@pytest.fixture
def submit(dataflow, bucket, sample_dataset, monkeypatch):
    monkeypatch.setattr(f"{MODULE}._POLL_SECONDS", 0)
    monkeypatch.setattr(random, "uniform", lambda *_: 0.0)  # The client's pause before a retry.
    Folder(bucket).write(f"in/{os.path.basename(SAMPLE_PATH)}", read_file(SAMPLE_PATH))

    def submit(*more, signed_in=False, **flags):
        given = {"input": f"{bucket}/in", "output": f"{bucket}/data"}
        given["preprocessing"] = sample_dataset.folder
        arguments = [*dataflow.flags, *more, *["--no_auth"] * (not signed_in)]
        return prepare(PrepareOptions(**given | flags, beam_args=arguments))

    # The tests may have been started in the background or under nohup, which ignore these.
    before = {
        n: signal.signal(n, signal.default_int_handler) for n in (signal.SIGINT, signal.SIGHUP)
    }
    yield submit
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def signed_in(monkeypatch):
    """With tokens that need no service, and that say whom they stand for."""

    def impersonate(source_credentials, target_principal, target_scopes, delegates):
        return Credentials(">".join([source_credentials.token, *delegates, target_principal]))

    monkeypatch.setattr(google.auth, "default", lambda **_: (Credentials("me"), None))
    monkeypatch.setattr(impersonated_credentials, "Credentials", impersonate)


def signal_at(dataflow, *moments):
    """Each moment is a method, which request of its kind it is, and the signal to send then."""

    def meddle(method, path, serve):
        count = sum(m == method and "aggregated" not in p for m, p in dataflow.requests)
        for number in (each[2] for each in moments if each[:2] == (method, count)):
            if "aggregated" not in path:
                os.kill(os.getpid(), number)
        return serve()

    dataflow.meddle = meddle


@pytest.mark.extended
def test_jobs_are_shown_outlast_passing_faults_and_give_the_local_records(
    submit, dataflow, bucket, sample_dataset, tmp_path, capsys
):
    faults, said = [error(503, "Later."), error(429, "Later."), error(404, "Not yet.")], []

    def meddle(method, path, serve):
        if not (path.endswith("job-1") and faults):
            return serve()
        said.append(capsys.readouterr().err)
        return faults.pop()

    dataflow.meddle = meddle
    submit()
    assert said[0].endswith(f"Dataflow job job-1: {PAGE}\n")
    states = [f"Dataflow job job-1 is {state}." for state in ("pending", "running", "done")]
    assert capsys.readouterr().err.splitlines()[:3] == states
    assert dataflow.states() == ["DONE"] * 4
    for name in (data := Folder(f"{bucket}/data")).files_below():
        Folder(str(tmp_path)).write(name, data.read(name))
    assert Outputs(tmp_path).record_bytes == sample_dataset.record_bytes


@pytest.mark.parametrize(
    "moments",
    [
        [("GET", 3, signal.SIGINT)],
        [("POST", 1, signal.SIGINT)],  # Before the id is known, and while it cannot be cancelled.
        [("GET", 3, signal.SIGTERM)],
        [("GET", 3, signal.SIGHUP), ("PUT", 1, signal.SIGHUP)],
    ],
)
def test_an_interrupt_cancels_the_job_and_waits_for_its_end(submit, dataflow, moments, capsys):
    dataflow.course = ["PENDING", "RUNNING"]
    signal_at(dataflow, *moments)
    with pytest.raises(KeyboardInterrupt):
        submit()
    assert dataflow.states() == ["CANCELLED"]
    assert capsys.readouterr().err.endswith("Dataflow job job-1 is cancelled.\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_that_is_being_ignored_cancels_nothing(submit, dataflow, number):
    signal.signal(number, signal.SIG_IGN)  # The fixture restores the handler.
    dataflow.course = ["PENDING", "RUNNING", "DRAINED"]
    signal_at(dataflow, ("GET", 1, number))
    with pytest.raises((OSError, KeyboardInterrupt), match="was drained"):
        submit()


def test_a_terminal_that_has_hung_up_does_not_stop_the_cancelling(submit, dataflow, monkeypatch):
    def say(message):
        raise OSError("Input/output error")

    monkeypatch.setattr(f"{MODULE}.say", say)
    dataflow.course = ["PENDING", "RUNNING"]
    signal_at(dataflow, ("GET", 3, signal.SIGHUP))
    with pytest.raises(KeyboardInterrupt):
        submit()
    assert dataflow.states() == ["CANCELLED"]


@pytest.mark.extended
def test_ctrl_c_in_the_command(submit, dataflow, bucket):
    dataflow.course = ["RUNNING"]
    command = [sys.executable, "-m", "beam_pipelines.prepare", "--flagfile=dataflow", "--no_auth"]
    command += [*dataflow.flags, f"--input={bucket}/in", f"--output={bucket}/data"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "text from" in process.stderr.readline()
        said = [process.stderr.readline() for _ in range(2)]
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert said == [f"Dataflow job job-1: {PAGE}\n", "Dataflow job job-1 is running.\n"]
    assert rest.endswith("job-1 is cancelled.\nInterrupted.\n")
    assert (process.returncode, dataflow.states()) == (130, ["CANCELLED"])


def test_a_second_run_is_refused_while_the_first_job_lives(submit, dataflow, bucket, capsys):
    dataflow.course = ["RUNNING"]
    signal_at(dataflow, ("GET", 2, signal.SIGINT), ("PUT", 1, signal.SIGINT))
    for output in ("other", "data"):  # A second Ctrl-C leaves before the job has ended.
        dataflow.requests.clear()
        with pytest.raises(KeyboardInterrupt):
            submit(output=f"{bucket}/{output}")
    assert "running: gcloud dataflow jobs cancel job-2 --region=" in capsys.readouterr().err

    before = Folder(bucket).files_below()
    for flags in ([], ["--job_name=mine"], ["--region=us-east1"]):
        with pytest.raises(OSError, match=r"already writing to gs://.*cancel job-2 --region=eur"):
            submit(*flags, output=f"{bucket}/data/", dedup="none")
    assert (len(dataflow.jobs), Folder(bucket).files_below()) == (2, before)


@pytest.mark.extended
def test_a_last_job_that_is_left_running_keeps_its_list_of_files(submit, dataflow, bucket):
    dataflow.meddle = lambda _, path, serve: (
        error(403, "No more.") if path.endswith("job-4") else serve()
    )
    with pytest.raises(OSError, match=r"^Lost sight of the job: No more\.$"):
        submit()
    dataflow.meddle = lambda _, __, serve: serve()
    for _ in dataflow.course:  # It writes the records, which nobody commits.
        dataflow.answer("GET", "/locations/europe-west8/jobs/job-4", {}, {})
    assert Folder(bucket).names("data/train")
    assert submit().kept
    assert len(dataflow.jobs) == 5  # The earlier stages were kept.


@pytest.mark.parametrize(
    ("state", "errors", "line"),
    [
        ("FAILED", ["Quota 'N2_CPUS'\nexceeded."], "job-1 failed: Quota 'N2_CPUS' exceeded."),
        (
            "FAILED",
            [TRACEBACK.format("KeyError", "'text'"), GAVE_UP],
            "job-1 failed: KeyError: 'text' [while running 'Read']",
        ),
        (
            "FAILED",
            [TRACEBACK.format("PermissionError", "worker@ lacks storage.objects.get."), GAVE_UP],
            "worker@ lacks storage.objects.get.",
        ),
        ("FAILED", [], "job-1 failed: It gave no reason."),
        ("CANCELLED", [], "job-1 was cancelled. The same command goes on."),
    ],
)
@pytest.mark.extended
def test_a_job_that_ends_badly_says_why_in_a_line(submit, dataflow, state, errors, line):
    dataflow.course, dataflow.errors = ["RUNNING", state], errors
    with pytest.raises(OSError) as failure:
        submit()
    assert str(failure.value).removeprefix("Dataflow job ") == line


@pytest.mark.parametrize(
    ("method", "line"),
    [("GET", "Dataflow does not list its jobs: "), ("POST", "The job was refused: ")],
)
def test_a_refusal_comes_in_the_services_words(submit, dataflow, method, line, capsys):
    dataflow.meddle = lambda m, _, serve: error(403, "It is\ndisabled.") if m == method else serve()
    with pytest.raises(OSError) as failure:
        submit()
    assert str(failure.value) == f"{line}It is disabled."
    assert "running" not in capsys.readouterr().err


def test_a_staging_bucket_that_beam_would_retry_is_refused_at_once(submit, dataflow):
    with pytest.raises(PermissionError, match=r"storage\.buckets\.get"):
        submit("--temp_location=gs://fake/temp")
    assert not dataflow.requests


@pytest.mark.extended
def test_files_and_jobs_are_handled_as_the_impersonated_account(
    submit, dataflow, bucket_server, signed_in
):
    dataflow.course = ["CANCELLED"]
    for accounts, token in [("a@x,b@x", "Bearer me>a@x>b@x"), ("c@x", "Bearer me>c@x")]:
        for server in (dataflow, bucket_server):
            server.tokens.clear()
        with pytest.raises(OSError, match="was cancelled"):
            submit(f"--impersonate_service_account={accounts}", signed_in=True)
        assert dataflow.tokens == bucket_server.tokens == {token}
    assert gcs.sign_in() == "none, for an emulator"


@pytest.mark.extended
def test_local_workers_impersonate_too(submit, run, bucket, signed_in, tmp_path, monkeypatch):
    """They have no tokens of this test's making, and so cannot read what anyone could."""
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "none.json"))
    flags = ["--impersonate_service_account=a@x", "--direct_num_workers=2"]
    with pytest.raises(OSError, match=r"none\.json was not found"):
        run(f"{bucket}/in", beam_args=flags)


def verdicts(capsys):
    lines = capsys.readouterr().out.splitlines()
    return [(line[:9].strip(), line[9:23].strip(), line[23:]) for line in lines]


def test_check_tries_everything_and_starts_nothing(
    submit, dataflow, bucket_server, signed_in, monkeypatch, capsys
):
    for name in ("_PROJECTS_URL", "_ACCOUNTS_URL"):
        monkeypatch.setattr(f"{MODULE}.{name}", f"{dataflow.url}/{name}")
    dataflow.granted = {f"dataflow.jobs.{verb}" for verb in ("create", "get", "cancel")}
    dataflow.granted |= {"dataflow.messages.list", "iam.serviceAccounts.actAs"}
    before = set(bucket_server.objects)

    def check(*flags):
        submit("--service_account_email=worker@x", *flags, signed_in=True, check=True)

    check()
    lines = verdicts(capsys)
    assert {verdict for verdict, _, _ in lines} == {"ok"}
    assert [title for _, title, _ in lines] == [
        *("Credentials", "Input", "Output", "Runner", "Staging", "Region", "Other jobs"),
        *("Permissions", "Permissions"),
    ]
    assert not dataflow.jobs and set(bucket_server.objects) == before

    dataflow.granted.remove("iam.serviceAccounts.actAs")
    dataflow.meddle = lambda _, path, serve: error(403, "Off.") if "_PROJ" in path else serve()
    bucket_server.meddle = lambda method, path, serve: (
        error(403, "No storage.objects.create.") if "upload/storage/v1/b/fake" in path else serve()
    )
    with pytest.raises(UserError, match="would fail: output, region, permissions"):
        check("--region=europe-west88")
    output, *rest = (line for line in verdicts(capsys) if line[0] != "ok")
    assert "No storage.objects.create." in output[2]
    assert rest[0][2].endswith("Unknown regional endpoint europe-west88.")
    assert rest[1:] == [
        ("unknown", "Permissions", "Off."),
        ("FAILED", "Permissions", "You lack iam.serviceAccounts.actAs on worker@x."),
    ]


def test_check_stops_at_missing_credentials(submit, monkeypatch, capsys):
    def default(**_):
        raise google.auth.exceptions.DefaultCredentialsError("None were found.")

    monkeypatch.setattr(google.auth, "default", default)
    with pytest.raises(UserError, match="gcloud auth application-default login"):
        submit("--impersonate_service_account=a@x", check=True)
    assert [line[:2] for line in verdicts(capsys)] == [("FAILED", "Credentials")]


def test_check_on_this_machine_leaves_no_folder_and_sees_a_dataset_in_the_way(
    sample_dataset, tmp_path, capsys
):
    prepare(PrepareOptions(input=SAMPLE_PATH, output=tmp_path / "a" / "b", check=True))
    assert "100 posts in the first 100 records" in verdicts(capsys)[0][2]
    assert not os.listdir(tmp_path)
    with pytest.raises(UserError, match="would fail: output"):
        prepare(PrepareOptions(input=SAMPLE_PATH, output=sample_dataset.folder, check=True))
    assert "already holds a dataset" in verdicts(capsys)[1][2]
