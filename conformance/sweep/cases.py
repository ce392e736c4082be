"""What is asked of each op. A case is one op, in one type, tried in one way. Dawn has no say in the choice."""

import itertools
import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.utils import _pytree as pytree

from conformance.sweep import values
from dawn_dist.plan.model import DType

TYPES = {str(dtype): getattr(torch, dtype.long_name) for dtype in DType}
WAYS = ("samples", "extremes", "scalars", "dynamic", "errors")
_SAMPLES, _CONSIDERED, _LARGEST = 2, 60, 3000

_TIES = re.compile(r"topk|kthvalue|(nan)?median|mode")
"""Which of equal values these point to is left open, so only their values are compared."""
_CASTS = re.compile(r"byte|char|short|int|long|to")
"""C++ leaves a float that an integer cannot hold undefined."""
_FACTORISATIONS = re.compile(r"linalg\.(?!.*norm|cross|diag|v|multi).*|cholesky.*|lu.*|.*qr.*|.*solve|pinverse|.*det")
"""With NaN, or near a singular matrix, their results depend on LAPACK's order of work."""
_REMAINDERS = re.compile(r"fmod|remainder|__rmod__|floor_divide")
"""Eager PyTorch's vector code gives NaN where the quotient overflows."""
_RUNNING_MEANS = re.compile(r"(var|std)_mean|_?native_.*norm.*|_batch_norm.*")
"""Eager PyTorch's mean of a row with an infinity is that infinity or NaN, by where it stands."""
_UNORDERED = re.compile(r"mode")
"""Eager PyTorch sorts a row with NaN into no particular order."""
_CANCELLING = re.compile(r".*triplet_margin.*")
"""A difference of two distances between an integer type's limits is all rounding."""
_SCIPY = {
    **{f"special.bessel_{name}": getattr(special, name) for name in ("j0", "j1", "y0", "y1")},
    "polygamma": lambda x, n: special.polygamma(n, x),
    "special.polygamma": lambda x, n: special.polygamma(n, x),
    "special.zeta": lambda s, q: special.zeta(np.minimum(s, 1000), q),
}
"""These may answer for eager PyTorch. It has seven digits of a Bessel function, and finite values at polygamma's poles.
Its series for zeta overflows to NaN at a huge exponent, long after the answer has reached 0."""
_PRECONDITIONS = re.compile(r"searchsorted|bucketize|.*lu_(unpack|solve)|linalg.ldl_solve|_segment_reduce")
"""Eager PyTorch trusts their operands to be sorted, pivots or lengths, and strays in memory if they are not."""
_VALUES_ARE_COUNTS = re.compile(r".*polynomial.*|bincount|repeat_interleave|combinations|.*one_hot|.*space\..*")
"""Eager PyTorch loops or allocates by a value."""


@dataclass
class Probe:
    """One call of an op. Its tensors are a program's inputs, and its other arguments are constants."""

    function: Callable[..., Any]
    example: list[Tensor]
    others: list[list[Tensor]] = field(default_factory=list)
    """What the program is also called on."""
    dynamic: int | None = None
    """Each axis of this size is dynamic."""
    is_elementwise: bool = False
    scipy: Callable[..., Tensor] | None = None

    @cached_property
    def results(self) -> int:
        return len(answer(self, self.example) or ())


@dataclass
class Case:
    op: str
    dtype: str
    way: str
    probes: list[Probe]


@dataclass(frozen=True)
class Choice:
    types: Sequence[str] = tuple(TYPES)
    ways: Sequence[str] = WAYS
    seed: int = 0
    most: int | None = None
    """Cases of each op."""


@cache
def ops() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if op.supported_dtypes("cpu") & set(TYPES.values())}  # type: ignore[no-untyped-call]


def of(name: str, choice: Choice) -> Iterator[Case]:
    """In a random order: those for which eager PyTorch has an answer, and those in which it must raise an error."""
    op, every, seed = ops()[name], list(itertools.product(choice.types, choice.ways)), choice.seed
    random.Random(f"{name} {seed}").shuffle(every)
    for dtype, way in every:
        chance = random.Random(f"{name} {dtype} {way} {seed}")
        torch.default_generator.manual_seed(chance.getrandbits(32))
        if probes := list(_WAYS[way](op, TYPES[dtype], chance)):
            yield Case(name, dtype, way, probes)


