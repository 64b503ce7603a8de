"""One recurrent node: how it reads its input, and a cell for each of its directions."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxrnn._core.extras import require
from jaxrnn.activations import Activation, Clipped, parse, written_out
from jaxrnn.interop._assemble import Converted, cell_params, float_weights
from jaxrnn.interop.onnx._operators import FUNCTIONS, OPERATORS
from jaxrnn.interop.onnx._values import Feature, Operation, Value, opaque

_INPUTS = "X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"


class Way(NamedTuple):
    """One direction of a node."""

    node: "Recurrent"
    number: int

    @property
    def goes_back(self) -> bool:
        """Whether it starts from the last step of the network's input."""
        is_backward = self.number == 1 or self.node.direction == "reverse"
        return is_backward != bool(self.node.x.reversal)


class Recurrent:
    def __init__(self, node: Any, op: Operation):
        self.kind, self.settings, self.opset = node.op_type, op.settings, op.opset
        self.name = node.name or next(filter(None, node.output), node.op_type)
        self.inputs = {role: v for role, v in zip(_INPUTS, op.inputs, strict=False) if v}
        if not self.inputs.keys() >= {"X", "W", "R"}:
            raise ValueError(f"{self} lacks X, W or R")
        source = getattr(self.inputs["W"].origin, "operator", "")
        self.is_standard = op.kind in OPERATORS and "Dequantize" not in source
        self.direction = self.settings.get("direction", b"forward").decode()
        self.is_batch_major = bool(self.settings.get("layout"))
        self.ways = tuple(Way(self, n) for n in range(1 + (self.direction == "bidirectional")))
        self.size = int(self.settings.get("hidden_size") or self.weights("R").shape[-1])
        if not self._reads(x := self.inputs["X"]):
            fresh = opaque("a reordering of axes or steps", x.shape if len(x.axes) == 3 else None)
            self._reads(replace(fresh, sources=fresh.sources | x.sources))

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"

    def _reads(self, x: Value) -> bool:
        """Takes `x` as the input, and says whether it holds the steps and rows in their order."""
        if len(x.axes) != 3 or x.items.shape[:2] != (1, 1):
            return False
        time, lengths = int(self.is_batch_major), self.inputs.get("sequence_lens")
        self.x, self.time, self.rows = x, x.free(time), x.free(1 - time)
        self.is_batch_first = axis.index == 1 if (axis := x.axes[time]) and x.origin else bool(time)
        self.lengths = lengths and lengths.as_lengths(x.shape[time])
        # With lengths, a reversal of the whole axis would put the padding first.
        self.reversal = (self.time, self.lengths, self.rows) if self.lengths else (self.time,)
        below = {(w.node.time, w.node.rows) for feature in x.features for w in feature.ways}
        is_in_order = x.origin or (below == {(self.time, self.rows)} and not x.is_final)
        return bool(is_in_order) and x.reversal in ((), self.reversal)

    def outputs(self) -> list[Value]:
        """Y, Y_h and Y_c."""
        ways, indices = [frozenset([way]) for way in self.ways], range(self.size)
        h, c = (np.array([[[Feature(w, i, kind) for i in indices]] for w in ways]) for kind in "hc")
        own = frozenset([self])
        sources = own.union(self.x.sources, *(value.sources for value in self.inputs.values()))
        axes = self.time, None, self.rows, None
        y = Value(h[None], axes, self.x.reversal, copies=own, sources=sources)
        ends = [replace(y, items=x, axes=axes[1:], reversal=(), is_final=True) for x in (h, c)]
        if self.is_batch_major:
            return [y.transposed((2, 0, 1, 3)), *(end.transposed((1, 0, 2)) for end in ends)]
        return [y, *ends]

    def start(self, kind: str) -> frozenset[Any]:
        """What the initial h or c is a copy of."""
        state = self.inputs.get(f"initial_{kind}")
        return state.copies if state else frozenset([0])

    def equals(self, other: "Recurrent") -> bool:
        one, two = ((str(n.settings), n.kind, n.is_standard, *n.inputs) for n in (self, other))
        return one == two and all(
            a.equals(b := other.inputs[role]) or ("initial" in role and a.copies | b.copies == {0})
            for role, a in self.inputs.items()
        )

    def weights(self, role: str, *shape: int) -> np.ndarray:
        if not (value := self.inputs[role]).is_constant:
            source = getattr(value.origin, "operator", "") or "an input of the graph"
            raise ValueError(f"{self} needs a constant {role}, but it comes from {source}")
        wanted = (len(self.ways), *shape) if shape else value.items.shape
        return float_weights(value.items, wanted, f"{role} of {self}")

    def cells(self) -> list[Converted]:
        self._check()
        operator, size = OPERATORS[self.kind], self.size
        rows = len(operator.order) * size
        w, r = self.weights("W", rows, self.weights("W").shape[-1]), self.weights("R", rows, size)
        b = self.weights("B", 2 * rows) if "B" in self.inputs else None
        p = self.weights("P", 3 * size) if "P" in self.inputs else None

        cells = []
        for way, (*gate, last) in enumerate(self._activations()):
            options: dict[str, Any] = {"activation": self._clipped(last)}
            if self.kind == "LSTM":  # onnxruntime does not clip the output activation's input
                f, g = map(self._clipped, gate)
                options = {"gate_activations": (f, f, g, f), "output_activation": last}
                options["peepholes"] = p is not None
            elif self.kind == "GRU":
                options["gate_activation"] = self._clipped(gate[0])
                options["reset_after"] = bool(self.settings.get("linear_before_reset"))
            cell = operator.cell(size, bias=b is not None, **options)
            biases = [] if b is None else np.split(b[way], 2)
            params = cell_params(cell, operator.order, w[way].T, r[way].T, *biases)
            if p is not None:
                params["p_i"], params["p_o"], params["p_f"] = np.split(p[way], 3)
            if self.settings.get("input_forget"):
                params = self._coupled(params, gate[0])
            cells.append(Converted(cell, params))
        return cells

    def _check(self) -> None:
        if not self.is_standard:
            raise ValueError(f"{self} is quantized, or otherwise not a standard ONNX operator")
        if self.direction not in ("forward", "reverse", "bidirectional"):
            raise ValueError(f"{self} has the unknown direction {self.direction!r}")
        schema = require("onnx.defs").get_schema(self.kind, self.opset)
        if unknown := sorted(self.settings.keys() - schema.attributes.keys()):
            raise ValueError(f"{self} has the unknown attributes {unknown}")
        if unknown := sorted(self.inputs.keys() - {given.name for given in schema.inputs}):
            raise ValueError(f"{self} has {unknown}, which only an LSTM takes")

    def _activations(self) -> list[list[Activation]]:
        usual, count = OPERATORS[self.kind].activations, len(self.ways)
        names = [name.decode() for name in self.settings.get("activations", ())] or usual * count
        if self.kind == "RNN":  # the standard's default lists two, even for one direction
            names = names[:count]
        if len(names) != len(usual) * count:
            raise ValueError(f"{self} needs {len(usual) * count} activations, but has {names}")
        given = [iter(self.settings.get(f"activation_{c}", ())) for c in ("alpha", "beta")]
        functions, found = {name.lower(): function for name, function in FUNCTIONS.items()}, []
        for name in names:
            if (function := functions.get(name.lower())) is None:
                raise ValueError(f"{self} has the unknown activation {name!r}")
            constants: list[Any] = [*map(next, given, function.defaults)]
            if None in constants:
                raise ValueError(
                    f"{self} gives no alpha or beta for its activation {name}, whose defaults "
                    "differ between the standard and onnxruntime"
                )
            constants = [*map(_as_written, constants), *function.fixed]
            found.append(written_out((function.ours, *constants)))
        return [found[way * len(usual) : (way + 1) * len(usual)] for way in range(count)]

    def _clipped(self, activation: Activation) -> Activation:
        limit = self.settings.get("clip")
        return activation if limit is None else Clipped(activation, _as_written(limit))

    def _coupled(self, params: dict[str, np.ndarray], gate: Activation) -> dict[str, np.ndarray]:
        """Couples the gates, `f = 1 - i`, by giving f the input gate's weights, negated."""
        name, constants = parse(gate)
        if name != "sigmoid" and (name, constants[1:]) != ("hard_sigmoid", [0.5]):
            raise ValueError(f"{self} has input_forget, which converts only with sigmoid gates")
        for key in params.keys() & {"w_x", "w_h", "b"}:
            i, _, g, o = np.split(params[key], 4, axis=-1)
            params[key] = np.concatenate([i, -i, g, o], axis=-1)
        return params | ({"p_f": -params["p_i"]} if "p_i" in params else {})


def _as_written(constant: float) -> float:
    """Rounds to the shortest decimal, since ONNX's float32 turns 0.2 into 0.20000000298."""
    return float(str(np.float32(constant)))
