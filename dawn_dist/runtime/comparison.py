"""Whether a program's outputs match the source framework's."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol

import numpy as np

from dawn_dist.plan.model import OWN_LOWERING, Digest, DType, Example, Reference, Signature, Trial
from dawn_dist.runtime.reference import read_tensors
from dawn_dist.runtime.tensors import Array


class _Default(float):
    """Told by its type from a user's tolerance of the same value, which half precision would not replace."""


TOLERANCE: float = _Default(1e-4)
NOISE = 0.5
"""From this share of an output's magnitude on, twice the framework's error would let an output of zeros pass."""
_NOISE_SLACK = 32
"""Such an output verifies nothing. It fails a program only from an error that no other order of the sums explains."""
_LUCK = 1 / 3
"""The spread of an error as a share of its mean. It is 0.75 for one number, and 0.3 for the largest of eight."""
_LARGEST = {DType.F16: 65504.0, DType.BF16: 3.3895313892515355e38}
_MASK_SLACK = 2**-6
"""How far a mask's sentinel may move in half precision: a few roundings, or a score that is added to it."""


class Runnable(Protocol):
    """`import` compares too, and a protocol keeps the rest of the runtime out of its key."""

    @property
    def signature(self) -> Signature: ...

    def __call__(self, *inputs: Any) -> Any: ...


@dataclass(frozen=True)
class Comparison:
    error: float
    """The largest error as a share of the largest magnitude. Infinite for a difference that no tolerance allows."""
    mismatch: str | None = None
    """What differs and where, or None for a match."""
    unchecked: str | None = None
    """Why a match does not show that the program is right."""


def check(
    program: Runnable, reference: Reference, read: Callable[[Digest], bytes], tolerance: float = TOLERANCE
) -> Comparison:
    """Runs every example. The result is that of the worst output.

    Unless a `tolerance` is given, an output that rounding alone may take past the default is allowed twice the
    framework's own error.
    """
    if not reference.examples:
        return Comparison(math.inf, "the reference has no example to compare with")
    worst, doubts, checked = Comparison(0.0), {}, set()
    for number, example in enumerate(reference.examples, 1):
        outputs = outputs_of(program, read_tensors(example.inputs, read))
        if len(outputs) != len(example.outputs):
            return Comparison(
                math.inf, f"the program has {len(outputs)} outputs, and the reference {len(example.outputs)}"
            )
        trials = cache(partial(_run_trials, program, example, outputs, reference.dtype, read))
        for slot, (got, expected) in enumerate(zip(outputs, read_tensors(example.outputs, read), strict=True)):
            if reference.dtype.is_half:
                allowed, why = _allowance(example, slot, reference.dtype, tolerance)
                found = compare_half(got, expected, reference.dtype, allowed)
            else:
                found, why = compare(got, expected, tolerance), ""
            is_in_doubt = found.mismatch or (found.error > tolerance and is_luck(example.trials, slot))
            if is_in_doubt and example.trials and isinstance(tolerance, _Default):
                found = _over_trials(found, [errors[slot] for errors in trials()], reference.dtype)
            name = program.signature.outputs[slot].name
            if found.unchecked or (expected.size and not np.isfinite(expected).any()):
                doubts[slot] = f"output {name!r} {found.unchecked or _NOTHING_FINITE}"
            elif expected.size:
                checked.add(slot)
            if (bool(found.mismatch), found.error) > (bool(worst.mismatch), worst.error):
                where = f"output {name!r} differs from {reference.framework} in example {number}"
                worst = Comparison(found.error, found.mismatch and f"{where}: {found.mismatch}{why}")
    reasons = [doubt for slot, doubt in doubts.items() if slot not in checked]
    reasons += ["every output is empty, so nothing was compared; give other example inputs"] * (not checked)
    reasons += [_NOT_INDEPENDENT] * (reference.framework == OWN_LOWERING)
    return worst if worst.mismatch or not reasons else Comparison(worst.error, unchecked=reasons[0])


_NOTHING_FINITE = "has nothing finite in it, so nothing was compared; check the weights, or give other example inputs"
_NOT_INDEPENDENT = (
    f"it matches {OWN_LOWERING}, which shares its lowering; give the expected outputs in an examples file, "
    "or for StableHLO install the extra [jax]"
)


def outputs_of(program: Runnable, inputs: Iterable[Array]) -> tuple[Array, ...]:
    """A program returns a lone output bare."""
    result = program(*inputs)
    return result if isinstance(result, tuple) else (result,)


@dataclass(frozen=True)
class _Errors:
    """Of one output in one trial. They are absolute, since a sum that cancels has a magnitude by luck."""

    ours: float
    theirs: float | None
    magnitude: float
    is_float: bool


