"""Authors are stored as keyed hashes. The key is the user's, and lies outside every dataset."""

import contextlib
import hashlib
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pyarrow as pa

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder
from beam_pipelines.errors import UserError

VARIABLE = "RONDINE_AUTHOR_KEY"


@dataclass(frozen=True)
class AuthorKey:
    """The secret with which authors' names are hashed."""

    secret: bytes = field(repr=False)

    @classmethod
    def load(cls, expected: str | None = None) -> Self:
        """Loads the user's key, and makes one on first use.

        `expected` is the digest that a dataset has recorded, which the key must match. A new key
        could not, so none is made then.
        """
        given = os.environ.get(VARIABLE)
        if expected and not (given or _key_path().exists()):
            raise _wrong_key("another key, which this machine lacks")
        key = cls((given or _stored_secret()).strip().encode())
        check_same_key(expected, key.digest)
        return key

    @property
    def digest(self) -> str:
        """A value that identifies the key without revealing it."""
        return self.hash("the key itself")

    def hash(self, name: str) -> str:
        """Returns the hash of a name, which is the same for `@Ada` and `ada`."""
        spelling = name.strip().removeprefix("@").casefold().encode(errors="replace")
        key = hashlib.sha256(self.secret).digest()
        return hashlib.blake2b(spelling, digest_size=8, key=key).hexdigest()

    def hashes(self, names: pa.ChunkedArray) -> pa.Array:
        distinct = names.combine_chunks().dictionary_encode()
        hashed = pa.array(map(self.hash, distinct.dictionary.to_pylist()), pa.string())
        return hashed.take(distinct.indices)


def check_same_key(expected: str | None, digest: str | None) -> None:
    """Raises UserError if both digests are given and they differ."""
    if expected and digest and expected != digest:
        raise _wrong_key("another key")


def _wrong_key(which: str) -> UserError:
    return UserError(
        f"This dataset's authors were hashed with {which}. Set {VARIABLE} to what "
        f"{_key_path()} holds on the machine that made it."
    )


def _key_path() -> Path:
    root = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
    return root / "rondine" / "author.key"


def _stored_secret() -> str:
    path = _key_path()
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            Folder(str(path.parent)).write_new(path.name, secrets.token_hex(32).encode())
            say(f"Made {path}. Keep a copy, to add posts or remove an author.")
        path.chmod(0o600)
    return path.read_text()
