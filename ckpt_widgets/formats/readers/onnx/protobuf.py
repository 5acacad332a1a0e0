"""The protobuf wire format, far enough to walk a message and step over its large fields."""

from collections.abc import Iterator
from typing import NamedTuple

from ckpt_widgets.formats.files.cursor import Cursor

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Field(NamedTuple):
    number: int
    value: int  # of a varint
    tag_start: int
    start: int  # of the content, which for a varint is empty
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


def fields(cursor: Cursor, start: int, end: int) -> Iterator[Field]:
    """The fields of the message in that range. The caller may move the cursor between them."""
    while start < end:
        cursor.position = start
        cursor.count_entries(1)
        number, wire_type = divmod(_varint(cursor), 8)
        if not number or wire_type not in (_VARINT, _SIZED, *_FIXED_SIZES):
            raise ValueError(f"there is no protobuf field at byte {start:,}")
        value = _varint(cursor) if wire_type == _VARINT else 0
        content = cursor.skip(_varint(cursor) if wire_type == _SIZED else _FIXED_SIZES.get(wire_type, 0))
        if cursor.position > end:
            raise ValueError(f"the field at byte {start:,} is longer than its message")
        field = Field(number, value, start, content, cursor.position)
        yield field
        start = field.end


def read_range(cursor: Cursor, start: int, end: int) -> bytes:
    cursor.position = start
    return cursor.take(end - start)


def text(cursor: Cursor, field: Field) -> str:
    return read_range(cursor, field.start, field.end).decode(errors="replace")


def _varint(cursor: Cursor) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = cursor.take(1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("a number is longer than 64 bits")
