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
_STARTS_KEPT = 8192
_BYTES_IN_MEMORY = 32 << 20  # Of one object. The rest waits on the disk.
_ACCOUNTS = "RONDINE_IMPERSONATE"  # In the environment, so that local workers inherit it.
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_ERRORS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST}
_making_client = threading.Lock()


class ObjectInfo(NamedTuple):
    path: str
    size: int
    modified: float
    generation: int  # Each write gives the object another.


def read(path: str) -> bytes:
    with _explaining(path):
        return _blob(path).download_as_bytes(raw_download=True)


def open_object(path: str, size: int = 0, generation: int = 0) -> BinaryIO:
    """A caller who knows which generation it wants, and its size, saves a request."""
    if not generation:
        _, size, _, generation = _object_info(_existing(path))
    return io.BufferedReader(_Object(path, size, generation), START_BYTES)


def crc32c(path: str) -> int:
    """The service keeps it, so nothing is downloaded."""
    return int.from_bytes(base64.b64decode(_existing(path).crc32c))


def describe(path: str) -> list[ObjectInfo]:
    """The one object at `path`, or none."""
    try:
        return [_object_info(_existing(path))] if split(path)[1] else []
    except FileNotFoundError:
        return []


def below(folder: str) -> list[ObjectInfo]:
    return list_prefix(f"{folder}/")


def children(folder: str) -> list[str]:
    bucket, prefix = split(f"{folder}/")
    with _explaining(folder):
        listing = _bucket(bucket).list_blobs(prefix=prefix, delimiter="/")
        names = [*(blob.name for blob in listing), *listing.prefixes]
    return [name.removeprefix(prefix).rstrip("/") for name in names if name != prefix]


@contextlib.contextmanager
def create(path: str, durable: bool, only_new: bool) -> Iterator[Any]:
    with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY) as file:
        yield file
        _upload(path, file, 0 if only_new else None)


def read_generation(path: str) -> tuple[bytes, int]:
    """An object's content, and the number that changes with each write: 0 if there is none."""
    try:
        with _explaining(path):
            return (blob := _blob(path)).download_as_bytes(), int(blob.generation)
    except FileNotFoundError:
        return b"", 0


def replace_generation(path: str, generation: int, content: bytes) -> None:
    """Raises FileExistsError if another writer came first."""
    _upload(path, io.BytesIO(content), generation)


def delete_generation(path: str, generation: int) -> None:
    with _explaining(path):
        _blob(path).delete(if_generation_match=generation)


def move(path: str, new_path: str) -> None:
    with _explaining(path):
        source, target = _blob(path), _blob(new_path)
        source.bucket.copy_blob(source, target.bucket, target.name)
    delete([path])


def delete(paths: Sequence[str]) -> None:
    def delete_one(path: str) -> None:
        with contextlib.suppress(FileNotFoundError), _explaining(path):
            _blob(path).delete()

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(delete_one, paths))


@contextlib.contextmanager
def impersonating(accounts: str) -> Iterator[None]:
    """As a service account, or the last of a chain with commas between."""
    os.environ[_ACCOUNTS] = accounts
    try:
        yield
    finally:
        os.environ.pop(_ACCOUNTS, None)


def sign_in() -> str:
    """Gets a token, as the first request would, and says whose it is."""
    from google.auth.transport.requests import Request

    with _explaining("gs://"):
        credentials = _client(os.environ.get(_ACCOUNTS))._credentials
        if not credentials.valid:
            credentials.refresh(Request())
    own = "your own account" if credentials.token else "none, for an emulator"
    return getattr(credentials, "service_account_email", own)


def location(path: str) -> str:
    """Of its bucket. Unlike all else here, it needs more than rights on objects."""
    with _explaining(path):
        (bucket := _bucket(split(path)[0])).reload()
    return bucket.location.lower()


def _upload(path: str, file: Any, generation: int | None) -> None:
    with _explaining(path):  # There may be no credentials.
        blob, size = _blob(path), file.seek(0, io.SEEK_END)
    if generation is not None:
        blob.metadata = {"upload": uuid.uuid4().hex}
    try:
        with _explaining(path):
            blob.upload_from_file(file, rewind=True, size=size, if_generation_match=generation)
    except FileExistsError:
        # Where the answer to a write was lost, its retry is refused because of that very write.
        with contextlib.suppress(FileNotFoundError):
            if blob.metadata and _existing(path).metadata == blob.metadata:
                return
        raise


