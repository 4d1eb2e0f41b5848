"""Checks the flags, then starts the local service or submits the graph."""

import os
import re
import threading
from dataclasses import fields

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    StandardOptions,
    TestOptions,
    WorkerOptions,
)
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from beam_pipelines.core.base import files
from beam_pipelines.core.base.checks import Checks, try_writing
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.options.flags import StreamOptions
from beam_pipelines.core.reading.listing import list_files
from beam_pipelines.errors import UserError
from beam_pipelines.runners.beam_internals import as_outside_a_notebook
from beam_pipelines.runners.dataflow import STREAM_STAGE
from beam_pipelines.runners.launcher import Launcher, explaining_bad_options
from beam_pipelines.streaming import service
from beam_pipelines.streaming.graph import AddToDataset
from beam_pipelines.streaming.graph_steps import Target
from beam_pipelines.streaming.monitor import Status, serving
from beam_pipelines.streaming.plan import plan_stream
from beam_pipelines.streaming.sources.jetstream import Server
from beam_pipelines.streaming.sources.pubsub import CONSUME, check_subscription

# These apply where the flags do not say.
_WORKERS = 8
_CORES_OF_A_WORKER = 2


def run(options: StreamOptions, stop: threading.Event) -> None:
    flags = [field.name for field in fields(options)]
    launcher = Launcher(options.beam_args, flags, options.output)
    if re.fullmatch(r"projects/[^/]+/topics/[^/]+", options.input):
        raise UserError(
            f"--input={options.input} is a topic. Give a subscription to it, which keeps the "
            "messages while the stream is down: projects/P/subscriptions/S."
        )
    with launcher:
        if launcher.is_dataflow:
            _check_for_dataflow(options, launcher)
        elif launcher.is_local:
            _check_local(options)
        else:
            raise UserError("A stream runs on this machine, or with --runner=DataflowRunner.")
        if options.check:
            _check(options, launcher)
        elif launcher.is_dataflow:
            _submit(options, launcher, stop)
        else:
            service.serve(options, plan_stream(options), stop)


def build(pipeline: beam.Pipeline, options: StreamOptions, target: Target) -> None:
    """Adds the streaming graph to a pipeline."""
    messages = pipeline | beam.io.ReadFromPubSub(subscription=options.input, with_attributes=True)
    shards = _most_cores(pipeline.options.view_as(WorkerOptions))
    _ = messages | AddToDataset(target, options.input, options.commit_seconds, shards)


def _most_cores(workers: WorkerOptions) -> int:
    """Returns the most cores that the job may have.

    The graph needs as many keys, since Dataflow adds workers only while it has keys for them.
    """
    cores = re.search(r"-(\d+)\b", workers.machine_type or "")
    count = workers.max_num_workers or workers.num_workers or _WORKERS
    return count * (int(cores[1]) if cores else _CORES_OF_A_WORKER)


def _check_local(options: StreamOptions) -> None:
    """Refuses the flags that cannot work for the service on this machine."""
    for flag in (each.partition("=")[0] for each in options.beam_args if each.startswith("--")):
        if flag != "--runner":
            raise UserError(f"{flag} has no effect on this machine. Is --runner missing?")
    if options.reads_subscription:
        return
    if options.reads_jetstream:
        Server.at(options.input)
        return
    if re.match("https?://", options.input):
        raise UserError("--input cannot be a web page. A Jetstream's address begins with wss://.")
    watched, output = files.absolute(options.input), files.absolute(options.output)
    if files.is_local(watched) and not os.path.isdir(watched):
        raise UserError(
            f"--input={options.input} is neither a folder nor projects/P/subscriptions/S. Create "
            "the folder, or add finished files with rondine-prepare --append."
        )
    cache = str(service.cache_folder(options, files.Folder(output)))
    for flag, path in (("--output", output), ("--cache_dir", cache)):
        if f"{_resolved(path)}/".startswith(f"{_resolved(watched).rstrip('/')}/"):
            raise UserError(f"{flag} lies in the watched folder {options.input}. Move it out.")


