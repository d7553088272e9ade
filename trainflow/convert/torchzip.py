"""`torch.save`'s format: an uncompressed zip of one pickle and one member for each storage."""

import io
import os
import pickle
import struct
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from trainflow.convert.dtypes import Bits
from trainflow.convert.errors import Unconvertible, Unreadable
from trainflow.convert.tensors import Shape, Tensor, row_major
from trainflow.convert.unpickle import Storage, unpickle

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZIP64_FIELD_BYTES = 20
_ALIGNMENT = 64


def load(path: Path, skip: Collection[str] = (), start: int = 0, length: int | None = None) -> Any:
    """What `torch.load` would return, with a View for each tensor. DCP packs many such zips into one file."""
    with path.open("rb", buffering=0) as file:
        window = _Window(file.fileno(), start, os.fstat(file.fileno()).st_size - start if length is None else length)
        try:
            archive = zipfile.ZipFile(window)
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            if "data.pkl" in members and any(member.compress_type for member in members.values()):
                raise Unconvertible(f"{path} was compressed after it was saved. Load and save it again with torch.")
            content = archive.read(members["data.pkl"])
            byte_order = archive.read(members["byteorder"]) if "byteorder" in members else b"little"
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError, NotImplementedError, RuntimeError):
            raise _diagnose(path, window.read_at(0, 4)) from None
        if byte_order != b"little":
            raise Unconvertible(f"{path} was saved on a big-endian machine. Load and save it again with torch.")

        def storage(pid: Any) -> Storage:
            _, dtype, key, _, _ = pid
            member = members[f"data/{key}"]
            magic, *lengths = _LOCAL_HEADER.unpack(window.read_at(member.header_offset, _LOCAL_HEADER.size))
            if magic != b"PK\x03\x04":
                raise ValueError(f"storage {key} is not where the zip's directory puts it")
            return Storage(
                path, start + member.header_offset + _LOCAL_HEADER.size + sum(lengths), member.file_size, dtype
            )

        return unpickle(content, path, skip, storage)


def save(path: Path, tensors: Mapping[str, Tensor], blocks: Callable[[str], Iterable[Bits]]) -> None:
    """Write a state dict that `torch.load` reads with `weights_only` and `mmap`."""
    with path.open("xb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in ("data.pkl", _pickled(tensors)), ("byteorder", b"little"), ("version", b"3\n"):
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
        for key, name in enumerate(tensors):
            info = zipfile.ZipInfo(f"archive/data/{key}")
            padding = -(file.tell() + _LOCAL_HEADER.size + len(info.filename) + _ZIP64_FIELD_BYTES + 4) % _ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:
                for block in blocks(name):
                    member.write(block.data)


def _diagnose(path: Path, head: bytes) -> Unconvertible:
    if b"PK\x03\x04".startswith(head):
        return Unconvertible(f"{path} is truncated or damaged: torch.save did not finish it. Use another checkpoint.")
    if head.startswith(pickle.PROTO):
        return Unreadable(f"{path} is a bare pickle, or from torch before 1.6. Load and save it again with torch.")
    return Unconvertible(f"{path} was not written by torch.save.")


def _pickled(tensors: Mapping[str, Tensor]) -> bytes:
    """Spelled out in opcodes, because `pickle` would insist on importing the torch names that it mentions."""

    def plain(value: object) -> bytes:
        # Without its memo, a pickle less its first and last opcode can be spliced into another.
        pickler = pickle.Pickler(buffer := io.BytesIO(), protocol=2)
        pickler.fast = True
        pickler.dump(value)
        return buffer.getvalue()[2:-1]

    def named(module: str, name: str) -> bytes:
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()

    def group(*items: bytes) -> bytes:
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    parts = [pickle.PROTO, b"\x02", pickle.EMPTY_DICT]
    hooks = named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    for key, (name, tensor) in enumerate(tensors.items()):
        if tensor.dtype.storage:
            version, kind, size, extra = 2, named("torch", tensor.dtype.storage), tensor.dtype.size, b""
        else:
            version, kind, size = 3, named("torch.storage", "UntypedStorage"), 1
            extra = named("torch", tensor.dtype.name)
        storage = group(plain("storage"), kind, *map(plain, (str(key), "cpu", tensor.nbytes // size)))
        shape = _torch_shape(name, tensor)
        layout = map(plain, (0, shape, row_major(shape), False))
        arguments = group(storage + pickle.BINPERSID, *layout, hooks, extra)
        rebuild = named("torch._utils", f"_rebuild_tensor_v{version}")
        parts += [plain(name), rebuild, arguments, pickle.REDUCE, pickle.SETITEM]
    return b"".join([*parts, pickle.STOP])


def _torch_shape(name: str, tensor: Tensor) -> Shape:
    if not tensor.dtype.packed:
        return tensor.shape
    size, left_over = divmod(tensor.shape[-1] * tensor.dtype.packed, 8)
    if left_over or not tensor.dtype.name:
        raise Unconvertible(f"torch has no type for {name}, which is {tensor.dtype.code}. Use the format safetensors.")
    return *tensor.shape[:-1], size


class _Window(io.RawIOBase):
    """A range of a file, as a file."""

    def __init__(self, descriptor: int, start: int, length: int) -> None:
        self._descriptor, self._start, self._length, self._position = descriptor, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._length)[whence]
        if position < 0:
            raise ValueError("before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        content = self.read_at(self._position, self._length if size < 0 else size)
        self._position += len(content)
        return content

    def read_at(self, position: int, size: int) -> bytes:
        return os.pread(self._descriptor, max(0, min(size, self._length - position)), self._start + position)
