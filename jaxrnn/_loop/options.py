"""What a caller may choose about a loop, and what the call itself fixes."""

import dataclasses
from typing import Literal, NamedTuple, TypeAlias

from jaxrnn._core.checks import check_count

BackendName: TypeAlias = Literal["kernel", "xla"] | None


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of `time_loop` that every function which runs a loop passes on."""

    checkpoint_every: int | None = None
    unroll: int | None = None
    backend: BackendName = None
    truncate_every: int | None = None

    def __post_init__(self) -> None:
        for name in "checkpoint_every", "unroll", "truncate_every":
            check_count(getattr(self, name), name, optional=True)
        if not (self.backend is None or str(self.backend) in ("kernel", "xla")):
            raise ValueError(f"backend must be 'kernel', 'xla' or None, but is {self.backend!r}")

    def are_within(self, *supported: str) -> bool:
        """For a fast path, which is passed over for any option that it does not name."""
        return all(value is None or name in supported for name, value in vars(self).items())


class Settings(NamedTuple):
    num_steps: int
    reverse: bool = False
    # xs starts with a mask; where it is False, that row's state stays and its y is zero.
    masked: bool = False
    options: Options = Options()
    name: str = "step"  # for errors
