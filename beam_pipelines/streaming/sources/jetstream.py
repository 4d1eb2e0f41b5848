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
from beam_pipelines.core.dataset.commits import Source
from beam_pipelines.core.reading.formats.json_records import DECODER
from beam_pipelines.core.reading.formats.payloads import PayloadReader
from beam_pipelines.core.reading.posts import (
    MAX_MESSAGE_BYTES,
    SURPRISES,
    Post,
    ReadSettings,
    Reject,
)
from beam_pipelines.core.reading.read_posts import read_message
from beam_pipelines.core.reading.times import Clock
from beam_pipelines.errors import UserError
from beam_pipelines.streaming.sources.source import BYTES_IN_A_BATCH, Backoff, Batch

_POSTS = "app.bsky.feed.post"
_V1_QUERY = [("wantedCollections", _POSTS)]
_V2_QUERY = [("collections", _POSTS), ("kinds", "commit"), ("kinds", "account")]
_OURS_TO_CHOOSE = {
    *("wantedCollections", "collections", "kinds", "cursor", "maxMessageSizeBytes"),
    *("compress", "zstdDictionary", "requireHello"),
}

_BYTES_AHEAD = BYTES_IN_A_BATCH  # Of events that wait while a batch is written.
_BYTES_AROUND_A_FRAME = 300
_OVERLAP_US = 10_000_000  # Two servers see one event at slightly different times.
_LONGEST_SILENCE_US = 600_000_000
_WORTH_RETRYING = (408, 429)


@dataclass(frozen=True)
class Server:
    address: SplitResult

    @classmethod
    def at(cls, url: str) -> Self:
        try:
            address = urlsplit(url.strip())
            is_sound = address.hostname and address.port != 0
        except ValueError:
            is_sound = False
        if not is_sound:
            raise UserError("--input must name a Jetstream server, as in wss://HOST/subscribe.")
        return cls(address._replace(path=address.path.rstrip("/") or "/subscribe", fragment=""))

    @property
    def name(self) -> str:
        """Without the password and the query, which may hold a secret."""
        host = self.address.netloc.rpartition("@")[2].lower()
        return f"{self.address.scheme}://{host}{self.address.path}"

    @property
    def is_v2(self) -> bool:
        return "/xrpc/" in self.address.path

    def url(self, cursor: int | None) -> str:
        """With no `cursor`, the user's own says where to begin."""
        given = parse_qsl(self.address.query)
        query = [pair for pair in given if pair[0] not in _OURS_TO_CHOOSE]
        query += _V2_QUERY if self.is_v2 else _V1_QUERY
        query.append(("maxMessageSizeBytes", str(MAX_MESSAGE_BYTES)))
        query += [("cursor", str(cursor))] if cursor else [p for p in given if p[0] == "cursor"]
        return self.address._replace(query=urlencode(query)).geturl()


class Place(NamedTuple):
    """Where a reader has got to. A commit stores it."""

    time_us: int  # The latest of the server's times.
    seq: int | None = None  # The server's own number for the event. Older servers give none.
    at_that_time: tuple[str, ...] = ()  # With no `seq`: digests of the events that were read.

    @classmethod
    def of_entry(cls, entry: dict[str, Any]) -> Self:
        seq = None if entry["cursor"] == entry["time_us"] else entry["cursor"]
        return cls(entry["time_us"], seq, tuple(entry["at_that_time"]))

    @property
    def cursor(self) -> int:
        return self.time_us if self.seq is None else self.seq

    def to_entry(self, name: str) -> dict[str, Any]:
        read = list(self.at_that_time)
        return {"path": name, "cursor": self.cursor, "time_us": self.time_us, "at_that_time": read}

    def __str__(self) -> str:
        return f"{datetime.fromtimestamp(self.time_us // 10**6, UTC):%Y-%m-%d %H:%M:%S} UTC"


def parse(frame: bytes) -> dict[str, Any]:
    """The event in a frame or an error's body. Empty if there is none."""
    try:
        event = DECODER.decode(frame.decode())
        return {**event.get("payload", event)}
    except SURPRISES:
        return {}


def place_of(event: dict[str, Any]) -> Place | None:
    seq = event.get("seq", event.get("cursor"))
    try:
        time_us = event.get("time_us") or datetime.fromisoformat(event["time"]).timestamp() * 1e6
        return Place(round(time_us), seq if type(seq) is int else None)
    except SURPRISES:
        return None


class _Event(NamedTuple):
    records: list[Post | Reject]
    size: int
    place: Place | None  # Once it is read.
    arrived: float