def _run_trials(
    program: Runnable, example: Example, first: Sequence[Array], dtype: DType, read: Callable[[Digest], bytes]
) -> list[list[_Errors]]:
    found = []
    for trial in example.trials:
        outputs = first if trial.inputs == example.inputs else outputs_of(program, read_tensors(trial.inputs, read))
        sides = zip(outputs, read_tensors(trial.outputs, read), trial.own_errors, strict=True)
        found.append(
            [
                _Errors(distance(got, exact, dtype), own, _magnitude(exact, dtype), exact.dtype.kind == "f")
                for got, exact, own in sides
            ]
        )
    return found


def is_luck(trials: Sequence[Trial], slot: int) -> bool:
    """Whether the framework's error in an output varies widely among similar inputs. It does in an output of a few
    numbers, and in a large one that is scaled by one.
    """
    errors = [error for trial in trials if (error := trial.own_errors[slot]) is not None]
    return bool(
        errors and trials[0].outputs[slot].dtype.is_float and np.std(errors, dtype=np.float64) > _LUCK * np.mean(errors)
    )


def _over_trials(alone: Comparison, trials: Sequence[_Errors], dtype: DType) -> Comparison:
    """The error on one input is a matter of luck, so the means over all are compared. So that a mean hides no fault
    that only the example meets, the error there is also held to twice the framework's worst. `alone` is the result
    on the example.
    """
    first, floor = trials[0], TOLERANCE if trials[0].is_float else 0
    error = first.ours / first.magnitude if first.magnitude else 0.0
    if first.theirs is None:
        # Half precision may overflow in the framework where a program keeps float32 from one op to the next.
        return Comparison(error) if dtype.is_half and first.ours <= floor * first.magnitude else alone
    usable = [(trial.ours, trial.theirs, trial.magnitude) for trial in trials if trial.theirs is not None]
    ours, theirs, magnitude = (sum(column) / len(usable) for column in zip(*usable, strict=True))
    worst = max(own for _, own, _ in usable)
    is_noise = theirs > 0 and theirs >= NOISE * magnitude
    times = _NOISE_SLACK if is_noise else 2
    if ours > max(times * theirs, floor * magnitude) or first.ours > max(times * worst, floor * first.magnitude):
        means = f"its mean error is {ours:.2g}, and the framework's {theirs:.2g}"
        how = alone.mismatch or "it is close enough there by luck"
        return Comparison(alone.error, f"{how}; against the exact answer on {len(usable)} inputs, {means}")
    if not alone.mismatch:
        return alone
    if is_noise:
        advice = "use a wider type" if dtype.is_half else "give other example inputs"
        return Comparison(
            0.0, unchecked=f"is mostly rounding error in the framework too, so it shows nothing; {advice}"
        )
    return Comparison(error)


def distance(got: Array, exact: Array, dtype: DType) -> float:
    """The largest absolute error of what was computed in `dtype`, or how many integers differ. Infinite for a
    difference that no tolerance allows.
    """
    if exact.dtype.kind != "f":
        return (
            float(np.count_nonzero(got != exact)) if (got.dtype, got.shape) == (exact.dtype, exact.shape) else math.inf
        )
    if (compare_half(got, exact, dtype, math.inf) if dtype.is_half else compare(got, exact, math.inf)).mismatch:
        return math.inf
    masks = _masks(exact, dtype)
    if not dtype.is_half and compare(got[masks], exact[masks]).mismatch:
        return math.inf
    ordinary = np.isfinite(exact) & ~masks
    return float(np.abs(got[ordinary].astype(np.float64) - exact[ordinary]).max(initial=0))


def _magnitude(exact: Array, dtype: DType) -> float:
    """What a `distance` is a share of."""
    if exact.dtype.kind != "f":
        return exact.size
    return float(np.abs(exact).max(where=np.isfinite(exact) & ~_masks(exact, dtype), initial=0))


def _allowance(example: Example, slot: int, dtype: DType, tolerance: float) -> tuple[float, str]:
    """The tolerance for one output in half precision, and what to add to the words for a mismatch."""
    if not isinstance(tolerance, _Default):
        return tolerance, ""
    own = example.own_errors[slot] if slot < len(example.own_errors) else None
    if own is not None and own < NOISE:
        return max(2 * own, tolerance), f"; the framework's own error in {dtype} is {own:.2g}"
    if not example.outputs[slot].dtype.is_float:
        return tolerance, f"; the framework's own answer in {dtype} differs too, so return the scores, or use f32"
    how = "has NaN or infinity where float32 has none" if own is None else f"is off by {own:.2g}"
    wider = "bf16 or f32" if dtype is DType.F16 else "f32"
    return tolerance, f"; the framework's own answer in {dtype} {how}, so use {wider} for this model"


