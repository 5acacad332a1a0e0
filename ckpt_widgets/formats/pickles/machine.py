"""A pickle interpreter that imports nothing, calls nothing, and seeks past large byte strings.

The standard unpickler cannot skip bytes, and a few crafted opcodes make it allocate or recurse without bound.
"""

import codecs
import struct
from collections.abc import Callable, Mapping
from typing import Any

from ckpt_widgets.core import limits
from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.inert import Global, Inert
from ckpt_widgets.formats.location import cut_short, damaged
from ckpt_widgets.formats.windows import Latin1Text, Window

Builder = Callable[..., Any]  # our own stand-in for a call that a pickle asks for

_BUFFER_BYTES = 2**16
_LOOKAHEAD = 264  # the longest opcode that carries no four- or eight-byte length
_LONGEST_INLINE_BYTES = 255
_LONGEST_LINE = 2**20
_LONGEST_INTEGER_BYTES = 1024
_U32, _I32 = struct.Struct("<I").unpack_from, struct.Struct("<i").unpack_from
_CODECS_ENCODE = Global("_codecs", "encode")
_HASHABLE = (str, int, float, bytes, type(None), Global, Inert, complex)
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)


class OldString(str):
    """A Python 2 string, which may be text or an array's bytes."""

    raw: bytes


