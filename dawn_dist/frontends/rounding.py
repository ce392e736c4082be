"""The reference where rounding alone may exceed the tolerance: the exact answer, and the framework's own distance
from it, on an example and on inputs near it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

import numpy as np

from dawn_dist.frontends.imported import Put, stored
from dawn_dist.plan.model import DType, Example, StoredTensor, Trial
from dawn_dist.runtime import comparison
from dawn_dist.runtime.tensors import Array

Run: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]

_LONG_SUM = 1 << 14
"""A number of terms. In float32, adding 0.1 to a total this many times is off by about the tolerance."""
_NEGLIGIBLE = comparison.TOLERANCE / 16
_FEW = 8
"""Among so few elements of an output, the framework's largest error may be next to none by luck."""
_LEAST_TRIALS, _USUAL_TRIALS, _MOST_TRIALS = 3, 8, 32
"""The example is one of them. Of two equally precise programs with one output, one has twice the other's mean error
over the most trials about once in 5,000 times."""
_USUAL_BYTES, _MOST_BYTES = 16 << 20, 64 << 20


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
    """From the shapes of an op that sums: a reduction, a matmul, or a scan or normalisation along an axis."""
    sizes, results = [math.prod(shape) for shape in operands[:3]], max(math.prod(result), 1)
    terms = [size / results for size in sizes]
    terms += [math.sqrt(math.prod(sorted(sizes)[-2:]) / results)] * (len(sizes) > 1)
    terms += list(result) * any(tuple(shape) == tuple(result) for shape in operands[:1])
    return max(terms, default=0) >= _LONG_SUM


@np.errstate(all="ignore")
def example(inputs: Sequence[Array], own: Sequence[Array], framework: Framework | None, put: Put) -> Example:
    """`own` is the framework's answer to `inputs`, and `framework` is given where rounding may matter. Without it, or
    where there is no exact answer, as after a cast of bits, a program is held to `own` alone.
    """
    if framework is None or (first := _answer(inputs, framework, own)) is None:
        return Example(_stored(inputs, put), _stored(own, put))
    others = _answers_near(inputs, framework)
    if framework.dtype.is_half:
        halves = (_half_output(*pair, framework) for pair in zip(own, first.exact, strict=True))
        outputs, errors = zip(*halves, strict=True)
    else:
        probes = list(islice(others, _LEAST_TRIALS - 1)) if any(0 < array.size <= _FEW for array in own) else []
        is_precise = all(_agree(each.own, each.exact, _NEGLIGIBLE) for each in (first, *probes))
        # An answer that changes from call to call is not off by rounding.
        if is_precise or not _agree(own, framework.own(inputs), 0):
            return example(inputs, own, None, put)
        outputs, errors, others = tuple(own), (), chain(probes, others)
    trials = _trials(chain([first], others), framework.dtype, put)
    return Example(trials[0].inputs, _stored(outputs, put), errors, trials)


class _Answer(NamedTuple):
    inputs: Sequence[Array]
    own: Sequence[Array]
    exact: Sequence[Array]


def _answer(inputs: Sequence[Array], framework: Framework, own: Sequence[Array] | None = None) -> _Answer | None:
    """None where the model has no exact answer, or where made-up inputs mean nothing to it."""
    try:
        own, exact = framework.own(inputs) if own is None else own, framework.exact(inputs)
    except Exception:
        return None
    if [array.shape for array in exact] != [array.shape for array in own]:
        return None
    if not framework.dtype.is_half:
        exact = [wide.astype(array.dtype, copy=False) for wide, array in zip(exact, own, strict=True)]
    return _Answer(inputs, own, exact)


def _answers_near(inputs: Sequence[Array], framework: Framework) -> Iterator[_Answer]:
    free = len(inputs) - framework.state
    for seed in range(_MOST_TRIALS - 1):
        near = _varied(inputs[:free], np.random.default_rng(seed))
        if near is not None and (answer := _answer([*near, *inputs[free:]], framework)):
            yield answer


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


def _trials(answers: Iterable[_Answer], dtype: DType, put: Put) -> tuple[Trial, ...]:
    """More are taken where the framework's error turns out to be a matter of luck."""
    trials, size = [], 0
    for inputs, own, exact in answers:
        distances = (comparison.distance(*pair, dtype) for pair in zip(own, exact, strict=True))
        errors = tuple(error if math.isfinite(error) else None for error in distances)
        trials.append(Trial(_stored(inputs, put), _stored(exact, put), errors))
        size += sum(array.nbytes for array in (*inputs, *exact))
        is_luck = any(comparison.is_luck(trials, slot) for slot in range(len(own)))
        count, room = (_MOST_TRIALS, _MOST_BYTES) if is_luck else (_USUAL_TRIALS, _USUAL_BYTES)
        if len(trials) >= _LEAST_TRIALS and (len(trials) >= count or size >= room):
            break
    return tuple(trials)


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