class _Object(io.RawIOBase):
    """Keeps what it downloads, since a file is read for its format, its checksum and its posts."""

    def __init__(self, path: str, size: int, generation: int) -> None:
        self._path, self._size, self._generation, self._position = path, size, generation, 0
        self._kept = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._pieces: list[tuple[range, int]] = []  # Bytes of the object, and where they are kept.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def close(self) -> None:
        self._kept.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        if (position := self._position) >= self._size:
            return 0
        holding = (each for each in reversed(self._pieces) if position in each[0])
        piece, at = next(holding, None) or self._fetch(position, len(buffer))
        self._kept.seek(at + position - piece.start)
        count = self._kept.readinto(memoryview(buffer)[: piece.stop - position])
        self._position += count
        return count

    def _fetch(self, start: int, wanted: int) -> tuple[range, int]:
        """Reads ahead by a quarter of the way come, so that little is wasted wherever it stops."""
        last = self._pieces[-1][0] if self._pieces else range(0)
        come = len(last) if start == last.stop else 0
        if start == 0 and wanted <= START_BYTES:
            content = _start_of(self._path, self._generation, self._size)
        else:
            stop = start + min(max(wanted, come // 4, _SMALLEST_READ), _LARGEST_READ)
            held = (piece.start for piece, _ in self._pieces if piece.start > start)
            stop = min(stop, self._size, *held)
            content = _download(self._path, self._generation, start, stop)
        end = self._kept.seek(0, io.SEEK_END)
        if end + len(content) > _BYTES_IN_MEMORY and end > _room_on_disk():
            self._pieces, come, end = [], 0, self._kept.seek(0)
            self._kept.truncate()
        self._kept.write(content)
        if come:
            self._pieces.pop()
        self._pieces.append((range(start - come, start + len(content)), end - come))
        return self._pieces[-1]


def _room_on_disk() -> int:
    """For one open object. Every core may have some open."""
    return shutil.disk_usage(tempfile.gettempdir()).free // 16


@functools.lru_cache(_STARTS_KEPT)
def _start_of(path: str, generation: int, size: int) -> bytes:
    """Planning opens a file several times, and looks no further."""
    return _download(path, generation, 0, min(size, START_BYTES))


def _download(path: str, generation: int, start: int, stop: int) -> bytes:
    with _explaining(path):
        content = _blob(path, generation).download_as_bytes(
            start=start, end=stop - 1, raw_download=True, checksum=None
        )
    if len(content) != stop - start:
        raise OSError(errno.EIO, "The download was cut off", path)
    return content


def list_prefix(start: str) -> list[ObjectInfo]:
    """Returns the objects whose paths start with `start`."""
    bucket, prefix = split(start)
    with _explaining(start):
        return list(map(_object_info, _bucket(bucket).list_blobs(prefix=prefix)))


def _object_info(blob: Any) -> ObjectInfo:
    path = f"gs://{blob.bucket.name}/{blob.name}"
    return ObjectInfo(path, blob.size, blob.updated.timestamp(), blob.generation)


def split(path: str) -> tuple[str, str]:
    if not path.startswith("gs://"):
        raise UserError(f"Cannot open {path}. Give a plain path, or one at gs://.")
    bucket, _, name = path.removeprefix("gs://").partition("/")
    return bucket, name


def _existing(path: str) -> Any:
    with _explaining(path):
        (blob := _blob(path)).reload()
    return blob


def _blob(path: str, generation: int | None = None) -> Any:
    bucket, name = split(path)
    return _bucket(bucket).blob(name, generation=generation)


def _bucket(name: str) -> Any:
    with _making_client:
        return _client(os.environ.get(_ACCOUNTS)).bucket(name)


@functools.cache
def _client(accounts: str | None) -> Any:
    """It retries passing faults by itself, for two minutes."""
    # Or it would ask about the bucket itself, which rights on objects do not allow.
    os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    import google.auth
    from google.auth import impersonated_credentials
    from google.cloud import storage

    credentials = None
    if accounts:
        *delegates, target = accounts.split(",")
        own, _ = google.auth.default(scopes=_SCOPES)
        credentials = impersonated_credentials.Credentials(own, target, _SCOPES, delegates)
    client = storage.Client(project=None, credentials=credentials)
    for adapter in client._http.adapters.values():  # By itself it keeps ten connections open.
        adapter.init_poolmanager(4, _REQUESTS_AT_ONCE)
    return client


os.register_at_fork(after_in_child=_client.cache_clear)  # Two processes cannot share a connection.


@contextlib.contextmanager
def _explaining(path: str) -> Iterator[None]:
    """Google's errors as OSError, with the service's own words."""
    from google.api_core.exceptions import GoogleAPIError
    from google.auth.exceptions import GoogleAuthError
    from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

    try:
        yield
    except (GoogleAPIError, GoogleAuthError, DataCorruption, InvalidResponse) as error:
        number, words = errno.EIO, str(error)
        if (response := getattr(error, "response", None)) is not None and not response.ok:
            number, words = _ERRORS.get(response.status_code, number), response.text or words
            with contextlib.suppress(ValueError, KeyError, TypeError):  # Not every answer is JSON.
                words = response.json()["error"]["message"]
        raise OSError(number, " ".join(words.split()), path) from None
