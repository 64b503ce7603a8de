"""Names the cause when forward mode meets a step that has only a backward rule."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def in_forward_mode(tool: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, NotImplementedError) as error:
        if "custom_vjp" not in str(error) and "custom_lin" not in str(error):
            raise
        raise ValueError(
            f"{tool} differentiates the step in forward mode, which cannot enter its "
            "jax.custom_vjp: write that rule as a jax.custom_jvp, or analyse the step without it"
        ) from error
