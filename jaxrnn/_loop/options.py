"""What a caller may choose about a loop, and what the call itself fixes."""

import dataclasses
from typing import Literal, NamedTuple, TypeAlias

from jaxrnn._checks import check_count

BackendName: TypeAlias = Literal["kernel", "xla"] | None


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of `time_loop` that every function which runs a loop passes on."""

    checkpoint_every: int | None = None
    unroll: int | None = None
    backend: BackendName = None

    def __post_init__(self) -> None:
        check_count(self.checkpoint_every, "checkpoint_every", optional=True)
        check_count(self.unroll, "unroll", optional=True)
        if not (self.backend is None or str(self.backend) in ("kernel", "xla")):
            raise ValueError(f"backend must be 'kernel', 'xla' or None, but is {self.backend!r}")


class Settings(NamedTuple):
    num_steps: int
    reverse: bool = False
    # xs starts with a mask; where it is False, that row's state stays and its y is zero.
    masked: bool = False
    options: Options = Options()
    name: str = "step"  # for errors
