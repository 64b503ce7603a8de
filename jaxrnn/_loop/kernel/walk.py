"""Writes the loop around the stages.

Rows never meet, so each job takes some rows through all steps, and waits for no other. A *cell* is
one row at one real step. A job lists its cells in the order of the run, a tile at a time, so
padding costs nothing. The cells of a tile that share a step are a *round*.
"""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrnn._loop.kernel import ffi, products
from jaxrnn._loop.kernel.code import (
    BOOL,
    BYTE,
    INDEX,
    INT,
    Function,
    Pointer,
    Value,
    Variable,
)
from jaxrnn._loop.kernel.expressions import (
    Buffer,
    Matrix,
    Outer,
    Product,
    Role,
    Source,
)
from jaxrnn._loop.kernel.machine import LINE, Machine
from jaxrnn._loop.kernel.maps import write_map
from jaxrnn._loop.kernel.products import Panels, Strided
from jaxrnn._loop.kernel.stages import Map, Phase, Stages, all_of, touched_by

_PREFETCH_CELLS = 3  # a map reads a row in several places at once, which no processor foresees
MASK, CELLS, TILE, ROUND = "mask", "cells", "tile", "round"


class Sizes(NamedTuple):
    """What a kernel learns only when it is called, so that it serves any T and any batch."""

    jobs: Any
    groups: Any  # of rows, each with its own matrices and its own jobs
    num_rows: Any
    num_steps: Any
    capacity: Any  # cells in a tile
    reverse: Any


