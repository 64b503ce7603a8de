"""Generates the loops that run at one position: fused, vectorized maps, and running sums."""

from typing import NamedTuple

from jaxrnn._core.arrays import Shape
from jaxrnn._kernel import expressions as ex
from jaxrnn._kernel import loop_nests
from jaxrnn._kernel.builder import BOOL, BYTE, BYTES, INDEX, INT, Builder, Local, Pointer, Value
from jaxrnn._kernel.elementwise import ELEMENTWISE, KINDS, combine
from jaxrnn._kernel.expressions import Buffer, Cumulative, Node, Source, Write
from jaxrnn._kernel.stages import Block, Map

_CACHE_LINE_BYTES = 64


class _Point(NamedTuple):
    """A place in the loop nest."""

    coordinates: dict[int, Value]  # those of the enclosing loops
    tail: int | None  # how many lanes are in range, in the last vector along an axis
    values: dict[Node, Value]


def write_block(
    builder: Builder,
    block: Block,
    machine_lanes: int,
    addresses: dict[Source, Pointer],
    upcoming: dict[Source, Pointer],
    interleave: int = 1,
) -> None:
    """`addresses` locates each source at this position, and `upcoming` some at a later one."""
    for loop in block.loops:
        if isinstance(loop, Map):
            nest = loop_nests.plan(loop, machine_lanes, interleave)
            _MapWriter(builder, loop, nest, machine_lanes, addresses, upcoming).write()
        else:
            _write_cumulative(builder, loop, addresses)


