"""Reads the two layouts in which `torch.save` stores a pickle and the storages that it refers to."""

import io
import struct
import zipfile
from typing import BinaryIO

from float8.checkpoint.io.pickles import Storage, Unpickler
from float8.metadata import MAX_METADATA_BYTES, check_size, expect

_ZIP_ERRORS = (zipfile.BadZipFile, RuntimeError, OSError, OverflowError, ValueError, struct.error)
_STREAM_MAGIC, _STREAM_VERSION = 0x1950A86A20F9469CFC6C, 1001


class ZipContainer:
    """Reads the format since torch 1.6: an archive with a member for the pickle, and one for each storage."""

    def __init__(self, stream: BinaryIO, file_size: int) -> None:
        self._stream, self._file_size = stream, file_size
        try:
            self._archive = zipfile.ZipFile(stream)
        except _ZIP_ERRORS:
            raise ValueError("the file is truncated or corrupt: its zip directory cannot be read") from None
        self._members = {member.filename.partition("/")[2]: member for member in self._archive.infolist()}
        if "byteorder" in self._members and self._read("byteorder") != b"little":
            raise ValueError("it was not saved in little-endian byte order")
        self.pickle = io.BytesIO(self._read("data.pkl"))

    def locate(self, storages: list[Storage]) -> dict[str, range]:
        """Returns the range of the file that holds each storage, by its key."""
        return {key: self._extent(f"data/{key}") for key in dict.fromkeys(storage.key for storage in storages)}

    def _extent(self, name: str) -> range:
        """Returns a member's range in the file, since zipfile would read all that precedes a slice of it."""
        if (member := self._members.get(name)) is None or member.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"the archive lacks {name[:100]}, or has compressed it, which torch.save never does")
        try:
            self._archive.open(member).close()  # which leaves the stream at the member's first byte
        except _ZIP_ERRORS:
            raise ValueError(f"the file is truncated or corrupt at {name}") from None
        if (start := self._stream.tell()) + member.file_size > self._file_size:
            raise ValueError(f"the file is truncated or corrupt at {name}")
        return range(start, start + member.file_size)

    def _read(self, name: str) -> bytes:
        check_size(size := len(self._extent(name)))
        return self._stream.read(size)


class StreamContainer:
    """Reads the format before torch 1.6: a preamble, the pickle, a list of the storages' keys, and then their data."""

    def __init__(self, stream: BinaryIO, file_size: int) -> None:
        self._stream, self._file_size = stream, file_size
        stream.seek(0)
        self.pickle = io.BytesIO(stream.read(min(file_size, MAX_METADATA_BYTES)))
        magic, version, _platform = (Unpickler(self.pickle).load() for _ in range(3))
        if (magic, version) != (_STREAM_MAGIC, _STREAM_VERSION):
            raise ValueError("it does not begin as torch.save's files do")

    def locate(self, storages: list[Storage]) -> dict[str, range]:
        """Returns the range of the file that holds each storage, by its key. The pickle must have been read."""
        by_key, extents = {storage.key: storage for storage in reversed(storages)}, {}
        keys = [expect(key, str, "a storage's key") for key in expect(Unpickler(self.pickle).load(), list, "its keys")]
        if len(keys) != len(by_key) or set(keys) != by_key.keys():
            raise ValueError("the file is corrupt: it lists other storages than its pickle refers to")
        position = self.pickle.tell()
        for key in keys:
            storage, start = by_key[key], self._stream.seek(position) + 8  # each begins with its length
            position = start + storage.length * storage.dtype.itemsize
            if position > self._file_size or int.from_bytes(self._stream.read(8), "little") != storage.length:
                raise ValueError("the file is truncated or corrupt inside its tensors")
            extents[key] = range(start, position)
        return extents


def container_of(start: bytes) -> type[ZipContainer] | type[StreamContainer] | None:
    """Tells from a file's first 64 bytes which of torch.save's layouts it has, if any."""
    if start.startswith(b"PK\x03\x04") and start[8:9] != b"{":  # or it is the length of a safetensors header
        return ZipContainer
    return StreamContainer if start.startswith(b"\x80") and _STREAM_MAGIC.to_bytes(10, "little") in start else None
