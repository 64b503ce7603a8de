"""Lets several threads work on the same rows, when the matrices are too large for each to read.

All threads of a group pass through the same stages. Each stage is divided into work items, and each
thread owns a range of them, so that it finds the same part of a matrix in its cache at every step.
It claims its own items from an atomic counter, and then any that other threads have not claimed. A
thread waits only for items that another is already running, and never for a thread to start, so a
busy pool cannot deadlock. The result does not depend on which thread runs an item.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from jaxrnn._kernel.builder import BOOL, INDEX, INT, Local, Pointer, Value
from jaxrnn._kernel.machine import CACHE_LINE
from jaxrnn._kernel.memory import Extra, Job

_SPINS = 4096  # after this many, the awaited thread has probably been descheduled, so yield


class WorkItem(NamedTuple):
    start: Value
    stop: Value
    number: Value


class ThreadGroup:
    def __init__(self, builder: Job, items_so_far: Value):
        self.builder, self.num_items = builder, Local(items_so_far)
        self.is_alone = not builder.memory.uses_thread_groups

    @contextlib.contextmanager
    def share(
        self,
        start: Value | int,
        stop: Value | int,
        items_per_thread: int,
        goes_back: Value | None = None,
    ) -> Iterator[WorkItem]:
        """Divides a range into work items, and runs the body on each that this thread claims.

        It then waits until the group has finished them all. With `items_per_thread=0`, the whole
        range is a single item. If `goes_back` is true, each owner's items run from the last.
        """
        builder = self.builder
        start, stop = builder.index(start), builder.index(stop)
        if self.is_alone:
            yield WorkItem(start, stop, builder.index(0))
            return
        num_done, threads = builder.starts[Extra.WORK_COUNTERS], builder.threads_per_group
        size, first = stop - start, self.num_items.value
        count = (threads * items_per_thread).min(size).max(1)
        self.num_items.value = end = first + count
        num_owners, turn, seen = threads.min(count), Local(builder.index(0)), Local(first)

        with builder.while_(lambda: (turn.value < num_owners) & (_load_atomically(num_done) < end)):
            owner = (builder.number + turn.value) % num_owners
            low, high = (count * n // num_owners for n in (owner, owner + 1))
            # It holds `first` plus the owner's claimed items, or anything less if there are none.
            counter, num_run = num_done + (owner + 1) * CACHE_LINE, Local(builder.index(0))

            def has_unclaimed_items() -> Value:
                seen.value = _load_atomically(counter)
                return seen.value < first + (high - low)

            with builder.while_(has_unclaimed_items):
                claimed = seen.value.max(first) - first
                with builder.if_(_replace(counter, seen.value, first + claimed + 1)):
                    index = low + claimed
                    if goes_back is not None:
                        index = goes_back.select(high - 1 - claimed, index)
                    self.is_alone = True
                    begin, finish = (start + size * n // count for n in (index, index + 1))
                    yield WorkItem(begin, finish, index)
                    self.is_alone = False
                    num_run.value += 1
            with builder.if_(num_run.value > 0):
                num_done.add_atomically(num_run.value)
            turn.value += 1
        spins = Local(builder.index(0))
        with builder.while_(lambda: _load_atomically(num_done) < end):
            spins.value += 1
            with builder.if_(spins.value > _SPINS):
                builder.call("sched_yield", like=builder.constant(0, INT))


def _load_atomically(counter: Pointer) -> Value:
    return counter.address.builder.emit(
        INDEX, 0, f"load atomic i64, {counter.address} acquire, align 8"
    )


def _replace(counter: Pointer, old: Value, new: Value) -> Value:
    """Whether the counter still held `old`, so that it now holds `new`."""
    builder, text = old.builder, f"cmpxchg {counter.address}, {old}, {new} acq_rel acquire"
    return builder.emit(BOOL, 0, f"extractvalue {builder.emit('{i64, i1}', 0, text)}, 1")
