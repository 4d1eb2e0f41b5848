"""Jobs, with short Python programs in place of the commands."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from beam_pipelines.core.reading.posts import NO_FILES
from beam_pipelines.errors import UserError
from trainer.web.jobs import Job, JobRunner

# Like the trainer, it saves when it is told to stop, and goes on from there.
RESUMABLE = """
import os, signal, sys
if os.path.exists("saved"): sys.exit(print("resumed"))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("ready", flush=True)
signal.sigwait([signal.SIGTERM])
open("saved", "w").close()
sys.exit(143)
"""


def job_of(*programs, kind="train", name="a"):
    return Job(kind, name, f"models/{name}", [["python", "-c", each] for each in programs])


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_stopped_job_resumes_at_its_own_command_after_a_restart(app):
    app.jobs.start(job := job_of("open('once', 'x')", RESUMABLE, "print('last')"))
    until(lambda: "ready" in app.jobs.log(job))
    with pytest.raises(UserError, match="a is still running"):
        app.jobs.start(job_of("", name="b"))
    app.jobs.stop(job)
    app.jobs.wait()

    later = JobRunner(app.folders)
    [job] = later.of_kind("train")
    assert job.state == "stopped"
    later.start(job)
    later.wait()
    assert (job.state, later.log(job)) == ("done", "ready\nresumed\nlast\n")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (
            ["rondine-predict", "a\nerror: b"],
            "Unexpected argument 'a\\nerror: b'. Write flags as --name=value.",
        ),
        (["rondine-nothing"], "KeyError: 'rondine-nothing'"),
        (
            ["python", "-c", "import os; os.kill(os.getpid(), 9)"],
            "The system ended it, most likely for want of memory.",
        ),
        (
            ["python", "-c", "print('error: only a post'); raise SystemExit(3)"],
            "It ended with status 3. See the log.",
        ),
    ],
)
def test_a_failure_has_its_cause_and_ends_the_job(app, command, cause):
    job = job_of("open('never', 'x')")
    job.commands.insert(0, command)
    app.jobs.start(job)
    app.jobs.wait()
    assert (job.state, str(app.jobs.error(job))) == ("failed", cause)
    assert not (app.folders.workdir / "never").exists()


def test_the_code_and_flag_of_a_failure_outlive_the_command_and_the_server(app):
    flags = ["--model_dir=models/bert-tiny", "--input=uploads/*.missing", "--output=exports/a.csv"]
    app.jobs.start(Job("label", "a.csv", "exports/a.csv", [["rondine-predict", *flags]]))
    app.jobs.wait()
    later = JobRunner(app.folders)
    [error] = map(later.error, later.of_kind("label"))
    assert (error.code, error.flag) == (NO_FILES, "input")
    assert str(error) == "--input=uploads/*.missing matches no file."


def test_a_stored_job_keeps_its_keys_and_a_message_without_a_code(app):
    record = {"format_version": 1, "kind": "train", "name": "a", "folder": "models/a"}
    record |= {"commands": [["x"], ["y"]], "done": 1, "state": "failed", "status": 1}
    record |= {"began": 2.5, "pid": 7, "born": 3.5, "id": "old"}
    file = app.folders.private / "jobs/old.json"
    file.write_text(json.dumps(record))
    file.with_suffix(".cause").write_text("Its message.")
    jobs = JobRunner(app.folders)
    job = jobs.get("old")
    assert (str(jobs.error(job)), jobs.error(job).code) == ("Its message.", None)
    file.unlink()
    jobs._save(job)
    assert list(json.loads(file.read_text()).items()) == list(record.items())


@pytest.mark.parametrize(
    ("kind", "flag", "continues"),
    [
        ("train", "--train_batch_size=2", True),
        ("train", "--layers=1", False),
        ("finetune", None, True),
        ("finetune", "--init_checkpoint=smaller", False),
    ],
)
def test_after_a_kill_another_model_starts_afresh_and_nothing_is_deleted(
    app, kind, flag, continues
):
    program = ["python", "-c", "import os; os.kill(os.getpid(), 9)"]
    for command in (program, [*program, flag] if flag else program):
        app.jobs.start(job := Job(kind, "bert-tiny", "models/bert-tiny", [command]))
        app.jobs.wait()
    kept = "models/bert-tiny" if continues else "models/bert-tiny-failed"
    assert [path for path in app.catalog.paths("model") if "bert" in path] == [kept]
    assert ("starts afresh" in app.jobs.remarks(job)) != continues


def test_two_clicks_start_one_job(app):
    def build(app, values):
        return job_of(RESUMABLE, name=values["name"])

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: app.start_job("train", build, {"name": "a"}), range(2))
    assert app.jobs.of_kind("train") == [first] == [second]
    with pytest.raises(UserError, match="a is still running"):
        app.start_job("train", build, {"name": "b"})


def test_jobs_are_told_apart_by_their_folders_and_not_their_names(app):
    for folder, words in [("models/a", "one"), ("lent/a", "two"), ("models/a", "three")]:
        app.jobs.start(Job("train", "a", folder, [["python", "-c", f"print({words!r})"]]))
        app.jobs.wait()
    later = JobRunner(app.folders)
    assert [later.log(job) for job in later.of_kind("train")] == ["three\n", "two\n"]


def test_a_job_of_the_first_release_keeps_its_log(app):
    store = app.folders.private / "jobs"
    record = {"kind": "train", "name": "a", "folder": "a", "commands": [[]], "state": "done"}
    (store / "train-a.json").write_text(json.dumps({"format_version": 1, **record}))
    (store / "train-a.log").write_text("its log")
    jobs = JobRunner(app.folders)
    assert list(map(jobs.log, jobs.of_kind("train"))) == ["its log"]


def test_a_file_in_the_work_folder_is_never_imported(app, monkeypatch):
    monkeypatch.setattr(sys, "path", ["", *sys.path])  # As it is under `python -c`.
    (app.folders.workdir / "json.py").write_text("raise SystemExit(1)")
    app.jobs.start(job := job_of("import json"))
    app.jobs.wait()
    assert job.state == "done"


def test_the_child_of_a_killed_server_is_found_and_can_be_stopped(folders):
    server = f"""