def compare_half(got: Array, expected: Array, dtype: DType, tolerance: float = TOLERANCE) -> Comparison:
    """`got` was computed in `dtype`, and `expected` in float32. A mask's sentinel that `dtype` cannot hold must have
    become that type's own, or infinity.
    """
    if got.dtype.kind != "f" or expected.dtype.kind != "f" or got.shape != expected.shape:
        return compare(got, expected, tolerance)
    got, largest = got.astype(expected.dtype), _LARGEST[dtype]
    if np.abs(expected).max(initial=0) < _LARGEST[DType.F16] / 2:
        return compare(got, expected, tolerance)
    masks = _masks(expected, dtype)
    ours, theirs = (np.clip(array[masks].astype(np.float64), -largest / 2, largest / 2) for array in (got, expected))
    wrong = np.zeros(expected.shape, bool)
    wrong[masks] = ~_near(ours, theirs)
    if wrong.any():
        return _exactly(wrong, got, expected)
    return compare(np.where(masks, 0, got), np.where(masks, 0, expected), tolerance)


def _masks(expected: Array, dtype: DType) -> Array:
    """Where the answer for a model that computes in `dtype` has a mask's sentinel."""
    finite = np.where(np.isfinite(expected), expected, 0).astype(np.float64)
    masks = _sentinels(finite, float(np.finfo(expected.dtype).max))
    if dtype.is_half:
        # A model that was written for half precision has that type's sentinel in its float32 answer too.
        own = _near(finite, -_LARGEST[dtype])
        if np.abs(finite).max(where=~(masks | own), initial=0) <= _MASK_SLACK * _LARGEST[dtype]:
            masks |= own
    return masks


def _near(values: Array, wanted: Array | float) -> Array:
    near: Array = np.abs(values - wanted) <= _MASK_SLACK * np.abs(wanted)
    return near


def compare(got: Array, expected: Array, tolerance: float = TOLERANCE) -> Comparison:
    """Integers must be equal, and NaN and each infinity in the same places. For the rest, the largest error must be
    within `tolerance` of the largest magnitude. A mask's sentinel is measured against itself instead.
    """
    if got.dtype != expected.dtype or got.shape != expected.shape:
        return Comparison(math.inf, f"it is {got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}")
    if not expected.size:
        return Comparison(0.0)
    if expected.dtype.kind != "f":
        return _exactly(got != expected, got, expected)
    finite = np.isfinite(expected) & np.isfinite(got)
    if (
        specials := _exactly(~(finite | (got == expected) | (np.isnan(got) & np.isnan(expected))), got, expected)
    ).mismatch:
        return specials

    ours, theirs = (np.where(finite, array, 0).astype(np.float64).ravel() for array in (got, expected))
    sentinels = _sentinels(theirs, float(np.finfo(expected.dtype).max))
    magnitudes = np.abs(theirs)
    scales = np.where(sentinels, magnitudes, magnitudes.max(where=~sentinels, initial=0))
    with np.errstate(all="ignore"):
        errors = np.where(ours == theirs, 0, np.abs(ours - theirs) / scales)
    worst = int(errors.argmax())
    error = float(errors[worst])
    if error <= tolerance:
        return Comparison(error)
    scale = "that mask value" if sentinels[worst] else f"the largest magnitude, {scales[worst]:.6g}"
    return Comparison(
        error, f"{_element(worst, got, expected)}, an error of {error:.2g} of {scale} (allowed: {tolerance:g})"
    )


def _sentinels(values: Array, largest: float) -> Array:
    """Where a mask stands in for infinity: near the type's limit, or from about -1e9 down, far from all else."""
    magnitudes = np.abs(values)
    extreme: Array = magnitudes >= largest / 2
    low = values <= -0.99e9
    rest = magnitudes.max(where=~(extreme | low), initial=0)
    apart = rest <= TOLERANCE * magnitudes.min(where=low, initial=math.inf)
    return extreme | low if apart else extreme


def _exactly(wrong: Array, got: Array, expected: Array) -> Comparison:
    if count := np.count_nonzero(wrong):
        return Comparison(
            math.inf, f"{_element(int(wrong.argmax()), got, expected)} ({count} of {wrong.size} differ so)"
        )
    return Comparison(0.0)


def _element(position: int, got: Array, expected: Array) -> str:
    index = np.unravel_index(position, expected.shape)
    return f"element {[int(i) for i in index]} is {got[index]!s}, not {expected[index]!s}"