class JetstreamSource:
    """Reads in a thread of its own: a server hangs up on a client that stalls for 5 seconds."""

    def __init__(self, server: Server, settings: ReadSettings, read: Mapping[str, Source]) -> None:
        self._server, self._name, self._settings = server, server.name, settings
        self._reader = PayloadReader(settings, Clock(settings.fields))
        self._events: deque[_Event] = deque()
        self._bytes_in = self._bytes_out = 0  # Each has one thread that writes it.
        self._fault: Exception | None = None
        self._backoff, self._has_connected = Backoff(), False
        self._place: Place | None = None
        self._missed_from: Place | None = None  # So that one gap gets one warning.
        self._has_stored_cursor = False
        if entries := [entry for entry in read.values() if "time_us" in entry]:
            latest = max(entries, key=self._reach)
            self._place, self._has_stored_cursor = Place.of_entry(latest), True
            if latest["path"] != self._name:
                self._place = Place(self._reach(latest))
                say(f"The posts so far came from {latest['path']}. Going on from {self._place}.")
        self._loop = asyncio.new_event_loop()
        self._reading = self._loop.create_task(self._read_for_ever())
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def fill(self, batch: Batch) -> None:
        place = None
        while self._events and not batch.is_full:
            records, size, place, arrived = self._events.popleft()
            self._bytes_out += size
            name = f"{self._name}/{place.cursor if place else 0}"
            for record in records:
                batch.add(name, record)
                batch.arrived = min(batch.arrived, arrived)
        if place:
            batch.files[self._name] = place.to_entry(self._name)
            # Until a cursor is stored, a restart would begin at the present.
            batch.is_urgent = bool(batch.records) and not self._has_stored_cursor
        elif self._reading.done():
            self._reading.result()
        if fault := self._fault:
            raise fault.with_traceback(None)

    def acknowledge(self, batch: Batch) -> None:
        self._has_stored_cursor |= self._name in batch.files

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._reading.cancel)
        self._thread.join()
        self._loop.close()

    def _reach(self, entry: Source) -> int:
        return entry["time_us"] - (0 if entry["path"] == self._name else _OVERLAP_US)

    def _run(self) -> None:
        with contextlib.suppress(Exception, asyncio.CancelledError):  # `fill` raises it.
            self._loop.run_until_complete(self._reading)

    async def _read_for_ever(self) -> None:
        while True:
            # Behind a slow commit it hangs up by itself. The server keeps what comes meanwhile.
            while self._bytes_in - self._bytes_out > _BYTES_AHEAD // 2:
                await asyncio.sleep(0.05)
            url = self._server.url(self._place.cursor if self._place else None)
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
                words = self._refusal(error.response.status_code, bytes(error.response.body))
            except (OSError, EOFError, WebSocketException) as error:
                words = str(error) or type(error).__name__
            if words:
                self._fault = ConnectionError(f"{self._name}: {words}")
                self._backoff.fail()
                await asyncio.sleep(self._backoff.pause)

    def _refusal(self, status: int, body: bytes) -> str:
        """What the server said, or nothing if it can be asked again at once."""
        error, place = parse(body), self._place
        if error.get("error") == "CursorTooOld" and place and place.seq is not None:
            self._warn_of_gap()
            self._place = Place(place.time_us + 1)  # It moves a time up to its oldest event.
            self._missed_from = self._place
            return ""
        words = f"{error['error']}: {error.get('message')}" if "error" in error else ""
        words = f"HTTP {status} {' '.join((words or body.decode(errors='replace')).split())[:200]}"
        if status < 500 and status not in _WORTH_RETRYING and not self._has_connected:
            raise UserError(f"Cannot read {self._name}: {words}")
        return words

    async def _read(self, connection: ClientConnection) -> None:
        """Returns when it should connect again."""
        is_first = True
        while self._bytes_in - self._bytes_out < _BYTES_AHEAD:
            frame = await connection.recv(decode=False)
            event, last = parse(frame), self._place
            if event.get("$type") == "error":
                raise ConnectionError(f"{event.get('error')}: {event.get('message')}")
            if str(event.get("$type")).endswith("#info"):
                if event.get("name") == "OutdatedCursor":
                    self._warn_of_gap()
                continue
            if place := place_of(event):
                if last and _was_renumbered(last, place):
                    self._place = Place(last.time_us + 1)
                    return
                if is_first and last and not self._server.is_v2 and _has_skipped(last, place):
                    self._warn_of_gap()
                is_first = False
                if not (place := _after(last, place, frame)):
                    continue
                self._place, self._backoff.pause = place, 0
                # A change of handle, or of an account's state, passes every filter.
                records = [each for each in self._reader.read(event, 1) if not _is_no_post(each)]
            else:
                records = read_message(frame, self._settings)
            self._bytes_in += (size := len(frame) + _BYTES_AROUND_A_FRAME)
            self._events.append(_Event(records, size, self._place, time.time()))

    def _warn_of_gap(self) -> None:
        if self._place is None or self._place != self._missed_from:
            self._missed_from = self._place
            say(
                f"warning: {self._name} can no longer go back to {self._place or 'that cursor'}. "
                "The posts and deletions from then until its oldest event are missed."
            )


def _is_no_post(record: Post | Reject) -> bool:
    return type(record) is Reject and record.reason == "not_a_post"


def _after(last: Place | None, place: Place, frame: bytes) -> Place | None:
    """The reader's place after this event, or None if it is a repeat."""
    last = last or Place(0)
    if place.seq is not None and last.seq is not None:
        return Place(max(place.time_us, last.time_us), place.seq) if place.seq > last.seq else None
    if place.time_us < last.time_us:
        return None
    if place.seq is not None and not last.at_that_time:
        return place
    digest = xxh3_64_hexdigest(frame)
    read = last.at_that_time if place.time_us == last.time_us else ()
    return None if digest in read else place._replace(at_that_time=(*read, digest))


def _was_renumbered(last: Place, place: Place) -> bool:
    """A new machine at the same address counts from the start."""
    is_lower = (math.inf if place.seq is None else place.seq) <= (last.seq or -1)
    return is_lower and place.time_us > last.time_us


def _has_skipped(last: Place, first: Place) -> bool:
    """Version 1 moves an old cursor up in silence. Else it begins with the event at the cursor."""
    if first.seq is not None and last.seq is not None:
        return first.seq > last.seq + 1
    return first.time_us > last.time_us + (0 if last.at_that_time else _LONGEST_SILENCE_US)
