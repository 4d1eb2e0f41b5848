"""Cloud Storage's JSON API on loopback. Unlike the emulator, it honours preconditions."""

import base64
import itertools
import json
import re
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c


class FakeBucket(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}  # By (bucket, name): content and metadata.
        self.uploads = {}
        self.lock = threading.Lock()
        self.reset()
        self._generations = itertools.count(1)

    def reset(self):
        self.objects.clear()
        self.requests = []  # Method and path.
        self.downloaded = self.connections = 0
        self.tokens = set()
        self.locations = {}  # Of the buckets that may be asked about.
        # Takes a request's method and path, and a function that serves it. Gives the answer.
        self.meddle = lambda method, path, serve: serve()

    def put(self, bucket, name, content, query, own_metadata=None):
        old = self.objects.get((bucket, name))
        generation = old[1]["generation"] if old else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            return _CONDITION_NOT_MET
        metadata = {
            "bucket": bucket,
            "name": name,
            "size": str(len(content)),
            "generation": str(next(self._generations)),
            "updated": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "crc32c": base64.b64encode(google_crc32c.value(content).to_bytes(4)).decode(),
            **({"metadata": own_metadata} if own_metadata else {}),
        }
        self.objects[bucket, name] = content, metadata
        return 200, metadata, {}

    def answer(self, method, path, query, headers, body):
        """The status, the body and the headers."""
        if path.startswith("/session/"):
            return self._continue_upload(path, headers, body)
        bucket, *rest = map(unquote, path.split("/storage/v1/b/")[1].split("/"))
        if not rest and bucket in self.locations:
            return 200, {"name": bucket, "location": self.locations[bucket]}, {}
        if not rest:
            return error(403, "The caller does not have storage.buckets.get access.")
        if len(rest) == 1 and method == "GET":
            return self._list(bucket, query)
        if len(rest) == 1:
            return self._upload(bucket, query, headers, body)
        content, metadata = self.objects.get((bucket, rest[1]), (None, None))
        if content is None or query.get("generation") not in (None, metadata["generation"]):
            return error(404, f"No such object: {bucket}/{rest[1]}")
        if len(rest) > 2:  # …/copyTo/b/BUCKET/o/NAME
            return self.put(rest[4], rest[6], content, query)
        if query.get("ifGenerationMatch") not in (None, metadata["generation"]):
            return _CONDITION_NOT_MET
        if method == "DELETE":
            del self.objects[bucket, rest[1]]
            return 204, b"", {}
        if query.get("alt") != "media":
            return 200, metadata, {}
        about = {"x-goog-generation": metadata["generation"]}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", "")):
            start, end = int(wanted[1]), int(wanted[2] or len(content) - 1)
            self.downloaded += len(content := content[start : end + 1])
            return 206, content, about
        self.downloaded += len(content)
        return 200, content, about | {"x-goog-hash": f"crc32c={metadata['crc32c']}"}

    def _list(self, bucket, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for key in sorted(key for key in self.objects if key[0] == bucket):
            if key[1].startswith(prefix):
                first, slash, _ = key[1].removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{first}/")
                else:
                    items.append(self.objects[key][1])
        return 200, {"items": items, "prefixes": sorted(folders)}, {}

    def _upload(self, bucket, query, headers, body):
        if query["uploadType"] == "resumable":
            session = f"/session/{next(self._generations)}"
            self.uploads[session] = bucket, json.loads(body), query, bytearray()
            return 200, {}, {"Location": self.url + session}
        boundary = b"\r\n--" + headers["Content-Type"].split('"')[1].encode()
        metadata, content = (part.partition(b"\r\n\r\n")[2] for part in body.split(boundary)[:2])
        described = json.loads(metadata)
        return self.put(bucket, described["name"], content, query, described.get("metadata"))

    def _continue_upload(self, session, headers, body):
        bucket, described, query, content = self.uploads[session]
        content += body
        if not headers["Content-Range"].endswith(f"/{len(content)}"):
            return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
        del self.uploads[session]
        return self.put(bucket, described["name"], bytes(content), query, described.get("metadata"))


def error(status, message, reason=None):
    details = {"errors": [{"reason": reason, "message": message}]} if reason else {}
    return status, {"error": {"code": status, "message": message, **details}}, {}


_CONDITION_NOT_MET = error(
    412, "At least one of the pre-conditions you specified did not hold.", "conditionNotMet"
)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections += 1

    def respond(self):
        address = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))

        def serve():
            with self.server.lock:
                query = dict(parse_qsl(address.query))
                return self.server.answer(self.command, address.path, query, self.headers, body)

        self.server.requests.append((self.command, address.path))
        self.server.tokens.add(self.headers.get("Authorization"))
        status, content, headers = self.server.meddle(self.command, address.path, serve)
        if not isinstance(content, bytes):
            content, headers = (
                json.dumps(content).encode(),
                {"Content-Type": "application/json"} | headers,
            )
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *arguments):
        """Requests are no news."""