import os
from trainer.web.folders import AllowedFolders
from trainer.web.jobs import Job, JobRunner
JobRunner(AllowedFolders.open({str(folders.workdir)!r})).start({job_of(RESUMABLE)!r})
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", server]).returncode == -signal.SIGKILL
    jobs = JobRunner(folders)
    [job] = jobs.active()
    until(lambda: "ready" in jobs.log(job))
    jobs.stop(job)
    until(lambda: job.state == "stopped")
    assert (folders.workdir / "saved").exists()


def test_another_process_with_the_same_id_is_not_taken_for_the_job(app):
    app.jobs.start(job := job_of(""))
    app.jobs.wait()
    job.state, job.commands_done, job.pid, job.process_created_at = "running", 0, os.getpid(), 0
    app.jobs._save(job)
    job.state = "done"
    assert [job.state for job in JobRunner(app.folders).of_kind("train")] == ["stopped"]


def test_a_prepare_that_outlived_its_server_is_done(app):
    (app.folders.workdir / "made").mkdir()
    (app.folders.workdir / "made" / "manifest.json").touch()
    job = job_of("")
    job.commands, job.pid = [["rondine-prepare", "--output=made"]], os.getpid()
    app.jobs._save(job)
    assert [job.state for job in JobRunner(app.folders).of_kind("train")] == ["done"]


def test_a_labelling_that_outlived_its_server_is_not_run_over_its_table(app):
    (app.folders.workdir / "made.csv").touch()
    job = job_of("")
    job.commands, job.pid = [["rondine-predict", "--output=made.csv"]], os.getpid()
    app.jobs._save(job)
    assert [job.state for job in JobRunner(app.folders).of_kind("train")] == ["done"]
