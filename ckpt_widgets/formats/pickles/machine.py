"""A pickle interpreter that imports nothing, calls nothing, and seeks past large byte strings.

The standard unpickler cannot skip bytes, and a few crafted opcodes make it allocate or recurse without bound.
"""

import codecs
import itertools
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from ckpt_widgets.core import limits
from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.formats.files.location import damaged
from ckpt_widgets.formats.files.windows import Latin1Text, Window
from ckpt_widgets.formats.inert import Global, Inert
from ckpt_widgets.formats.pickles.source import PickleSource

Builder = Callable[..., Any]  # our own stand-in for a call that a pickle asks for

_LONGEST_INLINE_BYTES = 255
_MOST_ARGUMENTS = 16
# What an opcode outside the main loop, and a new container or object, count as among a pickle's steps.
_SLOW_STEP, _NEW_OBJECT = 3, 6
_LONGEST_INTEGER_BYTES = 1024
_U32, _I32 = struct.Struct("<I").unpack_from, struct.Struct("<i").unpack_from
_CODECS_ENCODE = Global("_codecs", "encode")
_HASHABLE = (str, int, float, bytes, type(None), Global, Inert, complex)
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "commands": "subprocess"}
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RecursionError, struct.error)
_SIZED = (str, bytes, list, tuple, dict, set, frozenset)


class OldString(str):
    """A Python 2 string, which may be text or an array's bytes."""

    raw: bytes


