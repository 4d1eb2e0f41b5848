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
_STORAGE_DTYPES: dict[str, Any] = {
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
    """The pickle names code that is not allowed. The argument is that name."""


class _TensorView(NamedTuple):
    """Where a tensor lies in a storage. The offset and the strides count elements."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.dtypes: dict[str, np.dtype] = {}  # The dtype of each storage, by its key.

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return partial(OrderedDict)
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _TensorView(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGE_DTYPES:
                return name
        raise ForeignCode(f"{module}.{name}")

    def persistent_load(self, identity: Any) -> str:
        """Takes note of a storage, whose bytes lie outside the pickle, and returns its key."""
        _, storage_type, key, *_ = identity
        self.dtypes[key] = np.dtype(_STORAGE_DTYPES[storage_type])
        return key


def read_pickled_tensors(content: bytes) -> Tensors:
    """Returns the tensors by name. Raises ForeignCode or, for a damaged file, any exception."""
    read = _read_zip if content.startswith(b"PK") else _read_legacy
    views, storages = read(content)
    tensors = {}
    for name, view in views.items():
        if isinstance(view, _TensorView):
            values = storages[view.storage]
            size = values.itemsize
            strides = [size * stride for stride in view.strides]
            # NumPy refuses a view that reaches outside its buffer.
            tensors[name] = np.ndarray(
                view.shape, values.dtype, values.view("u1"), size * view.offset, strides
            )
    return tensors


def _read_zip(content: bytes) -> tuple[dict[str, Any], Tensors]:
    """Reads the format of PyTorch 1.6 and later. Returns the pickled dict and the storages."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(member.file_size for member in archive.infolist()) > len(content):
        raise ValueError("PyTorch does not compress")
    top = archive.namelist()[0].partition("/")[0]
    unpickler = _RestrictedUnpickler(io.BytesIO(archive.read(f"{top}/data.pkl")))
    views = unpickler.load()
    storages = {
        key: np.frombuffer(archive.read(f"{top}/data/{key}"), dtype)
        for key, dtype in unpickler.dtypes.items()
    }
    return views, storages


def _read_legacy(content: bytes) -> tuple[dict[str, Any], Tensors]:
    """Reads the format before PyTorch 1.6: five pickles, then each storage after its length."""
    file = io.BytesIO(content)
    magic, _protocol, _machine = (_RestrictedUnpickler(file).load() for _ in range(3))
    if magic != _LEGACY_MAGIC:
        raise ValueError("not PyTorch's")
    unpickler = _RestrictedUnpickler(file)
    views, storages = unpickler.load(), {}
    for key in _RestrictedUnpickler(file).load():
        count = int.from_bytes(file.read(8), "little")
        storages[key] = np.frombuffer(content, unpickler.dtypes[key], count, file.tell())
        file.seek(storages[key].nbytes, io.SEEK_CUR)
    return views, storages
