"""The reference where rounding alone may exceed the tolerance: the exact answer, and the framework's own distance
from it, on an example and on inputs near it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dawn_dist.frontends.imported import Put, stored
from dawn_dist.plan.model import DType, Example, StoredTensor, Trial
from dawn_dist.runtime import comparison
from dawn_dist.runtime.tensors import Array

Run: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]

_LONG_SUM = 1 << 14
"""Terms. In float32, adding 0.1 to a total this many times is off by about the tolerance."""
_NEGLIGIBLE = comparison.TOLERANCE / 16
_FEW, _MANY = 256, 1 << 20
"""Elements of an output. The largest error among few is a matter of luck, and among many it is not."""
_TRIAL_BYTES = 16 << 20


@dataclass(frozen=True)
class Framework:
    """Two ways to answer for one model, on arrays of the program's own types."""

    own: Run
    exact: Run
    """In float32 for a model in half precision, and otherwise with its sums in float64."""
    dtype: DType
    is_converted: bool = False
    """Whether Dawn chose the half precision. An overflow is then no part of the model's meaning."""
    state: int = 0
    """How many of the last inputs are the model's own, and are not varied."""


def is_long_sum(operands: Sequence[Sequence[int]], result: Sequence[int]) -> bool:
    """From the shapes of an op that sums: a reduction, a product, or a scan or normalisation along an axis."""
    sizes, results = [math.prod(shape) for shape in operands[:3]], max(math.prod(result), 1)
    terms = [size / results for size in sizes]
    terms += [math.sqrt(math.prod(sorted(sizes)[-2:]) / results)] * (len(sizes) > 1)
    terms += list(result) * any(tuple(shape) == tuple(result) for shape in operands[:1])
    return max(terms, default=0) >= _LONG_SUM


def plain(inputs: Sequence[Array], outputs: Sequence[Array], put: Put) -> Example:
    return Example(_stored(inputs, put), _stored(outputs, put))


@np.errstate(all="ignore")
def example(inputs: Sequence[Array], own: Sequence[Array], framework: Framework, put: Put) -> Example:
    """`own` is the framework's answer to `inputs`. Where there is no exact answer, as after a cast of bits, a program
    is held to `own` alone.
    """
    try:
        exact = framework.exact(inputs)
    except Exception:
        exact = ()
    if [array.shape for array in exact] != [array.shape for array in own]:
        return plain(inputs, own, put)
    if framework.dtype.is_half:
        outputs, errors = zip(*(_half_output(*pair, framework) for pair in zip(own, exact, strict=True)), strict=True)
    else:
        exact = [wide.astype(array.dtype, copy=False) for wide, array in zip(exact, own, strict=True)]
        if _agree(own, exact, _NEGLIGIBLE) or not _agree(own, framework.own(inputs), 0):
            # An answer that changes from call to call is not off by rounding.
            return plain(inputs, own, put)
        outputs, errors = tuple(own), ()
    first = _trial(inputs, own, exact, framework.dtype, put)
    others = _trials(inputs, _trial_count(inputs, exact), framework, put)
    return Example(first.inputs, _stored(outputs, put), errors, (first, *others))


def _agree(ours: Sequence[Array], theirs: Sequence[Array], tolerance: float) -> bool:
    return not any(comparison.compare(a, b, tolerance).mismatch for a, b in zip(ours, theirs, strict=True))


def _half_output(own: Array, exact: Array, framework: Framework) -> tuple[Array, float | None]:
    """What a program is first held to, and the framework's error. Where a model relies on its roundings or overflows,
    that is the framework's own answer.
    """
    candidates = [exact]
    if exact.dtype.kind == "f" and not framework.is_converted:
        candidates.append(np.where(np.isfinite(own) & np.isfinite(exact), exact, own.astype(exact.dtype)))
    for expected in candidates:
        if (error := comparison.compare_half(own, expected, framework.dtype).error) < comparison.NOISE:
            return expected, error
    if exact.dtype.kind == "f" and framework.is_converted:
        return exact, error if math.isfinite(error) else None
    return own.astype(exact.dtype), 0.0


def _trial_count(inputs: Sequence[Array], outputs: Sequence[Array]) -> int:
    fewest = min((output.size for output in outputs if output.size), default=_MANY)
    affordable = _TRIAL_BYTES // max(sum(array.nbytes for array in (*inputs, *outputs)), 1)
    return 0 if fewest >= _MANY else min(15 if fewest <= _FEW else 7, max(affordable, 2))


def _trials(inputs: Sequence[Array], count: int, framework: Framework, put: Put) -> Iterator[Trial]:
    free = len(inputs) - framework.state
    for seed in range(count):
        if (near := _varied(inputs[:free], np.random.default_rng(seed))) is None:
            continue
        near += inputs[free:]
        # The values were made up, and may mean nothing to the model.
        with suppress(Exception):
            own, exact = framework.own(near), framework.exact(near)
            if not framework.dtype.is_half:
                exact = [wide.astype(array.dtype, copy=False) for wide, array in zip(exact, own, strict=True)]
            yield _trial(near, own, exact, framework.dtype, put)


def _trial(inputs: Sequence[Array], own: Sequence[Array], exact: Sequence[Array], dtype: DType, put: Put) -> Trial:
    errors = (comparison.distance(*pair, dtype) for pair in zip(own, exact, strict=True))
    return Trial(_stored(inputs, put), _stored(exact, put), tuple(e if math.isfinite(e) else None for e in errors))


def _varied(inputs: Sequence[Array], random: np.random.Generator) -> list[Array] | None:
    """Inputs that are as hard as these but round otherwise, or None if these cannot be varied."""
    for vary in (_nudged, _shuffled):
        varied = [array if _is_mask(array) else vary(array, random) for array in inputs]
        if any(new.tobytes() != old.tobytes() for new, old in zip(varied, inputs, strict=True)):
            return varied
    return None


def _is_mask(array: Array) -> bool:
    """It has two values at most, of which one is zero."""
    others = array[array != 0]
    return others.size == 0 or (array.size > 1 and bool((others == others[0]).all()))


def _nudged(array: Array, random: np.random.Generator) -> Array:
    """Floats move towards zero, by little of their own size and of their spread, so a domain and an offset stay."""
    if array.dtype.kind != "f":
        return array
    values = np.where(np.abs(array.astype(np.float64)) < 1e8, array, 0).astype(np.float64)
    reach = np.minimum(np.abs(values), np.ptp(values) or np.inf) / 16
    return np.asarray(array - np.sign(values) * reach * random.random(array.shape), array.dtype)


def _shuffled(array: Array, random: np.random.Generator) -> Array:
    """Integers, such as tokens, change places in their rows. Sorted ones, such as positions and offsets, do not."""
    if array.dtype.kind not in "iu" or not array.ndim or (array[..., :-1] <= array[..., 1:]).all():
        return array
    return np.ascontiguousarray(random.permuted(array, axis=-1))


def _stored(arrays: Sequence[Array], put: Put) -> tuple[StoredTensor, ...]:
    return tuple(stored(array, put) for array in arrays)
