"""A Bluesky Jetstream on loopback, in both versions, for tests and for the benchmark."""

import asyncio
import bisect
import contextlib
import json
import threading
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode

POSTS = "app.bsky.feed.post"
V2_PATH = "/xrpc/network.bsky.jetstream.subscribeEvents"
VERSIONS = ["v1 by time", "v1", "v2"]  # The older server of version 1 numbers no event.
_V2_TYPE = "network.bsky.jetstream.subscribeEvents#"


def uri(key, did="did:plc:ada"):
    return f"at://{did}/{POSTS}/{key}"


def created(key, text, did="did:plc:ada", language="it", collection=POSTS):
    record = {"$type": collection, "createdAt": "2026-03-01T10:00:00.000Z", "text": text}
    commit = {"rev": f"r{key}", "operation": "create", "collection": collection, "rkey": str(key)}
    return "commit", did, commit | {"record": record | {"langs": [language]}, "cid": "bafy" * 15}


def deleted(key, did="did:plc:ada"):
    commit = {"rev": f"d{key}", "operation": "delete", "collection": POSTS, "rkey": str(key)}
    return "commit", did, commit


def account(did, status):
    return "account", did, {"did": did, "seq": 7, "active": False, "status": status}


def identity(did):
    return "identity", did, {"did": did, "seq": 8, "handle": "ada.example.org"}


class Jetstream:
    def __init__(self, version):
        self.version = version
        self.first_seq = 1
        self.oldest = 0  # The index of the first event that it can go back to.
        self.replay = 0  # How many events before the cursor it sends again.
        self.drop_after = None  # How many frames each connection gets.
        self.refusals = []  # Statuses for the next requests.
        self.requests, self.readers = [], 0
        self._events, self._times, self._now = [], [], 1_772_359_200_000_000

    @property
    def url(self):
        return f"ws://127.0.0.1:{self._port}{V2_PATH if self.version == 'v2' else '/subscribe'}"

    def publish(self, *events, microseconds_apart=200):
        for event in events:
            self._now += microseconds_apart
            self._times.append(self._now)
            self._events.append(event)

    def __enter__(self):
        async def listen():
            options = {"process_request": self._check, "ping_interval": 30, "ping_timeout": 5}
            return await serve(self._serve, "127.0.0.1", 0, close_timeout=0.2, **options)

        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(listen())
        self._port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=[self._server.wait_closed()]
        )
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._server.close)
        self._thread.join()
        self._loop.close()

    def _check(self, connection, request):
        query = connection.query = parse_qs(urlsplit(request.path).query)
        self.requests.append(query)
        cursor = int(query.get("cursor", [0])[0])
        by_time = cursor >= 10**15 or self.version == "v1 by time"
        start = bisect.bisect_left(self._times, cursor) if by_time else cursor - self.first_seq
        connection.is_outdated = bool(cursor) and max(start, 0) < self.oldest
        is_live = not cursor or start >= len(self._events)
        connection.start = len(self._events) if is_live else max(start - self.replay, self.oldest)
        if self.refusals:
            return self._refuse(connection, self.refusals.pop(0), "ServiceUnavailable")
        if self.version == "v2" and any(name.startswith("wanted") for name in query):
            return self._refuse(connection, 400, "InvalidRequest")
        if self.version == "v2" and connection.is_outdated and not by_time:
            return self._refuse(connection, 400, "CursorTooOld")
        return None

    def _refuse(self, connection, status, error):
        body = json.dumps({"error": error, "message": "as the test asked"})
        return connection.respond(status, body if self.version == "v2" else "as the test asked")

    async def _serve(self, connection):
        self.readers += 1
        with contextlib.suppress(ConnectionClosed, TimeoutError):
            if self.version == "v2" and connection.is_outdated:
                info = {"$type": f"{_V2_TYPE}info", "name": "OutdatedCursor"}
                await connection.send(json.dumps({"$type": "message", "payload": info}))
            await self._send_events(connection)
        connection.transport.close()
        self.readers -= 1

    async def _send_events(self, connection):
        index, sent, query = connection.start, 0, connection.query
        wanted = query.get("collections" if self.version == "v2" else "wantedCollections")
        while connection.close_code is None and sent < (self.drop_after or float("inf")):
            if index == len(self._events):
                await asyncio.sleep(0.01)
                continue
            kind, _, body = self._events[index]
            is_wanted = kind != "commit" or not wanted or body["collection"] in wanted
            if is_wanted and kind in query.get("kinds", [kind]):
                async with asyncio.timeout(5):  # It hangs up on a client that does not read.
                    await connection.send(self._frame(index))
                sent += 1
            index += 1
        if self.version == "v2" and len(self.requests) % 2:
            slow = {"$type": "error", "error": "ConsumerTooSlow", "message": "too slow"}
            await connection.send(json.dumps(slow))

    def _frame(self, index):
        (kind, did, body), time_us = self._events[index], self._times[index]
        seq = self.first_seq + index
        if self.version == "v2":
            time = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=time_us)
            head = {"$type": _V2_TYPE + kind, "seq": seq, "did": did}
            head["time"] = time.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            payload = head | (body if kind == "commit" else {kind: body})
            return json.dumps({"$type": "message", "payload": payload})
        event = {"did": did, "time_us": time_us, "kind": kind, kind: body}
        return json.dumps(event | ({"cursor": seq} if self.version == "v1" else {}))


class Recorded(Jetstream):
    """Its frames are made beforehand, so that it leaves the cores to its reader, as a real server
    does. It sends those that are `due`."""

    def __init__(self, version, events):
        super().__init__(version)
        self.publish(*events)
        self.due, self._texts = 0, [self._frame(index).encode() for index in range(len(events))]
        self._wire = [Frame(Opcode.TEXT, text).serialize(mask=False) for text in self._texts]

    async def _send_events(self, connection):
        index = connection.start if "cursor" in connection.query else 0
        while connection.close_code is None:
            if index >= (end := min(self.due, index + 100)):
                await asyncio.sleep(0.01)
                continue
            connection.transport.write(b"".join(self._wire[index : end - 1]))
            async with asyncio.timeout(5):
                await connection.send(self._texts[end - 1], text=True)
            index = end