class PickleMachine:
    """Reads consecutive pickles of a blob. `builders` maps "module.name" to stand-ins; all else becomes `Inert`."""

    def __init__(self, blob: Blob, builders: Mapping[str, Builder], persistent: Builder | None = None) -> None:
        self.blob, self.persistent = blob, persistent
        self.globals: dict[str, Global] = {}
        self.last_dict_state: tuple[Any, Any] = None, None  # an OrderedDict and its attributes; the outermost is last
        self._builders = builders
        self._known: dict[int, Builder] = {}  # by the id of a Global in `globals`
        self._data, self._base, self._at = b"", 0, 0
        self._parsed = 0

    @property
    def position(self) -> int:
        """The blob's first byte that no pickle has used yet."""
        return self._base + self._at

    def load(self) -> Any:
        with self.blob.open() as self._reader:
            try:
                return self._run()
            except _MALFORMED as error:
                raise damaged(self.blob.name, f"its pickle is malformed ({error!s:.200})") from error

    def _run(self) -> Any:
        stack: list[Any] = []
        marks: list[list[Any]] = []
        memo: dict[int, Any] = {}
        data, at, refill_at = self._data, self._at, -1
        # The opcodes of a state_dict are handled in place, the commonest first: this loop is the cost of opening.
        while True:
            if at > refill_at:
                self._at = at
                refill_at = self._refill()
                data, at = self._data, self._at
            op = data[at]
            at += 1
            if op == 114:  # LONG_BINPUT
                memo[_U32(data, at)[0]] = stack[-1]
                at += 4
            elif op == 104:  # BINGET
                stack.append(memo[data[at]])
                at += 1
            elif op == 75:  # BININT1
                stack.append(data[at])
                at += 1
            elif op == 77:  # BININT2
                stack.append(data[at] | data[at + 1] << 8)
                at += 2
            elif op == 40:  # MARK
                marks.append(stack)
                stack = []
            elif op == 116:  # TUPLE
                items, stack = stack, marks.pop()
                stack.append(tuple(items))
            elif op == 82:  # REDUCE
                args = stack.pop()
                stack[-1] = self.call(stack[-1], args)
            elif op == 88 and (size := _U32(data, at)[0]) <= _LONGEST_INLINE_BYTES:  # BINUNICODE
                at += 4 + size
                stack.append(data[at - size : at].decode("utf-8", "surrogatepass"))
            elif op == 148:  # MEMOIZE
                memo[len(memo)] = stack[-1]
            elif op == 133:  # TUPLE1
                stack[-1] = (stack[-1],)
            elif op == 134:  # TUPLE2
                last = stack.pop()
                stack[-1] = (stack[-1], last)
            elif op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            elif op == 113:  # BINPUT
                memo[data[at]] = stack[-1]
                at += 1
            elif op == 81:  # BINPERSID
                stack[-1] = self._load_persistent(stack[-1])
            elif op == 74:  # BININT
                stack.append(_I32(data, at)[0])
                at += 4
            elif op == 106:  # LONG_BINGET
                stack.append(memo[_U32(data, at)[0]])
                at += 4
            elif op == 46:  # STOP
                self._at = at
                return stack.pop()
            else:
                self._at = at
                if chr(op) in "ldeu1o\x90\x91i":
                    items, stack = stack, marks.pop()
                    self._step_marked(chr(op), stack, items)
                else:
                    self._step(chr(op), stack, memo)
                if self._data is not data:
                    refill_at = -1
                at = self._at

    def call(self, maker: Any, args: Any) -> Any:
        builder = self._known.get(id(maker))
        return Inert(maker, args) if builder is None else builder(*args)

    def _refill(self) -> int:
        """Buffer enough for any short opcode, and give the last index for which that holds."""
        position = self.position
        if position >= self.blob.size:
            raise cut_short(self.blob, position + 1)
        if self._at + _LOOKAHEAD > len(self._data):
            self._spend(min(self._at, len(self._data)))
            kept = self._data[self._at : self.blob.size - self._base]
            count = min(_BUFFER_BYTES, self.blob.size - position - len(kept))
            self._data = kept + self._reader.read(position + len(kept), count)
            self._base, self._at = position, 0
            if position + len(self._data) == self.blob.size:
                # An opcode cut in half reads this padding, and the next turn reports the cut.
                self._data += bytes(_LOOKAHEAD)
        return len(self._data) - _LOOKAHEAD - (self._base + len(self._data) > self.blob.size)

    def _spend(self, count: int) -> None:
        self._parsed += count
        limits.check_limit(self.blob.name, "pickle bytes besides arrays", self._parsed, limits.MAX_HEADER_BYTES)

    def _skip(self, count: int) -> Window:
        if count < 0:
            raise ValueError("a negative length")
        if self.position + count > self.blob.size:
            raise cut_short(self.blob, self.position + count)
        self._at += count
        if self._at > len(self._data):
            self._spend(self._at - count)
            self._data, self._base, self._at = b"", self.position, 0
        return Window(self.blob, self.position - count, count)

    def _take(self, count: int) -> bytes:
        data, at = self._data, self._at
        window = self._skip(count)
        if at + count <= len(data):
            return data[at : at + count]
        self._spend(count)
        return self._reader.read(window.start, count)

    def _number(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _line(self) -> bytes:
        if (end := self._data.find(b"\n", self._at)) >= 0:
            return self._take(end + 1 - self._at)[:-1]
        rest = self._reader.read(self.position, min(_LONGEST_LINE, self.blob.size - self.position))
        if b"\n" not in rest and len(rest) == _LONGEST_LINE:
            raise CheckpointError(f"{self.blob.name} is a text pickle (protocol 0). Save it with protocol 2 or later.")
        return self._take(rest.find(b"\n") + 1 or len(rest) + 1)[:-1]

    def _bytes(self, count: int) -> bytes | Window:
        return self._take(count) if count <= _LONGEST_INLINE_BYTES else self._skip(count)

    def _text(self, count: int, stack: list[Any]) -> str | Latin1Text:
        if count > _LONGEST_INLINE_BYTES and stack and isinstance(stack[-1], Global) and stack[-1] == _CODECS_ENCODE:
            return Latin1Text(self._skip(count))
        return self._take(count).decode("utf-8", "surrogatepass")

    def _global(self, module: object, name: object) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError("a global's name is no text")
        named = Global(_PYTHON_2_MODULES.get(module, module)[:500], name[:500])
        named = self.globals.setdefault(str(named), named)
        if builder := self._builders.get(str(named)):
            self._known[id(named)] = builder
        return named

    def _load_persistent(self, identifier: Any) -> Any:
        return Inert("persistent id", (identifier,)) if self.persistent is None else self.persistent(identifier)

    def _step(self, op: str, stack: list[Any], memo: dict[int, Any]) -> None:
        match op:
            case "\x80":  # PROTO
                if (version := self._number(1)) > 5:
                    raise ValueError(f"protocol {version} is unknown")
            case "\x95":  # FRAME
                self._take(8)
            case "\x81":  # NEWOBJ
                args = stack.pop()
                stack[-1] = self.call(stack[-1], args)
            case "\x92":  # NEWOBJ_EX
                keywords, args = stack.pop(), stack.pop()
                stack[-1] = Inert(stack[-1], args, keywords or None)
            case "b":  # BUILD
                state = stack.pop()
                if isinstance(stack[-1], Inert):
                    stack[-1].state = state
                elif isinstance(stack[-1], dict):
                    self.last_dict_state = stack[-1], state
            case "s":  # SETITEM
                value, key = stack.pop(), stack.pop()
                self._step_marked("u", stack, [key, value])
            case "a":  # APPEND
                self._step_marked("e", stack, [stack.pop()])
            case "\x87":  # TUPLE3
                stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
            case "\x93":  # STACK_GLOBAL
                name = stack.pop()
                stack[-1] = self._global(stack[-1], name)
            case "0":  # POP
                stack.pop()
            case "2":  # DUP
                stack.append(stack[-1])
            case "p":  # PUT
                memo[int(self._line())] = stack[-1]
            case "g":  # GET
                stack.append(memo[int(self._line())])
            case _:
                stack.append(self._literal(op, stack))

    def _literal(self, op: str, stack: list[Any]) -> Any:
        match op:
            case "\x8c" | "X" | "\x8d":  # SHORT_BINUNICODE, BINUNICODE, BINUNICODE8
                return self._text(self._number({"\x8c": 1, "X": 4, "\x8d": 8}[op]), stack)
            case "C" | "B" | "\x8e" | "\x96":  # SHORT_BINBYTES, BINBYTES, BINBYTES8, BYTEARRAY8
                return self._bytes(self._number({"C": 1, "B": 4}.get(op, 8)))
            case "U" | "T":  # SHORT_BINSTRING, BINSTRING
                return _old_string(self._bytes(self._number(1 if op == "U" else 4)))
            case "}" | "]" | "\x8f":
                return {} if op == "}" else [] if op == "]" else set()
            case "G":  # BINFLOAT
                return struct.unpack(">d", self._take(8))[0]
            case "\x8a" | "\x8b":  # LONG1, LONG4
                count = self._number(1 if op == "\x8a" else 4)
                limits.check_limit(self.blob.name, "the bytes of an integer", count, _LONGEST_INTEGER_BYTES)
                return int.from_bytes(self._take(count), "little", signed=True)
            case "c":  # GLOBAL
                return self._global(self._line().decode(), self._line().decode())
            case "I" | "L":
                line = self._line()
                return line == b"01" if line in (b"00", b"01") else int(line.rstrip(b"L"))
            case "F":
                return float(self._line())
            case "S":
                return _old_string(codecs.escape_decode(self._line()[1:-1])[0])
            case "V":
                return self._line().decode("raw-unicode-escape")
            case "P":  # PERSID
                return self._load_persistent(self._line().decode())
            case "\x82" | "\x83" | "\x84":  # EXT1, EXT2, EXT4
                return self._global("copyreg extension", str(self._number(2 ** (ord(op) - 0x82))))
        raise ValueError(f"byte {self.position - 1:,} is no opcode")

    def _step_marked(self, op: str, stack: list[Any], items: list[Any]) -> None:
        """The opcodes that consume everything since the last MARK."""
        match op:
            case "u":  # SETITEMS
                target = stack[-1].items if isinstance(stack[-1], Inert) else stack[-1]
                target.update(zip(map(hashable, items[::2]), items[1::2], strict=True))
            case "e":  # APPENDS
                (stack[-1].elements if isinstance(stack[-1], Inert) else stack[-1]).extend(items)
            case "\x90":  # ADDITEMS
                stack[-1].update(map(hashable, items))
            case "d":
                stack.append(dict(zip(map(hashable, items[::2]), items[1::2], strict=True)))
            case "l":
                stack.append(items)
            case "\x91":
                stack.append(frozenset(map(hashable, items)))
            case "o":  # OBJ
                stack.append(self.call(items[0], tuple(items[1:])))
            case "i":  # INST
                stack.append(self.call(self._literal("c", stack), tuple(items)))


def hashable(key: Any) -> Any:
    """`key` if it is cheap to hash, else a stand-in: hashing a deep tuple can overflow the C stack."""
    parts = key if isinstance(key, tuple) and len(key) <= limits.MAX_AXES else (key,)
    return key if type(key) is str or all(isinstance(part, _HASHABLE) for part in parts) else Inert("key", (key,))


def _old_string(raw: bytes | Window) -> OldString | Window:
    if isinstance(raw, Window):
        return raw
    text = OldString(raw.decode(errors="replace"))
    text.raw = raw
    return text
