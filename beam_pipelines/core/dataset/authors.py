"""Authors are stored as keyed hashes. The key is the user's, and lies outside every dataset."""

import contextlib
import hashlib
import os
import secrets
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pyarrow as pa

from beam_pipelines.core.base.files import Folder
from beam_pipelines.errors import UserError

VARIABLE = "RONDINE_AUTHOR_KEY"


@dataclass(frozen=True)
class AuthorKey:
    secret: bytes = field(repr=False)

    @classmethod
    def load(cls, expected: str | None = None) -> Self:
        """Makes the key on first use. `expected` is the digest that a dataset has recorded."""
        key = cls((os.environ.get(VARIABLE) or _stored_secret()).strip().encode())
        check_same(expected, key.digest)
        return key

    @property
    def digest(self) -> str:
        return self.hash("the key itself")

    def hash(self, name: str) -> str:
        """`@Ada` and `ada` are one author."""
        spelling = name.strip().removeprefix("@").casefold().encode(errors="replace")
        key = hashlib.sha256(self.secret).digest()
        return hashlib.blake2b(spelling, digest_size=8, key=key).hexdigest()

    def hashes(self, names: pa.ChunkedArray) -> pa.Array:
        distinct = names.combine_chunks().dictionary_encode()
        hashed = pa.array(map(self.hash, distinct.dictionary.to_pylist()), pa.string())
        return hashed.take(distinct.indices)


def check_same(expected: str | None, digest: str | None) -> None:
    if expected and digest and expected != digest:
        raise UserError(
            f"This dataset's authors were hashed with another key. Set {VARIABLE} to what "
            f"{_path()} holds on the machine that made it."
        )


def _path() -> Path:
    root = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
    return root / "rondine" / "author.key"


def _stored_secret() -> str:
    path = _path()
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            Folder(str(path.parent)).write_new(path.name, secrets.token_hex(32).encode())
            print(f"Made {path}. Keep a copy, to add posts or remove an author.", file=sys.stderr)
        path.chmod(0o600)
    return path.read_text()