def answer(probe: Probe, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """None if eager PyTorch raises an error."""
    try:
        results = probe.function(*(tensor.clone() for tensor in inputs))
    except Exception:
        return None
    return [result.detach() for result in results]


def _probe(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Probe:
    leaves, layout = pytree.tree_flatten((tuple(args), kwargs))

    def arguments(given: Iterator[Any]) -> Any:
        return layout.unflatten(next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves)

    def function(*tensors: Tensor) -> list[Tensor]:
        args, kwargs = arguments(iter(tensors))
        results = [each for each in pytree.tree_leaves(op.op(*args, **kwargs)) if torch.is_tensor(each)]
        return results[:1] if _TIES.fullmatch(op.name) else results

    def scipy(*tensors: Tensor) -> Tensor:
        args, kwargs = arguments(tensor.double().numpy() for tensor in tensors)
        return torch.as_tensor(_SCIPY[op.name](*args, **kwargs))

    tensors = [leaf.detach() for leaf in leaves if torch.is_tensor(leaf)]
    dense = [t.clone(memory_format=torch.contiguous_format) if t.layout is torch.strided else t for t in tensors]
    return Probe(function, dense, is_elementwise=_arity(op) > 0, scipy=scipy if op.name in _SCIPY else None)


def _arity(op: Any) -> int:
    return {"UnaryUfuncInfo": 1, "BinaryUfuncInfo": 2}.get(type(op).__name__, 0)


def _has_an_answer(probe: Probe) -> bool:
    is_dense = all(tensor.layout is torch.strided and tensor.numel() <= _LARGEST for tensor in probe.example)
    return is_dense and bool(answer(probe, probe.example))


def _picked(op: Any, dtype: torch.dtype, chance: random.Random) -> Iterator[Probe]:
    """Of its reference inputs, which begin with its samples. The first has a result of several elements, if any has."""
    if dtype not in op.supported_dtypes("cpu"):
        return
    # Those of an elementwise op are very large, and it has a way of its own.
    inputs = op.sample_inputs if _arity(op) else op.reference_inputs
    samples = list(itertools.islice(inputs("cpu", dtype, set_seed=False), _CONSIDERED))
    chance.shuffle(samples)
    probes = filter(_has_an_answer, (_probe(op, (each.input, *each.args), each.kwargs) for each in samples))
    waiting = []
    for probe in probes:
        if any(result.numel() > 1 for result in answer(probe, probe.example) or ()):
            yield probe
            break
        waiting.append(probe)
    yield from itertools.chain(waiting, probes)


def _samples(op: Any, dtype: torch.dtype, chance: random.Random) -> Iterator[Probe]:
    """Each is also called on other values, on the type's extremes, and on indices that are out of range."""
    for probe in itertools.islice(_picked(op, dtype, chance), 1 if _arity(op) else _SAMPLES):
        example = probe.example
        if _FACTORISATIONS.fullmatch(op.name):
            # Where these report a failure, their other results mean nothing.
            scales = (2,) if op.name.endswith("_ex") else (0, 2)
            probe.others = [[t * scale if t.is_floating_point() else t for t in example] for scale in scales]
        elif _PRECONDITIONS.fullmatch(op.name):
            probe.others = [[t * 2 if t.is_floating_point() else t for t in example]]
        elif example and not _VALUES_ARE_COUNTS.fullmatch(op.full_name) and not _is_undefined(op, dtype):
            first, *rest = example
            probe.others = [[values.shuffled(first), *rest]]
            if first.is_floating_point():
                specials = [] if _UNORDERED.fullmatch(op.name) else [math.nan]
                specials += [] if _RUNNING_MEANS.fullmatch(op.name) else [math.inf, -math.inf]
                probe.others += [[values.planted(first, value), *rest] for value in specials]
                probe.others.append([torch.zeros_like(first), *rest])
            elif first.dtype is dtype and not _CANCELLING.fullmatch(op.name):
                probe.others.append([values.drawn(values.extremes(dtype), first.shape), *rest])
            for slot, tensor in enumerate(example if dtype.is_floating_point else ()):
                if tensor.dtype is torch.int64 and not op.name.startswith("_unsafe"):
                    probe.others += [
                        [*example[:slot], values.planted(tensor, n), *example[slot + 1 :]] for n in (-1, 99)
                    ]
        yield probe


def _is_undefined(op: Any, dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and bool(_CASTS.fullmatch(op.name))


def _on_extremes(op: Any, *operands: Any) -> Iterator[Probe]:
    """The example is all ones. A zero may be an error, so there is a call without one too."""
    if _VALUES_ARE_COUNTS.fullmatch(op.full_name):
        return
    tensors = [each for each in operands if torch.is_tensor(each)]
    if _REMAINDERS.fullmatch(op.name):
        tensors = [_moderate(t) if t.is_floating_point() else t for t in tensors]
    ones = [torch.ones_like(each) if torch.is_tensor(each) else each for each in operands]
    try:
        keywords = op.sample_kwargs("cpu", tensors[0].dtype, tensors[0])[0]
    except NotImplementedError:
        return
    probe = _probe(op, ones, keywords)
    nonzero = [torch.tensor([x or 1 for x in t.flatten().tolist()], dtype=t.dtype).reshape(t.shape) for t in tensors]
    probe.others = [[*each, *probe.example[len(each) :]] for each in (tensors, nonzero)]
    if _has_an_answer(probe):
        yield probe


def _moderate(tensor: Tensor) -> Tensor:
    return torch.where(tensor.isfinite() & ((tensor.abs() > 1e30) | (tensor.abs() < 1e-30)), 0, tensor)


def _extremes(op: Any, dtype: torch.dtype, chance: random.Random) -> Iterator[Probe]:
    """An elementwise op on each extreme, or each pair of them, and with another type for its second operand."""
    every = values.extremes(dtype)
    if _arity(op) == 1 and not _is_undefined(op, dtype):
        yield from _on_extremes(op, every)
    if _arity(op) == 2:
        other = values.extremes(chance.choice(list(TYPES.values())))
        yield from _on_extremes(op, every.unsqueeze(1), every)
        yield from _on_extremes(op, every.unsqueeze(1), chance.choice([other, other[chance.randrange(len(other))]]))


def _scalars(op: Any, dtype: torch.dtype, chance: random.Random) -> Iterator[Probe]:
    if _arity(op) == 2:
        left, *right = chance.sample(values.SCALARS, 3)
        yield from _on_extremes(op, left, values.extremes(dtype))
        for scalar in right:
            yield from _on_extremes(op, values.extremes(dtype), scalar)


def _dynamic(op: Any, dtype: torch.dtype, chance: random.Random) -> Iterator[Probe]:
    """In float32, or else int64. One size of a sample is dynamic, and each from 1 to 9 takes its place."""
    if dtype is not (torch.float32 if torch.float32 in op.supported_dtypes("cpu") else torch.int64):
        return
    for probe in () if _PRECONDITIONS.fullmatch(op.name) else _picked(op, dtype, chance):
        if sizes := [size for tensor in probe.example[:1] for size in tensor.shape if size > 1]:
            size = probe.dynamic = chance.choice(sizes)
            for other in range(1, 10):
                shapes = [tuple(other if each == size else each for each in t.shape) for t in probe.example]
                made = list(map(values.drawn, probe.example, shapes))
                if _FACTORISATIONS.fullmatch(op.name):
                    made = [t + torch.randn_like(t) if t.is_floating_point() else t for t in made]
                if op.name == "nn.functional.embedding_bag":
                    made = [
                        new if new.is_floating_point() else old for new, old in zip(made, probe.example, strict=True)
                    ]
                    if [t.shape for t in made] != shapes:
                        continue  # Its offsets would no longer fit its indices.
                # Where these report a failure, their other results mean nothing.
                if not (op.name.endswith("_ex") and (results := answer(probe, made)) and results[-1].any()):
                    probe.others.append(made)
            yield probe
            return


def _errors(op: Any, dtype: torch.dtype, chance: random.Random) -> Iterator[Probe]:
    """OpInfo's error inputs have types of their own, and are counted under float32."""
    if dtype is torch.float32 and op.error_inputs_func is not None:
        samples = [each.sample_input for each in op.error_inputs("cpu")]
        chance.shuffle(samples)
        probes = (_probe(op, (each.input, *each.args), each.kwargs) for each in samples)
        yield from itertools.islice((probe for probe in probes if answer(probe, probe.example) is None), _SAMPLES)


_WAYS = dict(zip(WAYS, (_samples, _extremes, _scalars, _dynamic, _errors), strict=True))
