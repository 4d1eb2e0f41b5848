"""Reads the tensors of a pytorch_model.bin, without PyTorch and without running code from it.

A pickle can call whatever it names. Here the few names that saved weights need lead to stand-ins,
which only take note of their arguments, and any other name is refused.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from trainer.families.family import Tensors

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES: dict[str, Any] = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}


class ForeignCode(Exception):
    """Its argument is the name that the pickle wanted to call."""


class _View(NamedTuple):
    """A tensor. Places are counted in elements."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.types: dict[str, np.dtype] = {}  # By storage.

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return partial(OrderedDict)
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGES:
                return name
        raise ForeignCode(f"{module}.{name}")

    def persistent_load(self, identity: Any) -> str:
        _, kind, key, *_ = identity
        self.types[key] = np.dtype(_STORAGES[kind])
        return key


def read_pickled_tensors(content: bytes) -> Tensors:
    """Raises ForeignCode or, for a damaged file, whatever its first fault leads to."""
    read = _read_zip if content.startswith(b"PK") else _read_legacy
    views, storages = read(content)
    tensors = {}
    for name, view in views.items():
        if isinstance(view, _View):
            values = storages[view.storage]
            size = values.itemsize
            strides = [size * stride for stride in view.strides]
            # NumPy refuses a view that reaches outside its buffer.
            tensors[name] = np.ndarray(
                view.shape, values.dtype, values.view("u1"), size * view.offset, strides
            )
    return tensors


def _read_zip(content: bytes) -> tuple[dict[str, Any], Tensors]:
    archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(each.file_size for each in archive.infolist()) > len(content):
        raise ValueError("PyTorch does not compress")
    top = archive.namelist()[0].partition("/")[0]
    reader = _Reader(io.BytesIO(archive.read(f"{top}/data.pkl")))
    views, types = reader.load(), reader.types
    return views, {k: np.frombuffer(archive.read(f"{top}/data/{k}"), x) for k, x in types.items()}


def _read_legacy(content: bytes) -> tuple[dict[str, Any], Tensors]:
    """Before PyTorch 1.6: five pickles, then each storage after its length."""
    file = io.BytesIO(content)
    magic, _protocol, _machine = (_Reader(file).load() for _ in range(3))
    if magic != _LEGACY_MAGIC:
        raise ValueError("not PyTorch's")
    reader = _Reader(file)
    views, storages = reader.load(), {}
    for key in _Reader(file).load():
        count = int.from_bytes(file.read(8), "little")
        storages[key] = np.frombuffer(content, reader.types[key], count, file.tell())
        file.seek(storages[key].nbytes, io.SEEK_CUR)
    return views, storages
