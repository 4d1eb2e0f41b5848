"""A Bluesky Jetstream, version 1 or 2, as a source.

A commit holds its cursor, so no event is read twice.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self
from urllib.parse import SplitResult, parse_qsl, urlencode, urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, InvalidURI, WebSocketException
from xxhash import xxh3_64_hexdigest

from beam_pipelines.core.base.console import say
from beam_pipelines.core.dataset.sources import JetstreamCursor, SourceEntry, is_cursor
from beam_pipelines.core.reading.formats.json_records import DECODER
from beam_pipelines.core.reading.formats.payloads import PayloadReader
from beam_pipelines.core.reading.posts import (
    MAX_MESSAGE_BYTES,
    SHAPE_ERRORS,
    Post,
    ReadSettings,
    Reject,
)
from beam_pipelines.core.reading.read_posts import read_message
from beam_pipelines.core.reading.times import TimeReader
from beam_pipelines.errors import UserError
from beam_pipelines.streaming.sources.source import BYTES_IN_A_BATCH, Backoff, Batch

# Profiles are asked for because they say who opts out of being shown to the public.
_COLLECTIONS = ("app.bsky.feed.post", "app.bsky.actor.profile")
_V1_QUERY = [("wantedCollections", name) for name in _COLLECTIONS]
_V2_QUERY = [
    *(("collections", name) for name in _COLLECTIONS),
    *(("kinds", "commit"), ("kinds", "account")),
]
_RESERVED_PARAMETERS = {
    *("wantedCollections", "collections", "kinds", "cursor", "maxMessageSizeBytes"),
    *("compress", "zstdDictionary", "requireHello"),
}

_BYTES_AHEAD = BYTES_IN_A_BATCH  # The most that may queue up while a batch is written.
_FRAME_OVERHEAD_BYTES = 300
_OVERLAP_US = 10_000_000  # Two servers see one event at slightly different times.
_LONGEST_SILENCE_US = 600_000_000
_WORTH_RETRYING = (408, 429)  # These HTTP statuses are a time-out and too many requests.


@dataclass(frozen=True)
class Server:
    """The address of a Jetstream server."""

    address: SplitResult

    @classmethod
    def at(cls, url: str) -> Self:
        try:
            address = urlsplit(url.strip())
            is_valid = address.hostname and address.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UserError("--input must name a Jetstream server, as in wss://HOST/subscribe.")
        return cls(address._replace(path=address.path.rstrip("/") or "/subscribe", fragment=""))

    @property
    def name(self) -> str:
        """The address without the password and the query, which may hold a secret."""
        host = self.address.netloc.rpartition("@")[2].lower()
        return f"{self.address.scheme}://{host}{self.address.path}"

    @property
    def is_v2(self) -> bool:
        return "/xrpc/" in self.address.path

    def url(self, cursor: int | None) -> str:
        """Returns the URL to connect to. Without a `cursor`, any that the user gave applies."""
        given = parse_qsl(self.address.query)
        query = [pair for pair in given if pair[0] not in _RESERVED_PARAMETERS]
        query += _V2_QUERY if self.is_v2 else _V1_QUERY
        query.append(("maxMessageSizeBytes", str(MAX_MESSAGE_BYTES)))
        query += [("cursor", str(cursor))] if cursor else [p for p in given if p[0] == "cursor"]
        return self.address._replace(query=urlencode(query)).geturl()


class _Position(NamedTuple):
    """How far the events have been read. A commit stores it as a `JetstreamCursor`."""

    time_us: int  # The latest of the server's times.
    seq: int | None = None  # The server's own number for the event. Older servers give none.
    at_that_time: tuple[str, ...] = ()  # Without `seq`, digests of the events read at `time_us`.

    @classmethod
    def from_stored(cls, stored: JetstreamCursor) -> Self:
        seq = None if stored.cursor == stored.time_us else stored.cursor
        return cls(stored.time_us, seq, stored.at_that_time)

    @property
    def cursor(self) -> int:
        return self.time_us if self.seq is None else self.seq

    def to_entry(self, name: str) -> SourceEntry:
        return JetstreamCursor(name, self.cursor, self.time_us, self.at_that_time).to_entry()

    def __str__(self) -> str:
        return f"{datetime.fromtimestamp(self.time_us // 10**6, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _parse_event(frame: bytes) -> dict[str, Any]:
    """Returns the event in a frame or in an error's body, or an empty one if there is none."""
    try:
        event = DECODER.decode(frame.decode())
        return {**event.get("payload", event)}
    except SHAPE_ERRORS:
        return {}


