"""A Pub/Sub subscription as a source. A message is acknowledged only after its commit."""

import contextlib
import os
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from itertools import islice
from typing import Any

import grpc
from google.api_core import exceptions
from google.auth.exceptions import DefaultCredentialsError
from google.cloud.pubsub_v1 import SubscriberClient
from google.cloud.pubsub_v1.subscriber.message import Message
from google.cloud.pubsub_v1.subscriber.scheduler import Scheduler
from google.cloud.pubsub_v1.types import FlowControl
from google.pubsub_v1.services.subscriber.transports import SubscriberGrpcTransport

from beam_pipelines.core.base.checks import CannotTell, require_permissions
from beam_pipelines.core.dedup.index import FingerprintIndex
from beam_pipelines.core.reading.posts import ReadSettings
from beam_pipelines.core.reading.read_posts import read_message
from beam_pipelines.errors import UserError
from beam_pipelines.streaming.sources.source import (
    BYTES_IN_A_BATCH,
    RECORDS_IN_A_BATCH,
    Batch,
    message_name,
)

CONSUME = "pubsub.subscriptions.consume"

_STREAMS = 4  # Pub/Sub holds each to 10 MB a second, and its emulator to about 1,700 messages.
_FLOW = FlowControl(  # For each stream. The next batch arrives while this one is written.
    max_messages=2 * RECORDS_IN_A_BATCH // _STREAMS,
    max_bytes=2 * BYTES_IN_A_BATCH // _STREAMS,
    max_lease_duration=86400,
    max_duration_per_lease_extension=15,  # How long a killed service keeps its messages.
)
_MESSAGES_AT_ONCE = 500
_QUIET_SECONDS = 30  # After so long without a message, it checks that Pub/Sub is reachable.
_REQUEST_SECONDS = 10
_USER_ERRORS = (exceptions.NotFound, exceptions.PermissionDenied, exceptions.InvalidArgument)
_UNREACHABLE = (exceptions.ServiceUnavailable, exceptions.DeadlineExceeded)


class SubscriptionSource:
    """Reads a subscription.

    The client pulls and extends leases in threads of its own, also while a batch is written.
    """

    def __init__(self, subscription: str, settings: ReadSettings, index: FingerprintIndex) -> None:
        self._subscription, self._settings, self._index = subscription, settings, index
        self._client = _connect()
        self._has_delivered, self._last_contact = False, time.monotonic()
        self._streams = [self._subscribe() for _ in range(_STREAMS)]

    def fill(self, batch: Batch) -> None:
        for stream in self._streams:
            while not batch.is_full:
                messages = list(islice(stream.take(), _MESSAGES_AT_ONCE))
                if not messages:
                    break
                self._has_delivered, self._last_contact = True, time.monotonic()
                self._add(batch, messages, stream.in_batch)
        if ended := [stream for stream in self._streams if stream.pulling.done()]:
            fault = ended[0].pulling.exception()
            if isinstance(fault, _USER_ERRORS) and not self._has_delivered:
                raise UserError(f"Cannot read {self._subscription}: {fault.message}")
            self._streams = [self._subscribe() if each in ended else each for each in self._streams]
            raise ConnectionError(str(fault))
        if time.monotonic() > self._last_contact + _QUIET_SECONDS:
            self._check_reachable()

    def acknowledge(self, batch: Batch) -> None:
        """If an acknowledgement fails, its message comes again and is recognized as committed."""
        for stream in self._streams:
            in_batch, stream.in_batch = stream.in_batch, []
            for message in in_batch:
                message.ack()

    def close(self) -> None:
        """Waits for the acknowledgements to be sent, and the other messages to be handed back."""
        for stream in self._streams:
            stream.pulling.cancel()
        futures.wait([stream.pulling for stream in self._streams], _REQUEST_SECONDS)
        self._client.close()

    def _subscribe(self) -> "_Stream":
        return _Stream(self._client, self._subscription)

    def _add(
        self, batch: Batch, messages: list[tuple[float, Message]], in_batch: list[Message]
    ) -> None:
        """Adds the messages that are new to the batch, and acknowledges those already committed."""
        times = [message.publish_time.timestamp() for _, message in messages]
        # An emulator that restarts reuses ids, so the time is part of a message's identity.
        receipts = [
            f"{round(published * 1e6)} {message.message_id}"
            for published, (_, message) in zip(times, messages, strict=True)
        ]
        known_receipts = self._index.known_receipts(receipts)
        for receipt, published, (arrived, message) in zip(receipts, times, messages, strict=True):
            if receipt in known_receipts:
                message.ack()
                continue
            in_batch.append(message)
            if receipt not in batch.receipts:
                batch.receipts.add(receipt)
                for record in read_message(message.data, self._settings):
                    batch.add(message_name(self._subscription, message.message_id), record)
                batch.message_bytes += message.size
                batch.arrived = min(batch.arrived, arrived)
                batch.published = min(batch.published, published)

    def _check_reachable(self) -> None:
        """Raises in an outage, which the client waits out in silence. It needs no permission."""
        request = {"resource": self._subscription, "permissions": [CONSUME]}
        try:
            self._client.test_iam_permissions(request, retry=None, timeout=_REQUEST_SECONDS)
        except _UNREACHABLE:
            raise
        except exceptions.GoogleAPICallError:
            pass  # Any answer will do.
        self._last_contact = time.monotonic()