class PickleMachine:
    """Reads consecutive pickles of a blob. `builders` maps "module.name" to stand-ins; all else becomes `Inert`."""

    def __init__(self, blob: Blob, builders: Mapping[str, Builder], persistent: Builder | None = None) -> None:
        self.blob, self.persistent = blob, persistent
        self.source = PickleSource(blob)
        self.globals: dict[str, Global] = {}
        self.builtin_calls: list[Inert] = []
        self.last_dict_state: tuple[Any, Any] = None, None  # an OrderedDict and its attributes; the outermost is last
        self.attributes: list[Any] = []  # of dicts and tensors, whose stand-ins have no place for them
        self.steps = 0
        self.has_objects = False  # other than numpy's
        self._builders = builders
        self._known: dict[int, Builder] = {}  # by the id of a Global in `globals`

    def load(self) -> Any:
        with self.blob.open() as self.source.reader:
            try:
                return self._run()
            except _MALFORMED as error:
                raise damaged(self.blob.name, f"its pickle is malformed ({error!s:.200})") from error

    def spend(self, steps: int) -> None:
        """Every way for a few bytes to cost much time or memory is charged here."""
        self.steps += steps
        if self.steps > limits.MAX_PICKLE_STEPS:
            limits.check_limit(self.blob.name, "pickle steps", self.steps, limits.MAX_PICKLE_STEPS)

    def _run(self) -> Any:  # noqa: RET503 - the loop ends only by returning
        stack: list[Any] = []
        marks: list[list[Any]] = []
        memo: dict[int, Any] = {}
        source = self.source
        data, at, refill_at, charged = source.data, source.at, -1, 0
        # The opcodes of a state_dict are handled in place, the commonest first: this loop is the cost of opening.
        for step in itertools.count():
            if at > refill_at:
                self.spend(step - charged)
                limits.check_limit(self.blob.name, "nesting", len(marks) // 3, limits.MAX_NESTING)
                limits.check_limit(self.blob.name, "entries", max(len(stack), len(memo)), limits.MAX_ENTRIES)
                source.at, charged = at, step
                refill_at = source.refill()
                data, at = source.data, source.at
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
                self.steps += _SLOW_STEP  # the one opcode that can allocate again and again with no other between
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
            elif op == 140:  # SHORT_BINUNICODE
                size = data[at]
                at += 1 + size
                stack.append(data[at - size : at].decode("utf-8", "surrogatepass"))
            elif op == 135:  # TUPLE3
                stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
            elif op == 98:  # BUILD
                state = stack.pop()
                if isinstance(stack[-1], Inert):
                    stack[-1].state = state
                elif isinstance(stack[-1], dict):
                    self._set_attributes(stack[-1], state)
            elif op == 66:  # BINBYTES, as which an array's data comes
                source.at = at + 4
                self.steps += _SLOW_STEP
                stack.append(self._bytes(_U32(data, at)[0]))
                at, refill_at = source.at, refill_at if source.data is data else -1
            elif op == 149:  # FRAME
                at += 8
            elif op == 46:  # STOP
                self.spend(step - charged)
                source.at = at
                return stack.pop()
            else:
                self.steps += _SLOW_STEP
                source.at = at
                if chr(op) in "ldeu1o\x90\x91i":
                    items, stack = stack, marks.pop()
                    self._step_marked(chr(op), stack, items)
                else:
                    self._step(chr(op), stack, memo)
                if source.data is not data:
                    refill_at = -1
                at = source.at

    def call(self, maker: Any, args: Any) -> Any:
        builder = self._known.get(id(maker))
        if builder is None:
            self.steps += _NEW_OBJECT
            call = Inert(maker, args)
            if isinstance(maker, Global) and maker.module == "builtins":
                self.builtin_calls.append(call)
            return call
        if len(args) > _MOST_ARGUMENTS:
            raise TypeError(f"{maker} is given too many arguments")
        if args and isinstance(args[0], _SIZED):  # a stand-in may copy it, and the memo can supply it again and again
            self.spend(_NEW_OBJECT + len(args[0]) // (64 if isinstance(args[0], str | bytes) else 1))
        return builder(*args)

    def _set_attributes(self, mapping: dict[Any, Any], state: Any) -> None:
        self.last_dict_state = mapping, state
        if not isinstance(state, dict) or state.keys() - {"_metadata"}:
            self.attributes.append(state)
        if isinstance(mapping, OrderedDict) and isinstance(state, dict) and "_metadata" in state:
            vars(mapping)["_metadata"] = state["_metadata"]  # a state dict's module versions

    def _bytes(self, count: int) -> bytes | Window:
        return self.source.take(count) if count <= _LONGEST_INLINE_BYTES else self.source.skip(count)

    def _text(self, count: int, stack: list[Any]) -> str | Latin1Text:
        if count > _LONGEST_INLINE_BYTES and stack and isinstance(stack[-1], Global) and stack[-1] == _CODECS_ENCODE:
            return Latin1Text(self.source.skip(count))
        return self.source.take(count).decode("utf-8", "surrogatepass")

    def _global(self, module: object, name: object) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError("a global's name is no text")
        named = Global(_PYTHON_2_MODULES.get(module, module)[:500], name[:500])
        named = self.globals.setdefault(str(named), named)
        if builder := self._builders.get(str(named)):
            self._known[id(named)] = builder
        elif not named.module.startswith(("numpy", "ml_dtypes")) and not named.name.endswith("Storage"):
            self.has_objects = True
        return named

    def _load_persistent(self, identifier: Any) -> Any:
        if self.persistent is None:
            return self.call("persistent id", (identifier,))
        return self.persistent(identifier)

    def _step(self, op: str, stack: list[Any], memo: dict[int, Any]) -> None:
        match op:
            case "\x80":  # PROTO
                if (version := self.source.number(1)) > 5:
                    raise ValueError(f"protocol {version} is unknown")
            case "\x81":  # NEWOBJ
                args = stack.pop()
                maker = stack[-1]
                stack[-1] = self.call(maker, args)
                if isinstance(stack[-1], Inert) and stack[-1].maker is maker:
                    stack[-1].is_new = True
            case "\x92":  # NEWOBJ_EX
                keywords, args = stack.pop(), stack.pop()
                self.steps += _NEW_OBJECT
                stack[-1] = Inert(stack[-1], args, keywords or None, is_new=True)
            case "s":  # SETITEM
                value, key = stack.pop(), stack.pop()
                self._step_marked("u", stack, [key, value])
            case "a":  # APPEND
                self._step_marked("e", stack, [stack.pop()])
            case "\x93":  # STACK_GLOBAL
                name = stack.pop()
                stack[-1] = self._global(stack[-1], name)
            case "0":  # POP
                stack.pop()
            case "2":  # DUP
                stack.append(stack[-1])
            case "p":  # PUT
                memo[int(self.source.line())] = stack[-1]
            case "g":  # GET
                stack.append(memo[int(self.source.line())])
            case _:
                stack.append(self._literal(op, stack))

    def _literal(self, op: str, stack: list[Any]) -> Any:
        match op:
            case "X" | "\x8d":  # BINUNICODE, BINUNICODE8
                return self._text(self.source.number(4 if op == "X" else 8), stack)
            case "C" | "\x8e" | "\x96":  # SHORT_BINBYTES, BINBYTES8, BYTEARRAY8
                return self._bytes(self.source.number(1 if op == "C" else 8))
            case "U" | "T":  # SHORT_BINSTRING, BINSTRING
                return _old_string(self._bytes(self.source.number(1 if op == "U" else 4)))
            case "}" | "]" | "\x8f":
                self.steps += _NEW_OBJECT
                return {} if op == "}" else [] if op == "]" else set()
            case "G":  # BINFLOAT
                return struct.unpack(">d", self.source.take(8))[0]
            case "\x8a" | "\x8b":  # LONG1, LONG4
                count = self.source.number(1 if op == "\x8a" else 4)
                limits.check_limit(self.blob.name, "the bytes of an integer", count, _LONGEST_INTEGER_BYTES)
                return int.from_bytes(self.source.take(count), "little", signed=True)
            case "c":  # GLOBAL
                return self._global(self.source.line().decode(), self.source.line().decode())
            case "I" | "L":
                line = self.source.line()
                return line == b"01" if line in (b"00", b"01") else int(line.rstrip(b"L"))
            case "F":
                return float(self.source.line())
            case "S":
                return _old_string(codecs.escape_decode(self.source.line()[1:-1])[0])
            case "V":
                return self.source.line().decode("raw-unicode-escape")
            case "P":  # PERSID
                return self._load_persistent(self.source.line().decode())
            case "\x82" | "\x83" | "\x84":  # EXT1, EXT2, EXT4
                return self._global("copyreg extension", str(self.source.number(2 ** (ord(op) - 0x82))))
        raise ValueError(f"byte {self.source.position - 1:,} is no opcode")

    def _step_marked(self, op: str, stack: list[Any], items: list[Any]) -> None:
        """The opcodes that consume everything since the last MARK."""
        match op:
            case "u":  # SETITEMS
                target = stack[-1].items if isinstance(stack[-1], Inert) else stack[-1]
                target.update(dict(zip(map(hashable, items[::2]), items[1::2], strict=True)))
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
    """`key` if it is cheap to hash, else a stand-in: deep tuples overflow the C stack, and vast numbers collide."""
    if type(key) is str:
        return key
    parts = key if isinstance(key, tuple) and len(key) <= limits.MAX_AXES else (key,)
    if not all(isinstance(part, _HASHABLE) for part in parts):
        return Inert("key", (key,))
    return hex(key) if isinstance(key, int) and key.bit_length() > 64 else key


def _old_string(raw: bytes | Window) -> OldString | Window:
    if isinstance(raw, Window):
        return raw
    text = OldString(raw.decode(errors="replace"))
    text.raw = raw
    return text