def _position_of(event: dict[str, Any]) -> _Position | None:
    seq = event.get("seq", event.get("cursor"))
    try:
        time_us = event.get("time_us") or datetime.fromisoformat(event["time"]).timestamp() * 1e6
        return _Position(round(time_us), seq if type(seq) is int else None)
    except SHAPE_ERRORS:
        return None


class _Event(NamedTuple):
    records: list[Post | Reject]
    size: int
    position: _Position | None  # The reader's position after this event.
    arrived: float


class JetstreamSource:
    """Reads in its own thread, since a server hangs up on a client that stalls for 5 seconds."""

    def __init__(
        self, server: Server, settings: ReadSettings, consumed: Mapping[str, SourceEntry]
    ) -> None:
        self._server, self._name, self._settings = server, server.name, settings
        self._reader = PayloadReader(settings, TimeReader(settings.fields))
        self._events: deque[_Event] = deque()
        self._bytes_in = self._bytes_out = 0  # Each is written by only one thread.
        self._fault: Exception | None = None
        self._backoff, self._has_connected = Backoff(), False
        self._position: _Position | None = None
        self._last_gap: _Position | None = None  # This gives each gap only one warning.
        self._has_stored_cursor = False
        cursors = [
            JetstreamCursor.from_entry(each) for each in consumed.values() if is_cursor(each)
        ]
        if cursors:
            latest = max(cursors, key=self._resume_time)
            self._position, self._has_stored_cursor = _Position.from_stored(latest), True
            if latest.path != self._name:
                self._position = _Position(self._resume_time(latest))
                say(f"The posts so far came from {latest.path}. Going on from {self._position}.")
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._read_for_ever())
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def fill(self, batch: Batch) -> None:
        position = None
        while self._events and not batch.is_full:
            records, size, position, arrived = self._events.popleft()
            self._bytes_out += size
            name = f"{self._name}/{position.cursor if position else 0}"
            for record in records:
                batch.add(name, record)
                batch.arrived = min(batch.arrived, arrived)
        if position:
            batch.consumed[self._name] = position.to_entry(self._name)
            # Until a cursor is stored, a restart would begin at the present.
            batch.is_urgent = bool(batch.records) and not self._has_stored_cursor
        elif self._task.done():
            self._task.result()
        if fault := self._fault:
            raise fault.with_traceback(None)

    def acknowledge(self, batch: Batch) -> None:
        self._has_stored_cursor |= self._name in batch.consumed

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()
        self._loop.close()

    def _resume_time(self, stored: JetstreamCursor) -> int:
        """Returns the time to go on from, which is a little earlier for another server's cursor."""
        return stored.time_us if stored.path == self._name else stored.time_us - _OVERLAP_US

    def _run(self) -> None:
        with contextlib.suppress(Exception, asyncio.CancelledError):  # `fill` raises it.
            self._loop.run_until_complete(self._task)

    async def _read_for_ever(self) -> None:
        while True:
            # During a slow commit the reader stays disconnected. The server keeps the new events.
            while self._bytes_in - self._bytes_out > _BYTES_AHEAD // 2:
                await asyncio.sleep(0.05)
            url = self._server.url(self._position.cursor if self._position else None)
            try:
                async with connect(
                    url, compression=None, max_size=MAX_MESSAGE_BYTES, close_timeout=1
                ) as connection:
                    self._fault, self._has_connected = None, True
                    await self._read(connection)
                continue
            except InvalidURI as error:  # Its message would quote the whole address.
                raise UserError(f"Cannot read {self._name}: {error.msg}.") from None
            except InvalidStatus as error:
                message = self._handle_refusal(
                    error.response.status_code, bytes(error.response.body)
                )
            except (OSError, EOFError, WebSocketException) as error:
                message = str(error) or type(error).__name__
            if message:
                self._fault = ConnectionError(f"{self._name}: {message}")
                self._backoff.fail()
                await asyncio.sleep(self._backoff.pause)

    def _handle_refusal(self, status: int, body: bytes) -> str:
        """Returns what the server said, or "" if it can be asked again at once."""
        error, position = _parse_event(body), self._position
        if error.get("error") == "CursorTooOld" and position and position.seq is not None:
            self._warn_of_gap()
            self._position = _Position(position.time_us + 1)  # It then starts at its oldest event.
            self._last_gap = self._position
            return ""
        message = f"{error['error']}: {error.get('message')}" if "error" in error else ""
        message = (
            f"HTTP {status} {' '.join((message or body.decode(errors='replace')).split())[:200]}"
        )
        if status < 500 and status not in _WORTH_RETRYING and not self._has_connected:
            raise UserError(f"Cannot read {self._name}: {message}")
        return message

    async def _read(self, connection: ClientConnection) -> None:
        """Queues events until the queue is full or the numbering restarts, which needs a new
        connection.
        """
        is_first = True
        while self._bytes_in - self._bytes_out < _BYTES_AHEAD:
            frame = await connection.recv(decode=False)
            event, last = _parse_event(frame), self._position
            if event.get("$type") == "error":
                raise ConnectionError(f"{event.get('error')}: {event.get('message')}")
            if str(event.get("$type")).endswith("#info"):
                if event.get("name") == "OutdatedCursor":
                    self._warn_of_gap()
                continue
            position = _position_of(event)
            if position:
                if last and _was_renumbered(last, position):
                    self._position = _Position(last.time_us + 1)
                    return
                if is_first and last and not self._server.is_v2 and _has_skipped(last, position):
                    self._warn_of_gap()
                is_first = False
                position = _position_after(last, position, frame)
                if not position:
                    continue
                self._position, self._backoff.pause = position, 0
                # Most changes of a profile, a handle or an account's state concern no post.
                records = [each for each in self._reader.read(event, 1) if not _is_not_a_post(each)]
            else:
                records = read_message(frame, self._settings)
            size = len(frame) + _FRAME_OVERHEAD_BYTES
            self._bytes_in += size
            self._events.append(_Event(records, size, self._position, time.time()))

    def _warn_of_gap(self) -> None:
        if self._position is None or self._position != self._last_gap:
            self._last_gap = self._position
            say(
                f"warning: {self._name} can no longer go back to "
                f"{self._position or 'that cursor'}. The posts and deletions from then until its "
                "oldest event are missed."
            )


