"""What eager PyTorch answers: on the example inputs, and on the same at other sizes of the dynamic dimensions."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from dawn_dist.errors import StageError
from dawn_dist.frontends import resizing
from dawn_dist.frontends.blame import blamed
from dawn_dist.frontends.pytorch import precision, values
from dawn_dist.frontends.pytorch.calls import Call
from dawn_dist.plan import measured, shapes
from dawn_dist.plan.model import DType, Signature
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime import comparison


@dataclass(frozen=True)
class Answer:
    inputs: tuple[torch.Tensor, ...]
    outputs: tuple[torch.Tensor, ...]
    own_errors: tuple[float | None, ...] = ()


def answers(call: Call, original: Call, signature: Signature, dtype: DType) -> Iterator[Answer]:
    """`call` computes in `dtype`. `original` is the same model before any conversion, and has the inputs."""
    with blamed("forward()", "reference"):
        first = _answer(call, original, dtype)
    given = signature.example_sizes
    found, traced = [tuple(tensor.shape) for tensor in first.outputs], _output_shapes(signature, given)
    if len(found) != len(traced) or not all(map(_fits, found, traced)):
        raise StageError(
            f"forward() returns the shapes {found}, but {traced} when it is exported; it must not depend on how it "
            "is run, or treat a dynamic size of 1 apart as squeeze() does",
            step="reference",
        )
    yield first
    for sizes in resizing.other_sizes(signature):
        try:
            resized = original.with_tensors(
                values.resize(tensor, [shapes.evaluate(size, sizes) for size in spec.shape])
                for tensor, spec in zip(original.tensors, signature.inputs, strict=False)
            )
            answer = _answer(call, resized, dtype)
        except Exception:
            continue  # The values were made up, and may mean nothing at this size.
        yield answer


def _answer(call: Call, original: Call, dtype: DType) -> Answer:
    taken = (*original.tensors, *original.first_state)
    if not dtype.is_half:
        return Answer(taken, original.outputs())
    inputs = (given.to(own.dtype) for given, own in zip(original.tensors, call.tensors, strict=True))
    halves, outputs = precision.as_it_is(call.with_tensors(inputs)), precision.in_float32(original)
    errors = (_own_error(half, output, dtype) for half, output in zip(halves, outputs, strict=True))
    return Answer(taken, outputs, tuple(errors))


def _own_error(half: torch.Tensor, output: torch.Tensor, dtype: DType) -> float | None:
    got, expected = (precision.widened(tensor).numpy(force=True) for tensor in (half, output))
    error = comparison.compare_half(got, expected, dtype).error
    return error if math.isfinite(error) else None


def example_sizes(call: Call, signature: Signature) -> dict[str, int]:
    """Each dimension's value in the example inputs, which export may have been given larger."""
    sizes: dict[str, int] = {}
    for tensor, spec in zip(call.tensors, signature.inputs, strict=False):
        for actual, size in zip(tensor.shape, spec.shape, strict=True):
            if len(shapes.symbols(size)) == 1:
                (name,) = shapes.symbols(size)
                offset = shapes.evaluate(size, {name: 0})
                if step := shapes.evaluate(size, {name: 1}) - offset:
                    sizes.setdefault(name, (actual - offset) // step)
    return sizes


def _output_shapes(signature: Signature, sizes: Mapping[str, int]) -> list[tuple[Size, ...]]:
    return [tuple(shapes.substitute(size, sizes) for size in spec.shape) for spec in signature.outputs]


def _fits(found: tuple[int, ...], traced: tuple[Size, ...]) -> bool:
    """A size that depends on data fits any."""
    return len(found) == len(traced) and all(a == b or measured.among(b) for a, b in zip(found, traced, strict=True))
