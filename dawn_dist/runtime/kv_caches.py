"""The memory of KV caches, which grow in place.

A cache's growing axis is outermost in memory, so a longer one starts with the bytes of the shorter one. Each array
that a call returns has one right to the room behind it. The first call that is given the array takes the right, and
writes there. Any other makes a copy. So no array ever changes, and those that may share bytes are read-only.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Generic, Protocol, TypeVar

import numpy as np

from dawn_dist.runtime.errors import LoadError
from dawn_dist.runtime.layout import Form
from dawn_dist.runtime.tensors import Array

_GROWTH = 2
"""With it, the copies that outgrowing an allocation takes add up to less than twice the final size."""


class Allocation(Protocol):
    """Memory on some device, which lasts as long as this object."""

    @property
    def address(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


R = TypeVar("R", bound=Allocation)


@lru_cache(maxsize=16)
def strides(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """In elements: row-major, but with `axis` outermost."""
    rest = [1 if other == axis else size for other, size in enumerate(shape)]
    return tuple(math.prod(rest if other == axis else rest[other + 1 :]) for other in range(len(shape)))


def arranged(flat: Array, shape: tuple[int, ...], axis: int) -> Array:
    """A view of elements that lie with `axis` outermost."""
    return np.ndarray(shape, flat.dtype, flat, strides=[step * flat.itemsize for step in strides(shape, axis)])


class Cache(Generic[R]):
    """One array's part of a KV cache's allocation, and perhaps the right to grow into the rest."""

    def __init__(self, allocation: R, form: Form, axis: int, *, read_only: bool) -> None:
        self.allocation, self.form, self.axis, self.read_only = allocation, form, axis, read_only
        self.strides = strides(form.shape, axis)
        # Popping from a list is atomic, and leaves no lock for a fork to inherit.
        self._right = [allocation] if read_only else []

    def take_room(self, nbytes: int) -> R | None:
        with suppress(IndexError):
            return self._right.pop() if nbytes <= self.allocation.nbytes else None
        return None


def extended(
    old: Cache[R] | None,
    form: Form,
    axis: int,
    allocate: Callable[[int], R],
    copy: Callable[[int, int, int], object],
    *,
    was_empty: bool,
) -> Cache[R]:
    """The memory of an output. It starts with the bytes of `old`, the input, if that came from a call.

    Any other input but an empty one may never come back, so its output gets no spare room and can be written to.
    """
    if old and old.form.nbytes > form.nbytes:
        raise LoadError("the program's plan is not valid: a cache would shrink")
    if old is None and not was_empty:
        return Cache(allocate(form.nbytes), form, axis, read_only=False)
    if (allocation := old.take_room(form.nbytes) if old else None) is None:
        try:
            allocation = allocate(_GROWTH * form.nbytes)
        except MemoryError:
            allocation = allocate(form.nbytes)
        if old and old.form.nbytes:
            copy(allocation.address, old.allocation.address, old.form.nbytes)
    return Cache(allocation, form, axis, read_only=True)