class Memory:
    """Where everything is. Each cell has a line of scratch in the tile, and one in its round."""

    def __init__(self, stages: Stages, machine: Machine, masked: bool):
        phases: dict[Source, set[Phase]] = collections.defaultdict(set)
        for phase in Phase:
            for stage in stages[phase]:
                for source in touched_by(stage):
                    phases[source].add(phase)
        self.buffers = [source for source in phases if isinstance(source, Buffer)]
        self.outers = [stage for stage in all_of(stages) if isinstance(stage, Outer)]
        self.matrices = list(dict.fromkeys(s.matrix for s in phases if isinstance(s, Product)))

        # A product reads and writes whole panels.
        in_panels = {outer.right for outer in self.outers}
        self.homes: dict[Source, tuple[str, int]] = {}
        self.strides = {TILE: 0, ROUND: 0}
        for source in phases:
            if not isinstance(source, Buffer):
                is_padded = isinstance(source, Product) or source in in_panels
                width = Panels.of(source.width, machine).width if is_padded else source.width
                home = ROUND if phases[source] == {Phase.DURING} else TILE
                self.homes[source] = home, self.strides[home]
                self.strides[home] += width + -width % machine.lanes
        # With an odd number of lines between them, cells fall into different sets of the cache.
        self.strides = {home: (-(-n // LINE) | 1) * LINE for home, n in self.strides.items()}

        is_read = (Role.FIXED, Role.INPUT)
        self.arguments: list[Any] = [b for b in self.buffers if b.role in is_read] + self.matrices
        self.arguments += [MASK] * masked + [b for b in self.buffers if b.role is Role.STATE]
        self.results: list[Any] = [b for b in self.buffers if b.role not in is_read]
        self.results += [*self.outers, CELLS, TILE, ROUND]
        self.positions = {key: i for i, key in enumerate(self.arguments + self.results)}


class _Job(ffi.Job):
    def __init__(self, memory: Memory, machine: Machine, *more: str):
        super().__init__(*more)
        self.memory, self.machine = memory, machine
        self.sizes = sizes = Sizes(*map(self.size, range(len(Sizes._fields))))
        self.parts = sizes.jobs // sizes.groups
        self.group = self.number // self.parts
        self.starts = {key: self._start_of(key) for key in memory.positions}

    def _start_of(self, key: Any) -> Pointer:
        """The part of a buffer that is this job's, or all of it if the jobs share it."""
        position, capacity = self.memory.positions[key], self.sizes.capacity
        if key == MASK or (isinstance(key, Buffer) and key.slot.type.dtype == bool):
            return self.buffer(position, BYTE)
        if key == CELLS:
            return self.buffer(position, INT) + self.number * (capacity + LINE) * 2
        if key in (TILE, ROUND):
            return self.buffer(position) + self.number * capacity * self.memory.strides[key]
        if isinstance(key, Outer):
            return self.buffer(position) + self.number * self.size_of(key)
        if isinstance(key, Matrix) and any(axis is not None for axis in key.axes):
            panels = Panels.of(key.width, self.machine)
            return self.buffer(position) + self.group * (
                panels.packed_depth(key.depth) * panels.width
            )
        return self.buffer(position)

    def size_of(self, outer: Outer) -> int:
        return outer.left.width * Panels.of(outer.right.width, self.machine).width

    def in_buffer(self, buffer: Buffer, t: Value, row: Value) -> Pointer:
        index = row if buffer.by_row else self.index(0)
        if buffer.by_time:
            index += t * self.sizes.num_rows if buffer.by_row else t
        return self.starts[buffer] + index * buffer.width


def write_kernel(stages: Stages, memory: Memory, machine: Machine) -> Function:
    """The job: it finds its rows, and lists their cells."""
    run_tile, code = _Tile(memory, machine, INDEX).write(stages), _Job(memory, machine)
    sizes, count = code.sizes, Variable(code.index(0))
    first, stop = _own_rows(code)
    for outer in memory.outers:
        code.starts[outer].clear(code.size_of(outer))
    for buffer in memory.buffers:
        if buffer.role is Role.SUM:
            code.in_buffer(buffer, first, first).clear((stop - first) * buffer.width)

    def end_tile_if(condition: Value) -> None:
        with code.when(condition & (count.value > 0)):
            code.call(run_tile, *code.arguments, count.value)
            count.value = 0

    with code.loop(0, sizes.num_steps) as number:
        t = (sizes.reverse > 0).choose(sizes.num_steps - 1 - number, number)
        end_tile_if(count.value + (stop - first) > sizes.capacity)
        with code.loop(first, stop) as row:
            with code.when(is_real := _is_real(code, t, row)):
                end_tile_if(count.value.equals(sizes.capacity))
                for i, coordinate in enumerate((t, row)):
                    (code.starts[CELLS] + (count.value * 2 + i)).store(
                        coordinate.cast("trunc", INT)
                    )
                count.value += 1
            with code.when(~is_real):
                for buffer in memory.buffers:
                    if buffer.role is Role.OUTPUT:
                        code.in_buffer(buffer, t, row).clear(buffer.width)
    end_tile_if(code.constant(True, BOOL))
    return code.finish("walk", repr(machine))


def _is_real(code: _Job, t: Value, row: Value) -> Value:
    if MASK not in code.starts:
        return code.constant(True, BOOL)
    return ~(code.starts[MASK] + (t * code.sizes.num_rows + row)).load().equals(0)


def _own_rows(code: _Job) -> tuple[Value, Value]:
    """A run of the group's rows, with an even share of its real steps."""
    size, part = code.sizes.num_rows // code.sizes.groups, code.number % code.parts
    start = code.group * size
    if MASK not in code.starts:
        return start + size * part // code.parts, start + size * (part + 1) // code.parts

    def over_rows(visit: Callable[[Value, Value], None]) -> Value:
        total = Variable(code.index(0))
        with code.loop(start, start + size) as row:
            cost = Variable(code.sizes.num_steps // 64 + 1)  # even padding must be written
            with code.loop(0, (code.parts > 1).choose(code.sizes.num_steps, 0)) as t:
                cost.value += _is_real(code, t, row).cast("zext", INDEX)
            visit(total.value, cost.value)
            total.value += cost.value
        return total.value

    total, first, stop = over_rows(lambda *_: None), Variable(start), Variable(start)

    def assign(before: Value, cost: Value) -> None:
        owner = (before * 2 + cost) * code.parts // (total * 2)
        first.value += (owner < part).cast("zext", INDEX)
        stop.value += (owner <= part).cast("zext", INDEX)

    over_rows(assign)
    return first.value, stop.value


class _Tile(_Job):
    """The stages, on the first so many cells of the job's list."""

    def write(self, stages: Stages) -> Function:
        zero, count = self.index(0), self.arguments[2]
        self._run(stages[Phase.BEFORE], zero, count)
        first = Variable(zero)
        with self.as_long_as(lambda: first.value < count):
            t, stop = self._coordinate(first.value, 0), Variable(first.value + 1)
            last = count - 1
            with self.as_long_as(
                lambda: (
                    (stop.value < count) & self._coordinate(stop.value.at_most(last), 0).equals(t)
                )
            ):
                stop.value += 1
            self._run(stages[Phase.DURING], first.value, stop.value)
            first.value = stop.value
        self._run(stages[Phase.AFTER], zero, count)
        return self.finish("tile", repr(self.machine))

    def _coordinate(self, cell: Value, which: int) -> Value:
        return (self.starts[CELLS] + (cell * 2 + which)).load().cast("sext", INDEX)

    def _scratch(self, source: Source, cell: Value, first: Value) -> Strided:
        home, offset = self.memory.homes[source]
        line, stride = cell - first if home == ROUND else cell, self.memory.strides[home]
        return Strided(self.starts[home] + (line * stride + offset), stride, 1)

    def _run(self, stages: list[Any], first: Value, stop: Value) -> None:
        for stage in stages:
            if isinstance(stage, Map):
                with self.loop(first, stop) as cell:
                    self._map(stage, cell, first)
                continue
            left, right = (self._scratch(source, first, first) for source in touched_by(stage))
            if isinstance(stage, Product):
                panels, depth = Panels.of(stage.width, self.machine), stage.matrix.depth
                step = panels.panel_width
                packed = Strided(self.starts[stage.matrix], step, step * panels.packed_depth(depth))
                products.multiply(panels, stop - first, depth, left, packed, right, adds=False)
            else:
                panels = Panels.of(stage.right.width, self.machine)
                left, right = (
                    Strided(left.start, 1, left.down),
                    right._replace(across=panels.panel_width),
                )
                total = Strided(self.starts[stage], panels.width, 1)
                products.multiply(
                    panels, stage.left.width, stop - first, left, right, total, adds=True
                )

    def _map(self, stage: Map, cell: Value, first: Value) -> None:
        later = (cell + _PREFETCH_CELLS).at_most(self.arguments[2] - 1)
        here, there = ([self._coordinate(c, which) for which in (0, 1)] for c in (cell, later))
        places, next_places = {}, {}
        for source in touched_by(stage):
            if not isinstance(source, Buffer):
                places[source] = self._scratch(source, cell, first).start
                continue
            places[source] = self.in_buffer(source, *here)
            if source.by_time and source.by_row:
                next_places[source] = self.in_buffer(source, *there)
        write_map(self, stage, self.machine.lanes, places, next_places)