def check_subscription(subscription: str, permissions: Sequence[str]) -> str:
    """Checks a subscription for --check, without taking a message, and returns what it found.

    The right to read a subscription does not include the right to see it.
    """
    once = {"retry": None, "timeout": _REQUEST_SECONDS}
    with _connect() as client:
        try:
            with contextlib.suppress(exceptions.PermissionDenied):
                client.get_subscription(subscription=subscription, **once)
                if not permissions or os.environ.get("PUBSUB_EMULATOR_HOST"):  # It has no IAM.
                    return f"{subscription} exists"
            if not permissions:
                raise CannotTell(f"you may not see {subscription}")
            request = {"resource": subscription, "permissions": permissions}
            granted = client.test_iam_permissions(request, **once).permissions
        except exceptions.GoogleAPICallError as error:
            raise UserError(f"Cannot read {subscription}: {error.message}") from None
    return require_permissions(permissions, granted, subscription)


class _Stream(Scheduler):
    """One streaming pull, whose messages wait here for their commit.

    It is its own scheduler, since the usual pool of threads would only slow it down.
    """

    def __init__(self, client: SubscriberClient, subscription: str) -> None:
        self.in_batch: list[Message] = []
        self._waiting: queue.SimpleQueue[tuple[float, Message]] = queue.SimpleQueue()
        self._requests: queue.Queue[Any] = queue.Queue()
        self.pulling = client.subscribe(subscription, self.put, _FLOW, self)

    def put(self, message: Message) -> None:
        self._waiting.put((time.time(), message))

    def take(self) -> Iterator[tuple[float, Message]]:
        with contextlib.suppress(queue.Empty):
            while True:
                yield self._waiting.get_nowait()

    def schedule(self, callback: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        callback(*arguments, **keywords)

    def shutdown(self, await_msg_callbacks: bool = False) -> list[Message]:
        """Returns the messages for the client to hand back, so that the next reader gets them."""
        return [*self.in_batch, *(message for _, message in self.take())]

    @property
    def queue(self) -> Any:
        return self._requests


def _connect() -> SubscriberClient:
    if emulator := os.environ.get("PUBSUB_EMULATOR_HOST"):
        # The client's own channel to an emulator refuses an answer over 4 MB.
        channel = grpc.insecure_channel(emulator, [("grpc.max_receive_message_length", -1)])
        return SubscriberClient(transport=SubscriberGrpcTransport(channel=channel))
    try:
        return SubscriberClient()
    except DefaultCredentialsError:
        raise UserError(
            "No Google Cloud credentials were found. Run: gcloud auth application-default login"
        ) from None
