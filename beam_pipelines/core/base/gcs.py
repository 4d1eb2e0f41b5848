"""The gs:// half of the file layer. Google's client is imported only once a bucket is used."""

import base64
import contextlib
import errno
import functools
import io
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

from beam_pipelines.errors import UserError

START_BYTES = 4096  # A reader that asks for no more causes no reading ahead.

_REQUESTS_AT_ONCE = 64
_SMALLEST_READ, _LARGEST_READ = 256 << 10, 8 << 20
# Each chunk of an upload must be sent within a minute, which this allows from 1.2 Mbit/s up.
_UPLOAD_CHUNK_BYTES = 8 << 20
_CACHED_STARTS = 8192
_BYTES_IN_MEMORY = 32 << 20  # This is for one object. The rest waits on the disk.
_IMPERSONATION_VARIABLE = "RONDINE_IMPERSONATE"  # Local workers inherit the environment.
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_ERRNO_BY_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST}
_client_lock = threading.Lock()


class ObjectInfo(NamedTuple):
    path: str
    size: int
    modified: float
    generation: int  # Each write gives the object another.


def read(path: str) -> bytes:
    with _as_os_errors(path):
        return _blob(path).download_as_bytes(raw_download=True)


def open_object(path: str, size: int = 0, generation: int = 0) -> BinaryIO:
    """Opens an object for reading. A caller who knows its size and generation saves a request."""
    if not generation:
        stored = _object_info(_fetch_metadata(path))
        size, generation = stored.size, stored.generation
    return io.BufferedReader(_ObjectReader(path, size, generation), START_BYTES)


def crc32c(path: str) -> int:
    """Returns the object's checksum. The service keeps it, so nothing is downloaded."""
    return int.from_bytes(base64.b64decode(_fetch_metadata(path).crc32c))


def describe(path: str) -> ObjectInfo | None:
    """Returns the object at exactly this path, or None if there is none."""
    _, name = split(path)
    try:
        return _object_info(_fetch_metadata(path)) if name else None
    except FileNotFoundError:
        return None


def below(folder: str) -> list[ObjectInfo]:
    """Returns the objects at any depth below `folder`."""
    return list_prefix(f"{folder}/")


def children(folder: str) -> list[str]:
    """Returns the names of the objects and folders directly in `folder`."""
    bucket, prefix = split(f"{folder}/")
    with _as_os_errors(folder):
        listing = _bucket(bucket).list_blobs(prefix=prefix, delimiter="/")
        names = [*(blob.name for blob in listing), *listing.prefixes]
    return [name.removeprefix(prefix).rstrip("/") for name in names if name != prefix]


@contextlib.contextmanager
def create(path: str, *, only_new: bool) -> Iterator[Any]:
    """Opens a temporary file, which is uploaded when the block ends."""
    with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY) as file:
        yield file
        _upload(path, file, 0 if only_new else None)


def read_generation(path: str) -> tuple[bytes, int]:
    """Returns an object's content and its generation, which is 0 if there is no such object."""
    try:
        with _as_os_errors(path):
            blob = _blob(path)
            return blob.download_as_bytes(), int(blob.generation)
    except FileNotFoundError:
        return b"", 0


def replace_generation(path: str, generation: int, content: bytes) -> None:
    """Writes an object if it still has this generation, and else raises FileExistsError."""
    _upload(path, io.BytesIO(content), generation)


def delete_generation(path: str, generation: int) -> None:
    """Deletes an object if it still has this generation, and else raises FileExistsError."""
    with _as_os_errors(path):
        _blob(path).delete(if_generation_match=generation)


def move(path: str, new_path: str) -> None:
    from google.cloud.storage.retry import DEFAULT_RETRY

    with _as_os_errors(path):
        source, target = _blob(path), _blob(new_path)
        # The client does not retry a copy by itself. Here, making it twice does no harm.
        source.bucket.copy_blob(source, target.bucket, target.name, retry=DEFAULT_RETRY)
    delete([path])


