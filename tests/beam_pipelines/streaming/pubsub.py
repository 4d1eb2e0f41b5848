"""Google's Pub/Sub emulator on loopback, for tests and for the benchmark."""

import contextlib
import os
import queue
import shutil
import socket
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import grpc
from google.pubsub_v1 import PublisherClient, SubscriberClient
from google.pubsub_v1.services.publisher.transports import PublisherGrpcTransport
from google.pubsub_v1.services.subscriber.transports import SubscriberGrpcTransport

from tests.beam_pipelines.streaming.support import free_port, wait_for


def find_jar():
    if not (shutil.which("gcloud") and shutil.which("java")):
        return None
    sdk = Path(shutil.which("gcloud")).resolve().parent.parent
    return next(sdk.glob("platform/pubsub-emulator/lib/*.jar"), None)


@contextlib.contextmanager
def emulator(jar):
    """Gives the value for PUBSUB_EMULATOR_HOST."""
    port = free_port()
    command = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-jar", os.fspath(jar)]
    command += ["--host=127.0.0.1", f"--port={port}"]

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(is_up)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


@contextlib.contextmanager
def relay(host):
    """Stands before the emulator, and ends the streams of a client that has gone.

    The emulator fails on a cancelled stream, and goes on giving it a share of the messages.
    """

    def forward(method, requests, context):
        def until_gone():
            with contextlib.suppress(grpc.RpcError):
                yield from requests

        call, answers = channel.stream_stream(method)(until_gone()), queue.SimpleQueue()

        def read_to_the_end():  # A call that is dropped before its end is cancelled.
            with contextlib.suppress(grpc.RpcError):
                for answer in call:
                    answers.put(answer)
            answers.put(None)

        threading.Thread(target=read_to_the_end, daemon=True).start()
        yield from iter(answers.get, None)
        if call.code() != grpc.StatusCode.OK:
            context.abort(call.code(), call.details())

    class EveryMethod(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.stream_stream_rpc_method_handler(partial(forward, details.method))

    options = [("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(host, options) as channel:
        server = grpc.server(ThreadPoolExecutor(64), [EveryMethod()], options=options)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0)


class Topic:
    """A new topic with one subscription."""

    def __init__(self, host, **settings):
        channel = grpc.insecure_channel(host)
        self._publisher = PublisherClient(transport=PublisherGrpcTransport(channel=channel))
        self._subscriber = SubscriberClient(transport=SubscriberGrpcTransport(channel=channel))
        name = f"posts-{uuid.uuid4().hex[:8]}"
        self._topic = f"projects/rondine/topics/{name}"
        self.subscription = f"projects/rondine/subscriptions/{name}"
        self._publisher.create_topic(name=self._topic)
        self._subscriber.create_subscription(
            {"name": self.subscription, "topic": self._topic, "retain_acked_messages": True}
            | settings
        )

    def publish(self, messages):
        messages = [each if isinstance(each, bytes) else each.encode() for each in messages]
        for start in range(0, len(messages), 1000):
            part = [{"data": data} for data in messages[start : start + 1000]]
            self._publisher.publish(topic=self._topic, messages=part)

    def redeliver_all(self):
        self._subscriber.seek({"subscription": self.subscription, "time": {"seconds": 1}})

    def waiting(self):
        request = {"subscription": self.subscription, "max_messages": 1000}
        return len(self._subscriber.pull(request | {"return_immediately": True}).received_messages)
