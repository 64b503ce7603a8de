"""Writes LLVM IR with Python's operators, so that a generator reads like what it generates."""

import contextlib
import dataclasses
import hashlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

FLOAT, DOUBLE, POINTER, VOID = "float", "double", "ptr", "void"
INDEX, INT, SHORT, BYTE, BOOL = "i64", "i32", "i16", "i8", "i1"
BYTES = {FLOAT: 4, DOUBLE: 8, POINTER: 8, INDEX: 8, INT: 4, SHORT: 2, BYTE: 1}
_SUFFIXES = {FLOAT: "f32", DOUBLE: "f64", POINTER: "p0"}
_INTEGER_OPS = {"add": "add", "sub": "sub", "mul": "mul", "div": "sdiv", "rem": "srem"}


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An SSA value: a scalar, or a vector of `lanes`. Python numbers are converted to its type."""

    builder: "Builder"
    kind: str
    lanes: int
    text: str

    @property
    def type(self) -> str:
        return _type(self.kind, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.kind in (FLOAT, DOUBLE)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value is unknown until the kernel runs: use `if_` or `select`")

    def like(self, other: Any) -> "Value":
        return (
            other
            if isinstance(other, Value)
            else self.builder.constant(other, self.kind, self.lanes)
        )

    def _apply(self, op: str, other: Any, kind: str | None = None) -> "Value":
        return self.builder.emit(
            kind or self.kind, self.lanes, f"{op} {self}, {self.like(other).text}"
        )

    def _arithmetic(self, op: str, other: Any) -> "Value":
        return self._apply("f" + op if self.is_float else _INTEGER_OPS[op], other)

    def _compare(self, op: str, other: Any) -> "Value":
        return self._apply(f"fcmp o{op}" if self.is_float else f"icmp s{op}", other, BOOL)

    def __add__(self, other: Any) -> "Value":
        return self._arithmetic("add", other)

    def __sub__(self, other: Any) -> "Value":
        return self._arithmetic("sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self._arithmetic("div", other)

    def __mod__(self, other: Any) -> "Value":
        return self._arithmetic("rem", other)

    def __rsub__(self, other: Any) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: Any) -> "Value":
        return self.like(other) / self

    __radd__, __rmul__, __floordiv__ = __add__, __mul__, __truediv__

    def __neg__(self) -> "Value":
        if not self.is_float:
            return 0 - self
        return self.builder.emit(self.kind, self.lanes, f"fneg {self}")

    def __and__(self, other: Any) -> "Value":
        return self._apply("and", other)

    def __or__(self, other: Any) -> "Value":
        return self._apply("or", other)

    def __xor__(self, other: Any) -> "Value":
        return self._apply("xor", other)

    def __invert__(self) -> "Value":
        return self ^ (True if self.kind == BOOL else -1)

    def __lshift__(self, other: Any) -> "Value":
        return self._apply("shl", other)

    def __rshift__(self, other: Any) -> "Value":
        return self._apply("ashr", other)

    def __lt__(self, other: Any) -> "Value":
        return self._compare("lt", other)

    def __le__(self, other: Any) -> "Value":
        return self._compare("le", other)

    def __gt__(self, other: Any) -> "Value":
        return self._compare("gt", other)

    def __ge__(self, other: Any) -> "Value":
        return self._compare("ge", other)

    def equals(self, other: Any) -> "Value":
        return self._apply("fcmp oeq" if self.is_float else "icmp eq", other, BOOL)

    def select(self, if_true: Any, if_false: Any) -> "Value":
        known = if_true if isinstance(if_true, Value) else if_false
        text = f"select {self}, {known.like(if_true)}, {known.like(if_false)}"
        return self.builder.emit(known.kind, known.lanes, text)

    def min(self, limit: Any) -> "Value":
        """The smaller of the two. If `self` is NaN, so is the result."""
        return (self > limit).select(limit, self)

    def max(self, limit: Any) -> "Value":
        return (self < limit).select(limit, self)

    def cast(self, op: str, kind: str) -> "Value":
        return self.builder.emit(kind, self.lanes, f"{op} {self} to {_type(kind, self.lanes)}")

    def viewed_as(self, kind: str) -> "Value":
        """The same bits, as a vector of another kind."""
        lanes = self.lanes * BYTES[self.kind] // BYTES[kind]
        return self.builder.emit(kind, lanes, f"bitcast {self} to {_type(kind, lanes)}")

    def intrinsic(self, name: str, *others: Any) -> "Value":
        return self.builder.call(
            f"llvm.{name}.{self.suffix}", self, *map(self.like, others), like=self
        )

    @property
    def suffix(self) -> str:
        return (f"v{self.lanes}" if self.lanes else "") + _SUFFIXES.get(self.kind, self.kind)

    def shuffle(self, other: "Value", order: Sequence[int]) -> "Value":
        text = f"shufflevector {self}, {other}, {self.builder.constant(order, INT, len(order))}"
        return self.builder.emit(self.kind, len(order), text)

    def first_lane(self) -> "Value":
        return self.builder.emit(self.kind, 0, f"extractelement {self}, i32 0")

    def splat(self, lanes: int) -> "Value":
        text = f"insertelement {_type(self.kind, 1)} poison, {self}, i32 0"
        single = self.builder.emit(self.kind, 1, text)
        return single.shuffle(single, [0] * lanes)


@dataclasses.dataclass(frozen=True, eq=False)
class Pointer:
    """A typed address, or one for each lane. Adding to it counts in elements, as in C."""

    address: Value
    kind: str = FLOAT

    def __add__(self, count: Value | int) -> "Pointer":
        builder, count = self.address.builder, self.address.builder.index(count)
        text = f"getelementptr {self.kind}, {self.address}, {count}"
        return Pointer(builder.emit(POINTER, count.lanes, text), self.kind)

    @property
    def _alignment(self) -> Value:
        return self.address.builder.constant(min(BYTES[self.kind], 4), INT)

    def load(self, lanes: int = 0, mask: Value | None = None) -> Value:
        """Lanes outside the mask are not read, and are zero."""
        builder, zeros = self.address.builder, self.address.builder.constant(0, self.kind, lanes)
        if mask is None and not self.address.lanes:
            text = f"load {zeros.type}, {self.address}, align {self._alignment.text}"
            return builder.emit(self.kind, lanes, text)
        name, mask = self._masked("gather" if self.address.lanes else "load", zeros, mask)
        return builder.call(name, self, self._alignment, mask, zeros, like=zeros)

    def store(self, value: Any, mask: Value | None = None) -> None:
        builder = self.address.builder
        value = value if isinstance(value, Value) else builder.constant(value, self.kind)
        if mask is None and not self.address.lanes:
            builder.lines.append(f"store {value}, {self.address}, align {self._alignment.text}")
        else:
            name, mask = self._masked("scatter" if self.address.lanes else "store", value, mask)
            builder.call(name, value, self, self._alignment, mask)

    def load_first(self, count: int, lanes: int) -> Value:
        """`load` of only the first `count` lanes. The others are zero."""
        builder = self.address.builder
        if self.address.lanes or not (pieces := _pieces(count)):
            return self.load(lanes, builder.first_lanes(count, lanes))
        whole = builder.constant(0, self.kind, lanes)
        for start, size in pieces:
            piece = (self + start).load(size)
            wide = piece.shuffle(piece, [lane % size for lane in range(lanes)])
            own = range(start, start + size)
            whole = whole.shuffle(
                wide, [lanes + i - start if i in own else i for i in range(lanes)]
            )
        return whole

    def store_first(self, count: int, value: Value) -> None:
        if self.address.lanes or not (pieces := _pieces(count)):
            return self.store(value, value.builder.first_lanes(count, value.lanes))
        for start, size in pieces:
            (self + start).store(value.shuffle(value, range(start, start + size)))

    def _masked(self, name: str, value: Value, mask: Value | None) -> tuple[str, Value]:
        mask = value.builder.constant(True, BOOL, value.lanes) if mask is None else mask
        return f"llvm.masked.{name}.{value.suffix}.{self.address.suffix}", mask

    def clear(self, count: Value | int) -> None:
        builder, size = self.address.builder, self.address.builder.index(count) * BYTES[self.kind]
        zero, is_volatile = builder.constant(0, BYTE), builder.constant(False, BOOL)
        builder.call("llvm.memset.p0.i64", self, zero, size, is_volatile)

    def copy_from(self, source: "Pointer", count: int) -> None:
        builder = self.address.builder
        size, is_volatile = count * BYTES[self.kind], builder.constant(False, BOOL)
        builder.call("llvm.memcpy.p0.p0.i64", self, source, size, is_volatile)

    def add_atomically(self, change: Value | int) -> Value:
        """Adds to a counter that threads share, and returns its previous value."""
        text = f"atomicrmw add {self.address}, {self.address.builder.index(change)} acq_rel"
        return self.address.builder.emit(INDEX, 0, text)

    def prefetch(self) -> None:
        """Prefetches a cache line. This never faults, so the address may be out of bounds."""
        builder = self.address.builder
        builder.call("llvm.prefetch.p0", self, *(builder.constant(n, INT) for n in (0, 3, 1)))


def _pieces(count: int) -> list[tuple[int, int]]:
    """The starts and sizes of a few whole vectors that make up `count`, or none if it takes more.

    A processor passes a plain store straight on to a load, but makes it wait for a masked one.
    """
    sizes = [2**bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]
    starts = itertools.accumulate(sizes, initial=0)
    return list(zip(starts, sizes, strict=False)) if len(sizes) <= 2 else []


class Local:
    """A mutable local variable. It is a stack allocation, which LLVM promotes to a register."""

    def __init__(self, first: Value):
        self._like, self._address = first, first.builder.allocate(first.type)
        self.value = first

    @property
    def value(self) -> Value:
        like = self._like
        return like.builder.emit(like.kind, like.lanes, f"load {like.type}, {self._address}")

    @value.setter
    def value(self, value: Any) -> None:
        self._like.builder.lines.append(f"store {self._like.like(value)}, {self._address}")


@dataclasses.dataclass(frozen=True)
class Machine:
    cpu: str
    features: str
    lanes: int  # floats in a vector register
    registers: int
    byte_dot: str | None = None  # its instruction for dot products of bytes: see `int8`
    triple: str | None = None  # None for this process's own


@dataclasses.dataclass(frozen=True)
class Function:
    """A finished function. Its name hashes its machine and its IR, which names its callees."""

    name: str
    text: str
    machine: Machine
    uses: tuple["Function", ...]
    is_generic: bool = False  # it depends on no step, so that a process needs only one copy


class Builder:
    """Builds the LLVM IR of one function."""

    def __init__(self, *parameters: str, returns: str = VOID, has_vectors: bool = True):
        self.has_vectors = has_vectors  # whether the machine has instructions for them
        self.lines: list[str] = []
        self._returns, self._numbers = returns, itertools.count()
        self._preamble: list[str] = []
        self._declarations: dict[str, str] = {}
        self._uses: dict[Function, None] = {}
        self.arguments = [Value(self, kind, 0, self._fresh()) for kind in parameters]

    def _fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def emit(self, kind: str, lanes: int, instruction: str) -> Value:
        value = Value(self, kind, lanes, self._fresh())
        self.lines.append(f"{value.text} = {instruction}")
        return value

    def allocate(self, type: str) -> Value:
        address = Value(self, POINTER, 0, self._fresh())
        self._preamble.append(f"{address.text} = alloca {type}")
        return address

    def constant(self, value: Any, kind: str, lanes: int = 0) -> Value:
        """A scalar, a vector with `value` in every lane, or a vector made from a sequence."""
        if isinstance(value, Sequence):
            text = "<" + ", ".join(f"{kind} {_literal(entry, kind)}" for entry in value) + ">"
        else:
            text = f"splat ({kind} {_literal(value, kind)})" if lanes else _literal(value, kind)
        return Value(self, kind, lanes, text)

    def first_lanes(self, count: int, lanes: int) -> Value:
        return self.constant([lane < count for lane in range(lanes)], BOOL, lanes)

    def index(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(value, INDEX)

    def string(self, text: str) -> Value:
        return self.data(text.encode() + b"\0")

    def data(self, content: bytes) -> Value:
        """The address of constant bytes, which are aligned to a cache line."""
        name = f"@data_{hashlib.sha256(content).hexdigest()[:32]}"
        array = f'[{len(content)} x i8] c"\\{content.hex(chr(92))}"'
        self._declarations[name] = f"{name} = private constant {array}, align 64"
        return Value(self, POINTER, 0, name)

    def address_of(self, function: Function) -> Value:
        self._uses[function] = None
        self._declarations.setdefault(function.name, f"declare void @{function.name}()")
        return Value(self, POINTER, 0, f"@{function.name}")

    def call(
        self, callee: str | Function | Value, *arguments: Any, like: Value | None = None
    ) -> Any:
        """Calls a function by name or address. Its result has the type of `like`, or is void."""
        values = [a.address if isinstance(a, Pointer) else self.index(a) for a in arguments]
        returns = VOID if like is None else like.type
        if isinstance(callee, Function):
            self._uses[callee], callee = None, callee.name
        if isinstance(callee, str):
            types = ", ".join(value.type for value in values)
            self._declarations[callee] = f"declare {returns} @{callee}({types})"
        target = f"@{callee}" if isinstance(callee, str) else callee.text
        text = f"call {returns} {target}({', '.join(map(str, values))})"
        return self.lines.append(text) if like is None else self.emit(like.kind, like.lanes, text)

    def _start(self, label: str) -> None:
        self.lines.append(f"{label[1:]}:")

    @contextlib.contextmanager
    def if_(self, condition: Value) -> Iterator[None]:
        body, done = self._fresh(), self._fresh()
        self.lines.append(f"br {condition}, label {body}, label {done}")
        self._start(body)
        yield
        self.lines.append(f"br label {done}")
        self._start(done)

    @contextlib.contextmanager
    def while_(self, condition: Any) -> Iterator[None]:
        """A while loop. `condition` is a function that emits the test and returns its value."""
        test = self._fresh()
        self.lines.append(f"br label {test}")
        self._start(test)
        with self.if_(condition()):
            yield
            self.terminate(f"br label {test}")

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        counter = Local(self.index(start))
        with self.while_(lambda: counter.value < stop):
            yield (count := counter.value)
            counter.value = count + step

    def terminate(self, instruction: str) -> None:
        """Ends the basic block with `instruction`. Code that is emitted next is unreachable."""
        self.lines.append(instruction)
        self._start(self._fresh())

    def finish(self, label: str, machine: Machine, is_generic: bool = False) -> Function:
        parameters = ", ".join(map(str, self.arguments))
        end = "ret void" if self._returns == VOID else f"ret {self._returns} zeroinitializer"
        body = "\n".join(["entry:", *self._preamble, *self.lines, end, "}"])
        attributes = 'nounwind "min-legal-vector-width"="512"'
        rest = "\n".join([f"({parameters}) {attributes} {{", body, *self._declarations.values()])
        name = f"jaxrnn_{label}_{hashlib.sha256((repr(machine) + rest).encode()).hexdigest()[:32]}"
        text = f"define {self._returns} @{name}{rest}\n"
        return Function(name, text, machine, tuple(self._uses), is_generic)


def _type(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


def _literal(value: Any, kind: str) -> str:
    if kind in (FLOAT, DOUBLE):  # LLVM writes a float constant as the bits of the equal double
        return "0x" + struct.pack(">d", np.float32(value) if kind == FLOAT else value).hex()
    return "null" if kind == POINTER else str(int(value))
