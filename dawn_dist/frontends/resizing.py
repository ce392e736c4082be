"""The other sizes at which a dynamic program is verified, and its example inputs at those sizes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from dawn_dist.plan import shapes
from dawn_dist.plan.model import Dimension, Signature
from dawn_dist.runtime.tensors import Array

T = TypeVar("T")
_Errors = tuple[type[Exception], ...]

_PRIMES = (5, 7, 11, 13)
"""No tile or vector divides these, and no two dimensions are mistaken for each other."""


def allowed(dimension: Dimension, size: int) -> int:
    """The nearest size within its bounds."""
    return max(dimension.minimum, min(size, dimension.maximum or size))


def other_sizes(signature: Signature) -> list[dict[str, int]]:
    """The smallest, together and alone, where a size is most often treated apart; small primes; and one more than the
    example. Each keeps the signature's constraints.
    """
    dimensions = signature.dimensions
    given = tuple(dimension.example for dimension in dimensions)
    alone = [(*given[:place], small, *given[place + 1 :]) for small in (1, 0) for place in range(len(given))]
    wishes = (itertools.repeat(1), itertools.repeat(0), *alone, itertools.cycle(_PRIMES), (size + 1 for size in given))
    choices = dict.fromkeys(tuple(map(allowed, dimensions, wish)) for wish in wishes)
    names = [dimension.name for dimension in dimensions]
    others = [dict(zip(names, choice, strict=True)) for choice in choices if choice != given]
    return [sizes for sizes in others if all(each.allows(sizes) for each in signature.constraints)]


def answers(
    signature: Signature, arrays: Sequence[Array], answer: Callable[[list[Array]], T], errors: _Errors = (Exception,)
) -> Iterator[tuple[list[Array], T]]:
    """`arrays`, which are the signature's inputs, at each of the other sizes, and the answer to them there.

    Resized values may mean nothing to the model, so sizes at which it raises one of `errors` are left out.
    """
    for sizes in other_sizes(signature):
        wanted = ([shapes.evaluate(size, sizes) for size in spec.shape] for spec in signature.inputs)
        try:
            found = answer(inputs := list(map(resize, arrays, wanted)))
        except errors:
            continue
        yield inputs, found


def resize(array: Array, shape: Sequence[int]) -> Array:
    """An array of `shape` with only values of `array`, so indices stay in range. A mask's padding stays at its end."""
    if tuple(shape) == array.shape:
        return array
    if not array.size:
        return made_up(shape, is_float=array.dtype.kind == "f").astype(array.dtype)
    is_mask = bool(((array == 0) | (array == 1)).all())
    return np.asarray(array.reshape(-1)[picks(array.shape, shape, is_mask=is_mask)], order="C")


def made_up(shape: Sequence[int], *, is_float: bool) -> Array:
    """Values for an input whose example is empty. As a mask, 1 hides nothing, and as an index it is small."""
    return np.random.default_rng(0).standard_normal(shape) if is_float else np.ones(shape)


def picks(given: Sequence[int], shape: Sequence[int], *, is_mask: bool) -> Array:
    """For each element of a resized tensor, the row-major place that it is taken from."""
    places = np.arange(math.prod(given)).reshape(given)
    for axis, size in enumerate(shape):
        if size == given[axis]:
            continue
        taken = np.arange(size) * given[axis] // size
        if not is_mask and axis == len(shape) - 1 and size:
            # A row is cut, or starts over. Stretching would double its first token, and on such a row a language model
            # in float32 can be 3e-4 from its own answer in float64.
            taken = np.arange(size) % given[axis]
        places = places.take(taken, axis)
        if not is_mask and axis < len(shape) - 1 and size:
            # Equal rows would hide a kernel that reads the wrong one, so each repeat is rotated: to the left, which
            # brings no padding to the front.
            repeats = np.arange(size) - np.searchsorted(taken, taken)
            rows = zip(np.moveaxis(places, axis, 0), repeats, strict=True)
            places = np.stack([np.roll(row, -repeat, -1) for row, repeat in rows], axis)
    return places
