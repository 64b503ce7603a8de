"""The ways to run a loss on a batch that is sharded over four devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, normal

T, B = 5, 8
LENGTHS, RESET = np.array([5, 3, 0, 1, 4, 5, 2, 3]), normal(T, B) > 0.8
SPECS = P(), P(None, "rows"), P("rows"), P(None, "rows")  # params, xs, lengths, reset


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("rows",), (axis_type,), devices=jax.devices("cpu"))


def placed(arguments, mesh):
    return [
        jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arguments, SPECS, strict=True)
    ]


def automatic(transform, loss, arguments):
    return jax.jit(transform(loss))(*placed(arguments, mesh_of(AxisType.Auto)))


def explicit(transform, loss, arguments):
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        return jax.jit(transform(loss))(*placed(arguments, mesh))


def mapped(function, out_specs=P()):  # noqa: B008
    return jax.shard_map(function, mesh=mesh_of(AxisType.Auto), in_specs=SPECS, out_specs=out_specs)


def around_shard_map(transform, loss, arguments):
    return jax.jit(transform(mapped(lambda *a: jax.lax.psum(loss(*a), "rows"))))(*arguments)


def inside_shard_map(transform, loss, arguments):
    return jax.jit(mapped(transform(lambda *a: jax.lax.psum(loss(*a), "rows"))))(*arguments)


WAYS = automatic, explicit, around_shard_map, inside_shard_map
TYPED_WAYS = explicit, inside_shard_map  # where an array's type says how it is spread


def total(tree):
    return sum(jnp.sin(leaf).real.sum() for leaf in jax.tree.leaves(tree))


def check(ways, loss, params, xs, transform=jax.value_and_grad):
    """Compares each of `ways` with one device, whose program is compiled once for them all."""
    arguments = params, xs, LENGTHS, RESET
    found = {way.__name__: way(transform, loss, arguments) for way in ways}
    assert_close(found, dict.fromkeys(found, jax.jit(transform(loss))(*arguments)))