class _MapWriter:
    def __init__(
        self,
        builder: Builder,
        stage: Map,
        nest: loop_nests.LoopNest,
        machine_lanes: int,
        addresses: dict[Source, Pointer],
        upcoming: dict[Source, Pointer],
    ):
        self.builder, self.stage, self.nodes = builder, stage, stage.nodes
        self.addresses, self.upcoming, self.machine_lanes = addresses, upcoming, machine_lanes
        self.extents, self.vector_axis, self.lanes, self.varies = nest
        self.order = list(self.extents)
        # Everything is computed in the outermost loop that it varies in.
        self.levels = {
            item: max((self.order.index(axis) + 1 for axis in axes), default=0)
            for item, axes in self.varies.items()
        }
        self.accumulators: dict[Write, Local] = {}

    def write(self) -> None:
        for target, write in self.stage.writes:
            if self._adds_to_memory(target, write) and not isinstance(target, Buffer):
                self._fill(target, self._identity(write, self.machine_lanes))
        self._level(0, _Point({}, None, {}))

    def _adds_to_memory(self, target: Source, write: Write) -> bool:
        """Whether the write combines with what its address holds, and does not just replace it."""
        is_revisited = self.levels[write] > len(self.varies[write]) or write.lookup is not None
        return write.combine is not None and (is_revisited or isinstance(target, Buffer))

    def _identity(self, write: Write, lanes: int) -> Value:
        node = ex.identity(str(write.combine), write.value.dtype)
        return self.builder.constant(node.attribute, KINDS[node.dtype], lanes)

    def _fill(self, target: Source, value: Value) -> None:
        with self.builder.loop(0, target.size, value.lanes) as at:  # scratch is padded to vectors
            (self.addresses[target] + at).store(_as_stored(value))

    def _level(self, level: int, point: _Point) -> None:
        point = point._replace(values=dict(point.values))
        for node in self.nodes:
            if self.levels[node] == level:
                point.values[node] = self._computed(node, point)
        own = [
            (target, write) for target, write in self.stage.writes if self.levels[write] == level
        ]
        if level == len(self.order):
            self._accumulate(point)
            for target, write in own:
                self._store(target, write, point.values[write.value], point)
            return
        started = {write: Local(self._identity(write, self.lanes)) for _, write in own}
        self.accumulators |= started
        self._loop(level, point)
        for target, write in own:
            value = started[write].value
            while self.vector_axis not in self.varies[write] and (half := value.lanes // 2):
                halves = (value.shuffle(value, range(at, at + half)) for at in (0, half))
                value = combine(str(write.combine), *halves)
            self._store(target, write, value, point)

    def _loop(self, level: int, point: _Point) -> None:
        axis = self.order[level]
        extent, step = self.extents[axis], self.lanes if axis == self.vector_axis else 1

        def body(at: Value, tail: int | None) -> None:
            self._level(level + 1, _Point(point.coordinates | {axis: at}, tail, point.values))

        whole = extent - extent % step
        if whole == step:
            body(self.builder.index(0), point.tail)
        elif whole:
            with self.builder.loop(0, whole, step) as at:
                body(at, point.tail)
        if whole < extent:
            body(self.builder.index(whole), extent - whole)

    def _accumulate(self, point: _Point) -> None:
        for write, total in self.accumulators.items():
            value, factors = point.values[write.value], write.value.inputs
            if point.tail is not None and self.vector_axis not in self.varies[write]:
                in_range = self.builder.first_lanes(point.tail, self.lanes)
                value = in_range.select(value, self._identity(write, self.lanes))
            elif (write.combine, write.value.op) == ("add", "mul") and value.is_float:
                first, second = map(point.values.__getitem__, factors)
                total.value = first.intrinsic("fmuladd", second, total.value)
                continue
            total.value = combine(str(write.combine), total.value, value)

    def _computed(self, node: Node, point: _Point) -> Value:
        if node.op == "constant":
            return self.builder.constant(node.attribute, KINDS[node.dtype], self.lanes)
        if node.op == "iota":
            _, offset, strides = node.attribute
            first = self._offset(offset, strides, point).cast("trunc", INT)
            return first.splat(self.lanes) + self._lane_offsets(strides)
        if node.op == "read":
            source, offset, strides = node.attribute
            address = self._address(source, offset, strides, node.inputs, point)
            if self.vector_axis not in self.varies[node]:
                return _splat(address.load(), self.lanes)
            return _load(address, self.lanes, point.tail)
        attributes = () if node.attribute is None else (node.attribute,)
        return ELEMENTWISE[node.op](*map(point.values.__getitem__, node.inputs), *attributes)

    def _store(self, target: Source, write: Write, value: Value, point: _Point) -> None:
        address = self._address(target, write.offset, write.strides, write.roots[1:], point)
        if self._adds_to_memory(target, write):
            held = _load(address, value.lanes, point.tail)
            value = combine(str(write.combine), held, value)
        if point.tail is None:
            address.store(_as_stored(value))
        else:
            address.store_first(point.tail, _as_stored(value))

    def _offset(self, offset: int, strides: Shape, point: _Point) -> Value:
        terms = (at * strides[axis] for axis, at in point.coordinates.items() if strides[axis])
        return sum(terms, self.builder.index(offset))

    def _lane_offsets(self, strides: Shape) -> Value:
        stride = 0 if self.vector_axis is None else strides[self.vector_axis]
        return self.builder.constant([lane * stride for lane in range(self.lanes)], INT, self.lanes)

    def _address(
        self, source: Source, offset: int, strides: Shape, index: tuple[Node, ...], point: _Point
    ) -> Pointer:
        """One address, or an address for each lane if they are not adjacent."""
        at = self._offset(offset, strides, point)
        for node in index:
            if self.vector_axis in self.varies[node]:
                lanes = point.values[node] + self._lane_offsets(strides)
                return self.addresses[source] + at + lanes
            at += point.values[node].first_lane().cast("sext", INDEX)
        address = self.addresses[source] + at
        stride = 0 if self.vector_axis is None else strides[self.vector_axis]
        if stride not in (0, 1):
            return address + self._lane_offsets(strides)
        if stride and source in self.upcoming:
            for lane in range(0, self.lanes, _CACHE_LINE_BYTES // BYTES[address.kind]):
                (self.upcoming[source] + at + lane).prefetch()
        return address


def _write_cumulative(
    builder: Builder, stage: Cumulative, addresses: dict[Source, Pointer]
) -> None:
    outer, length, inner = stage.shape
    identity = builder.constant(ex.identity(stage.op, stage.dtype).attribute, KINDS[stage.dtype])
    with builder.loop(0, outer) as i, builder.loop(0, inner) as k:
        total = Local(identity)
        with builder.loop(0, length) as j:
            at = (i * length + (length - 1 - j if stage.reverse else j)) * inner + k
            value = _as_value((addresses[stage.operand] + at).load())
            total.value = combine(stage.op, total.value, value)
            (addresses[stage] + at).store(_as_stored(total.value))


def _load(address: Pointer, lanes: int, tail: int | None) -> Value:
    return _as_value(address.load(lanes) if tail is None else address.load_first(tail, lanes))


def _splat(loaded: Value, lanes: int) -> Value:
    if loaded.kind != BYTE or lanes < 8:
        return _as_value(loaded.splat(lanes))
    # AVX-512 would otherwise build its mask by a dozen shifts.
    bits = _as_value(loaded).select(loaded.builder.constant(-1, f"i{lanes}"), 0)
    bits = loaded.builder.emit(bits.kind, 0, f"freeze {bits}")
    return loaded.builder.emit(BOOL, lanes, f"bitcast {bits} to <{lanes} x i1>")


def _as_value(loaded: Value) -> Value:
    return ~loaded.equals(0) if loaded.kind == BYTE else loaded


def _as_stored(value: Value) -> Value:
    return value.cast("zext", BYTE) if value.kind == BOOL else value
