"""Zip members as blobs, so that a stored member is read in place."""

import io
import struct
import zipfile
import zlib

from ckpt_widgets.core import limits
from ckpt_widgets.core.blobs import Blob, Reader
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.files.location import BlobStream, damaged

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_INFLATE_BYTES = 2**20
_DIRECTORY_BUFFER_BYTES = 4096


class IndexStream(io.BufferedReader):
    """A file object for the standard library's archive readers, which read whatever length a file states."""

    def __init__(self, file: Blob, reader: Reader) -> None:
        super().__init__(BlobStream(reader, file.size), _DIRECTORY_BUFFER_BYTES)
        self._file, self._taken = file, 0

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._file.size - self.tell(), 0)
        size = left if size is None or size < 0 else min(size, left)
        self._taken += size
        limits.check_limit(self._file.name, "header bytes", self._taken, limits.MAX_HEADER_BYTES)
        return super().read(size)


class Archive:
    def __init__(self, file: Blob) -> None:
        self.file = file
        with file.open() as reader:
            try:
                with zipfile.ZipFile(IndexStream(file, reader)) as archive:
                    self.members = {info.filename: info for info in archive.infolist() if not info.is_dir()}
            except (
                zipfile.BadZipFile,
                OSError,
                ValueError,
                OverflowError,
                NotImplementedError,
                IndexError,
                struct.error,
            ) as error:
                raise CheckpointError(
                    f"{file.name} is cut short or damaged: it starts as a zip archive, but its table of contents, "
                    "which comes last, is unreadable. If it is still being written, wait; otherwise get it again."
                ) from error
        limits.check_limit(file.name, "zip members", len(self.members), limits.MAX_KEYS)

    def blob(self, name: str, *, checked: bool = False) -> "MemberBlob":
        """A new blob for a member. Keep it where tensors share the member as their storage.

        With `checked`, an uncompressed member that is read through must match its checksum, as a compressed one must.
        """
        info = self.members.get(name)
        if info is None:
            raise damaged(self.file.name, f"its member {name} is absent")
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise CheckpointError(
                f"{self.file.name} is encrypted, or compressed otherwise than with deflate. "
                "Unpack it, and open the folder."
            )
        is_stored = info.compress_type == zipfile.ZIP_STORED
        end = info.header_offset + info.compress_size
        if info.header_offset < 0 or end > self.file.size or (is_stored and info.file_size != info.compress_size):
            raise damaged(self.file.name, f"its member {name} lies outside the file")
        limits.check_expansion(self.file.name, info.compress_size, info.file_size)
        return MemberBlob(self.file, info, checked)


class MemberBlob(Blob):
    """Where a member's bytes start is in a header just before them, which is read on opening, not on indexing."""

    def __init__(self, file: Blob, info: zipfile.ZipInfo, is_checked: bool) -> None:
        self.is_checked = is_checked
        self.file, self.name, self.size = file, file.name, info.file_size
        self.header_offset, self.stored_size, self.crc = info.header_offset, info.compress_size, info.CRC
        self.is_deflated = info.compress_type == zipfile.ZIP_DEFLATED
        self.is_seekable = file.is_seekable and not self.is_deflated

    def open(self) -> Reader:
        file = self.file.open()
        try:
            magic, *lengths = _LOCAL_HEADER.unpack(file.read(self.header_offset, _LOCAL_HEADER.size))
            if magic != b"PK\x03\x04":
                raise damaged(self.name, "a zip member is not where the table of contents says")
        except BaseException:
            file.close()
            raise
        start = self.header_offset + _LOCAL_HEADER.size + sum(lengths)
        kind = _InflatingReader if self.is_deflated else _CheckedReader if self.is_checked else _StoredReader
        return kind(self, file, start)


class _StoredReader(Reader):
    def __init__(self, member: MemberBlob, file: Reader, start: int) -> None:
        self._member, self._file, self._start = member, file, start

    def read_into(self, position: int, buffer: memoryview) -> None:
        if position + len(buffer) > self._member.size:
            raise damaged(self._member.name, "a zip member is shorter than its content needs")
        self._fill(position, buffer)

    def _fill(self, position: int, buffer: memoryview) -> None:
        self._file.read_into(self._start + position, buffer)

    def close(self) -> None:
        self._file.close()


class _CheckedReader(_StoredReader):
    """Sums the bytes for as long as they are read in order. It fills in a short gap, such as an array's header."""

    _produced = _crc = 0

    def _fill(self, position: int, buffer: memoryview) -> None:
        if 0 < (gap := position - self._produced) <= _DIRECTORY_BUFFER_BYTES:
            self._sum(self._file.read(self._start + self._produced, gap))
        super()._fill(position, buffer)
        if position == self._produced:
            self._sum(buffer)

    def _sum(self, chunk: bytes | memoryview) -> None:
        self._produced += len(chunk)
        self._crc = zlib.crc32(chunk, self._crc)
        if self._produced == self._member.size and self._crc != self._member.crc:
            raise damaged(self._member.name, "a zip member fails its checksum")


class _InflatingReader(_CheckedReader):
    """Inflates forwards in bounded memory; a read behind the last starts over."""

    def __init__(self, member: MemberBlob, file: Reader, start: int) -> None:
        super().__init__(member, file, start)
        self._rewind()

    def _rewind(self) -> None:
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        self._consumed = self._produced = self._crc = 0

    def _fill(self, position: int, buffer: memoryview) -> None:
        if position < self._produced:
            self._rewind()
        while self._produced < position:
            self._inflate(position - self._produced)
        while (filled := self._produced - position) < len(buffer):
            chunk = self._inflate(len(buffer) - filled)
            buffer[filled : filled + len(chunk)] = chunk

    def _inflate(self, most: int) -> bytes:
        member, pending = self._member, self._inflater.unconsumed_tail
        if not pending:
            count = min(_INFLATE_BYTES // 16, member.stored_size - self._consumed)
            pending = self._file.read(self._start + self._consumed, count)
            self._consumed += count
        try:
            chunk = self._inflater.decompress(pending, min(most, _INFLATE_BYTES))
        except zlib.error as error:
            raise damaged(member.name, f"a zip member does not inflate ({error})") from error
        if not chunk and (not pending or self._inflater.eof):
            raise damaged(member.name, "a zip member ends early")
        self._sum(chunk)
        return chunk