def _is_not_a_post(record: Post | Reject) -> bool:
    return type(record) is Reject and record.reason == "not_a_post"


def _position_after(last: _Position | None, position: _Position, frame: bytes) -> _Position | None:
    """Returns the reader's position after this event, or None if the event is a repeat."""
    last = last or _Position(0)
    if position.seq is not None and last.seq is not None:
        return (
            _Position(max(position.time_us, last.time_us), position.seq)
            if position.seq > last.seq
            else None
        )
    if position.time_us < last.time_us:
        return None
    if position.seq is not None and not last.at_that_time:
        return position
    digest = xxh3_64_hexdigest(frame)
    seen = last.at_that_time if position.time_us == last.time_us else ()
    return None if digest in seen else position._replace(at_that_time=(*seen, digest))


def _was_renumbered(last: _Position, position: _Position) -> bool:
    """True if a later event has a lower number, as when a new machine takes over the address."""
    is_lower = (math.inf if position.seq is None else position.seq) <= (last.seq or -1)
    return is_lower and position.time_us > last.time_us


def _has_skipped(last: _Position, first: _Position) -> bool:
    """True if a connection's first event shows that some were missed.

    Version 1 moves a cursor that is too old forward without saying so. Otherwise it begins with the
    event at the cursor.
    """
    if first.seq is not None and last.seq is not None:
        return first.seq > last.seq + 1
    return first.time_us > last.time_us + (0 if last.at_that_time else _LONGEST_SILENCE_US)
