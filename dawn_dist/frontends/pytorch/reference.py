"""What eager PyTorch answers: on the example inputs, and on the same at other sizes of the dynamic dimensions."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram

from dawn_dist.errors import StageError
from dawn_dist.frontends import resizing, rounding
from dawn_dist.frontends.blame import blamed
from dawn_dist.frontends.imported import Put
from dawn_dist.frontends.pytorch import eager, precision
from dawn_dist.frontends.pytorch.calls import ModuleCall
from dawn_dist.plan import measured, shapes
from dawn_dist.plan.model import DType, Reference, Signature
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime.tensors import Array


def make(
    call: ModuleCall,
    original: ModuleCall,
    exported: ExportedProgram,
    decomposed: ExportedProgram,
    signature: Signature,
    dtype: DType,
    put: Put,
) -> Reference:
    """`call` computes in `dtype`. `original` is the same model before any conversion, and has the inputs."""
    model = _Eager(call, original, dtype, eager.has_ties(exported))
    framework = rounding.Framework(model.own, model.exact, dtype, call is not original, state=len(original.first_state))
    may_round = dtype.is_half or eager.needs_exact_sums(decomposed)
    with blamed("forward()", "reference"):
        inputs = _arrays((*original.tensors, *original.first_state))
        outputs = model.own(inputs)
    _check_shapes(outputs, signature)
    answers = itertools.chain([(inputs, outputs)], resizing.answers(signature, inputs, model.own))
    examples = tuple(rounding.example(*each, framework if may_round else None, put) for each in answers)
    return Reference(examples, f"torch {torch.__version__}", dtype)


@dataclass(frozen=True)
class _Eager:
    """Takes and gives arrays as a program does. The state is always the module's first."""

    call: ModuleCall
    original: ModuleCall
    dtype: DType
    has_ties: bool

    def own(self, inputs: Sequence[Array]) -> list[Array]:
        given = self._taking(inputs).tensors
        call = self.call.with_tensors(x.to(like.dtype) for x, like in zip(given, self.call.tensors, strict=True))
        with eager.stable_ties(self.has_ties):
            outputs = precision.as_it_is(call) if self.dtype.is_half else call.outputs()
        return _arrays(outputs)

    def exact(self, inputs: Sequence[Array]) -> list[Array]:
        call = self._taking(inputs)
        with eager.stable_ties(self.has_ties):
            if self.dtype.is_half:
                outputs = precision.in_float32(call)
            else:
                with eager.ExactSums():  # type: ignore[no-untyped-call]
                    outputs = call.outputs()
        return _arrays(outputs)

    def _taking(self, inputs: Sequence[Array]) -> ModuleCall:
        pairs = zip(inputs, self.original.tensors, strict=False)
        return self.original.with_tensors(torch.from_numpy(array).to(like.device, like.dtype) for array, like in pairs)


def _arrays(tensors: Sequence[torch.Tensor]) -> list[Array]:
    """Copies, since PyTorch can never again resize a tensor whose memory numpy has seen."""
    return [x.to(precision.in_signature(x.dtype), copy=True).contiguous().numpy(force=True) for x in tensors]


def _check_shapes(outputs: Sequence[Array], signature: Signature) -> None:
    found, example = [array.shape for array in outputs], signature.example_sizes
    traced = [tuple(shapes.substitute(size, example) for size in spec.shape) for spec in signature.outputs]
    if len(found) != len(traced) or not all(map(_fits, found, traced)):
        raise StageError(
            f"forward() returns the shapes {found}, but {traced} when it is exported; it must not depend on how it "
            "is run",
            step="reference",
        )


def _fits(found: tuple[int, ...], traced: tuple[Size, ...]) -> bool:
    """A size that depends on data fits any."""
    return len(found) == len(traced) and all(a == b or measured.among(b) for a, b in zip(found, traced, strict=True))