def delete(paths: Sequence[str]) -> None:
    def delete_one(path: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_errors(path):
            _blob(path).delete()

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(delete_one, paths))


@contextlib.contextmanager
def impersonating(accounts: str) -> Iterator[None]:
    """Acts in the block as a service account, or as the last of a comma-separated chain."""
    os.environ[_IMPERSONATION_VARIABLE] = accounts
    try:
        yield
    finally:
        os.environ.pop(_IMPERSONATION_VARIABLE, None)


def sign_in() -> str:
    """Gets a token, as the first request would, and says whose it is."""
    from google.auth.transport.requests import Request

    with _as_os_errors("gs://"):
        credentials = _client(os.environ.get(_IMPERSONATION_VARIABLE))._credentials
        if not credentials.valid:
            credentials.refresh(Request())
    fallback = "your own account" if credentials.token else "none, for an emulator"
    return getattr(credentials, "service_account_email", fallback)


def location(path: str) -> str:
    """Returns the bucket's location. Unlike all else here, it needs more than rights on objects."""
    with _as_os_errors(path):
        bucket = _bucket(split(path)[0])
        bucket.reload()
    return bucket.location.lower()


def _upload(path: str, file: Any, generation: int | None) -> None:
    """Uploads a file. With a `generation`, the object must still have it; 0 means it is absent."""
    with _as_os_errors(path):  # There may be no credentials.
        blob, size = _blob(path), file.seek(0, io.SEEK_END)
    blob.chunk_size = _UPLOAD_CHUNK_BYTES
    if generation is not None:
        blob.metadata = {"upload": uuid.uuid4().hex}
    try:
        with _as_os_errors(path):
            blob.upload_from_file(file, rewind=True, size=size, if_generation_match=generation)
    except FileExistsError:
        # Where the answer to a write was lost, its retry is refused because of that very write.
        with contextlib.suppress(FileNotFoundError):
            if blob.metadata and _fetch_metadata(path).metadata == blob.metadata:
                return
        raise


