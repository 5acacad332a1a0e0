"""The bytes of a pickle, buffered, with its large byte strings left in the file."""

from ckpt_widgets.core import limits
from ckpt_widgets.core.blobs import Blob, Reader
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.files.location import cut_short
from ckpt_widgets.formats.files.windows import Window

_SMALLEST_READ, _LARGEST_READ = 2**10, 2**16
_LOOKAHEAD = 264  # the longest opcode that carries no four- or eight-byte length
_LONGEST_LINE = 2**20


class PickleSource:
    """`data[at]` is the next byte. The machine's loop indexes `data` itself, which a method per byte would slow."""

    reader: Reader  # set while the blob is open

    def __init__(self, blob: Blob) -> None:
        self.blob = blob
        self.data, self.at = b"", 0
        self._base = self._skipped = 0

    @property
    def position(self) -> int:
        """The blob's first byte that no pickle has used yet."""
        return self._base + self.at

    def refill(self) -> int:
        """Buffer enough for any short opcode, and give the last index for which that holds."""
        position = self.position
        if position >= self.blob.size:
            raise cut_short(self.blob, position + 1)
        if self.at + _LOOKAHEAD > len(self.data):
            self._check_parsed(position)
            kept = self.data[self.at : self.blob.size - self._base]
            # Little lies between two arrays, so reads start small after a skip.
            wanted = min(max(4 * len(self.data), _SMALLEST_READ), _LARGEST_READ)
            count = min(wanted, self.blob.size - position - len(kept))
            self.data = kept + self.reader.read(position + len(kept), count)
            self._base, self.at = position, 0
            if position + len(self.data) == self.blob.size:
                # An opcode cut in half reads this padding, and the next turn reports the cut.
                self.data += bytes(_LOOKAHEAD)
        return len(self.data) - _LOOKAHEAD - (self._base + len(self.data) > self.blob.size)

    def skip(self, count: int) -> Window:
        self._skipped += count
        return Window(self.blob, self._advance(count), count)

    def take(self, count: int) -> bytes:
        data, at = self.data, self.at
        start = self._advance(count)
        if at + count <= len(data):
            return data[at : at + count]
        self._check_parsed(start + count)
        return self.reader.read(start, count)

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def line(self) -> bytes:
        if (end := self.data.find(b"\n", self.at)) >= 0:
            return self.take(end + 1 - self.at)[:-1]
        rest = self.reader.read(self.position, min(_LONGEST_LINE, self.blob.size - self.position))
        if b"\n" not in rest and len(rest) == _LONGEST_LINE:
            raise CheckpointError(f"{self.blob.name} is a text pickle (protocol 0). Save it with protocol 2 or later.")
        self.data, self._base, self.at = rest + bytes(_LOOKAHEAD * (len(rest) < _LONGEST_LINE)), self.position, 0
        return self.take(rest.find(b"\n") + 1 or len(rest) + 1)[:-1]

    def _advance(self, count: int) -> int:
        start = self._base + self.at
        if count < 0:
            raise ValueError("a negative length")
        if start + count > self.blob.size:
            raise cut_short(self.blob, start + count)
        self.at += count
        if self.at > len(self.data):
            self.data, self._base, self.at = b"", start + count, 0
        return start

    def _check_parsed(self, position: int) -> None:
        parsed = position - self._skipped
        limits.check_limit(self.blob.name, "pickle bytes besides arrays", parsed, limits.MAX_HEADER_BYTES)