def _resolved(path: str) -> str:
    return os.path.realpath(path) if files.is_local(path) else path


def _check_for_dataflow(options: StreamOptions, launcher: Launcher) -> None:
    """Refuses the flags that cannot work on Dataflow."""
    if not options.reads_subscription:
        raise UserError(
            "On Dataflow, --input must be projects/P/subscriptions/S. A folder or a Jetstream is "
            "read from one machine: leave out --runner."
        )
    launcher.check_reachable(options.output)
    if options.port:
        raise UserError("--port serves a local stream. Dataflow has monitoring of its own.")
    cloud = launcher.pipeline_options(STREAM_STAGE).view_as(GoogleCloudOptions)
    for place in filter(None, (cloud.temp_location, cloud.staging_location)):
        if f"{files.absolute(place)}/".startswith(f"{files.absolute(options.output)}/"):
            raise UserError(
                f"{place} lies in --output. Move it out: the job's files hold the key that hashes "
                "authors, which must not be shared with the dataset."
            )


@as_outside_a_notebook()
def _submit(options: StreamOptions, launcher: Launcher, stop: threading.Event) -> None:
    """Builds the streaming graph and submits it. A dry run only builds it."""
    plan, dataflow = plan_stream(options), launcher.dataflow
    key = AuthorKey.load(plan.dataset.author_key if plan.dataset else None)
    if dataflow:
        dataflow.check_staging()
        dataflow.check_alone(is_stream=True)
    pipeline_options = launcher.pipeline_options(STREAM_STAGE)
    pipeline_options.view_as(StandardOptions).streaming = True
    with explaining_bad_options():
        pipeline = beam.Pipeline(options=pipeline_options)
        if pipeline_options.view_as(TestOptions).dry_run:
            cleaner = Cleaner(plan.preprocessing.settings, plan.folder, plan.settings)
        else:
            cleaner = plan.open_writer().cleaner
        build(pipeline, options, Target(cleaner, plan.reading, key, options.horizon_seconds))
    if stop.is_set():
        raise UserError("Stopped before the job was submitted.")
    if dataflow:
        job = dataflow.submit(pipeline)
        print(f"Running: {job.page}\nTo end it: {job.command('drain')}")
    else:
        pipeline.run()
        print("The streaming graph was built, and not run.")


def _check(options: StreamOptions, launcher: Launcher) -> None:
    """Tries the input, the output, the cache, the port and the runner, for --check."""
    with Checks(options.input, options.output) as checks:
        with checks.of("Input") as line:
            if options.reads_subscription:  # On Dataflow it is the workers who read it.
                permissions = [CONSUME] if launcher.is_local else []
                line += [check_subscription(options.input, permissions)]
            elif options.reads_jetstream:
                line += [_check_server(Server.at(options.input))]
            else:
                line += [_check_folder(options)]
        with checks.of("Output") as line:
            line += ["a dataset to continue" if plan_stream(options).dataset else "a new dataset"]
            line += [try_writing(options.output)]
        if launcher.is_local:
            with checks.of("Cache") as line:
                line += [try_writing(str(service.cache_folder(options, Folder.at(options.output))))]
        if options.port:
            with checks.of("Port") as line, serving(Status(), options.port):
                line += [f"{options.port} is free"]
        launcher.check(checks, is_stream=True)


def _check_server(server: Server) -> str:
    try:
        with connect(server.url(None), compression=None, close_timeout=1):
            return f"{server.name} answers"
    except (OSError, EOFError, WebSocketException) as error:
        message = getattr(error, "msg", error)  # The whole error would quote the address.
        raise ConnectionError(f"Cannot read {server.name}: {message}") from None


def _check_folder(options: StreamOptions) -> str:
    found = list_files(options.input, Folder.at(options.output).path)
    for fault in found.faults:
        raise fault
    for file in found.files[:1]:
        with file.open() as opened:
            opened.read(1)
    return f"{len(found.files):,} in {options.input} so far"