class _ObjectReader(io.RawIOBase):
    """Caches what it downloads, since a file is read for its format, its checksum and its posts."""

    def __init__(self, path: str, size: int, generation: int) -> None:
        self._path, self._size, self._generation = path, size, generation
        self._position = 0
        self._cache = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        # Each span is a range of the object's bytes, and its offset in the cache.
        self._spans: list[tuple[range, int]] = []

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def close(self) -> None:
        self._cache.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        position = self._position
        if position >= self._size:
            return 0
        cached = ((span, offset) for span, offset in reversed(self._spans) if position in span)
        span, offset = next(cached, None) or self._fetch(position, len(buffer))
        self._cache.seek(offset + position - span.start)
        count = self._cache.readinto(memoryview(buffer)[: span.stop - position])
        self._position += count
        return count

    def _fetch(self, start: int, wanted: int) -> tuple[range, int]:
        """Downloads from `start` into the cache, and returns the span that holds those bytes.

        It prefetches 25% of the bytes read in a row so far, from 256 kB to 8 MB, so that little is
        wasted wherever the reader stops.
        """
        last = self._spans[-1][0] if self._spans else range(0)
        bytes_read = len(last) if start == last.stop else 0
        if start == 0 and wanted <= START_BYTES:
            content = _start_of(self._path, self._generation, self._size)
        else:
            stop = start + min(max(wanted, bytes_read // 4, _SMALLEST_READ), _LARGEST_READ)
            cached_starts = (span.start for span, _ in self._spans if span.start > start)
            stop = min(stop, self._size, *cached_starts)
            content = _download(self._path, self._generation, start, stop)
        end = self._cache.seek(0, io.SEEK_END)
        if end + len(content) > _BYTES_IN_MEMORY and end > _room_on_disk():
            self._spans, bytes_read, end = [], 0, 0
            self._cache.seek(0)
            self._cache.truncate()
        self._cache.write(content)
        if bytes_read:  # The new bytes extend the last span.
            self._spans.pop()
        self._spans.append((range(start - bytes_read, start + len(content)), end - bytes_read))
        return self._spans[-1]


def _room_on_disk() -> int:
    """Returns how many bytes one open object may cache. Every core may have some open."""
    return shutil.disk_usage(tempfile.gettempdir()).free // 16


@functools.lru_cache(_CACHED_STARTS)
def _start_of(path: str, generation: int, size: int) -> bytes:
    """Returns an object's first bytes, which are all that planning reads, and it does so often."""
    return _download(path, generation, 0, min(size, START_BYTES))


def _download(path: str, generation: int, start: int, stop: int) -> bytes:
    with _as_os_errors(path):
        content = _blob(path, generation).download_as_bytes(
            start=start, end=stop - 1, raw_download=True, checksum=None
        )
    if len(content) != stop - start:
        raise OSError(errno.EIO, "The download was cut off", path)
    return content


def list_prefix(start: str) -> list[ObjectInfo]:
    """Returns the objects whose paths start with `start`."""
    bucket, prefix = split(start)
    with _as_os_errors(start):
        return list(map(_object_info, _bucket(bucket).list_blobs(prefix=prefix)))


def _object_info(blob: Any) -> ObjectInfo:
    path = f"gs://{blob.bucket.name}/{blob.name}"
    return ObjectInfo(path, blob.size, blob.updated.timestamp(), blob.generation)


def split(path: str) -> tuple[str, str]:
    """Returns the bucket's name and the object's."""
    if not path.startswith("gs://"):
        raise UserError(f"Cannot open {path}. Give a plain path, or one at gs://.")
    bucket, _, name = path.removeprefix("gs://").partition("/")
    return bucket, name


def _fetch_metadata(path: str) -> Any:
    with _as_os_errors(path):
        blob = _blob(path)
        blob.reload()
    return blob


def _blob(path: str, generation: int | None = None) -> Any:
    bucket, name = split(path)
    return _bucket(bucket).blob(name, generation=generation)


def _bucket(name: str) -> Any:
    with _client_lock:
        return _client(os.environ.get(_IMPERSONATION_VARIABLE)).bucket(name)


@functools.cache
def _client(accounts: str | None) -> Any:
    """Returns Google's client, which retries transient errors by itself for two minutes."""
    # Or it would ask about the bucket itself, which rights on objects do not allow.
    os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    import google.auth
    from google.auth import impersonated_credentials
    from google.cloud import storage

    credentials = None
    if accounts:
        *delegates, target = accounts.split(",")
        source, _ = google.auth.default(scopes=_SCOPES)
        credentials = impersonated_credentials.Credentials(source, target, _SCOPES, delegates)
    client = storage.Client(project=None, credentials=credentials)
    for adapter in client._http.adapters.values():  # By itself it keeps ten connections open.
        adapter.init_poolmanager(4, _REQUESTS_AT_ONCE)
    return client


os.register_at_fork(after_in_child=_client.cache_clear)  # Two processes cannot share a connection.


@contextlib.contextmanager
def _as_os_errors(path: str) -> Iterator[None]:
    """Raises Google's errors as OSError, with the service's own message."""
    from google.api_core.exceptions import GoogleAPIError
    from google.auth.exceptions import GoogleAuthError
    from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

    try:
        yield
    except (GoogleAPIError, GoogleAuthError, DataCorruption, InvalidResponse) as error:
        number, message = errno.EIO, str(error)
        response = getattr(error, "response", None)
        if response is not None and not response.ok:
            number = _ERRNO_BY_STATUS.get(response.status_code, number)
            message = response.text or message
            with contextlib.suppress(ValueError, KeyError, TypeError):  # Not every answer is JSON.
                answer = response.json()["error"]
                message = answer["message"]
                reasons = {each["reason"] for each in answer["errors"]}
                # An organization's policy refuses with the same status as a name that is taken.
                if number == errno.EEXIST and reasons - {"conditionNotMet"}:
                    number = errno.EACCES
        raise OSError(number, " ".join(message.split()), path) from None
