"""rondine-stream --check."""

import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.iam.v1 import iam_policy_pb2 as iam

from beam_pipelines.errors import UserError
from beam_pipelines.stream import stream
from beam_pipelines.streaming.sources import pubsub
from tests.beam_pipelines.streaming.jetstream import VERSIONS, Jetstream
from tests.beam_pipelines.streaming.support import SUBSCRIPTION, free_port, lines


@pytest.fixture
def check(site, capsys):
    """Gives the lines that are not ok."""

    def check(**flags):
        failure = None
        try:
            stream(site.options(**flags, check=True))
        except UserError as error:
            failure = error
        said = capsys.readouterr().out
        assert "Output" in said and bool(failure) == ("FAILED" in said)
        assert not (site.output.exists() or site.cache.exists())
        return [" ".join(line.split()) for line in said.splitlines() if not line.startswith("ok")]

    return check


def test_a_folder_a_port_and_a_dataset(site, check):
    site.put("a.jsonl", lines(1))
    assert not check(port=free_port())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        output, port = check(port=taken.getsockname()[1], preprocessing=None)
    assert "--preprocessing is required" in output and "Cannot serve on --port" in port


def test_a_jetstream(check):
    with Jetstream(VERSIONS[0]) as server:
        assert not check(input=server.url)
    (line,) = check(input=f"ws://127.0.0.1:{free_port()}/subscribe?key=secret")
    assert line.startswith("FAILED Input Cannot read ws://") and "secret" not in line


def test_a_subscription_that_may_be_read_but_not_seen(check, dataflow, bucket, monkeypatch):
    granted = [pubsub.CONSUME]

    class Service(grpc.GenericRpcHandler):
        def service(self, details):
            def answer(_, context):
                if not details.method.endswith("TestIamPermissions"):
                    context.abort(grpc.StatusCode.PERMISSION_DENIED, "Not authorized.")
                return iam.TestIamPermissionsResponse(permissions=granted).SerializeToString()

            return grpc.unary_unary_rpc_method_handler(answer)

    server = grpc.server(ThreadPoolExecutor(1), [Service()])
    port = server.add_insecure_port("127.0.0.1:0")
    monkeypatch.setenv("PUBSUB_EMULATOR_HOST", f"127.0.0.1:{port}")
    server.start()
    try:
        assert not check(input=SUBSCRIPTION)
        granted.clear()
        assert check(input=SUBSCRIPTION) == [
            f"FAILED Input You lack pubsub.subscriptions.consume on {SUBSCRIPTION}."
        ]
        flags = [*dataflow.flags, "--no_auth"]
        assert check(input=SUBSCRIPTION, output=bucket, beam_args=flags) == [
            f"unknown Input you may not see {SUBSCRIPTION}"
        ]
        assert dataflow.requests and not dataflow.jobs
    finally:
        server.stop(0)


@pytest.mark.extended
def test_a_subscription_on_the_emulator_keeps_its_messages(check, topic):
    topic.publish([lines(1)])
    assert not check(input=topic.subscription)
    assert topic.waiting() == 1
    (line,) = check(input="projects/rondine/subscriptions/nothing")
    assert line.startswith("FAILED Input Cannot read")
