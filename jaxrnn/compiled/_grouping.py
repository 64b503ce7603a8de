"""Divides a graph into kernels, and operations that are left to NumPy.

It works from the results back to the inputs. An operation that treats each position alone joins the
kernel that reads it, if there is only one. So a loop takes in the layers before it, and whatever
only a masked kernel reads is never computed at the masked positions. Equal layers get equal code.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence

from jaxrnn._inference.graph import Graph, Operation, TimeLoop, is_local
from jaxrnn._inference.numpy_rules import rule_for
from jaxrnn._inference.sizes import Space, at_one_position, is_symbolic, symbols_of
from jaxrnn._kernel.expressions import ITEM_SIZES
from jaxrnn._loop.program import Var

# These only change where an expression reads, so each kernel that needs one has its own copy.
_VIEWS = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "split"}
_VIEWS |= {"unstack", "concatenate", "stack"}
_FEW_OPERATIONS = 5  # NumPy runs so many on small arrays in the time that calling a kernel takes


@dataclasses.dataclass(eq=False)
class Group:
    """What one kernel computes: its `ops`, and then its loop's step if it has a loop."""

    space: Space
    mask: Var | None
    outputs: list[Var]
    loop: TimeLoop | None = None
    ops: list[Operation] = dataclasses.field(default_factory=list)


def grouped(graph: Graph, outputs: Sequence[Var]) -> list[Group | Operation]:
    """The kernels and NumPy's operations, in the order in which they run."""
    stored = set(outputs)  # the values that must exist as arrays
    readers: dict[Var, dict[Group, None]] = collections.defaultdict(dict)
    later: set[Var] = set()  # the results of the operations that have been placed
    found: list[Group | Operation] = []

    def read_in(group: Group, variables: Sequence[Var]) -> None:
        for var in variables:
            if group.space.holds(var.type.shape):
                readers[var][group] = None
            else:
                stored.add(var)

    for op in reversed(graph.needed(outputs)):
        later.update(op.outputs)
        used = [var for var in op.outputs if var in stored or readers[var]]
        groups = list(dict.fromkeys(group for var in used for group in readers[var]))
        is_stored, space = not stored.isdisjoint(used), _space_of(op)
        if isinstance(op, TimeLoop):
            found.append(group := Group(_space_of_loop(op), op.mask, used, op))
            stored.update(op.state.values(), [op.mask] if op.mask else [])
            stored.update(() if is_symbolic(op.num_steps) else op.x.values())
            read_in(group, [v for v in op.inputs if v not in stored or v in op.x.values()])
            continue
        if space is None:
            groups, is_stored = [], True
        elif op.name not in _VIEWS and (is_stored or [g.space for g in groups] != [space]):
            mask = graph.zeroing_mask(op)
            if not (mask or is_stored) and len({(g.space, g.mask) for g in groups}) == 1:
                is_known = groups[0].space == space and groups[0].mask not in later
                mask = groups[0].mask if is_known else None
            found.append(group := Group(space, mask, used))
            stored.update([mask] if mask else [])
            groups, is_stored = [group], False
        for group in groups:
            group.ops.insert(0, op)
            read_in(group, op.inputs)
        if is_stored:
            found.append(op)
            stored.update(op.inputs)
    items = (item for each in reversed(found) for item in _in_numpy_if_light(each))
    return list(dict.fromkeys(items))


def _space_of(op: Operation) -> Space | None:
    """The positions at which the kernel could compute the operation, or None if it could not."""
    types = [var.type for var in (*op.inputs, *op.outputs)]
    if not (is_local(op) and all(str(t.dtype) in ITEM_SIZES and t.size != 0 for t in types)):
        return None
    return Space.of(op.outputs[0].type.shape)


def _space_of_loop(loop: TimeLoop) -> Space:
    variables = *loop.state, *loop.x, *loop.y
    sizes = [size for var in variables for size in symbols_of(var.type.shape)]
    space = Space(loop.num_steps, next(iter(sizes), None))
    for var in (*variables, *(var for op in loop.body for var in op.inputs)):
        if not Space(None, space.rows).holds(var.type.shape):
            raise loop.origin.error(
                f"its loop has a value of shape {var.type.shape}, but a step's values must have "
                "one axis of rows, which is merged with no other, and none of steps"
            )
    if space.rows == space.steps:
        raise loop.origin.error("each of its steps reads a whole sequence")
    return space


def _in_numpy_if_light(item: Group | Operation) -> Sequence[Group | Operation]:
    """A few operations, of which at most one passes over features, are not worth compiling."""
    if not isinstance(item, Group) or item.loop or len(item.ops) > _FEW_OPERATIONS:
        return [item]
    passes = 0
    for op in item.ops:
        has_rule = rule_for(op.name, op.params, [var.type.dtype for var in op.inputs])
        has_features = math.prod(at_one_position(op.outputs[0].type.shape)) > 1
        if op.name == "dot_general" or not has_rule:
            return [item]
        passes += op.name not in _VIEWS and has_features
    return [item] if passes > 1 else item.ops
