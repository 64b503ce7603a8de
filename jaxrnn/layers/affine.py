"""A scale and an offset for each feature."""

import dataclasses

from jax import lax

from jaxrnn._core.arithmetic import add_bias, per_feature
from jaxrnn._core.arrays import Array, PyTree, at_least_float32, promoted_dtype
from jaxrnn._model import Context, Layer, Param
from jaxrnn.layers._params import Params, ones, zeros


@dataclasses.dataclass(frozen=True)
class Affine(Layer):
    """Scales and shifts each feature: `y = x * scale + offset`.

    Its params are `scale` and `offset`, each `[I]`, initialized to one and zero. They stay in
    float32 under `cast`, since the two terms nearly cancel for a feature with a large mean. An
    input in half precision still gives an output in half precision.

    Args:
        standardize: first compute `(x - mean) / deviation`, as a batch norm does at inference.
            Those two are further params `[I]`, which get no gradient.

    Examples:
        >>> params = {"scale": [0.5, 2.0], "offset": [-500.0, 0.0]}
        >>> rnn.apply(rnn.Affine(), params, [[1002.0, 3.0]])[1].tolist()
        [[1.0, 6.0]]
    """

    _: dataclasses.KW_ONLY
    standardize: bool = False
    mixes_steps = False
    float32_params = ("scale", "offset", "mean", "deviation")

    def declare_params(self, num_inputs: int) -> dict[str, Param]:
        initializers = {"scale": ones, "offset": zeros}
        initializers |= {"mean": zeros, "deviation": ones} if self.standardize else {}
        return {name: Param((num_inputs,), own) for name, own in initializers.items()}

    def apply(self, params: Params, state: PyTree, xs: Array, ctx: Context) -> tuple[PyTree, Array]:
        wide, dtype = at_least_float32(promoted_dtype(xs, *params.values())), promoted_dtype(xs)
        ys, scale = xs.astype(wide), params["scale"]
        if self.standardize:
            mean, deviation = lax.stop_gradient((params["mean"], params["deviation"]))
            ys, scale = ys - per_feature(mean, ys), scale / deviation
        ys = add_bias(ys * per_feature(scale, ys), params["offset"])
        return state, ys.astype(dtype) if dtype.itemsize < 4 else ys
