"""The options that a caller chooses for a loop, and the settings that follow from the call."""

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
        """Whether only the `supported` options are set. A fast path is skipped if any other is."""
        return all(value is None or name in supported for name, value in vars(self).items())


class CompileOptions(Options):
    """The options under `compile`, which takes each loop whole, whatever its sizes are."""


class Settings(NamedTuple):
    num_steps: int
    reverse: bool = False
    # If set, the first of xs is a mask. Where it is False, the row keeps its state and outputs
    # zero.
    masked: bool = False
    options: Options = Options()
    name: str = "step"  # what error messages call the step
    is_map: bool = False  # it has one step and no state, and saves no residuals: see `maps`
    has_stand_ins: bool = False  # the step may not be finite on zeros: see `padding`
